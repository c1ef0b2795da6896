//! Norms and activations. Both are computed again in the backward pass rather than stored.

use std::sync::Arc;

use candle_core::Tensor;

use super::{AnyOp, Backward, Floats, Op, Value, chain, through, tracked};
use crate::kernels::Buffer;
use crate::kernels::activation::{self, Function};
use crate::kernels::norm::Normalizer;

/// A layer norm or an RMS norm.
#[derive(Clone, Debug)]
pub(crate) struct Normalize {
    pub normalizer: Normalizer,
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

impl Normalize {
    fn forward(&self, x: &Buffer) -> Buffer {
        let bias = self.bias.as_ref().map(Floats::of);
        self.normalizer.forward(x, &Floats::of(&self.weight), bias.as_deref())
    }
}

impl Op for Normalize {
    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        let y = self.forward(&x.data);
        let x = x.keep();
        let (op, input) = (self.clone(), x.clone());
        let is_needed = needs_dx || !self.trainable().is_empty();
        let backward: Backward = Box::new(move |dy, gradients| {
            let x = x();
            gradients.add_to_bias(self.bias.as_ref(), dy.view());
            if self.weight.track_op() {
                self.normalizer.add_to_weight(&x, &dy, gradients.of(&self.weight));
            }
            let weight = Floats::of(&self.weight);
            needs_dx
                .then(|| Arc::new(self.normalizer.backward(&x, &weight, Arc::unwrap_or_clone(dy))))
        });
        (Value::cheap(y, move || op.forward(&input())), is_needed.then_some(backward))
    }

    fn trainable(&self) -> Vec<Tensor> {
        tracked([&self.weight].into_iter().chain(&self.bias))
    }
}

/// `f(x)`, or if `gated`, `f(gate) * up` for rows `[gate | up]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Activation {
    pub function: Function,
    pub gated: bool,
}

impl Op for Activation {
    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        let Self { function, gated } = *self;
        let y = activation::forward(function, gated, &x.data);
        let x = x.keep();
        let input = x.clone();
        let backward = through(needs_dx, move |dy| {
            let input = x();
            drop(x); // so that the gradient can take the input's place without a copy
            let mut dx = Arc::unwrap_or_clone(input);
            activation::backward(function, &mut dx, &dy);
            dx
        });
        (Value::cheap(y, move || activation::forward(function, gated, &input())), backward)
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
    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        let scaled = move |mut x: Buffer| {
            x.scale(self.0);
            x
        };
        let y = scaled(x.into_owned());
        (y.into(), through(needs_dx, move |dy| scaled(Arc::unwrap_or_clone(dy))))
    }
}
