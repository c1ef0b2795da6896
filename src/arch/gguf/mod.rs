//! A decoder as llama.cpp's files describe it: its settings, and its tensors.

mod base;
mod config;
mod keys;
mod order;
mod rope;
mod settings;
mod weights;

use candle_core::quantized::gguf_file::Value;

pub(crate) use base::{GgufBase, gguf_json};
pub(crate) use keys::Contents;
pub(crate) use weights::{GgufWeight, Role};

use super::architecture::{Architecture, model_type, model_types, text_config};
use super::dialect::{Gguf, Head, Windows, size, window};
use super::facts::context_length;
use super::rope::Scaling;
use super::spec::Spec;
use crate::error::{Error, Result};
use crate::json::Json;
use crate::wording::grouped;

/// What transformers takes for a config that names no context.
const CONTEXT: usize = 2048;

pub(crate) struct GgufModel {
    pub architecture: &'static str,
    /// Each key begins with the architecture's name.
    pub settings: Vec<(String, Value)>,
    /// The head is last, even if it is tied.
    pub weights: Vec<GgufWeight>,
    /// Whether the file needs a head even if that is tied.
    pub needs_head: bool,
    /// The tensors that say what each frequency of RoPE is divided by.
    pub rope_factors: Vec<(&'static str, Vec<f32>)>,
    /// Why the file's context is shorter than the model's, or how its positions differ.
    pub warning: Option<String>,
    /// The body's place in the task model, which files may leave out.
    pub prefix: &'static str,
    pub spec: Spec,
}

pub(crate) fn not_exportable(json: &Json) -> Error {
    let (name, known) = (model_type(json), model_types(|one| one.exports_to_gguf));
    json.error(format!("the architecture `{name}` cannot be exported; {known} can"))
}

impl GgufModel {
    /// Refuses a config that llama.cpp would read as another model.
    pub fn of(json: &Json) -> Result<Self> {
        let gguf = Architecture::describe(json)?.and_then(|model| model.family.gguf);
        let gguf @ Gguf { architecture, .. } = gguf.ok_or_else(|| not_exportable(json))?;
        let model = Architecture::to_run(json, Some(0.0))?;
        let refusal = |what| json.error(format!("llama.cpp's `{architecture}` lacks {what}"));
        let spec = &model.spec;
        gguf.check(spec).map_err(refusal)?;

        let whole =
            spec.embeddings.positions.or(context_length(&text_config(json)?)?).unwrap_or(CONTEXT);
        let (context, warning) = context(gguf, spec, whole);
        let warning = warning.or_else(|| truncation(spec));
        let mut all = vec![("context_length", size(context))];
        all.extend(settings::sizes(spec));
        all.extend(settings::windows(gguf, spec).map_err(refusal)?);
        let rope_factors = rope::describe(gguf, spec, &mut all).map_err(refusal)?;
        let own = (gguf.settings)(spec, json);
        all.retain(|(key, _)| own.iter().all(|one| one.0 != *key));
        let keyed = |(key, value)| (format!("{architecture}.{key}"), value);
        Ok(Self {
            architecture,
            settings: all.into_iter().chain(own).map(keyed).collect(),
            weights: gguf.weights(&model),
            needs_head: gguf.head == Head::Separate,
            rope_factors,
            warning,
            prefix: model.names.prefix,
            spec: model.spec,
        })
    }
}

/// The length up to which llama.cpp computes the same model, and why that is not the `whole`.
fn context(gguf: Gguf, spec: &Spec, whole: usize) -> (usize, Option<String>) {
    let window = window(spec).filter(|_| gguf.windows == Windows::None).map(|size| {
        let why = format!(
            "llama.cpp has no sliding window for this model, so the file's context is cut to that window, {} tokens",
            grouped(size)
        );
        (size, why)
    });
    let original = spec.attentions().find_map(|it| {
        let (size, why) = match it.rope.as_ref()?.scaling {
            Scaling::Long { context, .. } => (context, format!(
                "with a context above {} tokens, llama.cpp takes LongRoPE's long factors even for short texts, so the file's context is cut to that; `--override-kv {}.context_length=int:{whole}` undoes this",
                grouped(context),
                gguf.architecture
            )),
            Scaling::Dynamic { context, .. } => (context, format!(
                "llama.cpp has no dynamic scaling of RoPE, so the file's context is cut to the {} tokens that need none",
                grouped(context)
            )),
            _ => return None,
        };
        Some((size, why))
    });
    let shortest = window.into_iter().chain(original).min().filter(|cut| cut.0 < whole);
    shortest.map_or((whole, None), |(size, why)| (size, Some(why)))
}

/// The warning for a YaRN that llama.cpp computes a little otherwise.
fn truncation(spec: &Spec) -> Option<String> {
    let mut ropes = spec.attentions().filter_map(|it| it.rope.as_ref());
    ropes.any(|rope| matches!(rope.scaling, Scaling::Yarn { truncates: false, .. })).then(|| {
        "llama.cpp rounds the bounds of YaRN's ramp, as it does for the base model, so its results differ slightly".into()
    })
}
