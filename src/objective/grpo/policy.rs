//! Sampling completions, and rewarding them.

use std::collections::HashMap;
use std::iter::repeat_n;
use std::slice;
use std::sync::Arc;

use candle_core::{Device, Tensor};
use parking_lot::Mutex;

use super::config::GrpoConfig;
use super::group::{self, Group};
use crate::data::{Example, Problem};
use crate::engine::kernels::random::{derive, key_of};
use crate::error::Result;
use crate::generate::{Batch, GenerateConfig, Generated, Stop};
use crate::nn::Pass;
use crate::objective::checksum::of_examples;
use crate::objective::reference::Reference;
use crate::train::{Loss, Model, TrainConfig};
use crate::{CausalLm, Tokenizer, module_tree};

/// A language model that samples several completions of each [`Problem`], and learns from those
/// that get higher rewards than the others.
///
/// A step's metrics are the mean `reward`, its `reward_std` within a group, and `no_spread`: the
/// share of the groups whose rewards are all equal, and that teach nothing. `completion_tokens` is
/// the mean length, and `unfinished` the share of completions that were cut off. An evaluation
/// answers each problem once, greedily, and its loss is the negative of the reward.
#[derive(Debug)]
pub struct Grpo {
    /// The model that is trained.
    pub model: CausalLm,
    reference: Option<Reference>,
    tokenizer: Tokenizer,
    pub(crate) config: GrpoConfig,
    /// The number of a round of iterations, and its samples by their batch's place and problems.
    kept: Mutex<(usize, HashMap<u64, Arc<Rollout>>)>,
}

module_tree!(Grpo { model as "" }, |grpo| grpo.model.info());

/// The completions of a batch.
#[derive(Debug)]
struct Rollout {
    groups: Vec<Group>,
    judged: Vec<Judged>,
}

#[derive(Debug)]
struct Judged {
    generated: Generated,
    /// From each reward, and their weighted sum.
    parts: Vec<f64>,
    reward: f64,
}

impl Grpo {
    /// With a [KL term](GrpoConfig::beta), the reference is `model` as it is now.
    pub fn new(model: CausalLm, tokenizer: &Tokenizer, config: GrpoConfig) -> Result<Self> {
        config.validate()?;
        let reference = (config.beta > 0.0).then(|| Reference::new(&model)).transpose()?;
        Ok(Self { model, reference, tokenizer: tokenizer.clone(), config, kept: Mutex::default() })
    }

    /// The loss of completions that you have sampled yourself. A group remembers its first
    /// log-probabilities, to which any later loss of it is clipped.
    pub fn loss_of(&self, groups: &[Group], pass: &Pass) -> Result<Loss> {
        let reference = self.reference.as_ref().map(|reference| &reference.model);
        group::loss((&self.model, reference), &self.config, &Vec::from_iter(groups), pass)
    }

    /// So many completions of each problem, one problem after another.
    fn complete(
        &self,
        batch: &[&Problem],
        count: usize,
        config: GenerateConfig,
    ) -> Result<Vec<Judged>> {
        let problems = Vec::from_iter(batch.iter().flat_map(|&problem| repeat_n(problem, count)));
        let prompts = Vec::from_iter(problems.iter().map(|problem| problem.prompt().clone()));
        let (rewards, config) = (&self.config.rewards, config.max_tokens(self.config.max_tokens));
        let judge = |(generated, problem): (Result<Generated>, _)| {
            let generated = generated?;
            let parts =
                rewards.iter().map(|it| it.of(problem, &generated.text, generated.ids.len()));
            let parts = parts.collect::<Result<Vec<_>>>()?;
            let reward = rewards.iter().zip(&parts).map(|(it, part)| it.weight * part).sum();
            Ok(Judged { generated, parts, reward })
        };
        Batch::new(&self.model, &self.tokenizer, &prompts, &config)?
            .zip(problems)
            .map(judge)
            .collect()
    }

    /// A completion's random numbers depend on the step's `key` and on its place in the whole step.
    fn sample(&self, batch: &[&Problem], key: u64, first: usize) -> Result<Rollout> {
        let GrpoConfig { generations, temperature, .. } = self.config;
        let config = GenerateConfig::new().temperature(temperature).after(first * generations);
        let judged =
            self.complete(batch, generations, config.seed(derive(key, key_of("sampling"))))?;
        let limit = self.model.max_len().unwrap_or(usize::MAX);
        let group = |(problem, own): (&&Problem, &[Judged])| {
            let prompt = problem.prompt().ids();
            Group::new(own.iter().map(|Judged { generated, reward, .. }| {
                let ids =
                    generated.ids.iter().copied().chain(generated.end).take(limit - prompt.len());
                (Example::completion(prompt, &Vec::from_iter(ids)), *reward)
            }))
        };
        let groups =
            batch.iter().zip(judged.chunks(generations)).map(group).collect::<Result<_>>()?;
        Ok(Rollout { groups, judged })
    }

    fn with_metrics(&self, mut loss: Loss, judged: &[Judged]) -> Loss {
        let rewards = &self.config.rewards;
        for (at, reward) in rewards.iter().enumerate().filter(|_| rewards.len() > 1) {
            let is_shared = rewards.iter().filter(|other| other.name == reward.name).count() > 1;
            let number = if is_shared { format!("_{}", at + 1) } else { String::new() };
            let sum = judged.iter().map(|it| it.parts[at]).sum();
            loss = loss.with_metric(&format!("{}{number}_reward", reward.name), sum, judged.len());
        }
        judged.iter().fold(loss, |loss, Judged { generated, .. }| {
            loss.with_metric("completion_tokens", generated.ids.len() as f64, 1).with_metric(
                "unfinished",
                f64::from(generated.stop != Stop::EndOfText),
                1,
            )
        })
    }
}

fn examples<'a>(problems: &[&'a Problem]) -> Vec<&'a Example> {
    problems.iter().map(|problem| &problem.example).collect()
}

impl Model for Grpo {
    type Example = Problem;

    fn loss(&self, batch: &[&Problem], pass: &Pass) -> Result<Loss> {
        let Some((key, step, first)) = pass.place() else {
            let judged = self.complete(batch, 1, GenerateConfig::new())?;
            let (sum, count) = (judged.iter().map(|it| it.reward).sum::<f64>(), judged.len());
            let loss = Loss::new(Tensor::new(-sum, &Device::Cpu)?, count);
            return Ok(self.with_metrics(loss.with_metric("reward", sum, count), &judged));
        };
        let (iterations, mut kept) = (self.config.iterations, self.kept.lock());
        if kept.0 != step / iterations {
            *kept = (step / iterations, HashMap::new());
        }
        let name = batch.iter().fold(first as u64, |sum, it| derive(sum, self.checksum(it)));
        let rollout = match kept.1.get(&name).filter(|_| !step.is_multiple_of(iterations)) {
            Some(rollout) => rollout.clone(),
            None => Arc::new(self.sample(batch, key, first)?),
        };
        kept.1.insert(name, rollout.clone());
        Ok(self.with_metrics(self.loss_of(&rollout.groups, pass)?, &rollout.judged))
    }

    fn steps_per_sample(&self) -> Option<usize> {
        Some(self.config.iterations)
    }

    fn check(&self, problem: &Problem) -> Result<()> {
        let example = &problem.example;
        self.model.check(example)?;
        self.reference.iter().try_for_each(|reference| reference.check(example))?;
        let mut rewards = self.config.rewards.iter();
        rewards
            .try_for_each(|reward| (reward.check)(problem))
            .map_err(|fault| example.locate(fault))
    }

    fn prepare(&mut self, data: &[&Problem], config: &TrainConfig) -> Result<()> {
        self.model.prepare(&examples(data), config)
    }

    fn checksum(&self, problem: &Problem) -> u64 {
        let row = serde_json::json!([problem.row(), problem.answer()]).to_string();
        derive(of_examples(slice::from_ref(&problem.example)), key_of(&row))
    }

    fn tokens(&self, problem: &Problem) -> usize {
        problem.example.ids().len()
    }

    fn settings(&self) -> Vec<(&'static str, String)> {
        self.config
            .settings()
            .into_iter()
            .chain(self.reference.iter().map(Reference::setting))
            .collect()
    }

    fn outputs(&self, batch: &[&Problem], pass: &Pass) -> Result<Tensor> {
        self.model.outputs(&examples(batch), pass)
    }
}
