//! What a built-in model computes, apart from the values of its weights.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::family::{FAMILIES, Family};
use super::{Sizes, config};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::json::Json;
use crate::kernels::activation::Function;
use crate::kernels::attention::Reach;

const TYPE: &str = "model_type";

/// The settings of a config that change a model's outputs, with defaults filled in and one spelling
/// for each. Adapters store these names and texts.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Maths(BTreeMap<String, String>);

impl Maths {
    /// Of an architecture that is not built in, only the name is known.
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        let (json, mut maths) = (checkpoint.config(), Self::default());
        // Names that share their code differ only in what the other settings say.
        let code = match checkpoint.model_type() {
            name if FAMILIES.contains(&name) => "llama",
            "xlm-roberta" => "roberta",
            name => name,
        };
        maths.set(TYPE, code);
        match code {
            "llama" => maths.read_llama(checkpoint.model_type(), json)?,
            "gpt2" => maths.read_gpt2(json)?,
            "bert" | "roberta" => maths.read_bert(code, json)?,
            "deberta-v2" => maths.read_deberta(json)?,
            _ => {}
        }
        Ok(maths)
    }

    /// A phrase for each setting that is otherwise `now`. One that only one side has is passed
    /// over, so that a later release can record more.
    pub fn differences(&self, now: &Self) -> Vec<String> {
        let difference = |key: &str| {
            let (then, now) = self.0.get(key).zip(now.0.get(key)).filter(|(a, b)| a != b)?;
            let [key, then, now] = [key, then, now].map(str::escape_debug);
            Some(format!("`{key}` was {then}, and is now {now}"))
        };
        match difference(TYPE) {
            Some(architecture) => vec![architecture],
            None => self.0.keys().filter_map(|key| difference(key)).collect(),
        }
    }

    fn set(&mut self, key: &str, value: impl ToString) {
        self.0.insert(key.into(), value.to_string());
    }

    fn flag(&mut self, json: &Json, key: &str, default: bool) -> Result<()> {
        json.get_or(key, default).map(|value| self.set(key, value))
    }

    /// Models compute in `f32`, and converters leave numbers such as 9.999999974752427e-07.
    fn number(&mut self, json: &Json, key: &str, default: f32) -> Result<()> {
        json.get_or(key, default).map(|value| self.set(key, value))
    }

    fn activation(&mut self, json: &Json, key: &str, default: &str) -> Result<()> {
        let given = json.get_or(key, default.to_owned())?;
        let name = match config::activation(json, key, default) {
            Ok(Function::Gelu) => "gelu",
            Ok(Function::GeluTanh) => "gelu_new",
            Ok(Function::Silu) => "silu",
            _ => &given,
        };
        self.set(key, name);
        Ok(())
    }

    fn read_llama(&mut self, model_type: &str, json: &Json) -> Result<()> {
        let family = Family::read(model_type, json)?;
        let Sizes { layers, queries, shared, size, .. } = Sizes::of_family(json, &family)?;
        self.set("num_hidden_layers", layers);
        self.set("num_attention_heads", queries);
        self.set("num_key_value_heads", shared);
        self.set("head_dim", size);
        self.set("attention_bias", family.qkv_bias);
        self.set("mlp_bias", family.mlp_bias);
        self.set("q_norm", family.head_norms);

        // Each run of blocks with one window is named once.
        let (mut windows, mut last) = (Vec::new(), Reach::Past);
        for block in 0..layers.min(1 << 12) {
            let reach = family.reach(json, block, layers)?;
            match reach {
                _ if reach == last => {}
                Reach::Window(size) => windows.push(format!("{size} from layer {block}")),
                _ => windows.push(format!("none from layer {block}")),
            }
            last = reach;
        }
        self.set("sliding_window", or_none(windows));
        self.read_rope(json)?;
        self.flag(json, "is_causal", true)?;
        self.number(json, "rms_norm_eps", 1e-6)?;
        self.activation(json, "hidden_act", "silu")
    }

    fn read_rope(&mut self, json: &Json) -> Result<()> {
        const ORIGINAL: &str = "original_max_position_embeddings";
        let nested = json.object("rope_scaling")?.or(json.object("rope_parameters")?);
        let rope = nested.as_ref().unwrap_or(json);
        for (key, default) in [("rope_theta", 10_000.0), ("partial_rotary_factor", 1.0)] {
            self.number(rope, key, json.get_or(key, default)?)?;
        }
        let factor = |key| rope.get_or(key, 1.0_f32);
        let scaling = match rope.get::<String>("rope_type")?.or(rope.get("type")?).as_deref() {
            None | Some("default") => "none".into(),
            Some("linear") if factor("factor")? == 1.0 => "none".into(),
            Some("llama3") => {
                let original = json.get::<f32>(ORIGINAL)?.or(rope.get(ORIGINAL)?);
                format!(
                    "llama3 by {} between {} and {} turns in {} positions",
                    factor("factor")?,
                    factor("low_freq_factor")?,
                    factor("high_freq_factor")?,
                    original.or(json.get("max_position_embeddings")?).unwrap_or_default()
                )
            }
            Some(kind) => format!("{kind} by {}", factor("factor")?),
        };
        self.set("rope_scaling", scaling);
        Ok(())
    }

    fn read_gpt2(&mut self, json: &Json) -> Result<()> {
        let Sizes { layers, queries, .. } = Sizes::of_gpt2(json)?;
        self.set("n_layer", layers);
        self.set("n_head", queries);
        self.flag(json, "is_causal", true)?;
        self.flag(json, "scale_attn_weights", true)?;
        self.flag(json, "scale_attn_by_inverse_layer_idx", false)?;
        self.number(json, "layer_norm_epsilon", 1e-5)?;
        self.activation(json, "activation_function", "gelu_new")
    }

    fn read_encoder(&mut self, json: &Json, layers_and_heads: usize, epsilon: f32) -> Result<()> {
        for key in ["num_hidden_layers", "num_attention_heads"] {
            self.set(key, config::size(json, key, layers_and_heads)?);
        }
        self.flag(json, "is_causal", false)?;
        self.flag(json, "is_decoder", false)?;
        self.number(json, "layer_norm_eps", epsilon)?;
        self.activation(json, "hidden_act", "gelu")
    }

    fn read_bert(&mut self, code: &str, json: &Json) -> Result<()> {
        const POSITIONS: &str = "position_embedding_type";
        self.set(POSITIONS, json.get_or(POSITIONS, "absolute".to_owned())?);
        // RoBERTa counts positions from it.
        if code == "roberta" {
            self.set("pad_token_id", json.get_or("pad_token_id", Value::from(1))?);
        }
        self.read_encoder(json, 12, 1e-12)
    }

    fn read_deberta(&mut self, json: &Json) -> Result<()> {
        let positive = |key| Ok::<_, crate::Error>(json.get::<i64>(key)?.filter(|&size| size > 0));
        let kinds = json.list::<String>("pos_att_type")?.join("|").to_lowercase();
        let kinds = BTreeSet::from_iter(kinds.split('|').map(str::trim));
        self.set("pos_att_type", or_none(["c2p", "p2c"].iter().filter(|one| kinds.contains(*one))));
        self.flag(json, "relative_attention", false)?;
        if json.is_set("relative_attention") {
            let positions = json.get_or("max_position_embeddings", 512)?;
            let farthest = positive("max_relative_positions")?.unwrap_or(positions);
            self.set("max_relative_positions", farthest);
            self.set("position_buckets", or_none(positive("position_buckets")?));
            self.flag(json, "share_att_key", false)?;
            let norm = json.get_or("norm_rel_ebd", String::new())?.to_lowercase();
            self.set("norm_rel_ebd", or_none(norm.contains("layer_norm").then_some("layer_norm")));
        }
        let taps = positive("conv_kernel_size")?;
        self.set("conv_kernel_size", or_none(taps));
        if taps.is_some() {
            self.activation(json, "conv_act", "tanh")?;
        }
        self.flag(json, "position_biased_input", true)?;
        self.activation(json, "pooler_hidden_act", "gelu")?;
        self.read_encoder(json, 24, 1e-7)
    }
}

fn or_none(items: impl IntoIterator<Item = impl ToString>) -> String {
    let texts = items.into_iter().map(|item| item.to_string());
    texts.reduce(|all, next| format!("{all} and {next}")).unwrap_or_else(|| "none".into())
}
