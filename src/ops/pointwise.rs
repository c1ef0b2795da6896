//! Ops on each row by itself. None of them stores its output for the backward pass.

use std::sync::Arc;

use candle_core::Tensor;

use super::compose::chain;
use super::op::{AnyOp, Context, Op, Output, Value, tracked};
use crate::engine::{Activation, Array, Engine, Mask, Normalize, Rope};

impl Op for Normalize {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let (norm, is_needed) = (self.clone(), needs_dx || !self.trainable().is_empty());
        let (y, x) = cx.recomputed(x, move |engine, x| engine.norm(x, &norm))?;
        let backward = cx.backward(is_needed, move |engine, dy, gradients| {
            let x = x()?;
            engine.bias_grad(&dy, self.bias.as_ref(), gradients)?;
            engine.norm_grad(&x, &dy, &self, gradients)?;
            needs_dx.then(|| engine.norm_backward(&x, dy, &self)).transpose()
        });
        Ok((y, backward))
    }

    fn trainable(&self) -> Vec<Tensor> {
        tracked([&self.weight].into_iter().chain(&self.bias))
    }
}

impl Op for Activation {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let activation = *self;
        let (y, kept) = cx.recomputed(x, move |engine, x| engine.activation(x, activation))?;
        let backward = cx.through(needs_dx, move |engine, dy| {
            let x = kept()?;
            drop(kept); // so that the gradient can take the input's place without a copy
            engine.activation_backward(x, &dy, activation)
        });
        Ok((y, backward))
    }
}

impl Op for Rope {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let y = cx.engine.rope(x.data, &self, 1.0)?;
        Ok((y.into(), cx.through(needs_dx, move |engine, dy| engine.rope(dy, &self, -1.0))))
    }
}

/// `factor · x`
pub(crate) struct Scale(pub f32);

impl Scale {
    /// `op`, with its output multiplied by `factor`.
    pub fn after(op: AnyOp, factor: f32) -> AnyOp {
        if factor == 1.0 { op } else { chain([op, Arc::new(Self(factor))]) }
    }
}

impl Op for Scale {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let y = cx.engine.scale(x.data, self.0)?;
        Ok((y.into(), cx.through(needs_dx, move |engine, dy| engine.scale(dy, self.0))))
    }
}

impl Mask {
    /// `op`, and then dropout if there is a mask.
    pub fn after(op: AnyOp, mask: Option<Self>) -> AnyOp {
        chain([op].into_iter().chain(mask.map(|mask| Arc::new(mask) as AnyOp)))
    }
}

impl Op for Mask {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let y = cx.engine.dropout(x.data, &self)?;
        Ok((y.into(), cx.through(needs_dx, move |engine, dy| engine.dropout(dy, &self))))
    }
}

/// `x − dropout(x)`
pub(super) struct DroppedPart(pub Mask);

impl Op for DroppedPart {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let rest = move |engine: &dyn Engine, x: Array| {
            engine.sub(&x, engine.dropout(x.clone(), &self.0)?)
        };
        Ok((rest(&*cx.engine, x.data)?.into(), cx.through(needs_dx, rest)))
    }
}
