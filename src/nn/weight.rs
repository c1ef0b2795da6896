//! A frozen matrix and the adapter on it: what `Linear` and `Embedding` have in common.

use std::fmt;
use std::sync::Arc;

use candle_core::{DType, Tensor, Var};

use crate::error::{Result, ensure};
use crate::kernels::gemm::{Write, product};
use crate::kernels::{Matrix, Values, View, ViewMut};
use crate::ops::{Factors, Floats, Pass};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    /// `[out, in]`
    Linear,
    /// Also `[out, in]` here, but transposed in its checkpoint, which PEFT wants to be told.
    Conv1D,
    /// `[vocabulary, dim]`, that is `[in, out]`
    Embedding,
}

/// The settings of a whole adapter. A layer's own rank and alpha may differ.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Settings {
    pub rank: usize,
    pub alpha: f64,
    pub dropout: f64,
    pub rslora: bool,
}

/// One layer's part of an adapter.
pub(crate) struct Adapter {
    /// The layer's path, which keys its dropout.
    pub path: String,
    pub settings: Settings,
    pub alpha: f64,
    /// `[rank, in]`
    pub a: Var,
    /// `[out, rank]`
    pub b: Var,
    pub enabled: bool,
    /// The base plus the update. The base stays beside it, so unmerging is exact.
    pub merged: Option<Arc<Matrix>>,
}

impl Adapter {
    pub fn rank(&self) -> usize {
        self.a.dims()[0]
    }

    fn scale(&self) -> f32 {
        let rank = self.rank() as f64;
        (self.alpha / if self.settings.rslora { rank.sqrt() } else { rank }) as f32
    }

    /// Whether the factors take part in the forward pass.
    pub fn is_live(&self) -> bool {
        self.enabled && self.merged.is_none()
    }
}

pub(crate) struct Weight {
    pub kind: Kind,
    /// Tied layers share this, and nothing ever writes to it.
    pub base: Arc<Matrix>,
    pub adapter: Option<Adapter>,
}

impl Weight {
    pub fn new(kind: Kind, base: impl Into<Arc<Matrix>>) -> Self {
        Self { kind, base: base.into(), adapter: None }
    }

    /// Copies a matrix, in its own precision if that is 16 bits.
    pub(super) fn from_tensor(kind: Kind, tensor: &Tensor) -> Result<Self> {
        let (rows, cols) = tensor.dims2()?;
        ensure!(
            rows * cols > 0,
            Tensor,
            "a weight cannot have the empty shape {:?}",
            tensor.dims()
        );
        let flat = tensor.flatten_all()?;
        let values = match tensor.dtype() {
            DType::BF16 => Values::Bf16(flat.to_vec1()?),
            DType::F16 => Values::F16(flat.to_vec1()?),
            _ => Values::F32(flat.to_dtype(DType::F32)?.to_vec1()?),
        };
        Ok(Self::new(kind, Matrix::new(values, rows, cols)))
    }

    /// The widths of the input and the output.
    pub fn features(&self) -> (usize, usize) {
        match self.kind {
            Kind::Embedding => (self.base.rows(), self.base.cols()),
            Kind::Linear | Kind::Conv1D => (self.base.cols(), self.base.rows()),
        }
    }

    /// The matrix that the layer computes with: the base, unless an adapter is merged and on.
    pub fn matrix(&self) -> &Arc<Matrix> {
        match &self.adapter {
            Some(Adapter { enabled: true, merged: Some(merged), .. }) => merged,
            _ => &self.base,
        }
    }

    pub fn is_merged(&self) -> bool {
        !Arc::ptr_eq(self.matrix(), &self.base)
    }

    pub fn matrix_mut(&mut self) -> &mut Arc<Matrix> {
        match &mut self.adapter {
            Some(Adapter { enabled: true, merged: Some(merged), .. }) => merged,
            _ => &mut self.base,
        }
    }

    /// The matrix and the factors that a forward pass over `rows` rows uses.
    pub(super) fn resolve(&self, pass: &Pass, rows: usize) -> (Arc<Matrix>, Option<Factors>) {
        if let Some(probe) = pass.probe() {
            return (probe.weight(&self.base), None);
        }
        let factors = self.adapter.as_ref().filter(|adapter| adapter.is_live()).map(|adapter| {
            let probability =
                if self.kind == Kind::Embedding { 0.0 } else { adapter.settings.dropout };
            Factors {
                a: pass.tensor(&adapter.a),
                b: pass.tensor(&adapter.b),
                scale: adapter.scale(),
                dropout: pass.mask(&adapter.path, probability, rows),
            }
        });
        (self.matrix().clone(), factors)
    }

    /// Adds the update to a copy of the base, in `f32` because fewer bits would round much of it away.
    pub fn merge(&mut self) {
        let Some(adapter) = &mut self.adapter else { return };
        let (rows, cols) = (self.base.rows(), self.base.cols());
        let mut values = self.base.to_f32();
        {
            let a = Floats::of(&adapter.a);
            let b: Vec<_> = Floats::of(&adapter.b).iter().map(|b| b * adapter.scale()).collect();
            let b = View::new(&b, adapter.b.dims()[0], adapter.rank());
            let (left, right) =
                if self.kind == Kind::Embedding { (a.view().t(), b.t()) } else { (b, a.view()) };
            product(ViewMut::new(&mut values, rows, cols), Write::Add, left, right);
        }
        adapter.merged = Some(Arc::new(Matrix::new(Values::F32(values), rows, cols)));
    }
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (inputs, outputs) = self.features();
        write!(f, "{inputs} -> {outputs}")?;
        self.matrix().format().iter().try_for_each(|format| write!(f, " in {}", format.method))?;
        self.adapter.iter().try_for_each(|adapter| write!(f, " with rank {}", adapter.rank()))
    }
}
