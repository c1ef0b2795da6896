//! Products with a weight that may be trained in whole or in part.

use crate::engine::Gradients;
use crate::engine::kernels::gemm::{FEW_ROWS, Rhs, Sum, Write, compute, product};
use crate::engine::kernels::{Buffer, View, ViewMut, transpose, vector};
use crate::engine::operand::{Operand, OperandRef};

/// The matrix, without any patch.
pub(super) fn rhs<'a>(weight: &'a OperandRef<'_>) -> Rhs<'a> {
    match weight {
        OperandRef::Frozen(matrix) | OperandRef::Patched(matrix, ..) => (*matrix).into(),
        OperandRef::Whole(values, false) => values.view().into(),
        OperandRef::Whole(values, true) => values.view().t().into(),
    }
}

/// A trained weight that is stored `[in, out]`, as `[out, in]`, if `x` has few rows. It then gives
/// the same bits as the frozen weight that it started from.
pub(super) fn turned(weight: &OperandRef<'_>, x: &Buffer) -> Option<Vec<f32>> {
    let OperandRef::Whole(values, true) = weight else { return None };
    (x.rows() <= FEW_ROWS).then(|| transpose(values, values.view().cols()))
}

/// If there is a patch, writes all of `x · weightᵀ` and says so.
pub(super) fn multiply_patched(weight: &OperandRef<'_>, x: &Buffer, y: &mut ViewMut<'_>) -> bool {
    let OperandRef::Patched(base, indices, values) = weight else { return false };
    let out = y.columns(0..base.rows());
    compute(x.pool(), vec![Sum::of(out, Write::Replace, x.view(), rhs(weight).t())]);
    let mut own = x.with_cols(indices.len());
    product(own.view_mut(), Write::Replace, x.view(), values.view().t());
    for i in 0..y.rows() {
        let row = y.row(i);
        indices.iter().zip(own.row(i)).for_each(|(&at, &value)| row[at as usize] = value);
    }
    true
}

/// Turns `dx`, which holds `dy · rhs`, into `dy · weight`.
pub(super) fn add_patch(weight: &OperandRef<'_>, dy: View<'_>, dx: &mut Buffer) {
    let OperandRef::Patched(base, indices, values) = weight else { return };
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

/// Adds to the gradient of the trained values, for `y = x · weightᵀ`.
pub(super) fn add_gradient(weight: &Operand, x: &Buffer, dy: View<'_>, gradients: &mut Gradients) {
    let Some(values) = weight.trainable() else { return };
    let picked;
    let (left, right) = match weight {
        Operand::Whole { transposed: true, .. } => (x.view(), dy),
        Operand::Patched { indices, .. } => {
            picked = columns(dy, indices, x);
            (picked.view(), x.view())
        }
        _ => (dy, x.view()),
    };
    let sums = ViewMut::new(gradients.of(values), left.cols(), right.cols());
    product(sums, Write::Add, left.t(), right);
}

/// Some columns of `all`, which has as many rows as `like`.
fn columns(all: View<'_>, indices: &[u32], like: &Buffer) -> Buffer {
    let mut picked = like.with_cols(indices.len());
    picked.for_each_row(|i, row| {
        row.iter_mut().zip(indices).for_each(|(value, &at)| *value = all.row(i)[at as usize])
    });
    picked
}
