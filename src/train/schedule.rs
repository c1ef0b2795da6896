//! The learning rate over a run, as the schedulers of transformers set it.

use std::f64::consts::PI;

/// How the learning rate moves after the warm-up.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Schedule {
    /// It stays.
    Constant,
    /// It falls to zero in a straight line.
    #[default]
    Linear,
    /// It falls to zero along half a cosine wave.
    Cosine,
    /// It falls to 1e-7 as this power of the share of the run that is left.
    Polynomial(f64),
}

impl Schedule {
    /// The rate of the step that follows `done` steps, out of `total`.
    pub(super) fn rate(self, peak: f64, warmup: usize, done: usize, total: usize) -> f64 {
        if done < warmup {
            return peak * done as f64 / warmup as f64;
        }
        let progress =
            ((done - warmup) as f64 / total.saturating_sub(warmup).max(1) as f64).min(1.0);
        match self {
            Self::Constant => peak,
            Self::Linear => peak * (1.0 - progress),
            Self::Cosine => peak * 0.5 * (1.0 + (PI * progress).cos()),
            Self::Polynomial(power) => {
                let end = peak.min(1e-7);
                end + (peak - end) * (1.0 - progress).powf(power)
            }
        }
    }
}
