//! LFM2: most blocks have a short gated convolution in place of attention.

use super::dialect::{Gguf, first_of};
use super::family::Family;
use super::llama::{self, LLAMA};
use super::names::Names;
use super::reader::{Reader, positive};
use super::rope::FULL;
use super::spec::{HeadSpec, MixerSpec, QkNorm, Spec};
use super::variant::{Variant, block_count};
use crate::error::Result;

pub(super) const LFM2: Family = Family {
    model_type: "lfm2",
    title: "LFM2, LFM2.5",
    computes_as: "lfm2",
    names: &Names {
        final_norm: "embedding_norm",
        attention_norm: "operator_norm",
        qk_norms: ["self_attn.q_layernorm", "self_attn.k_layernorm"],
        attention_output: "self_attn.out_proj",
        mlp_norm: "ffn_norm",
        mlp_inputs: &["feed_forward.w1", "feed_forward.w3"],
        mlp_output: "feed_forward.w2",
        classifier: "",
        ..llama::NAMES
    },
    gguf: Some(Gguf {
        renamed: &[("output_norm", "token_embd_norm")],
        lacks,
        ..Gguf::named("lfm2")
    }),
    defaults: r#"{"vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288,
        "num_key_value_heads": 8, "max_position_embeddings": 128000, "norm_eps": 1e-5,
        "pad_token_id": 0, "rope_theta": 1e6, "tie_word_embeddings": true,
        "block_ffn_dim_multiplier": 1}"#,
    read,
    // This older key would win over `tie_word_embeddings`.
    complete_config: |config| {
        if let Some(tied) = config.shift_remove("tie_embedding") {
            config.insert("tie_word_embeddings".into(), tied);
        }
    },
    ..LLAMA
};

fn read(config: &mut Reader<'_>) -> Result<Spec> {
    let json = config.json;
    let attending = json.get::<Vec<usize>>("full_attn_idxs")?;
    let kind = |index| {
        if attending.as_ref().is_none_or(|all| all.contains(&index)) { FULL } else { "conv" }
    };
    let (kernel_size, bias) = (config.size("conv_L_cache", 3)?, config.flag("conv_bias", false)?);
    let variant = Variant {
        qk_norm: Some(QkNorm::PerHead),
        epsilon_key: "norm_eps",
        activation_key: "",
        layer_types: Some((0..block_count(config)?).map(kind).collect()),
        other_mixer: Some(("conv", MixerSpec::ShortConv { kernel_size, bias })),
        ..Variant::PLAIN
    };
    let mut spec = llama::read_variant(config, variant)?;
    spec.attentions_mut().for_each(|attention| attention.dropout = 0.0);
    spec.head = HeadSpec::language_model(json.get_or("tie_embedding", spec.is_tied())?);

    let mut size = config.size("block_ff_dim", spec.blocks[0].mlp.intermediate_size)?;
    if json.get_or("block_auto_adjust_ff_dim", true)? {
        const FACTOR: &str = "block_ffn_dim_multiplier";
        size = 2 * size / 3;
        if json.is_set(FACTOR) {
            let scaled = (positive(json, FACTOR, None)? * size as f64) as u32 as usize;
            size = scaled.next_multiple_of(config.size("block_multiple_of", 256)?);
        }
    }
    spec.blocks.iter_mut().for_each(|block| block.mlp.intermediate_size = size);
    Ok(spec)
}

/// In llama.cpp.
fn lacks(spec: &Spec) -> Option<&'static str> {
    let first = spec.blocks.iter().find_map(|block| match block.mixer {
        MixerSpec::ShortConv { kernel_size, bias } => Some((kernel_size, bias)),
        _ => None,
    });
    let Some((size, bias)) = first else { return Some("`layer_types` without `conv`") };
    first_of([(bias, "`conv_bias`"), (size == 1, "a `conv_L_cache` of 1")])
}
