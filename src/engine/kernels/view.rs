//! Borrowed two-dimensional windows on `f32` slices.
#![allow(unsafe_code)] // Column ranges of one matrix interleave, so slices cannot split them.

use std::marker::PhantomData;
use std::ops::Range;

/// A matrix to read. Element `(i, j)` is `data[i * row_stride + j * col_stride]`; one of the
/// strides is 1, and every element lies inside `data`.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    data: &'a [f32],
    rows: usize,
    cols: usize,
    row_stride: usize,
    col_stride: usize,
}

impl<'a> View<'a> {
    /// A row-major matrix.
    pub fn new(data: &'a [f32], rows: usize, cols: usize) -> Self {
        assert_eq!(Some(data.len()), rows.checked_mul(cols));
        Self { data, rows, cols, row_stride: cols, col_stride: 1 }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    /// The transpose.
    pub fn t(self) -> Self {
        Self {
            data: self.data,
            rows: self.cols,
            cols: self.rows,
            row_stride: self.col_stride,
            col_stride: self.row_stride,
        }
    }

    /// A part that is not empty.
    #[inline(always)]
    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.start < rows.end && rows.end <= self.rows);
        assert!(cols.start < cols.end && cols.end <= self.cols);
        let data = &self.data[rows.start * self.row_stride + cols.start * self.col_stride..];
        Self { data, rows: rows.len(), cols: cols.len(), ..self }
    }

    pub fn columns(self, cols: Range<usize>) -> Self {
        self.block(0..self.rows, cols)
    }

    pub(super) fn is_row_major(&self) -> bool {
        self.col_stride == 1
    }

    #[inline(always)]
    pub fn row(&self, i: usize) -> &'a [f32] {
        assert!(self.is_row_major() && i < self.rows);
        &self.data[i * self.row_stride..][..self.cols]
    }

    /// Whether both are the same window on the same memory.
    pub(super) fn is(&self, other: &Self) -> bool {
        (self.raw(), self.rows, self.cols) == (other.raw(), other.rows, other.cols)
    }

    /// The first element, the row stride and the column stride.
    pub(super) fn raw(&self) -> (*const f32, usize, usize) {
        (self.data.as_ptr(), self.row_stride, self.col_stride)
    }
}

/// A row-major matrix to write. It alone has access to `cols` values at each of `rows` offsets
/// from `start`, `stride` apart.
pub(crate) struct ViewMut<'a> {
    start: *mut f32,
    rows: usize,
    cols: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: the view has exclusive access to its elements, as a `&mut [f32]` has.
unsafe impl Send for ViewMut<'_> {}

impl<'a> ViewMut<'a> {
    pub fn new(data: &'a mut [f32], rows: usize, cols: usize) -> Self {
        assert_eq!(Some(data.len()), rows.checked_mul(cols));
        Self { start: data.as_mut_ptr(), rows, cols, stride: cols, borrow: PhantomData }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    #[inline(always)]
    pub fn block(&mut self, rows: Range<usize>, cols: Range<usize>) -> ViewMut<'_> {
        self.alias(rows, cols)
    }

    pub fn columns(&mut self, cols: Range<usize>) -> ViewMut<'_> {
        self.alias(0..self.rows, cols)
    }

    /// Cuts the matrix into tiles, row by row: the rows at `bands`, which must be in order and
    /// must not overlap, and the columns every `width`.
    pub(super) fn tiles(
        self,
        bands: impl IntoIterator<Item = Range<usize>>,
        width: usize,
    ) -> Vec<Tile<'a>> {
        let mut tiles = Vec::new();
        let mut taken = 0;
        for rows in bands {
            assert!(rows.start >= taken);
            taken = rows.end;
            for cols in spans(self.cols, width) {
                let view = self.alias(rows.clone(), cols.clone());
                tiles.push(Tile { rows: rows.clone(), cols, view });
            }
        }
        tiles
    }

    /// The first `cols` columns, and the rest.
    pub fn split_columns(self, cols: usize) -> (Self, Self) {
        (self.alias(0..self.rows, 0..cols), self.alias(0..self.rows, cols..self.cols))
    }

    /// A second view of a part. Callers keep access exclusive: they tie the result to a mutable
    /// borrow of `self`, or give up `self` for parts that do not overlap.
    #[inline(always)]
    fn alias(&self, rows: Range<usize>, cols: Range<usize>) -> ViewMut<'a> {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        assert!(cols.start <= cols.end && cols.end <= self.cols);
        let start = self.start.wrapping_add(rows.start * self.stride + cols.start);
        ViewMut { start, rows: rows.len(), cols: cols.len(), ..*self }
    }

    #[inline(always)]
    pub fn row(&mut self, i: usize) -> &mut [f32] {
        assert!(i < self.rows);
        // SAFETY: row `i` belongs to this view, which stays borrowed while the slice lives.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(i * self.stride), self.cols) }
    }

    /// The first element and the row stride.
    pub(super) fn raw(&mut self) -> (*mut f32, usize) {
        (self.start, self.stride)
    }
}

/// A part of a [`ViewMut`], with its place in the whole.
pub(super) struct Tile<'a> {
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    pub view: ViewMut<'a>,
}

/// `0..len` in ranges of `size`; the last may be shorter.
pub(crate) fn spans(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}

/// `0..len` as [`even_spans`] has it, but cut only at multiples of `unit`, which divides `most`.
pub(super) fn aligned_spans(
    len: usize,
    most: usize,
    unit: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    spans(len, len.div_ceil(len.div_ceil(most).max(1)).next_multiple_of(unit).max(1))
}

/// Spans of these lengths, end to end from 0.
pub(crate) fn end_to_end(
    lengths: impl Iterator<Item = usize>,
) -> impl Iterator<Item = Range<usize>> {
    lengths.scan(0, |end, len| Some(std::mem::replace(end, *end + len)..*end))
}

/// `0..len` in the fewest ranges of at most `most`, all of about one size.
pub(crate) fn even_spans(len: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    aligned_spans(len, most, 1)
}
