//! The matrix of a linear layer or an embedding, which may be trained in whole or in part.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::{DType, Result, Tensor};

use super::{Floats, Gradients};
use crate::device::{Backend, pick};
use crate::kernels::gemm::{Rhs, Write, product};
use crate::kernels::{Buffer, Matrix, View, ViewMut, vector};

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
pub(super) enum Lent<'a> {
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
        let (lent, cols) = (self.lend(), self.shape().1);
        let places = self.places(&Vec::from_iter(rows.start as u32..rows.end as u32));
        let mut values = vec![0.0; rows.len() * cols];
        for ((out, row), place) in values.chunks_mut(cols).zip(rows).zip(places) {
            lent.copy_row(row, place, out);
        }
        values
    }

    pub(super) fn lend(&self) -> Lent<'_> {
        match self {
            Self::Frozen(matrix) => Lent::Frozen(matrix),
            Self::Whole { values, transposed } => Lent::Whole(Floats::of(values), *transposed),
            Self::Patched { base, indices, values } => {
                Lent::Patched(base, indices, Floats::of(values))
            }
        }
    }

    /// The tensor that needs a gradient.
    pub(super) fn trainable(&self) -> Option<&Tensor> {
        match self {
            Self::Frozen(_) => None,
            Self::Whole { values, .. } | Self::Patched { values, .. } => {
                Some(values).filter(|values| values.track_op())
            }
        }
    }

    /// Some rows on the backend's device, outside any graph.
    pub fn placed_rows(&self, ids: &[u32], backend: &Backend, dtype: DType) -> Result<Tensor> {
        let frozen = |base, ids: &[u32]| backend.engine().rows(&*backend.packed(base)?, ids, dtype);
        match self {
            Self::Frozen(base) => frozen(base, ids),
            Self::Whole { values, transposed } => {
                pick(&flat(&values.detach(), *transposed)?, ids)?.to_dtype(dtype)
            }
            Self::Patched { base, values, .. } => {
                let old = Vec::from_iter(ids.iter().map(|&id| id.min(base.rows() as u32 - 1)));
                let all = Tensor::cat(&[frozen(base, &old)?, values.detach().to_dtype(dtype)?], 0)?;
                pick(&all, &self.order_of(ids, ids.len()))
            }
        }
    }

    /// All of it in `f32`, within candle's graph.
    pub fn in_graph(&self, backend: &Backend) -> Result<Tensor> {
        let widened = |base: &Matrix| {
            if backend.is_fused() {
                return Tensor::from_vec(
                    base.to_f32(),
                    (base.rows(), base.cols()),
                    backend.device(),
                );
            }
            let all = Vec::from_iter(0..base.rows() as u32);
            backend.engine().rows(&*backend.packed(base)?, &all, DType::F32)
        };
        match self {
            Self::Frozen(base) => widened(base),
            Self::Whole { values, transposed } => flat(values, *transposed),
            Self::Patched { base, values, .. } => {
                let all = Tensor::cat(&[&widened(base)?, values], 0)?;
                pick(&all, &self.order(base))
            }
        }
    }

    /// For each row of a patched matrix, its place among those of `base` and then of the patch.
    pub(super) fn order(&self, base: &Matrix) -> Vec<u32> {
        self.order_of(&Vec::from_iter(0..self.shape().0 as u32), base.rows())
    }

    /// The same for `ids`, where the patch follows `unpatched` rows that are in their order.
    fn order_of(&self, ids: &[u32], unpatched: usize) -> Vec<u32> {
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

    /// Adds to the gradient of the trained values, for `y = x · selfᵀ`.
    pub(super) fn add_gradient(&self, x: &Buffer, dy: View<'_>, gradients: &mut Gradients) {
        let Some(values) = self.trainable() else { return };
        let picked;
        let (left, right) = match self {
            Self::Whole { transposed: true, .. } => (x.view(), dy),
            Self::Patched { indices, .. } => {
                picked = columns(dy, indices, x);
                (picked.view(), x.view())
            }
            _ => (dy, x.view()),
        };
        product(
            ViewMut::new(gradients.of(values), left.cols(), right.cols()),
            Write::Add,
            left.t(),
            right,
        );
    }
}

impl Lent<'_> {
    /// The matrix, without any patch.
    pub fn rhs(&self) -> Rhs<'_> {
        match self {
            Self::Frozen(matrix) | Self::Patched(matrix, ..) => (*matrix).into(),
            Self::Whole(values, false) => values.view().into(),
            Self::Whole(values, true) => values.view().t().into(),
        }
    }

    /// The rows of [`rhs`](Self::rhs).
    pub fn unpatched_rows(&self) -> usize {
        self.rhs().shape().0
    }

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

    /// If there is a patch, writes all of `x · selfᵀ` and says so.
    pub fn multiply_patched(&self, x: &Buffer, y: &mut ViewMut<'_>) -> bool {
        let Self::Patched(base, indices, values) = self else { return false };
        product(y.columns(0..base.rows()), Write::Replace, x.view(), self.rhs().t());
        let mut own = x.with_cols(indices.len());
        product(own.view_mut(), Write::Replace, x.view(), values.view().t());
        for i in 0..y.rows() {
            let row = y.row(i);
            indices.iter().zip(own.row(i)).for_each(|(&at, &value)| row[at as usize] = value);
        }
        true
    }

    /// Turns `dx`, which holds `dy · rhs`, into `dy · self`.
    pub fn add_patch(&self, dy: View<'_>, dx: &mut Buffer) {
        let Self::Patched(base, indices, values) = self else { return };
        let mut change = dx.pool().copy(values.view());
        let mut old = vec![0.0; base.cols()];
        for (&at, change) in indices.iter().zip(change.chunks_mut(base.cols())) {
            if (at as usize) < base.rows() {
                base.copy_row(at as usize, &mut old);
                vector::add_scaled(change, -1.0, &old);
            }
        }
        let picked = columns(dy, indices, dx);
        product(dx.view_mut(), Write::Add, picked.view(), change.view());
    }
}

/// Trained values as `[rows, columns]`.
fn flat(values: &Tensor, transposed: bool) -> Result<Tensor> {
    let values = values.flatten_from(1)?;
    if transposed { values.t()?.contiguous() } else { Ok(values) }
}

/// Some columns of `all`, which has as many rows as `like`.
fn columns(all: View<'_>, indices: &[u32], like: &Buffer) -> Buffer {
    let mut picked = like.with_cols(indices.len());
    picked.for_each_row(|i, row| {
        row.iter_mut().zip(indices).for_each(|(value, &at)| *value = all.row(i)[at as usize])
    });
    picked
}
