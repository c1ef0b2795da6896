//! MPNet: RoBERTa without types of tokens, and with a bias on attention for each distance.

use super::bert::{self, Defaults, ROBERTA};
use super::family::{Family, TokenizerClass};
use super::names::Names;
use super::reader::Reader;
use super::spec::{PoolerSpec, Spec};
use crate::engine::kernels::activation::Function;
use crate::error::Result;

pub(super) const MPNET: Family = Family {
    model_type: "mpnet",
    title: "MPNet",
    computes_as: "mpnet",
    names: &Names {
        prefix: "mpnet.",
        attention_norm: "attention.LayerNorm",
        qkv: &["attention.attn.q", "attention.attn.k", "attention.attn.v"],
        attention_output: "attention.attn.o",
        ..*ROBERTA.names
    },
    default_targets: &["q", "v"],
    tokenizer: TokenizerClass::Default("MPNetTokenizer"),
    read,
    ..ROBERTA
};

/// transformers takes these whatever the config says.
const PADDING: u32 = 1;
pub(crate) const DISTANCE_BUCKETS: usize = 32;

fn read(config: &mut Reader<'_>) -> Result<Spec> {
    let defaults = Defaults { vocab_size: 30_527, ..bert::DEFAULTS };
    let head = |_: &mut Reader<'_>, usual| Ok(PoolerSpec::new(Function::Tanh, [usual; 2], usual));
    let mut spec = bert::read_encoder(config, defaults, head)?;
    let embeddings = &mut spec.embeddings;
    (embeddings.padding, embeddings.positions_after) = (Some(PADDING), Some(PADDING));
    embeddings.token_types = 0;
    spec.attentions_mut().for_each(|attention| attention.has_distance_bias = true);
    Ok(spec)
}

/// The bucket of each `key - query` from -128 to 128. Far ones share buckets that widen
/// logarithmically, and the rounding is that of transformers.
pub(crate) fn distance_buckets() -> impl Iterator<Item = usize> {
    (-128_i32..=128).map(|distance| {
        let steps = (distance.abs() as f32 / 8.0).ln() / 16_f32.ln() * 8.0;
        let bucket =
            if distance.abs() < 8 { distance.unsigned_abs() as usize } else { 8 + steps as usize };
        bucket.min(15) + if distance > 0 { 16 } else { 0 }
    })
}
