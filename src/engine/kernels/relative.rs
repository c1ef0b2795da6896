//! The two terms that DeBERTa adds to attention's scores: each query times a key for its distance
//! from the other token, and each key times a query for that distance.

use std::ops::Range;

use super::packed::Packed;
use super::tile::Write;
use super::{View, ViewMut};

/// The vectors for distances. A row is `[queries | keys]`, head by head, without a part that is off.
#[derive(Clone, Copy)]
pub(crate) struct Relative<'a> {
    pub table: View<'a>,
    pub distances: &'a Distances,
}

/// Which row of the table serves which distance.
pub(crate) struct Distances {
    /// The row for each `query - key`, from `1 - longest` to `longest - 1`. It never falls.
    pub rows: Vec<u32>,
    pub has_queries: bool,
    pub has_keys: bool,
}

impl Distances {
    /// The part of `rows` for a sequence of `len` tokens.
    pub fn window(&self, len: usize) -> &[u32] {
        &self.rows[self.rows.len() / 2 + 1 - len..][..2 * len - 1]
    }

    /// A head's columns in the table, for `[queries, keys]`.
    pub fn columns(&self, head: usize, size: usize, width: usize) -> [Option<Range<usize>>; 2] {
        let at = |start: usize| start + head * size..start + (head + 1) * size;
        let keys = if self.has_queries { width } else { 0 };
        [self.has_queries.then(|| at(0)), self.has_keys.then(|| at(keys))]
    }
}

/// A gradient for a block of the table.
pub(super) struct TableGradient {
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    pub values: Vec<f32>,
}

/// The terms for one head of one sequence.
pub(super) struct Terms<'a> {
    window: &'a [u32],
    /// The rows of the table that the sequence reaches.
    rows: Range<usize>,
    terms: Vec<Term<'a>>,
}

struct Term<'a> {
    /// Whether `tokens` are the keys, and not the queries.
    of_keys: bool,
    tokens: View<'a>,
    vectors: View<'a>,
    cols: Range<usize>,
    /// `tokens · vectorsᵀ`
    products: Vec<f32>,
    gradients: Vec<f32>,
}

impl<'a> Terms<'a> {
    pub fn new(
        Relative { table, distances }: Relative<'a>,
        columns: [Option<Range<usize>>; 2],
        [q, k]: [View<'a>; 2],
        packed: &mut Packed,
    ) -> Self {
        let window = distances.window(q.rows());
        let rows = window[0] as usize..window[window.len() - 1] as usize + 1;
        let terms = columns.into_iter().zip([(true, k), (false, q)]).filter_map(
            |(cols, (of_keys, tokens))| {
                let cols = cols?;
                let vectors = table.block(rows.clone(), cols.clone());
                let mut products = vec![0.0; tokens.rows() * rows.len()];
                packed.pack_all(vectors.t());
                packed.multiply(
                    ViewMut::new(&mut products, tokens.rows(), rows.len()),
                    Write::Replace,
                    tokens,
                );
                Some(Term { of_keys, tokens, vectors, cols, products, gradients: Vec::new() })
            },
        );
        Self { terms: terms.collect(), window, rows }
    }

    /// For each key, the place among a term's products of its score with `query`.
    fn places(&self, of_keys: bool, query: usize) -> impl Iterator<Item = usize> + use<'a> {
        let (first, count) = (self.rows.start, self.rows.len());
        let rows = self.window[query..][..self.window.len().div_ceil(2)].iter().rev();
        rows.enumerate().map(move |(key, &row)| {
            (if of_keys { key } else { query }) * count + row as usize - first
        })
    }

    pub fn add_to(&self, query: usize, scores: &mut [f32]) {
        for term in &self.terms {
            for (score, at) in scores.iter_mut().zip(self.places(term.of_keys, query)) {
                *score += term.products[at];
            }
        }
    }

    /// Takes the gradient of one query's scores.
    pub fn collect(&mut self, query: usize, scores: &[f32]) {
        for index in 0..self.terms.len() {
            let places = self.places(self.terms[index].of_keys, query);
            let Term { products, gradients, .. } = &mut self.terms[index];
            gradients.resize(products.len(), 0.0);
            scores.iter().zip(places).for_each(|(score, at)| gradients[at] += score);
        }
    }

    /// Adds to `[dq | dk]` in `out`, and returns the table's gradients if they are `wanted`.
    pub fn backward(
        self,
        out: &mut ViewMut<'_>,
        wanted: bool,
        packed: &mut Packed,
    ) -> Vec<TableGradient> {
        let mut parts = Vec::new();
        for Term { of_keys, tokens, vectors, cols, gradients, .. } in self.terms {
            let (size, start) = (cols.len(), if of_keys { cols.len() } else { 0 });
            let gradients = View::new(&gradients, tokens.rows(), vectors.rows());
            packed.pack_all(vectors);
            packed.multiply(out.columns(start..start + size), Write::Add, gradients);
            if wanted {
                let mut values = vec![0.0; vectors.rows() * size];
                packed.pack_all(tokens);
                packed.multiply(
                    ViewMut::new(&mut values, vectors.rows(), size),
                    Write::Replace,
                    gradients.t(),
                );
                parts.push(TableGradient { rows: self.rows.clone(), cols, values });
            }
        }
        parts
    }
}
