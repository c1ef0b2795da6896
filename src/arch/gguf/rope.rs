//! RoPE in llama.cpp's terms.

use std::sync::Arc;

use candle_core::quantized::gguf_file::Value;

use crate::arch::dialect::{Gguf, Settings, Windows, is_sliding, size};
use crate::arch::rope::{RopeSpec, Scaling, rope_frequencies};
use crate::arch::spec::Spec;

const FACTOR: &str = "rope.scaling.factor";
const GAIN: &str = "rope.scaling.attn_factor";
const ORIGINAL: &str = "rope.scaling.original_context_length";
/// The factor for a pair of values that is not turned.
pub(super) const STILL: f32 = 1e30;

/// Adds the keys, and returns the tensors of factors. It fails with what llama.cpp lacks.
pub(super) fn describe(
    gguf: Gguf,
    spec: &Spec,
    settings: &mut Settings,
) -> Result<Vec<(&'static str, Vec<f32>)>, &'static str> {
    let [full, sliding] = [false, true].map(|slides| {
        spec.attentions().filter(|it| is_sliding(it) == slides).find_map(|it| it.rope.as_ref())
    });
    let Some(rope) = full.or(sliding) else { return Ok(Vec::new()) };
    settings.push(("rope.dimension_count", size(2 * rope.frequencies.len())));
    settings.push(("rope.freq_base", Value::F32(rope.theta)));
    if let Some(sliding) = sliding.filter(|_| gguf.windows != Windows::None) {
        // Gemma 2 has one RoPE for all blocks. The others scale only that of full attention.
        let is_plain = sliding.gain == 1.0
            && factors(sliding, &sliding.frequencies).iter().all(|&factor| factor == 1.0);
        if !is_plain && !full.is_some_and(|full| Arc::ptr_eq(full, sliding)) {
            return Err("a scaled RoPE within sliding windows");
        }
        settings.push(("rope.freq_base_swa", Value::F32(sliding.theta)));
    }

    let kind = |name: &str| ("rope.scaling.type", Value::String(name.into()));
    let own = factors(rope, &rope.frequencies);
    match rope.scaling {
        // A dynamic one changes nothing within the context.
        Scaling::Fixed | Scaling::Dynamic { .. } => {
            let is_even = own.iter().all(|factor| (factor / own[0] - 1.0).abs() <= 1e-6);
            // Gemma 4 cannot do without the tensor.
            if !is_even || spec.gemma4.is_some() {
                let tensors = gguf.has_rope_factors.then(|| vec![("rope_freqs", own)]);
                return tensors.ok_or("the RoPE types `llama3` and `proportional`");
            } else if own[0] != 1.0 {
                settings.extend([kind("linear"), (FACTOR, Value::F32(own[0]))]);
            }
        }
        Scaling::Yarn { factor, context, betas, truncates } => {
            if !truncates && !gguf.is_published_truncated {
                return Err("YaRN without `truncate`");
            } else if gguf.has_yarn_options {
                let keys = ["rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"];
                settings.extend(keys.into_iter().zip(betas.map(|beta| Value::F32(beta as f32))));
            } else if betas != [32.0, 1.0] {
                return Err("YaRN with another `beta_fast` than 32 or another `beta_slow` than 1");
            }
            let factor_key = (FACTOR, Value::F32(factor as f32));
            settings.extend([kind("yarn"), factor_key, (ORIGINAL, size(context))]);
            // llama.cpp applies the usual gain by itself.
            let rest = rope.gain / (1.0 + 0.1 * factor.max(1.0).ln()) as f32;
            if gguf.has_yarn_options && rope.gain == 1.0 {
                settings.push(("rope.scaling.yarn_log_multiplier", Value::F32(1.0)));
            } else if (rest - 1.0).abs() > 1e-6 {
                settings.push((GAIN, Value::F32(rest)));
            }
        }
        Scaling::Long { context, ref frequencies } if gguf.has_long_rope => {
            let gain = (GAIN, Value::F32(rope.gain));
            settings.extend([kind("longrope"), gain, (ORIGINAL, size(context))]);
            let long = factors(rope, frequencies);
            return Ok(vec![("rope_factors_long", long), ("rope_factors_short", own)]);
        }
        Scaling::Long { .. } => return Err("LongRoPE"),
    }
    Ok(Vec::new())
}

/// What the plain frequencies are divided by, to give these.
fn factors(rope: &RopeSpec, frequencies: &[f32]) -> Vec<f32> {
    let plain = rope_frequencies(rope.theta, 2 * frequencies.len());
    plain.zip(frequencies).map(|(plain, own)| (plain / own).min(STILL)).collect()
}
