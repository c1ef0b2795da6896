//! The causal convolution, as a sum of shifted rows in `f32`.

use candle_core::DType::F32;
use candle_core::{Result, Tensor};

use super::Tensors;
use super::formulas::pick;
use crate::engine::args::CausalConv;

/// The taps from the token's own backwards, and then the bias.
fn weights(on: &Tensors, call: &CausalConv, like: &Tensor) -> Result<Tensor> {
    on.once(&call.filter, 0, || {
        let rows = call.filter.taps.iter().rev().chain([&call.filter.bias]);
        Tensor::from_iter(rows.flatten().copied(), like.device())?.reshape(((), like.dim(1)?))
    })
}

/// `start + Σ tap · x[source(sequence, row, tap)]`
fn shifted_sum(
    (x, weights): (&Tensor, &Tensor),
    call: &CausalConv,
    start: Tensor,
    source: impl Fn(usize, usize, usize) -> usize,
) -> Result<Tensor> {
    (0..call.filter.taps.len()).try_fold(start, |sum, tap| {
        let source = &source;
        let rows = call.sequences.iter().enumerate();
        let rows = rows
            .flat_map(|(index, rows)| rows.clone().map(move |row| source(index, row, tap) as u32));
        pick(x, &Vec::from_iter(rows))?.broadcast_mul(&weights.get(tap)?)?.broadcast_add(&sum)
    })
}

pub(super) fn forward(on: &Tensors, x: &Tensor, call: &CausalConv) -> Result<Tensor> {
    // After the rows of `x` come those before each sequence: its state, or zeros for all.
    let ((len, cols), size) = (x.dims2()?, call.filter.taps.len());
    let (zeros, mut parts) = (Tensor::zeros((size, cols), F32, x.device())?, vec![x.clone()]);
    parts.extend(
        call.states.iter().map(|state| state.tensor.lock().clone().unwrap_or(zeros.clone())),
    );
    parts.push(zeros);
    let (all, weights) = (Tensor::cat(&parts, 0)?, weights(on, call, x)?);
    let source = |index: usize, row: usize, back: usize| match call.sequences[index].start {
        start if row >= start + back => row - back,
        start => len + (index.min(call.states.len()) + 1) * size - (start + back - row),
    };
    for (index, state) in call.states.iter().enumerate() {
        let last =
            (0..size).rev().map(|back| source(index, call.sequences[index].end - 1, back) as u32);
        *state.tensor.lock() = Some(pick(&all, &Vec::from_iter(last))?.force_contiguous()?);
    }
    shifted_sum((&all, &weights), call, weights.get(size)?, source)
}

pub(super) fn backward(on: &Tensors, dy: &Tensor, call: &CausalConv) -> Result<Tensor> {
    let (len, weights) = (dy.dim(0)?, weights(on, call, dy)?);
    let source = |index: usize, row, tap| {
        Some(row + tap).filter(|later| call.sequences[index].contains(later)).unwrap_or(len)
    };
    shifted_sum(
        (&dy.pad_with_zeros(0, 0, 1)?, &weights),
        call,
        weights.get(0)?.zeros_like()?,
        source,
    )
}
