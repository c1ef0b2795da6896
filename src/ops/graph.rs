//! Enters a fused op into candle's graph.
//!
//! A custom op has at most three inputs, and ours have hundreds of trainable tensors. So each
//! tensor passes through a [`Tap`], whose output is one meaningless number, and the op takes the
//! concatenation of these. Going backward, the op leaves the real gradients where the taps,
//! which candle visits after it, pick them up. No weight is copied on the way.

use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{
    CpuStorage, CustomOp1, CustomOp2, DType, Layout, Result, Shape, Storage, StorageRef, Tensor,
    Var,
};

use super::{AnyOp, Backward, Gradients, Pass};
use crate::kernels::parallel::in_pool;
use crate::kernels::{Buffer, Pool, View};

/// Runs `op` on `x`, an `f32` matrix: fused on the CPU, and in its portable form elsewhere.
pub(crate) fn apply(op: AnyOp, x: &Tensor, pass: &Pass) -> Result<Tensor> {
    if !x.device().is_cpu() {
        return op.portable(x);
    }
    let state = Arc::<Mutex<State>>::default();
    let mut taps = vec![Tensor::zeros(1, DType::F32, x.device())?];
    for tensor in op.trainable() {
        taps.push(tensor.apply_op1(Tap(state.clone()))?);
    }
    let (pool, collector) = (pass.pool().clone(), pass.collector().clone());
    let node = Node { op, needs_dx: x.track_op(), pool, collector, state };
    x.contiguous()?.apply_op2(&Tensor::cat(&taps, 0)?, node)
}

/// Takes the gradients of variables past candle, which would copy each one twice, and do so on a
/// thread pool of its own that knows neither our thread count nor a container's quota.
#[derive(Clone, Default)]
pub(crate) struct Collector(Arc<Mutex<Option<Gradients>>>);

impl Collector {
    fn replace(&self, gradients: Option<Gradients>) -> Option<Gradients> {
        std::mem::replace(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner), gradients)
    }

    /// Adds the gradients of `loss`, whose passes had this collector, to those of `vars` in `sums`.
    pub fn backward<'a>(
        &self,
        loss: &Tensor,
        vars: impl Iterator<Item = &'a Var>,
        sums: Gradients,
    ) -> Result<Gradients> {
        self.replace(Some(sums));
        let store = loss.backward();
        let (mut sums, mut store) = (self.replace(None).unwrap_or_default(), store?);
        for var in vars {
            if let Some(gradient) = store.remove(var) {
                sums.add(var, gradient.flatten_all()?.to_vec1()?);
            }
        }
        Ok(sums)
    }
}

#[derive(Default)]
struct State {
    backward: Option<Backward>,
    gradients: Gradients,
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Node {
    op: AnyOp,
    needs_dx: bool,
    pool: Pool,
    collector: Collector,
    state: Arc<Mutex<State>>,
}

impl Node {
    fn forward(&self, x: View<'_>) -> (Arc<Buffer>, Option<Backward>) {
        let (y, backward) =
            in_pool(|| self.op.clone().fused(self.pool.copy(x).into(), self.needs_dx));
        (y.data, backward)
    }
}

impl CustomOp2 for Node {
    fn name(&self) -> &'static str {
        "candle-tune"
    }

    fn cpu_fwd(
        &self,
        x: &CpuStorage,
        layout: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let (rows, cols) = layout.shape().dims2()?;
        let x = &x.as_slice()?[layout.start_offset()..][..rows * cols];
        let (y, backward) = self.forward(View::new(x, rows, cols));
        lock(&self.state).backward = backward;
        Ok((CpuStorage::F32(y.to_vec()), (y.rows(), y.cols()).into()))
    }

    fn bwd(
        &self,
        x: &Tensor,
        taps: &Tensor,
        _: &Tensor,
        dy: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        // A backward pass frees its activations as it goes, so a second one has to make them again.
        let backward = lock(&self.state).backward.take();
        let backward = backward.or_else(|| self.forward(Floats::of(x).view()).1);
        let dy = Arc::new(self.pool.copy(Floats::of(&dy.contiguous()?).view()));
        let collected = self.collector.replace(None);
        let (is_collecting, mut gradients) = (collected.is_some(), collected.unwrap_or_default());
        let dx = in_pool(|| backward?(dy, &mut gradients));
        if is_collecting {
            let derived = self.op.trainable().into_iter().filter(|tensor| !tensor.is_variable());
            let own = derived.filter_map(|tensor| gradients.0.remove_entry(&tensor.id())).collect();
            self.collector.replace(Some(std::mem::replace(&mut gradients, Gradients(own))));
        }
        lock(&self.state).gradients = gradients;
        let dx = match dx {
            Some(dx) => Some(Tensor::from_slice(&dx, x.shape(), x.device())?),
            None => self.needs_dx.then(|| x.zeros_like()).transpose()?,
        };
        Ok((dx, Some(taps.zeros_like()?)))
    }
}

struct Tap(Arc<Mutex<State>>);

impl CustomOp1 for Tap {
    fn name(&self) -> &'static str {
        "candle-tune-tap"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((CpuStorage::F32(vec![0.0]), 1.into()))
    }

    fn bwd(&self, tensor: &Tensor, _: &Tensor, _: &Tensor) -> Result<Option<Tensor>> {
        let gradient = lock(&self.0).gradients.remove(tensor);
        gradient.map(|values| Tensor::from_vec(values, tensor.shape(), tensor.device())).transpose()
    }
}

/// The values of a contiguous `f32` tensor on the CPU, where they lie.
pub(crate) struct Floats<'a> {
    storage: StorageRef<'a>,
    layout: &'a Layout,
}

impl<'a> Floats<'a> {
    pub fn of(tensor: &'a Tensor) -> Self {
        let (storage, layout) = tensor.storage_and_layout();
        Self { storage, layout }
    }

    /// The values as a matrix whose rows are the first dimension.
    pub fn view(&self) -> View<'_> {
        View::new(self, self.layout.dims()[0], self.layout.dims()[1..].iter().product())
    }
}

impl Deref for Floats<'_> {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        match (&*self.storage, self.layout.contiguous_offsets()) {
            (Storage::Cpu(CpuStorage::F32(values)), Some((start, end))) => &values[start..end],
            _ => unreachable!("the kernels are given contiguous f32 tensors on the CPU"),
        }
    }
}
