//! Threaded matrix products.
//!
//! These are our own because no library takes a 16-bit or quantized right side without widening it whole,
//! and because their parallel sums depend on the thread count.

use std::ops::Range;

pub(crate) use super::dots::FEW_ROWS;
use super::integer::{self, INTEGER_SIZE, PackedPairs};
use super::packed::{Packed, panel_width};
use super::parallel::{self, Idle, with_idle};
pub(crate) use super::rhs::Rhs;
use super::rounding::{RoundedRows, Steps, left_length, pieces};
pub(crate) use super::tile::Write;
use super::tile::{TILE_ROWS, tile_width};
use super::view::{Tile, aligned_spans, spans};
use super::winograd::Winograd;
use super::{Pool, View, ViewMut, dots, in_place, vector};

/// A packed block is at most this deep, and [as wide](block_width) as stays in the second-level cache.
const BLOCK_DEPTH: usize = 768;
/// The widest block in Winograd's form, whose CPUs hold that many integers in that cache.
const WINOGRAD_WIDTH: usize = 288;
/// Below this many multiplications a task costs more to hand over than to do.
const TASK_WORK: usize = 1 << 16;
/// A thread that has nothing else to do takes over rows of a block, if they are this much work.
const SHARED_WORK: usize = 1 << 22;
/// A shorter dot product, as over an adapter's rank, is mostly the adding up of its lanes.
const DOT_DEPTH: usize = 32;
/// Up to this many columns, as for an adapter's rank, packing the right side costs next to nothing.
const FEW_COLUMNS: usize = 64;

thread_local! {
    static PACKED: Idle<Packed> = Idle::default();
    static PACKED_PAIRS: Idle<PackedPairs> = Idle::default();
}

/// One product in a sum.
pub(crate) type Term<'a> = (View<'a>, Rhs<'a>);

/// `out = bias + Σ lhs · rhs`, to be computed.
pub(crate) struct Sum<'a> {
    pub out: ViewMut<'a>,
    pub write: Write,
    /// Goes into every row.
    pub bias: Option<&'a [f32]>,
    pub terms: Vec<Term<'a>>,
}

impl<'a> Sum<'a> {
    /// A single product.
    pub fn of(out: ViewMut<'a>, write: Write, lhs: View<'a>, rhs: impl Into<Rhs<'a>>) -> Self {
        Self { out, write, bias: None, terms: vec![(lhs, rhs.into())] }
    }

    fn work(&self) -> usize {
        let depth: usize = self.terms.iter().map(|(lhs, _)| lhs.cols()).sum();
        self.out.rows() * self.out.cols() * (depth + usize::from(self.bias.is_some()))
    }
}

/// `out = lhs · rhs`
pub(crate) fn product<'a>(out: ViewMut<'a>, write: Write, lhs: View<'a>, rhs: impl Into<Rhs<'a>>) {
    compute(&Pool::default(), vec![Sum::of(out, write, lhs, rhs)]);
}

/// Computes sums side by side. Each task takes one tile of an output through all its terms.
/// Left sides that are rounded to integers take their memory from `pool`.
pub(crate) fn compute(pool: &Pool, mut sums: Vec<Sum<'_>>) {
    for Sum { out, terms, .. } in &sums {
        for (lhs, rhs) in terms {
            assert!(lhs.rows() == out.rows() && rhs.shape() == (lhs.cols(), out.cols()));
            assert!(lhs.cols() > 0);
        }
    }
    sums.retain(|sum| sum.work() > 0);
    let work: usize = sums.iter().map(Sum::work).sum();
    let threads = rayon::current_num_threads().min(work.div_ceil(TASK_WORK));

    let mut rounded = Rounded::default();
    let (mut tasks, mut all_terms) = (Vec::new(), Vec::new());
    for sum in sums {
        let terms = Vec::from_iter(sum.terms.iter().map(|&term| (term, rounded.place(pool, term))));
        let in_integers = terms.first().is_some_and(|(_, place)| place.is_some());
        let (height, width) = tile_size(&sum, (threads * sum.work()).div_ceil(work), in_integers);
        let Sum { out, write, bias, .. } = sum;
        let bands = spans(out.rows(), height);
        tasks
            .extend(out.tiles(bands, width).into_iter().map(|tile| (tile, write, all_terms.len())));
        all_terms.push((bias, terms));
    }
    let run = |(mut tile, mut write, sum): (Tile<'_>, Write, usize)| {
        let (bias, terms) = &all_terms[sum];
        if let Some(bias) = bias.map(|bias| &bias[tile.cols.clone()]) {
            (0..tile.rows.len()).for_each(|row| match write {
                Write::Replace => tile.view.row(row).copy_from_slice(bias),
                Write::Add => vector::add_scaled(tile.view.row(row), 1.0, bias),
            });
            write = Write::Add;
        }
        for &((lhs, rhs), place) in terms {
            match (place, rhs.view()) {
                (Some(place), _) => by_integers(&mut tile, write, rounded.get(place), rhs),
                (_, Some(view)) if is_turned((lhs, rhs)) => by_turning(&mut tile, write, lhs, view),
                _ if is_for_dots((lhs, rhs)) => by_dots(&mut tile, write, lhs, rhs),
                _ => by_blocks(&mut tile, write, lhs, rhs),
            }
            write = Write::Add;
        }
    };
    if threads > 1 {
        parallel::for_each(tasks, run);
    } else {
        tasks.into_iter().for_each(run);
    }
}

/// The left sides of the products that are taken in integers, each rounded once.
#[derive(Default)]
struct Rounded<'a>(Vec<(View<'a>, RoundedRows)>);

impl<'a> Rounded<'a> {
    /// Where the term's left side is, if its product is taken in integers.
    fn place(&mut self, pool: &Pool, (lhs, rhs): Term<'a>) -> Option<usize> {
        // A few rows do not repay the rounding of a weight, unless it has to be decoded anyway.
        let few = if rhs.is_quantized() { 2 } else { FEW_ROWS };
        let is_tall = lhs.rows() > few && !is_for_dots((lhs, rhs));
        let is_large = is_tall && lhs.cols().min(rhs.shape().1) >= INTEGER_SIZE;
        (is_large && lhs.is_row_major() && integer::is_faster()).then(|| rhs.for_integers())??;
        if rhs.int8_columns().is_none() {
            Steps::of(rhs); // measured here, and not by every task at once
        }
        let length = left_length(rhs);
        let known = self.0.iter().position(|known| known.0.is(&lhs) && known.1.length == length);
        known.or_else(|| {
            self.0.push((lhs, RoundedRows::new(pool, lhs, length)));
            Some(self.0.len() - 1)
        })
    }

    fn get(&self, place: usize) -> &RoundedRows {
        &self.0[place].1
    }
}

/// CPUs with AVX-512 have a second-level cache of 1 MiB or more; others may have half of that.
fn block_width() -> usize {
    if tile_width() == 64 { 192 } else { 96 }
}

fn is_for_dots((lhs, rhs): Term<'_>) -> bool {
    lhs.rows() <= FEW_ROWS && lhs.cols() >= DOT_DEPTH && rhs.transposed && lhs.is_row_major()
}

/// A tile would read a transposed left side a few values to a cache line, and for a narrow output
/// do little with them. Such a product is faster as `(rhsᵀ · lhsᵀ)ᵀ`.
fn is_turned((lhs, rhs): Term<'_>) -> bool {
    !lhs.is_row_major() && rhs.view().is_some() && rhs.shape().1 <= FEW_COLUMNS.min(lhs.rows() / 2)
}

/// Splits columns first, since tiles above one another each pack the same blocks.
fn tile_size(sum: &Sum<'_>, threads: usize, in_integers: bool) -> (usize, usize) {
    let (rows, cols) = (sum.out.rows(), sum.out.cols());
    let share = |len: usize| len.div_ceil(threads).next_multiple_of(tile_width());
    let first = sum.terms.first().copied();
    if first.is_some_and(is_turned) {
        (share(rows).min(block_width()), cols)
    } else if first.is_some_and(is_for_dots) {
        (rows, cols.div_ceil(4 * threads).next_multiple_of(32))
    } else if in_integers && Winograd::detect().is_some() {
        let count = cols.div_ceil(WINOGRAD_WIDTH).next_multiple_of(threads);
        (rows, cols.div_ceil(count).next_multiple_of(panel_width()))
    } else {
        (rows, share(cols).min(block_width()))
    }
}

/// Hands `work` the rows of `out`, which are `rows` of the whole, in parts that other threads may take.
fn in_parts(
    out: ViewMut<'_>,
    rows: Range<usize>,
    (depth, tile_rows): (usize, usize),
    work: impl Fn(ViewMut<'_>, Range<usize>) + Sync,
) {
    let (cols, first) = (out.cols(), rows.start);
    let height = SHARED_WORK.div_ceil(cols.max(FEW_COLUMNS) * depth).next_multiple_of(tile_rows);
    parallel::for_each(out.tiles(spans(rows.len(), height), cols), |part| {
        work(part.view, first + part.rows.start..first + part.rows.end);
    });
}

fn by_blocks(tile: &mut Tile<'_>, mut write: Write, lhs: View<'_>, rhs: Rhs<'_>) {
    // For an adapter's gradient a block serves few rows, so it is kept near the first-level cache.
    let most = if lhs.rows() <= FEW_COLUMNS && !lhs.is_row_major() { 128 } else { BLOCK_DEPTH };
    with_idle(&PACKED, |packed| {
        for depth in aligned_spans(lhs.cols(), most, 64) {
            packed.pack(rhs, depth.clone(), tile.cols.clone());
            let out = tile.view.columns(0..tile.cols.len());
            in_parts(out, tile.rows.clone(), (depth.len(), TILE_ROWS), |out, rows| {
                packed.multiply(out, write, lhs.block(rows, depth.clone()));
            });
            write = Write::Add;
        }
    });
}

fn by_turning(tile: &mut Tile<'_>, write: Write, lhs: View<'_>, rhs: View<'_>) {
    let (rows, cols) = (tile.rows.len(), tile.cols.len());
    let mut turned = vec![0.0; rows * cols];
    let view = ViewMut::new(&mut turned, cols, rows);
    let mut other = Tile { rows: tile.cols.clone(), cols: tile.rows.clone(), view };
    by_blocks(&mut other, Write::Replace, rhs.t(), lhs.t().into());
    for i in 0..rows {
        for (out, &value) in tile.view.row(i).iter_mut().zip(turned[i..].iter().step_by(rows)) {
            *out = if write == Write::Add { *out + value } else { value };
        }
    }
}

fn by_integers(tile: &mut Tile<'_>, mut write: Write, lhs: &RoundedRows, rhs: Rhs<'_>) {
    with_idle(&PACKED_PAIRS, |packed| {
        for (piece, depth) in pieces(rhs.shape().0).enumerate() {
            packed.pack(rhs, piece, depth.clone(), tile.cols.clone());
            let out = tile.view.columns(0..tile.cols.len());
            in_parts(out, tile.rows.clone(), (depth.len(), integer::tile_rows()), |out, rows| {
                packed.multiply(out, write, lhs, piece, rows);
            });
            write = Write::Add;
        }
    });
}

fn by_dots(tile: &mut Tile<'_>, write: Write, lhs: View<'_>, rhs: Rhs<'_>) {
    let lhs = lhs.block(tile.rows.clone(), 0..lhs.cols());
    let (out, first) = (tile.view.columns(0..tile.cols.len()), tile.cols.start);
    let mut left = Some(out);
    if let Some(weight) = rhs.frozen() {
        #[cfg(target_arch = "x86_64")]
        {
            left =
                left.and_then(|out| super::integer_dots::multiply(out, write, lhs, weight, first));
        }
        left = left.and_then(|out| in_place::multiply(out, write, lhs, weight, first));
    }
    if let Some(out) = left {
        dots::multiply(out, write, lhs, rhs, first);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::kernels::simd::forced::on_every_path;
    use crate::engine::kernels::values::transpose;
    use crate::engine::kernels::{Matrix, Values, random};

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
            (23, 2100, 9),
            (29, 801, 47),
            (65, 19, 3),
            (12, 40, 419),
            (251, 130, 16),
            (203, 790, 200),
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
                        let terms = vec![(lhs, rhs); 2];
                        compute(
                            &Pool::default(),
                            vec![Sum {
                                out: ViewMut::new(&mut out, m, n),
                                write: Write::Add,
                                bias: None,
                                terms,
                            }],
                        );
                        assert_eq!(out, added, "{m} x {k} x {n}");
                    }
                }
            }
        });
    }

    #[test]
    fn a_few_rows_get_the_bits_that_each_gets_alone() {
        on_every_path(|| {
            for (k, n) in [(9, 70), (75, 7), (2100, 131)] {
                let [a, b] = [FEW_ROWS * k, k * n]
                    .map(|len| (0..len).map(|i| (i as f32).sin()).collect::<Vec<_>>());
                let times = |a: &[f32]| {
                    let (m, rhs) = (a.len() / k, View::new(&b, n, k).t());
                    let mut out = vec![0.0; m * n];
                    product(ViewMut::new(&mut out, m, n), Write::Replace, View::new(a, m, k), rhs);
                    out
                };
                for rows in [1, 2, 3, 7] {
                    assert!(a.chunks(rows * k).flat_map(times).eq(times(&a)), "{rows} x {k} x {n}");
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
