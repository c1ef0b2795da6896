//! Mistral: Llama with a sliding window. Ministral 3 also makes its queries grow with their position.

use candle_core::quantized::gguf_file::Value;

use super::dialect::{self, Gguf};
use super::family::{Family, TokenizerClass};
use super::llama::{self, LLAMA};
use super::reader::Reader;
use super::rope;
use super::spec::Spec;
use super::variant::Variant;
use crate::error::Result;

pub(super) const MISTRAL: Family = Family {
    model_type: "mistral",
    title: "Mistral",
    tokenizer: TokenizerClass::Always(TokenizerClass::GENERIC),
    defaults: r#"{"intermediate_size": 14336, "num_key_value_heads": 8}"#,
    read,
    ..LLAMA
};

pub(super) const MINISTRAL3: Family = Family {
    model_type: "ministral3",
    title: "Ministral 3",
    computes_as: "ministral3",
    gguf: Some(Gguf {
        architecture: "mistral3",
        has_yarn_options: true,
        settings: |spec, _| {
            let scaling = spec.attentions().find_map(|it| it.query_scaling);
            let (beta, context) = scaling.unwrap_or_default();
            vec![
                ("attention.temperature_scale", Value::F32(beta)),
                ("rope.scaling.original_context_length", dialect::size(context as usize)),
            ]
        },
        ..llama::GGUF
    }),
    defaults: r#"{"vocab_size": 131072, "intermediate_size": 14336, "num_hidden_layers": 34,
        "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5, "pad_token_id": 11, "sliding_window": null,
        "rope_parameters": {"type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1,
            "mscale_all_dim": 1, "original_max_position_embeddings": 16384,
            "llama_4_scaling_beta": 0.1}}"#,
    read: read_ministral3,
    ..MISTRAL
};

fn read(config: &mut Reader<'_>) -> Result<Spec> {
    let window = llama::sliding_window(config)?.map(|size| (size, 0));
    llama::read_variant(config, Variant { window, ..Variant::PLAIN })
}

fn read_ministral3(config: &mut Reader<'_>) -> Result<Spec> {
    const BETA: &str = "llama_4_scaling_beta";
    config.refuse_keys(&["layer_types"])?;
    let (mut spec, rope) = (read(config)?, rope::Settings::of(config)?);
    let (beta, context) =
        (rope.json.get_or(BETA, 0.0)?, rope.original_context(config)?.ceil() as u32);
    config.maths.set(BETA, format!("{beta} for each {context} positions"));
    spec.attentions_mut().for_each(|attention| attention.query_scaling = Some((beta, context)));
    Ok(spec)
}
