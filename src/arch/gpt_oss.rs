//! gpt-oss: experts with biases and a clamped activation, attention with sinks, and a sliding window
//! in every other block.

use super::dialect::{self, Biases, Gguf, Head, Windows, first_of};
use super::experts;
use super::family::Family;
use super::llama::{self, LLAMA};
use super::names::Names;
use super::reader::Reader;
use super::rope::SLIDING;
use super::spec::{ExpertsSpec, Spec};
use super::variant::{Variant, full_every};
use crate::engine::kernels::activation::ClampedSwiglu;
use crate::error::Result;

const USUAL: ClampedSwiglu = ClampedSwiglu { alpha: 1.702, limit: 7.0 };

pub(super) const GPT_OSS: Family = Family {
    model_type: "gpt_oss",
    title: "gpt-oss",
    computes_as: "gpt_oss",
    names: &Names { router: "mlp.router", has_transposed_experts: true, ..llama::NAMES },
    gguf: Some(Gguf {
        renamed: &[("ffn_norm", "post_attention_norm")],
        biases: Biases::All,
        has_head_size: true,
        head: Head::Separate,
        windows: Windows::Periodic(2),
        is_published_truncated: true,
        lacks,
        ..Gguf::named("gpt-oss")
    }),
    defaults: r#"{"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
        "num_hidden_layers": 36, "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64,
        "sliding_window": 128, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
        "attention_bias": true, "rope_theta": 150000, "rope_parameters": {"rope_type": "yarn",
            "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}}"#,
    read,
    ..LLAMA
};

fn read(config: &mut Reader<'_>) -> Result<Spec> {
    let variant = Variant {
        mlp_bias: true,
        activation_key: "",
        window: llama::sliding_window(config)?.map(|size| (size, 0)),
        layer_types: full_every(config, 2, SLIDING)?,
        ..Variant::with_attention_bias(config)?
    };
    let mut spec = llama::read_variant(config, variant)?;
    spec.attentions_mut().for_each(|attention| attention.has_sinks = true);
    let clamped = Some(ClampedSwiglu {
        alpha: config.number("swiglu_alpha", USUAL.alpha.into())? as f32,
        limit: config.number("swiglu_limit", USUAL.limit.into())? as f32,
    });
    let experts = ExpertsSpec { clamped, ..experts::read(config, [128, 4])? };
    Ok(experts::everywhere(spec, experts, None))
}

/// In llama.cpp.
fn lacks(spec: &Spec) -> Option<&'static str> {
    first_of([
        (
            spec.experts().is_some_and(|experts| experts.clamped != Some(USUAL)),
            "another `swiglu_alpha` than 1.702 or another `swiglu_limit` than 7",
        ),
        (spec.attentions().any(|it| !it.output_bias), "an `attention_bias` of false"),
        (dialect::window(spec).is_none(), "models without a sliding window"),
    ])
}
