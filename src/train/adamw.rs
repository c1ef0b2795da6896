//! AdamW, as PyTorch computes it, with a way back from the last update and to the best values.

use candle_core::{Tensor, Var};
use rayon::prelude::*;

use super::TrainConfig;
use crate::checkpoint::{Entry, TensorFile};
use crate::error::Result;
use crate::ops::Floats;

const PARTS: [&str; 3] = ["exp_avg", "exp_avg_sq", "best"];

/// A trainable tensor and its optimizer state.
struct Slot {
    name: String,
    var: Var,
    /// As in the trainer of transformers, biases and norms do not decay.
    decays: bool,
    is_b: bool,
    mean: Vec<f32>,
    square: Vec<f32>,
    /// The values before the last update.
    previous: Vec<f32>,
    /// The values at the best evaluation.
    best: Vec<f32>,
}

#[derive(Default)]
pub(super) struct AdamW {
    slots: Vec<Slot>,
    updates: usize,
    /// The updates behind the best values, if any are kept.
    best: Option<usize>,
    undone: bool,
}

impl AdamW {
    pub fn new(parameters: &[(String, Var)]) -> Self {
        let slot = |(name, var): &(String, Var)| {
            let zeros = || vec![0.0; var.elem_count()];
            Slot {
                mean: zeros(),
                square: zeros(),
                previous: Vec::new(),
                best: Vec::new(),
                name: name.clone(),
                var: var.clone(),
                decays: var.rank() > 1 || name.ends_with(".lora_magnitude_vector"),
                is_b: name.ends_with(".lora_B.weight"),
            }
        };
        Self { slots: parameters.iter().map(slot).collect(), ..Self::default() }
    }

    pub fn updates(&self) -> usize {
        self.updates
    }

    pub fn is_for<'a>(&self, vars: impl Iterator<Item = &'a Var>) -> bool {
        self.slots.iter().map(|slot| slot.var.id()).eq(vars.map(|var| var.id()))
    }

    /// Takes a step along `factor * gradients`.
    pub fn update(
        &mut self,
        gradients: Vec<Vec<f32>>,
        factor: f64,
        rate: f64,
        config: &TrainConfig,
    ) -> Result<()> {
        self.updates += 1;
        let (beta1, beta2) = config.betas;
        let correction = |beta: f64| 1.0 - beta.powf(self.updates as f64);
        let [factor, root, epsilon, new1, new2] =
            [factor, correction(beta2).sqrt(), config.epsilon, 1.0 - beta1, 1.0 - beta2]
                .map(|value| value as f32);
        let first = correction(beta1);

        self.slots.par_iter_mut().zip(gradients).try_for_each(|(slot, mut values)| {
            let rate = if slot.is_b { rate * config.lr_ratio } else { rate };
            let keep = if slot.decays { (1.0 - rate * config.weight_decay) as f32 } else { 1.0 };
            let step = (rate / first) as f32;
            slot.previous.clear();
            slot.previous.extend_from_slice(&Floats::of(&slot.var));
            // Each gradient gives its place to the new value.
            for (((value, old), mean), square) in
                values.iter_mut().zip(&slot.previous).zip(&mut slot.mean).zip(&mut slot.square)
            {
                let gradient = *value * factor;
                *mean += new1 * (gradient - *mean);
                *square += new2 * (gradient * gradient - *square);
                *value = old * keep - step * *mean / (square.sqrt() / root + epsilon);
            }
            set(&slot.var, values)
        })
    }

    /// Puts back the values from before the last update, and returns the number of updates behind
    /// them. The moments stay ahead, so no update may follow.
    pub fn undo(&mut self) -> Result<usize> {
        self.undone = true;
        if self.slots.iter().any(|slot| !slot.previous.is_empty()) {
            self.slots
                .iter_mut()
                .try_for_each(|slot| set(&slot.var, std::mem::take(&mut slot.previous)))?;
            self.updates -= 1;
        }
        Ok(self.updates)
    }

    pub fn is_undone(&self) -> bool {
        self.undone
    }

    pub fn mark_best(&mut self) {
        self.best = Some(self.updates);
        self.slots.iter_mut().for_each(|slot| slot.best = Floats::of(&slot.var).to_vec());
    }

    /// Puts back the best values if any are kept, and returns the number of updates behind them.
    pub fn go_back_to_best(&mut self) -> Result<Option<usize>> {
        if self.best.is_some() {
            self.slots
                .iter_mut()
                .try_for_each(|slot| set(&slot.var, std::mem::take(&mut slot.best)))?;
        }
        Ok(self.best.take())
    }

    /// What a checkpoint holds of it. The moments have PyTorch's names.
    pub fn entries(&self) -> Vec<Entry<'_>> {
        let mut entries = Vec::new();
        for Slot { name, var, mean, square, best, .. } in &self.slots {
            for (part, values) in
                PARTS.into_iter().zip([mean, square, best]).filter(|(_, values)| !values.is_empty())
            {
                entries.push(Entry::floats(format!("{name}.{part}"), var.dims(), values));
            }
        }
        entries
    }

    /// Takes up the [`entries`](Self::entries) from after so many updates.
    pub fn restore(
        &mut self,
        file: &TensorFile,
        updates: usize,
        best: Option<usize>,
    ) -> Result<()> {
        (self.updates, self.best) = (updates, best);
        let parts = 2 + usize::from(best.is_some());
        for Slot { name, var, mean, square, best, .. } in &mut self.slots {
            for (part, values) in PARTS.into_iter().zip([mean, square, best]).take(parts) {
                let key = format!("{name}.{part}");
                if file.shape(&key) != Some(var.dims()) {
                    return Err(file.fault(&key, "is missing, or does not fit the adapter"));
                }
                *values = file.read(&key)?.to_f32();
            }
        }
        Ok(())
    }
}

fn set(var: &Var, values: Vec<f32>) -> Result<()> {
    Ok(var.set(&Tensor::from_vec(values, var.shape(), var.device())?)?)
}
