//! Attention for a model of your own.

use std::sync::Arc;

use candle_core::Tensor;

use super::forward::forward_rows;
use crate::arch::rope_frequencies;
use crate::engine::Backend;
use crate::engine::kernels::attention::{AttnMask, Heads};
use crate::engine::kernels::end_to_end;
use crate::error::{Result, ensure};
use crate::ops::{self, Angles, AnyOp, Pass, Rope, chain};

/// Scaled dot-product attention, with grouped queries and rotary positions. Unlike candle's fused
/// attention it passes gradients on, and it never stores the scores.
///
/// ```
/// use candle_tune::candle_core::{Device, Tensor};
/// use candle_tune::nn::{Attention, Pass};
///
/// // Four query heads and two key/value heads of size 8, for sequences of 3 and 2 tokens.
/// let attention = Attention::causal(4, 2, 8).rope(10_000.0);
/// let q = Tensor::randn(0f32, 1.0, (5, 32), &Device::Cpu)?;
/// let kv = Tensor::randn(0f32, 1.0, (5, 16), &Device::Cpu)?;
/// assert_eq!(attention.forward(&q, &kv, &kv, &[3, 2], &Pass::eval())?.dims(), [5, 32]);
/// # Ok::<(), candle_tune::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Attention {
    heads: Heads,
    rope_theta: Option<f64>,
}

impl Attention {
    /// Each token sees itself and the tokens before it.
    pub fn causal(num_heads: usize, num_kv_heads: usize, head_dim: usize) -> Self {
        let scale = (head_dim as f32).sqrt().recip();
        let heads = Heads::new(num_heads, num_kv_heads, head_dim, scale, AttnMask::Causal);
        Self { heads, rope_theta: None }
    }

    /// Each token sees its whole sequence.
    pub fn bidirectional(num_heads: usize, num_kv_heads: usize, head_dim: usize) -> Self {
        let mut attention = Self::causal(num_heads, num_kv_heads, head_dim);
        attention.heads.attn_mask = AttnMask::Full;
        attention
    }

    /// Rotates queries and keys by their positions first, as Llama does with this `rope_theta`.
    pub fn rope(self, theta: f64) -> Self {
        Self { rope_theta: Some(theta), ..self }
    }

    /// `q` is `[tokens, num_heads · head_dim]`, and so is the result. `k` and `v` are
    /// `[tokens, num_kv_heads · head_dim]`. The tokens are those of sequences of these `lengths`,
    /// one after another and without padding.
    pub fn forward(
        &self,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        lengths: &[usize],
        pass: &Pass,
    ) -> Result<Tensor> {
        let Self { heads, rope_theta } = *self;
        let Heads { num_heads, num_kv_heads, head_dim, .. } = heads;
        ensure!(
            num_heads > 0 && head_dim > 0 && num_heads.is_multiple_of(num_kv_heads),
            Config,
            "attention cannot have {num_heads} query heads and {num_kv_heads} key/value heads of size {head_dim}"
        );
        ensure!(
            rope_theta.is_none_or(|theta| theta > 0.0 && head_dim.is_multiple_of(2)),
            Config,
            "RoPE needs a positive theta and an even head size"
        );
        let tokens = lengths.iter().copied().fold(0, usize::saturating_add);
        let wanted =
            [heads.width(), heads.kv_width(), heads.kv_width()].map(|width| [tokens, width]);
        let given = [q, k, v].map(Tensor::dims);
        ensure!(
            given == wanted,
            Tensor,
            "q, k and v should have the shapes {wanted:?}, not {given:?}"
        );

        let mut ops = Vec::from_iter(rope_theta.map(|theta| {
            let frequencies = Vec::from_iter(rope_frequencies(theta as f32, head_dim));
            let positions = Vec::from_iter(lengths.iter().flat_map(|&len| 0..len as u32));
            let angles = Angles::new(&frequencies, &positions);
            Arc::new(Rope { angles, num_heads: num_heads + num_kv_heads, head_dim }) as AnyOp
        }));
        let sequences = end_to_end(lengths.iter().copied().filter(|&len| len > 0)).collect();
        ops.push(Arc::new(ops::Attention::new(heads, sequences)));
        let (x, backend) = (Tensor::cat(&[q, k, v], 1)?, Backend::of(q.device(), q.dtype())?);
        forward_rows(&x, x.dim(1)?, pass, &backend, |_| chain(ops))
    }
}
