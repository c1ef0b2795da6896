//! AdamW's state, with a way back from the last update and to the best values.

use candle_core::{DType, Tensor, Var};
use rayon::prelude::*;

use super::TrainConfig;
use crate::checkpoint::{Entry, TensorFile};
use crate::engine::kernels::adamw::AdamWStep;
use crate::engine::kernels::{Precision, Values};
use crate::engine::{Backend, Floats, Update};
use crate::error::Result;

const PARTS: [&str; 3] = ["exp_avg", "exp_avg_sq", "best"];

/// A trainable tensor and its optimizer state, on one device.
struct Slot {
    name: String,
    var: Var,
    /// As in the trainer of transformers, biases and norms do not decay.
    decays: bool,
    is_b: bool,
    /// Its rows are the two moments, and the values before the last update.
    state: Tensor,
    /// The values at the best evaluation.
    best: Option<Tensor>,
}

#[derive(Default)]
pub(super) struct AdamW {
    slots: Vec<Slot>,
    updates: usize,
    /// Whether the slots hold the values before the last update.
    can_undo: bool,
    /// The updates behind the best values, if any are kept.
    best: Option<usize>,
    undone: bool,
}

impl AdamW {
    pub fn new(parameters: &[(String, Var)]) -> Result<Self> {
        let slot = |(name, var): &(String, Var)| {
            Ok(Slot {
                state: Tensor::zeros((3, var.elem_count()), DType::F32, var.device())?,
                best: None,
                name: name.clone(),
                var: var.clone(),
                decays: var.rank() > 1 || name.ends_with(crate::nn::MAGNITUDE),
                is_b: name.ends_with(".lora_B.weight"),
            })
        };
        Ok(Self { slots: parameters.iter().map(slot).collect::<Result<_>>()?, ..Self::default() })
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
        gradients: Vec<Tensor>,
        [factor, rate]: [f64; 2],
        config: &TrainConfig,
        backend: &Backend,
    ) -> Result<()> {
        (self.updates, self.can_undo) = (self.updates + 1, true);
        let (beta1, beta2) = config.betas;
        let correction = |beta: f64| 1.0 - beta.powf(self.updates as f64);
        let (first, second) = (correction(beta1), correction(beta2));

        let update = |(Slot { var, decays, is_b, state, .. }, grad): (&Slot, Tensor)| {
            let rate = if *is_b { rate * config.lr_ratio } else { rate };
            let keep = if *decays { (1.0 - rate * config.weight_decay) as f32 } else { 1.0 };
            let step = AdamWStep {
                grad_scale: factor as f32,
                one_minus_beta1: (1.0 - beta1) as f32,
                one_minus_beta2: (1.0 - beta2) as f32,
                bias_correction2_sqrt: second.sqrt() as f32,
                epsilon: config.epsilon as f32,
                decay: keep,
                step_size: (rate / first) as f32,
            };
            Update { step, values: var.as_detached_tensor(), state: state.clone(), grad }
        };
        let updates = Vec::from_iter(self.slots.iter().zip(gradients).map(update));
        if !backend.is_fused() {
            return Ok(backend.primitives().adamw(&updates)?);
        }
        Ok(updates.into_par_iter().try_for_each(|Update { step, values, state, grad }| {
            Floats::edit(&values, |values| {
                Floats::edit(&state, |state| {
                    step.apply(values, state, &Floats::of(&grad));
                    Ok(())
                })
            })
        })?)
    }

    /// Puts back the values from before the last update, and returns the number of updates behind
    /// them. The moments stay ahead, so no update may follow.
    pub fn undo(&mut self) -> Result<usize> {
        self.undone = true;
        if std::mem::take(&mut self.can_undo) {
            for Slot { var, state, .. } in &self.slots {
                var.set(&state.get(2)?.reshape(var.shape())?)?;
            }
            self.updates -= 1;
        }
        Ok(self.updates)
    }

    pub fn is_undone(&self) -> bool {
        self.undone
    }

    pub fn mark_best(&mut self) -> Result<()> {
        for slot in &mut self.slots {
            slot.best = Some(slot.var.as_detached_tensor().force_contiguous()?);
        }
        self.best = Some(self.updates);
        Ok(())
    }

    /// Puts back the best values if any are kept, and returns the number of updates behind them.
    pub fn go_back_to_best(&mut self) -> Result<Option<usize>> {
        for Slot { var, best, .. } in &mut self.slots {
            if let Some(best) = best.take() {
                var.set(&best)?;
            }
        }
        Ok(self.best.take())
    }

    /// What a checkpoint holds of it, each fetched when it is written. The moments have PyTorch's names.
    pub fn entries(&self) -> Result<Vec<Entry<'_>>> {
        let mut entries = Vec::new();
        for Slot { name, var, state, best, .. } in &self.slots {
            let tensors = [state.get(0)?, state.get(1)?].into_iter().chain(best.clone());
            for (part, tensor) in PARTS.into_iter().zip(tensors) {
                let values =
                    move || Ok(Values::F32(tensor.flatten_all()?.force_contiguous()?.to_vec1()?));
                let key = format!("{name}.{part}");
                entries.push(Entry::later(key, var.dims(), Precision::F32, values));
            }
        }
        Ok(entries)
    }

    /// Takes up the [`entries`](Self::entries) from after so many updates.
    pub fn restore(
        &mut self,
        file: &TensorFile,
        updates: usize,
        best: Option<usize>,
    ) -> Result<()> {
        (self.updates, self.best) = (updates, best);
        for slot in &mut self.slots {
            let Slot { name, var, state, .. } = &*slot;
            let read = |part: &str| {
                let key = format!("{name}.{part}");
                if file.shape(&key) != Some(var.dims()) {
                    return Err(file.fault(&key, "is missing, or does not fit the adapter"));
                }
                Ok(Tensor::from_vec(file.read(&key)?.to_f32(), var.shape(), var.device())?)
            };
            for (row, part) in PARTS[..2].iter().enumerate() {
                state.slice_set(&read(part)?.reshape((1, ()))?, 0, row)?;
            }
            slot.best = best.map(|_| read(PARTS[2])).transpose()?;
        }
        Ok(())
    }
}
