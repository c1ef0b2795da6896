//! gpt-oss's experts: 4-bit floats in blocks that share a power of two. They stay packed in memory.

use super::bitsandbytes::CONFIG_KEY;
use crate::engine::kernels::quantized::{FourBit, Nested, Quantization, Quantized, Scales};
use crate::json::Json;

/// These follow a layer's path.
pub(super) const BLOCKS: &str = "_blocks";
pub(super) const SCALES: &str = "_scales";
/// The values that share a scale.
pub(super) const BLOCK: usize = 32;

/// A sign, two bits of exponent and one of mantissa.
const E2M1: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];
/// With a higher exponent, the largest level is no longer finite.
pub(super) const HIGHEST: u8 = 252;

pub(super) fn is_declared(config: &Json) -> bool {
    config.fields.get(CONFIG_KEY).is_some_and(|settings| settings["quant_method"] == "mxfp4")
}

/// From the bytes that a file has for a matrix.
pub(super) fn codes(mut codes: Vec<u8>, exponents: Vec<u8>) -> Quantized {
    // The file has the first of two values in a byte's low half.
    codes.iter_mut().for_each(|pair| *pair = pair.rotate_left(4));
    let power = |code: usize| 2_f64.powi(code.min(HIGHEST.into()) as i32 - 127) as f32;
    let scales = Scales::Nested(Nested {
        absmax: vec![1.0; exponents.len().div_ceil(Nested::GROUP)],
        codes: exponents,
        table: Box::new(std::array::from_fn(power)),
        offset: 0.0,
    });
    let codes = FourBit { method: Quantization::Fp4, codes, table: E2M1, block: BLOCK, scales };
    Quantized::FourBit(codes)
}
