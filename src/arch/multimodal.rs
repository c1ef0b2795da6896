//! Checkpoints that hold a text model beside towers for images or sound. Only the text model is
//! computed. Its layers have the paths that transformers gives them within the whole model.

use std::borrow::Cow;

use serde_json::{Map, Value};

use crate::error::Result;
use crate::json::Json;

/// The text model's place in the whole model.
pub(crate) const TEXT_MODEL: &str = "model.language_model.";
const TEXT_CONFIG: &str = "text_config";
const TIED: &str = "tie_word_embeddings";

pub(super) struct Multimodal {
    pub model_type: &'static str,
    pub title: &'static str,
    /// The text model's family, unless its config names one.
    text: &'static str,
    /// Whether the head is the embedding, unless the config says.
    is_tied: bool,
    /// The keys of the text model's config that the whole model passes over.
    ignored: &'static [&'static str],
}

pub(super) static MULTIMODAL: &[Multimodal] = &[
    Multimodal {
        ignored: &["final_logit_softcapping"],
        ..Multimodal::new("gemma3", "Gemma 3 (4B and up)", "gemma3_text", true)
    },
    Multimodal::new("gemma4", "Gemma 4 (E2B, E4B, 31B)", "gemma4_text", true),
    Multimodal::new("qwen3_5", "Qwen3.5", "qwen3_5_text", false),
    Multimodal::new("qwen3_5_moe", "Qwen3.5 with experts", "qwen3_5_moe_text", false),
    Multimodal::new("qwen3_vl", "Qwen3-VL", "qwen3_vl_text", false),
    Multimodal::new("mistral3", "Ministral 3, Mistral Small 3.1 and 3.2", "mistral", true),
];

impl Multimodal {
    const fn new(
        model_type: &'static str,
        title: &'static str,
        text: &'static str,
        is_tied: bool,
    ) -> Self {
        Self { model_type, title, text, is_tied, ignored: &[] }
    }

    pub fn of(config: &Map<String, Value>) -> Option<&'static Self> {
        MULTIMODAL
            .iter()
            .find(|one| config.get("model_type").is_some_and(|it| it == one.model_type))
    }

    /// The text model's `model_type`.
    pub fn text_type<'a>(&self, config: Option<&'a Json>) -> &'a str {
        let named = config.and_then(|it| it.fields.get(TEXT_CONFIG)?.get("model_type")?.as_str());
        named.unwrap_or(self.text)
    }

    /// The text model's config, with what the whole model's config decides for it.
    pub fn text_config(&self, whole: &Json) -> Result<Json> {
        let mut text = whole
            .object(TEXT_CONFIG)?
            .ok_or_else(|| whole.error(format!("`{TEXT_CONFIG}` is missing")))?;
        let is_tied = whole.get_or(TIED, self.is_tied || text.is_set(TIED))?;
        text.fields.insert(TIED.into(), is_tied.into());
        text.fields.retain(|key, _| !self.ignored.contains(&&**key));
        text.fields.extend(whole.get("eos_token_id")?.map(|ids| ("eos_token_id".into(), ids)));
        Ok(text)
    }
}

pub(crate) fn is_multimodal(config: &Json) -> bool {
    Multimodal::of(&config.fields).is_some()
}

/// Sets the text model's vocabulary in a config that is to be written.
pub(crate) fn set_vocab_size(config: &mut Map<String, Value>, size: usize) {
    text_part(config).insert("vocab_size".into(), size.into());
}

/// The same for whether its head is its embedding. Programs differ in which of the two they read.
pub(crate) fn set_tied(config: &mut Map<String, Value>, is_tied: bool) {
    config.insert(TIED.into(), is_tied.into());
    text_part(config).insert(TIED.into(), is_tied.into());
}

fn text_part(config: &mut Map<String, Value>) -> &mut Map<String, Value> {
    if Multimodal::of(config).is_none() || !config.get(TEXT_CONFIG).is_some_and(Value::is_object) {
        return config;
    }
    config[TEXT_CONFIG].as_object_mut().expect("it is one")
}

/// The name that a tensor has in the whole model. Checkpoints and adapters may have an older one,
/// or that from the text model alone.
pub(crate) fn in_whole_model<'a>(config: &Json, name: &'a str) -> Cow<'a, str> {
    const MOVED: [(&str, &str); 9] = [
        ("language_model.model.", TEXT_MODEL),
        ("language_model.lm_head.", "lm_head."),
        ("model.embed_tokens", "model.language_model.embed_tokens"),
        ("model.layers.", "model.language_model.layers."),
        ("model.norm.", "model.language_model.norm."),
        ("model.vision_tower.vision_model.", "model.vision_tower."),
        ("vision_tower.vision_model.", "model.vision_tower."),
        ("vision_tower.", "model.vision_tower."),
        ("multi_modal_projector.", "model.multi_modal_projector."),
    ];
    let model_type = config.fields.get("model_type").and_then(Value::as_str).unwrap_or_default();
    // transformers saves a text model that it took from a whole one under the names from there.
    if let Some(rest) = name.strip_prefix(TEXT_MODEL).filter(|_| model_type.ends_with("_text")) {
        return format!("model.{rest}").into();
    } else if model_type == "mixtral" {
        return name.replace("block_sparse_moe.", "mlp.").into();
    }
    let mut moved = MOVED.iter().filter(|_| is_multimodal(config));
    moved
        .find_map(|(old, new)| Some(format!("{new}{}", name.strip_prefix(old)?).into()))
        .unwrap_or(name.into())
}
