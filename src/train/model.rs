//! What the trainer asks of a model.

use std::ops::Range;

use candle_core::{DType, Device, Tensor};

use super::TrainConfig;
use super::metrics::MetricSums;
use crate::error::{Result, ensure};
use crate::nn::{ModuleTree, Pass};

/// A model that the [`Trainer`](super::Trainer) can fit.
///
/// # Train your own model
///
/// Build it from this crate's layers, with any differentiable candle ops between them.
///
/// ```
/// use candle_tune::candle_core::{Device, Tensor};
/// use candle_tune::lora::{self, LoraConfig, Targets};
/// use candle_tune::nn::{Linear, Pass};
/// use candle_tune::train::{Loss, Model, TrainConfig, Trainer};
///
/// struct Net { hidden: Linear, out: Linear }
/// candle_tune::module_tree!(Net { hidden, out });
///
/// impl Model for Net {
///     type Example = (f32, f32);
///
///     fn loss(&self, batch: &[&(f32, f32)], pass: &Pass) -> candle_tune::Result<Loss> {
///         let (x, y): (Vec<f32>, Vec<f32>) = batch.iter().copied().copied().unzip();
///         let column = |values| Tensor::from_vec(values, (batch.len(), 1), &Device::Cpu);
///         let guess = self.out.forward(&self.hidden.forward(&column(x)?, pass)?.tanh()?, pass)?;
///         Ok(Loss::new((guess - column(y)?)?.sqr()?.sum_all()?, batch.len()))
///     }
/// }
///
/// let weight = Tensor::new(&[[0.5f32], [-1.0], [2.0]], &Device::Cpu)?;
/// let mut net = Net { hidden: Linear::new(&weight, None)?, out: Linear::new(&weight.t()?, None)? };
/// lora::inject(&mut net, &LoraConfig::new(2).targets(Targets::AllLinear))?;
///
/// let data = [(-1.0, 0.5), (0.0, 0.0), (1.0, -0.5)];
/// let mut trainer = Trainer::new(TrainConfig::new().steps(200).lr(0.05));
/// trainer.fit(&mut net, &data)?;
/// assert!(trainer.evaluate(&net, &data)?.loss < 0.01);
/// # Ok::<(), candle_tune::Error>(())
/// ```
pub trait Model: ModuleTree {
    /// One item of training data.
    type Example;

    /// The loss of a batch. Hand `pass` to every layer.
    fn loss(&self, batch: &[&Self::Example], pass: &Pass) -> Result<Loss>;

    /// Refuses an example that [`loss`](Self::loss) could not take. The trainer asks this of all
    /// examples before it starts.
    fn check(&self, _example: &Self::Example) -> Result<()> {
        Ok(())
    }

    /// Changes the adapter to suit the data, before the first step of a new run. A language model
    /// notes its prompt format here, and makes [untrained tokens](crate::CausalLm::untrained_tokens) trainable.
    fn prepare(&mut self, _data: &[&Self::Example], _config: &TrainConfig) -> Result<()> {
        Ok(())
    }

    /// Refuses a model whose gradients cannot be trusted. The trainer asks this before its first
    /// step, with its first examples. [`Hosted`](crate::host::Hosted) tries finite differences here.
    fn check_gradients(&self, _batch: &[&Self::Example]) -> Result<()> {
        Ok(())
    }

    /// A checksum of an example, the same in every process, by which a [resumed](super::RunFolder)
    /// run knows its data. Without one, only the number of examples is compared.
    fn checksum(&self, _example: &Self::Example) -> u64 {
        0
    }

    /// The rows that an example gives the layers. [CorDA](crate::corda) counts its data in these, and
    /// [ranks](super::Cluster) share a step by them.
    fn tokens(&self, _example: &Self::Example) -> usize {
        1
    }

    /// For a loss that depends on its whole step, as KTO's does: sums over the `own` examples of the
    /// `step`, always as many. The trainer adds those of all ranks, and [`loss`](Self::loss) finds
    /// them in [`Pass::survey`]. An evaluation counts as one step.
    fn survey(
        &self,
        _step: &[&Self::Example],
        _own: Range<usize>,
        _pass: &Pass,
    ) -> Result<Vec<f64>> {
        Ok(Vec::new())
    }

    /// Turns the sums of a [`survey`](Self::survey) over all ranks into what the step's losses find
    /// in their pass. Work that all batches share is done here once.
    fn conclude(&self, _step: &[&Self::Example], sums: Vec<f64>, _pass: &Pass) -> Result<Vec<f64>> {
        Ok(sums)
    }

    /// The metrics of an evaluation that are no means over examples, such as a correlation. Each
    /// example has the outcome that its [loss gave](Loss::with_outcomes).
    fn summarize(
        &self,
        _data: &[Self::Example],
        _outcomes: &[Vec<f32>],
    ) -> Result<Vec<(String, f64)>> {
        Ok(Vec::new())
    }

    /// For a model that learns from its own samples, as GRPO does: how many steps in a row get the
    /// same examples. A run is saved, evaluated or stopped only between such rounds. A step may
    /// then have no gradient.
    fn steps_per_sample(&self) -> Option<usize> {
        None
    }

    /// The names and values of the loss's own settings. A resumed run and all ranks must keep to them.
    fn settings(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// Runs every token of the batch through the model, and returns something that depends on all
    /// its layers; by default the loss. CorDA calibrates by this, and checks its start by it.
    fn outputs(&self, batch: &[&Self::Example], pass: &Pass) -> Result<Tensor> {
        Ok(self.loss(batch, pass)?.sum)
    }
}

/// A batch's loss as a sum and a count. The trainer divides only once it has seen a whole step,
/// so every supervised token weighs the same however the step is split into batches.
#[derive(Clone, Debug)]
pub struct Loss {
    pub(super) sum: Tensor,
    pub(super) count: usize,
    pub(super) correct: Option<usize>,
    /// For a classifier: each example's class, and the guess.
    pub(super) guesses: Vec<(usize, usize)>,
    pub(super) outcomes: Vec<Vec<f32>>,
    pub(super) metrics: MetricSums,
}

impl Loss {
    /// `sum` is a scalar: the total loss of `count` supervised tokens or examples.
    pub fn new(sum: Tensor, count: usize) -> Self {
        let (correct, guesses, outcomes, metrics) = Default::default();
        Self { sum, count, correct, guesses, outcomes, metrics }
    }

    /// Adds how many of them the model got right, for the accuracy.
    #[must_use]
    pub fn with_correct(self, correct: usize) -> Self {
        Self { correct: Some(correct), ..self }
    }

    /// Adds each example's `(class, guess)`, for the accuracy and the macro F1.
    #[must_use]
    pub fn with_guesses(self, guesses: Vec<(usize, usize)>) -> Self {
        let correct = guesses.iter().filter(|(class, guess)| class == guess).count();
        Self { guesses, ..self.with_correct(correct) }
    }

    /// Adds some numbers for each example, from which the model [summarizes](Model::summarize) an evaluation.
    #[must_use]
    pub fn with_outcomes(self, outcomes: Vec<Vec<f32>>) -> Self {
        Self { outcomes, ..self }
    }

    /// Adds a metric of your own, as its `sum` over `count` items, such as a reward over the batch's
    /// examples. Its mean over a step or an evaluation appears in [`Metrics`](super::Metrics), and
    /// in a run's `metrics.jsonl` and TensorBoard's files. A loss may have 16 of these. A mean that
    /// is not finite is left out.
    #[must_use]
    pub fn with_metric(mut self, name: &str, sum: f64, count: usize) -> Self {
        self.metrics.add(name, sum, count);
        self
    }

    /// The total loss, with its graph.
    pub fn sum(&self) -> &Tensor {
        &self.sum
    }

    /// The number of supervised tokens or examples.
    pub fn count(&self) -> usize {
        self.count
    }

    pub(crate) fn value(&self) -> Result<f64> {
        Ok(self.scalar()?.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.to_scalar()?)
    }

    /// Without its graph.
    pub(super) fn scalar(&self) -> Result<Tensor> {
        ensure!(
            self.sum.elem_count() == 1,
            Tensor,
            "a loss must be one number, not of shape {:?}",
            self.sum.dims()
        );
        Ok(self.sum.detach().reshape(())?)
    }
}
