//! A quantized matrix of either width.

use std::ops::Range;

use super::{Format, FourBit, Int8, Quantization, Scales};
use crate::engine::kernels::Values;
use crate::engine::kernels::simd::prefetch_all;

#[derive(PartialEq)]
pub(crate) enum Quantized {
    Int8(Int8),
    FourBit(FourBit),
}

impl Quantized {
    /// Encodes finite values that lie in rows of `cols`, in parallel.
    pub fn encode(values: &Values, cols: usize, format: Format) -> Self {
        match format.method {
            Quantization::Int8 => Self::Int8(Int8::encode(values, cols)),
            Quantization::Nf4 | Quantization::Fp4 => Self::FourBit(FourBit::encode(values, format)),
        }
    }

    pub fn format(&self) -> Format {
        match self {
            Self::Int8(_) => Format::new(Quantization::Int8),
            Self::FourBit(matrix) => Format {
                method: matrix.method,
                block: matrix.block,
                double: matches!(matrix.scales, Scales::Nested(_)),
            },
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Int8(matrix) => matrix.codes.len() + size_of_val(&*matrix.absmax),
            Self::FourBit(matrix) => matrix.codes.len() + matrix.scales.bytes(),
        }
    }

    /// The largest magnitude of each row or block.
    pub fn scales(&self) -> Vec<f32> {
        match self {
            Self::Int8(matrix) => matrix.absmax.clone(),
            Self::FourBit(FourBit { codes, block, scales, .. }) => {
                (0..codes.len().div_ceil(block / 2)).map(|block| scales.get(block)).collect()
            }
        }
    }

    /// Fills `out` from `start` in the flattened matrix, which lies in `row`.
    #[inline(always)]
    pub fn decode<S: pulp::Simd>(&self, simd: S, row: usize, start: usize, out: &mut [f32]) {
        match self {
            Self::Int8(matrix) => matrix.decode(row, start, out),
            Self::FourBit(matrix) => matrix.decode(simd, start, out),
        }
    }

    #[inline(always)]
    pub fn prefetch(&self, range: Range<usize>) {
        match self {
            Self::Int8(matrix) => prefetch_all(&matrix.codes[range]),
            Self::FourBit(matrix) => {
                prefetch_all(&matrix.codes[range.start / 2..range.end / 2]);
                matrix.scales.prefetch(range.start >> matrix.block.trailing_zeros());
            }
        }
    }
}
