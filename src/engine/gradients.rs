//! The sums that a backward pass adds to.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Weak};

use candle_core::{Result, Tensor, TensorId};
use indexmap::IndexMap;
use parking_lot::Mutex;

use super::Array;
use super::stacked::Stacked;
use crate::engine::kernels::vector;

/// The gradients of trainable tensors, in `f32`.
#[derive(Default)]
pub(crate) struct Gradients {
    /// Those of the CPU engine, row-major.
    pub(super) floats: HashMap<TensorId, Vec<f32>>,
    pub(super) tensors: HashMap<TensorId, Tensor>,
    /// Those of stacked tensors, in the order of their first use. Products add to them in place.
    pub(super) stacks: IndexMap<Stacked, Tensor>,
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

    /// Takes the gradients of some of the `count` equal slices of `whole` out of `from`, and adds
    /// them to that of the whole. Each slice comes with its index.
    pub fn add_slices<'a>(
        &mut self,
        (whole, count): (&Tensor, usize),
        slices: impl Iterator<Item = (usize, &'a Tensor)>,
        from: &mut Self,
    ) -> Result<()> {
        let (len, mut parts) = (whole.elem_count() / count, vec![None; count]);
        for (index, slice) in slices {
            match from.floats.remove(&slice.id()) {
                Some(part) => {
                    vector::add_scaled(&mut self.of(whole)[index * len..][..len], 1.0, &part)
                }
                None => parts[index] = from.remove(slice)?,
            }
        }
        let Some(first) = parts.iter().flatten().next() else { return Ok(()) };
        let zeros = first.zeros_like()?;
        let parts = Vec::from_iter(parts.iter().map(|part| part.as_ref().unwrap_or(&zeros)));
        self.add_with(whole, || Tensor::cat(&parts, 0))
    }

    /// The whole gradient, on the tensor's device. A matrix may be some columns of a wider one.
    pub fn remove(&mut self, tensor: &Tensor) -> Result<Option<Tensor>> {
        for (stacked, sum) in std::mem::take(&mut self.stacks) {
            for ((tensor, _), block) in stacked.blocks.iter().zip(stacked.additions(&sum)?) {
                if tensor.track_op() {
                    self.add_tensor(tensor.id(), block.place()?)?;
                }
            }
        }
        if let Some(values) = self.floats.remove(&tensor.id()) {
            self.add_with(tensor, || Tensor::from_vec(values, tensor.shape(), tensor.device()))?;
        }
        Ok(self.tensors.remove(&tensor.id()))
    }
}

/// Additions to gradients that need an activation which was not kept. They wait for the backward
/// pass of the op that made it, whose kernel computes it again at little cost.
#[derive(Default)]
pub(crate) struct Waiting(Arc<Mutex<Vec<Deferred>>>);

/// Leads to a [`Waiting`] for as long as the backward pass that owns it exists. Gradient
/// checkpointing drops such passes, and nothing may wait for one of those.
#[derive(Clone, Default)]
pub(crate) struct WeakWaiting(Weak<Mutex<Vec<Deferred>>>);

impl WeakWaiting {
    pub fn upgrade(&self) -> Option<Waiting> {
        self.0.upgrade().map(Waiting)
    }
}

type Deferred = Box<dyn FnOnce(&Array, &mut Gradients) -> Result<()> + Send>;

impl Waiting {
    pub fn downgrade(&self) -> WeakWaiting {
        WeakWaiting(Arc::downgrade(&self.0))
    }

    pub(super) fn push(&self, addition: Deferred) {
        self.0.lock().push(addition);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// Makes them, now that the `activation` is there.
    pub(super) fn finish(&self, activation: &Array, to: &mut Gradients) -> Result<()> {
        self.0.lock().drain(..).try_for_each(|addition| addition(activation, to))
    }
}
