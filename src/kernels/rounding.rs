//! Rounds the two sides of a product to 16-bit integers whose dot products fit in 32 bits.
//!
//! A dot product is at most the product of its vectors' lengths. So each piece of a row on the left
//! is scaled to a length of just under 2^16, and each piece of a column on the right to just under
//! 2^15. Scaling by the largest value instead would have to assume that all are as large, and lose
//! two bits or more. In a piece of 768, the largest activation gets 12 to 16 bits.

use bytemuck::{cast, cast_slice, cast_slice_mut};
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::simd::{dispatch, vectorized};
use super::vector::ROUND;
use super::{View, even_spans, vector};

/// With up to 14 more from rounding 768 values, their product stays below 2^31.
const LEFT_LENGTH: f32 = 65_400.0;
const RIGHT_LENGTH: f32 = 32_750.0;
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

/// Of `unit * values`.
struct SumOfSquares<'a> {
    values: &'a [f32],
    unit: f32,
}

impl WithSimd for SumOfSquares<'_> {
    type Output = f32;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> f32 {
        let (unit, mut sums) = (simd.splat_f32s(self.unit), [simd.splat_f32s(0.0); 4]);
        let groups = S::as_simd_f32s(self.values).0.as_chunks::<4>().0;
        for group in groups {
            for j in 0..4 {
                let value = simd.mul_f32s(group[j], unit);
                sums[j] = simd.mul_add_e_f32s(value, value, sums[j]);
            }
        }
        let sum = simd.add_f32s(simd.add_f32s(sums[0], sums[1]), simd.add_f32s(sums[2], sums[3]));
        let rest = self.values[groups.len() * 4 * S::F32_LANES..].iter();
        rest.fold(simd.reduce_sum_f32s(sum), |sum, value| sum + (value * self.unit).powi(2))
    }
}

/// Rounds a piece into `pairs`, padding it with zero, and returns its step.
fn round_piece(values: &[f32], length: f32, pairs: &mut [Pair]) -> f32 {
    let largest = vector::absmax(values).max(TINY);
    let step = step(largest, dispatch(SumOfSquares { values, unit: largest.recip() }), length);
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

/// Rounds a piece of a column of the right side.
pub(super) fn round_column(values: &[f32], pairs: &mut [Pair]) -> f32 {
    round_piece(values, RIGHT_LENGTH, pairs)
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

/// The left side of a product. Its memory serves again for the next.
#[derive(Default)]
pub(super) struct RoundedRows {
    /// `[piece][row][pairs]`, as the pieces are used one after another.
    pairs: Vec<Pair>,
    /// `[piece][row]`
    steps: Vec<f32>,
    rows: usize,
    stride: usize,
}

impl RoundedRows {
    /// Takes a row-major matrix, in the pieces of `even_spans(cols, MAX_DEPTH)`.
    pub fn round(&mut self, lhs: View<'_>) {
        let pieces: Vec<_> = even_spans(lhs.cols(), MAX_DEPTH).collect();
        (self.rows, self.stride) = (lhs.rows(), pieces[0].len().div_ceil(2));
        let count = pieces.len() * self.rows;
        self.steps.resize(count, 0.0);
        self.pairs.resize(self.pairs.len().max(count * self.stride), 0);
        let all = self.pairs.par_chunks_mut(self.stride).zip(&mut self.steps).enumerate();
        all.with_min_len(32).for_each(|(i, (pairs, step))| {
            let values = &lhs.row(i % lhs.rows())[pieces[i / lhs.rows()].clone()];
            *step = round_piece(values, LEFT_LENGTH, pairs);
        });
    }

    /// One piece of a row, and its step.
    #[inline(always)]
    pub fn get(&self, piece: usize, row: usize) -> (&[Pair], f32) {
        let at = piece * self.rows + row;
        (&self.pairs[at * self.stride..][..self.stride], self.steps[at])
    }
}
