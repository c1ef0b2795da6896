//! One layer as a call on tensors.

use candle_core::Tensor;

use crate::engine::{self, Backend};
use crate::error::{Result, ensure};
use crate::ops::{self, AnyOp, Pass};

/// Runs a row-wise op on `[.., width]`, and returns the input's dtype.
pub(super) fn forward_rows(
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
        engine::device_name(backend.device()),
        engine::device_name(x.device())
    );
    let y = ops::apply(op(rows), &x.reshape((rows, width))?, pass, backend)?;
    dims.push(y.dim(1)?);
    Ok(y.reshape(dims)?.to_dtype(x.dtype())?)
}
