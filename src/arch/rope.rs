//! The rotary position embedding, from either spelling of the config.

use std::f64::consts::TAU;
use std::sync::Arc;

use super::reader::{Reader, positive};
use crate::error::Result;
use crate::json::Json;

const THETA: &str = "rope_theta";
const PARTIAL: &str = "partial_rotary_factor";
const CONTEXT: &str = "max_position_embeddings";
pub(super) const ORIGINAL: &str = "original_max_position_embeddings";
pub(super) const FULL: &str = "full_attention";
pub(super) const SLIDING: &str = "sliding_attention";

pub(crate) struct RopeSpec {
    pub theta: f32,
    /// One for each pair of values that is turned.
    pub frequencies: Vec<f32>,
    /// The factor on the turned values.
    pub gain: f32,
    pub scaling: Scaling,
}

/// What there is to know beyond the frequencies.
pub(crate) enum Scaling {
    Fixed,
    /// The frequencies hold all of this already.
    Yarn {
        factor: f64,
        context: usize,
        betas: [f64; 2],
        truncates: bool,
    },
    /// A sequence that is longer than the `context` has other frequencies.
    Long {
        context: usize,
        frequencies: Vec<f32>,
    },
    /// Beyond the `context`, theta grows with a sequence's length.
    Dynamic {
        context: usize,
        factor: f64,
    },
}

impl RopeSpec {
    /// The frequencies for a sequence of this length, unless they are the usual ones.
    pub fn stretched(&self, len: usize) -> Option<Vec<f32>> {
        match self.scaling {
            Scaling::Long { context, ref frequencies } if len > context => {
                Some(frequencies.clone())
            }
            Scaling::Dynamic { context, factor } if len > context => {
                let width = 2 * self.frequencies.len();
                let growth = factor * len as f64 / context as f64 - (factor - 1.0);
                let theta =
                    f64::from(self.theta) * growth.powf(width as f64 / (width as f64 - 2.0));
                Some(rope_frequencies(theta as f32, width).collect())
            }
            _ => None,
        }
    }
}

/// Before any scaling. They are in `f32` like those of transformers: at position 8,000, one bit of
/// a frequency shows in the logits.
pub(crate) fn rope_frequencies(theta: f32, head_dim: usize) -> impl Iterator<Item = f32> {
    (0..head_dim).step_by(2).map(move |i| theta.powf(i as f32 / head_dim as f32).recip())
}

/// One set of RoPE's settings, each taken from where transformers takes it.
pub(super) struct Settings {
    pub json: Json,
    /// What their keys begin with in the record.
    label: &'static str,
    /// Whether the family can turn a part of each head.
    pub may_be_partial: bool,
}

impl Settings {
    /// transformers 5 writes `rope_parameters`. Before it there were `rope_theta` and `rope_scaling`,
    /// which still wins.
    pub fn of(config: &Reader<'_>) -> Result<Self> {
        let outer = config.json;
        let own = outer.object("rope_scaling")?.or(outer.object("rope_parameters")?);
        if let Some(own) = own.as_ref().filter(|own| own.fields.values().any(|it| it.is_object())) {
            config.refuse(own.error("this family has no RoPE settings per layer type"))?;
        }
        let mut json = within(outer, own, &[THETA, PARTIAL]);
        // Beside the RoPE settings, this key wins over the one within them.
        json.fields.extend(outer.get(ORIGINAL)?.map(|value| (ORIGINAL.into(), value)));
        Ok(Self { json, label: "", may_be_partial: false })
    }

    /// For the blocks with full attention, and for those with a window. In the older spelling only
    /// the first are scaled, and the others have the theta `local`.
    pub fn by_layer_type(config: &Reader<'_>, local: f64) -> Result<[Self; 2]> {
        let (outer, all) = (config.json, config.json.object("rope_parameters")?);
        let of = |kind| all.as_ref().map_or(Ok(None), |all| all.object(kind));
        let (mut full, mut sliding) =
            (within(outer, of(FULL)?, &[THETA, PARTIAL]), within(outer, of(SLIDING)?, &[PARTIAL]));
        full.fields.extend(outer.object("rope_scaling")?.into_iter().flat_map(|it| it.fields));
        sliding.fields.entry(THETA).or_insert(local.into());
        Ok([(full, ""), (sliding, "sliding_attention.")].map(|(mut json, label)| {
            // transformers looks for this one level higher.
            json.fields.shift_remove("truncate");
            Self { json, label, may_be_partial: false }
        }))
    }

    pub fn kind(&self) -> Result<String> {
        Ok(self.json.get("rope_type")?.or(self.json.get("type")?).unwrap_or("default".into()))
    }

    /// The length that the model was first trained on.
    pub fn original_context(&self, config: &Reader<'_>) -> Result<f64> {
        positive(&self.json, ORIGINAL, config.json.get(CONTEXT)?)
    }

    /// By default, the context over the original one.
    fn factor(&self, config: &Reader<'_>) -> Result<f64> {
        let (context, original) =
            (config.json.get::<f64>(CONTEXT)?, self.original_context(config)?);
        positive(&self.json, "factor", context.map(|context| context / original))
    }

    pub fn read(&self, config: &mut Reader<'_>, head_dim: usize) -> Result<Arc<RopeSpec>> {
        let (json, kind) = (&self.json, self.kind()?);
        let (theta, partial) =
            (positive(json, THETA, Some(10_000.0))? as f32, positive(json, PARTIAL, Some(1.0))?);
        let (is_proportional, turned) =
            (kind == "proportional", (head_dim as f64 * partial) as usize);
        let width = if is_proportional { head_dim } else { turned.min(head_dim) };
        if partial > 1.0 || (partial < 1.0 && !self.may_be_partial && !is_proportional) {
            config.refuse(
                json.error(format!("this family cannot have a `{PARTIAL}` of {partial}")),
            )?;
        } else if width == 0 || !width.is_multiple_of(2) {
            config
                .refuse(config.json.error(format!("RoPE needs an even head size, not {width}")))?;
        }
        let frequencies = rope_frequencies(theta, width).collect();
        let mut rope = RopeSpec { theta, frequencies, gain: 1.0, scaling: Scaling::Fixed };
        let mut summary = format!("{kind} by {}", json.get_or("factor", 1.0_f32)?);
        let details = match &*kind {
            "default" => {
                summary = "none".into();
                None
            }
            "linear" | "proportional" => {
                let factor = positive(json, "factor", is_proportional.then_some(1.0))? as f32;
                rope.frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
                rope.frequencies.iter_mut().skip(turned / 2).for_each(|frequency| *frequency = 0.0);
                if factor == 1.0 && !is_proportional {
                    summary = "none".into();
                }
                None
            }
            "llama3" => {
                summary = self.llama3(config, &mut rope)?;
                None
            }
            // The others need settings that merging can do without.
            "yarn" => config.needed_to_run(self.yarn(config, &mut rope))?,
            "longrope" => config.needed_to_run(self.long(config, &mut rope))?,
            "dynamic" => config.needed_to_run(self.dynamic(config, &mut rope))?,
            other => {
                config.refuse(json.error(format!(
                    "the RoPE type `{other}` is not supported; default, linear, dynamic, yarn, longrope, llama3 and proportional are"
                )))?;
                None
            }
        };
        let settings = [
            (THETA, theta.to_string()),
            (PARTIAL, (partial as f32).to_string()),
            ("rope_scaling", summary),
        ];
        for (key, value) in
            settings.into_iter().chain(details.map(|text| ("rope_parameters", text)))
        {
            config.maths.set(&format!("{}{key}", self.label), value);
        }
        Ok(rope.into())
    }

    /// A wave that turns often within the original context is kept; a slow one is stretched.
    fn llama3(&self, config: &Reader<'_>, rope: &mut RopeSpec) -> Result<String> {
        let [factor, low, high] = ["factor", "low_freq_factor", "high_freq_factor"]
            .map(|key| positive(&self.json, key, None));
        let (factor, low, high, context) = (factor?, low?, high?, self.original_context(config)?);
        for frequency in &mut rope.frequencies {
            let turns = context * f64::from(*frequency) / TAU;
            let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            *frequency = (f64::from(*frequency) * (kept + (1.0 - kept) / factor)) as f32;
        }
        let [by, from, to] = [factor, low, high].map(|number| number as f32);
        Ok(format!("llama3 by {by} between {from} and {to} turns in {context} positions"))
    }

    /// The same idea (Peng et al. 2023), with a ramp over the waves' places and a gain.
    fn yarn(&self, config: &Reader<'_>, rope: &mut RopeSpec) -> Result<String> {
        let (json, factor, context) =
            (&self.json, self.factor(config)?, self.original_context(config)?);
        let given =
            |key| Ok::<_, crate::Error>(json.get::<f64>(key)?.filter(|&value| value != 0.0));
        let gain = |by: f64| 1.0 + 0.1 * by * factor.max(1.0).ln();
        let usual = given("mscale")?
            .zip(given("mscale_all_dim")?)
            .map_or(gain(1.0), |(a, b)| gain(a) / gain(b));
        rope.gain = positive(json, "attention_factor", Some(usual))? as f32;

        let betas = [given("beta_fast")?.unwrap_or(32.0), given("beta_slow")?.unwrap_or(1.0)];
        let (half, truncates) = (rope.frequencies.len() as f64, json.get_or("truncate", true)?);
        let [low, high] =
            betas.map(|turns| half * (context / (turns * TAU)).ln() / f64::from(rope.theta).ln());
        let (low, high) = if truncates { (low.floor(), high.ceil()) } else { (low, high) };
        let (low, high) = (low.max(0.0), high.min(2.0 * half - 1.0));
        let ramp = if low == high { 1e-3 } else { high - low };
        for (at, frequency) in rope.frequencies.iter_mut().enumerate() {
            let stretched = ((at as f64 - low) / ramp).clamp(0.0, 1.0);
            *frequency = (f64::from(*frequency) * (1.0 - stretched + stretched / factor)) as f32;
        }
        rope.scaling = Scaling::Yarn { factor, context: context as usize, betas, truncates };
        Ok(format!(
            "a factor of {} between the waves {} and {}, and a gain of {}",
            factor as f32, low as f32, high as f32, rope.gain
        ))
    }

    /// A factor for each wave, from one list within the original context and from another beyond it.
    fn long(&self, config: &Reader<'_>, rope: &mut RopeSpec) -> Result<String> {
        let (json, context) = (&self.json, self.original_context(config)?);
        let usual = (1.0 + self.factor(config)?.max(1.0).ln() / context.ln()).sqrt();
        rope.gain = positive(json, "attention_factor", Some(usual))? as f32;
        let [short, long] = ["short_factor", "long_factor"].map(|key| {
            let (factors, len): (Vec<f32>, _) = (json.require(key)?, rope.frequencies.len());
            if factors.len() != len || factors.iter().any(|&factor| factor <= 0.0) {
                return Err(json.error(format!("`{key}` must list {len} positive numbers")));
            }
            let scaled = rope.frequencies.iter().zip(&factors).map(|(plain, by)| plain / by);
            Ok((Vec::from_iter(scaled), factors.iter().sum::<f32>()))
        });
        let ((short, short_sum), (frequencies, long_sum)) = (short?, long?);
        (rope.frequencies, rope.scaling) =
            (short, Scaling::Long { context: context as usize, frequencies });
        Ok(format!(
            "factors that sum to {short_sum} up to {context} positions and then to {long_sum}, and a gain of {}",
            rope.gain
        ))
    }

    fn dynamic(&self, config: &Reader<'_>, rope: &mut RopeSpec) -> Result<String> {
        let context = positive(config.json, CONTEXT, None)? as usize;
        rope.scaling = Scaling::Dynamic { context, factor: positive(&self.json, "factor", None)? };
        Ok(format!("stretched beyond {context} positions"))
    }
}

/// The context of a model whose config names so many `positions`. People add YaRN or dynamic scaling
/// to a config to go beyond those, and leave that number as it is.
pub(super) fn extended_context(config: &Json, positions: usize) -> usize {
    let mut all =
        ["rope_scaling", "rope_parameters"].iter().filter_map(|key| config.fields.get(*key));
    let Some(rope) = all.find(|rope| rope.is_object()) else { return positions };
    let original = match rope.get("rope_type").or(rope.get("type")).and_then(|kind| kind.as_str()) {
        Some("yarn") => rope[ORIGINAL].as_f64().unwrap_or(positions as f64),
        Some("dynamic") => positions as f64,
        _ => 0.0,
    };
    positions.max((original * rope["factor"].as_f64().unwrap_or(1.0)) as usize)
}

/// The `own` settings, with those `keys` of the config that they lack.
fn within(config: &Json, own: Option<Json>, keys: &[&str]) -> Json {
    let mut outer = config.clone();
    outer.fields.retain(|key, value| keys.contains(&&**key) && !value.is_null());
    match own {
        Some(mut own) => {
            own.fields.retain(|_, value| !value.is_null());
            own.or(outer.fields)
        }
        None => outer,
    }
}
