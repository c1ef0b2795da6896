//! The arguments of an engine's calls: the weights and settings of each kind of layer.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{Device, Error, Result, Tensor};

use super::{Angles, Array, Floats, Gradients, Kept, KvCache, Operand, State, Waiting};
use crate::engine::kernels::activation::Function;
use crate::engine::kernels::attention::{DistanceBias, Heads};
use crate::engine::kernels::delta::DeltaHeads;
use crate::engine::kernels::end_to_end;
use crate::engine::kernels::norm::Normalizer;
use crate::engine::kernels::random::{derive, dropout};
use crate::engine::kernels::relative::Distances;

/// What a forward call wants its backward call to have. Only the engine knows what the arrays are.
pub(crate) type Saved = Vec<Array>;

/// One draw of dropout for a matrix. It is drawn again where it is needed, and never stored.
#[derive(Clone)]
pub(crate) struct Mask {
    pub row_keys: Arc<[u64]>,
    pub layer_key: u64,
    pub probability: f32,
}

impl Mask {
    /// Masks one row. Attention draws once for each `head`; elsewhere that is 0.
    pub(super) fn apply(&self, row: usize, head: usize, values: &mut [f32]) {
        let key = derive(derive(self.row_keys[row], self.layer_key), head as u64);
        dropout(values, key, self.probability);
    }
}

/// LoRA's update `scale · B · A`.
#[derive(Clone)]
pub(crate) struct Factors {
    /// `[rank, in]`
    pub a: Tensor,
    /// `[out, rank]`
    pub b: Tensor,
    pub scale: f32,
    pub dropout: Option<Mask>,
    /// `[A₀, B₀]`, whose update is taken off again, without dropout. Only linear layers have them.
    pub initial: Option<[Tensor; 2]>,
    pub magnitude: Option<Magnitude>,
}

impl Factors {
    /// `[left, right]`, whose product is the update in the layout of a table or of a linear layer.
    /// With initial factors that is `B·(A − A₀) + (B − B₀)·A₀`, which starts at exactly zero.
    pub fn sides(&self, is_table: bool) -> Result<[Tensor; 2]> {
        let (mut a, mut b) = (self.a.clone(), self.b.clone());
        if let Some([a0, b0]) = &self.initial {
            (a, b) = (Tensor::cat(&[&(a - a0)?, a0], 0)?, Tensor::cat(&[&b, &(&b - b0)?], 1)?);
        }
        let b = (b * f64::from(self.scale))?;
        Ok(if is_table { [a.t()?, b.t()?] } else { [b, a] })
    }
}

/// DoRA (Liu et al. 2024): each output of an adapted layer gets a trained length of its own.
#[derive(Clone)]
pub(crate) struct Magnitude {
    /// One per output.
    pub values: Tensor,
    /// The lengths that the outputs' weights have with the factors added. They count as constants.
    pub lengths: Lengths,
}

/// A device may fail to compute them, which is told when the op runs.
pub(crate) type Lengths = std::result::Result<Tensor, Arc<Error>>;

impl Magnitude {
    pub fn lengths(&self) -> Result<&Tensor> {
        self.lengths.as_ref().map_err(|cause| crate::Error::of_candle(cause).into())
    }

    /// What each output is multiplied by. The tensors must be on the CPU.
    pub fn gains(&self) -> Vec<f32> {
        let lengths = Floats::of(self.lengths.as_ref().expect("the CPU does not fail"));
        let values = Floats::of(&self.values);
        values.iter().zip(lengths.iter()).map(|(value, length)| value / length).collect()
    }
}

/// `x·Wᵀ + bias + s·dropout(x)·Aᵀ·Bᵀ`
#[derive(Clone)]
pub(crate) struct LinearLayer {
    /// `[out, in]`
    pub weight: Operand,
    pub bias: Option<Tensor>,
    pub factors: Option<Factors>,
}

impl LinearLayer {
    /// One expert's layer, where this is that of all experts. Their weights, their biases and each
    /// of their factors lie one below another. The bias may be on another device.
    pub fn expert(&self, index: usize, device: &Device) -> Result<Self> {
        let Operand::Frozen(stack) = &self.weight else { unreachable!("experts stay frozen") };
        let own = |all: &Tensor| {
            let len = all.dim(0)? / stack.parts().len();
            all.narrow(0, index * len, len)
        };
        let factors = self.factors.as_ref().map(|all| -> Result<_> {
            Ok(Factors { a: own(&all.a)?, b: own(&all.b)?, ..all.clone() })
        });
        let bias = self.bias.as_ref().map(|all| own(all)?.force_contiguous()?.to_device(device));
        let weight = Operand::Frozen(stack.parts()[index].clone());
        Ok(Self { weight, bias: bias.transpose()?, factors: factors.transpose()? })
    }
}

/// Each layer with its columns of the joint output.
pub(super) fn with_columns(
    layers: &[LinearLayer],
) -> impl Iterator<Item = (&LinearLayer, Range<usize>)> {
    layers.iter().zip(end_to_end(layers.iter().map(|layer| layer.weight.shape().0)))
}

pub(crate) struct LinearBackward<'a> {
    pub layers: &'a [LinearLayer],
    /// The input, if a gradient of the layers' tensors depends on it.
    pub x: Option<Kept>,
    /// Where an engine may leave the work that needs the input, instead of computing that again.
    pub waiting: Option<Waiting>,
    pub saved: Saved,
    pub dy: Array,
    pub needs_dx: bool,
}

/// The way back through a norm or an activation.
pub(crate) struct PointwiseBackward<'a> {
    pub x: Array,
    pub dy: Array,
    /// What the engine has left for when it has the output again.
    pub waiting: &'a Waiting,
    pub gradients: &'a mut Gradients,
}

/// An adapted embedding: each token `t` of `ids` gives `table[t] + s·B·A[:, t]`.
pub(crate) struct Lookup {
    pub table: Operand,
    pub factors: Option<Factors>,
    /// This token's row and its column of A get no gradient, as in PyTorch.
    pub padding: Option<u32>,
    pub ids: Vec<u32>,
}

impl Lookup {
    /// The rows of the output that pass a gradient on, each with its token.
    pub(super) fn unpadded(&self) -> impl Iterator<Item = (usize, u32)> {
        self.ids.iter().copied().enumerate().filter(|&(_, id)| Some(id) != self.padding)
    }
}

/// A layer norm or an RMS norm.
#[derive(Clone, Debug)]
pub(crate) struct Normalize {
    pub normalizer: Normalizer,
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    /// Whether it multiplies by `1 + weight`, as Gemma's does.
    pub is_zero_centered: bool,
}

impl Normalize {
    /// The same norm, whose weight is what it multiplies by.
    pub(super) fn with_gain(&self) -> Result<Cow<'_, Self>> {
        if !self.is_zero_centered {
            return Ok(Cow::Borrowed(self));
        }
        let weight = (self.weight.detach() + 1.0)?;
        Ok(Cow::Owned(Self { weight, is_zero_centered: false, ..self.clone() }))
    }
}

/// `f(x)`, or if `gated`, `f(gate) * up` for rows `[gate | up]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Activation {
    pub function: Function,
    pub gated: bool,
}

/// Rotary position embedding, on the first `num_heads` heads of each row. If the angles are for
/// fewer values than a head has, the last ones stay.
pub(crate) struct Rope {
    pub angles: Angles,
    pub num_heads: usize,
    pub head_dim: usize,
}

/// Lays each token's neighbours side by side, so that a convolution becomes a linear layer. With a
/// window of `k`, column `c · k + t` is column `c` of the row `t - k / 2` further on, or zero where
/// that lies outside the sequence.
pub(crate) struct Unfold {
    /// An odd number.
    pub kernel_size: usize,
    pub sequences: Arc<[Range<usize>]>,
}

impl Unfold {
    pub(super) fn neighbour(&self, row: usize, offset: usize) -> Option<usize> {
        let sequence = &self.sequences[self.sequences.partition_point(|rows| rows.end <= row)];
        (row + offset).checked_sub(self.kernel_size / 2).filter(|other| sequence.contains(other))
    }
}

/// A convolution of each column by itself, over a token and those before it in its sequence.
pub(crate) struct CausalConv {
    pub filter: Arc<Filter>,
    pub sequences: Arc<[Range<usize>]>,
    /// For generation, one for each sequence: its last rows so far.
    pub states: Vec<Arc<State>>,
}

/// The frozen weights of a [`CausalConv`].
pub(crate) struct Filter {
    /// A weight for each column, for each token of the window. The last is for the token itself.
    pub taps: Vec<Vec<f32>>,
    pub bias: Vec<f32>,
}

/// The gated delta rule (Yang et al. 2024), from rows `[queries | keys | values | b | a]`.
pub(crate) struct DeltaRule {
    pub heads: Arc<DeltaHeads>,
    pub sequences: Arc<[Range<usize>]>,
    /// For generation, one for each sequence: a matrix `[key size, value size]` for each head.
    pub states: Vec<Arc<State>>,
}

pub(crate) struct AttentionCall {
    pub heads: Heads,
    pub sequences: Arc<[Range<usize>]>,
    pub dropout: Option<Mask>,
    /// One for each sequence, or none.
    pub caches: Vec<Arc<KvCache>>,
    /// DeBERTa's table of relative positions, and which of its rows serves which distance.
    pub relative: Option<(Array, Arc<Distances>)>,
    pub needs_dtable: bool,
    pub bias: Option<Arc<DistanceBias>>,
    /// See [`Extras`](crate::engine::kernels::attention::Extras).
    pub sinks: Arc<[f32]>,
    /// Likewise. An engine may compute those outputs all the same.
    pub unasked: Arc<[usize]>,
}

/// The targets of a whole loss, and the range of them that some logits are for.
pub(crate) type Targets<'a> = (&'a Arc<[u32]>, Range<usize>);
