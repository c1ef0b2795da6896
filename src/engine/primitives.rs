//! The few computations on tensors that a device needs kernels for.
//!
//! Activations are matrices in `f32` or `bf16`, which no graph tracks. Arithmetic and sums are in
//! `f32`, and unless a `dtype` is given the result has the type of the first argument.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};

use super::args::{Activation, Mask, Normalize};
use super::device_matrix::DeviceMatrix;
use super::stacked::Addition;
use crate::engine::kernels::adamw::AdamWStep;
use crate::engine::kernels::attention::Heads;

pub(crate) trait Primitives: Send + Sync {
    /// The sums side by side.
    fn products(&self, sums: &[Sum], dtype: DType) -> Result<Tensor>;

    /// `lhs[i] · rhs[i]` for each matrix of a batch.
    fn batched(&self, lhs: &Tensor, rhs: &Tensor, dtype: DType) -> Result<Tensor>;

    /// Adds the same in place, to the rows from `first` on of each matrix of `sums`.
    fn add_batched(&self, sums: &Tensor, first: usize, lhs: &Tensor, rhs: &Tensor) -> Result<()>;

    /// Some rows of a frozen matrix, decoded.
    fn rows(&self, matrix: &DeviceMatrix, ids: &[u32], dtype: DType) -> Result<Tensor>;

    /// `x + addend`, and the norm of that.
    fn norm(&self, x: &Tensor, addend: Option<&Tensor>, norm: &Normalize) -> Result<[Tensor; 2]>;
    /// `skip` is added to the gradient.
    fn norm_backward(&self, of: Back<'_>, skip: Option<&Tensor>, norm: &Normalize) -> WithOutput;

    fn activation(&self, x: &Tensor, how: Activation) -> Result<Tensor>;
    fn activation_backward(&self, of: Back<'_>, how: Activation) -> WithOutput;

    /// Turns the first `heads` heads of each row by its `[cos | sin]`, or back if `sign` is -1.
    fn rope(&self, x: &Tensor, angles: &Tensor, heads: usize, sign: f32) -> Result<Tensor>;

    fn dropout(&self, x: &Tensor, dropout: &DeviceMask) -> Result<Tensor>;

    /// Attention in one piece, if there are kernels for heads of this size and type.
    fn flash_attention(&self, _head_dim: usize, _: DType) -> Option<&dyn FlashAttention> {
        None
    }

    /// Attention's weights after dropout, and given their gradient, that of the scores.
    fn softmax(&self, scores: &Tensor, dweights: Option<&Tensor>, how: Softmax<'_>) -> WithGrad;

    /// `[cross-entropy, whether the guess is right]` for each row, and in a given type the gradient.
    fn cross_entropy(&self, logits: &Tensor, targets: &Tensor, grad: Option<DType>) -> WithGrad;

    /// Makes all additions, whose places must not overlap, times the first value of `factor`.
    fn add_each(&self, additions: &[Addition], factor: Option<&Tensor>) -> Result<()>;

    /// One row for each tensor, whose sum is that of its squares.
    fn squares(&self, tensors: &[Tensor]) -> Result<Tensor>;

    fn adamw(&self, updates: &[Update]) -> Result<()>;
}

/// A result, and perhaps a gradient that comes with it.
pub(crate) type WithGrad = Result<(Tensor, Option<Tensor>)>;

/// The way back through a function of `x`.
#[derive(Clone, Copy)]
pub(crate) struct Back<'a> {
    pub x: &'a Tensor,
    pub dy: &'a Tensor,
    /// Whether to compute the function's output again on the way.
    pub needs_y: bool,
}

/// The gradient of `x`, and the output if it was asked for.
pub(crate) type WithOutput = Result<(Tensor, Option<Tensor>)>;

/// AdamW on one tensor, in place.
pub(crate) struct Update {
    pub step: AdamWStep,
    pub values: Tensor,
    /// Its rows are the two moments, and the values before the update.
    pub state: Tensor,
    /// A matrix may be some columns of a wider one.
    pub grad: Tensor,
}

/// `start + Σ terms`. If there are terms, `start` may have one row for all.
pub(crate) struct Sum {
    pub start: Option<Tensor>,
    pub terms: Vec<Term>,
}

/// `scale · lhs · rhs`. Both have one type, and may be transposed or narrowed views.
pub(crate) struct Term {
    pub lhs: Tensor,
    pub rhs: Rhs,
    pub scale: f32,
}

#[derive(Clone)]
pub(crate) enum Rhs {
    Tensor(Tensor),
    /// Matrices of one width, one below another.
    Frozen {
        matrices: Vec<Arc<DeviceMatrix>>,
        transposed: bool,
    },
}

impl Term {
    pub fn new(lhs: &Tensor, rhs: impl Into<Rhs>) -> Self {
        Self { lhs: lhs.clone(), rhs: rhs.into(), scale: 1.0 }
    }

    pub fn times(self, scale: f32) -> Self {
        Self { scale, ..self }
    }
}

impl Rhs {
    pub fn t(&self) -> Result<Self> {
        Ok(match self.clone() {
            Self::Tensor(tensor) => Self::Tensor(tensor.t()?),
            Self::Frozen { matrices, transposed } => {
                Self::Frozen { matrices, transposed: !transposed }
            }
        })
    }

    pub fn shape(&self) -> Result<(usize, usize)> {
        match self {
            Self::Tensor(tensor) => tensor.dims2(),
            Self::Frozen { matrices, transposed } => {
                let (rows, cols) = (matrices.iter().map(|one| one.rows).sum(), matrices[0].cols);
                Ok(if *transposed { (cols, rows) } else { (rows, cols) })
            }
        }
    }
}

impl From<Tensor> for Rhs {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

pub(crate) struct DeviceMask {
    pub mask: Mask,
    /// The mask's keys on the device, as `i64`.
    pub row_keys: Tensor,
}

/// Attention whose scores are never stored.
pub(crate) trait FlashAttention {
    /// The [`blocks`](FlashInputs::blocks) of these sequences.
    fn blocks(&self, sequences: &[Range<usize>], device: &Device) -> Result<Tensor>;

    /// The output, and the log-sum-exp of the scores of each head and token.
    fn forward(&self, call: &FlashInputs) -> Result<[Tensor; 2]>;

    /// The gradient of `x`.
    fn backward(&self, call: &FlashInputs, out: [&Tensor; 2], dy: &Tensor) -> Result<Tensor>;
}

#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub(crate) struct FlashInputs {
    pub heads: Heads,
    /// Rows `[queries | keys | values]`.
    pub x: Tensor,
    /// Rows `[keys | values]` of one sequence, whose last tokens are those of `x`.
    pub cached: Option<Tensor>,
    /// How the kernels share out the tokens.
    pub blocks: Tensor,
    pub dropout: Option<DeviceMask>,
}

/// What the rows of a block of attention's scores stand for.
pub(crate) struct Queries {
    /// `[start, end, token, head]`, on the host and on the device. A row sees the columns
    /// `start..end`; one that sees none gets weights of zero.
    pub rows: (Vec<[u32; 4]>, Tensor),
    /// The position of the first column in its sequence.
    pub first_key: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Softmax<'a> {
    pub queries: &'a Queries,
    pub scale: f32,
    pub dropout: Option<&'a DeviceMask>,
    /// One for each head, or none. Only the formulas take any.
    pub sinks: &'a [f32],
    /// That of the results.
    pub dtype: DType,
}
