//! Reads `adapter_config.json`, and refuses options that would change the maths.

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Reason;
use crate::error::Result;
use crate::json::Json;
use crate::lora::{Bias, LoraConfig, Targets};
use crate::nn::matching::has_part;

/// The keys that loading reads.
const UNDERSTOOD: &[&str] = &[
    "peft_type",
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "use_dora",
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "rank_pattern",
    "alpha_pattern",
    "init_lora_weights",
    "ensure_weight_tying",
    "base_model_name_or_path",
    "revision",
    "task_type",
    "bias",
    "modules_to_save",
    "trainable_token_indices",
];

/// The keys that cannot change a trained adapter's output. Any other key that is set is a variant
/// that we lack.
const HARMLESS: &[&str] = &[
    "fan_in_fan_out",
    "inference_mode",
    "auto_mapping",
    "peft_version",
    "megatron_core",
    "qalora_group_size",
    "loftq_config",
    "eva_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
    "runtime_config",
];

/// The starts that leave the base model as it is. The others train against altered weights.
const PLAIN_INITS: &[&str] = &["gaussian", "eva", "orthogonal", "nora", "mica"];

pub(super) fn base_model(json: &Json) -> Result<Option<String>> {
    Ok(json.get::<String>("base_model_name_or_path")?.filter(|name| !name.is_empty()))
}

/// transformers' name for the adapter's model, which PEFT records where it is given no task.
pub(super) fn class(json: &Json) -> Result<Option<String>> {
    json.object("auto_mapping")?.map_or(Ok(None), |mapping| mapping.get("base_model_class"))
}

pub(super) fn lora_config(json: &Json) -> Result<LoraConfig> {
    let kind: String = json.require("peft_type")?;
    if kind != "LORA" {
        return Err(json.error(format!("`peft_type` is `{kind}`; only LORA is supported")));
    }
    let is_foreign =
        |key: &&str| json.is_set(key) && !UNDERSTOOD.contains(key) && !HARMLESS.contains(key);
    let foreign: Vec<_> = json.fields.keys().map(String::as_str).filter(is_foreign).collect();
    if !foreign.is_empty() {
        return Err(json.error(format!("candle-tune does not support `{}`", foreign.join("`, `"))));
    }
    if let Some(Value::String(init)) = json.get("init_lora_weights")?
        && !PLAIN_INITS.contains(&&*init.to_lowercase())
    {
        return Err(json.error(format!(
            "`init_lora_weights` is `{init}`, so the adapter belongs to altered base weights; convert it to a plain LoRA adapter in PEFT"
        )));
    }

    let parameters: Vec<String> = json.list("target_parameters")?;
    let usual = if parameters.is_empty() { Targets::Default } else { Targets::Names(Vec::new()) };
    let mut config = LoraConfig::new(json.get_or("r", 8)?)
        .alpha(json.get_or("lora_alpha", 8.0)?)
        .dropout(json.get_or("lora_dropout", 0.0)?)
        .rslora(json.get_or("use_rslora", false)?)
        .dora(json.get_or("use_dora", false)?)
        .targets(targets(json, "target_modules")?.unwrap_or(usual));
    config.parameters = Some(parameters);
    config.exclude = targets(json, "exclude_modules")?;
    config.layers = Some(json.list("layers_to_transform")?).filter(|layers| !layers.is_empty());
    config.layer_lists = json.list("layers_pattern")?;
    config.layer_lists.retain(|list| !list.is_empty());
    config.rank_patterns = patterns(json, "rank_pattern")?;
    config.alpha_patterns = patterns(json, "alpha_pattern")?;
    let Declared { modules, bias } = Declared::read(json)?;
    (config.full, config.bias) = (modules, bias);
    config.validate().map_err(|fault| json.error(fault.to_string()))?;
    Ok(config)
}

/// The rows of `trainable_token_indices`, by the name of their layer. No name means the embedding.
pub(super) fn token_rows(json: &Json) -> Result<Vec<(Option<String>, Vec<u32>)>> {
    const KEY: &str = "trainable_token_indices";
    Ok(match json.fields.get(KEY) {
        Some(Value::Object(_)) => {
            patterns(json, KEY)?.into_iter().map(|(name, rows)| (Some(name), rows)).collect()
        }
        _ => Vec::from_iter(
            json.get::<Vec<u32>>(KEY)?.filter(|rows| !rows.is_empty()).map(|rows| (None, rows)),
        ),
    })
}

/// What a config says is trained besides the factors.
pub(super) struct Declared {
    pub modules: Vec<String>,
    pub bias: Bias,
}

impl Declared {
    pub fn read(json: &Json) -> Result<Self> {
        let mut modules: Vec<String> = json.list("modules_to_save")?;
        if json.get::<String>("task_type")?.is_some_and(|task| task.ends_with("_CLS")) {
            modules.extend(["classifier", "score"].map(Into::into));
        }
        let bias = match json.get::<String>("bias")?.as_deref() {
            None | Some("none") => Bias::None,
            Some("all") => Bias::All,
            Some(only) if only.ends_with("_only") => Bias::LoraOnly,
            Some(other) => {
                return Err(json.error(format!("`bias` is `{other}`, not none, all or lora_only")));
            }
        };
        Ok(Self { modules, bias })
    }

    /// Why PEFT would have stored this tensor.
    pub fn reason(&self, name: &str, shape: &[usize]) -> Reason {
        let has = |parts: &[&str]| parts.iter().any(|part| has_part(name, part));
        if has(&["lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B"]) {
            Reason::Factors
        } else if has(&["lora_magnitude_vector"]) {
            Reason::Magnitudes
        } else if has(&["trainable_tokens_delta"]) {
            Reason::TokenRows
        } else if has(&["modules_to_save", "original_module"]) {
            Reason::Duplicate
        } else if self.modules.iter().any(|module| has_part(name, module))
            || (self.bias != Bias::None && name.ends_with(".bias"))
        {
            Reason::Trained
        } else if shape.len() == 2 && name.ends_with(".weight") {
            Reason::Unchecked
        } else {
            Reason::Other
        }
    }
}

fn targets(json: &Json, key: &str) -> Result<Option<Targets>> {
    Ok(match json.get(key)? {
        Some(Value::String(text)) if text.eq_ignore_ascii_case("all-linear") => {
            Some(Targets::AllLinear)
        }
        Some(Value::String(text)) => Some(Targets::Regex(text)),
        _ => json.get(key)?.map(Targets::Names),
    })
}

/// In the file's order, because the first match wins.
fn patterns<T: DeserializeOwned>(json: &Json, key: &str) -> Result<Vec<(String, T)>> {
    let Some(map) = json.object(key)? else { return Ok(Vec::new()) };
    map.fields.keys().map(|pattern| Ok((pattern.clone(), map.require(pattern)?))).collect()
}
