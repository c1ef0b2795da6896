//! The built-in architectures. Their fields carry the checkpoint's names, and none of them knows
//! of adapters or quantization.

mod architecture;
mod bert;
mod causal_lm;
mod classifier;
mod comparison;
mod config;
mod deberta;
mod decoder;
mod encoder;
mod family;
mod footprint;
mod gpt2;
mod llama;
mod loader;
mod maths;
mod options;
mod pretrained;
mod prompting;
mod rope;
mod save;
mod sizes;
mod tokens;

pub use causal_lm::CausalLm;
pub(crate) use causal_lm::Session;
pub use classifier::{Classifier, Prediction};
pub(crate) use decoder::HEAD;
pub(crate) use family::FAMILIES;
pub(crate) use loader::as_loaded;
pub(crate) use maths::Maths;
pub use options::LoadOptions;
pub(crate) use pretrained::{Pretrained, for_each_pretrained};
pub(crate) use prompting::{generation_file, record_format, template_files};
pub(crate) use sizes::Sizes;
pub(crate) use tokens::PART_TOKENS;
