//! The inner product of the matrix kernels: a packed right side, and the register tile.
#![allow(unsafe_code)] // Bounds checks in the tile's loop would take the place of its arithmetic.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::quantized::{Int8, Quantized};
use super::simd::{dispatch, lanes, prefetch, prefetch_all, vectorized};
use super::view::spans;
use super::{Matrix, Storage, View, ViewMut};

/// Rows of a register tile. With two registers to a row, twelve of AVX2's sixteen hold sums.
pub(super) const TILE_ROWS: usize = 6;

/// In values of four bytes.
pub(super) const CACHE_LINE: usize = 16;

/// Columns of a register tile, and so of a packed panel.
pub(super) fn panel_width() -> usize {
    2 * lanes()
}

/// Calls a method that takes the [`panel_width`] as its constant.
macro_rules! with_panel_width {
    ($packed:ident.$method:ident $arguments:tt) => {
        match $crate::kernels::packed::panel_width() {
            2 => $packed.$method::<2> $arguments,
            8 => $packed.$method::<8> $arguments,
            16 => $packed.$method::<16> $arguments,
            32 => $packed.$method::<32> $arguments,
            width => unreachable!("no instruction set has panels of {width}"),
        }
    };
}
pub(super) use with_panel_width;

/// Whether a product replaces its output or is added to it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Write {
    Replace,
    Add,
}

#[derive(Clone, Copy)]
enum Stored<'a> {
    Dense(View<'a>),
    Frozen(&'a Matrix),
}

/// The right side of a product: a row-major matrix in any precision, or its transpose.
#[derive(Clone, Copy)]
pub(crate) struct Rhs<'a> {
    stored: Stored<'a>,
    pub(super) transposed: bool,
}

impl<'a> From<View<'a>> for Rhs<'a> {
    fn from(view: View<'a>) -> Self {
        let transposed = !view.is_row_major();
        Self { stored: Stored::Dense(if transposed { view.t() } else { view }), transposed }
    }
}

impl<'a> From<&'a Matrix> for Rhs<'a> {
    fn from(matrix: &'a Matrix) -> Self {
        Self { stored: Stored::Frozen(matrix), transposed: false }
    }
}

impl<'a> Rhs<'a> {
    pub fn t(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    pub fn shape(&self) -> (usize, usize) {
        let (rows, cols) = match self.stored {
            Stored::Dense(view) => (view.rows(), view.cols()),
            Stored::Frozen(matrix) => (matrix.rows(), matrix.cols()),
        };
        if self.transposed { (cols, rows) } else { (rows, cols) }
    }

    /// Whether it is quantized, and loses next to nothing more as 16-bit integers.
    pub(super) fn suits_integers(&self) -> bool {
        let Stored::Frozen(matrix) = self.stored else { return false };
        matrix.format().is_some() && (!matrix.is_uneven || self.int8_columns().is_some())
    }

    /// The matrix, if each column here is one of its int8 rows, and so has a single scale.
    pub(super) fn int8_columns(&self) -> Option<&'a Int8> {
        let Stored::Frozen(matrix) = self.stored else { return None };
        match matrix.storage() {
            Storage::Quantized(Quantized::Int8(matrix)) if self.transposed => Some(matrix),
            _ => None,
        }
    }

    fn prefetch(&self, row: usize, cols: Range<usize>) {
        match self.stored {
            Stored::Dense(view) => prefetch_all(&view.row(row)[cols]),
            Stored::Frozen(matrix) => matrix.prefetch(row, cols),
        }
    }

    /// Part of a row of the matrix as it is stored, whether or not it is used transposed.
    pub(super) fn read<'s>(
        &self,
        row: usize,
        cols: Range<usize>,
        scratch: &'s mut [f32],
    ) -> &'s [f32]
    where
        'a: 's,
    {
        match self.stored {
            Stored::Dense(view) => &view.row(row)[cols],
            Stored::Frozen(matrix) => matrix.read(row, cols, scratch),
        }
    }
}

/// A block of a right side in `f32`, as panels `[panel][depth][panel_width]` padded with zeros.
#[derive(Default)]
pub(super) struct Packed {
    data: Vec<f32>,
    /// Where the first panel starts in `data`: on a cache line.
    start: usize,
    depth: usize,
    cols: usize,
    scratch: Vec<f32>,
}

impl Packed {
    pub fn pack_all<'a>(&mut self, rhs: impl Into<Rhs<'a>>) {
        let rhs = rhs.into();
        let (rows, cols) = rhs.shape();
        self.pack(rhs, 0..rows, 0..cols);
    }

    pub fn pack(&mut self, rhs: Rhs<'_>, rows: Range<usize>, cols: Range<usize>) {
        with_panel_width!(self.pack_panels(rhs, rows, cols));
    }

    fn pack_panels<const WIDTH: usize>(
        &mut self,
        rhs: Rhs<'_>,
        rows: Range<usize>,
        cols: Range<usize>,
    ) {
        let depth = rows.len();
        let len = depth * cols.len().next_multiple_of(WIDTH);
        self.start = grow_aligned(&mut self.data, len);
        grow(&mut self.scratch, cols.len().max(WIDTH * depth));
        (self.depth, self.cols) = (depth, cols.len());
        let lines = self.data[self.start..][..len].as_chunks_mut::<WIDTH>().0;

        if rhs.transposed {
            for (panel, first) in lines.chunks_exact_mut(depth).zip(cols.clone().step_by(WIDTH)) {
                let mut columns: [&[f32]; WIDTH] = [&[]; WIDTH];
                for ((column, scratch), j) in
                    columns.iter_mut().zip(self.scratch.chunks_mut(depth)).zip(first..)
                {
                    *column = if j < cols.end {
                        rhs.read(j, rows.clone(), scratch)
                    } else {
                        scratch.fill(0.0);
                        scratch
                    };
                }
                interleave(&columns, panel);
            }
        } else {
            // Short pieces of long rows are more than the CPU can foresee.
            const AHEAD: usize = 6;
            for (k, row) in rows.clone().enumerate() {
                if row + AHEAD < rows.end {
                    rhs.prefetch(row + AHEAD, cols.clone());
                }
                let (whole, rest) =
                    rhs.read(row, cols.clone(), &mut self.scratch).as_chunks::<WIDTH>();
                vectorized! {
                    for (panel, values) in whole.iter().enumerate() {
                        lines[panel * depth + k] = *values;
                    }
                }
                if !rest.is_empty() {
                    let line = &mut lines[whole.len() * depth + k];
                    *line = [0.0; WIDTH];
                    line[..rest.len()].copy_from_slice(rest);
                }
            }
        }
    }

    pub fn panels(&self) -> impl Iterator<Item = &[f32]> {
        let width = panel_width();
        self.data[self.start..].chunks_exact(self.depth * width).take(self.cols.div_ceil(width))
    }

    /// `out = lhs · self`, with as many leading rows and columns of `self` as the two call for.
    pub fn multiply(&self, out: ViewMut<'_>, write: Write, lhs: View<'_>) {
        assert_eq!(out.rows(), lhs.rows());
        assert!(lhs.cols() <= self.depth && out.cols() <= self.cols);
        dispatch(InBands(Multiply { out, write, lhs, rhs: self }));
    }
}

pub(super) fn grow<T: Clone + Default>(buffer: &mut Vec<T>, len: usize) {
    if buffer.len() < len {
        buffer.resize(len, T::default());
    }
}

/// Makes room for `len` values of four bytes that start on a cache line, and returns that start.
pub(super) fn grow_aligned<T: Clone + Default>(buffer: &mut Vec<T>, len: usize) -> usize {
    grow(buffer, len + CACHE_LINE);
    buffer.as_ptr().align_offset(4 * CACHE_LINE).min(CACHE_LINE)
}

/// `panel[k][j] = columns[j][k]`
pub(super) fn interleave<const WIDTH: usize>(
    columns: &[&[f32]; WIDTH],
    panel: &mut [[f32; WIDTH]],
) {
    let done = interleave_squares(columns, panel);
    for (k, line) in panel.iter_mut().enumerate().skip(done) {
        *line = columns.map(|column| column[k]);
    }
}

/// Does the leading lines of [`interleave`] in 4 × 4 squares, and returns how many.
#[cfg(target_arch = "x86_64")]
fn interleave_squares<const WIDTH: usize>(
    columns: &[&[f32]; WIDTH],
    panel: &mut [[f32; WIDTH]],
) -> usize {
    use bytemuck::cast;
    let Some(sse) = pulp::core_arch::x86::Sse::try_new().filter(|_| WIDTH >= 4) else { return 0 };
    let squares = panel.as_chunks_mut::<4>().0;
    for (group, columns) in columns.as_chunks::<4>().0.iter().enumerate() {
        let [a, b, c, d] = columns.map(|column| &column.as_chunks::<4>().0[..squares.len()]);
        for (k, lines) in squares.iter_mut().enumerate() {
            let [a, b, c, d] = [cast(a[k]), cast(b[k]), cast(c[k]), cast(d[k])];
            let (ab_low, cd_low) = (sse._mm_unpacklo_ps(a, b), sse._mm_unpacklo_ps(c, d));
            let (ab_high, cd_high) = (sse._mm_unpackhi_ps(a, b), sse._mm_unpackhi_ps(c, d));
            let turned = [
                sse._mm_movelh_ps(ab_low, cd_low),
                sse._mm_movehl_ps(cd_low, ab_low),
                sse._mm_movelh_ps(ab_high, cd_high),
                sse._mm_movehl_ps(cd_high, ab_high),
            ];
            for (line, values) in lines.iter_mut().zip(turned) {
                line.as_chunks_mut::<4>().0[group] = cast(values);
            }
        }
    }
    4 * squares.len()
}

#[cfg(not(target_arch = "x86_64"))]
fn interleave_squares<const WIDTH: usize>(_: &[&[f32]; WIDTH], _: &mut [[f32; WIDTH]]) -> usize {
    0
}

struct Multiply<'a> {
    out: ViewMut<'a>,
    write: Write,
    lhs: View<'a>,
    rhs: &'a Packed,
}

/// A product that is computed in bands of at most [`TILE_ROWS`] rows.
pub(super) trait Bands {
    fn rows(&self) -> usize;

    /// Computes `ROWS` rows of the output, from `top` on. It must be `#[inline(always)]`.
    fn band<S: Simd, const ROWS: usize>(&mut self, simd: S, top: usize);
}

/// Computes all bands.
pub(super) struct InBands<B>(pub B);

impl<B: Bands> WithSimd for InBands<B> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        for rows in spans(self.0.rows(), TILE_ROWS) {
            match rows.len() {
                1 => self.0.band::<S, 1>(simd, rows.start),
                2 => self.0.band::<S, 2>(simd, rows.start),
                3 => self.0.band::<S, 3>(simd, rows.start),
                4 => self.0.band::<S, 4>(simd, rows.start),
                5 => self.0.band::<S, 5>(simd, rows.start),
                _ => self.0.band::<S, TILE_ROWS>(simd, rows.start),
            }
        }
    }
}

impl Bands for Multiply<'_> {
    fn rows(&self) -> usize {
        self.out.rows()
    }

    /// The left side needs no packing: these rows of it stay in the first-level cache while the
    /// panels stream past from the second.
    #[inline(always)]
    fn band<S: Simd, const ROWS: usize>(&mut self, simd: S, first: usize) {
        let (width, depth, cols) = (2 * S::F32_LANES, self.lhs.cols(), self.out.cols());
        let (lhs, row_stride, col_stride) = self.lhs.block(first..first + ROWS, 0..depth).raw();
        let mut band = self.out.block(first..first + ROWS, 0..cols);
        let panels = &self.rhs.data[self.rhs.start..];

        let (out, stride) = band.raw();
        // The next band of the left side is fetched a few lines with each tile.
        let mut next_lines = (0..if col_stride == 1 { depth } else { 0 }).step_by(CACHE_LINE);
        let lines_per_tile = next_lines.len().div_ceil(cols.div_ceil(width));

        for col in (0..cols).step_by(width) {
            (0..ROWS).for_each(|i| prefetch(out.wrapping_add(i * stride + col + width - 1)));
            for k in next_lines.by_ref().take(lines_per_tile) {
                (ROWS..2 * ROWS).for_each(|i| prefetch(lhs.wrapping_add(i * row_stride + k)));
            }
            let panel: &[[S::f32s; 2]] =
                bytemuck::cast_slice(&panels[col * self.rhs.depth..][..depth * width]);
            let mut sums = [[simd.splat_f32s(0.0); 2]; ROWS];
            for (k, line) in panel.iter().enumerate() {
                for (i, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: `i < ROWS` and `k < depth`, so this is an element of the block above.
                    let factor =
                        simd.splat_f32s(unsafe { *lhs.add(i * row_stride + k * col_stride) });
                    sums[0] = simd.mul_add_e_f32s(factor, line[0], sums[0]);
                    sums[1] = simd.mul_add_e_f32s(factor, line[1], sums[1]);
                }
            }
            if col + width <= cols {
                for (i, mut sums) in sums.into_iter().enumerate() {
                    // SAFETY: `width` columns from `col` of row `i < ROWS` lie inside `band`.
                    unsafe {
                        let out = out.add(i * stride + col).cast::<[S::f32s; 2]>();
                        if self.write == Write::Add {
                            let old = out.read_unaligned();
                            sums = [simd.add_f32s(old[0], sums[0]), simd.add_f32s(old[1], sums[1])];
                        }
                        out.write_unaligned(sums);
                    }
                }
            } else {
                let spilled = sums;
                for (i, sums) in spilled.iter().enumerate() {
                    for (out, &sum) in
                        band.row(i)[col..].iter_mut().zip(bytemuck::cast_slice::<_, f32>(sums))
                    {
                        *out = if self.write == Write::Add { *out + sum } else { sum };
                    }
                }
            }
        }
    }
}
