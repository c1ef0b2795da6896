//! The [`Primitives`] on the kernels of `kernels.cu`, with products by cuBLAS.

use candle_core::DType::F32;
use candle_core::{DType, Result, Tensor};

use super::attention;
use super::launch::Argument::{self, Float, Int};
use super::launch::{Driver, Gemm, Grid, Kernels, dropout_arguments};
use crate::engine::args::{Activation, Normalize};
use crate::engine::device_matrix::DeviceMatrix;
use crate::engine::primitives::*;
use crate::engine::stacked::Addition;

fn shape(Sum { start, terms }: &Sum) -> Result<(usize, usize)> {
    match terms.first() {
        Some(Term { lhs, rhs, .. }) => Ok((lhs.dim(0)?, rhs.shape()?.1)),
        None => start.as_ref().expect("a sum is not empty").dims2(),
    }
}

/// `[gate, up]`
fn halves(x: &Tensor, gated: bool) -> Result<(Tensor, Option<Tensor>)> {
    let mut parts = x.chunk(if gated { 2 } else { 1 }, 1)?;
    Ok((parts.remove(0), parts.pop()))
}

fn norm_arguments(norm: &Normalize) -> [Argument; 2] {
    [Int(norm.normalizer.centered.into()), Float(norm.normalizer.epsilon)]
}

impl<D: Driver> Primitives for Kernels<D> {
    fn products(&self, sums: &[Sum], dtype: DType) -> Result<Tensor> {
        let shapes = sums.iter().map(shape).collect::<Result<Vec<_>>>()?;
        let shape = (shapes[0].0, shapes.iter().map(|shape| shape.1).sum::<usize>());
        let (all, mut first) = (self.0.uninitialized(shape.into(), dtype)?, 0);
        for (Sum { start, terms }, (_, width)) in sums.iter().zip(shapes) {
            let out = all.narrow(1, first, width)?;
            if start.is_some() {
                self.launch("copy_rows", Grid::values(&out)?, &[Some(&out), start.as_ref()], [])?;
            }
            for (index, term) in terms.iter().enumerate() {
                self.multiply(&out, term, start.is_some() || index > 0)?;
            }
            first += width;
        }
        Ok(all)
    }

    fn batched(&self, lhs: &Tensor, rhs: &Tensor, dtype: DType) -> Result<Tensor> {
        let out = self.0.uninitialized((lhs.dim(0)?, lhs.dim(1)?, rhs.dim(2)?).into(), dtype)?;
        self.0.gemm(&Gemm::new(&self.0, [&out, lhs, rhs], 1.0, 0.0)?)?;
        Ok(out)
    }

    fn add_batched(&self, sums: &Tensor, first: usize, lhs: &Tensor, rhs: &Tensor) -> Result<()> {
        let out = sums.narrow(1, first, lhs.dim(1)?)?;
        self.0.gemm(&Gemm::new(&self.0, [&out, lhs, rhs], 1.0, 1.0)?)
    }

    fn rows(&self, matrix: &DeviceMatrix, ids: &[u32], dtype: DType) -> Result<Tensor> {
        self.select(matrix, ids, dtype)
    }

    fn norm(&self, x: &Tensor, addend: Option<&Tensor>, norm: &Normalize) -> Result<[Tensor; 2]> {
        let sum = addend.map(|_| self.like(x, x.dtype())).transpose()?;
        let (y, bias) = (self.like(x, x.dtype())?, norm.bias.as_ref());
        let views = [Some(&y), sum.as_ref(), Some(x), addend, Some(&norm.weight), bias];
        self.launch("normalize_rows", Grid::rows(x)?, &views, norm_arguments(norm))?;
        Ok([sum.unwrap_or(x.clone()), y])
    }

    fn norm_backward(&self, of: Back<'_>, skip: Option<&Tensor>, norm: &Normalize) -> WithOutput {
        let Back { x, dy, needs_y } = of;
        let y = needs_y.then(|| self.like(x, x.dtype())).transpose()?;
        let (dx, bias) = (self.like(x, x.dtype())?, norm.bias.as_ref());
        let views = [Some(&dx), y.as_ref(), Some(x), Some(&norm.weight), bias, Some(dy), skip];
        self.launch("normalize_back", Grid::rows(x)?, &views, norm_arguments(norm))?;
        Ok((dx, y))
    }

    fn activation(&self, x: &Tensor, how: Activation) -> Result<Tensor> {
        let (gate, up) = halves(x, how.gated)?;
        let y = self.like(&gate, x.dtype())?;
        let views = [Some(&y), Some(&gate), up.as_ref()];
        self.launch("activate", Grid::values(&y)?, &views, [Int(how.function as i64)])?;
        Ok(y)
    }

    fn activation_backward(
        &self,
        Back { x, dy, needs_y }: Back<'_>,
        how: Activation,
    ) -> WithOutput {
        let y = needs_y.then(|| self.like(dy, x.dtype())).transpose()?;
        let dx = self.like(x, x.dtype())?;
        let ((gate, up), (dgate, dup)) = (halves(x, how.gated)?, halves(&dx, how.gated)?);
        let views = [Some(&dgate), dup.as_ref(), y.as_ref(), Some(&gate), up.as_ref(), Some(dy)];
        self.launch("activate_back", Grid::values(dy)?, &views, [Int(how.function as i64)])?;
        Ok((dx, y))
    }

    fn rope(&self, x: &Tensor, angles: &Tensor, heads: usize, sign: f32) -> Result<Tensor> {
        let (y, width) = (self.like(x, x.dtype())?, heads * angles.dim(1)?);
        let numbers = [Int(width as i64), Float(sign)];
        self.launch("rotate_heads", Grid::values(x)?, &[&y, x, angles].map(Some), numbers)?;
        Ok(y)
    }

    fn dropout(&self, x: &Tensor, dropout: &DeviceMask) -> Result<Tensor> {
        let y = self.like(x, x.dtype())?;
        let views = [&y, x, &dropout.row_keys].map(Some);
        self.launch("drop_out", Grid::values(x)?, &views, dropout_arguments(Some(dropout)))?;
        Ok(y)
    }

    fn flash_attention(&self, head_dim: usize, dtype: DType) -> Option<&dyn FlashAttention> {
        (dtype == DType::BF16 && attention::padded_head_dim(head_dim).is_some()).then_some(self)
    }

    fn softmax(&self, scores: &Tensor, dweights: Option<&Tensor>, how: Softmax<'_>) -> WithGrad {
        let Softmax { queries, scale, dropout, dtype, sinks } = how;
        assert!(sinks.is_empty());
        let dscores = dweights.map(|_| self.like(scores, dtype)).transpose()?;
        let (y, keys) = (self.like(scores, dtype)?, dropout.map(|mask| &mask.row_keys));
        let views =
            [Some(&y), dscores.as_ref(), Some(scores), dweights, Some(&queries.rows.1), keys];
        let numbers = [Int(queries.first_key as i64), Float(scale)];
        let numbers = numbers.into_iter().chain(dropout_arguments(dropout));
        self.launch("softmax", Grid::rows(scores)?, &views, numbers)?;
        Ok((y, dscores))
    }

    fn cross_entropy(&self, logits: &Tensor, targets: &Tensor, grad: Option<DType>) -> WithGrad {
        let scores = self.0.uninitialized((logits.dim(0)?, 2).into(), F32)?;
        let dlogits = grad.map(|dtype| self.like(logits, dtype)).transpose()?;
        let views = [Some(&scores), dlogits.as_ref(), Some(logits), Some(targets)];
        self.launch("cross_entropy", Grid::rows(logits)?, &views, [])?;
        Ok((scores, dlogits))
    }

    fn add_each(&self, additions: &[Addition], factor: Option<&Tensor>) -> Result<()> {
        self.add_list(additions, factor)
    }

    fn squares(&self, tensors: &[Tensor]) -> Result<Tensor> {
        self.square_list(tensors)
    }

    fn adamw(&self, updates: &[Update]) -> Result<()> {
        self.update_list(updates)
    }
}
