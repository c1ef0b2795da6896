//! The loop over steps.

use std::time::Duration;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::adamw::AdamW;
use super::evaluate::check_all;
use super::step::trainable;
use super::{Evaluation, Model, Step, TrainConfig, Trainer};
use crate::error::{ErrorKind, Result, ensure};
use crate::kernels::random::{derive, key_of};
use crate::nn::Pass;

/// Something that happened during a run.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The settings and the data have passed their checks.
    #[non_exhaustive]
    Started {
        /// The length of the run.
        steps: usize,
    },
    /// An optimizer step was taken.
    Stepped(Step),
    /// An evaluation is under way.
    #[non_exhaustive]
    Evaluating {
        /// The examples so far.
        done: usize,
        /// All its examples.
        examples: usize,
    },
    /// An evaluation is complete.
    #[non_exhaustive]
    Evaluated {
        /// The steps taken before it.
        step: usize,
        /// Its result.
        evaluation: Evaluation,
    },
}

/// The outcome of a run.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// The optimizer steps taken.
    pub steps: usize,
    /// The mean training loss over the run's supervised tokens.
    pub loss: f64,
    /// The time spent in steps, without evaluations and event handlers.
    pub duration: Duration,
    /// The evaluation before the first step, if there was data for one.
    pub before: Option<Evaluation>,
    /// The evaluation after the last step.
    pub after: Option<Evaluation>,
}

impl Trainer {
    /// Trains the model's adapter on `data`, with a fresh optimizer and schedule.
    ///
    /// # Errors
    ///
    /// Settings and examples are checked before the first step. After that, as [`step`](Self::step).
    pub fn fit<M: Model>(&mut self, model: &mut M, data: &[M::Example]) -> Result<Summary> {
        self.fit_with(model, data, None, |_, _| Ok(()))
    }

    /// Like [`fit`](Self::fit), with evaluation and events. `on_event` also gets the model, to
    /// save or sample from; an error from it ends the run.
    pub fn fit_with<M: Model>(
        &mut self,
        model: &mut M,
        data: &[M::Example],
        eval_data: Option<&[M::Example]>,
        mut on_event: impl FnMut(Event, &M) -> Result<()>,
    ) -> Result<Summary> {
        let (model, config) = (&*model, self.config.clone());
        config.validate()?;
        trainable(model)?;
        check_all(model, data, "the training data")?;
        eval_data.map(|data| check_all(model, data, "the evaluation data")).transpose()?;
        ensure!(
            eval_data.is_some() || config.eval_every.is_none(),
            Config,
            "evaluating during the run needs evaluation data"
        );
        let per_step = config.batch_size.saturating_mul(config.grad_accum);
        let steps =
            config.steps.unwrap_or(data.len().div_ceil(per_step).saturating_mul(config.epochs));
        ensure!(
            config.warmup <= steps,
            Config,
            "the warm-up of {} steps is longer than the run of {steps}",
            config.warmup
        );

        ensure!(
            config.warmup == 0 || steps > 1,
            Config,
            "a warm-up starts at a rate of 0, so a run of one step would learn nothing"
        );

        self.optimizer = AdamW::default();
        on_event(Event::Started { steps }, model)?;
        let before = self.evaluate_during(model, eval_data, &mut on_event)?;
        let mut summary = Summary { steps, before, ..Summary::default() };
        let (mut tokens, mut last) = (0, &data[0]);
        for indices in order(data.len(), per_step, &config).take(steps) {
            let examples: Vec<_> = indices.into_iter().map(|index| &data[index]).collect();
            let step = self.take_step(model, &examples, steps)?;
            summary.loss += step.loss * step.tokens as f64;
            summary.duration += step.duration;
            (tokens, last) = (tokens + step.tokens, examples[0]);
            on_event(Event::Stepped(step), model)?;
            if step.step == steps || config.eval_every.is_some_and(|every| step.step % every == 0) {
                summary.after = self.evaluate_during(model, eval_data, &mut on_event)?;
            }
        }
        // No step follows the last to find out that its update was ruinous.
        if eval_data.is_none() && !model.loss(&[last], &Pass::eval())?.value()?.is_finite() {
            return Err(self.diverged("the loss is not finite after the last step"));
        }
        summary.loss /= tokens as f64;
        Ok(summary)
    }

    fn evaluate_during<M: Model>(
        &mut self,
        model: &M,
        data: Option<&[M::Example]>,
        on_event: &mut impl FnMut(Event, &M) -> Result<()>,
    ) -> Result<Option<Evaluation>> {
        let Some(data) = data else { return Ok(None) };
        let step = self.optimizer.updates();
        match self.evaluate_with(model, data, |event| on_event(event, model)) {
            Ok(evaluation) => {
                on_event(Event::Evaluated { step, evaluation }, model).map(|()| Some(evaluation))
            }
            Err(fault) if fault.kind() == ErrorKind::NonFinite => {
                Err(self.diverged(&format!("{fault} after step {step}")))
            }
            Err(fault) => Err(fault),
        }
    }
}

/// The examples of each step, epoch after epoch. An epoch's order depends only on the seed and
/// its number, and its last step may be short.
fn order(len: usize, per_step: usize, config: &TrainConfig) -> impl Iterator<Item = Vec<usize>> {
    (0..).flat_map(move |epoch| {
        let mut indices: Vec<_> = (0..len).collect();
        if config.shuffle {
            indices.shuffle(&mut ChaCha8Rng::seed_from_u64(derive(
                derive(config.seed, key_of("order")),
                epoch,
            )));
        }
        (0..len)
            .step_by(per_step)
            .map(move |start| indices[start..].iter().take(per_step).copied().collect())
    })
}
