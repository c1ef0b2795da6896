//! The ways to quantize.

use std::fmt;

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
