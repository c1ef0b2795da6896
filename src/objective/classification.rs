//! Giving each text one label, by the cross-entropy of its logits.

use candle_core::Tensor;

use super::checksum::checksum;
use crate::Classifier;
use crate::data::TextExample;
use crate::engine::kernels::random::key_of;
use crate::engine::kernels::vector;
use crate::engine::row_losses;
use crate::error::Result;
use crate::nn::Pass;
use crate::train::{Loss, Model};

impl Model for Classifier {
    type Example = TextExample;

    fn loss(&self, batch: &[&TextExample], pass: &Pass) -> Result<Loss> {
        let classes =
            batch.iter().map(|example| self.class_of(example)).collect::<Result<Vec<_>>>()?;
        let logits = self.logits(batch, pass)?;
        let targets =
            Tensor::from_iter(classes.iter().map(|&class| class as u32), logits.device())?;
        let sum = row_losses(&logits, &targets.unsqueeze(1)?)?.sum_all()?;
        // To read the logits, training would have to wait for the device.
        let rows = if pass.is_training() { Vec::new() } else { logits.to_vec2::<f32>()? };
        let guesses = classes.into_iter().zip(rows.iter().map(|row| vector::argmax(row)));
        Ok(Loss::new(sum, batch.len()).with_guesses(guesses.collect()))
    }

    fn checksum(&self, example: &TextExample) -> u64 {
        let key = key_of(example.label().unwrap_or_default());
        checksum(checksum(key, example.ids()), example.types())
    }

    fn tokens(&self, example: &TextExample) -> usize {
        example.ids().len()
    }

    fn outputs(&self, batch: &[&TextExample], pass: &Pass) -> Result<Tensor> {
        self.logits(batch, pass)
    }

    fn check(&self, example: &TextExample) -> Result<()> {
        self.check_example(example).and_then(|()| self.class_of(example).map(drop))
    }
}
