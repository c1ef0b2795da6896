//! The frequencies of the rotary position embedding, from either spelling of the config.

use std::f64::consts::TAU;

use super::config::positive;
use crate::error::Result;
use crate::json::Json;

pub(super) fn frequencies(config: &Json, head_size: usize) -> Result<Vec<f32>> {
    // transformers 5 writes `rope_parameters`. Before it there were `rope_theta` and
    // `rope_scaling`, which still wins.
    let nested = config.object("rope_scaling")?.or(config.object("rope_parameters")?);
    let rope = nested.as_ref().unwrap_or(config);
    let theta = positive(rope, "rope_theta", Some(config.get_or("rope_theta", 10_000.0)?))?;
    if rope.get_or("partial_rotary_factor", config.get_or("partial_rotary_factor", 1.0)?)? != 1.0 {
        return Err(rope.error("a `partial_rotary_factor` other than 1 is not supported"));
    } else if !head_size.is_multiple_of(2) {
        return Err(config.error(format!("RoPE needs an even head size, not {head_size}")));
    } else if nested.iter().flat_map(|rope| rope.fields.values()).any(|value| value.is_object()) {
        return Err(rope.error("RoPE settings per layer type are not supported"));
    }
    // In f32 like transformers: at position 8,000, one bit of a frequency shows in the logits.
    let plain =
        (0..head_size).step_by(2).map(|i| (theta as f32).powf(i as f32 / head_size as f32).recip());

    match rope.get::<String>("rope_type")?.or(rope.get("type")?).as_deref() {
        None | Some("default") => Ok(plain.collect()),
        Some("linear") => {
            let factor = positive(rope, "factor", None)? as f32;
            Ok(plain.map(|frequency| frequency / factor).collect())
        }
        Some("llama3") => {
            let factor = positive(rope, "factor", None)?;
            let (low, high) = (
                positive(rope, "low_freq_factor", None)?,
                positive(rope, "high_freq_factor", None)?,
            );
            // Beside the RoPE settings, this key wins over the one within them.
            const ORIGINAL: &str = "original_max_position_embeddings";
            let place = if config.is_set(ORIGINAL) { config } else { rope };
            let context = positive(place, ORIGINAL, config.get("max_position_embeddings")?)?;
            // A wave that turns often within the original context is kept; a slow one is stretched.
            let scaled = plain.map(f64::from).map(|frequency| {
                let turns = context * frequency / TAU;
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                (frequency * (kept + (1.0 - kept) / factor)) as f32
            });
            Ok(scaled.collect())
        }
        Some(other) => Err(rope.error(format!(
            "the RoPE type `{other}` is not supported; default, linear and llama3 are"
        ))),
    }
}
