//! Where a tensor lies in its file.

use safetensors::Dtype;

/// A tensor within `len` bytes from `start`, all of which the file has.
pub(super) struct Location {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub start: u64,
    pub len: usize,
    /// In elements, unless it is row-major.
    pub strides: Option<Vec<usize>>,
}
