//! Measures a model without training it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::metrics::MetricSums;
use super::{Evaluation, Event, Model, Trainer};
use crate::error::{Result, ensure};
use crate::nn::Pass;

impl Trainer {
    /// Evaluates without dropout or gradients. Of the settings, only the sizes of batches matter.
    pub fn evaluate<M: Model>(&self, model: &M, data: &[M::Example]) -> Result<Evaluation> {
        self.evaluate_with(model, data, |_| Ok(()))
    }

    /// Like [`evaluate`](Self::evaluate), with an [`Event::Evaluating`] after each batch.
    pub fn evaluate_with<M: Model>(
        &self,
        model: &M,
        data: &[M::Example],
        on_event: impl FnMut(Event) -> Result<()>,
    ) -> Result<Evaluation> {
        Ok(self.evaluate_each(model, data, on_event)?.0)
    }

    /// Also gives the examples' [outcomes](super::Loss::with_outcomes).
    pub(crate) fn evaluate_each<M: Model>(
        &self,
        model: &M,
        data: &[M::Example],
        on_event: impl FnMut(Event) -> Result<()>,
    ) -> Result<(Evaluation, Vec<Vec<f32>>)> {
        let mut all = self
            .cluster
            .together(|| self.cluster.exchange("evaluating", self.tally(model, data, on_event)?))?;
        let tokens = all.iter().map(|tally| tally.tokens).sum();
        ensure!(tokens > 0, Data, "the evaluation data has no supervised token");
        let correct = all.iter().map(|tally| tally.correct).sum::<Option<usize>>();
        let outcomes = Vec::from_iter(all.iter_mut().flat_map(|tally| tally.outcomes.drain(..)));
        let mut macro_f1 = macro_f1(&Vec::from_iter(all.iter().flat_map(|it| it.guesses.clone())));
        for (name, value) in model.summarize(data, &outcomes)? {
            match &*name {
                "macro_f1" => macro_f1 = Some(value),
                name => all[0].metrics.add(name, value, 1),
            }
        }
        let evaluation = Evaluation {
            loss: all.iter().map(|tally| tally.sum).sum::<f64>() / tokens as f64,
            accuracy: correct.map(|correct| correct as f64 / tokens as f64),
            metrics: MetricSums::means(all.iter().map(|tally| &tally.metrics))?,
            macro_f1,
            tokens,
            examples: data.len(),
        };
        Ok((evaluation, outcomes))
    }

    /// Of this rank's share. The events count as if the other ranks kept pace.
    fn tally<M: Model>(
        &self,
        model: &M,
        data: &[M::Example],
        mut on_event: impl FnMut(Event) -> Result<()>,
    ) -> Result<Tally> {
        self.config.validate()?;
        check_all(model, data, "the evaluation data")?;
        let share = self.cluster.share(data.iter().map(|example| model.tokens(example)));
        let pass = Pass::eval().in_parts_of(self.config.micro_batch_tokens);
        let (own, pass, mut done) = (&data[share.clone()], pass.for_part(0, false, &self.pool), 0);
        let pass = self.surveyed(model, &Vec::from_iter(data), share.clone(), pass)?;
        let mut tally = Tally { correct: Some(0), ..Tally::default() };
        for batch in own.chunks(self.config.batch_size.div_ceil(self.cluster.size())) {
            self.check_stop()?;
            let loss = model.loss(&Vec::from_iter(batch), &pass.starting_at(share.start + done))?;
            tally.sum += loss.value()?;
            ensure!(tally.sum.is_finite(), NonFinite, "the evaluation loss is {}", tally.sum);
            tally.tokens += loss.count;
            tally.correct = tally.correct.zip(loss.correct).map(|(so_far, more)| so_far + more);
            tally.guesses.extend(loss.guesses);
            tally.outcomes.extend(loss.outcomes);
            tally.metrics.add_all(&loss.metrics);
            done += batch.len();
            on_event(Event::Evaluating { done: done * data.len() / own.len(), total: data.len() })?;
        }
        Ok(tally)
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Tally {
    sum: f64,
    tokens: usize,
    correct: Option<usize>,
    guesses: Vec<(usize, usize)>,
    outcomes: Vec<Vec<f32>>,
    metrics: MetricSums,
}

fn macro_f1(guesses: &[(usize, usize)]) -> Option<f64> {
    // For each class: twice its right guesses, and its examples plus its guesses.
    let mut classes = BTreeMap::<usize, (f64, f64)>::new();
    for &(class, guess) in guesses {
        for counted in [class, guess] {
            let (right, all) = classes.entry(counted).or_default();
            (*right, *all) = (*right + f64::from(class == guess), *all + 1.0);
        }
    }
    let sum: f64 = classes.values().map(|(right, all)| right / all).sum();
    (!classes.is_empty()).then(|| sum / classes.len() as f64)
}

pub(super) fn check_all<M: Model>(model: &M, data: &[M::Example], name: &str) -> Result<()> {
    ensure!(!data.is_empty(), Data, "{name} has no examples");
    (1..).zip(data).try_for_each(|(number, example)| {
        model.check(example).map_err(|fault| fault.at(format_args!("example {number} of {name}")))
    })
}
