//! What a run may have besides its model and its data.

use std::fmt;

use super::{Event, Model, RunFolder};
use crate::error::Result;

type OnEvent<'a, M> = dyn FnMut(Event, &M) -> Result<()> + 'a;

/// Evaluation data, a folder and a handler of events, for [`fit_with`](super::Trainer::fit_with).
///
/// # Watch a run
///
/// ```no_run
/// # use candle_tune::{CausalLm, data::Example};
/// use candle_tune::train::{Event, FitOptions, TrainConfig, Trainer};
///
/// # fn run(mut model: CausalLm, data: &[Example], held_out: &[Example]) -> candle_tune::Result<()> {
/// let options = FitOptions::new().eval_data(held_out).on_event(|event, _model| {
///     match event {
///         Event::Stepped(step) => println!("step {}: {:.3}", step.step, step.loss),
///         Event::Evaluated { evaluation, .. } => println!("held out: {:.3}", evaluation.loss),
///         _ => {}
///     }
///     Ok(())
/// });
/// Trainer::new(TrainConfig::new().eval_every(50)).fit_with(&mut model, data, options)?;
/// # Ok(()) }
/// ```
#[must_use]
pub struct FitOptions<'a, M: Model> {
    pub(super) eval_data: Option<&'a [M::Example]>,
    pub(super) folder: Option<&'a mut RunFolder>,
    pub(super) on_event: Box<OnEvent<'a, M>>,
}

impl<M: Model> Default for FitOptions<'_, M> {
    fn default() -> Self {
        Self { eval_data: None, folder: None, on_event: Box::new(|_, _| Ok(())) }
    }
}

impl<'a, M: Model> FitOptions<'a, M> {
    /// None of these.
    pub fn new() -> Self {
        Self::default()
    }

    /// Examples to evaluate on before and after the run, and
    /// [during it](super::TrainConfig::eval_every).
    pub fn eval_data(self, examples: &'a [M::Example]) -> Self {
        Self { eval_data: Some(examples), ..self }
    }

    /// Keeps checkpoints and metrics in `folder`, and leaves the adapter there. A run that is
    /// resumed gets its adapter from the folder, so the model need not have one. It ends as the
    /// unbroken run would have, bit for bit.
    pub fn folder(self, folder: &'a mut RunFolder) -> Self {
        Self { folder: Some(folder), ..self }
    }

    /// Is called with each event, and with the model, to save or sample from. An error from it
    /// ends the run.
    pub fn on_event(self, handle: impl FnMut(Event, &M) -> Result<()> + 'a) -> Self {
        Self { on_event: Box::new(handle), ..self }
    }
}

impl<M: Model> fmt::Debug for FitOptions<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FitOptions")
            .field("eval_examples", &self.eval_data.map(<[_]>::len))
            .field("folder", &self.folder)
            .finish_non_exhaustive()
    }
}
