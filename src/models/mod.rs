//! The built-in models: one body, built from an [architecture](crate::arch), and the heads on it.
//! None of them knows of adapters or quantization.

mod block;
mod body;
mod causal_lm;
mod classifier;
mod classifier_head;
mod classifier_start;
mod comparison;
mod criterion;
mod deberta;
mod embedder;
mod embeddings;
mod footprint;
mod gemma4;
mod head_fit;
mod headed;
mod loader;
mod mixer;
mod mixture;
mod named;
mod options;
mod pooling;
mod prefixes;
mod pretrained;
mod prompting;
mod save;
mod session;
mod tagger;
mod tokens;

pub use causal_lm::CausalLm;
pub use classifier::{Classifier, Prediction};
pub(crate) use classifier_head::POOLED_HEAD;
pub(crate) use criterion::rows_of;
pub use embedder::{EmbedOptions, Embedder};
pub(crate) use embedder::{Placed, embedding_part_tokens};
pub(crate) use loader::as_loaded;
pub use options::{LoadOptions, Pooling};
pub(crate) use pretrained::{Pretrained, for_each_pretrained};
pub(crate) use prompting::{generation_file, record_format, template_files};
pub(crate) use session::{Past, Session};
pub use tagger::{Entity, Tagger};
pub(crate) use tokens::part_tokens;
