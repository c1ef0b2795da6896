//! Qwen3.5: three blocks in four have the gated delta rule in place of attention. The fourth has
//! attention with a gate on its output. For text, the three axes of its RoPE all hold the token's
//! position.

use super::dialect::{self, Gguf, first_of};
use super::family::{Family, TokenizerClass};
use super::llama::{self, LLAMA};
use super::reader::Reader;
use super::rope;
use super::spec::*;
use super::variant::{Variant, full_every};
use crate::error::Result;

const LINEAR: &str = "linear_attention";

pub(super) const QWEN3_5: Family = Family {
    model_type: "qwen3_5_text",
    title: "Qwen3.5 without its towers",
    computes_as: "qwen3_5_text",
    tokenizer: TokenizerClass::Always("Qwen3_5Tokenizer"),
    gguf: Some(GGUF),
    defaults: r#"{"vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16,
        "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25}"#,
    read,
    ..LLAMA
};

pub(super) const GGUF: Gguf = Gguf {
    renamed: &[("ffn_norm", "post_attention_norm")],
    has_head_size: true,
    settings: |spec, _| {
        let interval = dialect::size(interval(spec).unwrap_or_default());
        vec![dialect::sections(spec), ("full_attention_interval", interval)]
    },
    lacks,
    ..Gguf::named("qwen35")
};

fn read(config: &mut Reader<'_>) -> Result<Spec> {
    const HEADS: [&str; 2] = ["linear_num_key_heads", "linear_num_value_heads"];
    let delta = DeltaSpec {
        key_heads: config.count(HEADS[0], 16)?,
        value_heads: config.count(HEADS[1], 32)?,
        key_dim: config.count("linear_key_head_dim", 128)?,
        value_dim: config.count("linear_value_head_dim", 128)?,
        kernel_size: config.size("linear_conv_kernel_dim", 4)?,
        activation: config.activation("hidden_act", "silu")?,
    };
    config.divide((HEADS[1], delta.value_heads), (HEADS[0], delta.key_heads))?;
    let mut rope = rope::Settings::of(config)?;
    rope.may_be_partial = true;
    let period = config.size("full_attention_interval", 4)?;
    let variant = Variant {
        qk_norm: Some(QkNorm::PerHead),
        norm: |epsilon| NormSpec::ZeroCentered { epsilon },
        layer_types: full_every(config, period, LINEAR)?,
        other_mixer: Some((LINEAR, MixerSpec::DeltaNet(delta))),
        rope: Some(vec![rope]),
        ..Variant::with_attention_bias(config)?
    };
    let mut spec = llama::read_variant(config, variant)?;
    spec.attentions_mut().for_each(|attention| attention.has_gate = true);
    Ok(spec)
}

fn interval(spec: &Spec) -> Option<usize> {
    dialect::period(spec, |block| block.attention().is_some())
}

/// In llama.cpp.
fn lacks(spec: &Spec) -> Option<&'static str> {
    let MixerSpec::DeltaNet(delta) = spec.blocks[0].mixer else {
        return Some("`layer_types` that begin with full attention");
    };
    first_of([
        (
            interval(spec).is_none(),
            "`layer_types` in which full attention does not come at even steps",
        ),
        (
            delta.key_dim != delta.value_dim,
            "a `linear_value_head_dim` other than `linear_key_head_dim`",
        ),
        (delta.kernel_size == 1, "a `linear_conv_kernel_dim` of 1"),
    ])
}
