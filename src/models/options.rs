//! The settings of loading a model.

use crate::quant::QuantConfig;

/// How [`CausalLm::load`](super::CausalLm::load) builds a model.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LoadOptions {
    pub(super) dropout: Option<f64>,
    pub(super) quantize: Option<QuantConfig>,
}

impl LoadOptions {
    /// The model as its config describes it.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces the model's own dropout probabilities, such as GPT-2's 0.1. An adapter's dropout
    /// is [another setting](crate::lora::LoraConfig::dropout).
    pub fn model_dropout(mut self, probability: f64) -> Self {
        self.dropout = Some(probability);
        self
    }

    /// Quantizes each layer as it is read, so that the dense model is never in memory. It takes a
    /// [`Quantization`](crate::quant::Quantization) or a whole [`QuantConfig`].
    ///
    /// A checkpoint that bitsandbytes has quantized needs no such option. With one, the methods
    /// must agree, and its linear layers stay as they are stored.
    pub fn quantize(mut self, config: impl Into<QuantConfig>) -> Self {
        self.quantize = Some(config.into());
        self
    }
}
