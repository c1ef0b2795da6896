//! Differentiable operations on `[rows, features]` matrices.
//!
//! Every [`Op`] has a fused form for the CPU and a [portable] one for any device. Ops compose into
//! larger ops, and [`apply`] enters one of any size into candle's graph as a single node.

mod attention;
pub(crate) mod cases;
mod compose;
mod dropout;
mod floats;
mod gradients;
mod graph;
mod linear;
mod lookup;
mod loss;
mod magnitude;
mod operand;
mod pass;
mod per_head;
mod pointwise;
mod portable;
mod probe;
mod rope;
#[cfg(test)]
mod tests;
mod unfold;

use std::sync::Arc;

use candle_core::Tensor;

pub(crate) use attention::{Attention, KvCache, Positions};
pub(crate) use compose::{Precise, Rows, chain, checkpointed, residual, sum};
pub(crate) use dropout::Mask;
pub(crate) use floats::Floats;
use gradients::Gradients;
pub(crate) use graph::{Collector, apply, nothing};
use linear::Projections;
pub(crate) use linear::{Factors, Projection, projections};
pub(crate) use lookup::Lookup;
pub(crate) use loss::{CrossEntropy, Total};
pub(crate) use magnitude::{Lengths, Magnitude};
pub(crate) use operand::Operand;
pub use pass::Pass;
pub(crate) use per_head::PerHead;
pub(crate) use pointwise::{Activation, Normalize, Scale};
use portable::Portable;
pub(crate) use probe::{Owners, Probe, Probing, Show};
pub(crate) use rope::{Angles, Rope};
pub(crate) use unfold::Unfold;

use crate::kernels::Buffer;

/// An op that is ready to run. It holds its weights, so frozen ones never enter a graph.
pub(crate) type AnyOp = Arc<dyn Op>;

pub(crate) trait Op: Portable + Send + Sync {
    /// The op on the CPU kernels. There is a backward pass if `needs_dx` or the op is
    /// [`trainable`](Self::trainable); otherwise nothing is kept for one.
    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>);

    /// The backward pass of [`fused`](Self::fused), where the output is not needed.
    fn backward_only(self: Arc<Self>, x: Value, needs_dx: bool) -> Option<Backward> {
        self.fused(x, needs_dx).1
    }

    /// The op's tensors that need a gradient.
    fn trainable(&self) -> Vec<Tensor> {
        Vec::new()
    }
}

/// Takes the output's gradient, adds to those of the op's tensors, and returns the input's if it
/// was asked for and is not zero by construction.
pub(crate) type Backward =
    Box<dyn FnOnce(Arc<Buffer>, &mut Gradients) -> Option<Arc<Buffer>> + Send>;

/// The backward pass of an op with nothing to train.
fn through(
    needs_dx: bool,
    dx: impl FnOnce(Arc<Buffer>) -> Buffer + Send + 'static,
) -> Option<Backward> {
    needs_dx.then(|| Box::new(|dy, _: &mut Gradients| Some(Arc::new(dx(dy)))) as Backward)
}

/// Gives an activation back during the backward pass.
type Kept = Arc<dyn Fn() -> Arc<Buffer> + Send + Sync>;

/// An activation on its way from one op to the next.
#[derive(Clone)]
pub(crate) struct Value {
    data: Arc<Buffer>,
    remake: Option<Kept>,
}

impl Value {
    /// A value that is cheaper to compute again than to store.
    fn cheap(data: Buffer, remake: impl Fn() -> Buffer + Send + Sync + 'static) -> Self {
        Self { data: Arc::new(data), remake: Some(Arc::new(move || Arc::new(remake()))) }
    }

    /// For a backward pass that needs this value.
    fn keep(self) -> Kept {
        self.remake.unwrap_or_else(|| Arc::new(move || self.data.clone()))
    }

    /// For an op that works in place. It costs a copy only if the value is shared.
    fn into_owned(self) -> Buffer {
        Arc::unwrap_or_clone(self.data)
    }
}

impl From<Buffer> for Value {
    fn from(data: Buffer) -> Self {
        Self { data: Arc::new(data), remake: None }
    }
}

/// Those of the tensors that need a gradient.
fn tracked<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Vec<Tensor> {
    tensors.into_iter().filter(|tensor| tensor.track_op()).cloned().collect()
}
