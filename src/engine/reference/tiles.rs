//! Cuts attention over packed sequences into batches of equal matrices.
//!
//! Sequences of similar length form a group, in which each is filled up to the longest. A tile is
//! some of a group's queries with the keys that these see. Heads are moved in and out by their
//! indices in `[tokens · heads, head size]`, and the query heads that share keys lie in one matrix.

use std::cmp::Reverse;
use std::ops::Range;

use candle_core::{Result, Tensor};

use super::Tensors;
use crate::engine::kernels::attention::Heads;
use crate::engine::primitives::Queries;

/// Tensor cores want rows of a multiple of this.
const ALIGNMENT: usize = 8;

pub(super) struct Tiling {
    pub groups: Vec<Group>,
    /// For each head of the output, its row among the outputs of all tiles.
    pub outputs: Tensor,
    /// The same for the input's gradient. Each group gives those of its tiles' queries, then of its
    /// keys, then of its values.
    pub gradients: Tensor,
}

pub(super) struct Group {
    /// One for each sequence and head of keys.
    pub matrices: usize,
    pub len: usize,
    pub keys: Tensor,
    pub values: Tensor,
    pub tiles: Vec<Tile>,
}

pub(super) struct Tile {
    /// Of its queries and keys within their sequences.
    pub positions: [Range<usize>; 2],
    /// Its heads in the input, and in the output.
    pub inputs: Tensor,
    pub outputs: Tensor,
    pub queries: Queries,
}

/// An index for each row of a list of heads, and the way back.
struct Order {
    places: Vec<u32>,
    len: u32,
}

impl Order {
    /// `head` is none for a row that only fills up.
    fn push(&mut self, head: Option<usize>) {
        if let Some(head) = head {
            self.places[head] = self.len;
        }
        self.len += 1;
    }
}

struct Builder<'a> {
    heads: Heads,
    /// The tokens in a cache before the input's, if keys and values come from there.
    past: Option<usize>,
    outputs: Order,
    gradients: Order,
    on: &'a Tensors,
}

impl Tiling {
    pub fn new(
        heads: Heads,
        sequences: &[Range<usize>],
        past: Option<usize>,
        on: &Tensors,
    ) -> Result<Self> {
        let tokens = sequences.last().map_or(0, |rows| rows.end);
        let [outputs, gradients] = [heads.num_heads, heads.num_heads + 2 * heads.num_kv_heads]
            .map(|count| Order { places: vec![0; tokens * count], len: 0 });
        let mut builder = Builder { heads, past, outputs, gradients, on };
        let mut sorted = sequences.to_vec();
        sorted.sort_by_key(|rows| Reverse(rows.len()));
        let (mut rest, mut groups) = (&sorted[..], Vec::new());
        while let Some(longest) = rest.first().map(Range::len) {
            let room = (on.chunk() / (heads.num_heads * longest * longest)).max(1);
            let is_similar = |rows: &&Range<usize>| longest <= 128 || 2 * rows.len() > longest;
            let group;
            (group, rest) = rest.split_at(rest.iter().take(room).take_while(is_similar).count());
            groups.push(builder.group(group)?);
        }
        let [outputs, gradients] =
            [builder.outputs, builder.gradients].map(|order| on.indices(&order.places));
        Ok(Self { groups, outputs: outputs?, gradients: gradients? })
    }
}

impl Builder<'_> {
    fn group(&mut self, sequences: &[Range<usize>]) -> Result<Group> {
        let (Heads { num_heads, num_kv_heads, .. }, past) = (self.heads, self.past.unwrap_or(0));
        let longest = sequences[0].len();
        let len = (past + longest).next_multiple_of(ALIGNMENT);
        let step = self.on.chunk() / (sequences.len() * num_heads * len);
        // Each tile reads all of its keys, which fewer queries would not repay.
        let step = step.max(self.on.chunk() >> 16);
        let step = if step >= longest { longest } else { (step / ALIGNMENT).max(1) * ALIGNMENT };
        let spans = (0..longest).step_by(step).map(|first| first..longest.min(first + step));
        let tiles = spans.map(|span| self.tile(sequences, span)).collect::<Result<_>>()?;

        let before = if self.past.is_some() { 0 } else { num_heads };
        let [keys, values] = [before, before + num_kv_heads].map(|first| {
            let mut indices = Vec::with_capacity(sequences.len() * num_kv_heads * len);
            for (rows, head) in
                sequences.iter().flat_map(|rows| (0..num_kv_heads).map(move |head| (rows, head)))
            {
                for position in 0..len {
                    let is_real = position < past + rows.len();
                    let token = rows.start + if is_real { position } else { 0 };
                    let index = token * (before + 2 * num_kv_heads) + first + head;
                    self.gradients.push((is_real && self.past.is_none()).then_some(index));
                    indices.push(index as u32);
                }
            }
            self.on.indices(&indices)
        });
        Ok(Group {
            matrices: sequences.len() * num_kv_heads,
            len,
            keys: keys?,
            values: values?,
            tiles,
        })
    }

    fn tile(&mut self, sequences: &[Range<usize>], span: Range<usize>) -> Result<Tile> {
        let (Heads { num_heads, num_kv_heads, attn_mask, .. }, past) =
            (self.heads, self.past.unwrap_or(0));
        let seen =
            |position, rows: &Range<usize>| attn_mask.seen(past + position, past + rows.len());
        let first_key = seen(span.start, &sequences[0]).start / ALIGNMENT * ALIGNMENT;
        let keys = first_key..seen(span.end - 1, &sequences[0]).end.next_multiple_of(ALIGNMENT);

        let (mut inputs, mut outputs, mut facts) = (Vec::new(), Vec::new(), Vec::new());
        for (rows, head) in
            sequences.iter().flat_map(|rows| (0..num_heads).map(move |head| (rows, head)))
        {
            for position in span.clone() {
                let is_real = position < rows.len();
                let token = rows.start + if is_real { position } else { 0 };
                let (input, output) =
                    (token * (num_heads + 2 * num_kv_heads) + head, token * num_heads + head);
                let seen = if is_real { seen(position, rows) } else { first_key..first_key };
                self.gradients.push(is_real.then_some(input));
                self.outputs.push(is_real.then_some(output));
                inputs.push(input as u32);
                outputs.push(output as u32);
                facts.push(
                    [seen.start - first_key, seen.end - first_key, token, head].map(|n| n as u32),
                );
            }
        }
        let placed = self.on.indices(facts.as_flattened())?.reshape(((), 4))?;
        Ok(Tile {
            positions: [span, keys],
            inputs: self.on.indices(&inputs)?,
            outputs: self.on.indices(&outputs)?,
            queries: Queries { rows: (facts, placed), first_key },
        })
    }
}
