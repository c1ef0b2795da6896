//! The embedding layer.

use std::sync::Arc;

use candle_core::{DType, Tensor};

use super::{Kind, Pass, Weight};
use crate::error::{Result, ensure, error};
use crate::ops::{self, AnyOp, Lookup};

/// A frozen table with one row per token, plus an adapter's update once one is injected.
#[derive(Clone, Debug)]
pub struct Embedding {
    pub(crate) weight: Weight,
    /// A token whose part of the adapter is never trained.
    pub(crate) padding: Option<u32>,
}

impl Embedding {
    /// Copies `table`, `[vocabulary, dim]`. A 16-bit table stays in 16 bits.
    pub fn new(table: &Tensor) -> Result<Self> {
        Ok(Self { weight: Weight::from_tensor(Kind::Embedding, table)?, padding: None })
    }

    /// Maps integer ids of any shape to `[.., dim]` in `f32`, on the table's device.
    pub fn forward(&self, ids: &Tensor, pass: &Pass) -> Result<Tensor> {
        ensure!(
            ids.dtype().is_int(),
            Tensor,
            "an embedding takes integer ids, not {:?}",
            ids.dtype()
        );
        ensure!(ids.elem_count() > 0, Tensor, "a layer was given the empty shape {:?}", ids.dims());
        let flat = ids.flatten_all()?.to_dtype(DType::I64)?.to_vec1::<i64>()?;
        let flat = flat.into_iter().map(|id| self.check(id)).collect::<Result<_>>()?;
        let backend = &self.weight.backend;
        let y = ops::apply(self.op(flat, pass), &ops::nothing(backend)?, pass, backend)?;
        Ok(y.reshape([ids.dims(), &[self.weight.base.cols()]].concat())?)
    }

    /// The id, if the table has such a row.
    pub(crate) fn check(&self, id: i64) -> Result<u32> {
        let size = self.weight.rows();
        let known = u32::try_from(id).ok().filter(|&id| (id as usize) < size);
        known.ok_or_else(|| {
            error!(Data, "token id {id} is outside the model's vocabulary of {size} tokens")
        })
    }

    /// The op for ids that have been [checked](Self::check).
    pub(crate) fn op(&self, ids: Vec<u32>, pass: &Pass) -> AnyOp {
        let (table, factors) = self.weight.resolve(pass, ids.len());
        let magnitude = factors.as_ref().and_then(|factors| factors.magnitude.clone());
        let lookup: AnyOp = Arc::new(Lookup { table, factors, padding: self.padding, ids });
        let Some(magnitude) = magnitude else { return lookup };
        magnitude.after(lookup, None)
    }
}
