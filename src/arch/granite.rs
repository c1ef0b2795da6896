//! Granite: Llama with factors on the embeddings, attention's scores, the branches and the logits.

use candle_core::quantized::gguf_file::Value;

use super::dialect::{Gguf, Settings};
use super::family::{Family, TokenizerClass};
use super::llama::{self, LLAMA};
use super::names::Names;
use super::reader::Reader;
use super::spec::{HeadSpec, Spec};
use crate::error::Result;
use crate::json::Json;

pub(super) const GRANITE: Family = Family {
    model_type: "granite",
    title: "Granite",
    computes_as: "granite",
    names: &Names { classifier: "", ..llama::NAMES },
    tokenizer: TokenizerClass::Always(TokenizerClass::GENERIC),
    gguf: Some(Gguf { architecture: "granite", settings, ..llama::GGUF }),
    read,
    ..LLAMA
};

fn read(config: &mut Reader<'_>) -> Result<Spec> {
    let mut spec = llama::read(config)?;
    spec.embeddings.scale = config.number("embedding_multiplier", 1.0)? as f32;
    for attention in spec.attentions_mut() {
        attention.heads.scale = config.number("attention_multiplier", 1.0)? as f32;
    }
    for block in &mut spec.blocks {
        block.branches.scale = config.number("residual_multiplier", 1.0)? as f32;
    }
    let logit_scale = config.number("logits_scaling", 1.0)?.recip() as f32;
    spec.head = HeadSpec::LanguageModel { tied: spec.is_tied(), logit_scale, softcap: None };
    Ok(spec)
}

/// For llama.cpp.
fn settings(spec: &Spec, _: &Json) -> Settings {
    let mut all = vec![
        ("embedding_scale", spec.embeddings.scale),
        ("residual_scale", spec.blocks[0].branches.scale),
    ];
    all.extend(spec.attentions().next().map(|it| ("attention.scale", it.heads.scale)));
    if let HeadSpec::LanguageModel { logit_scale, .. } = spec.head {
        all.push(("logit_scale", logit_scale.recip()));
    }
    all.into_iter().map(|(key, scale)| (key, Value::F32(scale))).collect()
}
