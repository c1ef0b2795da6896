//! Matrices in 8 or 4 bits a value, laid out as bitsandbytes lays them out.

mod four_bit;
mod int8;
mod scales;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::Range;

pub(crate) use four_bit::FourBit;
pub(crate) use int8::Int8;
pub(crate) use scales::{Nested, Scales};

use super::Values;

/// A way to store a frozen weight in fewer bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Quantization {
    /// 8-bit integers, with one scale per output row.
    Int8,
    /// QLoRA's 4-bit NormalFloat, with one scale per block of 64 values.
    Nf4,
    /// bitsandbytes' 4-bit floats, in the same blocks. NF4 is more accurate.
    Fp4,
}

impl Quantization {
    pub(crate) const ALL: [Self; 3] = [Self::Int8, Self::Nf4, Self::Fp4];
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Int8 => "int8",
            Self::Nf4 => "nf4",
            Self::Fp4 => "fp4",
        })
    }
}

/// All that decides how a matrix is encoded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Format {
    pub method: Quantization,
    /// The values to a scale in the 4-bit methods.
    pub block: usize,
    /// Whether those scales are quantized in turn.
    pub double: bool,
}

impl Format {
    pub fn new(method: Quantization) -> Self {
        Self { method, block: 64, double: method != Quantization::Int8 }
    }

    /// Whether bitsandbytes has blocks of this size.
    pub fn allows_block(block: usize) -> bool {
        block.is_power_of_two() && (32..=4096).contains(&block)
    }
}

#[derive(PartialEq)]
pub(crate) enum Quantized {
    Int8(Int8),
    FourBit(FourBit),
}

impl Quantized {
    /// Encodes finite values that lie in rows of `cols`, in parallel.
    pub(super) fn encode(values: &Values, cols: usize, format: Format) -> Self {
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

    pub(super) fn bytes(&self) -> usize {
        match self {
            Self::Int8(matrix) => matrix.codes.len() + size_of_val(&*matrix.absmax),
            Self::FourBit(matrix) => matrix.codes.len() + matrix.scales.bytes(),
        }
    }

    /// Whether some scale towers over the median. Values of different scales then cannot share one
    /// 16-bit step: at this ratio the small ones lose 0.3%.
    pub(super) fn is_uneven(&self) -> bool {
        const RATIO: f32 = 256.0;
        let scales = match self {
            Self::Int8(matrix) => matrix.absmax.clone(),
            Self::FourBit(FourBit { codes, block, scales, .. }) => {
                (0..codes.len().div_ceil(block / 2)).map(|block| scales.get(block)).collect()
            }
        };
        super::vector::absmax(&scales) / RATIO > scales::median(scales)
    }

    /// Fills `out` from `start` in the flattened matrix, which lies in `row`.
    #[inline(always)]
    pub(super) fn decode<S: pulp::Simd>(&self, simd: S, row: usize, start: usize, out: &mut [f32]) {
        match self {
            Self::Int8(matrix) => matrix.decode(row, start, out),
            Self::FourBit(matrix) => matrix.decode(simd, start, out),
        }
    }

    #[inline(always)]
    pub(super) fn prefetch(&self, range: Range<usize>) {
        use super::simd::prefetch_all;
        match self {
            Self::Int8(matrix) => prefetch_all(&matrix.codes[range]),
            Self::FourBit(matrix) => {
                prefetch_all(&matrix.codes[range.start / 2..range.end / 2]);
                matrix.scales.prefetch(range.start >> matrix.block.trailing_zeros());
            }
        }
    }
}
