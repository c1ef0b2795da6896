//! The loop over steps.

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::evaluate::check_all;
use super::pins;
use super::progress::Progress;
use super::trainer::trainable;
use super::{Event, FitOptions, Loss, Model, RunFolder, Summary, TrainConfig, Trainer};
use crate::engine::kernels::Pool;
use crate::engine::kernels::random::{derive, key_of};
use crate::error::{ErrorKind, Result, ensure, error};
use crate::nn::Pass;

impl Trainer {
    /// Trains the model's adapter on `data`, with a fresh optimizer and schedule.
    ///
    /// # Errors
    ///
    /// Settings and examples are checked before the first step. After that, as [`step`](Self::step).
    pub fn fit<M: Model>(&mut self, model: &mut M, data: &[M::Example]) -> Result<Summary> {
        self.fit_with(model, data, FitOptions::new())
    }

    /// Like [`fit`](Self::fit), with evaluation, checkpoints or events.
    ///
    /// # Errors
    ///
    /// Resuming with other settings, other data or another base model is an error that names them.
    pub fn fit_with<M: Model>(
        &mut self,
        model: &mut M,
        data: &[M::Example],
        mut options: FitOptions<'_, M>,
    ) -> Result<Summary> {
        self.cluster.clone().together(|| {
            let (eval_data, mut progress) = (options.eval_data, Progress::default());
            self.config.validate()?;
            if let Some(folder) = &mut options.folder {
                folder.validate()?;
                folder.restore_adapter(pins::of(&self.config, model, data, eval_data)?, model)?;
            }
            let is_new = options.folder.as_ref().is_none_or(|folder| folder.step().is_none());
            let steps = self.prepare(model, data, eval_data, is_new)?;
            if let Some(folder) = &mut options.folder {
                self.cluster.check_alike(folder.for_ranks())?;
                progress = folder.progress();
                if folder.is_finished() {
                    return Ok(progress.summary(steps));
                }
                folder.begin(&mut self.optimizer)?;
            }
            let (folder, on_event) = (options.folder, &mut *options.on_event);
            Run { trainer: self, model, data, eval_data, steps, folder, progress, on_event }
                .complete()
        })
    }

    /// Checks the model and the data, makes a fresh optimizer, and returns the length of the run.
    fn prepare<M: Model>(
        &mut self,
        model: &mut M,
        data: &[M::Example],
        eval_data: Option<&[M::Example]>,
        is_new: bool,
    ) -> Result<usize> {
        let config = &self.config;
        trainable(model)?;
        check_all(model, data, "the training data")?;
        eval_data.map(|data| check_all(model, data, "the evaluation data")).transpose()?;
        ensure!(
            eval_data.is_some() || config.eval_every.is_none(),
            Config,
            "evaluating during the run needs evaluation data"
        );
        let per_epoch = data.len().div_ceil(config.examples_per_step());
        let per_epoch = per_epoch.saturating_mul(model.steps_per_sample().unwrap_or(1));
        let steps = config.steps.unwrap_or(per_epoch.saturating_mul(config.epochs));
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
        if is_new {
            model.prepare(&Vec::from_iter(data), config)?;
        }
        self.begin(model, data, [Some(data), eval_data])?;
        Ok(steps)
    }
}

struct Run<'a, M: Model> {
    trainer: &'a mut Trainer,
    model: &'a M,
    data: &'a [M::Example],
    eval_data: Option<&'a [M::Example]>,
    steps: usize,
    folder: Option<&'a mut RunFolder>,
    progress: Progress,
    on_event: &'a mut dyn FnMut(Event, &M) -> Result<()>,
}

impl<M: Model> Run<'_, M> {
    fn complete(mut self) -> Result<Summary> {
        self.emit(Event::Started { steps: self.steps, done: self.progress.step })?;
        let outcome = self.trainer.cluster.clone().together(|| self.take_steps());
        self.free_activations();
        match outcome {
            Err(fault) if fault.kind() == ErrorKind::Interrupted => {
                self.save()?;
                let done = self.progress.step;
                return Err(error!(
                    Interrupted,
                    "the run was stopped after step {done} of {}", self.steps
                ));
            }
            Err(fault) if fault.kind() == ErrorKind::Reward && self.folder.is_some() => {
                self.save()?;
                let (done, steps) = (self.progress.step, self.steps);
                let saved = format!(". The run is saved after step {done} of {steps}");
                return Err(fault.followed_by(saved));
            }
            // Rank 0 has found that out on its own, before a save.
            Err(fault)
                if fault.kind() == ErrorKind::NonFinite
                    && !self.trainer.optimizer.is_undone()
                    && self.trainer.cluster.rank() > 0 =>
            {
                self.trainer.diverged("");
                return Err(fault);
            }
            outcome => outcome?,
        }
        if self.eval_data.is_none() {
            self.try_weights("the last step")?;
            // The checkpoints of release 0.1 lack it.
            let logged = || Some(self.folder.as_ref()?.curve("loss").first()?.1);
            self.progress.first_step = self.progress.first_step.or_else(logged);
            self.progress.first_step_after = self.first_step_loss()?;
        }
        self.trainer.optimizer.go_back_to_best()?;
        if let Some(folder) = self.folder {
            folder.finish(self.model, &self.progress)?;
        }
        Ok(self.progress.summary(self.steps))
    }

    fn take_steps(&mut self) -> Result<()> {
        let config = self.trainer.config.clone();
        let round = self.model.steps_per_sample().unwrap_or(1);
        let mut order = order(self.data.len(), self.progress.step / round, &config);
        loop {
            let done = self.progress.step;
            let last_round = || done.saturating_sub(round - 1)..=done;
            let is_due = done == 0
                || done == self.steps
                || config
                    .eval_every
                    .is_some_and(|every| last_round().any(|it| it.is_multiple_of(every)));
            if let Some(data) = self.eval_data.filter(|_| is_due && !self.progress.is_evaluated()) {
                self.evaluate(data)?;
            }
            if done == self.steps
                || config.early_stopping.is_some_and(|patience| self.progress.stale >= patience)
            {
                return Ok(());
            } else if self
                .folder
                .as_ref()
                .is_some_and(|folder| last_round().any(|it| folder.is_due(it)))
            {
                self.save()?;
            }
            let indices = order.next().unwrap_or_default();
            let examples: Vec<_> = indices.into_iter().map(|index| &self.data[index]).collect();
            for _ in 0..round.min(self.steps - done) {
                let step = self.trainer.take_step(self.model, &examples, self.steps)?;
                self.progress.add_step(&step);
                self.emit(Event::Stepped(step))?;
            }
        }
    }

    fn evaluate(&mut self, data: &[M::Example]) -> Result<()> {
        let step = self.progress.step;
        let on_event = |event| (self.on_event)(event, self.model);
        let evaluation = match self.trainer.evaluate_with(self.model, data, on_event) {
            Err(fault) if fault.kind() == ErrorKind::NonFinite => {
                return Err(self.trainer.diverged(&format!("{fault} after step {step}")));
            }
            outcome => outcome?,
        };
        if self.progress.add_evaluation(evaluation, self.trainer.config.keeps_best()) {
            self.trainer.optimizer.mark_best()?;
        }
        self.emit(Event::Evaluated { step, evaluation })
    }

    fn save(&mut self) -> Result<()> {
        let step = self.progress.step;
        if self.folder.as_ref().is_none_or(|folder| folder.is_copy()) {
            return Ok(());
        }
        self.free_activations();
        self.try_weights(&format!("step {step}"))?;
        if let Some(folder) = &mut self.folder {
            folder.save(self.model, &self.trainer.optimizer, &self.progress)?;
        }
        self.emit(Event::Saved { step })
    }

    /// What follows the steps, such as saving, then adds nothing to their peak.
    fn free_activations(&mut self) {
        self.trainer.pool = Pool::default();
    }

    /// The loss that the examples of the first step have now.
    fn first_step_loss(&self) -> Result<Option<f64>> {
        // The loss of samples says nothing of progress.
        if self.model.steps_per_sample().is_some() {
            return Ok(None);
        }
        let config = &self.trainer.config;
        let indices = order(self.data.len(), 0, config).next().unwrap_or_default();
        let step = Vec::from_iter(indices.into_iter().map(|index| &self.data[index]));
        let survey = self.model.survey(&step, 0..step.len(), &Pass::eval())?;
        let survey = self.model.conclude(&step, survey, &Pass::eval())?;
        let (pass, mut sum, mut count) = (Pass::eval().with_survey(survey), 0.0, 0);
        let size = config.batch_size.div_ceil(self.trainer.cluster.size());
        for (batch, first) in step.chunks(size).zip((0..).step_by(size)) {
            let loss = self.model.loss(batch, &pass.starting_at(first))?;
            (sum, count) = (sum + loss.value()?, count + loss.count());
        }
        Ok(Some(sum / count as f64).filter(|loss| loss.is_finite()))
    }

    /// Until another step follows, nothing else shows that an update was ruinous.
    fn try_weights(&mut self, after: &str) -> Result<()> {
        let (first, pass) = (&[&self.data[0]], &Pass::eval());
        let loss = match self.model.steps_per_sample() {
            // It is the rewards that may have failed.
            Some(_) => Loss::new(self.model.outputs(first, pass)?.sum_all()?, 1),
            None => self.model.loss(first, pass)?,
        };
        if loss.value()?.is_finite() {
            Ok(())
        } else {
            Err(self.trainer.diverged(&format!("the loss is not finite after {after}")))
        }
    }

    fn emit(&mut self, event: Event) -> Result<()> {
        if let Some(folder) = &mut self.folder {
            folder.record(&event)?;
        }
        (self.on_event)(event, self.model)
    }
}

/// The examples of each step after the first `done`, epoch after epoch. An epoch's order depends
/// only on the seed and its number, and its last step may be short.
fn order(len: usize, done: usize, config: &TrainConfig) -> impl Iterator<Item = Vec<usize>> {
    let (per_step, key) = (config.examples_per_step(), derive(config.seed, key_of("order")));
    let per_epoch = len.div_ceil(per_step);
    let epoch = move |number: usize| {
        let mut indices: Vec<_> = (0..len).collect();
        if config.shuffle {
            indices.shuffle(&mut ChaCha8Rng::seed_from_u64(derive(key, number as u64)));
        }
        (0..len)
            .step_by(per_step)
            .map(move |start| indices[start..].iter().take(per_step).copied().collect())
    };
    (done / per_epoch..).flat_map(epoch).skip(done % per_epoch)
}
