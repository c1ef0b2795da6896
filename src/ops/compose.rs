//! Ops that are made of other ops, or that only route rows.

use std::sync::Arc;

use candle_core::Tensor;

use super::{AnyOp, Backward, Op, Value, through};
use crate::kernels::{Buffer, vector};

/// The ops one after another. Those below the first trainable one do no backward work.
pub(crate) fn chain(ops: impl IntoIterator<Item = AnyOp>) -> AnyOp {
    Arc::new(Chain(ops.into_iter().collect()))
}

/// `x + branch(x)`
pub(crate) fn residual(branch: AnyOp) -> AnyOp {
    sum(branch, chain([]))
}

/// `first(x) + second(x)`
pub(crate) fn sum(first: AnyOp, second: AnyOp) -> AnyOp {
    Arc::new(Sum(first, second))
}

/// Ops on one input, with their outputs side by side.
pub(super) fn beside(ops: impl IntoIterator<Item = AnyOp>) -> AnyOp {
    let mut ops = Vec::from_iter(ops);
    if ops.len() == 1 { ops.remove(0) } else { Arc::new(Beside(ops)) }
}

/// The same op, which keeps only its input and runs again in the backward pass.
pub(crate) fn checkpointed(op: AnyOp) -> AnyOp {
    Arc::new(Checkpointed(op))
}

pub(super) struct Chain(pub Vec<AnyOp>);

impl Op for Chain {
    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        let (y, steps) = forward(&self.0, x, needs_dx);
        (y, in_reverse(steps, needs_dx))
    }

    fn backward_only(self: Arc<Self>, x: Value, needs_dx: bool) -> Option<Backward> {
        let Some((last, others)) = self.0.split_last() else {
            return in_reverse(Vec::new(), needs_dx);
        };
        let (x, mut steps) = forward(others, x, needs_dx);
        steps.extend(last.clone().backward_only(x, needs_dx || !steps.is_empty()));
        in_reverse(steps, needs_dx)
    }

    fn trainable(&self) -> Vec<Tensor> {
        self.0.iter().flat_map(|op| op.trainable()).collect()
    }
}

fn forward(ops: &[AnyOp], mut x: Value, needs_dx: bool) -> (Value, Vec<Backward>) {
    let mut steps = Vec::new();
    for op in ops {
        let (y, step) = op.clone().fused(x, needs_dx || !steps.is_empty());
        steps.extend(step);
        x = y;
    }
    (x, steps)
}

fn in_reverse(steps: Vec<Backward>, needs_dx: bool) -> Option<Backward> {
    (needs_dx || !steps.is_empty()).then(|| -> Backward {
        Box::new(|dy, gradients| {
            steps.into_iter().rev().try_fold(dy, |dy, step| step(dy, gradients))
        })
    })
}

pub(super) struct Sum(pub AnyOp, pub AnyOp);

impl Op for Sum {
    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        let (y, first) = self.0.clone().fused(x.clone(), needs_dx);
        let (other, second) = self.1.clone().fused(x, needs_dx);
        let mut y = y.into_owned();
        y.add(&other.data);
        (y.into(), summed([first, second]))
    }

    fn backward_only(self: Arc<Self>, x: Value, needs_dx: bool) -> Option<Backward> {
        summed([&self.0, &self.1].map(|op| op.clone().backward_only(x.clone(), needs_dx)))
    }

    fn trainable(&self) -> Vec<Tensor> {
        [self.0.trainable(), self.1.trainable()].concat()
    }
}

fn summed(steps: [Option<Backward>; 2]) -> Option<Backward> {
    steps.iter().any(Option::is_some).then(|| -> Backward {
        Box::new(|dy, gradients| {
            steps.into_iter().filter_map(|step| step?(dy.clone(), gradients)).reduce(added)
        })
    })
}

fn added(mut sum: Arc<Buffer>, part: Arc<Buffer>) -> Arc<Buffer> {
    Arc::make_mut(&mut sum).add(&part);
    sum
}

pub(super) struct Beside(pub Vec<AnyOp>);

impl Op for Beside {
    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        let (mut parts, mut steps, mut width) = (Vec::new(), Vec::new(), 0);
        for op in &self.0 {
            let (part, step) = op.clone().fused(x.clone(), needs_dx);
            let cols = width..width + part.data.cols();
            width = cols.end;
            steps.extend(step.map(|step| (step, cols.clone())));
            parts.push((part.data, cols));
        }
        let mut y = x.data.with_cols(width);
        y.for_each_row(|i, y| {
            parts.iter().for_each(|(part, cols)| y[cols.clone()].copy_from_slice(part.row(i)))
        });
        let backward = (!steps.is_empty()).then(|| -> Backward {
            Box::new(|dy, gradients| {
                let parts = steps.into_iter().filter_map(|(step, cols)| {
                    step(Arc::new(dy.pool().copy(dy.view().columns(cols))), gradients)
                });
                parts.reduce(added)
            })
        });
        (y.into(), backward)
    }

    fn trainable(&self) -> Vec<Tensor> {
        self.0.iter().flat_map(|op| op.trainable()).collect()
    }
}

pub(super) struct Checkpointed(pub AnyOp);

impl Op for Checkpointed {
    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        let (y, discarded) = self.0.clone().fused(x.clone(), needs_dx);
        let backward = discarded.map(|_| -> Backward {
            Box::new(move |dy, gradients| self.0.clone().backward_only(x, needs_dx)?(dy, gradients))
        });
        (y, backward)
    }

    fn trainable(&self) -> Vec<Tensor> {
        self.0.trainable()
    }
}

/// The same op, whose linear layers give `f32` at any precision. In `bf16`, logits near 100 would be
/// rounded to halves.
pub(crate) struct Precise(pub AnyOp);

impl Op for Precise {
    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        self.0.clone().fused(x, needs_dx)
    }

    fn trainable(&self) -> Vec<Tensor> {
        self.0.trainable()
    }
}

/// Picks rows of the input.
pub(crate) struct Rows(pub Vec<u32>);

impl Op for Rows {
    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        let (rows, cols) = (x.data.rows(), x.data.cols());
        let mut y = x.data.pool().take(self.0.len(), cols);
        y.for_each_row(|i, y| y.copy_from_slice(x.data.row(self.0[i] as usize)));
        let backward = through(needs_dx, move |dy| {
            let mut dx = dy.pool().zeros(rows, cols);
            for (i, &row) in self.0.iter().enumerate() {
                vector::add_scaled(dx.view_mut().row(row as usize), 1.0, dy.row(i));
            }
            dx
        });
        (y.into(), backward)
    }
}
