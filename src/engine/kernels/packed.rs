//! Copies a block of a right side into the order in which a register tile reads it.

use std::ops::Range;

use bytemuck::cast_slice;
use pulp::Simd;

use super::arena::grow_aligned;
use super::lanes::{self, MAX_LANES};
use super::rhs::Rhs;
use super::simd::{dispatched, registers};

/// The columns of a packed panel: two registers.
pub(super) fn panel_width() -> usize {
    2 * registers().0
}

/// A block as panels `[panel][line][panel_width]` of 32-bit words. A word is an `f32`, or holds the
/// bits of two 16-bit integers. Words past the last column are zero to the end of their register.
#[derive(Default)]
pub(super) struct Packed {
    words: Vec<f32>,
    /// Where the first panel starts in `words`: on a cache line.
    start: usize,
    pub lines: usize,
    pub cols: usize,
    scratch: Vec<f32>,
}

impl Packed {
    pub fn pack_all<'a>(&mut self, rhs: impl Into<Rhs<'a>>) {
        let rhs = rhs.into();
        let (rows, cols) = rhs.shape();
        self.pack(rhs, 0..rows, 0..cols);
    }

    pub fn pack(&mut self, rhs: Rhs<'_>, rows: Range<usize>, cols: Range<usize>) {
        let scratch = if rhs.transposed { MAX_LANES * rows.len() } else { cols.len() };
        let (panels, scratch) = self.reshape(rows.len(), cols.len(), scratch);
        if rhs.transposed {
            pack_columns(panels, scratch, rhs, rows, cols);
        } else {
            pack_rows(panels, scratch, rhs, rows, cols);
        }
    }

    /// Makes room for a block. Returns its panels, and `scratch` more words to use meanwhile.
    pub fn reshape(
        &mut self,
        lines: usize,
        cols: usize,
        scratch: usize,
    ) -> (Panels<'_>, &mut [f32]) {
        let len = lines * cols.next_multiple_of(panel_width());
        (self.start, self.lines, self.cols) = (grow_aligned(&mut self.words, len), lines, cols);
        let start = grow_aligned(&mut self.scratch, scratch);
        let panels = Panels { words: &mut self.words[self.start..][..len], lines };
        (panels, &mut self.scratch[start..][..scratch])
    }

    #[inline(always)]
    pub fn words(&self) -> &[f32] {
        &self.words[self.start..]
    }
}

/// The words of a [`Packed`] block, to be written.
pub(super) struct Panels<'a> {
    words: &'a mut [f32],
    lines: usize,
}

impl Panels<'_> {
    #[inline(always)]
    pub fn set_line<S: Simd>(&mut self, simd: S, line: usize, words: &[f32]) {
        let (whole, rest) = S::as_simd_f32s(words);
        let (pairs, odd) = whole.as_chunks::<2>();
        let lines = S::as_mut_simd_f32s(self.words).0.as_chunks_mut::<2>().0;
        let mut at = line;
        for &pair in pairs {
            lines[at] = pair;
            at += self.lines;
        }
        if let [register] = *odd {
            lines[at][0] = register;
        }
        if !rest.is_empty() {
            lines[at][odd.len()] = simd.partial_load_f32s(rest);
        }
    }

    /// Sets one register's columns from `col` on. Those that are empty become zero.
    #[inline(always)]
    pub fn set_columns<S: Simd>(&mut self, simd: S, col: usize, columns: &[&[f32]; MAX_LANES]) {
        let (count, lines) = (S::F32_LANES, self.lines);
        let out = &mut self.words[col / (2 * count) * 2 * count * lines + col % (2 * count)..];
        let mut square = [simd.splat_f32s(0.0); MAX_LANES];
        let whole = if columns[count - 1].is_empty() { 0 } else { lines / count };
        for block in 0..whole {
            for j in 0..count {
                square[j] = lanes::load::<S>(&columns[j][block * count..]);
            }
            lanes::transpose(simd, &mut square);
            let out = &mut out[block * count * 2 * count..][..(2 * count - 1) * count];
            for k in 0..count {
                lanes::store::<S>(&mut out[k * 2 * count..], square[k]);
            }
        }
        for first in (whole * count..lines).step_by(count) {
            let end = lines.min(first + count);
            for j in 0..count {
                square[j] = simd.partial_load_f32s(columns[j].get(first..end).unwrap_or_default());
            }
            lanes::transpose(simd, &mut square);
            for (line, words) in (first..end).zip(cast_slice::<_, f32>(&square).chunks(count)) {
                out[line * 2 * count..][..count].copy_from_slice(&words[..count]);
            }
        }
    }
}

dispatched! {
    fn pack_rows<'a, S>(
        simd,
        panels: Panels<'a>,
        scratch: &'a mut [f32],
        rhs: Rhs<'a>,
        rows: Range<usize>,
        cols: Range<usize>,
    ) {
        for (line, row) in rows.enumerate() {
            panels.set_line(simd, line, rhs.read(simd, row, cols.clone(), scratch));
        }
    }
}

dispatched! {
    fn pack_columns<'a, S>(
        simd,
        panels: Panels<'a>,
        scratch: &'a mut [f32],
        rhs: Rhs<'a>,
        rows: Range<usize>,
        cols: Range<usize>,
    ) {
        for first in cols.clone().step_by(S::F32_LANES) {
            let mut columns: [&[f32]; MAX_LANES] = [&[]; MAX_LANES];
            let places = columns.iter_mut().zip(scratch.chunks_exact_mut(rows.len()));
            for ((column, scratch), j) in places.zip(first..cols.end.min(first + S::F32_LANES)) {
                *column = rhs.read(simd, j, rows.clone(), scratch);
            }
            panels.set_columns(simd, first - cols.start, &columns);
        }
    }
}
