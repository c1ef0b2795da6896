//! The completions of one prompt, and their loss.

use std::sync::{Arc, OnceLock};

use super::config::GrpoConfig;
use crate::CausalLm;
use crate::data::Example;
use crate::error::{Result, ensure};
use crate::models::part_tokens;
use crate::nn::Pass;
use crate::train::Loss;

/// Completions of one prompt with their rewards, for [`Grpo::loss_of`](super::Grpo::loss_of).
#[derive(Debug)]
pub struct Group {
    completions: Vec<Example>,
    rewards: Vec<f64>,
    samples: Vec<Arc<Sample>>,
}

#[derive(Debug, Default)]
struct Sample {
    advantage: f64,
    /// The log-probabilities of its tokens when its loss was first taken, and under the reference.
    old: OnceLock<Vec<f32>>,
    reference: OnceLock<Vec<f32>>,
}

/// What comes of one token.
struct Terms {
    loss: f64,
    slope: f64,
    kl: f64,
    is_clipped: bool,
}

impl Group {
    /// Each is an [`Example::completion`] of the same prompt, with its reward.
    pub fn new(completions: impl IntoIterator<Item = (Example, f64)>) -> Result<Self> {
        let (completions, rewards): (Vec<_>, Vec<f64>) = completions.into_iter().unzip();
        ensure!(rewards.len() > 1, Data, "a group needs at least 2 completions");
        ensure!(completions.iter().all(Example::is_supervised), Data, "a completion has no token");
        ensure!(rewards.iter().all(|reward| reward.is_finite()), Reward, "a reward is not finite");
        let mut group = Self { completions, rewards, samples: Vec::new() };
        let (mean, deviation) = group.moments();
        let sample = |reward: &f64| {
            Arc::new(Sample {
                advantage: (reward - mean) / (deviation + 1e-4),
                ..Sample::default()
            })
        };
        group.samples = group.rewards.iter().map(sample).collect();
        Ok(group)
    }

    /// The mean of the rewards, and their deviation as that of a sample.
    fn moments(&self) -> (f64, f64) {
        let (rewards, count) = (&self.rewards, self.rewards.len() as f64);
        // From the first, so that equal rewards leave no rounding.
        let mean = rewards[0] + rewards.iter().map(|it| it - rewards[0]).sum::<f64>() / count;
        (mean, (rewards.iter().map(|it| (it - mean).powi(2)).sum::<f64>() / (count - 1.0)).sqrt())
    }

    fn has_spread(&self) -> bool {
        self.rewards.iter().any(|&reward| reward != self.rewards[0])
    }

    /// The completions that go through the model together, after one reading of the prompt. That is
    /// all of them, unless they are far more than `most` tokens and than the prompt.
    fn units(&self, most: usize) -> impl Iterator<Item = &[Example]> {
        let prompt = self.completions[0].prompt().len();
        let room = GrpoConfig::room(prompt, most);
        let own: usize =
            self.completions.iter().map(|it| it.ids().len().saturating_sub(prompt)).sum();
        self.completions.chunks(self.completions.len().div_ceil(own.div_ceil(room).max(1)))
    }
}

impl Sample {
    fn terms(&self, log_probs: &[f32], config: &GrpoConfig) -> Vec<Terms> {
        let GrpoConfig { beta, epsilon, epsilon_high, .. } = *config;
        let (low, high) = (1.0 - epsilon, 1.0 + epsilon_high.unwrap_or(epsilon));
        let old = self.old.get_or_init(|| log_probs.into());
        let term = |(at, &own): (usize, &f32)| {
            let ratio = f64::from(own - old[at]).exp();
            let is_clipped =
                (self.advantage > 0.0 && ratio > high) || (self.advantage < 0.0 && ratio < low);
            let gain = self.advantage * if is_clipped { ratio.clamp(low, high) } else { ratio };
            // Schulman's estimate, weighted by the ratio so that its gradient has no bias either.
            let gap = self.reference.get().map_or(0.0, |held| f64::from(held[at] - own));
            let kl = ratio * (gap.exp_m1() - gap);
            let slope = if is_clipped { 0.0 } else { -gain } - beta * ratio * gap;
            Terms { loss: beta * kl - gain, slope, kl, is_clipped }
        };
        log_probs.iter().enumerate().map(term).collect()
    }
}

/// The sum over all tokens of the groups. Without a `reference`, those of a group whose rewards are
/// all equal have no loss, and are only counted.
pub(super) fn loss(
    (policy, reference): (&CausalLm, Option<&CausalLm>),
    config: &GrpoConfig,
    groups: &[&Group],
    pass: &Pass,
) -> Result<Loss> {
    let learning = groups.iter().filter(|group| reference.is_some() || group.has_spread());
    let most = part_tokens(pass.part_tokens(), policy.backend());
    let units = Vec::from_iter(learning.clone().flat_map(|group| group.units(most)));
    let samples = Vec::from_iter(learning.flat_map(|group| group.samples.iter().cloned()));
    if let Some(model) = reference.filter(|_| samples.iter().any(|it| it.reference.get().is_none()))
    {
        let all = model.at_temperature(config.temperature).log_probs_of(&units, pass)?;
        samples.iter().zip(all).for_each(|(sample, own)| _ = sample.reference.set(own));
    }
    let (own_samples, own_config) = (samples.clone(), config.clone());
    let of_unit = move |first: usize, log_probs: &[Vec<f32>]| {
        let each = own_samples[first..].iter().zip(log_probs);
        let terms = Vec::from_iter(each.flat_map(|(sample, own)| sample.terms(own, &own_config)));
        (terms.iter().map(|it| it.loss).sum(), terms.iter().map(|it| it.slope as f32).collect())
    };
    let (sum, log_probs) =
        policy.at_temperature(config.temperature).loss_of(&units, pass, of_unit)?;

    let tokens = groups.iter().flat_map(|it| &it.completions).flat_map(Example::targets).count();
    let each = samples.iter().zip(&log_probs);
    let terms = Vec::from_iter(each.flat_map(|(sample, own)| sample.terms(own, config)));
    let mut loss = Loss::new(sum, tokens);
    if reference.is_some() {
        loss = loss.with_metric("kl", terms.iter().map(|it| it.kl).sum(), tokens);
    }
    if config.iterations > 1 {
        let clipped = terms.iter().filter(|it| it.is_clipped).count();
        loss = loss.with_metric("clipped", clipped as f64, tokens);
    }
    Ok(groups.iter().fold(loss, |loss, group| {
        loss.with_metric("reward", group.rewards.iter().sum(), group.rewards.len())
            .with_metric("reward_std", group.moments().1, 1)
            .with_metric("no_spread", f64::from(!group.has_spread()), 1)
    }))
}
