//! What an architecture supplies to [`CausalLm`](super::CausalLm), and the parts they share.

use std::ops::Range;
use std::sync::Arc;

use crate::kernels::attention::Heads;
use crate::nn::{Embedding, Linear, ModuleTree, Norm, Pass};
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
    /// The base model's place in the task model. Files may leave it out.
    pub prefix: &'static str,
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
