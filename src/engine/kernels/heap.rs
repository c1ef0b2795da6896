//! Gives freed memory back to the system.
//!
//! glibc keeps freed blocks of up to 32 MiB, in a heap per thread where other threads cannot use
//! them. After decompositions, that is hundreds of MiB.

use faer::Mat;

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
