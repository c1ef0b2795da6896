//! A bias or a norm's weight.

use candle_core::{DType, Device, Tensor, Var};

use super::Pass;
use crate::engine::Backend;
use crate::error::{Result, ensure};

#[derive(Clone, Debug)]
pub(crate) struct Vector {
    /// In `f32`, on the CPU. Nothing ever writes to it.
    pub base: Tensor,
    /// The same on the backend's device.
    pub placed: Tensor,
    pub backend: Backend,
    /// An adapter's values, which take the place of the base while it is `enabled`.
    pub trained: Option<Var>,
    pub enabled: bool,
}

impl Vector {
    /// Copies the tensor.
    pub fn new(tensor: &Tensor, len: usize) -> Result<Self> {
        ensure!(
            len > 0 && tensor.dims() == [len],
            Tensor,
            "expected a vector of length {len}, not the shape {:?}",
            tensor.dims()
        );
        let base = Tensor::new(tensor.to_dtype(DType::F32)?.to_vec1::<f32>()?, &Device::Cpu)?;
        let (placed, backend) =
            (base.to_device(tensor.device())?, Backend::of(tensor.device(), tensor.dtype())?);
        Ok(Self { base, placed, backend, trained: None, enabled: true })
    }

    /// The values that a forward pass uses.
    pub fn resolve(&self, pass: &Pass) -> Tensor {
        let trained = self.trained.as_ref().filter(|_| self.enabled && pass.probe().is_none());
        trained.map_or_else(|| self.placed.clone(), |var| pass.tensor(var))
    }
}
