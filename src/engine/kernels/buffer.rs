//! Activation matrices, whose memory is reused.

use std::ops::{Deref, DerefMut};

use super::arena::{Arena, Piece};
use super::{View, ViewMut, parallel, vector};

/// Where [`Buffer`]s come from. Its memory is freed with the last handle.
#[derive(Clone, Default)]
pub(crate) struct Pool(Arena);

impl Pool {
    /// A matrix with arbitrary contents.
    pub fn take(&self, rows: usize, cols: usize) -> Buffer {
        let mut data = self.0.take(rows * cols);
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
}

/// A row-major matrix that returns its memory to its [`Pool`].
pub(crate) struct Buffer {
    data: Piece,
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
        let rows = VALUES_PER_TASK.div_ceil(cols);
        parallel::for_each(self.chunks_mut(rows * cols).enumerate(), |(task, values)| {
            values.chunks_mut(cols).zip(task * rows..).for_each(|(row, i)| work(i, row));
        });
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
        &self.data
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.data
    }
}
