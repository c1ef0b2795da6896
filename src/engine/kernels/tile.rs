//! The register tile, in which every matrix product does its arithmetic.
#![allow(unsafe_code)] // Bounds checks in the tile's loop would take the place of its arithmetic.

use pulp::{Simd, WithSimd};

use super::arena::CACHE_LINE;
use super::packed::{Packed, panel_width};
use super::simd::{dispatch, prefetch, registers};
use super::view::spans;
use super::{View, ViewMut};

/// Rows of a tile. It is two registers wide on AVX2, where twelve of sixteen then hold sums, and
/// four where there are 32. More rows would fight over one set of the first-level cache.
pub(super) const TILE_ROWS: usize = 6;

pub(super) fn tile_width() -> usize {
    panel_width() * if registers().1 >= 32 { 2 } else { 1 }
}

/// Whether a product replaces its output or is added to it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Write {
    Replace,
    Add,
}

/// What the 32-bit words of a product mean. The methods must be `#[inline(always)]`.
pub(super) trait Arithmetic: Copy {
    /// `sums + a * b`, where sums start with no bit set.
    fn add_product<S: Simd>(self, simd: S, sums: S::f32s, a: S::f32s, b: S::f32s) -> S::f32s;

    /// The values of finished sums, which belong in `row` of the output from `col` on.
    fn finish<S: Simd>(self, simd: S, sums: S::f32s, row: usize, col: usize) -> S::f32s;
}

#[derive(Clone, Copy)]
struct Floats;

impl Arithmetic for Floats {
    #[inline(always)]
    fn add_product<S: Simd>(self, simd: S, sums: S::f32s, a: S::f32s, b: S::f32s) -> S::f32s {
        simd.mul_add_e_f32s(a, b, sums)
    }

    #[inline(always)]
    fn finish<S: Simd>(self, _: S, sums: S::f32s, _: usize, _: usize) -> S::f32s {
        sums
    }
}

/// `out = lhs · rhs`, with as many leading lines and columns of `rhs` as the two call for.
pub(super) fn multiply(
    out: ViewMut<'_>,
    write: Write,
    lhs: View<'_>,
    rhs: &Packed,
    arithmetic: impl Arithmetic,
) {
    assert_eq!(out.rows(), lhs.rows());
    assert!(lhs.cols() <= rhs.lines && out.cols() <= rhs.cols);
    dispatch(Multiply { out, write, lhs, rhs, arithmetic });
}

impl Packed {
    /// `out = lhs · self`, with as many leading rows and columns of `self` as the two call for.
    pub fn multiply(&self, out: ViewMut<'_>, write: Write, lhs: View<'_>) {
        multiply(out, write, lhs, self, Floats);
    }
}

struct Multiply<'a, A> {
    out: ViewMut<'a>,
    write: Write,
    lhs: View<'a>,
    rhs: &'a Packed,
    arithmetic: A,
}

impl<A: Arithmetic> WithSimd for Multiply<'_, A> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        for rows in spans(self.out.rows(), TILE_ROWS) {
            let mut top = rows.start;
            if rows.len() == TILE_ROWS {
                self.band::<S, TILE_ROWS>(simd, top);
                continue;
            }
            if rows.len() & 4 != 0 {
                self.band::<S, 4>(simd, top);
                top += 4;
            }
            if rows.len() & 2 != 0 {
                self.band::<S, 2>(simd, top);
                top += 2;
            }
            if rows.len() & 1 != 0 {
                self.band::<S, 1>(simd, top);
            }
        }
    }
}

impl<A: Arithmetic> Multiply<'_, A> {
    /// The left side needs no packing: these rows of it stay near while the panels stream past
    /// from the second-level cache.
    #[inline(always)]
    fn band<S: Simd, const ROWS: usize>(&mut self, simd: S, top: usize) {
        let (lanes, cols) = (S::F32_LANES, self.out.cols());
        let widest = if S::REGISTER_COUNT >= 32 { 4 } else { 2 };
        // The next band of the left side is fetched a few lines with each tile.
        let (lhs, row_stride, col_stride) = self.lhs.raw();
        let next = lhs.wrapping_add((top + ROWS) * row_stride);
        let depth = if col_stride == 1 { self.lhs.cols() } else { 0 };
        let share = depth.div_ceil(cols.div_ceil(widest * lanes)).next_multiple_of(CACHE_LINE);
        let (mut col, mut fetched) = (0, 0);
        while col < cols {
            let end = depth.min(fetched + share);
            while fetched < end {
                (0..ROWS).for_each(|i| prefetch(next.wrapping_add(i * row_stride + fetched)));
                fetched += CACHE_LINE;
            }
            col += if widest == 4 && cols - col > 3 * lanes {
                self.tile::<S, ROWS, 4>(simd, top, col)
            } else if cols - col > lanes {
                self.tile::<S, ROWS, 2>(simd, top, col)
            } else {
                self.tile::<S, ROWS, 1>(simd, top, col)
            };
        }
    }

    /// Computes the output from `top` and `col`, which starts a panel. Returns the tile's width.
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const ACROSS: usize>(
        &mut self,
        simd: S,
        top: usize,
        col: usize,
    ) -> usize {
        let (lanes, depth, lines) = (S::F32_LANES, self.lhs.cols(), self.rhs.lines);
        let (lhs, row_stride, col_stride) = self.lhs.block(top..top + ROWS, 0..depth).raw();
        let panels = self.rhs.words()[col * lines..][..ACROSS.next_multiple_of(2) * lanes * lines]
            .as_ptr()
            .cast::<S::f32s>();
        let cols = (self.out.cols() - col).min(ACROSS * lanes);
        let mut block = self.out.block(top..top + ROWS, col..col + cols);
        let (out, stride) = block.raw();
        for i in 0..ROWS {
            for at in (0..ACROSS * lanes).rev().step_by(CACHE_LINE) {
                prefetch(out.wrapping_add(i * stride + at));
            }
        }

        let mut sums = [[simd.splat_f32s(0.0); ACROSS]; ROWS];
        for k in 0..depth {
            let mut line = [simd.splat_f32s(0.0); ACROSS];
            for (j, words) in line.iter_mut().enumerate() {
                // SAFETY: `k < depth <= lines`, and each panel has two registers to a line.
                *words = unsafe { panels.add((j / 2 * lines + k) * 2 + j % 2).read_unaligned() };
            }
            for (i, sums) in sums.iter_mut().enumerate() {
                // SAFETY: `i < ROWS` and `k < depth`, so this is an element of the block above.
                let factor = simd.splat_f32s(unsafe { *lhs.add(i * row_stride + k * col_stride) });
                for j in 0..ACROSS {
                    sums[j] = self.arithmetic.add_product(simd, sums[j], factor, line[j]);
                }
            }
        }

        if cols == ACROSS * lanes {
            for (i, sums) in sums.into_iter().enumerate() {
                for (j, sums) in sums.into_iter().enumerate() {
                    let values = self.arithmetic.finish(simd, sums, top + i, col + j * lanes);
                    // SAFETY: `block` has `ROWS` rows, each of `ACROSS` registers.
                    unsafe {
                        let out = out.add(i * stride).cast::<S::f32s>().add(j);
                        out.write_unaligned(match self.write {
                            Write::Add => simd.add_f32s(out.read_unaligned(), values),
                            Write::Replace => values,
                        });
                    }
                }
            }
        } else {
            let spilled = sums;
            for (i, sums) in spilled.iter().enumerate() {
                for (j, out) in block.row(i).chunks_mut(lanes).enumerate() {
                    let mut values =
                        self.arithmetic.finish(simd, sums[j], top + i, col + j * lanes);
                    if self.write == Write::Add {
                        values = simd.add_f32s(simd.partial_load_f32s(out), values);
                    }
                    simd.partial_store_f32s(out, values);
                }
            }
        }
        ACROSS * lanes
    }
}
