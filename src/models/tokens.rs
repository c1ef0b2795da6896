//! A batch as a model reads it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{IndexOp, Tensor};

use crate::arch::RopeSpec;
use crate::engine::Backend;
use crate::engine::kernels::attention::Heads;
use crate::error::Result;
use crate::nn::Pass;
use crate::ops::{
    self, Angles, AnyOp, Attention, KvCache, Prefixes, Rope, Rows, State, Total, chain,
};

/// Sequences laid end to end, without padding.
pub(super) struct Tokens<'a> {
    pub ids: Vec<u32>,
    pub positions: Vec<u32>,
    /// Which text of a pair each token belongs to. It is empty if all belong to the first.
    pub types: Vec<u32>,
    /// With `prefixes`, these are ranges of their [whole](Prefixes::whole) rows.
    pub sequences: Arc<[Range<usize>]>,
    pub prefixes: Option<Arc<Prefixes>>,
    /// The whole length of each sequence, of which these tokens may be only a part.
    pub lengths: Vec<usize>,
    pub pass: Pass,
    /// When generating, those of each sequence: one per block.
    pub caches: &'a [&'a [Cache]],
    /// Blocks that turn their heads alike share their table of angles.
    pub ropes: RefCell<HashMap<(*const RopeSpec, [usize; 2]), AnyOp>>,
}

/// What generation keeps of one sequence in one block. A block fills only the parts that it has.
pub(super) struct Cache {
    pub keys_and_values: Arc<KvCache>,
    pub convolution: Arc<State>,
    pub delta: Arc<State>,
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
        let lengths = Vec::from_iter(ranges.iter().map(Range::len));
        let (pass, (types, ropes)) =
            (pass.with_lengths(lengths.iter().copied()), Default::default());
        let (sequences, prefixes) = (ranges.into(), None);
        Self { ids, positions, types, sequences, prefixes, lengths, pass, caches: &[], ropes }
    }

    /// The same for a decoder without dropout, with one row for a token that several sequences have
    /// after the same tokens. Also returns the rows of each sequence.
    pub fn sharing(sequences: &[&[u32]], pass: &Pass) -> (Self, Vec<Vec<u32>>) {
        let (mut ids, mut positions, mut ranges, mut shared) = (vec![], vec![], vec![], vec![]);
        let (mut whole, mut own, mut after) = (Vec::new(), Vec::new(), HashMap::new());
        let rows = Vec::from_iter(sequences.iter().map(|sequence| {
            let (mut rows, earlier) = (Vec::<u32>::new(), ids.len());
            for (&id, position) in sequence.iter().zip(0..) {
                rows.push(*after.entry((rows.last().copied(), id)).or_insert_with(|| {
                    ids.push(id);
                    positions.push(position);
                    own.push(whole.len() as u32 + position);
                    ids.len() as u32 - 1
                }));
            }
            if ids.len() > earlier {
                shared.push(rows.len() - (ids.len() - earlier));
                ranges.push(whole.len()..whole.len() + rows.len());
                whole.extend(&rows);
            }
            rows
        }));
        let prefixes = (whole.len() > own.len())
            .then(|| Arc::new(Prefixes { whole, own, shared: shared.into() }));
        let lengths = ranges.iter().map(Range::len).collect();
        let rest = Self::new([&ids[..]], pass);
        (Self { positions, sequences: ranges.into(), prefixes, lengths, ..rest }, rows)
    }

    /// For an op that carries a state along the [`sequences`](Self::sequences).
    pub fn along_sequences(&self, op: AnyOp) -> AnyOp {
        let Some(Prefixes { whole, own, .. }) = self.prefixes.as_deref() else { return op };
        chain([Arc::new(Rows(whole.clone())), op, Arc::new(Rows(own.clone()))])
    }

    pub fn len(&self) -> usize {
        self.ids.len()
    }

    /// The index of every token.
    pub fn rows(&self) -> Vec<u32> {
        Vec::from_iter(0..self.len() as u32)
    }

    /// One part of each sequence's cache for a block.
    pub fn cached<T>(&self, block: usize, part: fn(&Cache) -> &Arc<T>) -> Vec<Arc<T>> {
        self.caches.iter().map(|own| part(&own[block]).clone()).collect()
    }

    /// Turns the first heads of each row by its token's position.
    pub fn rope(&self, spec: &Arc<RopeSpec>, num_heads: usize, head_dim: usize) -> AnyOp {
        let make = || {
            let sequences = self.sequences.iter().zip(&self.lengths);
            let stretched =
                sequences.filter_map(|(rows, &len)| Some((rows.clone(), spec.stretched(len)?)));
            let angles = Angles::new(&spec.frequencies, &self.positions)
                .scaled(spec.gain, stretched.collect());
            Arc::new(Rope { angles, num_heads, head_dim }) as AnyOp
        };
        self.ropes
            .borrow_mut()
            .entry((Arc::as_ptr(spec), [num_heads, head_dim]))
            .or_insert_with(make)
            .clone()
    }

    /// Attention from `[q | k | v]` in the given block.
    pub fn attend(&self, block: usize, heads: Heads, dropout: f64) -> Attention {
        Attention {
            dropout: self.pass.mask(&format!("attention weights {block}"), dropout, self.len()),
            caches: self.cached(block, |cache| &cache.keys_and_values),
            prefixes: self.prefixes.clone(),
            ..Attention::new(heads, self.sequences.clone())
        }
    }
}

/// Unless it is `given`: the most tokens in one part of a language model's batch. A longer example
/// is a part by itself. On the CPU larger parts are no faster, since their activations fall out of
/// the caches. A GPU takes more to be kept busy.
pub(crate) fn part_tokens(given: Option<usize>, backend: &Backend) -> usize {
    given.unwrap_or(if backend.device().is_cpu() { 768 } else { 4096 })
}

/// Cuts a batch of examples of these lengths into parts of about equal size.
pub(super) fn parts(
    lengths: impl Iterator<Item = usize> + Clone,
    most: usize,
) -> Vec<Range<usize>> {
    let total: usize = lengths.clone().sum();
    let even = total.div_ceil(total.div_ceil(most).max(1));
    let (mut parts, mut tokens) = (Vec::<Range<usize>>::new(), 0);
    for (i, len) in lengths.enumerate() {
        match parts.last_mut().filter(|_| tokens < even && tokens + len <= most) {
            Some(part) => (part.end, tokens) = (i + 1, tokens + len),
            None => {
                parts.push(i..i + 1);
                tokens = len;
            }
        }
    }
    parts
}

/// The sum of the losses of a batch's parts, each of which goes forward and backward before the next.
pub(super) fn total(parts: Vec<AnyOp>, pass: &Pass, backend: &Backend) -> Result<Tensor> {
    Ok(run(vec![Arc::new(Total(parts))], pass, backend)?.i((0, 0))?)
}

/// Runs a whole model.
pub(super) fn run(stages: Vec<AnyOp>, pass: &Pass, backend: &Backend) -> Result<Tensor> {
    let (start, apply) = (ops::nothing(backend)?, |x, op| Ok(ops::apply(op, &x, pass, backend)?));
    let Some(probe) = pass.probe() else { return apply(start, chain(stages)) };
    stages.into_iter().take_while(|_| !probe.is_done()).try_fold(start, apply)
}
