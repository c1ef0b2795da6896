//! The values of a contiguous `f32` tensor on the CPU, where they lie.

use std::cell::Cell;
use std::ops::Deref;

use candle_core::{CpuStorage, InplaceOp1, Layout, Result, Storage, StorageRef, Tensor, bail};

use crate::engine::kernels::View;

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

    /// Changes the values in place.
    pub fn edit(tensor: &Tensor, change: impl FnOnce(&mut [f32]) -> Result<()>) -> Result<()> {
        tensor.inplace_op1(&Edit(Cell::new(Some(change))))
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

struct Edit<F>(Cell<Option<F>>);

impl<F: FnOnce(&mut [f32]) -> Result<()>> InplaceOp1 for Edit<F> {
    fn name(&self) -> &'static str {
        "candle-tune-edit"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        match (storage, layout.contiguous_offsets(), self.0.take()) {
            (CpuStorage::F32(values), Some((start, end)), Some(change)) => {
                change(&mut values[start..end])
            }
            _ => bail!("only a contiguous f32 tensor can be changed in place"),
        }
    }
}
