//! Giving each text one label, several, or a number.

use std::collections::BTreeMap;
use std::ops::Range;

use candle_core::Tensor;

use super::checksum::checksum;
use crate::Classifier;
use crate::data::{ProblemType, Target, TextExample};
use crate::engine::kernels::random::key_of;
use crate::engine::kernels::vector;
use crate::engine::row_losses;
use crate::error::Result;
use crate::nn::Pass;
use crate::score::correlation::{average_precision, pearson, reciprocal_rank, spearman};
use crate::score::{Breakdown, Decision};
use crate::train::{Loss, Model};

/// With several labels to a text: the probability from which it has one, and that below which a
/// label is no candidate for any threshold.
const CUT: f32 = 0.5;
const UNLIKELY: f32 = 0.1;

impl Classifier {
    fn targets<'a>(
        &self,
        examples: impl IntoIterator<Item = &'a TextExample>,
    ) -> Result<Vec<Target>> {
        examples.into_iter().map(|example| example.target(self.labels())).collect()
    }

    /// The summed loss of a batch. Each example's is a mean over its outputs, as in transformers.
    fn summed(&self, logits: &Tensor, targets: &[Target], factor: f64) -> Result<Tensor> {
        let (problem, outputs) = (self.labels().problem_type(), self.labels().len());
        if problem == ProblemType::SingleLabel && self.class_weights.is_empty() {
            // The host would have to wait for the device.
            let classes = targets.iter().flat_map(Target::classes).map(|class| class as u32);
            let classes = Tensor::from_iter(classes, logits.device())?;
            return Ok(row_losses(logits, &classes.unsqueeze(1)?)?.sum_all()?);
        }
        let mut slopes = logits.flatten_all()?.to_vec1::<f32>()?;
        let rows = slopes.chunks_mut(outputs).zip(targets);
        let sum: f64 =
            rows.map(|(row, target)| problem.loss(row, target, &self.class_weights)).sum();
        let factor =
            if problem == ProblemType::SingleLabel { factor } else { 1.0 / outputs as f64 };
        // Zero, with the gradient that the loss has.
        let change = ((logits - logits.detach())?
            * Tensor::from_vec(slopes, logits.shape(), logits.device())?)?;
        Ok(change.sum_all()?.affine(factor, factor * sum)?)
    }

    /// From each example's logits. A model that gives numbers has none.
    pub(crate) fn breakdown(
        &self,
        data: &[TextExample],
        logits: &[Vec<f32>],
    ) -> Result<Option<Breakdown>> {
        let (labels, mut decisions) = (self.labels(), Vec::new());
        let problem = labels.problem_type();
        if problem.is_numeric() {
            return Ok(None);
        }
        for (target, mut scores) in self.targets(data)?.into_iter().zip(logits.iter().cloned()) {
            let best = vector::argmax(&scores);
            problem.activate(&mut scores);
            match target {
                Target::Class(class) => decisions
                    .push(Decision { truth: Some(class), guess: Some((best, scores[best])) }),
                _ => decisions.extend(scores.into_iter().enumerate().filter_map(
                    |guess @ (label, chance)| {
                        let (truth, guess) = (
                            (target.value(label) > CUT).then_some(label),
                            (chance >= UNLIKELY).then_some(guess),
                        );
                        (truth.is_some() || guess.is_some()).then_some(Decision { truth, guess })
                    },
                )),
            }
        }
        let least = if problem == ProblemType::MultiLabel { CUT } else { 0.0 };
        Ok(Some(Breakdown::new(labels, &decisions, least)))
    }
}

impl Model for Classifier {
    type Example = TextExample;

    fn loss(&self, batch: &[&TextExample], pass: &Pass) -> Result<Loss> {
        let (targets, logits) = (self.targets(batch.iter().copied())?, self.logits(batch, pass)?);
        let survey = match pass.survey().filter(|sums| !sums.is_empty()) {
            Some(sums) => sums.into(),
            None => self.survey(batch, 0..batch.len(), pass)?,
        };
        let factor = if let [weight, count] = survey[..] { count / weight } else { 1.0 };
        let loss = Loss::new(self.summed(&logits, &targets, factor)?, batch.len());
        if pass.is_training() {
            return Ok(loss);
        }
        let rows = logits.to_vec2::<f32>()?;
        let both = targets.iter().zip(&rows);
        let loss = match self.labels().problem_type() {
            ProblemType::SingleLabel => {
                let classes = targets.iter().flat_map(Target::classes);
                loss.with_guesses(classes.zip(rows.iter().map(|row| vector::argmax(row))).collect())
            }
            ProblemType::MultiLabel => {
                let is_right = |(target, row): &(&Target, &Vec<f32>)| {
                    target.classes().eq((0..row.len()).filter(|&label| row[label] >= 0.0))
                };
                loss.with_correct(both.filter(is_right).count())
            }
            _ => loss,
        };
        Ok(loss.with_outcomes(rows))
    }

    /// With class weights, a step's loss is divided by their sum, as in PyTorch.
    fn survey(&self, step: &[&TextExample], own: Range<usize>, _: &Pass) -> Result<Vec<f64>> {
        if self.class_weights.is_empty() || self.labels().problem_type() != ProblemType::SingleLabel
        {
            return Ok(Vec::new());
        }
        let targets = self.targets(step[own].iter().copied())?;
        let weights =
            targets.iter().flat_map(Target::classes).map(|class| self.class_weights[class]);
        Ok(vec![weights.map(f64::from).sum(), targets.len() as f64])
    }

    fn summarize(&self, data: &[TextExample], logits: &[Vec<f32>]) -> Result<Vec<(String, f64)>> {
        let (problem, mut all) = (self.labels().problem_type(), Vec::new());
        if problem == ProblemType::MultiLabel {
            for breakdown in self.breakdown(data, logits)?.iter() {
                all.extend([("f1", breakdown.overall.f1), ("macro_f1", breakdown.macro_f1())]);
            }
        } else if problem.is_numeric() && self.labels().len() == 1 {
            let targets = self.targets(data)?;
            let pairs =
                logits.iter().zip(&targets).map(|(own, it)| (own[0].into(), it.value(0).into()));
            let pairs: Vec<(f64, f64)> = pairs.collect();
            if pairs.iter().all(|pair| [0.0, 1.0].contains(&pair.1)) {
                let mut queries = BTreeMap::<_, Vec<_>>::new();
                for (query, &pair) in
                    data.iter().zip(&pairs).filter_map(|(it, pair)| Some((it.query?, pair)))
                {
                    queries.entry(query).or_default().push(pair);
                }
                let ranks = Vec::from_iter(queries.values().filter_map(|own| reciprocal_rank(own)));
                let mrr = ranks.iter().sum::<f64>() / ranks.len() as f64;
                all.extend([("average_precision", average_precision(&pairs)), ("mrr", mrr)]);
            } else {
                all.extend([("pearson", pearson(&pairs)), ("spearman", spearman(&pairs))]);
            }
        }
        Ok(all.into_iter().map(|(name, value)| (name.into(), value)).collect())
    }

    fn checksum(&self, example: &TextExample) -> u64 {
        let key = key_of(example.label().unwrap_or_default());
        checksum(checksum(key, example.ids()), example.types())
    }

    fn tokens(&self, example: &TextExample) -> usize {
        example.ids().len()
    }

    fn settings(&self) -> Vec<(&'static str, String)> {
        vec![("the class weights", format!("{:?}", self.class_weights))]
    }

    fn outputs(&self, batch: &[&TextExample], pass: &Pass) -> Result<Tensor> {
        self.logits(batch, pass)
    }

    fn check(&self, example: &TextExample) -> Result<()> {
        self.check_example(example).and_then(|()| example.target(self.labels()).map(drop))
    }
}
