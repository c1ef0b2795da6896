//! The engine on candle's tensors, for any device. It routes tensors, and leaves the arithmetic to
//! a few primitives. With the [`formulas`] for these it is the tests' oracle, and runs on Metal.

mod attention;
mod convolution;
mod delta;
mod embedding;
mod engine;
mod formulas;
mod linear;
mod stack;
mod tensors;
mod tiles;

pub(super) use formulas::pick;
pub(crate) use formulas::row_losses;
pub(crate) use tensors::Tensors;
