//! The settings of GRPO.

use crate::error::{Result, ensure};
use crate::reward::Reward;

/// Each has a metric of its own.
const MOST_REWARDS: usize = 8;

/// The settings of [`Grpo`](super::Grpo). A step's batch size counts prompts, not completions.
#[derive(Clone, Debug)]
#[must_use]
pub struct GrpoConfig {
    pub(super) rewards: Vec<Reward>,
    pub(crate) generations: usize,
    pub(crate) max_tokens: usize,
    pub(super) temperature: f64,
    pub(super) beta: f64,
    pub(super) iterations: usize,
    pub(super) epsilon: f64,
    pub(super) epsilon_high: Option<f64>,
}

impl GrpoConfig {
    /// TRL's defaults. A completion gets the weighted sum of the `rewards`.
    pub fn new(rewards: impl IntoIterator<Item = Reward>) -> Self {
        Self {
            rewards: rewards.into_iter().collect(),
            generations: 8,
            max_tokens: 512,
            temperature: 1.0,
            beta: 0.0,
            iterations: 1,
            epsilon: 0.2,
            epsilon_high: None,
        }
    }

    /// The completions that are sampled for each prompt; 8.
    pub fn generations(self, completions: usize) -> Self {
        Self { generations: completions, ..self }
    }

    /// The most tokens of a completion; 512.
    pub fn max_tokens(self, tokens: usize) -> Self {
        Self { max_tokens: tokens, ..self }
    }

    /// Of the sampling, and of the log-probabilities in the loss; 1.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
    }

    /// The weight of the KL divergence from the reference. With 0, the default, there is no reference.
    pub fn beta(self, beta: f64) -> Self {
        Self { beta, ..self }
    }

    /// The optimizer steps on each sample of completions; 1.
    pub fn iterations(self, steps: usize) -> Self {
        Self { iterations: steps, ..self }
    }

    /// Over those steps, a token stops learning once its probability has moved by this share; 0.2.
    pub fn epsilon(self, share: f64) -> Self {
        Self { epsilon: share, ..self }
    }

    /// Another share for a probability that rises.
    pub fn epsilon_high(self, share: f64) -> Self {
        Self { epsilon_high: Some(share), ..self }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let Self { ref rewards, generations, max_tokens, beta, iterations, epsilon, .. } = *self;
        ensure!(!rewards.is_empty(), Config, "GRPO needs `.reward(..)` or `.reward_command(..)`");
        ensure!(
            rewards.len() <= MOST_REWARDS,
            Config,
            "there may be at most {MOST_REWARDS} rewards"
        );
        let weights = || rewards.iter().map(|reward| reward.weight);
        ensure!(
            weights().all(f64::is_finite) && weights().any(|weight| weight != 0.0),
            Config,
            "the weights of the rewards must be finite, and not all 0"
        );
        ensure!(
            (2..=1024).contains(&generations),
            Config,
            "GRPO compares a prompt's completions, so `.generations(..)` must be from 2 to 1024"
        );
        ensure!(max_tokens > 0, Config, "`.max_tokens(..)` must be at least 1");
        ensure!(iterations > 0, Config, "`.iterations(..)` must be at least 1");
        ensure!(
            beta >= 0.0 && beta.is_finite(),
            Config,
            "`.beta(..)` must be 0 or more, not {beta}"
        );
        for (name, value) in [
            ("`.temperature(..)`", self.temperature),
            ("`.epsilon(..)`", epsilon),
            ("`.epsilon_high(..)`", self.epsilon_high.unwrap_or(epsilon)),
        ] {
            ensure!(
                value > 0.0 && value.is_finite(),
                Config,
                "{name} must be above 0, not {value}"
            );
        }
        Ok(())
    }

    /// The tokens of completions that go through the model with one reading of their `prompt`, in
    /// micro-batches of about `most` tokens.
    pub(crate) fn room(prompt: usize, most: usize) -> usize {
        most.saturating_sub(prompt).max(prompt)
    }

    pub(super) fn settings(&self) -> Vec<(&'static str, String)> {
        let rewards = self.rewards.iter().map(|it| format!("{} × {}", it.weight, it.definition));
        let clipping = format!("{}, {}", self.epsilon, self.epsilon_high.unwrap_or(self.epsilon));
        vec![
            ("the reward", Vec::from_iter(rewards).join(" + ")),
            ("the number of completions", self.generations.to_string()),
            ("the length of completions", self.max_tokens.to_string()),
            ("the temperature", self.temperature.to_string()),
            ("beta", self.beta.to_string()),
            ("the number of iterations", self.iterations.to_string()),
            ("the clipping", clipping),
        ]
    }
}
