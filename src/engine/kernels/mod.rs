//! Slices in, slices out: SIMD, threads and packed layouts. Nothing here knows of candle.
//!
//! Threads split a kernel's outputs and never a sum, so results do not depend on their number.

pub(crate) mod activation;
pub(crate) mod adamw;
mod arena;
pub(crate) mod attention;
mod bfloat;
mod buffer;
mod copies;
pub(crate) mod covariance;
pub(crate) mod delta;
mod dots;
pub(crate) mod gemm;
pub(crate) mod heap;
mod in_place;
mod integer;
#[cfg(target_arch = "x86_64")]
mod integer_dots;
mod lanes;
mod matrix;
pub(crate) mod norm;
mod packed;
pub(crate) mod parallel;
pub(crate) mod quantized;
pub(crate) mod random;
pub(crate) mod relative;
mod rhs;
mod rounding;
pub(crate) mod simd;
pub(crate) mod spectrum;
mod tile;
mod values;
pub(crate) mod vector;
mod view;
mod winograd;
mod winograd_tile;

pub(crate) use buffer::{Buffer, Pool};
pub(crate) use copies::Copies;
pub(crate) use matrix::{Matrix, Storage};
pub(crate) use values::{Checksum, Precision, Values, transpose};
pub(crate) use view::{View, ViewMut, end_to_end, even_spans};
