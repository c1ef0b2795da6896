//! Layer norm and RMS norm.

use std::sync::Arc;

use candle_core::Tensor;

use super::forward::forward_rows;
use super::{Pass, Vector};
use crate::engine::kernels::norm::Normalizer;
use crate::error::{Result, ensure};
use crate::ops::{AnyOp, Normalize};

/// A norm over the last dimension. Unlike candle's fused norms, it passes gradients on.
#[derive(Clone, Debug)]
pub struct Norm {
    normalizer: Normalizer,
    /// Whether it multiplies by `1 + weight`.
    pub(crate) is_zero_centered: bool,
    pub(crate) weight: Vector,
    pub(crate) bias: Option<Vector>,
}

impl Norm {
    /// `(x - mean) / sqrt(variance + epsilon) * weight + bias`
    pub fn layer(weight: &Tensor, bias: Option<&Tensor>, epsilon: f64) -> Result<Self> {
        Self::new(true, weight, bias, epsilon)
    }

    /// `x / sqrt(mean(x²) + epsilon) * weight`
    pub fn rms(weight: &Tensor, epsilon: f64) -> Result<Self> {
        Self::new(false, weight, None, epsilon)
    }

    fn new(centered: bool, weight: &Tensor, bias: Option<&Tensor>, epsilon: f64) -> Result<Self> {
        ensure!(
            (0.0..f64::INFINITY).contains(&epsilon),
            Config,
            "a norm's epsilon must be 0 or more, not {epsilon}"
        );
        let width = weight.elem_count();
        Ok(Self {
            normalizer: Normalizer { centered, epsilon: epsilon as f32 },
            is_zero_centered: false,
            weight: Vector::new(weight, width)?,
            bias: bias.map(|bias| Vector::new(bias, width)).transpose()?,
        })
    }

    /// Normalizes `[.., width]`.
    pub fn forward(&self, x: &Tensor, pass: &Pass) -> Result<Tensor> {
        forward_rows(x, self.weight.base.elem_count(), pass, &self.weight.backend, |_| {
            self.op(pass) as AnyOp
        })
    }

    pub(crate) fn op(&self, pass: &Pass) -> Arc<Normalize> {
        let bias = self.bias.as_ref().map(|bias| bias.resolve(pass));
        let Self { normalizer, is_zero_centered, .. } = *self;
        Arc::new(Normalize {
            normalizer,
            weight: self.weight.resolve(pass),
            bias,
            is_zero_centered,
        })
    }
}
