//! The built-in architectures. Their fields carry the checkpoint's names, and none of them knows
//! of adapters or quantization.

mod causal_lm;
mod comparison;
mod config;
mod decoder;
mod gpt2;
mod llama;
mod loader;
mod options;
mod rope;
mod save;

pub use causal_lm::CausalLm;
pub(crate) use causal_lm::Session;
pub use options::LoadOptions;
