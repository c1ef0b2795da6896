//! Gives freed memory back to the system.
//!
//! glibc keeps freed blocks of up to 32 MiB, in a heap per thread where other threads cannot use
//! them. After decompositions, that is hundreds of MiB.

use std::ops::{Deref, DerefMut};

use faer::Mat;
use memmap2::MmapMut;

/// The most bytes that glibc ever takes from a heap.
const LARGEST: usize = 32 << 20;
/// Up to this many bytes, a mapping of its own is not worth the system calls.
const SMALL: usize = 128 << 10;

/// Empties those heaps, except for each one's end. With another C library it does nothing.
#[allow(unsafe_code)]
pub(crate) fn release() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes no pointer, locks each heap, and touches only free blocks.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// A matrix that bypasses the heaps if it is large, by reserving columns that it never touches.
pub(crate) fn zeros(rows: usize, cols: usize) -> Mat<f64> {
    let column = rows * size_of::<f64>();
    let reserved = if column * cols > SMALL { cols.max(LARGEST / column + 1) } else { cols };
    let mut matrix = Mat::with_capacity(rows, reserved);
    matrix.resize_with(rows, cols, |_, _| 0.0);
    matrix
}

/// Values that bypass the heaps if they are many. They then cost only the pages that are written
/// to, and only until they are dropped.
pub(super) enum Block {
    Small(Vec<f32>),
    Mapped(MmapMut),
}

impl Block {
    pub fn zeros(len: usize) -> Self {
        let bytes = len.checked_mul(size_of::<f32>()).filter(|&bytes| bytes > SMALL);
        let mapped = bytes.and_then(|bytes| MmapMut::map_anon(bytes).ok());
        mapped.map_or_else(|| Self::Small(vec![0.0; len]), Self::Mapped)
    }
}

impl Deref for Block {
    type Target = [f32];
    #[inline]
    fn deref(&self) -> &[f32] {
        match self {
            Self::Small(values) => values,
            Self::Mapped(bytes) => bytemuck::cast_slice(bytes),
        }
    }
}

impl DerefMut for Block {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        match self {
            Self::Small(values) => values,
            Self::Mapped(bytes) => bytemuck::cast_slice_mut(bytes),
        }
    }
}
