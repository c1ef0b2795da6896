//! Granite: Llama with factors on the embeddings, attention's scores, the branches and the logits.

use super::family::{Family, Gguf, TokenizerClass};
use super::llama::{self, LLAMA};
use super::names::Names;
use super::reader::Reader;
use super::spec::{HeadSpec, Spec};
use crate::error::Result;

pub(super) const GRANITE: Family = Family {
    model_type: "granite",
    title: "Granite",
    computes_as: "granite",
    names: &Names { classifier: "", ..llama::NAMES },
    tokenizer: TokenizerClass::Always(TokenizerClass::GENERIC),
    gguf: Some(Gguf { architecture: "granite", has_scales: true, ..llama::GGUF }),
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
