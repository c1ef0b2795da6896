//! The matrix of a linear layer or an embedding, which may be trained in whole or in part.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::Floats;
use crate::engine::kernels::Matrix;

#[derive(Clone)]
pub(crate) enum Operand {
    Frozen(Arc<Matrix>),
    /// The first dimension is the rows, or if `transposed` the columns.
    Whole {
        values: Tensor,
        transposed: bool,
    },
    /// `values` holds the rows at `indices`. Every row beyond those of `base` is among them.
    Patched {
        base: Arc<Matrix>,
        indices: Arc<[u32]>,
        values: Tensor,
    },
}

/// An [`Operand`] whose values can be read.
pub(super) enum OperandRef<'a> {
    Frozen(&'a Matrix),
    Whole(Floats<'a>, bool),
    Patched(&'a Matrix, &'a [u32], Floats<'a>),
}

impl Operand {
    /// The rows and the columns.
    pub fn shape(&self) -> (usize, usize) {
        match self {
            Self::Frozen(matrix) => (matrix.rows(), matrix.cols()),
            Self::Whole { values, transposed } => {
                let (first, rest) = (values.dims()[0], values.elem_count() / values.dims()[0]);
                if *transposed { (rest, first) } else { (first, rest) }
            }
            Self::Patched { base, indices, .. } => (
                indices.iter().fold(base.rows(), |rows, &at| rows.max(at as usize + 1)),
                base.cols(),
            ),
        }
    }

    /// Some rows, row-major.
    pub fn rows(&self, rows: std::ops::Range<usize>) -> Vec<f32> {
        let (weight, cols) = (self.borrow(), self.shape().1);
        let places = self.places(&Vec::from_iter(rows.start as u32..rows.end as u32));
        let mut values = vec![0.0; rows.len() * cols];
        for ((out, row), place) in values.chunks_mut(cols).zip(rows).zip(places) {
            weight.copy_row(row, place, out);
        }
        values
    }

    pub(super) fn borrow(&self) -> OperandRef<'_> {
        match self {
            Self::Frozen(matrix) => OperandRef::Frozen(matrix),
            Self::Whole { values, transposed } => {
                OperandRef::Whole(Floats::of(values), *transposed)
            }
            Self::Patched { base, indices, values } => {
                OperandRef::Patched(base, indices, Floats::of(values))
            }
        }
    }

    /// The tensor that needs a gradient.
    pub fn trainable(&self) -> Option<&Tensor> {
        match self {
            Self::Frozen(_) => None,
            Self::Whole { values, .. } | Self::Patched { values, .. } => {
                Some(values).filter(|values| values.track_op())
            }
        }
    }

    /// Trained values as `[rows, columns]`.
    pub(super) fn flat(values: &Tensor, transposed: bool) -> Result<Tensor> {
        let values = values.flatten_from(1)?;
        if transposed { values.t()?.contiguous() } else { Ok(values) }
    }

    /// For each row of a patched matrix, its place among those of `base` and then of the patch.
    pub(super) fn order(&self, base: &Matrix) -> Vec<u32> {
        self.order_of(&Vec::from_iter(0..self.shape().0 as u32), base.rows())
    }

    /// The same for `ids`, where the patch follows `unpatched` rows that are in their order.
    pub(super) fn order_of(&self, ids: &[u32], unpatched: usize) -> Vec<u32> {
        let place =
            |(place, row): (Option<usize>, _)| place.map_or(row, |at| (unpatched + at) as u32);
        self.places(ids).into_iter().zip(0..).map(place).collect()
    }

    /// For each of `ids`, its row in the trained values, if it has one.
    pub(super) fn places(&self, ids: &[u32]) -> Vec<Option<usize>> {
        match self {
            Self::Frozen(_) => vec![None; ids.len()],
            Self::Whole { .. } => ids.iter().map(|&id| Some(id as usize)).collect(),
            Self::Patched { indices, .. } => {
                let places: HashMap<_, _> = indices.iter().zip(0..).collect();
                ids.iter().map(|id| places.get(id).copied()).collect()
            }
        }
    }
}

impl OperandRef<'_> {
    /// `place` is the row's entry in [`Operand::places`].
    pub fn copy_row(&self, row: usize, place: Option<usize>, out: &mut [f32]) {
        match (self, place) {
            (Self::Whole(values, true), _) => {
                let values = values.view();
                out.iter_mut().enumerate().for_each(|(i, out)| *out = values.row(i)[row]);
            }
            (Self::Whole(values, _), _) | (Self::Patched(_, _, values), Some(_)) => {
                out.copy_from_slice(values.view().row(place.unwrap_or(row)))
            }
            (Self::Frozen(matrix) | Self::Patched(matrix, ..), _) => matrix.copy_row(row, out),
        }
    }
}
