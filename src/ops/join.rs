//! Ops of several inputs.

use std::sync::Arc;

use candle_core::Result;

use super::compose::chain;
use super::op::{AnyOp, Backward, Context, Op, Output, Value, run};
use crate::engine::kernels::activation::Function;
use crate::engine::kernels::end_to_end;
use crate::engine::{Activation, Array};

/// An op of several inputs, which [`join`] supplies. Its weights belong in the ops that make these.
pub(super) trait MultiOp: Send + Sync {
    /// `needs_dx` says for each input whether the backward pass has to return its gradient.
    fn forward(&self, inputs: Vec<Value>, needs_dx: Vec<bool>, cx: &Context) -> MultiOutput;

    /// The backward pass for `count` inputs, if it needs none of their values. Gradient
    /// checkpointing then leaves out the last step of each.
    fn backward_only(&self, _count: usize, _: &Context) -> MultiBackward {
        None
    }
}

pub(super) type MultiOutput = Result<(Value, MultiBackward)>;
pub(super) type MultiBackward = Backward<Vec<Option<Array>>>;

/// `op(inputs[0](x), inputs[1](x), …)`
pub(super) fn join(op: impl MultiOp + 'static, inputs: impl Into<Vec<AnyOp>>) -> AnyOp {
    Arc::new(Join(op, inputs.into()))
}

struct Join<M>(M, Vec<AnyOp>);

impl<M> Join<M> {
    /// Each input's op with `x`. The last gets the only handle, so that it can work in place.
    fn branches(&self, x: Value) -> impl Iterator<Item = (AnyOp, Value)> {
        self.1.iter().cloned().zip(std::iter::repeat_n(x, self.1.len()))
    }
}

/// Takes each input's gradient back through its op, and adds the results in order.
fn summed(split: MultiBackward, steps: Vec<Backward>, cx: &Context) -> Backward {
    let split = split?;
    cx.backward(steps.iter().any(Option::is_some), |engine, dy, gradients| {
        let mut sum = None;
        for (dy, step) in split(dy, gradients)?.into_iter().zip(steps) {
            let Some(dy) = dy else { continue };
            let Some(dx) = run(step, dy, gradients)? else { continue };
            sum = Some(if let Some(sum) = sum { engine.add(sum, &dx)? } else { dx });
        }
        Ok(sum)
    })
}

impl<M: MultiOp> Op for Join<M> {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let outputs = self.branches(x).map(|(op, x)| op.forward(x, needs_dx, cx));
        let (inputs, steps): (_, Vec<_>) = outputs.collect::<Result<_>>()?;
        let (y, split) = self.0.forward(inputs, steps.iter().map(Option::is_some).collect(), cx)?;
        Ok((y, summed(split, steps, cx)))
    }

    fn backward_only(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Result<Backward> {
        let split = self.0.backward_only(self.1.len(), cx);
        if split.is_none() {
            return Ok(self.forward(x, needs_dx, cx)?.1);
        }
        let steps = self.branches(x).map(|(op, x)| op.backward_only(x, needs_dx, cx));
        Ok(summed(split, steps.collect::<Result<_>>()?, cx))
    }

    fn parts(&self) -> &[AnyOp] {
        &self.1
    }
}

/// `x + branch(x)`
pub(crate) fn residual(branch: AnyOp) -> AnyOp {
    sum(branch, chain([]))
}

/// `first(x) + second(x)`
pub(crate) fn sum(first: AnyOp, second: AnyOp) -> AnyOp {
    join(Add, [first, second])
}

/// The outputs of `ops` side by side.
pub(crate) fn concat(ops: impl Into<Vec<AnyOp>>) -> AnyOp {
    join(Concat, ops)
}

/// `function(gate(x)) ⊙ value(x)`. It keeps both factors.
pub(crate) fn gated(function: Function, gate: AnyOp, value: AnyOp) -> AnyOp {
    chain([concat([gate, value]), Arc::new(Activation { function, gated: true })])
}

/// `value(x)`, with each row multiplied by the one number that `weight` makes of it.
pub(crate) fn weighted(value: AnyOp, weight: AnyOp) -> AnyOp {
    join(Weighted, [value, weight])
}

struct Weighted;

impl MultiOp for Weighted {
    fn forward(&self, mut inputs: Vec<Value>, needs_dx: Vec<bool>, cx: &Context) -> MultiOutput {
        let (value, weights) = (inputs.remove(0), inputs.remove(0).data);
        let kept = needs_dx[1].then(|| value.clone().keep());
        let y = cx.engine.scale_rows(value.data, &weights)?;
        let backward = cx.backward(true, move |engine, dy, _| {
            let dweights = kept.map(|value| engine.dot_rows(&dy, &value()?)).transpose()?;
            Ok(vec![Some(engine.scale_rows(dy, &weights)?), dweights])
        });
        Ok((y.into(), backward))
    }
}

pub(super) struct Add;

impl MultiOp for Add {
    fn forward(&self, mut inputs: Vec<Value>, _: Vec<bool>, cx: &Context) -> MultiOutput {
        let (backward, first) = (self.backward_only(inputs.len(), cx), inputs.remove(0).data);
        let y = inputs.iter().try_fold(first, |sum, x| cx.engine.add(sum, &x.data))?;
        Ok((y.into(), backward))
    }

    fn backward_only(&self, count: usize, cx: &Context) -> MultiBackward {
        cx.backward(true, move |_, dy, _| Ok(vec![Some(dy); count]))
    }
}

/// The inputs side by side.
pub(super) struct Concat;

impl MultiOp for Concat {
    fn forward(&self, inputs: Vec<Value>, needs_dx: Vec<bool>, cx: &Context) -> MultiOutput {
        let columns = Vec::from_iter(end_to_end(inputs.iter().map(|x| x.data.shape()[1])));
        let y = cx.engine.cat(inputs.into_iter().map(|x| x.data).collect(), 1)?;
        let backward = cx.backward(true, |engine, dy, _| {
            let part =
                |(cols, is_needed): (_, bool)| is_needed.then(|| engine.narrow(&dy, 1, cols));
            columns.into_iter().zip(needs_dx).map(part).map(Option::transpose).collect()
        });
        Ok((y.into(), backward))
    }
}
