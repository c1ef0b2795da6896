//! How far a run has come. With the adapter and the optimizer, this is all that resuming needs:
//! the schedule, the order of the data and the dropout are functions of the step.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Evaluation, Step, Summary};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Progress {
    pub step: usize,
    /// The sum of the losses of so many supervised tokens.
    loss: f64,
    tokens: usize,
    duration: Duration,
    before: Option<Evaluation>,
    /// These two come with their steps.
    latest: Option<(usize, Evaluation)>,
    pub best: Option<(usize, Evaluation)>,
    /// The evaluations since the best.
    pub stale: usize,
    /// The loss of the first step, and without evaluation data that of its examples at the end.
    pub first_step: Option<f64>,
    pub first_step_after: Option<f64>,
}

impl Progress {
    pub fn add_step(&mut self, step: &Step) {
        self.step = step.step;
        if step.step == 1 {
            self.first_step = Some(step.loss);
        }
        self.loss += step.loss * step.tokens as f64;
        // A checkpoint may have any numbers in these.
        self.tokens = self.tokens.saturating_add(step.tokens);
        self.duration = self.duration.saturating_add(step.duration);
    }

    /// Returns whether it is a new best. The untrained adapter is no candidate.
    pub fn add_evaluation(&mut self, evaluation: Evaluation, keeps_best: bool) -> bool {
        self.latest = Some((self.step, evaluation));
        if self.step == 0 {
            self.before = Some(evaluation);
        } else if keeps_best && self.best.is_none_or(|(_, best)| evaluation.loss < best.loss) {
            (self.best, self.stale) = (self.latest, 0);
            return true;
        } else if keeps_best {
            self.stale = self.stale.saturating_add(1);
        }
        false
    }

    pub fn is_evaluated(&self) -> bool {
        self.latest.is_some_and(|(step, _)| step == self.step)
    }

    /// For a run that was to take `steps`.
    pub fn summary(&self, steps: usize) -> Summary {
        Summary {
            steps: self.step,
            loss: self.loss / self.tokens as f64,
            duration: self.duration,
            before: self.before,
            after: self.best.or(self.latest).map(|(_, evaluation)| evaluation),
            best_step: self.best.map(|(step, _)| step),
            stopped_early: self.step < steps,
            first_step_losses: self.first_step.zip(self.first_step_after),
        }
    }
}
