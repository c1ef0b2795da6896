//! The sums that a backward pass adds to.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use candle_core::{Result, Tensor, TensorId};

use crate::engine::kernels::vector;

/// The gradients of trainable tensors, in `f32`.
#[derive(Default)]
pub(crate) struct Gradients {
    /// Those of the CPU engine, row-major.
    pub(super) floats: HashMap<TensorId, Vec<f32>>,
    pub(super) tensors: HashMap<TensorId, Tensor>,
}

impl Gradients {
    /// The gradient so far, to add to.
    pub(super) fn of(&mut self, tensor: &Tensor) -> &mut [f32] {
        self.floats.entry(tensor.id()).or_insert_with(|| vec![0.0; tensor.elem_count()])
    }

    /// The gradient so far, to add to and then to give back by [`add_floats`](Self::add_floats).
    pub(super) fn take(&mut self, tensor: &Tensor) -> Vec<f32> {
        self.floats.remove(&tensor.id()).unwrap_or_else(|| vec![0.0; tensor.elem_count()])
    }

    pub(super) fn add_floats(&mut self, id: TensorId, part: Vec<f32>) {
        match self.floats.entry(id) {
            Entry::Occupied(sum) => vector::add_scaled(sum.into_mut(), 1.0, &part),
            Entry::Vacant(place) => _ = place.insert(part),
        }
    }

    pub(super) fn add_tensor(&mut self, id: TensorId, part: Tensor) -> Result<()> {
        let sum = self.tensors.remove(&id).map_or(Ok(part.clone()), |sum| sum + part)?;
        self.tensors.insert(id, sum);
        Ok(())
    }

    /// Adds a `part` on the tensor's device, which is computed only if the tensor is trained.
    pub fn add_with(&mut self, of: &Tensor, part: impl FnOnce() -> Result<Tensor>) -> Result<()> {
        if of.track_op() { self.add_tensor(of.id(), part()?.reshape(of.shape())?) } else { Ok(()) }
    }

    /// The whole gradient, contiguous and on the tensor's device.
    pub fn remove(&mut self, tensor: &Tensor) -> Result<Option<Tensor>> {
        if let Some(values) = self.floats.remove(&tensor.id()) {
            self.add_with(tensor, || Tensor::from_vec(values, tensor.shape(), tensor.device()))?;
        }
        Ok(self.tensors.remove(&tensor.id()))
    }
}
