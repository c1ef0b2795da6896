//! The settings of generation.

use crate::error::{Result, ensure};

/// How much to generate, and how to choose each token.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct GenerateConfig {
    pub(super) max_tokens: usize,
    pub(super) temperature: f64,
    pub(super) top_k: usize,
    pub(super) top_p: f64,
    pub(super) seed: u64,
}

impl Default for GenerateConfig {
    fn default() -> Self {
        Self { max_tokens: 128, temperature: 0.0, top_k: 0, top_p: 1.0, seed: 0 }
    }
}

impl GenerateConfig {
    /// Up to 128 tokens, each the most likely one.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most tokens to add.
    pub fn max_tokens(self, tokens: usize) -> Self {
        Self { max_tokens: tokens, ..self }
    }

    /// Above 0, samples from the logits divided by this. 0 takes the most likely token.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
    }

    /// Samples only among this many most likely tokens. 0, the default, means all.
    pub fn top_k(self, tokens: usize) -> Self {
        Self { top_k: tokens, ..self }
    }

    /// Samples only among the fewest tokens that together have this probability, by default 1.
    pub fn top_p(self, probability: f64) -> Self {
        Self { top_p: probability, ..self }
    }

    /// Seeds the sampling, by default with 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub(super) fn validate(&self) -> Result<()> {
        let Self { temperature, top_k, top_p, .. } = *self;
        ensure!(
            temperature >= 0.0 && temperature.is_finite(),
            Config,
            "the temperature must be 0 or more, not {temperature}"
        );
        ensure!(
            top_p > 0.0 && top_p <= 1.0,
            Config,
            "top-p must be above 0 and at most 1, not {top_p}"
        );
        ensure!(
            temperature > 0.0 || (top_k == 0 && top_p == 1.0),
            Config,
            "top-k and top-p shape sampling, so they need a temperature above 0"
        );
        Ok(())
    }
}
