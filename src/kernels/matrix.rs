//! A frozen weight matrix, kept in the precision that it was stored in.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rayon::prelude::*;

use super::simd::{prefetch_all, vectorized};

/// Numbers in one of the stored precisions.
#[derive(PartialEq)]
pub(crate) enum Values {
    F32(Vec<f32>),
    Bf16(Vec<bf16>),
    F16(Vec<f16>),
}

impl Values {
    fn len(&self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::Bf16(values) => values.len(),
            Self::F16(values) => values.len(),
        }
    }

    /// The values at `range` as `f32`: in place if they are stored so, or else in `scratch`.
    fn read<'a>(&'a self, range: Range<usize>, scratch: &'a mut [f32]) -> &'a [f32] {
        let wide = &mut scratch[..range.len()];
        match self {
            Self::F32(values) => return &values[range],
            Self::F16(values) => values[range].convert_to_f32_slice(wide),
            Self::Bf16(values) => vectorized! {
                for (wide, narrow) in wide.iter_mut().zip(&values[range]) {
                    *wide = f32::from_bits(u32::from(narrow.to_bits()) << 16);
                }
            },
        }
        wide
    }

    pub fn to_f32(&self) -> Vec<f32> {
        match self {
            Self::F32(values) => values.clone(),
            Self::Bf16(values) => values.to_f32_vec(),
            Self::F16(values) => values.to_f32_vec(),
        }
    }

    pub fn is_finite(&self) -> bool {
        fn all<T: Copy + Sync>(values: &[T], finite: impl Fn(T) -> bool + Sync) -> bool {
            // No early exit inside a chunk, so that the loop vectorizes.
            values
                .par_chunks(1 << 16)
                .all(|chunk| chunk.iter().fold(true, |all, &v| all & finite(v)))
        }
        match self {
            Self::F32(values) => all(values, f32::is_finite),
            Self::Bf16(values) => all(values, bf16::is_finite),
            Self::F16(values) => all(values, f16::is_finite),
        }
    }
}

/// A row-major matrix that products widen tile by tile, never whole.
#[derive(PartialEq)]
pub(crate) struct Matrix {
    values: Values,
    rows: usize,
    cols: usize,
}

impl Matrix {
    pub fn new(values: Values, rows: usize, cols: usize) -> Self {
        assert_eq!(values.len(), rows * cols);
        Self { values, rows, cols }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn to_f32(&self) -> Vec<f32> {
        self.values.to_f32()
    }

    /// Part of a row as `f32`. `scratch` must have room for it.
    pub fn read<'a>(&'a self, row: usize, cols: Range<usize>, scratch: &'a mut [f32]) -> &'a [f32] {
        assert!(cols.end <= self.cols);
        let start = row * self.cols;
        self.values.read(start + cols.start..start + cols.end, scratch)
    }

    /// Says that a [`read`](Self::read) is coming.
    pub(super) fn prefetch(&self, row: usize, cols: Range<usize>) {
        let range = row * self.cols + cols.start..row * self.cols + cols.end;
        match &self.values {
            Values::F32(values) => prefetch_all(&values[range]),
            Values::Bf16(values) => prefetch_all(&values[range]),
            Values::F16(values) => prefetch_all(&values[range]),
        }
    }

    pub fn copy_row(&self, row: usize, out: &mut [f32]) {
        if let Values::F32(values) = &self.values {
            out.copy_from_slice(&values[row * self.cols..][..self.cols]);
        } else {
            self.read(row, 0..self.cols, out);
        }
    }

    pub fn transposed(&self) -> Self {
        let values = match &self.values {
            Values::F32(values) => Values::F32(transpose(values, self.cols)),
            Values::Bf16(values) => Values::Bf16(transpose(values, self.cols)),
            Values::F16(values) => Values::F16(transpose(values, self.cols)),
        };
        Self::new(values, self.cols, self.rows)
    }
}

/// The transpose of a row-major matrix that is `cols` wide.
pub(super) fn transpose<T: Copy + Default + Send + Sync>(values: &[T], cols: usize) -> Vec<T> {
    const STRIP: usize = 8;
    let rows = values.len() / cols;
    let mut out = vec![T::default(); values.len()];
    out.par_chunks_mut(STRIP * rows).enumerate().for_each(|(strip, out)| {
        for (i, row) in values.chunks_exact(cols).enumerate() {
            for (j, &value) in row[strip * STRIP..].iter().take(STRIP).enumerate() {
                out[j * rows + i] = value;
            }
        }
    });
    out
}
