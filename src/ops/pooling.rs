//! Ops that make one row of each sequence's rows.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Result, Tensor};

use super::op::{Context, Op, Output, Value};
use crate::engine::Array;

/// The weighted sum of each sequence's rows. It is taken in `f32` at any precision.
pub(crate) struct WeightedSum {
    pub sequences: Arc<[Range<usize>]>,
    /// One for each row.
    pub weights: Vec<f32>,
}

impl Op for WeightedSum {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let (engine, dtype, count) = (&cx.engine, cx.backend.dtype(), self.sequences.len());
        let owners =
            self.sequences.iter().zip(0..).flat_map(|(rows, at)| rows.clone().map(move |_| at));
        let owners = Vec::from_iter(owners);
        let weights = Tensor::from_slice(&self.weights, (owners.len(), 1), cx.backend.device())?;
        let weights = engine.import(&weights);
        let cast = |x: Array, to| -> Result<_> {
            Ok(if dtype == DType::F32 { x } else { engine.import(&x.into_tensor()?.to_dtype(to)?) })
        };
        let weighted = cast(engine.scale_rows(x.data, &weights)?, DType::F32)?;
        let y = cast(engine.select_rows_backward(&weighted, &owners, count)?, dtype)?;
        let backward = cx.through(needs_dx, move |engine, dy| {
            engine.scale_rows(engine.select_rows(&dy, &owners)?, &weights)
        });
        Ok((y.into(), backward))
    }
}

/// The largest value of each column within each of these runs of rows. The host finds them.
pub(crate) struct Largest(pub Vec<Range<usize>>);

impl Op for Largest {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let x = x.data.into_tensor()?;
        let (values, (rows, cols)) = (x.to_dtype(DType::F32)?.to_vec2::<f32>()?, x.dims2()?);
        let best = |run: &Range<usize>, col: usize| {
            let order = |&a: &usize, &b: &usize| values[a][col].total_cmp(&values[b][col]);
            run.clone().rev().max_by(order).unwrap_or(0) as u32
        };
        let places = self.0.iter().flat_map(|run| (0..cols).map(move |col| best(run, col)));
        let places = Tensor::from_iter(places, x.device())?.reshape((self.0.len(), cols))?;
        let y = cx.engine.import(&x.contiguous()?.gather(&places, 0)?);
        let backward = cx.through(needs_dx, move |engine, dy| {
            let dy = dy.into_tensor()?.contiguous()?;
            let zeros = Tensor::zeros((rows, cols), dy.dtype(), dy.device())?;
            Ok(engine.import(&zeros.scatter_add(&places, &dy, 0)?))
        });
        Ok((y.into(), backward))
    }
}
