//! Estimates of memory. `benches/memory.py` and the interop tests compare them with real peaks.

use candle_tune::LoadOptions;
use candle_tune::quant::{QuantConfig, Quantization};

use crate::support::*;

#[test]
fn the_bytes_of_weights_follow_what_is_quantized() {
    let int8 = || QuantConfig::new(Quantization::Int8);
    let bytes = |options: LoadOptions| options.weight_bytes(&checkpoint("llama")).unwrap();
    let saved = |config| bytes(LoadOptions::new()) - bytes(LoadOptions::new().quantize(config));
    // The fixture is in f32, so each quantized value saves three bytes.
    let (attention, projection, table) = (18 * 160, 18 * 35, 283 * 18);
    let blocks = 2 * (attention + 3 * projection);
    assert_eq!(saved(int8()), 3 * blocks);
    assert_eq!(saved(int8().skip(["down_proj"])), 3 * (blocks - 2 * projection));
    assert_eq!(saved(int8().include(["lm_head"])), 3 * (blocks + table));
}
