//! The arithmetic of the ops. An [`Engine`] does it on the CPU's kernels, on CUDA's, or in candle's
//! own tensor operations, and a [`Backend`] chooses among these.

mod angles;
mod api;
mod args;
mod array;
mod backend;
mod cpu;
#[cfg(any(feature = "cuda", all(test, target_os = "linux")))]
mod cuda;
mod device_matrix;
mod floats;
mod gradients;
pub(crate) mod kernels;
mod kv_cache;
mod operand;
mod primitives;
mod reference;
mod stacked;

pub(crate) use angles::Angles;
pub(crate) use api::Engine;
pub(crate) use args::*;
pub(crate) use array::{Array, Kept, storage_of};
pub use backend::Backend;
pub(crate) use backend::device_name;
pub(crate) use floats::Floats;
pub(crate) use gradients::{Gradients, Waiting, WeakWaiting};
pub(crate) use kv_cache::{KvCache, State};
pub(crate) use operand::Operand;
pub(crate) use primitives::{Sum, Term, Update};
pub(crate) use reference::row_losses;
