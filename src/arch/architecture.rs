//! Finds a config's family, and reads the config with it.

use super::family::Family;
use super::maths::Maths;
use super::reader::Reader;
use super::spec::Spec;
use super::{bert, deberta, gpt2, granite, llama, mistral, qwen};
use crate::error::Result;
use crate::json::Json;

static FAMILIES: &[Family] = &[
    gpt2::GPT2,
    llama::LLAMA,
    mistral::MISTRAL,
    qwen::QWEN2,
    qwen::QWEN3,
    granite::GRANITE,
    bert::BERT,
    bert::ROBERTA,
    bert::XLM_ROBERTA,
    deberta::DEBERTA,
];

/// For messages.
pub(crate) fn model_type(json: &Json) -> &str {
    json.fields.get("model_type").and_then(|name| name.as_str()).unwrap_or_default()
}

/// A list of the built-in families of some kind, for messages.
pub(crate) fn model_types(is_wanted: fn(&Family) -> bool) -> String {
    let wanted = FAMILIES.iter().filter(|family| is_wanted(family));
    Vec::from_iter(wanted.map(|family| family.model_type)).join(", ")
}

/// `None` if the family is not built in.
pub(crate) fn family_of(json: &Json) -> Option<&'static Family> {
    FAMILIES.iter().find(|family| family.model_type == model_type(json))
}

/// One model of a built-in family.
pub(crate) struct Architecture {
    pub family: &'static Family,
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
            json.error(format!(
                "the architecture `{name}` is not supported; {} are, and as classifiers {}",
                model_types(|family| !family.is_encoder),
                model_types(|family| family.is_encoder)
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
        let Family { model_type, computes_as, is_encoder, .. } = *family;
        let mut config = Reader { json, maths: Maths::new(computes_as), will_run, dropout };
        if config.flag("is_causal", !is_encoder)? == is_encoder {
            let sees = if is_encoder { "the whole text" } else { "only earlier tokens" };
            config.refuse(json.error(format!(
                "`is_causal` is {is_encoder}, and candle-tune supports `{model_type}` only with attention that sees {sees}"
            )))?;
        }
        config.refuse_keys(&["per_layer_config"])?;
        let spec = (family.read)(&mut config)?;
        Ok(Self { family, spec, maths: config.maths })
    }
}

/// A model that was saved from a Python class of its own, such as `LlamaEncoderModel`, is another
/// model under a built-in `model_type`. Many ordinary models bring code too, under the usual names.
fn check_code(json: &Json, model_type: &str) -> Result<()> {
    let Some(code) = json.object("auto_map")? else { return Ok(()) };
    let family = model_type.replace('-', "");
    let is_built_in = |class: &str| {
        let class = class.to_lowercase();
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
