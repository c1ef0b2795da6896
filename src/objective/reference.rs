//! The model that a policy is held to.

use std::collections::HashMap;
use std::fmt;

use parking_lot::Mutex;

use super::checksum::of_examples;
use crate::data::Example;
use crate::error::Result;
use crate::nn::Pass;
use crate::{CausalLm, lora};

pub(super) struct Reference {
    pub model: CausalLm,
    /// Of its adapter's values, if it has any.
    checksum: Option<u64>,
    /// By the checksum of their examples, and whether a training step asked, which may round otherwise.
    known: Mutex<HashMap<(u64, bool), Vec<f64>>>,
}

impl Reference {
    pub fn new(model: &CausalLm) -> Result<Self> {
        let (model, checksum) = lora::frozen(model)?;
        Ok(Self { model, checksum, known: Mutex::default() })
    }

    /// The log-probability of each example's reply. It is computed once, and apart from any batch,
    /// so that a resumed run finds the same bits on any backend.
    pub fn log_probs(&self, examples: &[Example], pass: &Pass) -> Result<Vec<f64>> {
        let key = (of_examples(examples), pass.is_in_step());
        if let Some(sums) = self.known.lock().get(&key) {
            return Ok(sums.clone());
        }
        let sums =
            Vec::from_iter(self.model.log_probs_of(&[examples], pass)?.iter().map(|it| sum(it)));
        self.known.lock().insert(key, sums.clone());
        Ok(sums)
    }

    pub fn check(&self, example: &Example) -> Result<()> {
        let advice =
            "the reference cannot read it, so teach any new tokens in a supervised run first";
        self.model.check_example(example).map_err(|fault| fault.at(advice))
    }

    pub fn setting(&self) -> (&'static str, String) {
        ("the reference", self.to_string())
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.checksum {
            Some(checksum) => write!(f, "an adapter with the checksum {checksum:016x}"),
            None => f.write_str("the base model"),
        }
    }
}

impl fmt::Debug for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub(super) fn sum(log_probs: &[f32]) -> f64 {
    log_probs.iter().copied().map(f64::from).sum()
}

pub(super) fn sigmoid(x: f64) -> f64 {
    (1.0 + (-x).exp()).recip()
}
