//! The gated delta rule in `f32`, one chunk of one sequence at a time, and all heads at once.
//! [The CPU's kernel](crate::engine::kernels::delta) has the formulas.

use std::ops::Range;

use candle_core::DType::F32;
use candle_core::{Device, Result, Tensor};

use super::formulas::{differentiate, sigmoid};
use crate::engine::args::DeltaRule;
use crate::engine::kernels::delta::DeltaHeads;
use crate::engine::kernels::even_spans;

const CHUNK: usize = 64;

/// `[len, len]`, with ones where `is_set(row, column)`.
fn mask(len: usize, device: &Device, is_set: impl Fn(usize, usize) -> bool) -> Result<Tensor> {
    let values = (0..len * len).map(|at| f32::from(is_set(at / len, at % len)));
    Tensor::from_iter(values, device)?.reshape((len, len))
}

fn product(lhs: &Tensor, rhs: &Tensor) -> Result<Tensor> {
    lhs.contiguous()?.matmul(&rhs.contiguous()?)
}

/// `(I + lower)⁻¹`, from blocks on the diagonal that double in size. A series in the powers of
/// `lower` would lose all digits where keys repeat.
fn inverse(lower: &Tensor) -> Result<Tensor> {
    let (len, device) = (lower.dim(1)?, lower.device());
    let mut inverse = mask(len, device, |i, j| i == j)?.broadcast_as(lower.shape())?;
    for size in (0..len.next_power_of_two().ilog2()).map(|step| 1_usize << step) {
        let between =
            lower.broadcast_mul(&mask(len, device, |i, j| (i / size) ^ (j / size) == 1)?)?;
        inverse = (&inverse - product(&product(&inverse, &between)?, &inverse)?)?;
    }
    Ok(inverse)
}

/// For the rows `x` of a chunk and the `state` before it: `[heads, rows + key size, value size]`,
/// which is the output above the next state.
fn chunk(heads: &DeltaHeads, x: &Tensor, state: &Tensor) -> Result<Tensor> {
    let (len, count, device) = (x.dim(0)?, heads.rates.len(), x.device());
    let ([q, k, v], [b, a]) = heads.columns(0);
    let part = |first: usize, heads: usize, size: usize| {
        x.narrow(1, first, heads * size)?.reshape((len, heads, size))?.transpose(0, 1)
    };
    let unit = |cols: Range<usize>| {
        let x = part(cols.start, heads.key_heads, cols.len())?;
        let x = x.broadcast_div(&(x.sqr()?.sum_keepdim(2)? + 1e-6)?.sqrt()?)?.unsqueeze(1)?;
        Tensor::cat(&vec![x; count / heads.key_heads], 1)?.reshape((count, len, cols.len()))
    };
    let (q, k) = ((unit(q)? / (heads.key_dim as f64).sqrt())?, unit(k)?);
    let (v, beta) = (part(v.start, count, v.len())?, sigmoid(&part(b, count, 1)?)?);
    let column = |values: &[f32]| Tensor::from_slice(values, (count, 1, 1), device);
    let a = part(a, count, 1)?.broadcast_add(&column(&heads.biases)?)?;
    let top = a.relu()?.detach();
    let softplus = (((&a - &top)?.exp()? + top.neg()?.exp()?)?.log()? + top)?;
    let g = softplus.broadcast_mul(&column(&heads.rates)?)?.neg()?;

    // Each difference of two running sums is a sum of its own, which keeps its digits.
    let (seen, below) = (mask(len, device, |i, j| j <= i)?, mask(len, device, |i, j| j < i)?);
    let running = |x: &Tensor| product(&seen.broadcast_left(count)?, x)?.exp();
    let (kept, d) = (running(&g)?, running(&g.broadcast_mul(&below)?)?.broadcast_mul(&seen)?);
    let lower = (product(&k, &k.t()?)? * &d)?.broadcast_mul(&below)?.broadcast_mul(&beta)?;
    let error = (v - product(&k, state)?.broadcast_mul(&kept)?)?;
    let u = product(&inverse(&lower)?, &error.broadcast_mul(&beta)?)?;
    let read = product(&(product(&q, &k.t()?)? * &d)?, &u)?;
    let out = (product(&q, state)?.broadcast_mul(&kept)? + read)?;
    let lasting = u.broadcast_mul(&d.narrow(1, len - 1, 1)?.t()?)?;
    let next = (state.broadcast_mul(&kept.narrow(1, len - 1, 1)?)? + product(&k.t()?, &lasting)?)?;
    Tensor::cat(&[out, next], 1)
}

fn chunks(x: &Tensor, rows: &Range<usize>) -> Result<Vec<Tensor>> {
    even_spans(rows.len(), CHUNK)
        .map(|own| x.narrow(0, rows.start + own.start, own.len()))
        .collect()
}

fn zeros(heads: &DeltaHeads, device: &Device) -> Result<Tensor> {
    Tensor::zeros((heads.rates.len(), heads.key_dim, heads.value_dim), F32, device)
}

/// The output, with a row for each token, and the next state.
fn step(heads: &DeltaHeads, x: &Tensor, state: &Tensor) -> Result<(Tensor, Tensor)> {
    let (both, len) = (chunk(heads, x, state)?, x.dim(0)?);
    let out = both.narrow(1, 0, len)?.transpose(0, 1)?.force_contiguous()?.reshape((len, ()))?;
    Ok((out, both.narrow(1, len, heads.key_dim)?.force_contiguous()?))
}

pub(super) fn forward(x: &Tensor, call: &DeltaRule) -> Result<Tensor> {
    let mut outputs = Vec::new();
    for (index, rows) in call.sequences.iter().enumerate() {
        let mut kept = call.states.get(index).map(|state| state.tensor.lock());
        let earlier = kept.as_mut().and_then(|kept| kept.take());
        let mut state = earlier.map_or_else(|| zeros(&call.heads, x.device()), Ok)?;
        for x in chunks(x, rows)? {
            let out;
            (out, state) = step(&call.heads, &x, &state)?;
            outputs.push(out);
        }
        if let Some(kept) = &mut kept {
            **kept = Some(state);
        }
    }
    Tensor::cat(&outputs, 0)
}

pub(super) fn backward(x: &Tensor, dy: &Tensor, call: &DeltaRule) -> Result<Tensor> {
    let (heads, mut parts) = (&*call.heads, Vec::new());
    for rows in call.sequences.iter().rev() {
        let (inputs, mut dstate) = (chunks(x, rows)?, zeros(heads, x.device())?);
        let mut states = vec![dstate.clone()];
        for x in &inputs[..inputs.len() - 1] {
            states.push(step(heads, x, &states[states.len() - 1])?.1);
        }
        for ((x, state), dy) in inputs.into_iter().zip(states).zip(chunks(dy, rows)?).rev() {
            let dy = dy.reshape((x.dim(0)?, (), heads.value_dim))?.transpose(0, 1)?;
            let dboth = Tensor::cat(&[dy.contiguous()?, dstate], 1)?;
            let mut found =
                differentiate(&[x, state], &dboth, |all| chunk(heads, &all[0], &all[1]))?;
            dstate = found.remove(1);
            parts.extend(found);
        }
    }
    parts.reverse();
    Tensor::cat(&parts, 0)
}
