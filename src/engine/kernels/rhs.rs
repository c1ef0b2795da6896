//! The right side of a product.

use std::ops::Range;

use pulp::Simd;

use super::quantized::{Int8, Quantized};
use super::simd::prefetch_all;
use super::{Matrix, Storage, View};

#[derive(Clone, Copy)]
enum Stored<'a> {
    Dense(View<'a>),
    Frozen(&'a Matrix),
}

/// A row-major matrix in any precision, or its transpose.
#[derive(Clone, Copy)]
pub(crate) struct Rhs<'a> {
    stored: Stored<'a>,
    pub(super) transposed: bool,
    may_round: bool,
}

impl<'a> From<View<'a>> for Rhs<'a> {
    fn from(view: View<'a>) -> Self {
        let transposed = !view.is_row_major();
        Self {
            stored: Stored::Dense(if transposed { view.t() } else { view }),
            transposed,
            may_round: false,
        }
    }
}

impl<'a> From<&'a Matrix> for Rhs<'a> {
    fn from(matrix: &'a Matrix) -> Self {
        Self { stored: Stored::Frozen(matrix), transposed: false, may_round: false }
    }
}

impl<'a> Rhs<'a> {
    pub fn t(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    /// Lets a dense frozen weight be multiplied in 16-bit integers, as a quantized one always may.
    pub fn in_integers(self, may_round: bool) -> Self {
        Self { may_round, ..self }
    }

    pub fn shape(&self) -> (usize, usize) {
        let (rows, cols) = self.stored_shape();
        if self.transposed { (cols, rows) } else { (rows, cols) }
    }

    #[inline(always)]
    fn stored_shape(&self) -> (usize, usize) {
        match self.stored {
            Stored::Dense(view) => (view.rows(), view.cols()),
            Stored::Frozen(matrix) => (matrix.rows(), matrix.cols()),
        }
    }

    /// Its values, unless it is a frozen weight.
    pub(super) fn view(&self) -> Option<View<'a>> {
        let Stored::Dense(view) = self.stored else { return None };
        Some(if self.transposed { view.t() } else { view })
    }

    /// The weight that it is, if it is one.
    pub(super) fn frozen(&self) -> Option<&'a Matrix> {
        if let Stored::Frozen(matrix) = self.stored { Some(matrix) } else { None }
    }

    pub(super) fn is_quantized(&self) -> bool {
        self.frozen().is_some_and(|matrix| matches!(matrix.storage(), Storage::Quantized(_)))
    }

    /// The matrix, if it may be rounded, and loses next to nothing as 16-bit integers.
    pub(super) fn for_integers(&self) -> Option<&'a Matrix> {
        let (matrix, may_round) = (self.frozen()?, self.may_round || self.is_quantized());
        (self.int8_columns().is_some() || may_round && !matrix.is_uneven()).then_some(matrix)
    }

    /// The matrix, if each column here is one of its int8 rows, and so has a single scale.
    pub(super) fn int8_columns(&self) -> Option<&'a Int8> {
        match self.frozen()?.storage() {
            Storage::Quantized(Quantized::Int8(matrix)) if self.transposed => Some(matrix),
            _ => None,
        }
    }

    /// Part of a row of the matrix as it is stored, whether or not it is used transposed. The same
    /// part of a later row is fetched meanwhile: the CPU does not foresee such strides.
    #[inline(always)]
    pub(super) fn read<'s, S: Simd>(
        &self,
        simd: S,
        row: usize,
        cols: Range<usize>,
        scratch: &'s mut [f32],
    ) -> &'s [f32]
    where
        'a: 's,
    {
        self.prefetch_after(row, cols.clone());
        self.read_alone(simd, row, cols, scratch)
    }

    /// The fetching of [`read`](Self::read), for a caller that spreads it over other work.
    #[inline(always)]
    pub(super) fn prefetch_after(&self, row: usize, cols: Range<usize>) {
        let later = row + if cols.len() > 256 { 4 } else { 12 };
        match self.stored {
            _ if later >= self.stored_shape().0 => {}
            Stored::Dense(view) => prefetch_all(&view.row(later)[cols]),
            Stored::Frozen(matrix) => matrix.prefetch(later, cols),
        }
    }

    /// The rest of [`read`](Self::read).
    #[inline(always)]
    pub(super) fn read_alone<'s, S: Simd>(
        &self,
        simd: S,
        row: usize,
        cols: Range<usize>,
        scratch: &'s mut [f32],
    ) -> &'s [f32]
    where
        'a: 's,
    {
        match self.stored {
            Stored::Dense(view) => &view.row(row)[cols],
            Stored::Frozen(matrix) => matrix.read_on(simd, row, cols, scratch),
        }
    }
}
