//! The state of the engine on tensors: its device, its primitives, and what it has uploaded.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};
use parking_lot::Mutex;

use super::formulas::{Formulas, pick};
use crate::engine::Angles;
use crate::engine::Operand;
use crate::engine::args::Mask;
use crate::engine::device_matrix::DeviceMatrix;
use crate::engine::kernels::{Copies, Matrix, end_to_end};
use crate::engine::primitives::{DeviceMask, Primitives, Sum, Term};
use crate::engine::stacked::{Addition, Stacked, as_matrix};

#[derive(Clone)]
pub(crate) struct Tensors {
    pub(in crate::engine) device: Device,
    /// That of activations, and of the operands of products.
    pub(in crate::engine) dtype: DType,
    /// What takes the place of the formulas.
    pub(in crate::engine) kernels: Option<Arc<dyn Primitives>>,
    pub(in crate::engine) formulas: Formulas,
    /// These two last for one call of a model.
    memo: Arc<Copies>,
    pub(super) packed: Arc<Mutex<HashMap<Stacked, Tensor>>>,
    /// For each set of RoPE's frequencies, the angles at the first so many positions.
    rope_tables: Arc<Mutex<HashMap<Vec<u32>, Tensor>>>,
}

impl Tensors {
    /// In `f32` on the CPU, with the formulas.
    pub(in crate::engine) fn new() -> Self {
        Self {
            device: Device::Cpu,
            dtype: DType::F32,
            kernels: None,
            formulas: Formulas { chunk: 1 << 20 },
            memo: Arc::default(),
            packed: Arc::default(),
            rope_tables: Arc::default(),
        }
    }

    /// The same for another call of a model.
    pub(in crate::engine) fn afresh(&self) -> Self {
        Self { memo: Arc::default(), packed: Arc::default(), ..self.clone() }
    }

    pub fn primitives(&self) -> &dyn Primitives {
        self.kernels.as_deref().unwrap_or(&self.formulas)
    }

    /// About the values in a block of attention's scores.
    pub fn chunk(&self) -> usize {
        self.formulas.chunk
    }

    /// About the logits that a loss takes at once.
    pub fn logits_chunk(&self) -> usize {
        4 * self.chunk()
    }

    /// The matrix on the device. It is copied there once, and stays as long as the matrix.
    pub fn upload(&self, matrix: &Arc<Matrix>) -> Result<Arc<DeviceMatrix>> {
        matrix.copies.get(
            |copy: &DeviceMatrix| copy.dtype == self.dtype && copy.device.same_device(&self.device),
            || DeviceMatrix::new(&*matrix.on_host()?, &self.device, self.dtype),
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

    /// The values of `f32` tensors end to end.
    pub fn flattened(&self, tensors: &[Tensor]) -> Result<Tensor> {
        let places = Vec::from_iter(end_to_end(tensors.iter().map(Tensor::elem_count)));
        let len = places.last().map_or(0, |last| last.end);
        let (all, mut additions) = (Tensor::zeros(len, DType::F32, &self.device)?, Vec::new());
        for (tensor, place) in tensors.iter().zip(places) {
            let from = as_matrix(tensor)?;
            let to = all.narrow(0, place.start, place.len())?.reshape(from.shape())?;
            additions.push(Addition { to, column: 0, from });
        }
        self.primitives().add_each(&additions, None).map(|()| all)
    }

    /// Matrices of zeros in one buffer. Each begins where cuBLAS can read it fastest.
    pub(super) fn zeros(&self, shapes: &[(usize, usize)], dtype: DType) -> Result<Vec<Tensor>> {
        let sizes = shapes.iter().map(|(rows, cols)| (rows * cols).next_multiple_of(128));
        let places = Vec::from_iter(end_to_end(sizes));
        let Some(last) = places.last() else { return Ok(Vec::new()) };
        let all = Tensor::zeros(last.end, dtype, &self.device)?;
        let matrix = |(&(rows, cols), place): (_, Range<usize>)| {
            all.narrow(0, place.start, rows * cols)?.reshape((rows, cols))
        };
        shapes.iter().zip(places).map(matrix).collect()
    }

    /// A row `[cos | sin]` for each token, from a table that stays on the device.
    pub(super) fn angles(&self, angles: &Angles) -> Result<Tensor> {
        if !angles.stretched.is_empty() {
            return Tensor::from_slice(angles.values(), (angles.positions.len(), ()), &self.device);
        }
        let len = angles.positions.iter().max().map_or(0, |&last| last as usize + 1);
        let key = [&angles.frequencies[..], &[angles.gain]].concat();
        let key = bytemuck::cast_slice(&key);
        let mut tables = self.rope_tables.lock();
        let fits =
            |table: &Tensor| table.dims()[0] >= len && table.device().same_device(&self.device);
        if !tables.get(key).is_some_and(fits) {
            let len = len.next_power_of_two();
            let values =
                Vec::from_iter((0..len as u32).flat_map(|at| angles.row(&angles.frequencies, at)));
            tables.insert(key.into(), Tensor::from_vec(values, (len, ()), &self.device)?);
        }
        pick(&tables[key], &angles.positions)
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
