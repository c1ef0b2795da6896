//! A GGUF file as a model of a built-in family. The config that is made for it is described for
//! llama.cpp again, and that description has to be the file's.

use std::collections::HashSet;

use candle_core::quantized::gguf_file;
use serde_json::{Map, Value, json};

use super::config::Config;
use super::keys::{Contents, Keys};
use super::{GgufModel, GgufWeight};
use crate::arch::architecture::named;
use crate::error::Result;
use crate::wording::some_of;

/// llama.cpp's architecture, and transformers' `model_type` and class.
const KNOWN: [(&str, &str, &str); 16] = [
    ("gemma2", "gemma2", "Gemma2ForCausalLM"),
    ("gemma3", "gemma3_text", "Gemma3ForCausalLM"),
    ("gemma4", "gemma4_text", "Gemma4ForCausalLM"),
    ("gpt2", "gpt2", "GPT2LMHeadModel"),
    ("granite", "granite", "GraniteForCausalLM"),
    ("lfm2", "lfm2", "Lfm2ForCausalLM"),
    ("llama", "llama", "LlamaForCausalLM"),
    ("mistral3", "ministral3", "Ministral3ForCausalLM"),
    ("olmo2", "olmo2", "Olmo2ForCausalLM"),
    ("phi3", "phi3", "Phi3ForCausalLM"),
    ("qwen2", "qwen2", "Qwen2ForCausalLM"),
    ("qwen3", "qwen3", "Qwen3ForCausalLM"),
    ("qwen35", "qwen3_5_text", "Qwen3_5ForCausalLM"),
    ("qwen35moe", "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
    ("qwen3moe", "qwen3_moe", "Qwen3MoeForCausalLM"),
    ("smollm3", "smollm3", "SmolLM3ForCausalLM"),
];

pub(crate) struct GgufBase {
    pub config: Map<String, Value>,
    /// The file has each of these, in that shape, or for an expert as a part of a tensor.
    pub weights: Vec<GgufWeight>,
    /// Whether the blocks' matrices are `[in, out]` in transformers.
    pub is_conv1d: bool,
}

/// A number keeps the digits with which it would be written.
pub(crate) fn gguf_json(value: &gguf_file::Value) -> Value {
    use gguf_file::Value::*;
    match value {
        U8(number) => json!(number),
        I8(number) => json!(number),
        U16(number) => json!(number),
        I16(number) => json!(number),
        U32(number) => json!(number),
        I32(number) => json!(number),
        U64(number) => json!(number),
        I64(number) => json!(number),
        F32(number) => json!(number.to_string().parse::<f64>().ok()),
        F64(number) => json!(number),
        Bool(flag) => json!(flag),
        String(text) => json!(text),
        Array(items) => items.iter().map(gguf_json).collect(),
    }
}

impl GgufBase {
    /// Refuses a file with any setting or tensor that the model would not have.
    pub fn of(file: &Contents<'_>) -> Result<Self> {
        let all = file.keys;
        let architecture: String = all.require("general.architecture")?;
        let known = KNOWN.iter().find(|known| known.0 == architecture);
        let &(_, mut model_type, mut class) = known.ok_or_else(|| {
            let names = KNOWN.map(|known| known.0).join(", ");
            all.error(format!(
                "the architecture `{architecture}` cannot be read from a GGUF file; {names} can"
            ))
        })?;
        let family = named(model_type).expect("it is built in");
        let mut keys = Keys::new(all, &architecture);
        let mut config = Config::read(family.gguf.expect("it has one"), &mut keys, file)?;
        if model_type == "olmo2" && config.0.contains_key("sliding_window") {
            (model_type, class) = ("olmo3", "Olmo3ForCausalLM");
        } else if config.0.contains_key("num_local_experts") {
            (model_type, class) = ("mixtral", "MixtralForCausalLM");
        }
        config.set("model_type", model_type);
        config.set("architectures", [class]);
        for (role, key) in [("bos", "bos"), ("eos", "eos"), ("pad", "padding")] {
            let id = all.get::<u32>(&format!("tokenizer.ggml.{key}_token_id"))?;
            config.set(&format!("{role}_token_id"), id);
        }

        let model = GgufModel::of(&all.with_fields(config.0.clone()))?;
        check_settings(&keys, &model)?;
        check_rope(file, &model)?;
        let GgufModel { mut weights, rope_factors, spec, .. } = model;
        weights.truncate(weights.len() - usize::from(spec.is_tied()));
        let mut names = HashSet::<String>::from_iter(weights.iter().map(GgufWeight::name));
        names.extend(rope_factors.iter().map(|(name, _)| format!("{name}.weight")));
        let further = all.get_or(&keys.whole("nextn_predict_layers"), 0)? > 0;
        let is_spare = |name: &str| {
            let mut parts = name.split('.').skip(1);
            let Some(index) = parts.next().and_then(|it| it.parse::<usize>().ok()) else {
                return false;
            };
            // Gemma 4's files keep keys and values for blocks that use another's.
            let is_idle = ["attn_k", "attn_v", "attn_k_norm"].contains(&parts.next().unwrap_or(""));
            (further && index >= spec.blocks.len())
                || (spec.gemma4.is_some()
                    && is_idle
                    && !names.contains(&format!("blk.{index}.attn_k.weight")))
        };
        let unknown = file.shapes.keys().filter(|name| !names.contains(*name) && !is_spare(name));
        let unknown = some_of(unknown, ", ");
        if !unknown.is_empty() {
            return Err(all.error(format!("`{model_type}` has no place for the tensors {unknown}")));
        }
        for weight in &weights {
            let (name, wanted) = (weight.name(), &weight.shape);
            let found = file
                .shapes
                .get(&name)
                .ok_or_else(|| all.error(format!("it has no tensor `{name}`")))?;
            // llama.cpp writes a matrix of one row as a vector.
            if found != wanted && wanted.strip_prefix(&[1]) != Some(found) {
                return Err(all.error(format!(
                    "`{name}` is {found:?}, but its settings call for {wanted:?}"
                )));
            }
        }
        let apart = |weight: GgufWeight| weight.apart(model_type == "mixtral");
        let weights = weights.into_iter().flat_map(apart).collect();
        Ok(Self { config: config.0, weights, is_conv1d: family.names.is_conv1d })
    }
}

/// Each key that the config did not take must follow from it, or be off.
fn check_settings(keys: &Keys<'_>, model: &GgufModel) -> Result<()> {
    for (key, value) in keys.others() {
        let fits = match model.settings.iter().find(|own| own.0 == *key) {
            // The embedding's rows decide, and a converter may have dropped unused ones.
            _ if key.ends_with(".vocab_size") => true,
            // llama.cpp takes this for whether Granite has RoPE at all.
            _ if key == "granite.rope.scaling.finetuned" => *value == true,
            _ if key.ends_with(".finetuned") => true,
            Some((_, own)) => gguf_json(own) == *value,
            None if key.ends_with(".causal") => *value == true,
            None => value.as_f64() == Some(0.0) || *value == false,
        };
        if !fits {
            return Err(keys
                .all
                .error(format!("`{key}` is {value}, and candle-tune does not support that")));
        }
    }
    Ok(())
}

fn check_rope(file: &Contents<'_>, model: &GgufModel) -> Result<()> {
    for (name, own) in &model.rope_factors {
        let found = (file.vector)(&format!("{name}.weight"))?.unwrap_or_default();
        let is_near = |(a, b): (&f32, &f32)| (a / b - 1.0).abs() < 1e-4;
        if found.len() != own.len() || !found.iter().zip(own).all(is_near) {
            let what =
                "has factors that no RoPE of a published model gives, so no config can be made";
            return Err(file.keys.error(format!("`{name}.weight` {what}")));
        }
    }
    Ok(())
}
