//! Phi-3 and Phi-4: Llama with fused projections, and RoPE that may turn only a part of each head.

use super::dialect::{self, Gguf};
use super::family::{Family, TokenizerClass};
use super::llama::{self, LLAMA};
use super::names::Names;
use super::reader::Reader;
use super::rope;
use super::spec::Spec;
use super::variant::Variant;
use crate::error::Result;

pub(super) const PHI3: Family = Family {
    model_type: "phi3",
    title: "Phi-3, Phi-3.5, Phi-4",
    computes_as: "phi3",
    names: &Names {
        qkv: &["self_attn.qkv_proj"],
        mlp_inputs: &["mlp.gate_up_proj"],
        ..llama::NAMES
    },
    default_targets: &["qkv_proj"],
    tokenizer: TokenizerClass::Always(TokenizerClass::GENERIC),
    gguf: Some(Gguf {
        has_long_rope: true,
        // Older versions of llama.cpp need the key.
        settings: |_, _| vec![("attention.sliding_window", dialect::size(0))],
        ..Gguf::named("phi3")
    }),
    defaults: r#"{"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192,
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5, "pad_token_id": 32000, "sliding_window": null}"#,
    read,
    ..LLAMA
};

/// transformers never applies `embd_pdrop`.
fn read(config: &mut Reader<'_>) -> Result<Spec> {
    config.refuse_keys(&["layer_types"])?;
    let mut rope = rope::Settings::of(config)?;
    rope.may_be_partial = true;
    // The first configs have other names for LongRoPE.
    if ["su", "yarn"].contains(&&*rope.kind()?) {
        rope.json.fields.insert("rope_type".into(), "longrope".into());
    }
    let window = llama::sliding_window(config)?.map(|size| (size, 0));
    let mut spec =
        llama::read_variant(config, Variant { window, rope: Some(vec![rope]), ..Variant::PLAIN })?;
    for block in &mut spec.blocks {
        block.branches.dropout = config.dropout("resid_pdrop", 0.0)?;
    }
    Ok(spec)
}
