//! What the ops ask of an engine.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::args::*;
use super::kernels::activation::ClampedSwiglu;
use super::{Array, Gradients};

/// The calls are coarse, so that an engine is free to fuse. It may work in place in an array that
/// it gets by value. A call that takes [`Gradients`] adds to those of the tensors that are trained.
pub(crate) trait Engine: Send + Sync {
    /// `x` is a contiguous matrix on the engine's device.
    fn import(&self, x: &Tensor) -> Array;

    fn add(&self, x: Array, y: &Array) -> Result<Array>;
    fn sub(&self, x: &Array, y: Array) -> Result<Array>;
    fn scale(&self, x: Array, factor: f32) -> Result<Array>;
    /// Multiplies each row by the first value in its row of `factors`, which may have one for all.
    fn scale_rows(&self, x: Array, factors: &Array) -> Result<Array>;
    fn sum_rows(&self, x: &Array) -> Result<Array>;
    /// One column: each row's dot product with its row of `y`, which may have one for all.
    fn dot_rows(&self, x: &Array, y: &Array) -> Result<Array>;
    /// Each row is the sum of `count` rows among those of all `parts`. `places` lists them.
    fn sum_picked(&self, parts: Vec<Array>, places: &[u32], count: usize) -> Result<Array>;

    fn narrow(&self, x: &Array, dim: usize, range: Range<usize>) -> Result<Array>;
    fn cat(&self, parts: Vec<Array>, dim: usize) -> Result<Array>;
    fn select_rows(&self, x: &Array, rows: &[u32]) -> Result<Array>;
    /// The input had `len` rows.
    fn select_rows_backward(&self, dy: &Array, rows: &[u32], len: usize) -> Result<Array>;
    /// These runs of columns, side by side. A column may come several times.
    fn select_columns(&self, x: &Array, runs: &[Range<usize>]) -> Result<Array>;
    /// The input had `len` columns.
    fn select_columns_backward(
        &self,
        dy: &Array,
        runs: &[Range<usize>],
        len: usize,
    ) -> Result<Array>;
    /// The columns `cols`, with one row for each token and head.
    fn split_heads(&self, x: &Array, cols: Range<usize>, head_dim: usize) -> Result<Array>;
    /// `x` with such `heads` in place of its columns `cols`.
    fn merge_heads(&self, x: Array, cols: Range<usize>, heads: &Array) -> Result<Array>;
    fn unfold(&self, x: &Array, unfold: &Unfold) -> Result<Array>;
    fn unfold_backward(&self, dy: &Array, unfold: &Unfold) -> Result<Array>;

    fn dropout(&self, x: Array, mask: &Mask) -> Result<Array>;
    /// A `sign` of -1 rotates back.
    fn rope(&self, x: Array, rope: &Arc<Rope>, sign: f32) -> Result<Array>;
    fn activation(&self, x: &Array, activation: Activation) -> Result<Array>;
    fn activation_backward(&self, of: PointwiseBackward<'_>, how: Activation) -> Result<Array>;
    fn clamped_swiglu(&self, x: &Array, how: ClampedSwiglu) -> Result<Array>;
    fn clamped_swiglu_backward(&self, x: Array, dy: &Array, how: ClampedSwiglu) -> Result<Array>;

    fn norm(&self, x: &Array, norm: &Normalize) -> Result<Array>;
    /// `x + y`, and the norm of that.
    fn add_and_norm(&self, x: Array, y: &Array, norm: &Normalize) -> Result<[Array; 2]>;
    /// `skip` is added to the gradient.
    fn norm_backward(
        &self,
        of: PointwiseBackward<'_>,
        skip: Option<&Array>,
        norm: &Normalize,
    ) -> Result<Array>;
    /// For the norm's weight.
    fn norm_grad(&self, x: &Array, dy: &Array, norm: &Normalize, to: &mut Gradients) -> Result<()>;
    fn bias_grad(&self, dy: &Array, bias: Option<&Tensor>, to: &mut Gradients) -> Result<()>;

    /// `gains ⊙ x + bias`
    fn dora(&self, x: Array, magnitude: &Magnitude, bias: Option<&Tensor>) -> Result<Array>;
    /// For magnitudes that are trained.
    fn dora_grad(&self, x: &Array, dy: &Array, of: &Magnitude, to: &mut Gradients) -> Result<()>;

    /// Says which calls of [`linear`](Self::linear) are coming, so that what they need of their
    /// factors can be made all at once. Other calls work too.
    fn expect_linear(&self, _calls: &[&[LinearLayer]]) -> Result<()> {
        Ok(())
    }
    /// The outputs of adapted layers side by side, in `f32` if `precise`, without DoRA's gains.
    fn linear(&self, x: &Array, layers: &[LinearLayer], precise: bool) -> Result<(Array, Saved)>;
    /// Only what [`linear`](Self::linear) saves: the adapters' inner activations.
    fn linear_saved(&self, x: &Array, layers: &[LinearLayer]) -> Result<Saved>;
    fn linear_backward(&self, _: LinearBackward<'_>, to: &mut Gradients) -> Result<Option<Array>>;

    fn embedding(&self, lookup: &Lookup) -> Result<(Array, Saved)>;
    fn embedding_grad(&self, dy: &Array, of: &Lookup, _: Saved, to: &mut Gradients) -> Result<()>;

    /// `x` has rows `[queries | keys | values]`.
    fn attention(&self, x: &Array, call: &AttentionCall) -> Result<(Array, Saved)>;
    /// With the gradient of the relative table, at least if that is asked for.
    fn attention_backward(&self, x: Array, dy: &Array, _: &AttentionCall, _: Saved) -> WithGrad;

    fn causal_conv(&self, x: &Array, call: &CausalConv) -> Result<Array>;
    fn causal_conv_backward(&self, dy: &Array, call: &CausalConv) -> Result<Array>;
    fn delta_rule(&self, x: &Array, call: &DeltaRule) -> Result<Array>;
    fn delta_rule_backward(&self, x: Array, dy: &Array, call: &DeltaRule) -> Result<Array>;

    /// `[cross-entropy, whether the largest logit is the target's]` for each row of `logits`. With
    /// `grad`, also the gradient of the summed cross-entropy.
    fn cross_entropy(&self, logits: Array, targets: Targets<'_>, grad: bool) -> WithGrad;
    /// Adds all of `from`, times the first value of `factor`.
    fn add_grads(&self, from: Gradients, factor: &Array, to: &mut Gradients) -> Result<()>;

    /// How many logits a loss takes at once, if the engine has its own preference.
    fn logits_at_once(&self) -> Option<usize> {
        None
    }
    /// Whether a call costs so much, however small it is, that one for each tensor is to be avoided.
    fn is_launch_bound(&self) -> bool {
        false
    }
}

/// A result, and perhaps a gradient that comes with it.
pub(crate) type WithGrad = Result<(Array, Option<Array>)>;
