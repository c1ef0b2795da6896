//! The settings of loading a model.

use crate::data::{Labels, ProblemType};
use crate::error::{Result, ensure};
use crate::nn::ModuleTree;
use crate::quant::{self, QuantConfig};

/// What a [`Classifier`](super::Classifier)'s head reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pooling {
    /// What transformers' class for the family reads, such as BERT's first token through its pooler.
    #[default]
    Stock,
    /// The base's sentence embedding, as an [`Embedder`](super::Embedder) makes it. The adapter then
    /// loads in sentence-transformers.
    Sentence,
}

/// How a built-in model is loaded.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct LoadOptions {
    pub(super) dropout: Option<f64>,
    pub(super) quantize: Option<QuantConfig>,
    pub(super) labels: Option<Labels>,
    pub(super) problem_type: Option<ProblemType>,
    pub(super) pooling: Pooling,
    pub(super) seed: u64,
}

impl LoadOptions {
    /// The model as its config describes it.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces the model's own dropout probabilities, such as GPT-2's 0.1. An adapter's dropout
    /// is [another setting](crate::lora::LoraConfig::dropout).
    pub fn model_dropout(self, probability: f64) -> Self {
        Self { dropout: Some(probability), ..self }
    }

    /// Quantizes each layer as it is read, so that the dense model is never in memory. It takes a
    /// [`Quantization`](crate::quant::Quantization) or a whole [`QuantConfig`].
    ///
    /// A checkpoint that bitsandbytes has quantized needs no such option. With one, the methods
    /// must agree, and its linear layers stay as they are stored.
    pub fn quantize(self, config: impl Into<QuantConfig>) -> Self {
        Self { quantize: Some(config.into()), ..self }
    }

    /// A classifier's labels, in place of those in its config. A head in the checkpoint is kept if
    /// it has as many outputs, and so are its own names and order if they cover these. Loading an
    /// adapter sets the labels too.
    pub fn labels(self, labels: Labels) -> Self {
        Self { labels: Some(labels), ..self }
    }

    /// What a classifier's outputs mean, in place of what its config or its labels say.
    pub fn problem_type(self, problem_type: ProblemType) -> Self {
        Self { problem_type: Some(problem_type), ..self }
    }

    /// What a classifier's head reads. A merged model keeps to what it was trained with.
    pub fn pooling(self, pooling: Pooling) -> Self {
        Self { pooling, ..self }
    }

    /// Seeds the layers that the checkpoint lacks, such as a classifier's head; by default with 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub(crate) fn has_labels(&self) -> bool {
        self.labels.is_some()
    }

    /// Refuses a quantization that does not fit the `model` that it has given.
    pub(super) fn check_loaded(&self, model: &impl ModuleTree) -> Result<()> {
        let Some(config) = &self.quantize else { return Ok(()) };
        config.check(&quant::matrices(model, |weight| &weight.base)?)
    }

    pub(super) fn validate(&self) -> Result<()> {
        let dropout = self.dropout.unwrap_or(0.0);
        ensure!(
            (0.0..1.0).contains(&dropout),
            Config,
            "the model's dropout must be at least 0 and below 1, not {dropout}"
        );
        Ok(())
    }
}
