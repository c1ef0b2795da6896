//! Differentiable operations on `[rows, features]` matrices.
//!
//! An op says what it keeps and what its backward pass is, and leaves the arithmetic to an engine.
//! Ops compose into larger ops, and [`apply`] enters one of any size into candle's graph as a
//! single node.

mod attention;
pub(crate) mod cases;
mod collector;
mod compose;
mod experts;
mod graph;
mod join;
mod linear;
mod loss;
mod norm;
mod op;
mod pass;
mod pointwise;
mod pooling;
mod probe;
mod recurrent;
mod rerun;
mod routing;
mod rows;
#[cfg(test)]
mod tests;

pub(crate) use attention::{Attention, Positions};
pub(crate) use collector::Collector;
pub(crate) use compose::{F32Output, chain, checkpointed};
pub(crate) use experts::{Experts, Gate};
pub(crate) use graph::{apply, nothing};
pub(crate) use join::{concat, gated, residual, sum, weighted};
pub(crate) use linear::{ForwardHook, Projection, projections};
pub(crate) use loss::{Criterion, CrossEntropy, LogProbs, Total};
pub(crate) use norm::{PreNorm, Unweighted};
pub(crate) use op::AnyOp;
pub use pass::Pass;
pub(crate) use pointwise::{Scale, ScaleRows, softcapped};
pub(crate) use pooling::{Largest, WeightedSum};
pub(crate) use probe::{Probe, RowOwners};
pub(crate) use rerun::rerun_in_backward;
pub(crate) use routing::Routing;
pub(crate) use rows::{PerHead, Prefixes, Rows, columns};

pub(crate) use crate::engine::{
    Activation, Angles, CausalConv, DeltaRule, Factors, Filter, KvCache, LinearLayer, Lookup,
    Magnitude, Mask, Normalize, Operand, Rope, State, Unfold,
};
