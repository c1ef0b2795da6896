//! What a run reports while it lasts, and at its end.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Metrics;

/// Something that happened during a run.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The settings and the data have passed their checks.
    #[non_exhaustive]
    Started {
        /// The length of the run.
        steps: usize,
        /// The steps that a resumed run has behind it.
        done: usize,
    },
    /// An optimizer step was taken.
    Stepped(Step),
    /// An evaluation is under way.
    #[non_exhaustive]
    Evaluating {
        /// The examples so far.
        done: usize,
        /// All its examples.
        total: usize,
    },
    /// An evaluation is complete.
    #[non_exhaustive]
    Evaluated {
        /// The steps taken before it.
        step: usize,
        /// Its result.
        evaluation: Evaluation,
    },
    /// A checkpoint is complete.
    #[non_exhaustive]
    Saved {
        /// The steps that it holds.
        step: usize,
    },
}

/// What one optimizer step did.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// The steps so far, this one included.
    pub step: usize,
    /// The mean loss over the step's supervised tokens, before the update.
    pub loss: f64,
    /// The norm of all gradients together, before clipping.
    pub grad_norm: f64,
    /// The learning rate that was used.
    pub lr: f64,
    /// The number of supervised tokens.
    pub tokens: usize,
    /// The time that the step took.
    pub duration: Duration,
    /// The model's own metrics, before the update.
    pub metrics: Metrics,
}

/// How well a model does on some data.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean over all supervised tokens, or a classifier's examples; not a mean of batches' means.
    pub loss: f64,
    /// The share of them that were the model's first guess, if it counts them.
    pub accuracy: Option<f64>,
    /// For a classifier, the mean F1 of the classes that occur or were guessed.
    pub macro_f1: Option<f64>,
    /// The number of supervised tokens. A classifier has one per example.
    pub tokens: usize,
    /// The number of examples.
    pub examples: usize,
    /// The model's own metrics.
    #[serde(default, skip_serializing_if = "Metrics::is_empty")]
    pub metrics: Metrics,
}

impl Evaluation {
    /// `e` to the power of the loss.
    pub fn perplexity(&self) -> f64 {
        self.loss.exp()
    }

    /// For labels, tags, scores and retrieval: the figure that says most, with its name. Higher is better.
    pub fn main_figure(&self) -> Option<(&'static str, f64)> {
        let own = ["f1", "mrr", "average_precision", "spearman"];
        let own = own.into_iter().find_map(|name| Some((name, self.metrics.get(name)?)));
        own.or(self.macro_f1.and(self.accuracy).map(|accuracy| ("accuracy", accuracy)))
    }

    /// The loss and all other figures that it has, by name.
    pub fn figures(&self) -> impl Iterator<Item = (&'static str, f64)> + use<> {
        let own =
            [("loss", Some(self.loss)), ("accuracy", self.accuracy), ("macro_f1", self.macro_f1)];
        own.into_iter().filter_map(|(name, value)| Some((name, value?))).chain(self.metrics.iter())
    }
}

/// The outcome of a run.
#[derive(Clone, Debug, PartialEq)]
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
    /// The evaluation of the adapter that the run left.
    pub after: Option<Evaluation>,
    /// The step that this adapter is from, where the [best](super::TrainConfig::keep_best) is kept.
    pub best_step: Option<usize>,
    /// Whether [early stopping](super::TrainConfig::early_stopping) ended the run.
    pub stopped_early: bool,
    pub(super) first_step_losses: Option<(f64, f64)>,
}

impl Summary {
    /// The loss before and after the run: the evaluation loss, or without evaluation data that of the
    /// first step's examples. A run that an earlier release finished may have neither.
    pub fn losses(&self) -> Option<(f64, f64)> {
        let held_out = self.before.zip(self.after).map(|(before, after)| (before.loss, after.loss));
        held_out.or(self.first_step_losses)
    }

    /// Whether the run ended worse than it began, by those [losses](Self::losses). A model that has
    /// become surer of itself has not, if its [main figure](Evaluation::main_figure) has risen.
    pub fn got_worse(&self) -> Option<bool> {
        let [before, after] = [self.before, self.after].map(|it| it?.main_figure());
        if before.zip(after).is_some_and(|(before, after)| after.1 > before.1) {
            return Some(false);
        }
        // A step's loss differs from an evaluation's by rounding and dropout even where nothing was learned.
        let margin = |before: f64| if self.before.is_some() { 0.0 } else { 0.01 * before + 1e-4 };
        self.losses().map(|(before, after)| after > before + margin(before))
    }
}
