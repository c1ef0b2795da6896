//! The linear layer.

use candle_core::Tensor;

use super::forward::forward_rows;
use super::{Kind, Pass, Vector, Weight};
use crate::error::{Result, ensure};
use crate::ops::{AnyOp, LinearLayer, Projection, projections};

/// `x·Wᵀ + bias` with a frozen weight and bias, until an adapter changes them.
#[derive(Clone, Debug)]
pub struct Linear {
    pub(crate) weight: Weight,
    pub(crate) bias: Option<Vector>,
}

impl Linear {
    /// Copies `weight`, `[out, in]`, and `bias`, `[out]`. A 16-bit weight stays in 16 bits. The layer
    /// computes on the weight's device, and on a GPU in `bf16` if the weight is.
    pub fn new(weight: &Tensor, bias: Option<&Tensor>) -> Result<Self> {
        let weight = Weight::from_tensor(Kind::Linear, weight)?;
        let bias = bias.map(|bias| Vector::new(bias, weight.base.rows())).transpose()?;
        Ok(Self { weight, bias })
    }

    /// Maps `[.., in]` to `[.., out]`.
    pub fn forward(&self, x: &Tensor, pass: &Pass) -> Result<Tensor> {
        ensure!(
            !self.weight.kind.is_experts(),
            Model,
            "this layer stands for all experts of a block, so only its model can run it"
        );
        forward_rows(x, self.weight.base.cols(), pass, &self.weight.backend, |rows| {
            Self::op(&[self], pass, rows)
        })
    }

    pub(crate) fn projection(&self, pass: &Pass, rows: usize) -> Projection {
        let (weight, factors) = self.weight.resolve(pass, rows);
        let bias = self.bias.as_ref().map(|bias| bias.resolve(pass));
        Projection { layer: LinearLayer { weight, bias, factors }, probe: pass.probing() }
    }

    /// One op for layers that read the same input; their outputs lie side by side.
    pub(crate) fn op(layers: &[&Self], pass: &Pass, rows: usize) -> AnyOp {
        projections(layers.iter().map(|layer| layer.projection(pass, rows)).collect())
    }
}
