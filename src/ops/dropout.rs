//! Dropout masks, which are drawn again where they are needed and never stored.

use std::sync::Arc;

use super::{AnyOp, Backward, Op, Value, chain, through};
use crate::kernels::Buffer;
use crate::kernels::random::dropout_at;

/// One draw of dropout for a matrix. As an op, it applies itself.
#[derive(Clone)]
pub(crate) struct Mask {
    pub(super) row_keys: Arc<[u64]>,
    pub(super) place: u64,
    pub(super) probability: f32,
}

impl Mask {
    pub(super) fn new(row_keys: Arc<[u64]>, place: u64, probability: f32) -> Self {
        Self { row_keys, place, probability }
    }

    /// `op`, and then the mask if there is one.
    pub fn after(op: AnyOp, mask: Option<Self>) -> AnyOp {
        chain([op].into_iter().chain(mask.map(|mask| Arc::new(mask) as AnyOp)))
    }

    /// The mask for a range of the rows.
    pub(super) fn rows(&self, rows: std::ops::Range<usize>) -> Self {
        Self { row_keys: self.row_keys[rows].into(), ..*self }
    }

    /// Masks one row. Attention draws once per head, as `variant`.
    pub(super) fn apply_row(&self, row: usize, variant: usize, values: &mut [f32]) {
        dropout_at(values, self.row_keys[row], self.place, variant, self.probability);
    }

    pub(super) fn apply(&self, mut x: Buffer) -> Buffer {
        x.for_each_row(|row, values| self.apply_row(row, 0, values));
        x
    }
}

impl Op for Mask {
    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        let y = self.apply(x.into_owned());
        (y.into(), through(needs_dx, move |dy| self.apply(Arc::unwrap_or_clone(dy))))
    }
}

/// `x − dropout(x)`
pub(super) struct Complement(pub Mask);

impl Complement {
    fn apply(&self, x: &Buffer) -> Buffer {
        let mut y = self.0.apply(x.clone());
        y.for_each_row(|i, y| y.iter_mut().zip(x.row(i)).for_each(|(y, x)| *y = x - *y));
        y
    }
}

impl Op for Complement {
    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        (self.apply(&x.data).into(), through(needs_dx, move |dy| self.apply(&dy)))
    }
}
