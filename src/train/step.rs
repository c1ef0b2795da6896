//! The trainer and its single step.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use candle_core::Var;

use super::adamw::AdamW;
use super::{Model, Schedule, TrainConfig};
use crate::error::{Error, Result, ensure, error};
use crate::kernels::{Pool, parallel};
use crate::lora;
use crate::nn::{ModuleTree, Pass, for_each_weight};
use crate::ops::{Floats, Gradients};
use crate::wording::some_of;

/// What [`Model::check_gradients`] is given.
pub(super) const TRIAL_EXAMPLES: usize = 2;

/// Trains the adapter of any [`Model`].
///
/// The same settings, data and starting adapter give the same result, bit for bit, at any number
/// of threads on one kind of CPU.
pub struct Trainer {
    pub(super) config: TrainConfig,
    pub(super) optimizer: AdamW,
    pub(super) pool: Pool,
    stop: Arc<AtomicBool>,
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
    /// The rate that was used.
    pub learning_rate: f64,
    /// The number of supervised tokens.
    pub tokens: usize,
    /// The time that the step took.
    pub duration: Duration,
}

/// The sums over a step's batches.
struct Totals {
    loss: f64,
    count: usize,
    gradients: Vec<Vec<f32>>,
}

impl Trainer {
    /// A trainer that has taken no step. The settings are checked when it is first used.
    pub fn new(config: TrainConfig) -> Self {
        Self { config, optimizer: AdamW::default(), pool: Pool::default(), stop: Arc::default() }
    }

    /// Once `flag` is set, as by a signal handler, training and evaluating end before their next
    /// batch with [`Interrupted`](crate::ErrorKind::Interrupted). A step that is cut short changes
    /// nothing, and [`fit_in`](Self::fit_in) first writes a checkpoint.
    #[must_use]
    pub fn stop_on(self, flag: Arc<AtomicBool>) -> Self {
        Self { stop: flag, ..self }
    }

    pub(super) fn check_stop(&self) -> Result<()> {
        ensure!(!self.stop.load(Ordering::Relaxed), Interrupted, "the trainer was asked to stop");
        Ok(())
    }

    /// Takes one optimizer step on all of `examples`, [`batch_size`](TrainConfig::batch_size) at a
    /// time. A schedule that decays needs [`steps`](TrainConfig::steps) to know where it ends.
    ///
    /// ```no_run
    /// # use candle_tune::{CausalLm, data::Example, train::{TrainConfig, Trainer}};
    /// # fn run(mut model: CausalLm, data: &[Example]) -> candle_tune::Result<()> {
    /// let mut trainer = Trainer::new(TrainConfig::new().steps(100));
    /// for batch in data.chunks(8).cycle().take(100) {
    ///     println!("{}", trainer.step(&mut model, batch)?.loss);
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the loss or a gradient is not finite, the error is
    /// [`NonFinite`](crate::ErrorKind::NonFinite) and the model goes back to the last adapter that
    /// gave finite ones. The optimizer's state cannot go back, so going on takes a new trainer.
    /// A trainable tensor that gets no gradient is an error too.
    pub fn step<M: Model>(
        &mut self,
        model: &mut M,
        examples: &[impl Borrow<M::Example>],
    ) -> Result<Step> {
        self.config.validate()?;
        ensure!(
            !self.optimizer.is_undone(),
            Config,
            "this trainer stopped on a number that was not finite; make a new one"
        );
        let total = self
            .config
            .steps
            .or((self.config.schedule == Schedule::Constant).then_some(usize::MAX));
        let total = total.ok_or_else(|| {
            error!(
                Config,
                "the schedule needs the length of the run: set `steps`, or use a constant schedule"
            )
        })?;
        ensure!(
            self.optimizer.updates() < total || self.config.schedule == Schedule::Constant,
            Config,
            "the schedule ended after {total} steps, so another would learn nothing"
        );
        self.take_step(model, &examples.iter().map(Borrow::borrow).collect::<Vec<_>>(), total)
    }

    pub(super) fn take_step<M: Model>(
        &mut self,
        model: &M,
        examples: &[&M::Example],
        total: usize,
    ) -> Result<Step> {
        let started = Instant::now();
        let parameters = trainable(model)?;
        let vars = parameters.iter().map(|(_, var)| var);
        if !self.optimizer.is_for(vars) {
            ensure!(
                self.optimizer.updates() == 0,
                Config,
                "this trainer has trained another adapter; make a new one"
            );
            model.check_gradients(&examples[..examples.len().min(TRIAL_EXAMPLES)])?;
            self.optimizer = AdamW::new(&parameters);
        }
        let done = self.optimizer.updates();
        let Totals { loss, count, gradients } = self.accumulate(model, examples, &parameters)?;

        let loss = loss / count as f64;
        if !loss.is_finite() {
            return Err(self.diverged(&format!("the loss is {loss} at step {}", done + 1)));
        }
        let squares = parallel::map(&gradients, |values| squares(values));
        if let Some(at) = squares.iter().position(|square| !square.is_finite()) {
            return Err(self.diverged(&format!(
                "the gradient of `{}` is not finite at step {}",
                parameters[at].0,
                done + 1
            )));
        }
        let grad_norm = squares.iter().sum::<f64>().sqrt() / count as f64;
        let TrainConfig { max_grad_norm, schedule, learning_rate, warmup, .. } = self.config;
        let clip =
            if max_grad_norm > 0.0 { (max_grad_norm / (grad_norm + 1e-6)).min(1.0) } else { 1.0 };

        let learning_rate = schedule.rate(learning_rate, warmup, done, total);
        self.optimizer.update(gradients, clip / count as f64, learning_rate, &self.config)?;
        let are_finite = parallel::map(&parameters, |(_, var)| {
            Floats::of(var).iter().fold(true, |all, value| all & value.is_finite())
        });
        if let Some(((name, _), _)) = parameters.iter().zip(are_finite).find(|(_, finite)| !finite)
        {
            return Err(
                self.diverged(&format!("the update of step {} made `{name}` not finite", done + 1))
            );
        }
        Ok(Step {
            step: done + 1,
            loss,
            grad_norm,
            learning_rate,
            tokens: count,
            duration: started.elapsed(),
        })
    }

    fn accumulate<M: Model>(
        &self,
        model: &M,
        examples: &[&M::Example],
        parameters: &[(String, Var)],
    ) -> Result<Totals> {
        let TrainConfig { seed, batch_size, gradient_checkpointing, .. } = self.config;
        let (mut total, mut count, mut sums) = (0.0, 0, Gradients::default());
        for (index, batch) in examples.chunks(batch_size).enumerate() {
            self.check_stop()?;
            let pass = Pass::train(seed, self.optimizer.updates()).for_part(
                index * batch_size,
                gradient_checkpointing,
                &self.pool,
            );
            let loss = model.loss(batch, &pass)?;
            if loss.count == 0 {
                continue;
            }
            total += loss.value()?;
            count += loss.count;
            sums = pass.collector().backward(
                &loss.sum,
                parameters.iter().map(|(_, var)| var),
                sums,
            )?;
        }
        ensure!(count > 0, Data, "the step's examples have no supervised token to learn from");
        let (mut gradients, mut missing) = (Vec::new(), Vec::new());
        for (name, var) in parameters {
            match sums.remove(var) {
                Some(gradient) => gradients.push(gradient),
                None => missing.push(name),
            }
        }
        ensure!(
            missing.is_empty(),
            Model,
            "no gradient reached {}. Either the loss does not use these layers, or an op after them cuts the graph, as `detach` \
             and candle's fused norms, softmax and RoPE do",
            some_of(missing, ", ")
        );
        Ok(Totals { loss: total, count, gradients })
    }

    /// Goes back to the best adapter or the last good one, and says so.
    pub(super) fn diverged(&mut self, what: &str) -> Error {
        let kept = match (self.optimizer.undo(), self.optimizer.go_back_to_best()) {
            (Err(fault), _) | (_, Err(fault)) => return fault,
            (_, Ok(Some(best))) => format!("the best adapter, from step {best}; try"),
            (Ok(0), _) => "the adapter that it started with; check the data, or try".into(),
            (Ok(good), _) => format!("the last good adapter, from step {good}; try"),
        };
        error!(NonFinite, "{what}. The model keeps {kept} a lower learning rate")
    }
}

/// The sum of the squares, in parts that the compiler can take side by side.
fn squares(values: &[f32]) -> f64 {
    let mut parts = [0.0; 8];
    for chunk in values.chunks(parts.len()) {
        parts.iter_mut().zip(chunk).for_each(|(part, &value)| *part += f64::from(value).powi(2));
    }
    parts.iter().sum()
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
