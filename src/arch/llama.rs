//! Llama, and the layout that most decoders share with it.

use super::dialect::{Biases, Gguf};
use super::family::{Family, TokenizerClass};
use super::names::Names;
use super::reader::{Reader, token_ids};
use super::rope;
use super::spec::*;
use super::variant::Variant;
use crate::engine::kernels::activation::Function;
use crate::engine::kernels::attention::AttnMask;
use crate::error::Result;

pub(super) const LLAMA: Family = Family {
    model_type: "llama",
    title: "Llama, SmolLM2",
    computes_as: "llama",
    is_encoder: false,
    names: &NAMES,
    default_targets: &["q_proj", "v_proj"],
    tokenizer: TokenizerClass::Default(TokenizerClass::GENERIC),
    gguf: Some(GGUF),
    read,
    defaults: "{}",
    varies_by_layer: false,
    complete_config: |_| {},
};

pub(super) const GGUF: Gguf = Gguf {
    interleaves_heads: true,
    biases: Biases::All,
    has_head_size: true,
    has_rope_factors: true,
    has_long_rope: true,
    ..Gguf::named("llama")
};

pub(super) const NAMES: Names = Names {
    prefix: "model.",
    tokens: "embed_tokens",
    positions: "",
    token_types: "",
    embedding_projection: "",
    embedding_norm: "",
    blocks: "layers",
    final_norm: "norm",
    attention_norm: "input_layernorm",
    qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    qk_norms: ["self_attn.q_norm", "self_attn.k_norm"],
    attention_output: "self_attn.o_proj",
    mlp_norm: "post_attention_layernorm",
    mlp_inputs: &["mlp.gate_proj", "mlp.up_proj"],
    mlp_output: "mlp.down_proj",
    router: "",
    output_norms: ["", ""],
    pooler: "",
    classifier: "score",
    is_conv1d: false,
    has_transposed_experts: false,
    buffers: &[".inv_freq"],
};

pub(super) fn read(config: &mut Reader<'_>) -> Result<Spec> {
    let variant = Variant::with_biases(config)?;
    read_variant(config, variant)
}

pub(super) fn read_variant(config: &mut Reader<'_>, mut variant: Variant) -> Result<Spec> {
    const HEADS: &str = "num_attention_heads";
    const KV_HEADS: &str = "num_key_value_heads";
    let Variant { qkv_bias, output_bias, mlp_bias, qk_norm, .. } = variant;
    config.maths.set("attention_bias", qkv_bias);
    config.maths.set("mlp_bias", mlp_bias);
    config.maths.set("q_norm", qk_norm.is_some());

    let hidden_size = config.size("hidden_size", 4096)?;
    let num_heads = config.count(HEADS, 32)?;
    let num_kv_heads = config.count(KV_HEADS, num_heads)?;
    config.divide((HEADS, num_heads), (KV_HEADS, num_kv_heads))?;
    let head_dim = config.count("head_dim", hidden_size / num_heads)?;
    let norm = (variant.norm)(config.number(variant.epsilon_key, 1e-6)?);
    let settings =
        variant.rope.take().map_or_else(|| rope::Settings::of(config).map(|it| vec![it]), Ok)?;
    let ropes =
        settings.iter().map(|one| one.read(config, head_dim)).collect::<Result<Vec<_>>>()?;
    let dropout = config.dropout("attention_dropout", 0.0)?;
    let attention = |attn_mask| AttentionSpec {
        rope: if attn_mask == AttnMask::Causal { ropes.first() } else { ropes.last() }.cloned(),
        qk_norm,
        qkv_bias,
        output_bias,
        dropout,
        ..AttentionSpec::new(num_heads, num_kv_heads, head_dim, attn_mask)
    };
    let mlp = MlpSpec {
        intermediate_size: config.size("intermediate_size", 11_008)?,
        activation: match variant.activation_key {
            "" => Function::Silu,
            key => config.activation(key, "silu")?,
        },
        gated: true,
        bias: mlp_bias,
        experts: None,
    };
    let branches = BranchSpec { norm, pre_norm: true, scale: 1.0, dropout: 0.0 };
    let mixers = variant.mixers(config, attention)?;
    let blocks = mixers.into_iter().map(|mixer| BlockSpec { mixer, mlp, branches }).collect();

    let embeddings = EmbeddingSpec {
        padding: token_ids(config.json, "pad_token_id")?.first().copied(),
        ..EmbeddingSpec::new(config.size("vocab_size", 32_000)?, hidden_size)
    };
    let head = HeadSpec::language_model(config.json.get_or("tie_word_embeddings", false)?);
    Ok(Spec::new(hidden_size, embeddings, blocks, norm, head))
}

/// A config without the key has a window, and one with `null` has none.
pub(super) fn sliding_window(config: &Reader<'_>) -> Result<Option<usize>> {
    const KEY: &str = "sliding_window";
    (!config.json.is_null(KEY)).then(|| config.size(KEY, 4096)).transpose()
}
