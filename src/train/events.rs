//! What a run reports while it lasts, and at its end.

use std::time::Duration;

use super::{Evaluation, Step};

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

    /// Whether the run ended worse than it began, by those [losses](Self::losses).
    pub fn got_worse(&self) -> Option<bool> {
        // A step's loss differs from an evaluation's by rounding and dropout even where nothing was learned.
        let margin = |before: f64| if self.before.is_some() { 0.0 } else { 0.01 * before + 1e-4 };
        self.losses().map(|(before, after)| after > before + margin(before))
    }
}
