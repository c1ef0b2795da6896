//! Layers that can carry an adapter, and the walk over them.
//!
//! A model of your own is a struct of these layers that [`module_tree!`](crate::module_tree) has
//! joined to the walk. [`Model`](crate::train::Model) shows one in full.
//!
//! A clone of a layer shares its tensors, as in candle: training one trains both.

mod adapter;
mod attention;
mod checkpointing;
mod embedding;
mod forward;
mod kind;
mod linear;
pub(crate) mod matching;
mod norm;
mod parameters;
mod placing;
mod tree;
mod update;
mod vector;
mod weight;

pub(crate) use adapter::{Adapter, Lora, Origin, Settings, Trained, Vocabulary};
pub use attention::Attention;
pub use checkpointing::checkpointed;
pub use embedding::Embedding;
pub(crate) use kind::Kind;
pub use linear::Linear;
pub use norm::Norm;
pub(crate) use parameters::{
    BIAS, MAGNITUDE, Part, PartRef, WEIGHT, change_vocabulary, for_each_adapter_mut, for_each_part,
    for_each_part_mut, for_each_weight, for_each_weight_mut, vocabulary_of, weights_by_index,
};
pub use placing::move_to;
pub(crate) use placing::{backend_of, settle};
pub use tree::{Layer, LayerMut, ModelInfo, ModuleTree, Visitor, VisitorMut, join_path};
pub(crate) use update::Update;
pub(crate) use vector::Vector;
pub(crate) use weight::Weight;

pub use crate::ops::Pass;
