//! The [`Primitives`] on the kernels of `kernels.cu`, with products by cuBLAS.

use candle_core::DType::F32;
use candle_core::{DType, Result, Tensor};

use super::attention;
use super::launch::Argument::{self, Float, Int};
use super::launch::{Driver, Gemm, Grid, Kernels, dropout_arguments};
use crate::engine::args::{Activation, Normalize};
use crate::engine::device_matrix::{DeviceCodes, DeviceMatrix, Form, as_range};
use crate::engine::kernels::adamw::AdamWStep;
use crate::engine::primitives::*;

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

impl<D: Driver> Kernels<D> {
    /// Some rows of a quantized matrix.
    fn decode(
        &self,
        of: &DeviceMatrix,
        coded: &DeviceCodes,
        ids: &[u32],
        to: DType,
    ) -> Result<Tensor> {
        let out = self.0.uninitialized((ids.len(), of.cols).into(), to)?;
        let range = as_range(ids);
        let ids = range.is_none().then(|| Tensor::new(ids, out.device())).transpose()?;
        let (nested, codes) = (coded.nested.as_ref(), coded.codes.flatten_all()?);
        let scale_codes = nested.map(|nested| nested.codes.flatten_all()).transpose()?;
        let shift = if coded.table.dim(1)? == 1 { 0 } else { coded.block.trailing_zeros() };
        let views = [
            Some(&out),
            ids.as_ref(),
            Some(&codes),
            Some(&coded.table),
            Some(&coded.scales),
            scale_codes.as_ref(),
            nested.map(|nested| &nested.table),
        ];
        let numbers = [
            Int(range.map_or(0, |rows| rows.start as i64)),
            Int(shift.into()),
            Float(nested.map_or(0.0, |nested| nested.offset)),
        ];
        self.launch("decode", Grid::values(&out)?, &views, numbers)?;
        Ok(out)
    }

    /// A quantized matrix is decoded for this one product.
    fn multiply(&self, out: &Tensor, Term { lhs, rhs, scale }: &Term, adds: bool) -> Result<()> {
        let rhs = match rhs {
            Rhs::Tensor(rhs) => rhs.clone(),
            Rhs::Frozen { matrix, transposed } => {
                let whole = match &matrix.form {
                    Form::Dense(values) => values.clone(),
                    _ => self.rows(matrix, &Vec::from_iter(0..matrix.rows as u32), matrix.dtype)?,
                };
                if *transposed { whole.t()? } else { whole }
            }
        };
        let batches = [out.unsqueeze(0)?, lhs.unsqueeze(0)?, rhs.unsqueeze(0)?];
        self.0.gemm(&Gemm::new(&self.0, batches.each_ref(), *scale, f32::from(adds))?)
    }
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
        match &matrix.form {
            Form::DeviceCodes(coded) => self.decode(matrix, coded, ids, dtype),
            Form::Dense(_) => matrix.select(ids)?.to_dtype(dtype),
        }
    }

    fn norm(&self, x: &Tensor, norm: &Normalize) -> Result<Tensor> {
        let y = self.like(x, x.dtype())?;
        let views = [Some(&y), Some(x), Some(&norm.weight), norm.bias.as_ref()];
        self.launch("normalize_rows", Grid::rows(x)?, &views, norm_arguments(norm))?;
        Ok(y)
    }

    fn norm_backward(&self, x: &Tensor, dy: &Tensor, norm: &Normalize) -> Result<Tensor> {
        let dx = self.like(x, x.dtype())?;
        let views = [&dx, x, &norm.weight, dy].map(Some);
        self.launch("normalize_back", Grid::rows(x)?, &views, norm_arguments(norm))?;
        Ok(dx)
    }

    fn activation(&self, x: &Tensor, how: Activation) -> Result<Tensor> {
        let (gate, up) = halves(x, how.gated)?;
        let y = self.like(&gate, x.dtype())?;
        let views = [Some(&y), Some(&gate), up.as_ref()];
        self.launch("activate", Grid::values(&y)?, &views, [Int(how.function as i64)])?;
        Ok(y)
    }

    fn activation_backward(&self, x: &Tensor, dy: &Tensor, how: Activation) -> Result<Tensor> {
        let dx = self.like(x, x.dtype())?;
        let ((gate, up), (dgate, dup)) = (halves(x, how.gated)?, halves(&dx, how.gated)?);
        let views = [Some(&dgate), dup.as_ref(), Some(&gate), up.as_ref(), Some(dy)];
        self.launch("activate_back", Grid::values(dy)?, &views, [Int(how.function as i64)])?;
        Ok(dx)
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
        let Softmax { queries, scale, dropout, dtype } = how;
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

    fn squares(&self, tensors: &[Tensor]) -> Result<Tensor> {
        const PARTS: usize = 64;
        let parts = Tensor::zeros((tensors.len(), PARTS), F32, tensors[0].device())?;
        for (index, tensor) in tensors.iter().enumerate() {
            let blocks = tensor.elem_count().div_ceil(4 * 256 * Grid::WIDTH).min(PARTS);
            let views = [parts.get(index)?, tensor.flatten_all()?];
            self.launch("add_squares", Grid::new(blocks, 256)?, &views.each_ref().map(Some), [])?;
        }
        Ok(parts)
    }

    fn adamw(&self, step: AdamWStep, values: &Tensor, state: &Tensor, grad: &Tensor) -> Result<()> {
        let (values, grad) = (values.reshape((1, ()))?, grad.reshape((1, ()))?);
        let numbers = [
            step.grad_scale,
            step.one_minus_beta1,
            step.one_minus_beta2,
            step.bias_correction2_sqrt,
            step.epsilon,
            step.decay,
            step.step_size,
        ]
        .map(Float);
        let views = [&values, state, &grad].map(Some);
        self.launch("adamw", Grid::values(&values)?, &views, numbers)
    }
}
