//! The product with a frozen weight, in 16-bit integers.
//!
//! On x86 one instruction multiplies twice as many of these as of `f32`. The rounding disturbs an
//! output by about 0.03%, where bf16 would by 0.2%, int8 by 1% and NF4 by 9%.

use std::ops::Range;

use bytemuck::{cast, cast_slice_mut};
use pulp::Simd;

use super::ViewMut;
use super::bfloat::{self, Bf16};
use super::lanes::{self, MAX_LANES, Vnni};
use super::packed::{Packed, Panels, panel_width};
use super::rhs::Rhs;
use super::rounding::{Piece, RoundedRows, Steps, left_limit, round_pairs, round_values};
use super::simd::{dispatched, vectorized};
use super::tile::{self, Arithmetic, Write};
use super::winograd::{self, PanelTerms, Winograd};
use super::winograd_tile::{self, Left, Right};

/// A weight narrower than this stays in `f32`: rounding would cost what integers save.
pub(super) const INTEGER_SIZE: usize = 128;

/// A block of a right side. Each word holds two neighbours along the sum, the first in its low half.
#[derive(Default)]
pub(super) struct PackedPairs {
    pairs: Packed,
    /// What one integer step is worth in each column, to the end of the last panel.
    steps: Vec<f32>,
    terms: Vec<PanelTerms>,
}

impl PackedPairs {
    /// Packs `rows`, which are piece number `piece` of the right side's columns.
    pub fn pack(&mut self, rhs: Rhs<'_>, piece: usize, rows: Range<usize>, cols: Range<usize>) {
        self.steps.clear();
        match rhs.int8_columns() {
            Some(int8) => self.steps.extend(int8.absmax[cols.clone()].iter().map(|a| a / 127.0)),
            None => self.steps.extend(Steps::of(rhs).get(piece, cols.clone())),
        }
        self.steps.resize(cols.len().next_multiple_of(panel_width()), 0.0);
        let lines = rows.len().div_ceil(2);
        let scratch = if rhs.transposed { (MAX_LANES + 2) * lines } else { 4 * cols.len() };
        let (panels, scratch) = self.pairs.reshape(lines, cols.len(), scratch);
        if rhs.transposed {
            pack_columns(panels, scratch, &self.steps, rhs, rows, cols);
        } else {
            pack_rows(panels, scratch, &self.steps, rhs, rows, cols);
        }
        if let Some(form) = Winograd::detect() {
            self.terms = winograd::panel_terms(form, &self.pairs);
        }
    }

    /// `out = lhs · self`, for one piece of some rows of `lhs`.
    pub fn multiply(
        &self,
        mut out: ViewMut<'_>,
        write: Write,
        lhs: &RoundedRows,
        piece: usize,
        rows: Range<usize>,
    ) {
        let (words, pieces) = lhs.get(piece, rows);
        let (pairs, steps) = (words.block(0..pieces.len(), 0..self.pairs.lines), &self.steps[..]);
        let all = out.columns(0..self.pairs.cols);
        if let Some(bf16) = Bf16::detect() {
            tile::multiply(all, write, pairs, &self.pairs, bf16);
        } else if let Some(form) = Winograd::detect() {
            let left = Left { words, pieces, limit: left_limit(lhs.length) };
            let right = Right { words: &self.pairs, terms: &self.terms, steps };
            winograd_tile::multiply(form, all, write, left, right);
        } else if let Some(add) = Vnni::detect() {
            tile::multiply(all, write, pairs, &self.pairs, Pairs { add, pieces, steps });
        } else {
            tile::multiply(all, write, pairs, &self.pairs, Pairs { add: (), pieces, steps });
        }
        for (row, piece) in pieces.iter().enumerate() {
            for &(at, value) in &piece.outliers {
                self.add_outlier(out.row(row), at, value);
            }
        }
    }

    /// Adds `value` times row `at` of the right side to a row of the output.
    fn add_outlier(&self, out: &mut [f32], at: usize, value: f32) {
        let (width, shift) = (panel_width(), if at.is_multiple_of(2) { 16 } else { 0 });
        let panels =
            self.pairs.words().chunks(self.pairs.lines * width).zip(self.steps.chunks(width));
        vectorized! {
            for (out, (panel, steps)) in out.chunks_mut(width).zip(panels) {
                for ((out, pair), step) in out.iter_mut().zip(&panel[at / 2 * width..]).zip(steps) {
                    *out += ((pair.to_bits() as i32) << shift >> 16) as f32 * step * value;
                }
            }
        }
    }
}

dispatched! {
    fn pack_rows<'a, S>(
        simd,
        panels: Panels<'a>,
        scratch: &'a mut [f32],
        steps: &'a [f32],
        rhs: Rhs<'a>,
        rows: Range<usize>,
        cols: Range<usize>,
    ) {
        let (scratch, rest) = scratch.split_at_mut(2 * cols.len());
        let ((first, second), (factors, pairs)) =
            (scratch.split_at_mut(cols.len()), rest.split_at_mut(cols.len()));
        for (factor, step) in factors.iter_mut().zip(steps) {
            *factor = step.recip();
        }
        let in_bf16 = Bf16::detect().is_some();
        for (line, row) in rows.clone().step_by(2).enumerate() {
            let mut both: [&[f32]; 2] = [&[]; 2];
            for ((values, scratch), row) in both.iter_mut().zip([&mut *first, second]).zip(row..) {
                *values = if row < rows.end {
                    rhs.read(simd, row, cols.clone(), scratch)
                } else {
                    scratch.fill(0.0);
                    scratch
                };
            }
            if in_bf16 {
                bfloat::round_pairs(both, pairs);
            } else {
                round_pairs(simd, both, factors, pairs);
            }
            panels.set_line(simd, line, pairs);
        }
    }
}

dispatched! {
    fn pack_columns<'a, S>(
        simd,
        panels: Panels<'a>,
        scratch: &'a mut [f32],
        steps: &'a [f32],
        rhs: Rhs<'a>,
        rows: Range<usize>,
        cols: Range<usize>,
    ) {
        let (lines, depth, int8) = (rows.len().div_ceil(2), rhs.shape().0, rhs.int8_columns());
        let (floats, scratch) = scratch.split_at_mut(2 * lines);
        let in_bf16 = Bf16::detect().is_some();
        for first in cols.clone().step_by(S::F32_LANES) {
            let mut columns: [&[f32]; MAX_LANES] = [&[]; MAX_LANES];
            let places = columns.iter_mut().zip(scratch.chunks_exact_mut(lines));
            for ((column, pairs), j) in places.zip(first..cols.end.min(first + S::F32_LANES)) {
                if in_bf16 {
                    bfloat::round_values(rhs.read(simd, j, rows.clone(), floats), pairs);
                } else if let Some(int8) = int8 {
                    let out = cast_slice_mut::<_, i16>(pairs);
                    out[2 * lines - 1] = 0;
                    for (out, &code) in out.iter_mut().zip(&int8.codes[j * depth..][rows.clone()]) {
                        *out = code.into();
                    }
                } else {
                    round_values(rhs.read(simd, j, rows.clone(), floats), steps[j - cols.start], pairs);
                }
                *column = pairs;
            }
            panels.set_columns(simd, first - cols.start, &columns);
        }
    }
}

/// The arithmetic of pairs, with the steps of the left side's rows and the right side's columns.
#[derive(Clone, Copy)]
struct Pairs<'a, A> {
    add: A,
    pieces: &'a [Piece],
    steps: &'a [f32],
}

/// One of the two forms of [`lanes::add_pairs`].
trait AddPairs: Copy {
    fn add<S: Simd>(self, simd: S, sums: S::i32s, a: S::i32s, b: S::i32s) -> S::i32s;
}

impl AddPairs for () {
    #[inline(always)]
    fn add<S: Simd>(self, simd: S, sums: S::i32s, a: S::i32s, b: S::i32s) -> S::i32s {
        lanes::add_pairs(simd, sums, a, b)
    }
}

impl AddPairs for Vnni {
    #[inline(always)]
    fn add<S: Simd>(self, simd: S, sums: S::i32s, a: S::i32s, b: S::i32s) -> S::i32s {
        self.add_pairs(simd, sums, a, b)
    }
}

impl<A: AddPairs> Arithmetic for Pairs<'_, A> {
    #[inline(always)]
    fn add_product<S: Simd>(self, simd: S, sums: S::f32s, a: S::f32s, b: S::f32s) -> S::f32s {
        cast(self.add.add(simd, cast(sums), cast(a), cast(b)))
    }

    #[inline(always)]
    fn finish<S: Simd>(self, simd: S, sums: S::f32s, row: usize, col: usize) -> S::f32s {
        let sums = lanes::map::<S>(sums, |sum| sum.to_bits() as i32 as f32);
        let values = simd.mul_f32s(sums, lanes::load::<S>(&self.steps[col..]));
        simd.mul_f32s(values, simd.splat_f32s(self.pieces[row].step))
    }
}

/// The rows that [`PackedPairs::multiply`] takes at a time.
pub(super) fn tile_rows() -> usize {
    Winograd::detect().map_or(tile::TILE_ROWS, |_| winograd::TILE_ROWS)
}

/// Whether this path multiplies pairs faster than `f32`. NEON does four integers at once, too.
pub(super) fn is_faster() -> bool {
    cfg!(test) || panel_width() >= 16 || Bf16::detect().is_some()
}
