//! The trainer's state. Other files give it its steps, its loop and its evaluation.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::Var;

use super::adamw::AdamW;
use super::{Cluster, Model, TrainConfig};
use crate::engine::kernels::Pool;
use crate::error::{Result, ensure};
use crate::lora;
use crate::nn::{ModuleTree, Pass, for_each_weight};

/// Trains the adapter of any [`Model`].
///
/// The same settings, data and starting adapter give the same result, bit for bit, at any number
/// of threads on one kind of CPU. Another number of [ranks](Cluster) changes it only by rounding.
pub struct Trainer {
    pub(crate) config: TrainConfig,
    pub(super) optimizer: AdamW,
    pub(super) pool: Pool,
    pub(super) cluster: Cluster,
    stop: Arc<AtomicBool>,
}

impl Trainer {
    /// A trainer that has taken no step. The settings are checked when it is first used.
    pub fn new(config: TrainConfig) -> Self {
        Self {
            config,
            optimizer: AdamW::default(),
            pool: Pool::default(),
            cluster: Cluster::default(),
            stop: Arc::default(),
        }
    }

    /// Shares steps and evaluations with the other ranks of `cluster`.
    #[must_use]
    pub fn across(self, cluster: &Cluster) -> Self {
        Self { cluster: cluster.clone(), ..self }
    }

    /// Once `flag` is set, as by a signal handler, training and evaluating end before their next
    /// batch with [`Interrupted`](crate::ErrorKind::Interrupted). A step that is cut short changes
    /// nothing, and a run with a [folder](super::FitOptions::folder) first writes a checkpoint.
    #[must_use]
    pub fn stop_on(self, flag: Arc<AtomicBool>) -> Self {
        Self { stop: flag, ..self }
    }

    /// `pass` with the model's survey of a step, of which this rank has the `own` examples.
    pub(super) fn surveyed<M: Model>(
        &self,
        model: &M,
        step: &[&M::Example],
        own: Range<usize>,
        pass: Pass,
    ) -> Result<Pass> {
        let own = model.survey(step, own, &pass.untracked())?;
        if own.is_empty() {
            return Ok(pass);
        }
        // As bits, since they may be NaN.
        let all = self
            .cluster
            .exchange("surveying", Vec::from_iter(own.iter().map(|it| it.to_bits())))?;
        let sum = |at| all.iter().filter_map(|own| own.get(at).copied().map(f64::from_bits)).sum();
        let survey = model.conclude(step, (0..own.len()).map(sum).collect(), &pass)?;
        Ok(pass.with_survey(survey))
    }

    pub(super) fn check_stop(&self) -> Result<()> {
        ensure!(!self.stop.load(Ordering::Relaxed), Interrupted, "the trainer was asked to stop");
        Ok(())
    }
}

/// The adapter's tensors, if it is in a state to be trained.
pub(super) fn trainable(model: &impl ModuleTree) -> Result<Vec<(String, Var)>> {
    for_each_weight(model, |path, weight| {
        let live = weight.adapter.as_ref().is_none_or(|adapter| adapter.is_live());
        ensure!(
            live,
            Config,
            "the adapter on `{path}` is merged or switched off, so it cannot be trained"
        );
        Ok(())
    })?;
    let parameters = lora::parameters(model)?;
    ensure!(
        !parameters.is_empty(),
        Config,
        "the model has nothing to train; inject or load an adapter first"
    );
    Ok(parameters)
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer")
            .field("config", &self.config)
            .field("steps", &self.optimizer.updates())
            .finish()
    }
}
