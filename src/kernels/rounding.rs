//! Rounds the two sides of a product to 16-bit integers whose dot products fit in 32 bits.
//!
//! A dot product is at most the product of its vectors' lengths. So each piece of a row on the left
//! is scaled to a length of just under 2^16, and each piece of a column on the right to just under
//! 2^15. Scaling by the largest value instead would have to assume that all are as large, and lose
//! two bits or more. In a piece of 768, the largest activation gets 12 to 16 bits.

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::packed::{Rhs, grow};
use super::simd::{dispatch, vectorized};
use super::vector::ROUND;
use super::{View, even_spans, vector};

/// With up to 14 more from rounding 768 values, their product stays below 2^31.
const LEFT_LENGTH: f32 = 65_400.0;
const RIGHT_LENGTH: f32 = 32_750.0;
/// Rows of int8 weights are integers already, no longer than 128 * √768, which leaves this much.
const LEFT_LENGTH_FOR_INT8: f32 = 600_000.0;
/// The most values in a piece.
pub(super) const MAX_DEPTH: usize = 768;
/// A floor under a piece's largest magnitude, so that its reciprocal is finite.
const TINY: f32 = 1e-30;

/// Two neighbours along the sum, the first in the low half.
pub(super) type Pair = i32;

/// What one integer step is worth, for a piece with this largest magnitude and this sum of squares
/// relative to it. NaN stays NaN, and so reaches the product.
#[inline(always)]
fn step(largest: f32, squares: f32, length: f32) -> f32 {
    let (by_length, by_largest) = (squares.sqrt() / length, 1.0 / 32_766.0);
    largest * if by_length < by_largest { by_largest } else { by_length }
}

/// The size of a piece: its largest magnitude, and relative to that its sums of magnitudes and squares.
#[derive(Clone, Copy)]
struct Size {
    largest: f32,
    sum: f32,
    squares: f32,
}

impl Size {
    fn of(values: &[f32]) -> Self {
        dispatch(Measure { values, largest: vector::absmax(values).max(TINY) })
    }
}

struct Measure<'a> {
    values: &'a [f32],
    largest: f32,
}

impl WithSimd for Measure<'_> {
    type Output = Size;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Size {
        let (unit, zeros) = (self.largest.recip(), [simd.splat_f32s(0.0); 4]);
        let (mut sums, mut squares) = (zeros, zeros);
        let groups = S::as_simd_f32s(self.values).0.as_chunks::<4>().0;
        for group in groups {
            for j in 0..4 {
                let value = simd.mul_f32s(group[j], simd.splat_f32s(unit));
                sums[j] = simd.add_f32s(simd.abs_f32s(value), sums[j]);
                squares[j] = simd.mul_add_e_f32s(value, value, squares[j]);
            }
        }
        for j in 1..4 {
            sums[0] = simd.add_f32s(sums[0], sums[j]);
            squares[0] = simd.add_f32s(squares[0], squares[j]);
        }
        let (mut sum, mut squares) =
            (simd.reduce_sum_f32s(sums[0]), simd.reduce_sum_f32s(squares[0]));
        for value in &self.values[groups.len() * 4 * S::F32_LANES..] {
            (sum, squares) = (sum + (value * unit).abs(), squares + (value * unit).powi(2));
        }
        Size { largest: self.largest, sum, squares }
    }
}

/// Rounds a piece into `pairs`, padding it with zero, and returns its step.
fn round_piece(values: &[f32], size: Size, length: f32, pairs: &mut [Pair]) -> f32 {
    let step = step(size.largest, size.squares, length);
    let (out, padding) = cast_slice_mut::<_, u16>(pairs).split_at_mut(values.len());
    let factor = step.recip();
    vectorized! {
        for (out, value) in out.iter_mut().zip(values) {
            *out = (value * factor + ROUND).to_bits() as u16;
        }
    }
    padding.fill(0);
    step
}

/// Rounds the `rows` of a column of a transposed right side, and returns their step.
pub(super) fn round_column(
    rhs: Rhs<'_>,
    column: usize,
    rows: Range<usize>,
    scratch: &mut [f32],
    pairs: &mut [Pair],
) -> f32 {
    let Some(int8) = rhs.int8_columns() else {
        let values = rhs.read(column, rows, scratch);
        return round_piece(values, Size::of(values), RIGHT_LENGTH, pairs);
    };
    let codes = &int8.codes[column * rhs.shape().0..][rows];
    let (out, padding) = cast_slice_mut::<_, i16>(pairs).split_at_mut(codes.len());
    vectorized! { for (out, &code) in out.iter_mut().zip(codes) { *out = code.into(); } }
    padding.fill(0);
    int8.absmax[column] / 127.0
}

/// Rounds the columns of a packed panel `[depth][width]` into one of `[depth / 2][width]`, and
/// gives their steps.
pub(super) fn round_panel(floats: &[f32], pairs: &mut [Pair], steps: &mut [f32]) {
    dispatch(RoundPanel { floats, pairs, steps });
}

struct RoundPanel<'a> {
    floats: &'a [f32],
    pairs: &'a mut [Pair],
    steps: &'a mut [f32],
}

impl WithSimd for RoundPanel<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let lines: &[[S::f32s; 2]] = cast_slice(self.floats);
        let (zero, one) = (simd.splat_f32s(0.0), simd.splat_f32s(1.0));
        let (mut largest, mut squares) = ([simd.splat_f32s(TINY); 2], [zero; 2]);
        for line in lines {
            for j in 0..2 {
                largest[j] = simd.max_f32s(simd.abs_f32s(line[j]), largest[j]);
            }
        }
        let units = [simd.div_f32s(one, largest[0]), simd.div_f32s(one, largest[1])];
        for line in lines {
            for j in 0..2 {
                let value = simd.mul_f32s(line[j], units[j]);
                squares[j] = simd.add_f32s(simd.mul_f32s(value, value), squares[j]);
            }
        }
        let mut factors = [zero; 2];
        for (j, factor) in cast_slice_mut::<_, f32>(&mut factors).iter_mut().enumerate() {
            self.steps[j] = step(cast_slice(&largest)[j], cast_slice(&squares)[j], RIGHT_LENGTH);
            *factor = self.steps[j].recip();
        }
        let (shift, low_half) = (simd.splat_f32s(ROUND), simd.splat_u32s(0xffff));
        let pairs: &mut [[S::u32s; 2]] = cast_slice_mut(self.pairs);
        for (pairs, lines) in pairs.iter_mut().zip(lines.chunks(2)) {
            let second = lines.get(1).copied().unwrap_or([zero; 2]);
            for j in 0..2 {
                let low = cast(simd.add_f32s(simd.mul_f32s(lines[0][j], factors[j]), shift));
                let high = cast(simd.add_f32s(simd.mul_f32s(second[j], factors[j]), shift));
                let high = simd.wrapping_dyn_shl_u32s(high, simd.splat_u32s(16));
                pairs[j] = simd.or_u32s(simd.and_u32s(low, low_half), high);
            }
        }
    }
}

/// What goes with the integers of one piece of a row.
#[derive(Default)]
pub(super) struct Piece {
    pub step: f32,
    /// Values that were left out of the integers, with their places in the piece.
    pub outliers: Vec<(usize, f32)>,
}

impl Piece {
    /// A piece whose largest value is this many times its mean magnitude has outliers.
    const EXTREME: f32 = 128.0;
    /// Then all values above this many times the mean are taken out: at most 48.
    const OUTLIER: f32 = 16.0;

    /// Models put massive activations on a few tokens, and cancel them again later. Rounding the
    /// other values of such a row to the same step would move gradients by more than 1%.
    fn round(&mut self, values: &[f32], length: f32, pairs: &mut [Pair]) {
        let size = Size::of(values);
        let mean = size.sum / values.len() as f32;
        self.outliers.clear();
        self.step = if mean > 0.0 && mean * Self::EXTREME < 1.0 {
            let (mut rest, bound) = (values.to_vec(), mean * Self::OUTLIER * size.largest);
            let outliers = rest.iter_mut().enumerate().filter(|(_, value)| value.abs() > bound);
            self.outliers.extend(outliers.map(|(at, value)| (at, std::mem::take(value))));
            round_piece(&rest, Size::of(&rest), length, pairs)
        } else {
            round_piece(values, size, length, pairs)
        };
    }
}

/// The left side of a product. Its memory serves again for the next.
#[derive(Default)]
pub(super) struct RoundedRows {
    /// `[piece][row][pairs]`, as the pieces are used one after another.
    pairs: Vec<Pair>,
    /// `[piece][row]`
    pieces: Vec<Piece>,
    rows: usize,
    stride: usize,
}

impl RoundedRows {
    /// Takes a row-major matrix for a product with `rhs`, in the pieces of `even_spans(cols, MAX_DEPTH)`.
    pub fn round(&mut self, lhs: View<'_>, rhs: Rhs<'_>) {
        let length = if rhs.int8_columns().is_some() { LEFT_LENGTH_FOR_INT8 } else { LEFT_LENGTH };
        let spans: Vec<_> = even_spans(lhs.cols(), MAX_DEPTH).collect();
        (self.rows, self.stride) = (lhs.rows(), spans[0].len().div_ceil(2));
        let count = spans.len() * self.rows;
        self.pieces.resize_with(count, Piece::default);
        grow(&mut self.pairs, count * self.stride);
        let all = self.pairs.par_chunks_mut(self.stride).zip(&mut self.pieces).enumerate();
        all.with_min_len(32).for_each(|(i, (pairs, piece))| {
            piece.round(&lhs.row(i % lhs.rows())[spans[i / lhs.rows()].clone()], length, pairs);
        });
    }

    #[inline(always)]
    pub fn get(&self, piece: usize, row: usize) -> (&[Pair], &Piece) {
        let at = piece * self.rows + row;
        (&self.pairs[at * self.stride..][..self.stride], &self.pieces[at])
    }
}
