//! Layer norm and RMS norm.

use std::sync::Arc;

use candle_core::Tensor;

use super::{Pass, forward_rows, frozen_vector};
use crate::error::Result;
use crate::kernels::norm::Normalizer;
use crate::ops::{AnyOp, Normalize};

/// A frozen norm over the last dimension. Unlike candle's fused norms, it passes gradients on.
#[derive(Debug)]
pub struct Norm(Arc<Normalize>);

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
        let width = weight.elem_count();
        Ok(Self(Arc::new(Normalize {
            normalizer: Normalizer { centered, epsilon: epsilon as f32 },
            weight: frozen_vector(weight, width)?,
            bias: bias.map(|bias| frozen_vector(bias, width)).transpose()?,
        })))
    }

    /// Normalizes `[.., width]`.
    pub fn forward(&self, x: &Tensor, pass: &Pass) -> Result<Tensor> {
        forward_rows(x, self.0.weight.elem_count(), pass, |_| self.op())
    }

    pub(crate) fn op(&self) -> AnyOp {
        self.0.clone()
    }

    /// The weight and the bias.
    pub(crate) fn vectors(&self) -> [Option<&Tensor>; 2] {
        [Some(&self.0.weight), self.0.bias.as_ref()]
    }
}
