//! Ops that carry a state along each sequence of a batch, in place of attention. With states from
//! generation, the input is each sequence's newest tokens, and there is no backward pass.

use std::sync::Arc;

use super::op::{Context, Op, Output, Value};
use crate::engine::{CausalConv, DeltaRule};

/// It keeps nothing.
impl Op for CausalConv {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        assert!(self.states.is_empty() || !needs_dx);
        let y = cx.engine.causal_conv(&x.data, &self)?;
        Ok((
            y.into(),
            cx.through(needs_dx, move |engine, dy| engine.causal_conv_backward(&dy, &self)),
        ))
    }
}

/// It keeps its input. The backward pass computes the states again.
impl Op for DeltaRule {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        assert!(self.states.is_empty() || !needs_dx);
        let y = cx.engine.delta_rule(&x.data, &self)?;
        let backward =
            cx.through(needs_dx, move |engine, dy| engine.delta_rule_backward(x.data, &dy, &self));
        Ok((y.into(), backward))
    }
}
