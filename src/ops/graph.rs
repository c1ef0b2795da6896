//! Enters an op into candle's graph.
//!
//! A custom op has at most three inputs, and ours have hundreds of trainable tensors. So each
//! tensor passes through a [`Tap`], whose output is one meaningless number, and the op takes the
//! concatenation of these. Going backward, the op leaves the real gradients where the taps,
//! which candle visits after it, pick them up. No weight is copied on the way.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::DType::F32;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, Device, Layout, MetalStorage, Result, Shape,
    Storage, Tensor, TensorId, Var, bail,
};

use super::portable::{Backward, Context};
use super::{AnyOp, Floats, Gradients, Pass};
use crate::device::Backend;
use crate::kernels::Pool;
use crate::kernels::parallel::in_pool;

/// Runs `op` on `x`, a matrix on the backend's device. The result is `f32`.
pub(crate) fn apply(op: AnyOp, x: &Tensor, pass: &Pass, backend: &Backend) -> Result<Tensor> {
    let (state, trainable) = (Arc::<Mutex<State>>::default(), op.trainable());
    let x = if backend.is_fused() { x.to_dtype(F32)? } else { x.clone() }.contiguous()?;
    // The trainer needs no tap for a variable, and on a GPU each would cost several launches.
    let is_collected = |tensor: &&Tensor| pass.collector().is_some() && tensor.is_variable();
    let mut taps = vec![match trainable.iter().find(is_collected) {
        Some(_) => Var::zeros(1, F32, x.device())?.into_inner(),
        None => Tensor::zeros(1, F32, x.device())?,
    }];
    let tapped = Vec::from_iter(trainable.iter().filter(|tensor| !is_collected(tensor)).cloned());
    for tensor in &tapped {
        taps.push(tensor.apply_op1(Tap(state.clone(), x.device().clone()))?);
    }
    let (pool, collector) = (pass.pool().clone(), pass.collector().cloned());
    let node = Node {
        op,
        needs_dx: x.track_op(),
        tapped,
        backend: backend.clone(),
        pool,
        collector,
        state,
    };
    let (output, backward) = node.run(&x)?;
    *lock(&node.state) = State { output: Some(output), backward, gradients: HashMap::new() };
    x.apply_op2(&Tensor::cat(&taps, 0)?, node)
}

/// The input of an op that ignores it.
pub(crate) fn nothing(backend: &Backend) -> Result<Tensor> {
    Tensor::zeros((1, 1), F32, backend.device())
}

/// Takes the gradients of variables past candle, which would copy each one twice, and do so on a
/// thread pool of its own that knows neither our thread count nor a container's quota.
#[derive(Clone, Default)]
pub(crate) struct Collector(Arc<Mutex<Gradients>>);

impl Collector {
    /// Adds the gradients of `loss`, whose pass had this collector, to the sums so far.
    pub fn backward<'a>(&self, loss: &Tensor, vars: impl Iterator<Item = &'a Var>) -> Result<()> {
        let mut store = loss.backward()?;
        for var in vars {
            if let Some(gradient) = store.remove(var) {
                lock(&self.0).add_with(var, || Ok(gradient.detach()))?;
            }
        }
        Ok(())
    }

    pub fn take(&self, var: &Var) -> Result<Option<Tensor>> {
        lock(&self.0).remove_tensor(var)
    }
}

#[derive(Default)]
struct State {
    output: Option<(Storage, Shape)>,
    backward: Option<Backward>,
    /// For the taps.
    gradients: HashMap<TensorId, Tensor>,
}

fn lock<T>(state: &Mutex<T>) -> MutexGuard<'_, T> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

fn storage_of(tensor: &Tensor) -> Result<(Storage, Shape)> {
    // The copy is of the whole storage, so the tensor has to start where that does.
    let is_whole = tensor.layout().contiguous_offsets().is_some_and(|(start, _)| start == 0);
    let tensor = if is_whole { tensor.clone() } else { tensor.force_contiguous()? };
    let (storage, layout) = tensor.storage_and_layout();
    Ok((storage.try_clone(layout)?, layout.shape().clone()))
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
    pool: Pool,
    collector: Option<Collector>,
    state: Arc<Mutex<State>>,
}

impl Node {
    fn run(&self, x: &Tensor) -> Result<((Storage, Shape), Option<Backward>)> {
        let (op, pool, needs_dx) = (self.op.clone(), self.pool.clone(), self.needs_dx);
        if !self.backend.is_fused() {
            let x = x.detach().to_dtype(self.backend.dtype())?;
            let (y, backward) = op.portable(x.into(), needs_dx, &Context::new(&self.backend))?;
            return Ok((storage_of(&y.tensor.to_dtype(F32)?)?, backward));
        }
        let (y, backward) = in_pool(|| op.fused(pool.copy(Floats::of(x).view()).into(), needs_dx));
        let backward = backward.map(|backward| -> Backward {
            Box::new(move |dy, gradients| {
                let dy = Arc::new(pool.copy(Floats::of(&dy).view()));
                let dx = in_pool(|| backward(dy, gradients));
                dx.map(|dx| Tensor::from_slice(&dx, (dx.rows(), dx.cols()), &Device::Cpu))
                    .transpose()
            })
        });
        let shape = (y.data.rows(), y.data.cols()).into();
        Ok(((Storage::Cpu(CpuStorage::F32(y.data.to_vec())), shape), backward))
    }

    fn output(&self) -> Result<(Storage, Shape)> {
        Ok(lock(&self.state).output.take().expect("a node is applied once"))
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
        let backward = lock(&self.state).backward.take();
        let backward =
            backward.map_or_else(|| self.run(x).map(|again| again.1), |kept| Ok(Some(kept)))?;
        let collector = self.collector.clone().unwrap_or_default();
        let mut gradients = lock(&collector.0);
        let dy = dy.detach().contiguous()?;
        let dx = backward.map(|backward| backward(dy, &mut gradients)).transpose()?.flatten();
        for tensor in &self.tapped {
            let gradient = gradients.remove_tensor(tensor)?;
            lock(&self.state).gradients.extend(gradient.map(|gradient| (tensor.id(), gradient)));
        }
        let dx = match dx {
            Some(dx) => Some(dx.to_dtype(x.dtype())?),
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
        Ok(lock(&self.0).gradients.remove(&tensor.id()))
    }
}
