//! Attention over packed sequences.
//!
//! One task takes one head of one sequence, a few query rows at a time, and if it is causal only as
//! far as the diagonal. The scores of those rows are all that ever exists; the backward pass makes
//! them again. A long sequence's queries are cut into shares that other threads can take.

use std::ops::Range;

use super::activation::softcap;
use super::packed::Packed;
use super::parallel::{self, Idle, with_idle};
use super::relative::{Relative, TableGradient, Terms};
use super::rhs::Rhs;
use super::tile::{TILE_ROWS, Write};
use super::view::{Tile, spans};
use super::{Buffer, View, ViewMut, dots, vector};

const QUERY_ROWS: usize = 8 * TILE_ROWS;
/// A head has one share of queries for so many tokens, up to [`MAX_SHARES`].
const SHARE_TOKENS: usize = 512;
const MAX_SHARES: usize = 8;

/// The shape of an attention layer. Its input has rows `[queries | keys | values]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    pub num_heads: usize,
    /// Key and value heads. Each serves `num_heads / num_kv_heads` query heads in a row.
    pub num_kv_heads: usize,
    pub head_dim: usize,
    /// The factor on the scores.
    pub scale: f32,
    pub attn_mask: AttnMask,
    /// The scaled scores become `softcap · tanh(score / softcap)`.
    pub softcap: Option<f32>,
}

/// The tokens of its sequence that a token sees.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum AttnMask {
    Full,
    /// Itself and those before it.
    Causal,
    /// The last so many of those.
    Sliding(usize),
    /// Itself, and so many on each side.
    Around(usize),
}

impl AttnMask {
    /// What the token at `position` sees of `len` tokens.
    pub fn seen(self, position: usize, len: usize) -> Range<usize> {
        match self {
            Self::Full => 0..len,
            Self::Causal => 0..position + 1,
            Self::Sliding(size) => (position + 1).saturating_sub(size)..position + 1,
            Self::Around(radius) => position.saturating_sub(radius)..len.min(position + radius + 1),
        }
    }

    /// Whether a token sees none after it.
    pub fn is_causal(self) -> bool {
        matches!(self, Self::Causal | Self::Sliding(_))
    }
}

/// MPNet's frozen term of the scores before they are scaled. For each head it has a value for each
/// `key - query` from `-reach` to `reach`. The outermost ones serve for all that are further apart.
pub(crate) struct DistanceBias(pub Vec<Vec<f32>>);

impl DistanceBias {
    pub fn at(&self, head: usize, query: usize, key: usize) -> f32 {
        let values = &self.0[head];
        values[(values.len() / 2 + key).saturating_sub(query).min(values.len() - 1)]
    }
}

/// Applies dropout to the weights of one token (a row of the input) and head.
pub(crate) type Dropout<'a> = &'a (dyn Fn(usize, usize, &mut [f32]) + Sync);

/// What some families add to plain attention.
#[derive(Clone, Copy, Default)]
pub(crate) struct Extras<'a> {
    pub relative: Option<Relative<'a>>,
    pub bias: Option<&'a DistanceBias>,
    /// For each head or for none, a score that takes its share of the softmax and has no value.
    pub sinks: &'a [f32],
    /// For each sequence or for none: how many of its first tokens need no output, and get no
    /// gradient of one.
    pub unasked: &'a [usize],
}

impl Extras<'_> {
    /// The first query to compute of the sequence in these `rows`. A single one would round otherwise.
    fn first_query(&self, sequences: &[Range<usize>], rows: &Range<usize>) -> usize {
        let sequence = sequences.partition_point(|own| own.end <= rows.start);
        self.unasked.get(sequence).map_or(0, |&count| count.min(rows.len().saturating_sub(2)))
    }
}

/// The inputs of one task. The queries are those of the last of the keys' tokens.
struct Head<'a> {
    q: View<'a>,
    k: View<'a>,
    v: View<'a>,
    heads: Heads,
    first_token: usize,
    index: usize,
    dropout: Dropout<'a>,
    relative: Option<Relative<'a>>,
    bias: Option<&'a DistanceBias>,
    sink: Option<f32>,
}

/// A head's keys and values, as its products need them.
#[derive(Default)]
struct Scratch {
    keys_t: Packed,
    keys: Packed,
    values: Packed,
}

thread_local! {
    static SCRATCH: Idle<Scratch> = Idle::default();
}

impl Heads {
    pub const fn new(
        num_heads: usize,
        num_kv_heads: usize,
        head_dim: usize,
        scale: f32,
        attn_mask: AttnMask,
    ) -> Self {
        Self { num_heads, num_kv_heads, head_dim, scale, attn_mask, softcap: None }
    }

    /// The cap on the scores before they are scaled.
    pub fn unscaled_cap(self) -> Option<f32> {
        self.softcap.map(|cap| cap / self.scale)
    }

    /// The width of the queries, and of the output.
    pub fn width(self) -> usize {
        self.num_heads * self.head_dim
    }

    /// The width of the keys, and of the values.
    pub fn kv_width(self) -> usize {
        self.num_kv_heads * self.head_dim
    }

    /// The columns of the input that hold the keys and values.
    pub fn key_values(self) -> Range<usize> {
        self.width()..self.width() + 2 * self.kv_width()
    }

    /// The task that writes `tile`. `past` holds `[keys | values]` of all tokens so far, where
    /// the input has only the newest.
    fn head<'a>(
        self,
        x: &'a Buffer,
        past: Option<View<'a>>,
        (tile, first_query): (&Tile<'_>, usize),
        dropout: Dropout<'a>,
        Extras { relative, bias, sinks, .. }: Extras<'a>,
    ) -> Head<'a> {
        let index = tile.cols.start / tile.cols.len();
        let kv = past.unwrap_or_else(|| x.view().block(tile.rows.clone(), self.key_values()));
        let columns = |head: usize| head * self.head_dim..(head + 1) * self.head_dim;
        let kv_head = index / (self.num_heads / self.num_kv_heads);
        let first_token = tile.rows.start + first_query;
        Head {
            q: x.view().block(first_token..tile.rows.end, columns(index)),
            k: kv.columns(columns(kv_head)),
            v: kv.columns(columns(self.num_kv_heads + kv_head)),
            heads: self,
            relative,
            bias,
            sink: sinks.get(index).copied(),
            first_token,
            index,
            dropout,
        }
    }

    /// With a cache, `pasts` has the `[keys | values]` of each sequence.
    pub fn forward(
        self,
        x: &Buffer,
        sequences: &[Range<usize>],
        pasts: &[View<'_>],
        dropout: Dropout<'_>,
        extras: Extras<'_>,
    ) -> Buffer {
        let mut y = x.with_cols(self.width());
        let tiles = y.view_mut().tiles(sequences.iter().cloned(), self.head_dim);
        parallel::for_each(tiles, |mut tile| {
            let sequence = sequences.partition_point(|rows| rows.end <= tile.rows.start);
            let first = extras.first_query(sequences, &tile.rows);
            let head = self.head(x, pasts.get(sequence).copied(), (&tile, first), dropout, extras);
            let out = tile.view.block(first..tile.rows.len(), 0..self.head_dim);
            with_idle(&SCRATCH, |scratch| head.forward(out, scratch));
        });
        y
    }

    /// Replaces the input `x` of [`forward`](Self::forward) by its gradient, and adds to that of
    /// the relative table if there is one to add to.
    pub fn backward(
        self,
        x: &mut Buffer,
        sequences: &[Range<usize>],
        dy: &Buffer,
        dropout: Dropout<'_>,
        extras: Extras<'_>,
        table_gradient: Option<&mut Buffer>,
    ) {
        // Each query head writes its own `[dq | dk | dv]`; those that share keys are added below.
        let size = self.head_dim;
        let mut parts = x.with_cols(3 * self.width());
        let tiles = parts.view_mut().tiles(sequences.iter().cloned(), 3 * size);
        let wanted = table_gradient.is_some();
        let blocks = parallel::map(tiles, |tile| {
            let first = extras.first_query(sequences, &tile.rows);
            let head = self.head(x, None, (&tile, first), dropout, extras);
            let columns = head.index * size..(head.index + 1) * size;
            let dy = dy.view().block(head.first_token..tile.rows.end, columns);
            with_idle(&SCRATCH, |scratch| head.backward(dy, tile.view, wanted, scratch))
        });
        if let Some(table) = table_gradient {
            let mut table = table.view_mut();
            for TableGradient { rows, cols, values } in blocks.into_iter().flatten() {
                for (row, values) in rows.zip(values.chunks(size)) {
                    vector::add_scaled(&mut table.row(row)[cols.clone()], 1.0, values);
                }
            }
        }
        x.for_each_row(|i, dx| {
            let group = self.num_heads / self.num_kv_heads;
            for (head, part) in parts.row(i).chunks_exact(3 * size).enumerate() {
                let key = self.num_heads + head / group;
                let slots = [head, key, key + self.num_kv_heads].into_iter();
                for (slot, part) in slots.zip(part.chunks_exact(size)) {
                    if slot == head || head.is_multiple_of(group) {
                        dx[slot * size..][..size].copy_from_slice(part);
                    } else {
                        vector::add_scaled(&mut dx[slot * size..][..size], 1.0, part);
                    }
                }
            }
        });
    }
}

impl<'a> Head<'a> {
    fn terms(&self, packed: &mut Packed) -> Option<Terms<'a>> {
        let relative = self.relative?;
        let columns =
            relative.distances.columns(self.index, self.heads.head_dim, self.heads.width());
        Some(Terms::new(relative, columns, [self.q, self.k], packed))
    }

    /// The keys that a query sees.
    fn seen(&self, row: usize) -> Range<usize> {
        self.heads.attn_mask.seen(self.k.rows() - self.q.rows() + row, self.k.rows())
    }

    fn softmax(&self, scores: &mut [f32]) {
        let (largest, total) = vector::softmax(scores, self.heads.scale);
        if let Some(sink) = self.sink {
            let share = f64::from(sink - largest * self.heads.scale).exp();
            vector::scale(scores, (total / (total + share)) as f32);
        }
    }

    /// Fills `weights` for the given queries, before dropout, and any `slopes` of the cap on their
    /// scores. Returns how many keys they span.
    fn weigh(
        &self,
        rows: Range<usize>,
        keys_t: &Packed,
        terms: Option<&Terms<'_>>,
        weights: &mut Vec<f32>,
        slopes: Option<&mut Vec<f32>>,
    ) -> usize {
        let span = self.seen(rows.end - 1).end;
        weights.resize(rows.len() * span, 0.0);
        let queries = self.q.block(rows.clone(), 0..self.q.cols());
        keys_t.multiply(ViewMut::new(weights, rows.len(), span), Write::Replace, queries);
        if let Some(cap) = self.heads.unscaled_cap() {
            let slopes = slopes.map_or(&mut [][..], |slopes| {
                slopes.resize(weights.len(), 0.0);
                slopes
            });
            softcap(weights, cap, slopes);
        }
        for (row, weights) in rows.zip(weights.chunks_exact_mut(span)) {
            let Range { start, end } = self.seen(row);
            if let Some(terms) = terms {
                terms.add_to(row, &mut weights[..end]);
            }
            if let Some(bias) = self.bias {
                let scores = weights.iter_mut().enumerate();
                scores.for_each(|(key, score)| *score += bias.at(self.index, row, key));
            }
            self.softmax(&mut weights[start..end]);
            weights[..start].fill(0.0);
            weights[end..].fill(0.0);
        }
        span
    }

    fn apply_dropout(&self, rows: Range<usize>, values: &mut [f32]) {
        let span = values.len() / rows.len();
        for (row, values) in rows.zip(values.chunks_exact_mut(span)) {
            (self.dropout)(self.first_token + row, self.index, values);
        }
    }

    /// Cuts the rows of `out` into shares of about equal work. The backward pass sums over them,
    /// so they depend on the length alone, and not on the number of threads.
    fn shares<'o>(&self, out: ViewMut<'o>) -> Vec<Tile<'o>> {
        let (len, cols) = (self.q.rows(), out.cols());
        let count =
            if self.relative.is_some() { 1 } else { (len / SHARE_TOKENS).clamp(1, MAX_SHARES) };
        let end = |share: usize| {
            let part = share as f64 / count as f64;
            let part = if self.heads.attn_mask.is_causal() { part.sqrt() } else { part };
            len.min(((part * len as f64) as usize).next_multiple_of(QUERY_ROWS))
        };
        out.tiles((0..count).map(|share| end(share)..end(share + 1)), cols)
    }

    fn forward(&self, mut out: ViewMut<'_>, scratch: &mut Scratch) {
        if self.q.rows() == 1 && self.relative.is_none() {
            return self.attend_once(out.row(0));
        }
        let Scratch { keys_t, values, .. } = scratch;
        let terms = self.terms(values);
        keys_t.pack_all(self.k.t());
        values.pack_all(self.v);
        parallel::for_each(self.shares(out), |mut share| {
            let mut weights = Vec::new();
            for (rows, own) in steps(&share) {
                let span = self.weigh(rows.clone(), keys_t, terms.as_ref(), &mut weights, None);
                self.apply_dropout(rows.clone(), &mut weights);
                let weights = View::new(&weights, rows.len(), span);
                values.multiply(share.view.block(own, 0..self.q.cols()), Write::Replace, weights);
            }
        });
    }

    /// For a single query, as in generation, the keys and values are read where they lie.
    fn attend_once(&self, out: &mut [f32]) {
        let (mut weights, seen) = (vec![0.0; self.k.rows()], self.seen(0));
        let scores = ViewMut::new(&mut weights[seen.clone()], 1, seen.len());
        dots::multiply(scores, Write::Replace, self.q, Rhs::from(self.k).t(), seen.start);
        if let Some(cap) = self.heads.unscaled_cap() {
            softcap(&mut weights, cap, &mut []);
        }
        self.softmax(&mut weights[seen.clone()]);
        self.apply_dropout(0..1, &mut weights);
        vector::weighted_sum(out, &weights[seen.clone()], self.v.block(seen, 0..self.v.cols()));
    }

    /// Writes `[dq | dk | dv]` to `out`, and returns the relative table's gradients if `wanted`.
    fn backward(
        &self,
        dy: View<'_>,
        mut out: ViewMut<'_>,
        wanted: bool,
        scratch: &mut Scratch,
    ) -> Vec<TableGradient> {
        let size = self.q.cols();
        let mut terms = self.terms(&mut scratch.keys);
        scratch.keys_t.pack_all(self.k.t());
        scratch.keys.pack_all(self.k);
        scratch.values.pack_all(self.v.t());
        let asked = self.k.rows() - self.q.rows()..self.k.rows();
        (0..asked.start).for_each(|i| out.row(i)[..size].fill(0.0));
        let mut shares = self.shares(out.block(asked, 0..size));
        let sums: Vec<_> = if shares.len() == 1 {
            vec![self.backward_share(dy, shares.remove(0), terms.as_mut(), scratch)]
        } else {
            parallel::map(shares, |dq| self.backward_share(dy, dq, None, scratch))
        };
        // The last share's queries have seen every key.
        let (last, earlier) = sums.split_last().expect("a head has a share");
        for (i, last) in last.chunks_exact(2 * size).enumerate() {
            let row = &mut out.row(i)[size..];
            row.copy_from_slice(last);
            for part in earlier.iter().filter_map(|sum| sum.get(i * 2 * size..(i + 1) * 2 * size)) {
                vector::add_scaled(row, 1.0, part);
            }
        }
        terms.map_or_else(Vec::new, |terms| terms.backward(&mut out, wanted, &mut scratch.keys))
    }

    /// Writes the gradient of some queries. Returns what they add to `[dk | dv]` of the keys they see.
    fn backward_share(
        &self,
        dy: View<'_>,
        mut dq: Tile<'_>,
        mut terms: Option<&mut Terms<'a>>,
        Scratch { keys_t, keys, values: values_t }: &Scratch,
    ) -> Vec<f32> {
        let (size, seen) = (self.q.cols(), self.seen(dq.rows.end - 1).end);
        let (mut weights, mut gradients, mut packed) = (Vec::new(), Vec::new(), Packed::default());
        let (mut sums, mut slopes) = (vec![0.0; seen * 2 * size], Vec::new());
        let mut out = ViewMut::new(&mut sums, seen, 2 * size);
        for (rows, own) in steps(&dq) {
            let span =
                self.weigh(rows.clone(), keys_t, terms.as_deref(), &mut weights, Some(&mut slopes));
            let dy = dy.block(rows.clone(), 0..size);

            gradients.resize(weights.len(), 0.0);
            values_t.multiply(ViewMut::new(&mut gradients, rows.len(), span), Write::Replace, dy);
            self.apply_dropout(rows.clone(), &mut gradients);
            for (gradients, weights) in
                gradients.chunks_exact_mut(span).zip(weights.chunks_exact(span))
            {
                vector::softmax_backward(gradients, weights, self.heads.scale);
            }
            gradients.iter_mut().zip(&slopes).for_each(|(gradient, slope)| *gradient *= slope);
            let scores = View::new(&gradients, rows.len(), span);
            if let Some(terms) = &mut terms {
                rows.clone().for_each(|row| terms.collect(row, scores.row(row - rows.start)));
            }
            keys.multiply(dq.view.block(own, 0..size), Write::Replace, scores);
            packed.pack_all(self.q.block(rows.clone(), 0..size));
            packed.multiply(out.block(0..span, 0..size), Write::Add, scores.t());

            self.apply_dropout(rows.clone(), &mut weights);
            packed.pack_all(dy);
            let weights = View::new(&weights, rows.len(), span);
            packed.multiply(out.block(0..span, size..2 * size), Write::Add, weights.t());
        }
        sums
    }
}

/// A share's queries, a few at a time: as rows of the sequence, and of the share.
fn steps(share: &Tile<'_>) -> impl Iterator<Item = (Range<usize>, Range<usize>)> + use<> {
    let first = share.rows.start;
    spans(share.rows.len(), QUERY_ROWS).map(move |own| (first + own.start..first + own.end, own))
}
