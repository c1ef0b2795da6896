//! The engine on candle's tensors, for any device. It routes tensors, and leaves the arithmetic to
//! a few primitives. With [`Formulas`] for these it is the tests' oracle, and runs on Metal.

mod attention;
mod embedding;
mod engine;
mod formulas;
mod linear;
mod tensors;
mod tiles;

pub(crate) use formulas::row_losses;
pub(super) use formulas::{Formulas, pick};
pub(crate) use tensors::Tensors;
