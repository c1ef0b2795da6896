//! Qwen3 and Qwen3.5 with experts. Qwen3.5 also has a shared one, which takes every token.

use super::dialect::{Gguf, first_of};
use super::family::Family;
use super::names::Names;
use super::qwen::{self, QWEN3};
use super::qwen3_5::{self, QWEN3_5};
use super::reader::Reader;
use super::spec::{ExpertsSpec, Spec};
use super::variant::Variant;
use super::{experts, llama};
use crate::error::Result;

const NAMES: Names = Names { router: "mlp.gate", ..llama::NAMES };
const SIZE: &str = "moe_intermediate_size";

pub(super) const QWEN3_MOE: Family = Family {
    model_type: "qwen3_moe",
    title: "Qwen3 with experts",
    computes_as: "qwen3_moe",
    names: &NAMES,
    gguf: Some(Gguf { has_head_size: true, lacks, ..Gguf::named("qwen3moe") }),
    defaults: r#"{"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
        "num_hidden_layers": 24, "num_key_value_heads": 4, "max_position_embeddings": 32768}"#,
    read: read_qwen3,
    ..QWEN3
};

pub(super) const QWEN3_5_MOE: Family = Family {
    model_type: "qwen3_5_moe_text",
    title: "Qwen3.5 with experts, without its towers",
    computes_as: "qwen3_5_moe_text",
    names: &Names { classifier: "", ..NAMES },
    gguf: Some(Gguf { architecture: "qwen35moe", ..qwen3_5::GGUF }),
    defaults: r#"{"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40,
        "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256,
        "max_position_embeddings": 32768, "partial_rotary_factor": 0.25}"#,
    read: read_qwen3_5,
    ..QWEN3_5
};

fn read_qwen3(config: &mut Reader<'_>) -> Result<Spec> {
    config.refuse_keys(&["layer_types"])?;
    let slides = config.json.get_or("use_sliding_window", false)?;
    let window = if slides { llama::sliding_window(config)?.map(|size| (size, 0)) } else { None };
    let variant = Variant { window, ..qwen::normed(config)? };
    let mut spec = llama::read_variant(config, variant)?;

    let mut experts = experts::read(config, [128, 8])?;
    experts.routing.renormalizes = config.flag("norm_topk_prob", false)?;
    let (size, step) = (config.size(SIZE, 768)?, config.size("decoder_sparse_step", 1)?);
    let dense: Vec<usize> = config.json.list("mlp_only_layers")?;
    for (index, block) in spec.blocks.iter_mut().enumerate() {
        if !dense.contains(&index) && (index + 1).is_multiple_of(step) {
            (block.mlp.intermediate_size, block.mlp.experts) = (size, Some(experts));
        }
    }
    Ok(spec)
}

fn read_qwen3_5(config: &mut Reader<'_>) -> Result<Spec> {
    let spec = (QWEN3_5.read)(config)?;
    let shared_size = Some(config.size("shared_expert_intermediate_size", 512)?);
    let experts = ExpertsSpec { shared_size, ..experts::read(config, [256, 8])? };
    Ok(experts::everywhere(spec, experts, Some(config.size(SIZE, 512)?)))
}

/// In llama.cpp.
fn lacks(spec: &Spec) -> Option<&'static str> {
    first_of([
        (spec.blocks.iter().any(|block| block.mlp.experts.is_none()), "blocks without experts"),
        (
            spec.experts().is_some_and(|experts| !experts.routing.renormalizes),
            "a `norm_topk_prob` of false",
        ),
    ])
}
