//! The rows and columns that llama.cpp wants in another order.

use crate::arch::spec::DeltaSpec;

/// For each place in the file, the place in the checkpoint.
#[derive(Clone)]
pub(crate) struct Order(Vec<usize>);

impl Order {
    /// The two halves of each head of `size` are interleaved.
    pub(super) fn interleaved(len: usize, size: usize) -> Self {
        Self((0..len).map(|at| at / size * size + at % size / 2 + at % 2 * (size / 2)).collect())
    }

    /// The last places are the value heads, with `size` for each. A checkpoint has those of one key
    /// head side by side, and llama.cpp has each key head's first, then each one's second.
    pub(super) fn tiled(len: usize, delta: DeltaSpec, size: usize) -> Self {
        let (first, keys) = (len - delta.value_heads * size, delta.key_heads);
        let source = |head: usize| head % keys * (delta.value_heads / keys) + head / keys;
        let values = (0..len - first).map(|at| first + source(at / size) * size + at % size);
        Self((0..first).chain(values).collect())
    }

    pub fn source(&self, place: usize) -> usize {
        self.0[place]
    }

    /// The order that undoes this one.
    pub fn inverse(&self) -> Self {
        let mut places = Vec::from_iter(0..self.0.len());
        places.sort_by_key(|&place| self.0[place]);
        Self(places)
    }

    /// Of a whole matrix.
    pub fn rows<T: Copy>(&self, values: &[T]) -> Vec<T> {
        let width = values.len() / self.0.len();
        self.0.iter().flat_map(|row| &values[row * width..][..width]).copied().collect()
    }

    /// Of any number of rows.
    pub fn columns<T: Copy>(&self, values: &[T]) -> Vec<T> {
        values.chunks(self.0.len()).flat_map(|row| self.0.iter().map(|&at| row[at])).collect()
    }
}
