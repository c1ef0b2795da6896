//! Ops on each row by itself. None of them stores its output for the backward pass.

use std::sync::Arc;

use candle_core::Tensor;

use super::compose::chain;
use super::op::{AnyOp, Context, Op, Output, Value};
use crate::engine::kernels::activation::Function;
use crate::engine::{Activation, Array, Engine, Mask, PointwiseBackward, Rope, Waiting};

impl Op for Activation {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let (how, waiting) = (*self, Waiting::default());
        let f = move |engine: &dyn Engine, x: &Array| engine.activation(x, how);
        let y = f(&*cx.engine, &x.data)?;
        let (y, kept) = cx.recomputed((x, y), needs_dx.then_some(&waiting), f);
        let backward = cx.backward(needs_dx, move |engine, dy, gradients| {
            let call = PointwiseBackward { x: kept()?, dy, waiting: &waiting, gradients };
            drop(kept); // so that the gradient can take the input's place without a copy
            engine.activation_backward(call, how).map(Some)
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

/// `cap · tanh(op(x) / cap)`, if there is a cap.
pub(crate) fn softcapped(op: AnyOp, cap: Option<f32>) -> AnyOp {
    let Some(cap) = cap else { return op };
    let tanh = Arc::new(Activation { function: Function::Tanh, gated: false });
    Scale::after(chain([Scale::after(op, cap.recip()), tanh]), cap)
}

/// Multiplies each row by a constant of its own.
pub(crate) struct ScaleRows(pub Vec<f32>);

impl Op for ScaleRows {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let factors = Tensor::from_slice(&self.0, (self.0.len(), 1), cx.backend.device())?;
        let factors = cx.engine.import(&factors);
        let y = cx.engine.scale_rows(x.data, &factors)?;
        Ok((y.into(), cx.through(needs_dx, move |engine, dy| engine.scale_rows(dy, &factors))))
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
