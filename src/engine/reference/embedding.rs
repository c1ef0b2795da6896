//! The adapted embedding on tensors.

use candle_core::DType::F32;
use candle_core::{Result, Tensor};

use super::Tensors;
use super::formulas::pick;
use crate::engine::args::{Factors, Lookup, Saved};
use crate::engine::{Array, Gradients, Sum, Term};

/// An adapter saves `u = A[:, t]`.
pub(super) fn forward(on: &Tensors, lookup: &Lookup) -> Result<(Array, Saved)> {
    let y = on.rows(&lookup.table, &lookup.ids, on.dtype)?;
    let Some(Factors { a, b, scale, .. }) = &lookup.factors else { return Ok((y.into(), vec![])) };
    let u = a.detach().index_select(&on.indices(&lookup.ids)?, 1)?.t()?;
    let terms = vec![Term::new(&u, b.detach().t()?).times(*scale)];
    let y = on.primitives().products(&[Sum { start: Some(y), terms }], F32)?;
    Ok((on.cast(&y)?.into(), vec![u.into()]))
}

/// `dy` and `u` are in `f32`.
pub(super) fn backward(
    on: &Tensors,
    lookup @ Lookup { table, factors, ids, .. }: &Lookup,
    u: Option<&Tensor>,
    dy: &Tensor,
    gradients: &mut Gradients,
) -> Result<()> {
    // Adds each row of `rows` that has a place to that row of a matrix, or to that column.
    let scatter = |like: &Tensor, rows: &Tensor, places: &[Option<usize>], dim| {
        let pairs =
            lookup.unpadded().filter_map(|(row, _)| Some((row as u32, places[row]? as u32)));
        let (from, to): (Vec<u32>, Vec<u32>) = pairs.unzip();
        if from.is_empty() {
            return like.zeros_like();
        }
        let picked = pick(rows, &from)?.transpose(0, dim)?.contiguous()?;
        like.zeros_like()?.index_add(&on.indices(&to)?, &picked, dim)
    };
    if let Some(values) = table.trainable() {
        gradients.add_with(values, || scatter(values, dy, &table.places(ids), 0))?;
    }
    let Some((Factors { a, b, scale, .. }, u)) = factors.as_ref().zip(u) else { return Ok(()) };
    gradients.add_with(b, || on.sum([Term::new(&dy.t()?, u.clone()).times(*scale)], F32))?;
    gradients.add_with(a, || {
        let du = on.sum([Term::new(dy, b.detach()).times(*scale)], F32)?;
        scatter(a, &du, &Vec::from_iter(ids.iter().map(|&id| Some(id as usize))), 1)
    })
}
