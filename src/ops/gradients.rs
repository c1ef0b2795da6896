//! The sums that a backward pass adds to.

use std::collections::HashMap;

use candle_core::{Result, Tensor, TensorId};

use crate::kernels::{View, vector};

/// The gradients of trainable tensors, in `f32`.
#[derive(Default)]
pub(crate) struct Gradients {
    /// Those of the fused forms, row-major.
    values: HashMap<TensorId, Vec<f32>>,
    tensors: HashMap<TensorId, Tensor>,
}

impl Gradients {
    /// The gradient so far, to add to.
    pub(super) fn of(&mut self, tensor: &Tensor) -> &mut [f32] {
        self.values.entry(tensor.id()).or_insert_with(|| vec![0.0; tensor.elem_count()])
    }

    pub(super) fn remove(&mut self, tensor: &Tensor) -> Option<Vec<f32>> {
        self.values.remove(&tensor.id())
    }

    /// The gradient so far, to add to and then to give back by [`add`](Self::add).
    pub(super) fn take(&mut self, tensor: &Tensor) -> Vec<f32> {
        self.remove(tensor).unwrap_or_else(|| vec![0.0; tensor.elem_count()])
    }

    pub(super) fn add(&mut self, tensor: &Tensor, part: Vec<f32>) {
        match self.values.get_mut(&tensor.id()) {
            Some(sum) => vector::add_scaled(sum, 1.0, &part),
            None => _ = self.values.insert(tensor.id(), part),
        }
    }

    /// Adds to the gradient of a bias, if there is one that is trained.
    pub(super) fn add_to_bias(&mut self, bias: Option<&Tensor>, dy: View<'_>) {
        if let Some(bias) = bias.filter(|bias| bias.track_op()) {
            let sum = self.of(bias);
            (0..dy.rows()).for_each(|row| vector::add_scaled(sum, 1.0, dy.row(row)));
        }
    }

    /// Adds a `part` on the tensor's device, which is computed only if the tensor is trained.
    pub(super) fn add_with(
        &mut self,
        tensor: &Tensor,
        part: impl FnOnce() -> Result<Tensor>,
    ) -> Result<()> {
        if tensor.track_op() {
            let part = part()?.reshape(tensor.shape())?;
            let sum =
                self.tensors.remove(&tensor.id()).map_or(Ok(part.clone()), |sum| sum + part)?;
            self.tensors.insert(tensor.id(), sum);
        }
        Ok(())
    }

    /// The whole gradient, contiguous and on the tensor's device.
    pub fn remove_tensor(&mut self, tensor: &Tensor) -> Result<Option<Tensor>> {
        if let Some(values) = self.remove(tensor) {
            self.add_with(tensor, || Tensor::from_vec(values, tensor.shape(), tensor.device()))?;
        }
        Ok(self.tensors.remove(&tensor.id()))
    }
}
