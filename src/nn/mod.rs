//! Layers that can carry an adapter, and the walk over them.
//!
//! A model of your own is a struct of these layers that [`module_tree!`](crate::module_tree) has
//! joined to the walk. [`Model`](crate::train::Model) shows one in full.
//!
//! A clone of a layer shares its tensors, as in candle: training one trains both.

mod adapter;
mod embedding;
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
pub use embedding::Embedding;
pub use linear::Linear;
pub use norm::Norm;
pub(crate) use parameters::{
    BIAS, Part, PartRef, WEIGHT, for_each_part, for_each_part_mut, for_each_weight,
    for_each_weight_mut,
};
pub use placing::move_to;
pub(crate) use placing::{backend_of, settle};
pub use tree::{Layer, LayerMut, ModelInfo, ModuleTree, join_path};
pub(crate) use update::Update;
pub(crate) use vector::Vector;
pub(crate) use weight::{Kind, Weight};

pub use crate::ops::Pass;

use candle_core::Tensor;

use crate::device::{self, Backend};
use crate::error::{Result, ensure};
use crate::ops::{self, AnyOp};

/// Runs a row-wise op on `[.., width]`, and returns the input's dtype.
fn forward_rows(
    x: &Tensor,
    width: usize,
    pass: &Pass,
    backend: &Backend,
    op: impl FnOnce(usize) -> AnyOp,
) -> Result<Tensor> {
    let mut dims = x.dims().to_vec();
    ensure!(
        dims.pop() == Some(width),
        Tensor,
        "a layer for inputs of width {width} was given the shape {:?}",
        x.dims()
    );
    let rows = dims.iter().product();
    ensure!(rows > 0, Tensor, "a layer was given the empty shape {:?}", x.dims());
    ensure!(
        x.device().same_device(backend.device()),
        Tensor,
        "a layer on {} was given an input on {}, or on another opening of that device",
        device::name(backend.device()),
        device::name(x.device())
    );
    let y = ops::apply(op(rows), &x.reshape((rows, width))?, pass, backend)?;
    dims.push(y.dim(1)?);
    Ok(y.reshape(dims)?.to_dtype(x.dtype())?)
}
