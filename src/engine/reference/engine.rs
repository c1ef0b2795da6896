//! The [`Engine`] on tensors. Arithmetic is in `f32`, and a result has the type of the first array.

use std::ops::Range;
use std::sync::Arc;

use candle_core::DType::F32;
use candle_core::{Result, Tensor};

use super::formulas::{clamped_swiglu, differentiate, normalized, pick};
use super::stack::Stack;
use super::{Tensors, attention, convolution, delta, embedding, linear};
use crate::engine::api::{Engine, WithGrad};
use crate::engine::args::*;
use crate::engine::kernels::activation::ClampedSwiglu;
use crate::engine::primitives::{Back, WithOutput};
use crate::engine::stacked::Addition;
use crate::engine::{Array, Gradients};

fn wide(x: &Array) -> Result<Tensor> {
    x.tensor().to_dtype(F32)
}

/// `formula` in `f32`, where a factor is not rounded, with the result in the type of `x`.
fn in_f32(x: &Array, formula: impl FnOnce(Tensor) -> Result<Tensor>) -> Result<Array> {
    Ok(formula(wide(x)?)?.to_dtype(x.tensor().dtype())?.into())
}

/// For each row of `x`, its neighbour at `offset` in the convolution's window, or else zeros.
fn neighbours(x: &Tensor, unfold: &Unfold, offset: usize) -> Result<Tensor> {
    let rows = x.dim(0)?;
    let others = (0..rows).map(|row| unfold.neighbour(row, offset).unwrap_or(rows) as u32);
    pick(&x.contiguous()?.pad_with_zeros(0, 0, 1)?, &Vec::from_iter(others))
}

/// The gradient that `primitive` gives. It also gives the output to the work that waits for it.
fn back(
    of: PointwiseBackward<'_>,
    primitive: impl FnOnce(Back<'_>) -> WithOutput,
) -> Result<Array> {
    let PointwiseBackward { x, dy, waiting, gradients } = of;
    let (dx, y) = primitive(Back { x: x.tensor(), dy: dy.tensor(), needs_y: !waiting.is_empty() })?;
    if let Some(y) = y {
        waiting.finish(&y.into(), gradients)?;
    }
    Ok(dx.into())
}

impl Engine for Tensors {
    fn import(&self, x: &Tensor) -> Array {
        x.clone().into()
    }

    fn add(&self, x: Array, y: &Array) -> Result<Array> {
        Ok((x.tensor() + y.tensor().to_dtype(x.tensor().dtype())?)?.into())
    }

    fn sub(&self, x: &Array, y: Array) -> Result<Array> {
        Ok((x.tensor() - y.tensor())?.into())
    }

    fn scale(&self, x: Array, factor: f32) -> Result<Array> {
        in_f32(&x, |x| x * f64::from(factor))
    }

    fn scale_rows(&self, x: Array, factors: &Array) -> Result<Array> {
        in_f32(&x, |x| x.broadcast_mul(&wide(factors)?.narrow(1, 0, 1)?))
    }

    fn sum_rows(&self, x: &Array) -> Result<Array> {
        in_f32(x, |x| x.sum_keepdim(0))
    }

    fn dot_rows(&self, x: &Array, y: &Array) -> Result<Array> {
        in_f32(x, |x| x.broadcast_mul(&wide(y)?)?.sum_keepdim(1))
    }

    fn sum_picked(&self, parts: Vec<Array>, places: &[u32], count: usize) -> Result<Array> {
        let all = self.cat(parts, 0)?;
        let term = |at: usize| {
            let rows = Vec::from_iter(places[at..].iter().step_by(count).copied());
            pick(all.tensor(), &rows)?.to_dtype(F32)
        };
        let sum = (1..count).try_fold(term(0)?, |sum, at| sum + term(at)?)?;
        Ok(sum.to_dtype(all.tensor().dtype())?.into())
    }

    fn narrow(&self, x: &Array, dim: usize, range: Range<usize>) -> Result<Array> {
        Ok(x.tensor().narrow(dim, range.start, range.len())?.contiguous()?.into())
    }

    fn cat(&self, parts: Vec<Array>, dim: usize) -> Result<Array> {
        Ok(Tensor::cat(&Vec::from_iter(parts.iter().map(Array::tensor)), dim)?.into())
    }

    fn select_rows(&self, x: &Array, rows: &[u32]) -> Result<Array> {
        Ok(pick(x.tensor(), rows)?.into())
    }

    /// A GPU adds rows one after another, so it picks them instead if none comes twice.
    fn select_rows_backward(&self, dy: &Array, rows: &[u32], len: usize) -> Result<Array> {
        let (dy, none) = (dy.tensor(), rows.len() as u32);
        let mut sources = vec![none; len];
        for (&row, place) in rows.iter().zip(0..) {
            if std::mem::replace(&mut sources[row as usize], place) != none {
                let zeros = Tensor::zeros((len, dy.dim(1)?), dy.dtype(), dy.device())?;
                return Ok(zeros.index_add(&self.indices(rows)?, dy, 0)?.into());
            }
        }
        Ok(pick(&dy.pad_with_zeros(0, 0, 1)?, &sources)?.into())
    }

    fn select_columns(&self, x: &Array, runs: &[Range<usize>]) -> Result<Array> {
        let columns = Vec::from_iter(runs.iter().cloned().flatten().map(|col| col as u32));
        Ok(x.tensor().contiguous()?.index_select(&self.indices(&columns)?, 1)?.into())
    }

    fn select_columns_backward(
        &self,
        dy: &Array,
        runs: &[Range<usize>],
        len: usize,
    ) -> Result<Array> {
        let columns = Vec::from_iter(runs.iter().cloned().flatten().map(|col| col as u32));
        let dx =
            self.select_rows_backward(&dy.tensor().t()?.contiguous()?.into(), &columns, len)?;
        Ok(dx.tensor().t()?.contiguous()?.into())
    }

    fn split_heads(&self, x: &Array, cols: Range<usize>, head_dim: usize) -> Result<Array> {
        Ok(self.narrow(x, 1, cols)?.tensor().reshape(((), head_dim))?.into())
    }

    fn merge_heads(&self, x: Array, cols: Range<usize>, heads: &Array) -> Result<Array> {
        let (all, heads) = (x.tensor().force_contiguous()?, heads.tensor());
        all.slice_set(&heads.reshape((all.dim(0)?, ()))?.to_dtype(all.dtype())?, 1, cols.start)?;
        Ok(all.into())
    }

    fn unfold(&self, x: &Array, unfold: &Unfold) -> Result<Array> {
        let parts = (0..unfold.kernel_size).map(|at| neighbours(x.tensor(), unfold, at));
        Ok(Tensor::stack(&parts.collect::<Result<Vec<_>>>()?, 2)?.flatten_from(1)?.into())
    }

    fn unfold_backward(&self, dy: &Array, unfold: &Unfold) -> Result<Array> {
        in_f32(dy, |dy| {
            let (dy, last) =
                (dy.reshape((dy.dim(0)?, (), unfold.kernel_size))?, unfold.kernel_size - 1);
            let part = |at| neighbours(&dy.get_on_dim(2, at)?, unfold, last - at);
            (1..=last).try_fold(part(0)?, |sum, at| sum + part(at)?)
        })
    }

    fn dropout(&self, x: Array, mask: &Mask) -> Result<Array> {
        Ok(self.dropped(x.tensor(), Some(mask))?.into())
    }

    fn rope(&self, x: Array, rope: &Arc<Rope>, sign: f32) -> Result<Array> {
        let angles = self.once(rope, 0, || self.angles(&rope.angles))?;
        let turn = |x: &Tensor| self.primitives().rope(x, &angles, rope.num_heads, sign);
        let (x, width, cols) = (x.tensor(), rope.angles.width(), rope.num_heads * rope.head_dim);
        if width == rope.head_dim {
            return Ok(turn(x)?.into());
        }
        let (all, rows) = (x.force_contiguous()?, x.dim(0)?);
        let heads = x.narrow(1, 0, cols)?.force_contiguous()?.reshape((rows, (), rope.head_dim))?;
        let turned = turn(&heads.narrow(2, 0, width)?.reshape((rows, ()))?)?;
        heads.slice_set(&turned.reshape((rows, (), width))?, 2, 0)?;
        all.slice_set(&heads.reshape((rows, cols))?, 1, 0)?;
        Ok(all.into())
    }

    fn activation(&self, x: &Array, activation: Activation) -> Result<Array> {
        Ok(self.primitives().activation(x.tensor(), activation)?.into())
    }

    fn activation_backward(&self, of: PointwiseBackward<'_>, how: Activation) -> Result<Array> {
        back(of, |of| self.primitives().activation_backward(of, how))
    }

    fn clamped_swiglu(&self, x: &Array, how: ClampedSwiglu) -> Result<Array> {
        in_f32(x, |x| clamped_swiglu(&x, how))
    }

    fn clamped_swiglu_backward(&self, x: Array, dy: &Array, how: ClampedSwiglu) -> Result<Array> {
        in_f32(&x, |x| {
            Ok(differentiate(&[x], dy.tensor(), |x| clamped_swiglu(&x[0], how))?.remove(0))
        })
    }

    fn norm(&self, x: &Array, norm: &Normalize) -> Result<Array> {
        let [_, y] = self.primitives().norm(x.tensor(), None, &*norm.with_gain()?)?;
        Ok(y.into())
    }

    fn add_and_norm(&self, x: Array, y: &Array, norm: &Normalize) -> Result<[Array; 2]> {
        Ok(self
            .primitives()
            .norm(x.tensor(), Some(y.tensor()), &*norm.with_gain()?)?
            .map(Array::from))
    }

    fn norm_backward(
        &self,
        of: PointwiseBackward<'_>,
        skip: Option<&Array>,
        norm: &Normalize,
    ) -> Result<Array> {
        back(of, |of| {
            self.primitives().norm_backward(of, skip.map(Array::tensor), &*norm.with_gain()?)
        })
    }

    fn norm_grad(&self, x: &Array, dy: &Array, norm: &Normalize, to: &mut Gradients) -> Result<()> {
        to.add_with(&norm.weight, || (normalized(&wide(x)?, norm.normalizer)? * wide(dy)?)?.sum(0))
    }

    fn bias_grad(&self, dy: &Array, bias: Option<&Tensor>, to: &mut Gradients) -> Result<()> {
        bias.map_or(Ok(()), |bias| to.add_with(bias, || linear::bias_gradient(self, dy.tensor())))
    }

    fn dora(&self, x: Array, magnitude: &Magnitude, bias: Option<&Tensor>) -> Result<Array> {
        in_f32(&x, |x| {
            let y = x.broadcast_mul(&(magnitude.values.detach() / magnitude.lengths()?)?)?;
            bias.map_or(Ok(y.clone()), |bias| y.broadcast_add(&bias.detach()))
        })
    }

    fn dora_grad(&self, x: &Array, dy: &Array, of: &Magnitude, to: &mut Gradients) -> Result<()> {
        to.add_with(&of.values, || (wide(x)? * wide(dy)?)?.sum(0)? / of.lengths()?)
    }

    fn expect_linear(&self, calls: &[&[LinearLayer]]) -> Result<()> {
        Stack::pack(self, calls.iter().copied().filter_map(Stack::of))
    }

    fn linear(&self, x: &Array, layers: &[LinearLayer], precise: bool) -> Result<(Array, Saved)> {
        let (x, dtype) = (self.cast(x.tensor())?, if precise { F32 } else { self.dtype });
        if let Some(stack) = Stack::of(layers) {
            return stack.forward(self, &x, dtype);
        }
        let (saved, updates) = linear::inner(self, &x, layers)?;
        let sums = layers.iter().zip(updates).map(|(of, terms)| linear::sum(self, &x, of, terms));
        Ok((self.primitives().products(&sums.collect::<Result<Vec<_>>>()?, dtype)?.into(), saved))
    }

    fn linear_saved(&self, x: &Array, layers: &[LinearLayer]) -> Result<Saved> {
        let x = self.cast(x.tensor())?;
        match Stack::of(layers) {
            Some(stack) => stack.inner(self, &x),
            None => Ok(linear::inner(self, &x, layers)?.0),
        }
    }

    fn linear_backward(&self, of: LinearBackward<'_>, to: &mut Gradients) -> Result<Option<Array>> {
        for (layer, cols) in with_columns(of.layers) {
            let dy = of.dy.tensor().narrow(1, cols.start, cols.len())?;
            if let Some(bias) = &layer.bias {
                to.add_with(bias, || linear::bias_gradient(self, &self.cast(&dy)?))?;
            }
        }
        match Stack::of(of.layers) {
            Some(stack) => stack.backward(self, of, to),
            None => linear::backward(self, of, to),
        }
    }

    fn embedding(&self, lookup: &Lookup) -> Result<(Array, Saved)> {
        embedding::forward(self, lookup)
    }

    fn embedding_grad(&self, dy: &Array, of: &Lookup, u: Saved, to: &mut Gradients) -> Result<()> {
        embedding::backward(self, of, u.first().map(Array::tensor), &wide(dy)?, to)
    }

    fn attention(&self, x: &Array, call: &AttentionCall) -> Result<(Array, Saved)> {
        attention::forward(self, self.cast(x.tensor())?, call)
    }

    fn attention_backward(&self, x: Array, dy: &Array, of: &AttentionCall, out: Saved) -> WithGrad {
        let inputs = [self.cast(x.tensor())?, self.cast(dy.tensor())?];
        let (dx, dtable) = attention::backward(self, inputs, of, out)?;
        Ok((dx.into(), dtable.map(Array::from)))
    }

    fn causal_conv(&self, x: &Array, call: &CausalConv) -> Result<Array> {
        in_f32(x, |x| convolution::forward(self, &x, call))
    }

    fn causal_conv_backward(&self, dy: &Array, call: &CausalConv) -> Result<Array> {
        in_f32(dy, |dy| convolution::backward(self, &dy, call))
    }

    fn delta_rule(&self, x: &Array, call: &DeltaRule) -> Result<Array> {
        in_f32(x, |x| delta::forward(&x, call))
    }

    fn delta_rule_backward(&self, x: Array, dy: &Array, call: &DeltaRule) -> Result<Array> {
        in_f32(&x, |x| delta::backward(&x, &wide(dy)?, call))
    }

    fn cross_entropy(&self, logits: Array, (all, range): Targets<'_>, grad: bool) -> WithGrad {
        let targets =
            self.once(all, 0, || self.indices(all))?.narrow(0, range.start, range.len())?;
        let grad = grad.then_some(self.dtype);
        let (scores, dlogits) = self.primitives().cross_entropy(logits.tensor(), &targets, grad)?;
        Ok((scores.into(), dlogits.map(Array::from)))
    }

    fn add_grads(&self, from: Gradients, factor: &Array, to: &mut Gradients) -> Result<()> {
        let new = from.stacks.keys().filter(|&stacked| !to.stacks.contains_key(stacked));
        let new = Vec::from_iter(new.cloned());
        let zeros = self.zeros(&Vec::from_iter(new.iter().map(|stacked| stacked.shape)), F32)?;
        to.stacks.extend(new.into_iter().zip(zeros));
        let additions = from.stacks.into_iter().map(|(stacked, from)| Addition {
            to: to.stacks[&stacked].clone(),
            column: 0,
            from,
        });
        self.primitives().add_each(&Vec::from_iter(additions), Some(factor.tensor()))?;

        let factor = factor.tensor().flatten_all()?.narrow(0, 0, 1)?;
        let mut parts = from.tensors.into_iter();
        parts.try_for_each(|(id, part)| to.add_tensor(id, part.broadcast_mul(&factor)?))
    }

    fn logits_at_once(&self) -> Option<usize> {
        Some(self.logits_chunk())
    }

    fn is_launch_bound(&self) -> bool {
        true
    }
}
