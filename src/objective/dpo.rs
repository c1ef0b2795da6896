//! Direct preference optimization (Rafailov et al., 2023).

use std::iter::repeat_n;
use std::ops::Range;

use candle_core::Tensor;

use super::checksum::of_examples;
use super::reference::{Reference, sigmoid, sum};
use crate::data::{Example, Preference};
use crate::error::{Result, ensure};
use crate::nn::Pass;
use crate::train::{Loss, Model, TrainConfig};
use crate::{CausalLm, module_tree};

/// What [`Dpo`] makes of the margin between two replies. These are TRL's `loss_type`s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DpoLoss {
    /// `-log σ(margin)`, on summed log-probabilities. With label smoothing it is conservative DPO.
    Sigmoid,
    /// The same, with label smoothing that takes out the bias of wrong labels (Chowdhury et al., 2024).
    Robust,
    /// The squared distance from a fixed margin, on log-probabilities per token (Azar et al., 2023).
    Ipo,
}

/// The settings of [`Dpo`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct DpoConfig {
    beta: f64,
    loss: DpoLoss,
    label_smoothing: f64,
    sft_weight: f64,
}

impl Default for DpoConfig {
    fn default() -> Self {
        Self { beta: 0.1, loss: DpoLoss::Sigmoid, label_smoothing: 0.0, sft_weight: 0.0 }
    }
}

impl DpoConfig {
    /// TRL's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How closely the model is held to its reference; 0.1.
    pub fn beta(self, beta: f64) -> Self {
        Self { beta, ..self }
    }

    /// By default [`DpoLoss::Sigmoid`].
    pub fn loss(self, loss: DpoLoss) -> Self {
        Self { loss, ..self }
    }

    /// The share of the pairs that are thought to be the wrong way round; 0.
    pub fn label_smoothing(self, share: f64) -> Self {
        Self { label_smoothing: share, ..self }
    }

    /// Adds so much of the chosen replies' cross-entropy, as a mean over their tokens in the step; 0.
    pub fn sft_weight(self, weight: f64) -> Self {
        Self { sft_weight: weight, ..self }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let Self { beta, loss, label_smoothing: share, sft_weight: weight } = *self;
        ensure!(beta > 0.0 && beta.is_finite(), Config, "`.beta(..)` must be above 0, not {beta}");
        ensure!(
            (0.0..0.5).contains(&share),
            Config,
            "`.label_smoothing(..)` must be at least 0 and below 0.5, not {share}"
        );
        ensure!(share == 0.0 || loss != DpoLoss::Ipo, Config, "IPO has no `.label_smoothing(..)`");
        ensure!(
            weight >= 0.0 && weight.is_finite(),
            Config,
            "`.sft_weight(..)` must be 0 or more, not {weight}"
        );
        Ok(())
    }

    /// A pair's loss and its slopes, from the two replies' log-ratios to the reference and their lengths.
    fn loss_of(&self, [chosen, rejected]: [f64; 2], tokens: [f64; 2]) -> (f64, [f64; 2]) {
        let Self { beta, label_smoothing: share, .. } = *self;
        let [right, wrong] = match self.loss {
            DpoLoss::Sigmoid => [1.0 - share, share],
            DpoLoss::Robust => [1.0 - share, -share].map(|weight| weight / (1.0 - 2.0 * share)),
            DpoLoss::Ipo => {
                let miss = chosen / tokens[0] - rejected / tokens[1] - 0.5 / beta;
                return (miss * miss, [2.0 * miss / tokens[0], -2.0 * miss / tokens[1]]);
            }
        };
        let softplus = |x: f64| x.max(0.0) + (-x.abs()).exp().ln_1p();
        let margin = beta * (chosen - rejected);
        let slope = beta * (wrong * sigmoid(margin) - right * sigmoid(-margin));
        (right * softplus(-margin) + wrong * softplus(margin), [slope, -slope])
    }
}

/// A language model that learns to prefer the chosen reply of each [`Preference`].
///
/// A reply's reward is `beta` times the log of how much likelier it is than under the reference.
/// The metrics are `chosen_reward`, `rejected_reward` and their `margin`. The share of pairs with a
/// margin above 0 is an evaluation's accuracy, and a step's `reward_accuracy`.
#[derive(Debug)]
pub struct Dpo {
    /// The model that is trained.
    pub model: CausalLm,
    reference: Reference,
    config: DpoConfig,
}

module_tree!(Dpo { model as "" }, |dpo| dpo.model.info());

impl Dpo {
    /// The reference is `model` as it is now, with a frozen copy of any adapter that it has.
    pub fn new(model: CausalLm, config: DpoConfig) -> Result<Self> {
        config.validate()?;
        Ok(Self { reference: Reference::new(&model)?, model, config })
    }
}

fn replies<'a>(pairs: &[&'a Preference]) -> Vec<&'a Example> {
    pairs.iter().flat_map(|pair| &pair.0).collect()
}

impl Model for Dpo {
    type Example = Preference;

    fn loss(&self, batch: &[&Preference], pass: &Pass) -> Result<Loss> {
        let (config, units) = (self.config, Vec::from_iter(batch.iter().map(|pair| &pair.0[..])));
        let held = units.iter().map(|pair| self.reference.log_probs(pair, pass));
        let held = held.collect::<Result<Vec<_>>>()?.concat();
        let own = self.survey(batch, 0..batch.len(), pass)?;
        // The trainer divides by the step's pairs.
        let per_token = match pass.survey().unwrap_or(&own) {
            [pairs, tokens] => config.sft_weight * pairs / tokens,
            _ => 0.0,
        };
        let reference = held.clone();
        let (loss, log_probs) = self.model.loss_of(&units, pass, move |first, replies| {
            let (sums, tokens) =
                ([0, 1].map(|at| sum(&replies[at])), [0, 1].map(|at| replies[at].len()));
            let ratios = [0, 1].map(|at| sums[at] - reference[first + at]);
            let (loss, [chosen, rejected]) = config.loss_of(ratios, tokens.map(|len| len as f64));
            let chosen = repeat_n((chosen - per_token) as f32, tokens[0]);
            (
                loss - per_token * sums[0],
                chosen.chain(repeat_n(rejected as f32, tokens[1])).collect(),
            )
        })?;

        let rewards = log_probs.iter().zip(held).map(|(own, held)| config.beta * (sum(own) - held));
        let (rewards, count) = (Vec::from_iter(rewards), batch.len());
        let [chosen, rejected] = [0, 1].map(|side| rewards.iter().skip(side).step_by(2).sum());
        let right = rewards.chunks(2).filter(|pair| pair[0] > pair[1]).count();
        let loss = Loss::new(loss, count)
            .with_metric("chosen_reward", chosen, count)
            .with_metric("rejected_reward", rejected, count)
            .with_metric("margin", chosen - rejected, count);
        Ok(match pass.is_training() {
            true => loss.with_metric("reward_accuracy", right as f64, count),
            false => loss.with_correct(right),
        })
    }

    /// The pairs, and the tokens of their chosen replies.
    fn survey(&self, step: &[&Preference], own: Range<usize>, _: &Pass) -> Result<Vec<f64>> {
        let tokens = step[own.clone()].iter().flat_map(|pair| pair.chosen().targets());
        Ok(vec![own.len() as f64, tokens.count() as f64])
    }

    fn check(&self, pair: &Preference) -> Result<()> {
        pair.0
            .iter()
            .try_for_each(|it| self.model.check(it).and_then(|()| self.reference.check(it)))
    }

    fn prepare(&mut self, data: &[&Preference], config: &TrainConfig) -> Result<()> {
        self.model.prepare(&replies(data), config)
    }

    fn checksum(&self, pair: &Preference) -> u64 {
        of_examples(&pair.0)
    }

    fn tokens(&self, pair: &Preference) -> usize {
        pair.0.iter().map(|example| example.ids().len()).sum()
    }

    fn settings(&self) -> Vec<(&'static str, String)> {
        let DpoConfig { beta, loss, label_smoothing, sft_weight } = self.config;
        vec![
            self.reference.setting(),
            ("beta", beta.to_string()),
            ("DPO's loss", format!("{loss:?}").to_lowercase()),
            ("the label smoothing", label_smoothing.to_string()),
            ("the weight of the supervised loss", sft_weight.to_string()),
        ]
    }

    fn outputs(&self, batch: &[&Preference], pass: &Pass) -> Result<Tensor> {
        self.model.outputs(&replies(batch), pass)
    }
}
