//! The built-in models: one body, built from an [architecture](crate::arch), and the heads on it.
//! None of them knows of adapters or quantization.

mod block;
mod body;
mod causal_lm;
mod classifier;
mod classifier_head;
mod comparison;
mod criterion;
mod deberta;
mod embeddings;
mod footprint;
mod gemma4;
mod loader;
mod mixer;
mod mixture;
mod named;
mod options;
mod pretrained;
mod prompting;
mod save;
mod session;
mod tokens;

pub use causal_lm::CausalLm;
pub use classifier::{Classifier, Prediction};
pub(crate) use criterion::rows_of;
pub(crate) use loader::as_loaded;
pub use options::LoadOptions;
pub(crate) use pretrained::{Pretrained, for_each_pretrained};
pub(crate) use prompting::{generation_file, record_format, template_files};
pub(crate) use session::{Past, Session};
pub(crate) use tokens::part_tokens;
