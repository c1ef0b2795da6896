//! Chooses a token from logits.

use rand::Rng;

use super::GenerateConfig;
use crate::engine::kernels::vector::{argmax, softmax};
use crate::error::{Result, ensure};

pub(super) fn next(
    mut logits: Vec<f32>,
    config: &GenerateConfig,
    rng: &mut impl Rng,
) -> Result<u32> {
    ensure!(
        logits.iter().all(|logit| logit.is_finite()),
        NonFinite,
        "the model's output holds NaN or infinity"
    );
    let sharpness = config.temperature.recip() as f32;
    if sharpness.is_infinite() {
        return Ok(argmax(&logits) as u32);
    }
    softmax(&mut logits, sharpness);
    let mut choices: Vec<(u32, f64)> = (0..).zip(logits.into_iter().map(f64::from)).collect();
    let total = |choices: &[(u32, f64)]| choices.iter().map(|(_, p)| p).sum::<f64>();

    if config.top_k > 0 || config.top_p < 1.0 {
        choices.sort_by(|a, b| b.1.total_cmp(&a.1));
        if config.top_k > 0 {
            choices.truncate(config.top_k);
        }
        choices.truncate(1 + reaching(&choices, config.top_p * total(&choices)));
    }
    Ok(choices[reaching(&choices, (1.0 - rng.random::<f64>()) * total(&choices))].0)
}

/// The index at which the running sum of the probabilities reaches `mass`.
fn reaching(choices: &[(u32, f64)], mass: f64) -> usize {
    let mut sum = 0.0;
    let reached = choices.iter().position(|(_, p)| {
        sum += p;
        sum >= mass
    });
    reached.unwrap_or(choices.len() - 1)
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    #[test]
    fn tokens_are_drawn_as_often_as_the_settings_say() {
        let warm = GenerateConfig::new().temperature(1.0);
        let cases = [
            (GenerateConfig::new(), [0.0, 1.0, 0.0, 0.0]),
            (warm.clone(), [0.1, 0.4, 0.2, 0.3]),
            (warm.clone().temperature(0.5), [1.0 / 30.0, 16.0 / 30.0, 4.0 / 30.0, 9.0 / 30.0]),
            (warm.clone().top_k(2), [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]),
            (warm.top_p(0.8), [0.0, 4.0 / 9.0, 2.0 / 9.0, 3.0 / 9.0]),
        ];
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        for (config, expected) in cases {
            let mut shares = [0.0_f64; 4];
            for _ in 0..20_000 {
                let logits = [1.0, 4.0, 2.0, 3.0].map(f32::ln).to_vec();
                shares[next(logits, &config, &mut rng).unwrap() as usize] += 1.0 / 20_000.0;
            }
            let close = |(found, wanted): (&f64, f64)| {
                (found - wanted).abs() < 0.015 && (*found == 0.0) == (wanted == 0.0)
            };
            assert!(shares.iter().zip(expected).all(close), "{config:?} gave {shares:?}");
        }
    }
}
