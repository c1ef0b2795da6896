//! The built-in architectures. Their fields carry the checkpoint's names, and none of them knows
//! of adapters.

mod causal_lm;
mod config;
mod decoder;
mod gpt2;
mod llama;
mod rope;

pub(crate) use causal_lm::Session;
pub use causal_lm::{CausalLm, LoadOptions};
