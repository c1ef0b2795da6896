//! How a family says what llama.cpp makes of it.

mod gemma;
mod limits;
mod terms;

pub(super) use gemma::{GEMMA2, GEMMA3, GEMMA4, blocks_of_27b};
pub(crate) use limits::Gguf;
pub(super) use limits::{Biases, Head, Windows, first_of};
pub(super) use terms::{Settings, is_sliding, list, period, sections, size, window};
