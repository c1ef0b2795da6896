//! The built-in architectures. Their fields carry the checkpoint's names, and none of them knows
//! of adapters or quantization.

mod bert;
mod causal_lm;
mod classifier;
mod comparison;
mod config;
mod deberta;
mod decoder;
mod encoder;
mod gpt2;
mod llama;
mod loader;
mod options;
mod rope;
mod save;
mod size;
mod tokens;

pub use causal_lm::CausalLm;
pub(crate) use causal_lm::Session;
pub use classifier::{Classifier, Prediction};
pub use options::LoadOptions;
pub(crate) use tokens::PART_TOKENS;
