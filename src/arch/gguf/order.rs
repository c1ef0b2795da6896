//! The rows and columns that llama.cpp wants in another order.

use crate::arch::spec::DeltaSpec;

#[derive(Clone)]
pub(crate) struct Order {
    /// For each place in the file, the place in the checkpoint.
    sources: Vec<usize>,
    /// The places in the checkpoint, of which the file may take only some.
    len: usize,
}

impl Order {
    /// The two halves of each head of `size` are interleaved.
    pub(super) fn interleaved(len: usize, size: usize) -> Self {
        let sources = (0..len).map(|at| at / size * size + at % size / 2 + at % 2 * (size / 2));
        Self { sources: sources.collect(), len }
    }

    /// The first or the second `half` of each run of `size`.
    pub(super) fn halves(len: usize, size: usize, half: usize) -> Self {
        Self { sources: (0..len).filter(|at| at % size / (size / 2) == half).collect(), len }
    }

    /// The last places are the value heads, with `size` for each. A checkpoint has those of one key
    /// head side by side, and llama.cpp has each key head's first, then each one's second.
    pub(super) fn tiled(len: usize, delta: DeltaSpec, size: usize) -> Self {
        let (first, keys) = (len - delta.value_heads * size, delta.key_heads);
        let source = |head: usize| head % keys * (delta.value_heads / keys) + head / keys;
        let values = (0..len - first).map(|at| first + source(at / size) * size + at % size);
        Self { sources: (0..first).chain(values).collect(), len }
    }

    /// For one of `count` equal parts that it treats alike.
    pub fn per_part(&self, count: usize) -> Self {
        Self { sources: self.sources[..self.sources.len() / count].into(), len: self.len / count }
    }

    pub fn source(&self, place: usize) -> usize {
        self.sources[place]
    }

    /// The order that undoes this one, which must take all places.
    pub fn inverse(&self) -> Self {
        let mut places = Vec::from_iter(0..self.len);
        places.sort_by_key(|&place| self.sources[place]);
        Self { sources: places, len: self.len }
    }

    /// Of a whole matrix.
    pub fn rows<T: Copy>(&self, values: &[T]) -> Vec<T> {
        let width = values.len() / self.len;
        self.sources.iter().flat_map(|row| &values[row * width..][..width]).copied().collect()
    }

    /// Of any number of rows.
    pub fn columns<T: Copy>(&self, values: &[T]) -> Vec<T> {
        values.chunks(self.len).flat_map(|row| self.sources.iter().map(|&at| row[at])).collect()
    }
}
