//! Moves layers between backends.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use candle_core::{Device, TensorId, Var};

use super::{ModuleTree, Part, Vector, Weight, for_each_part, for_each_part_mut};
use crate::engine::Backend;
use crate::engine::kernels::Matrix;
use crate::error::Result;

/// Makes the model compute on `backend`, with its adapter if it has one. Do it before training: a
/// trainer and any clone of the model keep the adapter's tensors where they were.
///
/// Quantized weights stay packed on the device. The host keeps the frozen weights that it has;
/// [`load_on`](crate::CausalLm::load_on) avoids that copy.
///
/// # Errors
///
/// If the device's memory runs out, the model is left in part on either backend. Move it back.
pub fn move_to(model: &mut impl ModuleTree, backend: &Backend) -> Result<()> {
    place(model, Some(backend))
}

/// Brings what has been put on the model to where its layers are.
pub(crate) fn settle(model: &mut impl ModuleTree) -> Result<()> {
    place(model, None)
}

/// Where the model's first layer is.
pub(crate) fn backend_of(model: &impl ModuleTree) -> Result<Backend> {
    let mut first = None;
    for_each_part(model, |_, _, part| {
        first.get_or_insert_with(|| match part {
            Part::Matrix(weight) => weight.backend.clone(),
            Part::Vector(vector) => vector.backend.clone(),
        });
        Ok(())
    })?;
    Ok(first.unwrap_or_else(Backend::cpu))
}

fn place(model: &mut impl ModuleTree, backend: Option<&Backend>) -> Result<()> {
    let (mut mover, mut outcome) = (Mover::default(), Ok(()));
    for_each_part_mut(model, |part| {
        if outcome.is_ok() {
            outcome = match part {
                Part::Matrix(weight) => mover.weight(weight, backend),
                Part::Vector(vector) => mover.vector(vector, backend),
            };
        }
    })?;
    outcome
}

impl Weight {
    /// A copy whose values the fused kernels can read.
    pub fn on_cpu(&self) -> Result<Self> {
        let mut copy = self.clone();
        Mover::default().weight(&mut copy, Some(&Backend::cpu()))?;
        Ok(copy)
    }

    /// A copy whose adapter alone they can read.
    pub fn with_adapter_on_cpu(&self) -> Result<Self> {
        let mut copy = self.clone();
        Mover::default().adapter(&mut copy, &Device::Cpu)?;
        Ok(copy)
    }
}

/// What has moved, so that tied layers go on sharing it.
#[derive(Default)]
struct Mover {
    vars: HashMap<TensorId, Var>,
    /// Each base with its copy on the host. The first is kept so that no other takes its address.
    bases: HashMap<*const Matrix, [Arc<Matrix>; 2]>,
}

impl Mover {
    fn var(&mut self, var: &mut Var, device: &Device) -> Result<()> {
        if let Some(moved) = self.vars.get(&var.id()) {
            *var = moved.clone();
        } else if !var.device().same_device(device) {
            let moved = Var::from_tensor(&var.as_detached_tensor().to_device(device)?)?;
            self.vars.insert(std::mem::replace(var, moved.clone()).id(), moved);
        }
        Ok(())
    }

    fn weight(&mut self, weight: &mut Weight, backend: Option<&Backend>) -> Result<()> {
        let backend = backend.unwrap_or(&weight.backend).clone();
        if backend.is_fused() {
            let both = match self.bases.entry(Arc::as_ptr(&weight.base)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => place.insert([weight.base.clone(), weight.base.on_host()?]),
            };
            weight.base = both[1].clone();
        } else {
            let (whole, parts) = (std::slice::from_ref(weight.matrix()), weight.matrix().parts());
            for matrix in if parts.is_empty() { whole } else { parts } {
                backend.tensors.upload(matrix)?;
            }
        }
        self.adapter(weight, backend.device())?;
        weight.backend = backend;
        Ok(())
    }

    fn adapter(&mut self, weight: &mut Weight, device: &Device) -> Result<()> {
        let Some(adapter) = &mut weight.adapter else { return Ok(()) };
        let mut vars = Vec::from_iter(adapter.trained.as_mut().map(|trained| &mut trained.values));
        if let Some(lora) = &mut adapter.lora {
            for factor in lora.initial.iter_mut().flatten() {
                *factor = factor.to_device(device)?;
            }
            vars.extend([&mut lora.a, &mut lora.b].into_iter().chain(&mut lora.magnitude));
        }
        vars.into_iter().try_for_each(|var| self.var(var, device))
    }

    fn vector(&mut self, vector: &mut Vector, backend: Option<&Backend>) -> Result<()> {
        let backend = backend.unwrap_or(&vector.backend).clone();
        vector.placed = vector.placed.to_device(backend.device())?;
        if let Some(var) = &mut vector.trained {
            self.var(var, backend.device())?;
        }
        vector.backend = backend;
        Ok(())
    }
}
