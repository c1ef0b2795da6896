//! Attention over packed sequences.
//!
//! One task takes one head of one sequence, a few query rows at a time, and if it is causal only as
//! far as the diagonal. The scores of those rows are all that ever exists; the backward pass makes
//! them again.

use std::ops::Range;

use rayon::prelude::*;

use super::packed::{Packed, TILE_ROWS, Write};
use super::relative::{Relative, TableGradient, Terms};
use super::view::{Tile, spans};
use super::{Buffer, View, ViewMut, vector};

const QUERY_ROWS: usize = 8 * TILE_ROWS;

/// The shape of an attention layer. Its input has rows `[queries | keys | values]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    pub queries: usize,
    /// Key and value heads. Each serves `queries / shared` query heads in a row.
    pub shared: usize,
    pub size: usize,
    /// The factor on the scores.
    pub scale: f32,
    /// Whether a token sees only itself and those before it.
    pub causal: bool,
}

/// Applies dropout to the weights of one token (a row of the input) and head.
pub(crate) type Dropout<'a> = &'a (dyn Fn(usize, usize, &mut [f32]) + Sync);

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
}

#[derive(Default)]
struct Scratch {
    keys_t: Packed,
    keys: Packed,
    values: Packed,
    queries: Packed,
    weights: Vec<f32>,
    gradients: Vec<f32>,
}

impl Heads {
    /// The width of the queries, and of the output.
    pub fn width(self) -> usize {
        self.queries * self.size
    }

    /// The width of the keys, and of the values.
    pub fn shared_width(self) -> usize {
        self.shared * self.size
    }

    /// The columns of the input that hold the keys and values.
    pub fn key_values(self) -> Range<usize> {
        self.width()..self.width() + 2 * self.shared_width()
    }

    /// The task that writes `tile`. `past` holds `[keys | values]` of all tokens so far, where
    /// the input has only the newest.
    fn head<'a>(
        self,
        x: &'a Buffer,
        past: Option<View<'a>>,
        tile: &Tile<'_>,
        dropout: Dropout<'a>,
        relative: Option<Relative<'a>>,
    ) -> Head<'a> {
        let index = tile.cols.start / tile.cols.len();
        let kv = past.unwrap_or_else(|| x.view().block(tile.rows.clone(), self.key_values()));
        let columns = |head: usize| head * self.size..(head + 1) * self.size;
        let shared = index / (self.queries / self.shared);
        Head {
            q: x.view().block(tile.rows.clone(), columns(index)),
            k: kv.columns(columns(shared)),
            v: kv.columns(columns(self.shared + shared)),
            heads: self,
            relative,
            first_token: tile.rows.start,
            index,
            dropout,
        }
    }

    pub fn forward(
        self,
        x: &Buffer,
        sequences: &[Range<usize>],
        past: Option<View<'_>>,
        dropout: Dropout<'_>,
        relative: Option<Relative<'_>>,
    ) -> Buffer {
        let mut y = x.with_cols(self.width());
        let tiles = y.view_mut().tiles(sequences.iter().cloned(), self.size);
        tiles.into_par_iter().for_each_init(Scratch::default, |scratch, tile| {
            self.head(x, past, &tile, dropout, relative).forward(tile.view, scratch);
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
        relative: Option<Relative<'_>>,
        table_gradient: Option<&mut Buffer>,
    ) {
        // Each query head writes its own `[dq | dk | dv]`; those that share keys are added below.
        let size = self.size;
        let mut parts = x.with_cols(3 * self.width());
        let tiles = parts.view_mut().tiles(sequences.iter().cloned(), 3 * size);
        let wanted = table_gradient.is_some();
        let blocks = tiles.into_par_iter().map_init(Scratch::default, |scratch, tile| {
            let head = self.head(x, None, &tile, dropout, relative);
            let dy = dy.view().block(tile.rows, head.index * size..(head.index + 1) * size);
            head.backward(dy, tile.view, wanted, scratch)
        });
        let blocks: Vec<_> = blocks.flatten_iter().collect();
        if let Some(table) = table_gradient {
            let mut table = table.view_mut();
            for TableGradient { rows, cols, values } in blocks {
                for (row, values) in rows.zip(values.chunks(size)) {
                    vector::add_scaled(&mut table.row(row)[cols.clone()], 1.0, values);
                }
            }
        }
        x.for_each_row(|i, dx| {
            dx.fill(0.0);
            for (head, part) in parts.row(i).chunks_exact(3 * size).enumerate() {
                let key = self.queries + head / (self.queries / self.shared);
                for (slot, part) in
                    [head, key, key + self.shared].into_iter().zip(part.chunks_exact(size))
                {
                    vector::add_scaled(&mut dx[slot * size..][..size], 1.0, part);
                }
            }
        });
    }
}

impl<'a> Head<'a> {
    fn terms(&self, packed: &mut Packed) -> Option<Terms<'a>> {
        let relative = self.relative?;
        let columns = relative.distances.columns(self.index, self.heads.size, self.heads.width());
        Some(Terms::new(relative, columns, [self.q, self.k], packed))
    }

    /// Fills `weights` for the given queries, before dropout. Returns how many keys they span.
    fn weigh(
        &self,
        rows: Range<usize>,
        keys_t: &Packed,
        terms: Option<&Terms<'_>>,
        weights: &mut Vec<f32>,
    ) -> usize {
        let earlier = self.k.rows() - self.q.rows();
        let seen = |row: usize| if self.heads.causal { earlier + row + 1 } else { self.k.rows() };
        let span = seen(rows.end - 1);
        weights.resize(rows.len() * span, 0.0);
        let queries = self.q.block(rows.clone(), 0..self.q.cols());
        keys_t.multiply(ViewMut::new(weights, rows.len(), span), Write::Replace, queries);
        for (row, weights) in rows.zip(weights.chunks_exact_mut(span)) {
            let (seen, future) = weights.split_at_mut(seen(row));
            terms.iter().for_each(|terms| terms.add_to(row, seen));
            vector::softmax(seen, self.heads.scale);
            future.fill(0.0);
        }
        span
    }

    fn drop_out(&self, rows: Range<usize>, values: &mut [f32]) {
        let span = values.len() / rows.len();
        for (row, values) in rows.zip(values.chunks_exact_mut(span)) {
            (self.dropout)(self.first_token + row, self.index, values);
        }
    }

    fn forward(&self, mut out: ViewMut<'_>, scratch: &mut Scratch) {
        let Scratch { keys_t, values, weights, .. } = scratch;
        let terms = self.terms(values);
        keys_t.pack_all(self.k.t());
        values.pack_all(self.v);
        for rows in spans(self.q.rows(), QUERY_ROWS) {
            let span = self.weigh(rows.clone(), keys_t, terms.as_ref(), weights);
            self.drop_out(rows.clone(), weights);
            let weights = View::new(weights, rows.len(), span);
            values.multiply(out.block(rows, 0..self.q.cols()), Write::Replace, weights);
        }
    }

    /// Writes `[dq | dk | dv]` to `out`, and returns the relative table's gradients if `wanted`.
    fn backward(
        &self,
        dy: View<'_>,
        mut out: ViewMut<'_>,
        wanted: bool,
        scratch: &mut Scratch,
    ) -> Vec<TableGradient> {
        let Scratch { keys_t, keys, values: values_t, queries, weights, gradients } = scratch;
        let size = self.q.cols();
        let mut terms = self.terms(queries);
        keys_t.pack_all(self.k.t());
        keys.pack_all(self.k);
        values_t.pack_all(self.v.t());
        out.fill(0.0);
        for rows in spans(self.q.rows(), QUERY_ROWS) {
            let span = self.weigh(rows.clone(), keys_t, terms.as_ref(), weights);
            let dy = dy.block(rows.clone(), 0..size);

            gradients.resize(weights.len(), 0.0);
            values_t.multiply(ViewMut::new(gradients, rows.len(), span), Write::Replace, dy);
            self.drop_out(rows.clone(), gradients);
            for (gradients, weights) in
                gradients.chunks_exact_mut(span).zip(weights.chunks_exact(span))
            {
                vector::softmax_backward(gradients, weights, self.heads.scale);
            }
            let scores = View::new(gradients, rows.len(), span);
            if let Some(terms) = &mut terms {
                rows.clone().for_each(|row| terms.collect(row, scores.row(row - rows.start)));
            }
            keys.multiply(out.block(rows.clone(), 0..size), Write::Replace, scores);
            queries.pack_all(self.q.block(rows.clone(), 0..size));
            queries.multiply(out.block(0..span, size..2 * size), Write::Add, scores.t());

            self.drop_out(rows.clone(), weights);
            queries.pack_all(dy);
            let weights = View::new(weights, rows.len(), span);
            queries.multiply(out.block(0..span, 2 * size..3 * size), Write::Add, weights.t());
        }
        terms.map_or_else(Vec::new, |terms| terms.backward(&mut out, wanted, queries))
    }
}
