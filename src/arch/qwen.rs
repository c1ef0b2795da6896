//! Qwen2, which is Llama with biases on queries, keys and values, and Qwen3, which has norms on
//! queries and keys. Their later blocks may have a sliding window.

use serde_json::{Map, Value};

use super::dialect::{self, Biases, Gguf};
use super::family::{Family, TokenizerClass};
use super::llama::{self, LLAMA};
use super::names::Names;
use super::reader::Reader;
use super::spec::{QkNorm, Spec};
use super::variant::Variant;
use crate::error::Result;

pub(super) const QWEN2: Family = Family {
    model_type: "qwen2",
    title: "Qwen2, Qwen2.5",
    tokenizer: TokenizerClass::Always("Qwen2Tokenizer"),
    gguf: Some(GGUF),
    defaults: r#"{"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32}"#,
    read: read_qwen2,
    complete_config: name_a_window,
    ..LLAMA
};

pub(super) const QWEN3: Family = Family {
    model_type: "qwen3",
    title: "Qwen3",
    tokenizer: TokenizerClass::Default("Qwen2Tokenizer"),
    gguf: Some(Gguf { architecture: "qwen3", has_head_size: true, ..GGUF }),
    defaults: r#"{"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
        "head_dim": 128}"#,
    read: read_qwen3,
    ..LLAMA
};

/// For text, the three axes of its RoPE all hold the token's position.
pub(super) const QWEN3_VL: Family = Family {
    model_type: "qwen3_vl_text",
    title: "",
    names: &Names { classifier: "", ..llama::NAMES },
    gguf: Some(Gguf {
        architecture: "qwen3vl",
        has_head_size: true,
        settings: |spec, config| {
            // With this, the base's file for images fits the exported model.
            let vision = config.fields.get("vision_config");
            let layers = vision.and_then(|it| it.get("deepstack_visual_indexes")?.as_array());
            vec![
                dialect::sections(spec),
                ("n_deepstack_layers", dialect::size(layers.map_or(0, Vec::len))),
            ]
        },
        ..GGUF
    }),
    defaults: r#"{"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
        "head_dim": 128, "max_position_embeddings": 128000, "rope_theta": 5e5}"#,
    read: read_qwen3_vl,
    ..QWEN3
};

const GGUF: Gguf = Gguf { biases: Biases::Qkv, ..Gguf::named("qwen2") };

fn read_qwen2(config: &mut Reader<'_>) -> Result<Spec> {
    let variant = Variant { qkv_bias: true, window: window(config)?, ..Variant::PLAIN };
    llama::read_variant(config, variant)
}

fn read_qwen3(config: &mut Reader<'_>) -> Result<Spec> {
    let variant = Variant { window: window(config)?, ..normed(config)? };
    llama::read_variant(config, variant)
}

fn read_qwen3_vl(config: &mut Reader<'_>) -> Result<Spec> {
    let variant = normed(config)?;
    llama::read_variant(config, variant)
}

pub(super) fn normed(config: &Reader<'_>) -> Result<Variant> {
    Ok(Variant { qk_norm: Some(QkNorm::PerHead), ..Variant::with_attention_bias(config)? })
}

fn window(config: &Reader<'_>) -> Result<Option<(usize, usize)>> {
    let has_window = config.json.get_or("use_sliding_window", false)?;
    let size = if has_window { llama::sliding_window(config)? } else { None };
    Ok(size.zip(Some(config.json.get_or("max_window_layers", 28)?)))
}

/// candle's Qwen2 wants a number here even where there is no window.
fn name_a_window(config: &mut Map<String, Value>) {
    if config.get("sliding_window").is_none_or(Value::is_null) {
        let context = config.get("max_position_embeddings").and_then(Value::as_u64);
        config.insert("sliding_window".into(), context.unwrap_or(32_768).into());
    }
}
