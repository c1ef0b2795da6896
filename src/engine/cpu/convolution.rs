//! The causal convolution on the CPU.

use std::ops::Range;

use crate::engine::args::CausalConv;
use crate::engine::kernels::{Buffer, vector};

/// The index of a row's sequence, and that sequence's rows.
fn sequence_of(call: &CausalConv, row: usize) -> (usize, &Range<usize>) {
    let index = call.sequences.partition_point(|rows| rows.end <= row);
    (index, &call.sequences[index])
}

pub(super) fn forward(x: &Buffer, call: &CausalConv) -> Buffer {
    let (taps, cols) = (&call.filter.taps, x.cols());
    let mut states = Vec::from_iter(call.states.iter().map(|state| state.floats.lock()));
    states.iter_mut().for_each(|state| state.resize((taps.len() - 1) * cols, 0.0));
    let pasts = Vec::from_iter(states.iter().map(|state| &state[..]));
    let mut y = x.with_cols(cols);
    y.for_each_row(|i, y| {
        let (index, rows) = sequence_of(call, i);
        y.copy_from_slice(&call.filter.bias);
        for (back, tap) in taps.iter().rev().enumerate() {
            if i >= rows.start + back {
                vector::add_product(y, tap, x.row(i - back));
            } else if let Some(past) = pasts.get(index) {
                vector::add_product(y, tap, &past[past.len() - (rows.start + back - i) * cols..]);
            }
        }
    });
    for (state, rows) in states.iter_mut().zip(&*call.sequences) {
        let first = rows.start.max(rows.end.saturating_sub(taps.len() - 1));
        state.drain(..(rows.end - first) * cols);
        state.extend_from_slice(&x[first * cols..rows.end * cols]);
    }
    y
}

pub(super) fn backward(dy: &Buffer, call: &CausalConv) -> Buffer {
    let mut dx = dy.with_cols(dy.cols());
    dx.for_each_row(|i, dx| {
        dx.fill(0.0);
        for (later, tap) in (i..sequence_of(call, i).1.end).zip(call.filter.taps.iter().rev()) {
            vector::add_product(dx, tap, dy.row(later));
        }
    });
    dx
}
