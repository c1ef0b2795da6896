//! The [`Primitives`] in candle's own tensor operations, for any device.

use std::ops::Range;

use candle_core::DType::{F32, U32};
use candle_core::{DType, Result, Tensor, Var};

use crate::engine::args::{Activation, Normalize};
use crate::engine::device_matrix::{DeviceCodes, DeviceMatrix, Form, NestedScales, as_range};
use crate::engine::kernels::activation::{ClampedSwiglu, Function};
use crate::engine::kernels::even_spans;
use crate::engine::kernels::norm::Normalizer;
use crate::engine::primitives::*;
use crate::engine::stacked::Addition;

#[derive(Clone, Copy)]
pub(in crate::engine) struct Formulas {
    /// About the most values of a frozen matrix that are decoded at once.
    pub chunk: usize,
}

/// The gradients of `inputs`, in `f32`: candle's own, from running `formula` again.
pub(super) fn differentiate(
    inputs: &[Tensor],
    dy: &Tensor,
    formula: impl FnOnce(&[Tensor]) -> Result<Tensor>,
) -> Result<Vec<Tensor>> {
    let fresh = |input: &Tensor| Ok(Var::from_tensor(&input.detach().to_dtype(F32)?)?.into_inner());
    let inputs = inputs.iter().map(fresh).collect::<Result<Vec<_>>>()?;
    let store = (formula(&inputs)? * dy.to_dtype(F32)?)?.sum_all()?.backward()?;
    let gradient = |input: &Tensor| match store.get(input) {
        Some(gradient) => gradient.detach().contiguous(),
        None => input.zeros_like(),
    };
    inputs.iter().map(gradient).collect()
}

/// A norm of `f32` rows before its weight and bias, which candle can differentiate.
pub(super) fn normalized(x: &Tensor, how: Normalizer) -> Result<Tensor> {
    let x = if how.centered { x.broadcast_sub(&x.mean_keepdim(1)?)? } else { x.clone() };
    let deviation = (x.sqr()?.mean_keepdim(1)? + f64::from(how.epsilon))?.sqrt()?;
    // An overflow gives NaN. A row of zeros would hide that the model has diverged.
    let deviation = ((deviation.detach() * 0.0)? + deviation)?;
    x.broadcast_div(&deviation)
}

/// The cross-entropy of each row, `[rows, 1]`, for `targets` of that shape.
pub(crate) fn row_losses(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    let shifted = logits.broadcast_sub(&logits.max_keepdim(1)?.detach())?;
    shifted.exp()?.sum_keepdim(1)?.log()? - shifted.gather(targets, 1)?
}

/// Adds `part` in place, to the rows from `first` on of each matrix of `sums`.
pub(super) fn add_at(sums: &Tensor, first: usize, part: &Tensor) -> Result<()> {
    sums.slice_set(&(sums.narrow(1, first, part.dim(1)?)? + part)?, 1, first)
}

/// Neither it nor its gradient overflows.
pub(super) fn sigmoid(x: &Tensor) -> Result<Tensor> {
    (x * 0.5)?.tanh()?.affine(0.5, 0.5)
}

fn activated(x: &Tensor, Activation { function, gated }: Activation) -> Result<Tensor> {
    let parts = x.chunk(if gated { 2 } else { 1 }, 1)?;
    let y = match function {
        Function::Gelu => parts[0].gelu_erf(),
        Function::GeluTanh => parts[0].gelu(),
        Function::Relu => parts[0].relu(),
        Function::Silu => parts[0].silu(),
        Function::Tanh => parts[0].tanh(),
        Function::Sigmoid => sigmoid(&parts[0]),
        Function::Identity => Ok(parts[0].clone()),
    }?;
    parts[1..].iter().try_fold(y, |y, up| y * up)
}

/// In `f32` if that is asked for, and on the CPU, where candle would convert far more than a view.
fn product(lhs: &Tensor, rhs: &Tensor, dtype: DType) -> Result<Tensor> {
    let dtype = if lhs.device().is_cpu() { F32 } else { dtype };
    let [lhs, rhs] = [lhs, rhs].map(|side| match side.t()? {
        turned if turned.is_contiguous() => turned.to_dtype(dtype)?.t(),
        _ => side.to_dtype(dtype)?.contiguous(),
    });
    lhs?.matmul(&rhs?)
}

fn added(sum: Option<Tensor>, part: Tensor) -> Result<Option<Tensor>> {
    let Some(sum) = sum else { return Ok(Some(part)) };
    sum.to_dtype(F32)?.broadcast_add(&part.to_dtype(F32)?).map(Some)
}

/// The rows of `table` that the bytes stand for. As an index, a byte of 255 would give zeros.
fn looked_up(table: &Tensor, bytes: &Tensor) -> Result<Tensor> {
    table.index_select(&bytes.flatten_all()?.to_dtype(U32)?, 0)?.reshape((bytes.dim(0)?, ()))
}

impl DeviceCodes {
    /// The blocks that `pick` takes from a matrix with one row for each.
    fn blocks(&self, pick: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let mut scales = self.scales.unsqueeze(1)?;
        if let Some(NestedScales { codes, table, offset }) = &self.nested {
            scales = (looked_up(table, codes)?.broadcast_mul(&scales)? + f64::from(*offset))?;
        }
        looked_up(&self.table, &pick(&self.codes)?)?
            .broadcast_mul(&pick(&scales.reshape(((), 1))?)?)
    }
}

impl DeviceMatrix {
    fn range(&self, rows: Range<usize>) -> Result<Tensor> {
        let coded = match &self.form {
            Form::Dense(place) => {
                let (values, first) = &*place.lock();
                return values.narrow(0, first + rows.start, rows.len());
            }
            Form::DeviceCodes(coded) => coded,
        };
        let (start, len) = (rows.start * self.cols, rows.len() * self.cols);
        let (first, skipped) = (start / coded.block, start % coded.block);
        let count = (skipped + len).div_ceil(coded.block);
        let values = coded.blocks(|all| all.narrow(0, first, count))?;
        values.flatten_all()?.narrow(0, skipped, len)?.reshape((rows.len(), self.cols))
    }

    /// The rows at `ids`, decoded if they have to be.
    pub(in crate::engine) fn select(&self, ids: &[u32]) -> Result<Tensor> {
        match (&self.form, as_range(ids)) {
            (_, Some(rows)) => self.range(rows),
            (Form::DeviceCodes(coded), _) if self.cols.is_multiple_of(coded.block) => {
                let count = (self.cols / coded.block) as u32;
                let blocks = Vec::from_iter(ids.iter().flat_map(|id| id * count..(id + 1) * count));
                coded.blocks(|all| pick(all, &blocks))?.reshape((ids.len(), self.cols))
            }
            _ => pick(&self.range(0..self.rows)?, ids),
        }
    }
}

/// What dropout multiplies by, for rows of these tokens and heads. No tensor operation hashes.
fn mask(
    DeviceMask { mask, row_keys }: &DeviceMask,
    rows: impl ExactSizeIterator<Item = (usize, usize)>,
    cols: Range<usize>,
) -> Result<Tensor> {
    let (count, mut row) = (rows.len(), vec![0.0; cols.end]);
    let mut kept = Vec::with_capacity(count * cols.len());
    for (token, head) in rows {
        row.fill(1.0);
        mask.apply(token, head, &mut row);
        kept.extend(row[cols.clone()].iter().map(|&factor| u8::from(factor > 0.0)));
    }
    let kept = Tensor::from_vec(kept, (count, cols.len()), row_keys.device())?;
    kept.to_dtype(F32)? * f64::from((1.0 - mask.probability).recip())
}

fn positions(like: &Tensor) -> Result<Tensor> {
    Tensor::arange(0, like.dim(1)? as u32, like.device())?.to_dtype(F32)?.unsqueeze(0)
}

/// Of `f32` rows, in a form that candle differentiates as PyTorch does, at the limit too.
pub(super) fn clamped_swiglu(x: &Tensor, how: ClampedSwiglu) -> Result<Tensor> {
    let pairs = x.reshape((x.dim(0)?, (), 2))?;
    let below =
        |x: Tensor| x.gt(how.limit)?.where_cond(&(x.zeros_like()? + f64::from(how.limit))?, &x);
    let gate = below(pairs.get_on_dim(2, 0)?.contiguous()?)?;
    let negated = below(below(pairs.get_on_dim(2, 1)?.contiguous()?)?.neg()?)?;
    let sigmoid = (&gate * f64::from(how.alpha / 2.0))?.tanh()?.affine(0.5, 0.5)?;
    (gate * sigmoid)? * negated.affine(-1.0, 1.0)?
}

impl Softmax<'_> {
    /// The weights before dropout, and what that multiplies them by.
    fn weights(self, scores: &Tensor) -> Result<(Tensor, Option<Tensor>)> {
        let ((rows, placed), first) = (&self.queries.rows, self.queries.first_key);
        let (cols, bounds) = (positions(scores)?, placed.to_dtype(F32)?);
        let from_start = cols.broadcast_ge(&bounds.narrow(1, 0, 1)?)?.to_dtype(F32)?;
        let seen = (from_start * cols.broadcast_lt(&bounds.narrow(1, 1, 1)?)?.to_dtype(F32)?)?;
        let scores = ((scores * f64::from(self.scale))? + seen.affine(1e30, -1e30)?)?;
        let largest = scores.max_keepdim(1)?;
        let exps = scores.broadcast_sub(&largest)?.exp()?;
        let mut total = exps.sum_keepdim(1)?;
        if !self.sinks.is_empty() {
            let sinks = rows.iter().map(|&[.., head]| self.sinks[head as usize]);
            let sinks = Tensor::from_iter(sinks, scores.device())?.unsqueeze(1)?;
            total = (total + (sinks - largest)?.exp()?)?;
        }
        let weights = (exps.broadcast_div(&total)? * seen)?;
        let owners = rows.iter().map(|&[.., token, head]| (token as usize, head as usize));
        let cols = first..first + scores.dim(1)?;
        Ok((weights, self.dropout.map(|dropout| mask(dropout, owners, cols)).transpose()?))
    }
}

impl Formulas {
    fn term(&self, Term { lhs, rhs, scale }: &Term, dtype: DType) -> Result<Tensor> {
        let y = match rhs {
            Rhs::Tensor(rhs) => product(lhs, rhs, dtype)?,
            Rhs::Frozen { matrices, transposed } => {
                let (mut parts, mut sum, mut first) = (Vec::new(), None, 0);
                for matrix in matrices {
                    for rows in even_spans(matrix.rows, self.chunk.div_ceil(matrix.cols)) {
                        let block = matrix.range(rows.clone())?.to_dtype(matrix.dtype)?;
                        if *transposed {
                            parts.push(product(lhs, &block.t()?, dtype)?);
                        } else {
                            let lhs = lhs.narrow(1, first + rows.start, rows.len())?;
                            sum = added(sum, product(&lhs, &block, dtype)?)?;
                        }
                    }
                    first += matrix.rows;
                }
                sum.map_or_else(|| Tensor::cat(&parts, 1), Ok)?
            }
        };
        if *scale == 1.0 { Ok(y) } else { y.to_dtype(F32)? * f64::from(*scale) }
    }
}

/// The rows of `all` at `ids`.
pub(in crate::engine) fn pick(all: &Tensor, ids: &[u32]) -> Result<Tensor> {
    all.index_select(&Tensor::new(ids, all.device())?, 0)
}

fn adamw(Update { step, values, state, grad }: &Update) -> Result<()> {
    let times = |x: Tensor, factor: f32| x * f64::from(factor);
    let (values, grad) = (values.flatten_all()?, times(grad.flatten_all()?, step.grad_scale)?);
    let (mean, square, share) = (state.get(0)?, state.get(1)?, step.one_minus_beta2);
    let mean = (times((&grad - &mean)?, step.one_minus_beta1)? + mean)?;
    let square = (times(square, 1.0 - share)? + times(grad.sqr()?, share)?)?;
    let correction = f64::from(step.bias_correction2_sqrt).recip();
    let direction = (&mean / square.sqrt()?.affine(correction, step.epsilon.into())?)?;
    let updated = (times(values.clone(), step.decay)? - times(direction, step.step_size)?)?;
    state.slice_set(&Tensor::stack(&[&mean, &square, &values], 0)?, 0, 0)?;
    values.slice_set(&updated, 0, 0)
}

impl Primitives for Formulas {
    fn products(&self, sums: &[Sum], dtype: DType) -> Result<Tensor> {
        let sum = |Sum { start, terms }: &Sum| {
            let add = |sum, term| added(sum, self.term(term, dtype)?);
            terms.iter().try_fold(start.clone(), add)?.expect("a sum is not empty").to_dtype(dtype)
        };
        Tensor::cat(&sums.iter().map(sum).collect::<Result<Vec<_>>>()?, 1)?.contiguous()
    }

    fn batched(&self, lhs: &Tensor, rhs: &Tensor, dtype: DType) -> Result<Tensor> {
        product(lhs, rhs, dtype)?.to_dtype(dtype)
    }

    fn add_batched(&self, sums: &Tensor, first: usize, lhs: &Tensor, rhs: &Tensor) -> Result<()> {
        add_at(sums, first, &self.batched(lhs, rhs, sums.dtype())?)
    }

    fn rows(&self, matrix: &DeviceMatrix, ids: &[u32], dtype: DType) -> Result<Tensor> {
        matrix.select(ids)?.to_dtype(dtype)
    }

    fn norm(&self, x: &Tensor, addend: Option<&Tensor>, norm: &Normalize) -> Result<[Tensor; 2]> {
        let Normalize { normalizer, weight, bias, .. } = norm;
        let x = addend.map_or(Ok(x.clone()), |addend| x + addend.to_dtype(x.dtype())?)?;
        let y = normalized(&x.to_dtype(F32)?, *normalizer)?.broadcast_mul(&weight.detach())?;
        let y = bias.as_ref().map_or(Ok(y.clone()), |bias| y.broadcast_add(&bias.detach()))?;
        Ok([x.clone(), y.to_dtype(x.dtype())?])
    }

    fn norm_backward(&self, of: Back<'_>, skip: Option<&Tensor>, norm: &Normalize) -> WithOutput {
        let Back { x, dy, needs_y } = of;
        let dy = dy.to_dtype(F32)?.broadcast_mul(&norm.weight.detach())?;
        let formula = |x: &[Tensor]| normalized(&x[0], norm.normalizer);
        let dx = differentiate(std::slice::from_ref(x), &dy, formula)?.remove(0);
        let dx = skip.map_or(Ok(dx.clone()), |skip| dx + skip.to_dtype(F32)?)?;
        let y = needs_y.then(|| self.norm(x, None, norm)).transpose()?;
        Ok((dx.to_dtype(x.dtype())?, y.map(|[_, y]| y)))
    }

    fn activation(&self, x: &Tensor, how: Activation) -> Result<Tensor> {
        activated(&x.to_dtype(F32)?, how)?.to_dtype(x.dtype())
    }

    fn activation_backward(
        &self,
        Back { x, dy, needs_y }: Back<'_>,
        how: Activation,
    ) -> WithOutput {
        let dx = differentiate(std::slice::from_ref(x), dy, |x| activated(&x[0], how))?.remove(0);
        Ok((dx.to_dtype(x.dtype())?, needs_y.then(|| self.activation(x, how)).transpose()?))
    }

    fn rope(&self, x: &Tensor, angles: &Tensor, heads: usize, sign: f32) -> Result<Tensor> {
        let ((rows, cols), size) = (x.dims2()?, angles.dim(1)?);
        let width = heads * size;
        let angles = angles.unsqueeze(1)?.chunk(2, 2)?;
        let (cos, sin) = (&angles[0], (&angles[1] * f64::from(sign))?);
        let halves =
            x.narrow(1, 0, width)?.to_dtype(F32)?.reshape((rows, heads, size))?.chunk(2, 2)?;
        let first = (halves[0].broadcast_mul(cos)? - halves[1].broadcast_mul(&sin)?)?;
        let second = (halves[1].broadcast_mul(cos)? + halves[0].broadcast_mul(&sin)?)?;
        let turned =
            Tensor::cat(&[first, second], 2)?.reshape((rows, width))?.to_dtype(x.dtype())?;
        Tensor::cat(&[turned, x.narrow(1, width, cols - width)?.contiguous()?], 1)
    }

    fn dropout(&self, x: &Tensor, dropout: &DeviceMask) -> Result<Tensor> {
        let (rows, cols) = x.dims2()?;
        (x.to_dtype(F32)? * mask(dropout, (0..rows).map(|row| (row, 0)), 0..cols)?)?
            .to_dtype(x.dtype())
    }

    fn softmax(&self, scores: &Tensor, dweights: Option<&Tensor>, how: Softmax<'_>) -> WithGrad {
        let (weights, mask) = how.weights(scores)?;
        let masked = |x: &Tensor| mask.as_ref().map_or(Ok(x.clone()), |mask| x * mask);
        let dscores = dweights.map(|dweights| {
            let slopes = masked(dweights)?;
            let centered = slopes.broadcast_sub(&(&slopes * &weights)?.sum_keepdim(1)?)?;
            ((centered * &weights)? * f64::from(how.scale))?.to_dtype(how.dtype)
        });
        Ok((masked(&weights)?.to_dtype(how.dtype)?, dscores.transpose()?))
    }

    fn cross_entropy(&self, logits: &Tensor, targets: &Tensor, grad: Option<DType>) -> WithGrad {
        let targets = targets.unsqueeze(1)?.force_contiguous()?;
        let shifted = logits.broadcast_sub(&logits.max_keepdim(1)?)?;
        let exps = shifted.exp()?;
        let total = exps.sum_keepdim(1)?;
        let losses = (total.log()? - shifted.gather(&targets, 1)?)?;
        drop(shifted);
        let right = logits.argmax_keepdim(1)?.eq(&targets)?.to_dtype(F32)?;
        let gradient = grad.map(|dtype| {
            let is_target = positions(logits)?.broadcast_eq(&targets.to_dtype(F32)?)?;
            (exps.broadcast_div(&total)? - is_target.to_dtype(F32)?)?.to_dtype(dtype)
        });
        Ok((Tensor::cat(&[losses, right], 1)?, gradient.transpose()?))
    }

    fn add_each(&self, additions: &[Addition], factor: Option<&Tensor>) -> Result<()> {
        let factor = factor.map(|all| all.flatten_all()?.narrow(0, 0, 1)).transpose()?;
        for addition @ Addition { to, column, from } in additions {
            let part = factor.as_ref().map_or(Ok(from.clone()), |by| from.broadcast_mul(by))?;
            let sum = (addition.place()?.to_dtype(F32)? + part)?;
            to.slice_set(&sum.to_dtype(to.dtype())?.contiguous()?, 1, *column)?;
        }
        Ok(())
    }

    fn squares(&self, tensors: &[Tensor]) -> Result<Tensor> {
        let sums = tensors.iter().map(|tensor| tensor.sqr()?.sum_all()?.reshape((1, 1)));
        Tensor::cat(&sums.collect::<Result<Vec<_>>>()?, 0)
    }

    fn adamw(&self, updates: &[Update]) -> Result<()> {
        updates.iter().try_for_each(adamw)
    }
}
