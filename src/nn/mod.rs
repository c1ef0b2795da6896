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
pub use tree::{Layer, LayerMut, ModelInfo, ModuleTree, join_path};
pub(crate) use update::Update;
pub(crate) use vector::Vector;
pub(crate) use weight::{Kind, Weight};

pub use crate::ops::Pass;

use candle_core::{DType, Tensor};

use crate::error::{Result, ensure};
use crate::ops::{self, AnyOp};

/// Runs a row-wise op on `[.., width]`, in `f32`, and returns the input's dtype.
fn forward_rows(
    x: &Tensor,
    width: usize,
    pass: &Pass,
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
    let y = ops::apply(op(rows), &x.to_dtype(DType::F32)?.reshape((rows, width))?, pass)?;
    dims.push(y.dim(1)?);
    Ok(y.reshape(dims)?.to_dtype(x.dtype())?)
}
