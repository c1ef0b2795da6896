//! A frozen weight matrix, kept in the form that it was stored or quantized in.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use half::bf16;
use pulp::Simd;
use rayon::prelude::*;

use super::copies::Copies;
use super::quantized::{Format, Quantized, median};
use super::random::derive;
use super::simd::dispatched;
use super::values::CHUNK;
use super::{Checksum, Precision, Values, vector};
use crate::error::{Result, ensure};

#[derive(PartialEq)]
pub(crate) enum Storage {
    Dense(Values),
    Quantized(Quantized),
}

enum Held {
    Here(Storage),
    Released(Box<Released>),
    /// One matrix for each expert, one below another. Products and devices take only these parts.
    Stack(Vec<Arc<Matrix>>),
}

/// What is known of a matrix whose values only a device has.
struct Released {
    format: Option<Format>,
    bytes: usize,
    precision: Precision,
    /// That of the values as they decode, where [`Matrix::checksum`] has none.
    decoded: Option<Checksum>,
    read_again: Box<dyn Fn() -> Result<Arc<Matrix>> + Send + Sync>,
}

/// A row-major matrix that products widen tile by tile, never whole.
pub(crate) struct Matrix {
    held: Held,
    rows: usize,
    cols: usize,
    /// See [`is_uneven`](Self::is_uneven).
    is_uneven: OnceLock<bool>,
    /// See [`packed`](Self::packed).
    is_packed: bool,
    /// The steps that round it to integers, as it is and transposed, once a product needs them.
    pub(super) steps: [OnceLock<Vec<bf16>>; 2],
    /// The checksum of the dense matrix that it was quantized from, if that is known. Once a dense
    /// one is released, it is its own.
    origin: Option<Checksum>,
    /// On devices.
    pub copies: Copies,
}

impl PartialEq for Matrix {
    fn eq(&self, other: &Self) -> bool {
        (self.rows, self.cols, self.origin) == (other.rows, other.cols, other.origin)
            && self.parts() == other.parts()
            && (!self.parts().is_empty() || self.storage() == other.storage())
    }
}

impl Matrix {
    pub fn new(values: Values, rows: usize, cols: usize) -> Self {
        assert_eq!(values.len(), rows * cols);
        Self::holding(Held::Here(Storage::Dense(values)), rows, cols)
    }

    pub fn from_codes(codes: Quantized, rows: usize, cols: usize) -> Self {
        Self::holding(Held::Here(Storage::Quantized(codes)), rows, cols)
    }

    /// Codes that are a model's own weights, as in gpt-oss, and not a rounded copy of them. They must
    /// be exact in `bf16`. But for its size and its products, it counts as a dense matrix of that type.
    pub fn packed(codes: Quantized, rows: usize, cols: usize) -> Self {
        Self { is_packed: true, ..Self::from_codes(codes, rows, cols) }
    }

    /// Of matrices of one shape.
    pub fn stack(parts: Vec<Arc<Self>>) -> Self {
        let (rows, cols, is_packed) =
            (parts.len() * parts[0].rows, parts[0].cols, parts[0].is_packed);
        Self { is_packed, ..Self::holding(Held::Stack(parts), rows, cols) }
    }

    /// Those of a [`stack`](Self::stack), or none.
    pub fn parts(&self) -> &[Arc<Self>] {
        if let Held::Stack(parts) = &self.held { parts } else { &[] }
    }

    pub fn is_packed(&self) -> bool {
        self.is_packed
    }

    /// The matrix that holds a row's values, and the row's index there.
    fn home(&self, row: usize) -> (&Self, usize) {
        match self.parts() {
            [] => (self, row),
            parts => (&parts[row / parts[0].rows], row % parts[0].rows),
        }
    }

    fn holding(held: Held, rows: usize, cols: usize) -> Self {
        Self {
            is_uneven: OnceLock::new(),
            is_packed: false,
            held,
            rows,
            cols,
            steps: Default::default(),
            origin: None,
            copies: Copies::default(),
        }
    }

    /// Whether some block's largest magnitude towers over the median one's. Their values then cannot
    /// share one 16-bit step: at this ratio the small ones lose 0.3%.
    pub(super) fn is_uneven(&self) -> bool {
        const RATIO: f32 = 256.0;
        *self.is_uneven.get_or_init(|| {
            let largest = match self.storage() {
                Storage::Quantized(codes) => codes.scales(),
                Storage::Dense(_) => {
                    let (mut scratch, mut all) = (vec![0.0; self.cols], Vec::new());
                    for row in 0..self.rows {
                        let values = self.read(row, 0..self.cols, &mut scratch);
                        all.extend(values.chunks(64).map(vector::absmax));
                    }
                    all
                }
            };
            vector::absmax(&largest) / RATIO > median(largest)
        })
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    /// Like all that reads the values, it is for a matrix that is [on the host](Self::on_host).
    #[inline(always)]
    pub fn storage(&self) -> &Storage {
        match &self.held {
            Held::Here(storage) => storage,
            Held::Released(_) => unreachable!("a released matrix is read through `on_host`"),
            Held::Stack(_) => unreachable!("a stack is read through its parts"),
        }
    }

    /// Frees the values, once a device has its copy. `read_again` must give the same matrix.
    pub fn release(&mut self, read_again: impl Fn() -> Result<Arc<Self>> + Send + Sync + 'static) {
        let (format, bytes, precision) = (self.format(), self.bytes(), self.precision());
        self.origin = self.checksum();
        let decoded = self.origin.is_none().then(|| self.decoded_checksum());
        let read_again = Box::new(read_again);
        self.held =
            Held::Released(Released { format, bytes, precision, decoded, read_again }.into());
    }

    /// The matrix itself, or if it is [released](Self::release), a copy that has the values.
    pub fn on_host(self: &Arc<Self>) -> Result<Arc<Self>> {
        let parts = self.parts().iter().map(Self::on_host).collect::<Result<Vec<_>>>()?;
        if !parts.iter().zip(self.parts()).all(|(copy, part)| Arc::ptr_eq(copy, part)) {
            return Ok(Self::stack(parts).into());
        }
        let Held::Released(known) = &self.held else { return Ok(self.clone()) };
        let copy = (known.read_again)()?;
        let is_same = copy.checksum() == self.origin
            && known.decoded.is_none_or(|decoded| decoded == copy.decoded_checksum());
        ensure!(
            is_same,
            Model,
            "the model's weights have changed in its files since it was loaded"
        );
        Ok(copy)
    }

    /// How it is quantized, if it is.
    pub fn format(&self) -> Option<Format> {
        match &self.held {
            Held::Here(Storage::Dense(_)) => None,
            Held::Here(Storage::Quantized(codes)) => (!self.is_packed).then(|| codes.format()),
            Held::Released(known) => known.format,
            // Single parts may have kept plain scales.
            Held::Stack(parts) => {
                parts.iter().filter_map(|part| part.format()).max_by_key(|format| format.double)
            }
        }
    }

    /// The memory that it takes on the host.
    pub fn bytes(&self) -> usize {
        match &self.held {
            Held::Here(Storage::Dense(values)) => values.as_bytes().len(),
            Held::Here(Storage::Quantized(codes)) => codes.bytes(),
            Held::Released(known) => known.bytes,
            Held::Stack(parts) => parts.iter().map(|part| part.bytes()).sum(),
        }
    }

    /// A copy in `format`, or `None` if this is not a dense matrix of finite values.
    pub fn quantized(&self, format: Format) -> Option<Self> {
        if let Held::Stack(parts) = &self.held {
            let parts = parts.iter().map(|part| part.quantized(format).map(Arc::new));
            return parts.collect::<Option<_>>().map(Self::stack);
        }
        let Storage::Dense(values) = self.storage() else { return None };
        let codes = values.is_finite().then(|| Quantized::encode(values, self.cols, format))?;
        Some(Self { origin: self.checksum(), ..Self::from_codes(codes, self.rows, self.cols) })
    }

    /// The [checksum](Values::checksum) of its dense values, unless it came quantized.
    pub fn checksum(&self) -> Option<Checksum> {
        match &self.held {
            Held::Here(Storage::Dense(values)) => Some(values.checksum()),
            Held::Here(_) if self.is_packed => Some(self.decoded_checksum()),
            Held::Stack(parts) => {
                parts.iter().map(|part| part.checksum()).collect::<Option<_>>().map(in_order)
            }
            _ => self.origin,
        }
    }

    /// The checksum of [`to_f32`](Self::to_f32), from a few rows at a time.
    pub fn decoded_checksum(&self) -> Checksum {
        if let Held::Released(known) = &self.held
            && let Some(decoded) = known.decoded
        {
            return decoded;
        } else if let Held::Stack(parts) = &self.held {
            return in_order(parts.iter().map(|part| part.decoded_checksum()).collect());
        }
        // The fewest rows that fill whole chunks.
        let band = CHUNK >> self.cols.trailing_zeros().min(CHUNK.trailing_zeros());
        let of_band = |first: usize| {
            let mut values = vec![0.0; band.min(self.rows - first) * self.cols];
            values.chunks_mut(self.cols).zip(first..).for_each(|(row, i)| self.copy_row(i, row));
            Values::F32(values).checksum_from(first * self.cols / CHUNK)
        };
        let add = |a: Checksum, b: Checksum| Checksum {
            plain: a.plain.wrapping_add(b.plain),
            in_f16: a.in_f16.wrapping_add(b.in_f16),
        };
        let bands = (0..self.rows).into_par_iter().step_by(band).map(of_band);
        bands.reduce(|| Checksum { plain: 0, in_f16: 0 }, add)
    }

    /// The type that holds its values exactly.
    pub fn precision(&self) -> Precision {
        match &self.held {
            Held::Here(Storage::Dense(values)) => values.precision(),
            Held::Here(_) if self.is_packed => Precision::Bf16,
            Held::Released(known) => known.precision,
            Held::Stack(parts) if parts.iter().all(|it| it.precision() == parts[0].precision()) => {
                parts[0].precision()
            }
            _ => Precision::F32,
        }
    }

    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.cols];
        values.par_chunks_mut(self.cols).enumerate().for_each(|(i, row)| self.copy_row(i, row));
        values
    }

    /// Part of a row as `f32`. `scratch` must have room for it.
    pub fn read<'a>(&'a self, row: usize, cols: Range<usize>, scratch: &'a mut [f32]) -> &'a [f32] {
        dispatched! {
            fn read<'a, S>(
                simd,
                matrix: &'a Matrix,
                row: usize,
                cols: Range<usize>,
                scratch: &'a mut [f32],
            ) -> &'a [f32] {
                matrix.read_on(simd, row, cols, scratch)
            }
        }
        let (home, row) = self.home(row);
        read(home, row, cols, scratch)
    }

    #[inline(always)]
    pub(super) fn read_on<'a, S: Simd>(
        &'a self,
        simd: S,
        row: usize,
        cols: Range<usize>,
        scratch: &'a mut [f32],
    ) -> &'a [f32] {
        let range = self.flat(row, cols);
        match self.storage() {
            Storage::Dense(values) => values.read_inline(range, scratch),
            Storage::Quantized(codes) => {
                let out = &mut scratch[..range.len()];
                codes.decode(simd, row, range.start, out);
                out
            }
        }
    }

    /// Says that a [`read`](Self::read) is coming.
    #[inline(always)]
    pub(super) fn prefetch(&self, row: usize, cols: Range<usize>) {
        match self.storage() {
            Storage::Dense(values) => values.prefetch(self.flat(row, cols)),
            Storage::Quantized(codes) => codes.prefetch(self.flat(row, cols)),
        }
    }

    pub fn copy_row(&self, row: usize, out: &mut [f32]) {
        let (home, row) = self.home(row);
        if let Storage::Dense(Values::F32(values)) = home.storage() {
            out.copy_from_slice(&values[home.flat(row, 0..self.cols)]);
        } else {
            home.read(row, 0..self.cols, out);
        }
    }

    #[inline(always)]
    fn flat(&self, row: usize, cols: Range<usize>) -> Range<usize> {
        assert!(cols.end <= self.cols);
        row * self.cols + cols.start..row * self.cols + cols.end
    }
}

/// One checksum for several, which depends on their order.
fn in_order(all: Vec<Checksum>) -> Checksum {
    all.into_iter().fold(Checksum { plain: 0, in_f16: 0 }, |sum, next| Checksum {
        plain: derive(sum.plain, next.plain),
        in_f16: derive(sum.in_f16, next.in_f16),
    })
}
