//! Gemma 2 and 3: Llama with a norm after each branch too, norms that multiply by `1 + weight`,
//! scaled embeddings, and windows in most blocks. Gemma 2 caps its scores and logits. Gemma 3 has
//! norms on queries and keys instead, and another RoPE within the windows. EmbeddingGemma is a
//! Gemma 3 whose attention looks both ways.

use super::dialect;
use super::family::{Family, TokenizerClass};
use super::llama::{self, LLAMA};
use super::names::Names;
use super::reader::Reader;
use super::reader::positive;
use super::rope::{self, SLIDING};
use super::spec::*;
use super::variant::{Variant, full_every};
use crate::engine::kernels::attention::AttnMask;
use crate::error::Result;

const BOTH_WAYS: &str = "use_bidirectional_attention";

pub(super) const GEMMA2: Family = Family {
    model_type: "gemma2",
    title: "Gemma 2",
    computes_as: "gemma2",
    names: &NAMES,
    tokenizer: TokenizerClass::Default("GemmaTokenizer"),
    gguf: Some(dialect::GEMMA2),
    defaults: r#"{"vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "pad_token_id": 0,
        "max_position_embeddings": 8192, "tie_word_embeddings": true,
        "final_logit_softcapping": 30, "attn_logit_softcapping": 50}"#,
    read: read_gemma2,
    ..LLAMA
};

pub(super) const GEMMA3: Family = Family {
    model_type: "gemma3_text",
    title: "Gemma 3 (270M, 1B), EmbeddingGemma",
    computes_as: "gemma3_text",
    gguf: Some(dialect::GEMMA3),
    defaults: r#"{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "pad_token_id": 0,
        "max_position_embeddings": 131072, "tie_word_embeddings": true, "rope_theta": 1e6}"#,
    read: read_gemma3,
    ..GEMMA2
};

pub(super) const NAMES: Names = Names {
    mlp_norm: "pre_feedforward_layernorm",
    output_norms: ["post_attention_layernorm", "post_feedforward_layernorm"],
    ..llama::NAMES
};

fn read_gemma2(config: &mut Reader<'_>) -> Result<Spec> {
    config.refuse_keys(&[BOTH_WAYS])?;
    let variant = variant(config, 2)?;
    let mut spec = read_zero_centered(config, variant)?;
    for attention in spec.attentions_mut() {
        attention.heads.softcap = config.optional("attn_logit_softcapping")?;
    }
    Ok(spec)
}

fn read_gemma3(config: &mut Reader<'_>) -> Result<Spec> {
    let period = config.size("sliding_window_pattern", 6)?;
    let local = positive(config.json, "rope_local_base_freq", Some(10_000.0))?;
    let rope = Some(rope::Settings::by_layer_type(config, local)?.into());
    let variant = Variant { qk_norm: Some(QkNorm::PerHead), rope, ..variant(config, period)? };
    let mut spec = read_zero_centered(config, variant)?;
    if config.flag(BOTH_WAYS, false)? {
        for AttentionSpec { heads, .. } in spec.attentions_mut() {
            heads.attn_mask = match heads.attn_mask {
                AttnMask::Sliding(size) => AttnMask::Around(size / 2),
                _ => AttnMask::Full,
            };
        }
    }
    Ok(spec)
}

fn read_zero_centered(config: &mut Reader<'_>, variant: Variant) -> Result<Spec> {
    let mut spec =
        read(config, Variant { norm: |epsilon| NormSpec::ZeroCentered { epsilon }, ..variant })?;
    for attention in spec.attentions_mut() {
        attention.heads.scale = config.number("query_pre_attn_scalar", 256.0)?.powf(-0.5) as f32;
    }
    Ok(spec)
}

/// By default every `period`-th block sees the whole text.
pub(super) fn variant(config: &mut Reader<'_>, period: usize) -> Result<Variant> {
    Ok(Variant {
        activation_key: "hidden_activation",
        window: llama::sliding_window(config)?.map(|size| (size, 0)),
        layer_types: full_every(config, period, SLIDING)?,
        ..Variant::with_attention_bias(config)?
    })
}

/// What every Gemma has.
pub(super) fn read(config: &mut Reader<'_>, variant: Variant) -> Result<Spec> {
    let mut spec = llama::read_variant(config, variant)?;
    spec.embeddings.scale = (spec.hidden_size as f32).sqrt();
    let softcap = config.optional("final_logit_softcapping")?;
    spec.head = HeadSpec::LanguageModel { tied: spec.is_tied(), logit_scale: 1.0, softcap };
    Ok(spec)
}
