//! Causal attention over packed sequences.
//!
//! One task takes one head of one sequence, a few query rows at a time, and only as far as the
//! diagonal. The scores of those rows are all that ever exists; the backward pass makes them again.

use std::ops::Range;

use rayon::prelude::*;

use super::packed::{Packed, TILE_ROWS, Write};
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
}

/// Applies dropout to the weights of one token (a row of the input) and head.
pub(crate) type Dropout<'a> = &'a (dyn Fn(usize, usize, &mut [f32]) + Sync);

/// The inputs of one task. The queries are those of the last of the keys' tokens.
struct Head<'a> {
    q: View<'a>,
    k: View<'a>,
    v: View<'a>,
    scale: f32,
    first_token: usize,
    index: usize,
    dropout: Dropout<'a>,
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
    ) -> Head<'a> {
        let index = tile.cols.start / tile.cols.len();
        let kv = past.unwrap_or_else(|| x.view().block(tile.rows.clone(), self.key_values()));
        let columns = |head: usize| head * self.size..(head + 1) * self.size;
        let shared = index / (self.queries / self.shared);
        Head {
            q: x.view().block(tile.rows.clone(), columns(index)),
            k: kv.columns(columns(shared)),
            v: kv.columns(columns(self.shared + shared)),
            scale: self.scale,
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
    ) -> Buffer {
        let mut y = x.with_cols(self.width());
        let tiles = y.view_mut().tiles(sequences.iter().cloned(), self.size);
        tiles.into_par_iter().for_each_init(Scratch::default, |scratch, tile| {
            self.head(x, past, &tile, dropout).forward(tile.view, scratch);
        });
        y
    }

    /// Replaces the input `x` of [`forward`](Self::forward) by its gradient.
    pub fn backward(
        self,
        x: &mut Buffer,
        sequences: &[Range<usize>],
        dy: &Buffer,
        dropout: Dropout<'_>,
    ) {
        // Each query head writes its own `[dq | dk | dv]`; those that share keys are added below.
        let size = self.size;
        let mut parts = x.with_cols(3 * self.width());
        let tiles = parts.view_mut().tiles(sequences.iter().cloned(), 3 * size);
        tiles.into_par_iter().for_each_init(Scratch::default, |scratch, tile| {
            let head = self.head(x, None, &tile, dropout);
            let dy = dy.view().block(tile.rows, head.index * size..(head.index + 1) * size);
            head.backward(dy, tile.view, scratch);
        });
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

impl Head<'_> {
    /// Fills `weights` for the given queries, before dropout. Returns how many keys they span.
    fn weigh(&self, rows: Range<usize>, keys_t: &Packed, weights: &mut Vec<f32>) -> usize {
        let earlier = self.k.rows() - self.q.rows();
        let span = earlier + rows.end;
        weights.resize(rows.len() * span, 0.0);
        let queries = self.q.block(rows.clone(), 0..self.q.cols());
        keys_t.multiply(ViewMut::new(weights, rows.len(), span), Write::Replace, queries);
        for (row, weights) in rows.zip(weights.chunks_exact_mut(span)) {
            let (seen, future) = weights.split_at_mut(earlier + row + 1);
            vector::softmax(seen, self.scale);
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
        keys_t.pack_all(self.k.t());
        values.pack_all(self.v);
        for rows in spans(self.q.rows(), QUERY_ROWS) {
            let span = self.weigh(rows.clone(), keys_t, weights);
            self.drop_out(rows.clone(), weights);
            let weights = View::new(weights, rows.len(), span);
            values.multiply(out.block(rows, 0..self.q.cols()), Write::Replace, weights);
        }
    }

    /// Writes `[dq | dk | dv]` to `out`.
    fn backward(&self, dy: View<'_>, mut out: ViewMut<'_>, scratch: &mut Scratch) {
        let Scratch { keys_t, keys, values: values_t, queries, weights, gradients } = scratch;
        let size = self.q.cols();
        keys_t.pack_all(self.k.t());
        keys.pack_all(self.k);
        values_t.pack_all(self.v.t());
        out.fill(0.0);
        for rows in spans(self.q.rows(), QUERY_ROWS) {
            let span = self.weigh(rows.clone(), keys_t, weights);
            let dy = dy.block(rows.clone(), 0..size);

            gradients.resize(weights.len(), 0.0);
            values_t.multiply(ViewMut::new(gradients, rows.len(), span), Write::Replace, dy);
            self.drop_out(rows.clone(), gradients);
            for (gradients, weights) in
                gradients.chunks_exact_mut(span).zip(weights.chunks_exact(span))
            {
                vector::softmax_backward(gradients, weights, self.scale);
            }
            let scores = View::new(gradients, rows.len(), span);
            keys.multiply(out.block(rows.clone(), 0..size), Write::Replace, scores);
            queries.pack_all(self.q.block(rows.clone(), 0..size));
            queries.multiply(out.block(0..span, size..2 * size), Write::Add, scores.t());

            self.drop_out(rows.clone(), weights);
            queries.pack_all(dy);
            let weights = View::new(weights, rows.len(), span);
            queries.multiply(out.block(0..span, 2 * size..3 * size), Write::Add, weights.t());
        }
    }
}
