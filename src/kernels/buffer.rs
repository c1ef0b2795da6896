//! Activation matrices whose memory is reused: fresh memory costs a page fault per 4 KiB.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rayon::prelude::*;

use super::{View, ViewMut, vector};

/// The memory of dropped [`Buffer`]s. It is freed with the last handle.
#[derive(Clone, Default)]
pub(crate) struct Pool(Arc<Mutex<Stock>>);

#[derive(Default)]
struct Stock {
    /// Oldest first.
    idle: Vec<Vec<f32>>,
    /// The values in live buffers, and the most that there have been.
    live: usize,
    peak: usize,
}

impl Stock {
    /// Live and idle memory together may exceed the peak by a quarter and this many values. One
    /// step needs some slack, since buffers of different sizes peak at different times.
    const SLACK: usize = 16 << 20;

    /// The idle memory that fits `len` values best, or else new memory.
    fn take(&mut self, len: usize) -> Vec<f32> {
        let idle = &mut self.idle;
        let fits =
            (0..idle.len()).rev().filter(|&i| (len..=len + len / 2).contains(&idle[i].len()));
        let reused = fits.min_by_key(|&i| idle[i].len()).map(|best| idle.remove(best));
        // Sizes are rounded up by at most an eighth, so that batches of similar length share them.
        let rounded = len.next_multiple_of((len.next_power_of_two() / 16).max(1));
        self.live += reused.as_ref().map_or(rounded, Vec::len);
        self.peak = self.peak.max(self.live);
        reused.unwrap_or_else(|| {
            let mut held = self.live + idle.iter().map(Vec::len).sum::<usize>();
            while held > self.peak + self.peak / 4 + Self::SLACK {
                held -= idle.remove(0).len();
            }
            vec![0.0; rounded]
        })
    }
}

impl Pool {
    /// A matrix with arbitrary contents.
    pub fn take(&self, rows: usize, cols: usize) -> Buffer {
        let mut data = self.stock().take(rows * cols);
        if cfg!(debug_assertions) {
            data.fill(f32::NAN); // exposes a kernel that reads before it writes
        }
        Buffer { data, rows, cols, pool: self.clone() }
    }

    pub fn zeros(&self, rows: usize, cols: usize) -> Buffer {
        let mut buffer = self.take(rows, cols);
        buffer.for_each_row(|_, row| row.fill(0.0));
        buffer
    }

    pub fn copy(&self, source: View<'_>) -> Buffer {
        let mut buffer = self.take(source.rows(), source.cols());
        buffer.for_each_row(|i, row| row.copy_from_slice(source.row(i)));
        buffer
    }

    fn stock(&self) -> MutexGuard<'_, Stock> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A row-major matrix that returns its memory to its [`Pool`].
pub(crate) struct Buffer {
    data: Vec<f32>,
    rows: usize,
    cols: usize,
    pool: Pool,
}

impl Buffer {
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// As many rows of arbitrary contents, `cols` wide.
    pub fn with_cols(&self, cols: usize) -> Self {
        self.pool.take(self.rows, cols)
    }

    pub fn view(&self) -> View<'_> {
        View::new(self, self.rows, self.cols)
    }

    pub fn view_mut(&mut self) -> ViewMut<'_> {
        let (rows, cols) = (self.rows, self.cols);
        ViewMut::new(self, rows, cols)
    }

    pub fn row(&self, i: usize) -> &[f32] {
        &self[i * self.cols..][..self.cols]
    }

    /// Hands each row and its index to `work`, in parallel.
    pub fn for_each_row(&mut self, work: impl Fn(usize, &mut [f32]) + Sync) {
        const VALUES_PER_TASK: usize = 1 << 14;
        let cols = self.cols.max(1);
        let rows = self.par_chunks_mut(cols).with_min_len(VALUES_PER_TASK.div_ceil(cols));
        rows.enumerate().for_each(|(i, row)| work(i, row));
    }

    pub fn add(&mut self, other: &Self) {
        assert_eq!((self.rows, self.cols), (other.rows, other.cols));
        self.for_each_row(|i, row| vector::add_scaled(row, 1.0, other.row(i)));
    }

    pub fn scale(&mut self, factor: f32) {
        self.for_each_row(|_, row| vector::scale(row, factor));
    }
}

impl Clone for Buffer {
    fn clone(&self) -> Self {
        self.pool.copy(self.view())
    }
}

impl Deref for Buffer {
    type Target = [f32];
    fn deref(&self) -> &[f32] {
        &self.data[..self.rows * self.cols]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.data[..self.rows * self.cols]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let mut stock = self.pool.stock();
        stock.live -= self.data.len();
        stock.idle.push(std::mem::take(&mut self.data));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn varying_sizes_do_not_pile_up() {
        let pool = Pool::default();
        for step in 0..24 {
            let rows = 1 + step * 37 % 200;
            let _live: Vec<_> = (0..10).map(|_| pool.take(rows, 20_000)).collect();
        }
        let held: usize = pool.stock().idle.iter().map(Vec::len).sum();
        assert!(held <= 200 * 20_000 * 10 * 3 / 2 + Stock::SLACK, "{held} values are held");
    }
}
