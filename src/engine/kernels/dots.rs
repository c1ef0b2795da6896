//! The product of a few rows with a transposed right side, as in generation.
//!
//! Each row of the right side is read once, where it lies. Every output is summed in the same
//! order however many rows there are, so a sequence gets the same bits alone and in a batch.

use std::ops::Range;

use pulp::Simd;

use super::arena::{CACHE_LINE, grow_aligned};
use super::parallel::{Idle, with_idle};
use super::rhs::Rhs;
use super::simd::dispatched;
use super::tile::Write;
use super::view::{aligned_spans, spans};
use super::{View, ViewMut, lanes};

/// Up to this many rows, packing a weight costs more than it saves. A row's result has the same bits
/// in all products of at most so many rows, and likewise in all of more.
pub(crate) const FEW_ROWS: usize = 24;
/// The columns of a register tile.
pub(super) const ACROSS: usize = 4;
/// A tile's columns are taken in pieces of at most this depth, which stay in the first-level cache.
const DEPTH: usize = 1024;

thread_local! {
    static SCRATCH: Idle<Vec<f32>> = Idle::default();
}

/// The rows of a register tile, on a CPU with so many registers.
#[inline(always)]
pub(super) fn tile_height(registers: usize) -> usize {
    if registers >= 32 { 4 } else { 3 }
}

/// The parts of a sum that are added up apart. They start where blocks of 4-bit codes do.
#[inline(always)]
pub(super) fn pieces(depth: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    aligned_spans(depth, DEPTH, 64)
}

/// `out = lhs · rhs`, for the columns of `rhs` from `first` on.
pub(super) fn multiply(out: ViewMut<'_>, write: Write, lhs: View<'_>, rhs: Rhs<'_>, first: usize) {
    with_idle(&SCRATCH, |scratch| {
        let len = ACROSS * lhs.cols().min(DEPTH).next_multiple_of(CACHE_LINE);
        let start = grow_aligned(scratch, len);
        in_tiles(out, write, lhs, rhs, first, &mut scratch[start..][..len]);
    });
}

dispatched! {
    fn in_tiles<'a, S>(
        simd,
        out: ViewMut<'a>,
        write: Write,
        lhs: View<'a>,
        rhs: Rhs<'a>,
        first: usize,
        scratch: &'a mut [f32],
    ) {
        let (height, room) = (tile_height(S::REGISTER_COUNT), scratch.len() / ACROSS);
        let pieces = pieces(lhs.cols());
        // Memory gives only a few lines at a time, so later columns are fetched between the tiles.
        let early = if lhs.rows() <= height { ACROSS } else { ACROSS.saturating_sub(lhs.rows().div_ceil(height)) };
        for cols in spans(out.cols(), ACROSS) {
            for depth in pieces.clone() {
                let mut columns: [&[f32]; ACROSS] = [&[]; ACROSS];
                for (j, scratch) in scratch.chunks_exact_mut(room).enumerate() {
                    let column = first + cols.start + j;
                    if j < early {
                        rhs.prefetch_after(column, depth.clone());
                    }
                    columns[j] = match j < cols.len() {
                        true => rhs.read_alone(simd, column, depth.clone(), scratch),
                        false => columns[0],
                    };
                }
                let (write, mut late) = (if depth.start == 0 { write } else { Write::Add }, early..ACROSS);
                for rows in spans(lhs.rows(), height) {
                    if let Some(j) = late.next() {
                        rhs.prefetch_after(first + cols.start + j, depth.clone());
                    }
                    let (lhs, at) = (lhs.block(rows.clone(), depth.clone()), (rows.start, cols.clone()));
                    match rows.len() {
                        4 => store(&mut out, at, write, tile::<S, 4>(simd, lhs, columns)),
                        3 => store(&mut out, at, write, tile::<S, 3>(simd, lhs, columns)),
                        2 => store(&mut out, at, write, tile::<S, 2>(simd, lhs, columns)),
                        _ => store(&mut out, at, write, tile::<S, 1>(simd, lhs, columns)),
                    }
                }
            }
        }
    }
}

/// The dot product of each row with each column.
#[inline(always)]
fn tile<S: Simd, const ROWS: usize>(
    simd: S,
    lhs: View<'_>,
    columns: [&[f32]; ACROSS],
) -> [[f32; ACROSS]; ROWS] {
    let (len, zero) = (lhs.cols() / S::F32_LANES, simd.splat_f32s(0.0));
    let mut left: [&[S::f32s]; ROWS] = [&[]; ROWS];
    let mut right: [&[S::f32s]; ACROSS] = [&[]; ACROSS];
    for (i, left) in left.iter_mut().enumerate() {
        *left = &S::as_simd_f32s(lhs.row(i)).0[..len];
    }
    for (right, column) in right.iter_mut().zip(columns) {
        *right = &S::as_simd_f32s(column).0[..len];
    }
    let mut sums = [[zero; ACROSS]; ROWS];
    for k in 0..len {
        for (sums, left) in sums.iter_mut().zip(left) {
            for (sum, right) in sums.iter_mut().zip(right) {
                *sum = simd.mul_add_e_f32s(left[k], right[k], *sum);
            }
        }
    }
    let rest = len * S::F32_LANES..lhs.cols();
    if !rest.is_empty() {
        for (i, sums) in sums.iter_mut().enumerate() {
            let left = simd.partial_load_f32s(&lhs.row(i)[rest.clone()]);
            for (sum, column) in sums.iter_mut().zip(columns) {
                let right = simd.partial_load_f32s(&column[rest.clone()]);
                *sum = simd.mul_add_e_f32s(left, right, *sum);
            }
        }
    }
    let mut totals = [[0.0; ACROSS]; ROWS];
    for (totals, sums) in totals.iter_mut().zip(sums) {
        *totals = lanes::totals(simd, sums);
    }
    totals
}

#[inline(always)]
pub(super) fn store<const ROWS: usize>(
    out: &mut ViewMut<'_>,
    (top, cols): (usize, Range<usize>),
    write: Write,
    tile: [[f32; ACROSS]; ROWS],
) {
    for (i, values) in tile.into_iter().enumerate() {
        let out = &mut out.row(top + i)[cols.clone()];
        let put = |(out, value): (&mut f32, f32)| {
            *out = if write == Write::Add { *out + value } else { value };
        };
        // With a length that the compiler knows, it is one instruction.
        match out.first_chunk_mut::<ACROSS>() {
            Some(whole) => whole.iter_mut().zip(values).for_each(put),
            None => out.iter_mut().zip(values).for_each(put),
        }
    }
}
