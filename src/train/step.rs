//! One optimizer step.

use std::borrow::Borrow;
use std::time::Instant;

use super::adamw::AdamW;
use super::gradients::Totals;
use super::trainer::trainable;
use super::{Model, Schedule, Step, TrainConfig, Trainer, pins};
use crate::engine::Floats;
use crate::engine::kernels::parallel;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::nn::backend_of;

/// What [`Model::check_gradients`] is given.
const TRIAL_EXAMPLES: usize = 64;

impl Trainer {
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
        let examples = Vec::from_iter(examples.iter().map(Borrow::borrow));
        self.cluster.clone().together(|| {
            let (total, parameters) = (self.length()?, trainable(model)?);
            if !self.optimizer.is_for(parameters.iter().map(|(_, var)| var)) {
                ensure!(
                    self.optimizer.updates() == 0,
                    Config,
                    "this trainer has trained another adapter; make a new one"
                );
                model.prepare(&examples, &self.config)?;
                self.begin(model, examples.iter().copied(), [None; 2])?;
            }
            self.take_step(model, &examples, total)
        })
    }

    /// Makes a fresh optimizer, once the gradients can be trusted and all ranks are alike.
    pub(super) fn begin<'a, M: Model<Example: 'a>>(
        &mut self,
        model: &M,
        first: impl IntoIterator<Item = &'a M::Example>,
        data: [Option<&[M::Example]>; 2],
    ) -> Result<()> {
        let parameters = trainable(model)?;
        model.check_gradients(&Vec::from_iter(first.into_iter().take(TRIAL_EXAMPLES)))?;
        if self.cluster.size() > 1 {
            let pins = pins::of(&self.config, model, data[0].unwrap_or_default(), data[1])?;
            self.cluster.check_alike(pins.for_ranks(model)?)?;
            self.cluster.share_adapter(model, &parameters)?;
        }
        self.optimizer = AdamW::new(&parameters)?;
        Ok(())
    }

    /// The steps of a run that is taken one [`step`](Self::step) at a time, if it can go on.
    fn length(&self) -> Result<usize> {
        self.config.validate()?;
        ensure!(
            !self.optimizer.is_undone(),
            Config,
            "this trainer stopped on a number that was not finite; make a new one"
        );
        let is_constant = self.config.schedule == Schedule::Constant;
        let total = self.config.steps.or(is_constant.then_some(usize::MAX)).ok_or_else(|| {
            error!(
                Config,
                "the schedule needs the length of the run: set `steps`, or use a constant schedule"
            )
        })?;
        ensure!(
            self.optimizer.updates() < total || is_constant,
            Config,
            "the schedule ended after {total} steps, so another would learn nothing"
        );
        Ok(total)
    }

    pub(super) fn take_step<M: Model>(
        &mut self,
        model: &M,
        examples: &[&M::Example],
        total: usize,
    ) -> Result<Step> {
        let started = Instant::now();
        let (parameters, backend, done) =
            (trainable(model)?, backend_of(model)?, self.optimizer.updates());
        let Totals { loss, count, metrics, gradients, squares } =
            match self.totals(model, examples, &parameters, &backend) {
                // Sampling stops at that, before there is a loss.
                Err(fault) if fault.kind() == ErrorKind::NonFinite => {
                    return Err(self.diverged(&format!("{fault} at step {}", done + 1)));
                }
                totals => totals?,
            };

        let (step, loss) = (done + 1, loss / count as f64);
        if !loss.is_finite() {
            return Err(self.diverged(&format!("the loss is {loss} at step {step}")));
        }
        if let Some(at) = squares.iter().position(|square| !square.is_finite()) {
            let what =
                format!("the gradient of `{}` is not finite at step {step}", parameters[at].0);
            return Err(self.diverged(&what));
        }
        let grad_norm = squares.iter().sum::<f64>().sqrt() / count as f64;
        let TrainConfig { max_grad_norm, schedule, lr, warmup, .. } = self.config;
        let clip =
            if max_grad_norm > 0.0 { (max_grad_norm / (grad_norm + 1e-6)).min(1.0) } else { 1.0 };

        let lr = schedule.rate(lr, warmup, done, total);
        self.optimizer.update(gradients, [clip / count as f64, lr], &self.config, &backend)?;
        // A GPU is not waited for again. There the next loss shows it, and the update is undone then.
        let are_finite = parallel::map(&parameters, |(_, var)| {
            !var.device().is_cpu()
                || Floats::of(var).iter().fold(true, |all, value| all & value.is_finite())
        });
        if let Some(at) = are_finite.iter().position(|is_finite| !is_finite) {
            let what = format!("the update of step {step} made `{}` not finite", parameters[at].0);
            return Err(self.diverged(&what));
        }
        Ok(Step { step, loss, grad_norm, lr, tokens: count, duration: started.elapsed(), metrics })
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
