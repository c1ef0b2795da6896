//! The [`Engine`] on the kernels of `kernels.cu`, with products by cuBLAS.

mod attention;
#[cfg(feature = "cuda")]
pub(super) mod driver;
#[cfg(all(test, target_os = "linux"))]
pub(super) mod host;
mod launch;

use candle_core::DType::F32;
use candle_core::{DType, Result, Tensor};

use launch::Argument::{self, Float, Int};
use launch::{Driver, Gemm, Grid};

use super::engine::{Attend, Draw, Engine, Rhs, Softmax, Sum, Term};
use super::packed::{Coded, Form, Packed, as_range};
use crate::kernels::activation::Function;
use crate::kernels::adamw::Rule;
use crate::kernels::norm::Normalizer;
use crate::kernels::random::dropout_threshold;

pub(super) struct Kernels<D>(pub D);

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

/// `Function` in kernels.cu.
fn code(function: Function) -> Argument {
    Int(match function {
        Function::Gelu => 0,
        Function::GeluTanh => 1,
        Function::Relu => 2,
        Function::Silu => 3,
        Function::Tanh => 4,
    })
}

impl<D: Driver> Kernels<D> {
    fn like(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        self.0.uninitialized(x.shape().clone(), dtype)
    }

    /// Every kernel takes its views first.
    fn launch(
        &self,
        kernel: &str,
        grid: Grid,
        views: &[Option<&Tensor>],
        numbers: impl IntoIterator<Item = Argument>,
    ) -> Result<()> {
        let views = views.iter().map(|&tensor| Argument::view(&self.0, tensor));
        let arguments = views.chain(numbers.into_iter().map(Ok)).collect::<Result<Vec<_>>>()?;
        self.0.launch(kernel, grid, &arguments)
    }

    fn decode(&self, matrix: &Packed, coded: &Coded, ids: &[u32], dtype: DType) -> Result<Tensor> {
        let out = self.0.uninitialized((ids.len(), matrix.cols).into(), dtype)?;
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
                    Form::Coded(coded) => {
                        let all = Vec::from_iter(0..matrix.rows as u32);
                        self.decode(matrix, coded, &all, matrix.dtype)?
                    }
                };
                if *transposed { whole.t()? } else { whole }
            }
        };
        let batches = [out.unsqueeze(0)?, lhs.unsqueeze(0)?, rhs.unsqueeze(0)?];
        self.0.gemm(&Gemm::new(&self.0, batches.each_ref(), *scale, f32::from(adds))?)
    }

    fn weigh(
        &self,
        scores: &Tensor,
        Softmax { queries, scale, dropout }: Softmax<'_>,
        back: Option<[&Tensor; 2]>,
        dtype: DType,
    ) -> Result<Tensor> {
        let weights = self.like(scores, dtype)?;
        let [dscores, dweights] = back.map_or([None; 2], |both| both.map(Some));
        let keys = dropout.map(|draw| &draw.keys.1);
        let views = [Some(&weights), dscores, Some(scores), dweights, Some(&queries.rows.1), keys];
        let numbers = [Int(queries.first_key as i64), Float(scale)];
        self.launch(
            "softmax",
            Grid::rows(scores)?,
            &views,
            numbers.into_iter().chain(odds(dropout)),
        )?;
        Ok(weights)
    }
}

fn odds(draw: Option<&Draw>) -> [Argument; 3] {
    let (place, probability) = draw.map_or((0, 0.0), |draw| (draw.place, draw.probability));
    let threshold = dropout_threshold(probability);
    [Int(place as i64), Int(threshold.into()), Float((1.0 - probability).recip())]
}

impl<D: Driver> Engine for Kernels<D> {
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

    fn rows(&self, matrix: &Packed, ids: &[u32], dtype: DType) -> Result<Tensor> {
        match &matrix.form {
            Form::Coded(coded) => self.decode(matrix, coded, ids, dtype),
            Form::Dense(_) => super::formulas::rows_of(matrix, ids, dtype),
        }
    }

    fn normalize(
        &self,
        x: &Tensor,
        how: Normalizer,
        weight: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        let (y, numbers) =
            (self.like(x, x.dtype())?, [Int(how.centered.into()), Float(how.epsilon)]);
        self.launch(
            "normalize_rows",
            Grid::rows(x)?,
            &[Some(&y), Some(x), Some(weight), bias],
            numbers,
        )?;
        Ok(y)
    }

    fn normalize_back(
        &self,
        x: &Tensor,
        how: Normalizer,
        weight: &Tensor,
        dy: &Tensor,
    ) -> Result<Tensor> {
        let (dx, numbers) =
            (self.like(x, x.dtype())?, [Int(how.centered.into()), Float(how.epsilon)]);
        self.launch("normalize_back", Grid::rows(x)?, &[&dx, x, weight, dy].map(Some), numbers)?;
        Ok(dx)
    }

    fn activate(&self, x: &Tensor, function: Function, gated: bool) -> Result<Tensor> {
        let (gate, up) = halves(x, gated)?;
        let y = self.like(&gate, x.dtype())?;
        let views = [Some(&y), Some(&gate), up.as_ref()];
        self.launch("activate", Grid::values(&y)?, &views, [code(function)])?;
        Ok(y)
    }

    fn activate_back(
        &self,
        x: &Tensor,
        function: Function,
        gated: bool,
        dy: &Tensor,
    ) -> Result<Tensor> {
        let dx = self.like(x, x.dtype())?;
        let ((gate, up), (dgate, dup)) = (halves(x, gated)?, halves(&dx, gated)?);
        let views = [Some(&dgate), dup.as_ref(), Some(&gate), up.as_ref(), Some(dy)];
        self.launch("activate_back", Grid::values(dy)?, &views, [code(function)])?;
        Ok(dx)
    }

    fn rotate(&self, x: &Tensor, angles: &Tensor, heads: usize, sign: f32) -> Result<Tensor> {
        let (y, width) = (self.like(x, x.dtype())?, heads * angles.dim(1)?);
        let numbers = [Int(width as i64), Float(sign)];
        self.launch("rotate_heads", Grid::values(x)?, &[&y, x, angles].map(Some), numbers)?;
        Ok(y)
    }

    fn drop_out(&self, x: &Tensor, draw: &Draw) -> Result<Tensor> {
        let y = self.like(x, x.dtype())?;
        self.launch(
            "drop_out",
            Grid::values(x)?,
            &[&y, x, &draw.keys.1].map(Some),
            odds(Some(draw)),
        )?;
        Ok(y)
    }

    fn attention(&self, size: usize, dtype: DType) -> Option<&dyn Attend> {
        (dtype == DType::BF16 && attention::room(size).is_some()).then_some(self)
    }

    fn softmax(&self, scores: &Tensor, how: Softmax<'_>, dtype: DType) -> Result<Tensor> {
        self.weigh(scores, how, None, dtype)
    }

    fn softmax_back(
        &self,
        scores: &Tensor,
        how: Softmax<'_>,
        dweights: &Tensor,
        dtype: DType,
    ) -> Result<[Tensor; 2]> {
        let dscores = self.like(scores, dtype)?;
        Ok([self.weigh(scores, how, Some([&dscores, dweights]), dtype)?, dscores])
    }

    fn score(
        &self,
        logits: &Tensor,
        targets: &Tensor,
        gradient: Option<DType>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let scores = self.0.uninitialized((logits.dim(0)?, 2).into(), F32)?;
        let gradient = gradient.map(|dtype| self.like(logits, dtype)).transpose()?;
        let views = [Some(&scores), gradient.as_ref(), Some(logits), Some(targets)];
        self.launch("score", Grid::rows(logits)?, &views, [])?;
        Ok((scores, gradient))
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

    fn adamw(&self, rule: Rule, values: &Tensor, state: &Tensor, gradient: &Tensor) -> Result<()> {
        let Rule { factor, new1, new2, root, epsilon, keep, step } = rule;
        let (values, gradient) = (values.reshape((1, ()))?, gradient.reshape((1, ()))?);
        let numbers = [factor, new1, new2, root, epsilon, keep, step].map(Float);
        self.launch(
            "adamw",
            Grid::values(&values)?,
            &[&values, state, &gradient].map(Some),
            numbers,
        )
    }
}
