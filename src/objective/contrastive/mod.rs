//! Training embeddings, by how the cosines of a step's texts compare.

mod config;
mod model;
mod verdict;

pub use config::ContrastiveConfig;
pub use model::Contrastive;
