//! Where a tensor lies in its file.

use safetensors::Dtype;

/// A tensor within `len` bytes from `start`, all of which the file has.
#[derive(Clone)]
pub(super) struct Location {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub start: u64,
    pub len: usize,
    /// In elements, unless it is row-major.
    pub strides: Option<Vec<usize>>,
}

impl Location {
    /// Of the part at one `index` of the first dimension.
    pub fn slice(&self, index: usize) -> Self {
        let (shape, size) = (self.shape[1..].to_vec(), self.dtype.bitsize() / 8);
        let len = shape.iter().product::<usize>() * size;
        let skipped = index * self.strides.as_ref().map_or(len, |strides| strides[0] * size);
        let strides = self.strides.as_ref().map(|strides| strides[1..].to_vec());
        let len = if strides.is_some() { self.len - skipped } else { len };
        Self { dtype: self.dtype, shape, start: self.start + skipped as u64, len, strides }
    }
}
