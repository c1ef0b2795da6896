//! Running sums of `XᵀX`, in memory that does not depend on the number of rows.

use faer::Mat;
use parking_lot::Mutex;
use rayon::prelude::*;

use super::gemm::{Write, product};
use super::view::{even_spans, spans};
use super::{Buffer, heap};

/// The lower triangle is kept in slabs of this many columns, each from the diagonal down.
const SLAB: usize = 96;
/// At most this many rows are summed in `f32` before they join the sum in `f64`.
const CHUNK: usize = 768;

/// Several sums in one allocation, which is large enough to go back to the system when it is freed.
pub(crate) struct Covariances {
    values: Mutex<Vec<f64>>,
    /// Each one's first value and width.
    places: Vec<(usize, usize)>,
}

/// Each slab's columns, and the place of its first value.
fn slabs(start: usize, width: usize) -> impl Iterator<Item = (std::ops::Range<usize>, usize)> {
    spans(width, SLAB).scan(start, move |end, cols| {
        let start = *end;
        *end += (width - cols.start) * cols.len();
        Some((cols, start))
    })
}

impl Covariances {
    /// The memory that one of this width takes.
    pub fn bytes(width: usize) -> usize {
        spans(width, SLAB).map(|cols| (width - cols.start) * cols.len() * size_of::<f64>()).sum()
    }

    pub fn new(widths: impl IntoIterator<Item = usize>) -> Self {
        let (mut places, mut len) = (Vec::new(), 0);
        for width in widths {
            places.push((len, width));
            len += Self::bytes(width) / size_of::<f64>();
        }
        Self { values: Mutex::new(vec![0.0; len]), places }
    }

    /// Adds the rows of `x` to one sum, each divided by its divisor.
    pub fn add(&self, index: usize, x: &Buffer, divisors: &[f32]) {
        const BAND: usize = 16;
        let (start, width) = self.places[index];
        let slabs: Vec<_> = slabs(start, width).collect();
        for rows in even_spans(x.rows(), CHUNK) {
            let depth = rows.len();
            let mut turned = x.pool().take(width, depth);
            turned.par_chunks_mut(BAND * depth).enumerate().for_each(|(band, out)| {
                for (i, row) in rows.clone().enumerate() {
                    let column = out[i..].iter_mut().step_by(depth);
                    column
                        .zip(&x.row(row)[band * BAND..])
                        .for_each(|(out, x)| *out = x / divisors[row]);
                }
            });
            slabs.par_iter().with_max_len(1).for_each(|(cols, start)| {
                let mut part = x.pool().take(width - cols.start, cols.len());
                let [below, own] = [cols.start..width, cols.clone()]
                    .map(|rows| turned.view().block(rows, 0..depth));
                product(part.view_mut(), Write::Replace, below, own.t());
                let sums = &mut self.values.lock()[*start..];
                sums.iter_mut().zip(part.iter()).for_each(|(sum, &part)| *sum += f64::from(part));
            });
        }
    }

    /// Adds a whole `XᵀX` to one sum.
    pub fn add_sum(&self, index: usize, whole: &[f32]) {
        let ((start, width), mut values) = (self.places[index], self.values.lock());
        for (cols, start) in slabs(start, width) {
            let parts = whole.chunks(width).skip(cols.start).flat_map(|row| &row[cols.clone()]);
            values[start..].iter_mut().zip(parts).for_each(|(sum, &part)| *sum += f64::from(part));
        }
    }

    /// One sum in full, with `damping` times the mean of its diagonal added to the diagonal.
    pub fn damped(&self, index: usize, damping: f64) -> Mat<f64> {
        let (start, width) = self.places[index];
        let mut matrix = heap::zeros(width, width);
        for (cols, start) in slabs(start, width) {
            for (i, row) in (cols.start..width).zip(self.values.lock()[start..].chunks(cols.len()))
            {
                for (j, &value) in cols.clone().zip(row) {
                    (matrix[(i, j)], matrix[(j, i)]) = (value, value);
                }
            }
        }
        let mean = (0..width).map(|i| matrix[(i, i)]).sum::<f64>() / width as f64;
        (0..width).for_each(|i| matrix[(i, i)] += damping * mean);
        matrix
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::kernels::Pool;
    use crate::engine::kernels::random::derive;

    #[test]
    fn the_sums_are_exact_over_slabs_and_chunks() {
        let (widths, rows) = ([5, 200], 900);
        let sums = Covariances::new(widths);
        for (index, width) in widths.into_iter().enumerate() {
            let mut x = Pool::default().take(rows, width);
            x.iter_mut().zip(0..).for_each(|(x, at)| *x = (derive(1, at) % 9) as f32 - 4.0);
            let divisors: Vec<_> = (0..rows).map(|row| [1.0, 2.0, 4.0][row % 3]).collect();
            (0..2).for_each(|_| sums.add(index, &x, &divisors));
            let scaled = Mat::from_fn(rows, width, |i, j| f64::from(x.row(i)[j] / divisors[i]));
            assert!(sums.damped(index, 0.0) == scaled.transpose() * &scaled * 2.0);
        }
    }
}
