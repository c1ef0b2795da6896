//! Rounds the two sides of a product to 16-bit integers whose dot products fit in 32 bits.
//!
//! A dot product is at most the product of its vectors' lengths. So each piece of a row on the left
//! is scaled to a length of just under 2^16, and each piece of a column on the right to just under
//! 2^15. Scaling by the largest value instead would have to assume that all are as large, and lose
//! two bits or more. In a piece of 768, the largest activation gets 12 to 16 bits.

use std::ops::Range;

use bytemuck::{cast, cast_slice_mut};
use half::bf16;
use pulp::Simd;
use rayon::prelude::*;

use super::bfloat::{self, Bf16};
use super::rhs::Rhs;
use super::simd::{dispatched, prefetch_all, vectorized};
use super::vector::{ROUND, fold};
use super::view::aligned_spans;
use super::winograd::{self, RowTerms, Winograd};
use super::{Buffer, Matrix, Pool, View, parallel, vector};

/// With up to 14 more from rounding 768 values, their product stays below 2^31.
const LEFT_LENGTH: f32 = 65_400.0;
const RIGHT_LENGTH: f32 = 32_750.0;
/// Rows of int8 weights are integers already, no longer than 128 * √768, which leaves this much.
const LEFT_LENGTH_FOR_INT8: f32 = 600_000.0;
/// The most values in a piece.
const MAX_DEPTH: usize = 768;
/// A floor under a piece's largest magnitude, so that its reciprocal is finite.
const TINY: f32 = 1e-30;

/// The pieces of a sum of `depth` terms. They start where blocks of 4-bit codes do.
pub(super) fn pieces(depth: usize) -> impl Iterator<Item = Range<usize>> {
    aligned_spans(depth, MAX_DEPTH, 64)
}

/// The size of a piece: its largest magnitude, and relative to that its sums of magnitudes and squares.
#[derive(Clone, Copy)]
struct Size {
    largest: f32,
    sum: f32,
    squares: f32,
}

impl Size {
    /// What one integer step is worth at this `length`. NaN stays NaN, and so reaches the product.
    fn step(self, length: f32) -> f32 {
        let (by_length, by_largest) = (self.squares.sqrt() / length, 1.0 / 32_766.0);
        self.largest * if by_length < by_largest { by_largest } else { by_length }
    }
}

dispatched! {
    fn measure<'a, S>(simd, values: &'a [f32]) -> Size {
        let largest = vector::absmax_on(simd, values).max(TINY);
        let unit = simd.splat_f32s(largest.recip());
        let sum = fold(simd, values, values, #[inline(always)] |sum, value, _| {
            simd.mul_add_e_f32s(simd.abs_f32s(value), unit, sum)
        });
        let squares = fold(simd, values, values, #[inline(always)] |sum, value, _| {
            let value = simd.mul_f32s(value, unit);
            simd.mul_add_e_f32s(value, value, sum)
        });
        Size { largest, sum, squares }
    }
}

/// Rounds neighbours into `pairs`, and pads these with zero.
#[inline(always)]
pub(super) fn round_values(values: &[f32], step: f32, pairs: &mut [f32]) {
    let (out, padding) = cast_slice_mut::<_, u16>(pairs).split_at_mut(values.len());
    let factor = step.recip();
    for (out, value) in out.iter_mut().zip(values) {
        *out = (value * factor + ROUND).to_bits() as u16;
    }
    if !padding.is_empty() {
        padding.fill(0);
    }
}

/// Rounds two rows, each column times its factor, into one row of pairs.
#[inline(always)]
pub(super) fn round_pairs<S: Simd>(simd: S, rows: [&[f32]; 2], factors: &[f32], pairs: &mut [f32]) {
    #[inline(always)]
    fn pair<S: Simd>(simd: S, [low, high, factors]: [S::f32s; 3]) -> S::f32s {
        let shift = simd.splat_f32s(ROUND);
        let low = cast(simd.mul_add_e_f32s(low, factors, shift));
        let high = cast(simd.mul_add_e_f32s(high, factors, shift));
        let high = simd.wrapping_dyn_shl_u32s(high, simd.splat_u32s(16));
        cast(simd.or_u32s(simd.and_u32s(low, simd.splat_u32s(0xffff)), high))
    }
    let (pairs, rest) = S::as_mut_simd_f32s(pairs);
    let (low, high) = (S::as_simd_f32s(rows[0]), S::as_simd_f32s(rows[1]));
    let factors = S::as_simd_f32s(factors);
    for (((out, &low), &high), &factors) in pairs.iter_mut().zip(low.0).zip(high.0).zip(factors.0) {
        *out = pair(simd, [low, high, factors]);
    }
    if !rest.is_empty() {
        let (low, high) = (simd.partial_load_f32s(low.1), simd.partial_load_f32s(high.1));
        simd.partial_store_f32s(rest, pair(simd, [low, high, simd.partial_load_f32s(factors.1)]));
    }
}

/// The steps of a right side, `[piece][column]`. They are rounded up to `bf16`, since they stay.
pub(super) struct Steps<'a> {
    steps: &'a [bf16],
    cols: usize,
}

impl<'a> Steps<'a> {
    /// Those of a right side that is [for integers](Rhs::for_integers).
    pub fn of(rhs: Rhs<'a>) -> Self {
        let matrix = rhs.for_integers().expect("a frozen matrix");
        let known = &matrix.steps[usize::from(rhs.transposed)];
        // Measured outside the lock: a thread that waits for others may start another product.
        let steps = known.get().unwrap_or_else(|| {
            let steps = Self::measure(matrix, rhs.transposed);
            known.get_or_init(|| steps)
        });
        Self { steps, cols: rhs.shape().1 }
    }

    fn measure(matrix: &Matrix, transposed: bool) -> Vec<bf16> {
        let (rows, cols) = (matrix.rows(), matrix.cols());
        let sizes = |piece: Range<usize>| -> Vec<Size> {
            if !transposed {
                return column_sizes(matrix, piece);
            }
            let size =
                |scratch: &mut Vec<f32>, row| measure(matrix.read(row, piece.clone(), scratch));
            (0..rows).into_par_iter().map_init(|| vec![0.0; piece.len()], size).collect()
        };
        let pieces = Vec::from_iter(pieces(if transposed { cols } else { rows }));
        let rounded_up = |size: Size| {
            bf16::from_bits(size.step(RIGHT_LENGTH).to_bits().div_ceil(1 << 16) as u16)
        };
        pieces.into_par_iter().flat_map_iter(sizes).map(rounded_up).collect()
    }

    pub fn get(self, piece: usize, cols: Range<usize>) -> impl Iterator<Item = f32> {
        self.steps[piece * self.cols..][cols].iter().map(|step| step.to_f32())
    }
}

/// The size of each column within `rows`, without its sum of magnitudes.
fn column_sizes(matrix: &Matrix, rows: Range<usize>) -> Vec<Size> {
    let cols = matrix.cols();
    let (mut scratch, mut largest, mut squares) =
        (vec![0.0; cols], vec![TINY; cols], vec![0.0; cols]);
    for row in rows {
        let values = matrix.read(row, 0..cols, &mut scratch);
        vectorized! {
            for ((largest, squares), &value) in largest.iter_mut().zip(&mut squares).zip(values) {
                *largest = if value.abs() > *largest { value.abs() } else { *largest };
                *squares += f64::from(value) * f64::from(value);
            }
        }
    }
    let size = |(largest, squares): (f32, f64)| Size {
        largest,
        sum: 0.0,
        squares: (squares / f64::from(largest).powi(2)) as f32,
    };
    largest.into_iter().zip(squares).map(size).collect()
}

/// What goes with the integers of one piece of a row.
#[derive(Default)]
pub(super) struct Piece {
    pub step: f32,
    /// Values that were left out of the integers, with their places in the piece.
    pub outliers: Vec<(usize, f32)>,
    pub terms: RowTerms,
}

impl Piece {
    /// A piece whose largest value is this many times its mean magnitude has outliers.
    const EXTREME: f32 = 128.0;
    /// Then all values above this many times the mean are taken out: at most 48.
    const OUTLIER: f32 = 16.0;

    /// Models put massive activations on a few tokens, and cancel them again later. Rounding the
    /// other values of such a row to the same step would move gradients by more than 1%.
    fn round(&mut self, values: &[f32], length: f32, pairs: &mut [f32]) {
        self.outliers.clear();
        if Bf16::detect().is_some() {
            return vectorized! { bfloat::round_values(values, pairs) };
        }
        let size = measure(values);
        let mean = size.sum / values.len() as f32;
        let mut rest;
        let (values, size) = if mean > 0.0 && mean * Self::EXTREME < 1.0 {
            let bound = mean * Self::OUTLIER * size.largest;
            rest = values.to_vec();
            let outliers = rest.iter_mut().enumerate().filter(|(_, value)| value.abs() > bound);
            self.outliers.extend(outliers.map(|(at, value)| (at, std::mem::take(value))));
            (rest.as_slice(), measure(&rest))
        } else {
            (values, size)
        };
        self.step = size.step(length);
        vectorized! { round_values(values, self.step, pairs) };
        if let Some(form) = Winograd::detect() {
            let words = &mut pairs[..values.len().div_ceil(2)];
            self.terms = RowTerms::take(form, words, left_limit(length));
        }
    }
}

/// The length to which rows are scaled for a product with `rhs`.
pub(super) fn left_length(rhs: Rhs<'_>) -> f32 {
    if rhs.int8_columns().is_some() { LEFT_LENGTH_FOR_INT8 } else { LEFT_LENGTH }
}

/// The left side's share of a 16-bit sum in [Winograd's form](winograd).
pub(super) fn left_limit(length: f32) -> u16 {
    i16::MAX as u16 - if length == LEFT_LENGTH_FOR_INT8 { 128 } else { 1 << 14 }
}

/// The left side of a product.
pub(super) struct RoundedRows {
    /// `[piece][row][pairs]`, as the pieces are used one after another. Arbitrary rows follow, for
    /// a last tile that is not full.
    pairs: Buffer,
    /// `[piece][row]`
    pieces: Vec<Piece>,
    rows: usize,
    pub length: f32,
}

impl RoundedRows {
    /// Takes a row-major matrix, in the [`pieces`] of its columns.
    pub fn new(pool: &Pool, lhs: View<'_>, length: f32) -> Self {
        const PER_TASK: usize = 32;
        let spans: Vec<_> = pieces(lhs.cols()).collect();
        let (rows, stride) = (lhs.rows(), spans[0].len().div_ceil(2));
        let mut pairs = pool.take(spans.len() * rows + winograd::TILE_ROWS, stride);
        let mut pieces = Vec::from_iter((0..spans.len() * rows).map(|_| Piece::default()));
        let tasks = pieces.chunks_mut(PER_TASK).zip(pairs.chunks_mut(PER_TASK * stride));
        parallel::for_each(tasks.enumerate(), |(task, (pieces, pairs))| {
            let all = pieces.iter_mut().zip(pairs.chunks_mut(stride));
            for ((piece, pairs), i) in all.zip(task * PER_TASK..) {
                let (row, cols) = (i % rows, spans[i / rows].clone());
                prefetch_all(&lhs.row((row + 2).min(rows - 1))[cols.clone()]);
                piece.round(&lhs.row(row)[cols], length, pairs);
            }
        });
        Self { pairs, pieces, rows, length }
    }

    /// One piece of some rows. The pairs go on past them.
    pub fn get(&self, piece: usize, rows: Range<usize>) -> (View<'_>, &[Piece]) {
        let rows = piece * self.rows + rows.start..piece * self.rows + rows.end;
        (
            self.pairs.view().block(rows.start..self.pairs.rows(), 0..self.pairs.cols()),
            &self.pieces[rows],
        )
    }
}
