//! The state of the engine on tensors: its device, its primitives, and what it has uploaded.

use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};

use super::formulas::{Formulas, pick};
use crate::engine::Operand;
use crate::engine::args::Mask;
use crate::engine::device_matrix::DeviceMatrix;
use crate::engine::kernels::{Copies, Matrix};
use crate::engine::primitives::{DeviceMask, Primitives, Sum, Term};

#[derive(Clone)]
pub(crate) struct Tensors {
    pub(in crate::engine) device: Device,
    /// That of activations, and of the operands of products.
    pub(in crate::engine) dtype: DType,
    /// What takes the place of the formulas.
    pub(in crate::engine) kernels: Option<Arc<dyn Primitives>>,
    pub(in crate::engine) formulas: Formulas,
    pub(in crate::engine) memo: Arc<Copies>,
}

impl Tensors {
    pub fn primitives(&self) -> &dyn Primitives {
        self.kernels.as_deref().unwrap_or(&self.formulas)
    }

    /// About the values in a block of attention's scores. Logits come in four times as many.
    pub fn chunk(&self) -> usize {
        self.formulas.chunk
    }

    /// The matrix on the device. It is copied there once, and stays as long as the matrix.
    pub fn upload(&self, matrix: &Matrix) -> Result<Arc<DeviceMatrix>> {
        matrix.copies.get(
            |copy: &DeviceMatrix| copy.dtype == self.dtype && copy.device.same_device(&self.device),
            || DeviceMatrix::new(matrix, &self.device, self.dtype),
        )
    }

    /// Some rows of a weight, outside any graph.
    pub fn rows(&self, weight: &Operand, ids: &[u32], dtype: DType) -> Result<Tensor> {
        let frozen = |base, ids: &[u32]| self.primitives().rows(&*self.upload(base)?, ids, dtype);
        match weight {
            Operand::Frozen(base) => frozen(base, ids),
            Operand::Whole { values, transposed } => {
                pick(&Operand::flat(&values.detach(), *transposed)?, ids)?.to_dtype(dtype)
            }
            Operand::Patched { base, values, .. } => {
                let old = Vec::from_iter(ids.iter().map(|&id| id.min(base.rows() as u32 - 1)));
                let all = Tensor::cat(&[frozen(base, &old)?, values.detach().to_dtype(dtype)?], 0)?;
                pick(&all, &weight.order_of(ids, ids.len()))
            }
        }
    }

    /// In the type that products take, and out of any graph.
    pub(super) fn cast(&self, tensor: &Tensor) -> Result<Tensor> {
        tensor.detach().to_dtype(self.dtype)
    }

    pub(super) fn indices(&self, indices: &[u32]) -> Result<Tensor> {
        Tensor::new(indices, &self.device)
    }

    pub(super) fn sum(&self, terms: impl Into<Vec<Term>>, dtype: DType) -> Result<Tensor> {
        self.primitives().products(&[Sum { start: None, terms: terms.into() }], dtype)
    }

    pub(super) fn mask(&self, mask: &Mask) -> Result<DeviceMask> {
        let keys = mask.row_keys.iter().map(|&key| key as i64);
        let row_keys = self.once(&mask.row_keys, 0, || Tensor::from_iter(keys, &self.device))?;
        Ok(DeviceMask { mask: mask.clone(), row_keys })
    }

    pub(super) fn dropped(&self, x: &Tensor, mask: Option<&Mask>) -> Result<Tensor> {
        mask.map_or(Ok(x.clone()), |mask| self.primitives().dropout(x, &self.mask(mask)?))
    }

    /// What `make` gives, once for all calls that share `owner`.
    pub(super) fn once<K: ?Sized + Send + Sync + 'static, T: Clone + Send + Sync + 'static>(
        &self,
        owner: &Arc<K>,
        variant: u64,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let fits = |known: &(Arc<K>, u64, T)| Arc::ptr_eq(&known.0, owner) && known.1 == variant;
        let known = self.memo.get(fits, || make().map(|made| (owner.clone(), variant, made)))?;
        Ok(known.2.clone())
    }
}
