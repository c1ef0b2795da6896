//! What an architecture supplies to [`CausalLm`](super::CausalLm), and the parts they share.

use std::ops::Range;
use std::sync::Arc;

use crate::checkpoint::Weights;
use crate::error::Result;
use crate::kernels::attention::Heads;
use crate::nn::{Embedding, Kind, Linear, ModuleTree, Norm, Pass, Weight};
use crate::ops::{AnyOp, Attention, KvCache};

pub(super) const HEAD: &str = "lm_head";

/// A stack of blocks, each of which adds an attention branch and then a feed-forward branch to
/// its input.
pub(super) trait Decoder: ModuleTree + Send + Sync {
    fn outline(&self) -> Outline<'_>;

    /// From nothing to the first block's input.
    fn embed(&self, tokens: &Tokens<'_>) -> AnyOp;

    /// The attention branch of every block.
    fn attention(&self, tokens: &Tokens<'_>) -> Vec<AnyOp>;

    /// The feed-forward branch of one block.
    fn feed_forward(&self, block: usize, pass: &Pass, rows: usize) -> AnyOp;
}

pub(super) struct Outline<'a> {
    pub embedding: &'a Embedding,
    pub blocks: usize,
    pub final_norm: &'a Norm,
    pub head: &'a Linear,
    /// The length of a learned table of positions, which no sequence can exceed.
    pub max_positions: Option<usize>,
    pub default_targets: &'static [&'static str],
}

/// Sequences laid end to end, without padding.
pub(super) struct Tokens<'a> {
    pub ids: Vec<u32>,
    pub positions: Vec<u32>,
    pub sequences: Arc<[Range<usize>]>,
    pub pass: Pass,
    /// One per block when generating, and otherwise none.
    pub caches: &'a [KvCache],
}

impl Tokens<'_> {
    /// Sequences that are not empty, each from position 0.
    pub fn new<'s>(sequences: impl IntoIterator<Item = &'s [u32]>, pass: &Pass) -> Self {
        let (mut ids, mut positions, mut ranges) = (Vec::new(), Vec::new(), Vec::new());
        for sequence in sequences {
            ranges.push(ids.len()..ids.len() + sequence.len());
            ids.extend_from_slice(sequence);
            positions.extend(0..sequence.len() as u32);
        }
        let pass = pass.with_lengths(ranges.iter().map(Range::len));
        Self { ids, positions, sequences: ranges.into(), pass, caches: &[] }
    }

    pub fn len(&self) -> usize {
        self.ids.len()
    }

    /// Attention from `[q | k | v]` in the given block.
    pub fn attend(&self, block: usize, heads: Heads, dropout: f64) -> AnyOp {
        Arc::new(Attention {
            heads,
            sequences: self.sequences.clone(),
            dropout: self.pass.mask(&format!("attention weights {block}"), dropout, self.len()),
            cache: self.caches.get(block).cloned(),
        })
    }
}

/// Loads the token embedding and the head. If `tied`, either stands in for the other; where a
/// file holds both and they differ, they stay apart, as in transformers.
pub(super) fn load_ends(
    weights: &mut Weights,
    embedding: &str,
    tied: bool,
    vocabulary: usize,
    hidden: usize,
) -> Result<(Embedding, Linear)> {
    let [mut first, mut second] = [embedding, HEAD].map(|path| format!("{path}.weight"));
    if tied && !weights.contains(&first) && weights.contains(&second) {
        std::mem::swap(&mut first, &mut second);
    }
    let table = Arc::new(weights.matrix(&first, vocabulary, hidden)?);
    let head = (!tied || weights.contains(&second))
        .then(|| weights.matrix(&second, vocabulary, hidden))
        .transpose()?;
    let head = head.filter(|head| !tied || *head != *table).map_or_else(|| table.clone(), Arc::new);
    Ok((
        Embedding { weight: Weight::new(Kind::Embedding, table), padding: None },
        Linear { weight: Weight::new(Kind::Linear, head), bias: None },
    ))
}
