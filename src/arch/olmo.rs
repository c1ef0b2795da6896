//! OLMo 2: Llama with each branch's norm after it, and norms over all queries and over all keys.
//! OLMo 3 adds windows, within which RoPE is not scaled.

use super::dialect::{Gguf, Head, Windows};
use super::family::{Family, TokenizerClass};
use super::llama::{self, LLAMA};
use super::names::Names;
use super::reader::Reader;
use super::rope::{self, SLIDING};
use super::spec::{QkNorm, Spec};
use super::variant::{Variant, full_every};
use crate::error::Result;

pub(super) const OLMO2: Family = Family {
    model_type: "olmo2",
    title: "OLMo 2",
    computes_as: "olmo2",
    names: &Names {
        attention_norm: "",
        mlp_norm: "",
        output_norms: ["post_attention_layernorm", "post_feedforward_layernorm"],
        ..llama::NAMES
    },
    tokenizer: TokenizerClass::Always(TokenizerClass::GENERIC),
    gguf: Some(Gguf {
        head: Head::Separate,
        windows: Windows::Periodic(4),
        lacks: |spec| {
            let thetas =
                Vec::from_iter(spec.attentions().flat_map(|it| &it.rope).map(|it| it.theta));
            thetas
                .iter()
                .any(|&own| own != thetas[0])
                .then_some("a `rope_theta` for each layer type")
        },
        ..Gguf::named("olmo2")
    }),
    defaults: r#"{"vocab_size": 50304, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5,
        "pad_token_id": 1}"#,
    read: read_olmo2,
    ..LLAMA
};

pub(super) const OLMO3: Family = Family {
    model_type: "olmo3",
    title: "OLMo 3",
    computes_as: "olmo3",
    defaults: r#"{"vocab_size": 50304, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5,
        "pad_token_id": 1, "rope_theta": 5e5}"#,
    read: read_olmo3,
    ..OLMO2
};

fn variant(config: &Reader<'_>) -> Result<Variant> {
    Ok(Variant { qk_norm: Some(QkNorm::AllHeads), ..Variant::with_attention_bias(config)? })
}

fn read_olmo2(config: &mut Reader<'_>) -> Result<Spec> {
    let variant = variant(config)?;
    llama::read_variant(config, variant)
}

fn read_olmo3(config: &mut Reader<'_>) -> Result<Spec> {
    let variant = Variant {
        window: llama::sliding_window(config)?.map(|size| (size, 0)),
        layer_types: full_every(config, 4, SLIDING)?,
        rope: Some(rope::Settings::by_layer_type(config, 500_000.0)?.into()),
        ..variant(config)?
    };
    llama::read_variant(config, variant)
}
