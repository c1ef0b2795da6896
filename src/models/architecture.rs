//! Refuses a config that describes another model than the one we would compute.

use super::config;
use super::family::FAMILIES;
use crate::checkpoint::{Checkpoint, ENCODERS};
use crate::error::Result;
use crate::json::Json;

impl Checkpoint {
    /// Checks from the config alone that the architecture is built in. Loading a
    /// [`CausalLm`](crate::CausalLm) or a [`Classifier`](crate::Classifier) does so too; call this
    /// to know before you read any data. The tokenizer, [merging](crate::merge) and
    /// [hosting](crate::host) work for other architectures as well.
    pub fn check_architecture(&self) -> Result<()> {
        let (json, is_encoder) = (self.config(), self.is_encoder());
        let name: String = json.require("model_type")?;
        if !is_encoder && name != "gpt2" && !FAMILIES.contains(&name.as_str()) {
            return Err(json.error(format!(
                "the architecture `{name}` is not supported; gpt2, {} are, and as classifiers {}",
                FAMILIES.join(", "),
                ENCODERS.join(", ")
            )));
        }
        if json.get("is_causal")? == Some(is_encoder) {
            let sees = if is_encoder { "the whole text" } else { "only earlier tokens" };
            return Err(json.error(format!(
                "`is_causal` is {is_encoder}, and candle-tune supports `{name}` only with attention that sees {sees}"
            )));
        }
        config::refuse(json, &["per_layer_config"])?;
        check_code(json, &name)?;
        match json.get::<String>("transformers_weights")? {
            Some(file) if !file.starts_with("model.safetensors") => Err(json.error(format!(
                "`transformers_weights` names {file}, but candle-tune reads only model.safetensors; rename that file, and remove the key"
            ))),
            _ => Ok(()),
        }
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
