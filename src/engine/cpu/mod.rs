//! The engine on the CPU's kernels: in `f32`, in place where it can be, with memory from an arena.

mod convolution;
mod embedding;
mod engine;
mod linear;
mod weights;

pub(super) use engine::Cpu;
