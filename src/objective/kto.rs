//! Kahneman-Tversky optimization (Ethayarajh et al., 2024).

use std::ops::Range;
use std::slice;

use candle_core::Tensor;

use super::checksum::{checksum, of_examples};
use super::reference::{Reference, sigmoid, sum};
use crate::data::{Example, Feedback};
use crate::error::{Result, ensure};
use crate::nn::Pass;
use crate::train::{Loss, Model, TrainConfig};
use crate::{CausalLm, module_tree};

/// The examples of a survey that the model is given at once.
const SURVEY_BATCH: usize = 64;

/// The settings of [`Kto`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct KtoConfig {
    beta: f64,
    desirable_weight: f64,
    undesirable_weight: f64,
}

impl Default for KtoConfig {
    fn default() -> Self {
        Self { beta: 0.1, desirable_weight: 1.0, undesirable_weight: 1.0 }
    }
}

impl KtoConfig {
    /// TRL's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How closely the model is held to its reference; 0.1.
    pub fn beta(self, beta: f64) -> Self {
        Self { beta, ..self }
    }

    /// The factor on the loss of a good reply; 1. Raise it if those are few.
    pub fn desirable_weight(self, weight: f64) -> Self {
        Self { desirable_weight: weight, ..self }
    }

    /// The same for a bad reply.
    pub fn undesirable_weight(self, weight: f64) -> Self {
        Self { undesirable_weight: weight, ..self }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        for (name, value) in [
            ("`.beta(..)`", self.beta),
            ("`.desirable_weight(..)`", self.desirable_weight),
            ("`.undesirable_weight(..)`", self.undesirable_weight),
        ] {
            ensure!(
                value > 0.0 && value.is_finite(),
                Config,
                "{name} must be above 0, not {value}"
            );
        }
        Ok(())
    }

    /// A reply's loss and its slope, from how far its log-ratio to the reference is above the usual one.
    fn loss_of(&self, excess: f64, is_desirable: bool) -> (f64, f64) {
        let (weight, beta) = match is_desirable {
            true => (self.desirable_weight, self.beta),
            false => (self.undesirable_weight, -self.beta),
        };
        let value = sigmoid(beta * excess);
        (weight * (1.0 - value), -weight * beta * value * (1.0 - value))
    }
}

/// A language model that learns from single replies, each with its [`Feedback`].
///
/// A reply's reward is `beta` times the log of how much likelier it is than under the reference.
/// The metrics are `desirable_reward`, `undesirable_reward`, and `kl`: how far the model has moved
/// on replies to other prompts of the same step.
#[derive(Debug)]
pub struct Kto {
    /// The model that is trained.
    pub model: CausalLm,
    reference: Reference,
    config: KtoConfig,
}

module_tree!(Kto { model as "" }, |kto| kto.model.info());

impl Kto {
    /// The reference is `model` as it is now, with a frozen copy of any adapter that it has.
    pub fn new(model: CausalLm, config: KtoConfig) -> Result<Self> {
        config.validate()?;
        Ok(Self { reference: Reference::new(&model)?, model, config })
    }
}

fn examples<'a>(all: &[&'a Feedback]) -> Vec<&'a Example> {
    all.iter().map(|feedback| &feedback.example).collect()
}

impl Model for Kto {
    type Example = Feedback;

    fn loss(&self, batch: &[&Feedback], pass: &Pass) -> Result<Loss> {
        let units = Vec::from_iter(examples(batch).into_iter().map(slice::from_ref));
        let held = units.iter().map(|unit| self.reference.log_probs(unit, pass));
        let held = held.collect::<Result<Vec<_>>>()?.concat();
        let survey = match pass.survey() {
            Some(survey) => survey.into(),
            None => self.survey(batch, 0..batch.len(), pass)?,
        };
        let kl = (survey[0] / survey[1].max(1.0)).max(0.0);
        let (config, reference) = (self.config, held.clone());
        let labels = Vec::from_iter(batch.iter().map(|feedback| feedback.is_desirable));
        let (loss, log_probs) = self.model.loss_of(&units, pass, move |at, reply| {
            let (loss, slope) = config.loss_of(sum(&reply[0]) - reference[at] - kl, labels[at]);
            (loss, vec![slope as f32; reply[0].len()])
        })?;

        let count = batch.len();
        let mut loss = Loss::new(loss, count).with_metric("kl", kl * count as f64, count);
        for ((feedback, own), held) in batch.iter().zip(log_probs).zip(held) {
            let name =
                if feedback.is_desirable { "desirable_reward" } else { "undesirable_reward" };
            loss = loss.with_metric(name, config.beta * (sum(&own) - held), 1);
        }
        Ok(loss)
    }

    /// The log-ratios of each prompt with the reply before it, and their number.
    fn survey(&self, step: &[&Feedback], own: Range<usize>, pass: &Pass) -> Result<Vec<f64>> {
        let limit = self.model.max_len().unwrap_or(usize::MAX);
        let mismatched = own.filter(|_| step.len() > 1).map(|at| {
            let before = &step[(at + step.len() - 1) % step.len()].example;
            before.after(step[at].example.prompt(), limit)
        });
        let (mismatched, mut total) = (Vec::from_iter(mismatched), 0.0);
        for batch in mismatched.chunks(SURVEY_BATCH) {
            let units = Vec::from_iter(batch.chunks(1));
            let of =
                |model: &CausalLm| model.log_probs_of(&units, pass).map(|all| sum(&all.concat()));
            total += of(&self.model)? - of(&self.reference.model)?;
        }
        Ok(vec![total, mismatched.len() as f64])
    }

    fn check(&self, Feedback { example, .. }: &Feedback) -> Result<()> {
        self.model.check(example).and_then(|()| self.reference.check(example))
    }

    fn prepare(&mut self, data: &[&Feedback], config: &TrainConfig) -> Result<()> {
        ensure!(
            config.examples_per_step() > 1,
            Config,
            "KTO compares the examples of a step with one another, so it needs a `.batch_size(..)` of at least 2"
        );
        self.model.prepare(&examples(data), config)
    }

    fn checksum(&self, feedback: &Feedback) -> u64 {
        checksum(of_examples(slice::from_ref(&feedback.example)), &[feedback.is_desirable.into()])
    }

    fn tokens(&self, feedback: &Feedback) -> usize {
        feedback.example.ids().len()
    }

    fn settings(&self) -> Vec<(&'static str, String)> {
        let KtoConfig { beta, desirable_weight, undesirable_weight } = self.config;
        let weights = format!("{desirable_weight} to {undesirable_weight}");
        vec![
            self.reference.setting(),
            ("beta", beta.to_string()),
            ("the weight of good to bad replies", weights),
        ]
    }

    fn outputs(&self, batch: &[&Feedback], pass: &Pass) -> Result<Tensor> {
        self.model.outputs(&examples(batch), pass)
    }
}
