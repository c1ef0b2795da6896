//! The inner product for quantized weights, in 16-bit integers.
//!
//! On x86 one instruction multiplies twice as many of these as of `f32`. The rounding disturbs an
//! output by about 0.03%, where int8 has already done so by 1% and NF4 by 9%.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use pulp::Simd;

use super::ViewMut;
use super::packed::{
    Bands, CACHE_LINE, InBands, Packed, Rhs, Write, grow_aligned, interleave, with_panel_width,
};
use super::rounding::{Pair, RoundedRows, round_column, round_panel};
use super::simd::{dispatch, prefetch};

/// A block of a right side, as panels `[panel][depth / 2][panel_width]` of pairs.
#[derive(Default)]
pub(super) struct PackedPairs {
    pairs: Vec<Pair>,
    /// Where the first panel starts in `pairs`: on a cache line.
    start: usize,
    /// The lines of a panel.
    lines: usize,
    /// One per column.
    steps: Vec<f32>,
    floats: Packed,
    column: Vec<f32>,
    columns: Vec<Pair>,
}

impl PackedPairs {
    pub fn pack(&mut self, rhs: Rhs<'_>, rows: Range<usize>, cols: Range<usize>) {
        with_panel_width!(self.pack_panels(rhs, rows, cols));
    }

    fn pack_panels<const WIDTH: usize>(
        &mut self,
        rhs: Rhs<'_>,
        rows: Range<usize>,
        cols: Range<usize>,
    ) {
        let (lines, width) = (rows.len().div_ceil(2), cols.len().next_multiple_of(WIDTH));
        self.steps.resize(width, 0.0);
        self.start = grow_aligned(&mut self.pairs, lines * width);
        self.lines = lines;
        let panels = self.pairs[self.start..][..lines * width].chunks_exact_mut(lines * WIDTH);
        let panels = panels.zip(self.steps.as_chunks_mut::<WIDTH>().0);

        if rhs.transposed {
            self.column.resize(rows.len(), 0.0);
            self.columns.resize(WIDTH * lines, 0);
            for ((panel, steps), first) in panels.zip(cols.clone().step_by(WIDTH)) {
                // Columns past the end keep whatever they held; their sums are never used.
                let columns = self.columns.chunks_exact_mut(lines).zip(steps).zip(first..cols.end);
                for ((pairs, step), j) in columns {
                    *step = round_column(rhs, j, rows.clone(), &mut self.column, pairs);
                }
                let columns =
                    std::array::from_fn(|j| cast_slice(&self.columns[j * lines..][..lines]));
                interleave::<WIDTH>(&columns, cast_slice_mut(panel).as_chunks_mut().0);
            }
        } else {
            self.floats.pack(rhs, rows, cols);
            for ((panel, steps), floats) in panels.zip(self.floats.panels()) {
                round_panel(floats, panel, steps);
            }
        }
    }

    /// `out = lhs · self`, for one piece of the rows of `lhs` from `first` on.
    pub fn multiply(
        &self,
        out: ViewMut<'_>,
        write: Write,
        lhs: &RoundedRows,
        piece: usize,
        first: usize,
    ) {
        dispatch(InBands(Multiply { out, write, lhs, piece, first, rhs: self }));
    }
}

struct Multiply<'a> {
    out: ViewMut<'a>,
    write: Write,
    lhs: &'a RoundedRows,
    piece: usize,
    first: usize,
    rhs: &'a PackedPairs,
}

impl Bands for Multiply<'_> {
    fn rows(&self) -> usize {
        self.out.rows()
    }

    #[inline(always)]
    fn band<S: Simd, const ROWS: usize>(&mut self, simd: S, top: usize) {
        let (width, lines, cols) = (2 * S::I32_LANES, self.rhs.lines, self.out.cols());
        let (mut rows, mut row_steps) = ([&[][..]; ROWS], [0.0; ROWS]);
        for i in 0..ROWS {
            let (pairs, piece) = self.lhs.get(self.piece, self.first + top + i);
            (rows[i], row_steps[i]) = (pairs, piece.step);
        }
        // The next band of the left side is fetched a few lines with each tile.
        let next = rows[ROWS - 1].as_ptr_range().end;
        let mut next_lines = (0..ROWS * rows[0].len()).step_by(CACHE_LINE);
        let lines_per_tile = next_lines.len().div_ceil(cols.div_ceil(width));

        for col in (0..cols).step_by(width) {
            for i in 0..ROWS {
                prefetch(self.out.row(top + i).as_ptr().wrapping_add(col + width - 1));
            }
            next_lines.by_ref().take(lines_per_tile).for_each(|at| prefetch(next.wrapping_add(at)));
            let panel =
                cast_slice(&self.rhs.pairs[self.rhs.start + col * lines..][..lines * width]);
            let sums = tile(simd, rows, panel);
            let steps: [S::f32s; 2] =
                pod_read_unaligned(cast_slice(&self.rhs.steps[col..][..width]));
            for (i, (sums, row_step)) in sums.into_iter().zip(row_steps).enumerate() {
                let row_step = simd.splat_f32s(row_step);
                let values = [
                    simd.mul_f32s(simd.mul_f32s(to_floats::<S>(sums[0]), steps[0]), row_step),
                    simd.mul_f32s(simd.mul_f32s(to_floats::<S>(sums[1]), steps[1]), row_step),
                ];
                store(simd, &mut self.out.row(top + i)[col..], self.write, values);
            }
        }
        for row in top..top + ROWS {
            for &(at, value) in &self.lhs.get(self.piece, self.first + row).1.outliers {
                self.add_outlier::<S>(row, at, value);
            }
        }
    }
}

impl Multiply<'_> {
    /// Adds `value` times row `at` of the right side to a row of the output.
    #[inline(always)]
    fn add_outlier<S: Simd>(&mut self, row: usize, at: usize, value: f32) {
        let (width, PackedPairs { pairs, start, lines, steps, .. }) = (2 * S::I32_LANES, self.rhs);
        let shift = if at.is_multiple_of(2) { 16 } else { 0 };
        let panels = pairs[*start..].chunks_exact(lines * width).zip(steps.chunks_exact(width));
        for (out, (panel, steps)) in self.out.row(row).chunks_mut(width).zip(panels) {
            for ((out, pair), step) in out.iter_mut().zip(&panel[at / 2 * width..]).zip(steps) {
                *out += ((pair << shift) >> 16) as f32 * step * value;
            }
        }
    }
}

#[inline(always)]
#[allow(unsafe_code)] // A bounds check would take the place of arithmetic.
fn tile<S: Simd, const ROWS: usize>(
    simd: S,
    rows: [&[Pair]; ROWS],
    panel: &[[S::i32s; 2]],
) -> [[S::i32s; 2]; ROWS] {
    assert!(rows.iter().all(|row| row.len() >= panel.len()));
    let mut sums = [[simd.splat_i32s(0); 2]; ROWS];
    for (k, line) in panel.iter().enumerate() {
        for (sums, row) in sums.iter_mut().zip(rows) {
            // SAFETY: `k < panel.len()`, and no row is shorter.
            let factors = simd.splat_i32s(unsafe { *row.get_unchecked(k) });
            sums[0] = simd.add_i32s(sums[0], multiply_pairs(simd, factors, line[0]));
            sums[1] = simd.add_i32s(sums[1], multiply_pairs(simd, factors, line[1]));
        }
    }
    sums
}

/// Writes as many of the values as `out` has room for.
#[inline(always)]
fn store<S: Simd>(simd: S, out: &mut [f32], write: Write, mut values: [S::f32s; 2]) {
    if let Some(out) = out.get_mut(..2 * S::F32_LANES) {
        if write == Write::Add {
            let old: [S::f32s; 2] = pod_read_unaligned(cast_slice(out));
            values = [simd.add_f32s(old[0], values[0]), simd.add_f32s(old[1], values[1])];
        }
        out.copy_from_slice(cast_slice(&values));
    } else {
        for (out, &value) in out.iter_mut().zip(cast_slice::<_, f32>(&values)) {
            *out = if write == Write::Add { *out + value } else { value };
        }
    }
}

#[inline(always)]
fn to_floats<S: Simd>(integers: S::i32s) -> S::f32s {
    let mut lanes = [integers];
    for lane in cast_slice_mut::<_, i32>(&mut lanes) {
        *lane = (*lane as f32).to_bits() as i32;
    }
    bytemuck::cast(lanes)
}

/// The dot product of each lane's two pairs. `pulp` has no portable name for it.
#[inline(always)]
fn multiply_pairs<S: Simd>(simd: S, a: S::i32s, b: S::i32s) -> S::i32s {
    #[cfg(target_arch = "x86_64")]
    {
        use bytemuck::cast;
        let any: &dyn std::any::Any = &simd;
        if let Some(simd) = any.downcast_ref::<pulp::x86::V3>() {
            return cast(simd.avx2._mm256_madd_epi16(cast(a), cast(b)));
        } else if let Some(simd) = any.downcast_ref::<pulp::x86::V4>() {
            return cast(simd.avx512bw._mm512_madd_epi16(cast(a), cast(b)));
        }
    }
    let (mut products, b) = ([simd.splat_i32s(0)], [b]);
    let pairs = cast_slice::<_, [i16; 2]>(std::slice::from_ref(&a))
        .iter()
        .zip(cast_slice::<_, [i16; 2]>(&b));
    for (product, (a, b)) in cast_slice_mut::<_, i32>(&mut products).iter_mut().zip(pairs) {
        *product = i32::from(a[0]) * i32::from(b[0]) + i32::from(a[1]) * i32::from(b[1]);
    }
    products[0]
}

/// Whether this CPU multiplies integers faster than floats. NEON does four of either at once.
pub(super) fn is_faster() -> bool {
    #[cfg(target_arch = "x86_64")]
    return cfg!(test) || super::simd::avx2().is_some();
    #[cfg(not(target_arch = "x86_64"))]
    cfg!(test)
}
