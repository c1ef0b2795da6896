//! Matrices in 8 or 4 bits a value, laid out as bitsandbytes lays them out.

mod codes;
mod format;
mod four_bit;
mod int8;
mod scales;
#[cfg(test)]
mod tests;

pub(crate) use codes::Quantized;
pub(crate) use format::Format;
pub use format::Quantization;
pub(crate) use four_bit::FourBit;
pub(crate) use int8::Int8;
pub(crate) use scales::{Nested, Scales, median};
