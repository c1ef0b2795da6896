//! Enters an op into candle's graph.
//!
//! A custom op has at most three inputs, and ours have hundreds of trainable tensors. So each
//! tensor passes through a [`Tap`], whose output is one meaningless number, and the op takes the
//! concatenation of these. Going backward, the op leaves the real gradients where the taps,
//! which candle visits after it, pick them up. No weight is copied on the way.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::DType::F32;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, Device, Layout, MetalStorage, Result, Shape,
    Storage, Tensor, TensorId, Var, bail,
};
use parking_lot::Mutex;

use super::Pass;
use super::op::{AnyOp, Backward, Context, run};
use crate::engine::{Array, Backend, storage_of};

/// Runs `op` on `x`, a matrix on the backend's device. The result is `f32`.
pub(crate) fn apply(op: AnyOp, x: &Tensor, pass: &Pass, backend: &Backend) -> Result<Tensor> {
    let (state, trainable) = (Arc::<Mutex<State>>::default(), op.trainable());
    let x = x.contiguous()?;
    // The trainer needs no tap for a variable, and on a GPU each would cost several launches.
    let is_collected = |tensor: &&Tensor| pass.collector.is_some() && tensor.is_variable();
    let mut taps = vec![match trainable.iter().find(is_collected) {
        Some(_) => Var::zeros(1, F32, x.device())?.into_inner(),
        None => Tensor::zeros(1, F32, x.device())?,
    }];
    let tapped = Vec::from_iter(trainable.iter().filter(|tensor| !is_collected(tensor)).cloned());
    for tensor in &tapped {
        taps.push(tensor.apply_op1(Tap(state.clone(), x.device().clone()))?);
    }
    let (needs_dx, backend, pass) = (x.track_op(), backend.clone(), pass.clone());
    let node = Node { op, needs_dx, tapped, backend, pass, state };
    let (y, backward) = node.run(&x)?;
    *node.state.lock() =
        State { output: Some(y.to_storage()?), backward, gradients: HashMap::new() };
    x.apply_op2(&Tensor::cat(&taps, 0)?, node)
}

/// The input of an op that ignores it.
pub(crate) fn nothing(backend: &Backend) -> Result<Tensor> {
    Tensor::zeros((1, 1), F32, backend.device())
}

#[derive(Default)]
struct State {
    output: Option<(Storage, Shape)>,
    backward: Backward,
    /// For the taps.
    gradients: HashMap<TensorId, Tensor>,
}

/// The forward pass of a custom op on each device, from a method `output`.
macro_rules! forward {
    ($($input:ident),+) => {
        forward!(@one cpu_fwd Cpu CpuStorage, $($input),+);
        forward!(@one cuda_fwd Cuda CudaStorage, $($input),+);
        forward!(@one metal_fwd Metal MetalStorage, $($input),+);
    };
    (@one $method:ident $variant:ident $storage:ident, $($input:ident),+) => {
        fn $method(&self, $($input: &$storage, _: &Layout),+) -> Result<($storage, Shape)> {
            match self.output()? {
                (Storage::$variant(storage), shape) => Ok((storage, shape)),
                _ => bail!("a layer's tensors are not on the device of its input"),
            }
        }
    };
}

struct Node {
    op: AnyOp,
    needs_dx: bool,
    tapped: Vec<Tensor>,
    backend: Backend,
    pass: Pass,
    state: Arc<Mutex<State>>,
}

impl Node {
    fn run(&self, x: &Tensor) -> Result<(Array, Backward)> {
        let backend = self.backend.for_call(self.pass.is_in_step());
        let cx = Context::of(&*self.op, &backend, &self.pass.pool)?;
        let x = x.detach().to_dtype(self.backend.dtype())?;
        let forward = || self.op.clone().forward(cx.engine.import(&x).into(), self.needs_dx, &cx);
        let (y, backward) = self.backend.run(forward)?;
        Ok((y.data, backward))
    }

    fn output(&self) -> Result<(Storage, Shape)> {
        Ok(self.state.lock().output.take().expect("a node is applied once"))
    }
}

impl CustomOp2 for Node {
    fn name(&self) -> &'static str {
        "candle-tune"
    }

    forward!(_x, _taps);

    fn bwd(
        &self,
        x: &Tensor,
        taps: &Tensor,
        _: &Tensor,
        dy: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        // A backward pass frees its activations as it goes, so a second one has to make them again.
        let backward = self.state.lock().backward.take();
        let backward =
            backward.map_or_else(|| self.run(x).map(|again| again.1), |kept| Ok(Some(kept)))?;
        let collector = self.pass.collector.clone().unwrap_or_default();
        let gradients = &mut *collector.0.lock();
        let dy = self.backend.new_engine(&self.pass.pool).import(&dy.detach().contiguous()?);
        let dx = self.backend.run(|| run(backward, dy, gradients))?;
        for tensor in &self.tapped {
            let gradient = gradients.remove(tensor)?.map(|whole| whole.contiguous()).transpose()?;
            self.state.lock().gradients.extend(gradient.map(|gradient| (tensor.id(), gradient)));
        }
        let dx = match dx {
            Some(dx) => Some(dx.into_tensor()?.to_dtype(x.dtype())?),
            None => self.needs_dx.then(|| x.zeros_like()).transpose()?,
        };
        Ok((dx, Some(taps.zeros_like()?)))
    }
}

struct Tap(Arc<Mutex<State>>, Device);

impl Tap {
    fn output(&self) -> Result<(Storage, Shape)> {
        storage_of(&Tensor::zeros(1, F32, &self.1)?)
    }
}

impl CustomOp1 for Tap {
    fn name(&self) -> &'static str {
        "candle-tune-tap"
    }

    forward!(_tensor);

    fn bwd(&self, tensor: &Tensor, _: &Tensor, _: &Tensor) -> Result<Option<Tensor>> {
        Ok(self.0.lock().gradients.remove(&tensor.id()))
    }
}
