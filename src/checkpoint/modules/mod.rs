//! What sentence-transformers does around a body: prompts, length, pooling, dense layers and
//! normalization.

mod layers;
mod read;
mod write;

pub(crate) use layers::{AfterPooling, Dense, IDENTITY, Modules, PoolingMode};
pub(crate) use write::{HEAD_WEIGHTS, MODULE_FILES, cross_encoder_files};
