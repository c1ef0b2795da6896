//! Finds a config's family, and reads the config with it.

use std::cmp::Reverse;

use super::family::Family;
use super::maths::Maths;
use super::multimodal::{MULTIMODAL, Multimodal, TEXT_MODEL};
use super::names::{DISTANCE_BIAS, HEAD, Names, SHARED_GATE, is_constant};
use super::reader::Reader;
use super::spec::{BlockSpec, KeyValues, Spec};
use super::{
    bert, deberta, distilbert, gemma, gemma4, gpt_oss, gpt2, granite, lfm2, llama, mistral,
    mixtral, modernbert, mpnet, olmo, phi3, qwen, qwen_moe, qwen3_5, smollm3,
};
use crate::error::Result;
use crate::json::Json;

static FAMILIES: &[Family] = &[
    gpt2::GPT2,
    llama::LLAMA,
    mistral::MISTRAL,
    mistral::MINISTRAL3,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen::QWEN3_VL,
    qwen3_5::QWEN3_5,
    granite::GRANITE,
    gemma::GEMMA2,
    gemma::GEMMA3,
    gemma4::GEMMA4,
    phi3::PHI3,
    smollm3::SMOLLM3,
    olmo::OLMO2,
    olmo::OLMO3,
    lfm2::LFM2,
    qwen_moe::QWEN3_MOE,
    qwen_moe::QWEN3_5_MOE,
    mixtral::MIXTRAL,
    gpt_oss::GPT_OSS,
    bert::BERT,
    bert::ROBERTA,
    bert::XLM_ROBERTA,
    deberta::DEBERTA,
    distilbert::DISTILBERT,
    modernbert::MODERNBERT,
    mpnet::MPNET,
];

/// A kind of model that is built in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModelType {
    /// As `config.json` has it under `model_type`.
    pub name: &'static str,
    /// The models that have it, such as `Gemma 2`.
    pub models: &'static str,
    /// Whether it loads as a [`CausalLm`](crate::CausalLm).
    pub generates: bool,
    /// Whether it loads as a [`Classifier`](crate::Classifier).
    pub classifies: bool,
    /// Whether it loads as an [`Embedder`](crate::Embedder).
    pub embeds: bool,
    /// Whether it loads as a [`Tagger`](crate::Tagger).
    pub tags: bool,
    /// Whether it can be exported for llama.cpp.
    pub exports_to_gguf: bool,
    /// Whether it also has towers for images or sound. These are kept, but not run or trained.
    pub is_multimodal: bool,
}

impl ModelType {
    /// All that load, the language models first.
    pub fn all() -> Vec<Self> {
        let of = |family: &Family| Self {
            name: family.model_type,
            models: family.title,
            generates: !family.is_encoder,
            classifies: !family.names.classifier.is_empty(),
            embeds: true,
            tags: family.is_encoder,
            exports_to_gguf: family.gguf.is_some(),
            is_multimodal: false,
        };
        let whole = |one: &Multimodal| {
            let text = of(named(one.text_type(None))?);
            Some(Self {
                name: one.model_type,
                models: one.title,
                classifies: false,
                embeds: false,
                is_multimodal: true,
                ..text
            })
        };
        let alone = FAMILIES.iter().filter(|family| !family.title.is_empty()).map(of);
        let mut all = Vec::from_iter(alone.chain(MULTIMODAL.iter().filter_map(whole)));
        all.sort_by_key(|one| (!one.generates, one.name));
        all
    }
}

/// For messages.
pub(crate) fn model_type(json: &Json) -> &str {
    json.fields.get("model_type").and_then(|name| name.as_str()).unwrap_or_default()
}

/// A list of the built-in types of some kind, for messages.
pub(crate) fn model_types(is_wanted: fn(&ModelType) -> bool) -> String {
    Vec::from_iter(ModelType::all().into_iter().filter(is_wanted).map(|one| one.name)).join(", ")
}

pub(super) fn named(model_type: &str) -> Option<&'static Family> {
    FAMILIES.iter().find(|family| family.model_type == model_type)
}

/// The text model's `model_type`.
fn text_type(json: &Json) -> &str {
    Multimodal::of(&json.fields).map_or(model_type(json), |whole| whole.text_type(Some(json)))
}

/// That of the text model, or `None` if it is not built in.
pub(crate) fn family_of(json: &Json) -> Option<&'static Family> {
    named(text_type(json))
}

/// The text model's own config, with its family's defaults.
pub(crate) fn text_config(json: &Json) -> Result<Json> {
    let text =
        Multimodal::of(&json.fields).map_or(Ok(json.clone()), |whole| whole.text_config(json))?;
    let defaults = family_of(json).map_or("{}", |family| family.defaults);
    Ok(text.or(serde_json::from_str(defaults).expect("a JSON object")))
}

/// One model of a built-in family.
pub(crate) struct Architecture {
    pub family: &'static Family,
    /// The family's, within this model.
    pub names: Names,
    pub spec: Spec,
    maths: Maths,
}

impl Architecture {
    /// For the names and shapes of a model that will not be run, so it may have settings that we
    /// cannot compute. `None` if the family is not built in.
    pub fn describe(json: &Json) -> Result<Option<Self>> {
        family_of(json).map(|family| Self::read(family, json, false, None)).transpose()
    }

    /// Refuses a config that describes another model than the one we would compute. `dropout`
    /// replaces all of its dropout probabilities.
    pub fn to_run(json: &Json, dropout: Option<f64>) -> Result<Self> {
        let name: String = json.require("model_type")?;
        let family = family_of(json).ok_or_else(|| {
            let name = text_type(json);
            let shared = |one: &ModelType| one.name.bytes().zip(name.bytes()).take_while(|(a, b)| a == b).count();
            let nearest = ModelType::all().into_iter().filter(|one| shared(one) >= 3);
            let nearest = nearest.min_by_key(|one| (Reverse(shared(one)), one.name.len()));
            json.error(format!(
                "the architecture `{name}` is not supported{}. The language models are {}; the encoders are {}",
                nearest.map(|one| format!("; the nearest by name is `{}` ({})", one.name, one.models)).unwrap_or_default(),
                model_types(|one| one.generates),
                model_types(|one| !one.generates)
            ))
        })?;
        check_code(json, &name)?;
        if let Some(file) = json.get::<String>("transformers_weights")?
            && !file.starts_with("model.safetensors")
        {
            return Err(json.error(format!(
                "`transformers_weights` names {file}, but candle-tune reads only model.safetensors; rename that file, and remove the key"
            )));
        }
        Self::read(family, json, true, dropout)
    }

    /// Of a family that is not built in, only the name is known.
    pub fn maths(json: &Json) -> Result<Maths> {
        Ok(Self::describe(json)?.map_or_else(|| Maths::new(model_type(json)), |known| known.maths))
    }

    fn read(
        family: &'static Family,
        json: &Json,
        will_run: bool,
        dropout: Option<f64>,
    ) -> Result<Self> {
        let Family { model_type, mut computes_as, is_encoder, .. } = *family;
        let mut names = *family.names;
        if let Some(whole) = Multimodal::of(&json.fields) {
            (computes_as, names.prefix, names.classifier) = (whole.model_type, TEXT_MODEL, "");
        }
        let json = &text_config(json)?;
        let mut config = Reader { json, maths: Maths::new(computes_as), will_run, dropout };
        if config.flag("is_causal", !is_encoder)? == is_encoder {
            let sees = if is_encoder { "the whole text" } else { "only earlier tokens" };
            config.refuse(json.error(format!(
                "`is_causal` is {is_encoder}, and candle-tune supports `{model_type}` only with attention that sees {sees}"
            )))?;
        }
        if !family.varies_by_layer {
            config.refuse_keys(&["per_layer_config"])?;
        }
        let spec = (family.read)(&mut config)?;
        Ok(Self { family, names, spec, maths: config.maths })
    }

    /// Whether a checkpoint's tensor, by its whole name, is one that the model has no layer for: a
    /// tower's, one for predicting further tokens, or one of the [frozen constants](is_constant).
    pub fn has_no_layer_for(&self, name: &str) -> bool {
        let is_text = name.starts_with(TEXT_MODEL) || name.starts_with(HEAD);
        (self.names.prefix == TEXT_MODEL && !is_text)
            || name.starts_with("mtp.")
            || is_constant(name)
            || name.trim_end_matches(".weight").ends_with(DISTANCE_BIAS)
            || self.is_spare(name)
    }

    /// Whether it can have such tensors.
    pub fn has_more_than_layers(&self) -> bool {
        self.names.prefix == TEXT_MODEL
            || self.spec.gemma4.is_some()
            || self.spec.attentions().any(|attention| attention.has_sinks)
            || self.spec.attentions().count() < self.spec.blocks.len()
    }

    /// Whether the layer at `path` weighs experts.
    pub fn is_router(&self, path: &str) -> bool {
        self.spec.experts().is_some()
            && [self.names.router, SHARED_GATE].iter().any(|end| path.ends_with(end))
    }

    /// Whether it is for the keys and values of a block that uses another's.
    pub fn is_spare(&self, name: &str) -> bool {
        let of_block = |(index, block): (usize, &BlockSpec)| {
            let shares =
                block.attention().is_some_and(|it| matches!(it.key_values, KeyValues::Shared(_)));
            shares
                && ["k", "v"].iter().any(|part| {
                    name.starts_with(&format!("{}.self_attn.{part}_", self.names.block_path(index)))
                })
        };
        self.spec.gemma4.is_some() && self.spec.blocks.iter().enumerate().any(of_block)
    }
}

/// A model that was saved from a Python class of its own, such as `LlamaEncoderModel`, is another
/// model under a built-in `model_type`. Many ordinary models bring code too, under the usual names.
fn check_code(json: &Json, model_type: &str) -> Result<()> {
    let Some(code) = json.object("auto_map")? else { return Ok(()) };
    let family = model_type.trim_end_matches("_text").replace(['-', '_'], "");
    let is_built_in = |class: &str| {
        let class = class.to_lowercase().replace('_', "");
        let heads = ["model", "for", "lmhead"];
        class.strip_prefix(&family).is_some_and(|rest| heads.iter().any(|to| rest.starts_with(to)))
    };
    let mut models = code.fields.iter().filter(|(key, _)| key.starts_with("AutoModel"));
    let own = models.find_map(|(_, path)| {
        path.as_str()?.rsplit('.').next().filter(|class| !is_built_in(class))
    });
    let used = json.list::<String>("architectures")?;
    match own {
        Some(class) if !used.iter().any(|class| is_built_in(class)) => Err(json.error(format!(
            "`auto_map` names the model's own class `{class}`, which candle-tune cannot run; if that computes the same as transformers' `{model_type}`, remove `auto_map` from a copy of the model"
        ))),
        _ => Ok(()),
    }
}
