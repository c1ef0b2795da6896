//! Threaded matrix products.
//!
//! These are our own because no library takes a 16-bit or quantized right side without widening it whole,
//! and because their parallel sums depend on the thread count.

use std::cell::RefCell;

use rayon::prelude::*;

use super::integer::{self, PackedPairs};
use super::packed::{Packed, TILE_ROWS, panel_width};
pub(crate) use super::packed::{Rhs, Write};
use super::rounding::{MAX_DEPTH, RoundedRows};
use super::view::{Tile, even_spans, spans};
use super::{View, ViewMut, vector};

/// A packed block is at most this deep and wide, which keeps it in the second-level cache.
const BLOCK_DEPTH: usize = 768;
const BLOCK_WIDTH: usize = 96;
/// Below this many multiplications a task costs more to hand over than to do.
const TASK_WORK: usize = 1 << 16;
/// Up to this many rows, packing a weight costs more than it saves.
const FEW_ROWS: usize = 2;
/// A quantized weight narrower than this stays in `f32`: rounding would cost what integers save.
const INTEGER_SIZE: usize = 128;

thread_local! {
    static PACKED: RefCell<Packed> = RefCell::default();
    static PACKED_PAIRS: RefCell<PackedPairs> = RefCell::default();
    /// Idle ones. They are taken out for use, since a thread that waits may start another product.
    static ROUNDED: RefCell<Vec<RoundedRows>> = RefCell::default();
}

/// One product in a sum.
pub(crate) type Term<'a> = (View<'a>, Rhs<'a>);

/// `out = lhs · rhs`
pub(crate) fn product<'a>(out: ViewMut<'_>, write: Write, lhs: View<'a>, rhs: impl Into<Rhs<'a>>) {
    sum_of_products(out, write, &[(lhs, rhs.into())]);
}

/// `out = Σ lhs · rhs`. Each task takes one tile of the output through all terms.
pub(crate) fn sum_of_products(out: ViewMut<'_>, write: Write, terms: &[Term<'_>]) {
    let (rows, cols) = (out.rows(), out.cols());
    for (lhs, rhs) in terms {
        assert!(lhs.rows() == rows && rhs.shape() == (lhs.cols(), cols) && lhs.cols() > 0);
    }
    if rows == 0 || cols == 0 {
        return;
    }
    let depth: usize = terms.iter().map(|(lhs, _)| lhs.cols()).sum();
    let (height, width) = tile_size(rows, cols, depth);
    let rounded: Vec<_> = terms.iter().map(rounded_for_integers).collect();
    out.tiles(spans(rows, height), width).into_par_iter().with_max_len(1).for_each(|mut tile| {
        for (index, &(lhs, rhs)) in terms.iter().enumerate() {
            let write = if index == 0 { write } else { Write::Add };
            if let Some(rounded) = &rounded[index] {
                by_integers(&mut tile, write, rounded, rhs);
            } else if rows <= FEW_ROWS && rhs.transposed && lhs.is_row_major() {
                by_dots(&mut tile, write, lhs, rhs);
            } else {
                by_blocks(&mut tile, write, lhs, rhs);
            }
        }
    });
    // In reverse, so that each term of a like sum gets memory of its size again.
    ROUNDED.with_borrow_mut(|idle| idle.extend(rounded.into_iter().flatten().rev()));
}

/// The term's left side in integers, if its product is to be taken in them.
fn rounded_for_integers(&(lhs, rhs): &Term<'_>) -> Option<RoundedRows> {
    let is_large = lhs.rows() > FEW_ROWS && lhs.cols().min(rhs.shape().1) >= INTEGER_SIZE;
    (rhs.suits_integers() && is_large && lhs.is_row_major() && integer::is_faster()).then(|| {
        let mut rounded = ROUNDED.with_borrow_mut(Vec::pop).unwrap_or_default();
        rounded.round(lhs, rhs);
        rounded
    })
}

/// Splits columns first, since tiles above one another each pack the same blocks.
fn tile_size(rows: usize, cols: usize, depth: usize) -> (usize, usize) {
    let threads = rayon::current_num_threads().min((rows * cols * depth).div_ceil(TASK_WORK));
    let panels = cols.div_ceil(panel_width());
    let mut across = cols.div_ceil(BLOCK_WIDTH);
    if panels >= 4 * across.next_multiple_of(threads) {
        across = across.next_multiple_of(threads);
    }
    let down = if across.is_multiple_of(threads) { 1 } else { threads.div_ceil(across) };
    (rows.div_ceil(down).next_multiple_of(TILE_ROWS), panels.div_ceil(across) * panel_width())
}

fn by_blocks(tile: &mut Tile<'_>, mut write: Write, lhs: View<'_>, rhs: Rhs<'_>) {
    PACKED.with_borrow_mut(|packed| {
        for depth in even_spans(lhs.cols(), BLOCK_DEPTH) {
            packed.pack(rhs, depth.clone(), tile.cols.clone());
            packed.multiply(
                tile.view.columns(0..tile.cols.len()),
                write,
                lhs.block(tile.rows.clone(), depth),
            );
            write = Write::Add;
        }
    });
}

fn by_integers(tile: &mut Tile<'_>, mut write: Write, lhs: &RoundedRows, rhs: Rhs<'_>) {
    PACKED_PAIRS.with_borrow_mut(|packed| {
        for (piece, depth) in even_spans(rhs.shape().0, MAX_DEPTH).enumerate() {
            packed.pack(rhs, depth, tile.cols.clone());
            packed.multiply(
                tile.view.columns(0..tile.cols.len()),
                write,
                lhs,
                piece,
                tile.rows.start,
            );
            write = Write::Add;
        }
    });
}

/// Reads each row of a transposed right side once, where it lies. Generation runs on this.
fn by_dots(tile: &mut Tile<'_>, write: Write, lhs: View<'_>, rhs: Rhs<'_>) {
    let mut scratch = vec![0.0; lhs.cols()];
    for (j, col) in tile.cols.clone().enumerate() {
        let weights = rhs.read(col, 0..lhs.cols(), &mut scratch);
        for (i, row) in tile.rows.clone().enumerate() {
            let (out, sum) = (&mut tile.view.row(i)[j], vector::dot(lhs.row(row), weights));
            *out = if write == Write::Add { *out + sum } else { sum };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::simd::forced::on_every_path;
    use crate::kernels::values::transpose;
    use crate::kernels::{Matrix, Values, random};

    /// Multiples of 1/8 in -1..1: exact in every precision, and so are their sums of products.
    fn numbers(len: usize, key: u64) -> Vec<f32> {
        (0..len).map(|i| (random::derive(key, i as u64) % 16) as f32 / 8.0 - 1.0).collect()
    }

    #[test]
    fn every_layout_and_precision_gives_the_exact_product() {
        let shapes = [
            (1, 1, 1),
            (2, 70, 33),
            (3, 5, 1),
            (7, 1, 17),
            (10, 801, 47),
            (65, 19, 3),
            (12, 40, 419),
        ];
        on_every_path(|| {
            for (m, k, n) in shapes {
                let (a, b, start) = (numbers(m * k, 1), numbers(k * n, 2), numbers(m * n, 3));
                let (a_t, b_t) = (transpose(&a, k), transpose(&b, n));
                let entry =
                    |i: usize, j: usize| (0..k).map(|p| a[i * k + p] * b[p * n + j]).sum::<f32>();
                let expected: Vec<_> = (0..m * n).map(|at| entry(at / n, at % n)).collect();
                let added: Vec<_> = expected.iter().zip(&start).map(|(p, s)| s + 2.0 * p).collect();

                let bf16 = Values::Bf16(b.iter().map(|&v| half::bf16::from_f32(v)).collect());
                let f16 = Values::F16(b.iter().map(|&v| half::f16::from_f32(v)).collect());
                let [(bf16_t, bf16), (f16_t, f16)] = [bf16, f16].map(|values| {
                    (Matrix::new(values.transposed(n), n, k), Matrix::new(values, k, n))
                });
                let rights = [
                    View::new(&b, k, n).into(),
                    View::new(&b_t, n, k).t().into(),
                    Rhs::from(&bf16),
                    Rhs::from(&bf16_t).t(),
                    Rhs::from(&f16),
                    Rhs::from(&f16_t).t(),
                ];
                for lhs in [View::new(&a, m, k), View::new(&a_t, k, m).t()] {
                    for rhs in rights {
                        let mut out = vec![f32::NAN; m * n];
                        product(ViewMut::new(&mut out, m, n), Write::Replace, lhs, rhs);
                        assert_eq!(out, expected, "{m} x {k} x {n}");
                        out.clone_from(&start);
                        sum_of_products(
                            ViewMut::new(&mut out, m, n),
                            Write::Add,
                            &[(lhs, rhs), (lhs, rhs)],
                        );
                        assert_eq!(out, added, "{m} x {k} x {n}");
                    }
                }
            }
        });
    }

    #[test]
    fn rounding_does_not_depend_on_the_thread_count() {
        for (m, k, n) in [(1, 900, 700), (131, 900, 250), (200, 500, 9)] {
            let [a, b] =
                [m * k, k * n].map(|len| (0..len).map(|i| (i as f32).sin()).collect::<Vec<_>>());
            let [one, rest @ ..] = [1, 2, 7].map(|threads| {
                let mut out = vec![0.0; m * n];
                let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
                pool.install(|| {
                    product(
                        ViewMut::new(&mut out, m, n),
                        Write::Replace,
                        View::new(&a, m, k),
                        View::new(&b, n, k).t(),
                    )
                });
                out
            });
            assert!(rest.iter().all(|other| *other == one));
        }
    }
}
