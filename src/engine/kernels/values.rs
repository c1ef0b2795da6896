//! Floating-point numbers in the precision that they were stored in.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};
use rayon::prelude::*;

use super::random::derive;
use super::simd::{prefetch_all, vectorized};

/// The values that a checksum takes at a time.
pub(super) const CHUNK: usize = 1 << 14;

/// Numbers in one of the stored precisions.
#[derive(PartialEq)]
pub(crate) enum Values {
    F32(Vec<f32>),
    Bf16(Vec<bf16>),
    F16(Vec<f16>),
}

/// The type of some [`Values`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Precision {
    F32,
    Bf16,
    F16,
}

/// Of some [`Values`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Checksum {
    /// Of the values as `bf16`, so that a copy in that type has the same one.
    pub plain: u64,
    /// What a copy in `f16` has as that.
    pub in_f16: u64,
}

impl Values {
    /// The nearest numbers of that precision.
    pub fn rounded(values: &[f32], precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32(values.into()),
            Precision::Bf16 => Self::Bf16(Vec::from_f32_slice(values)),
            Precision::F16 => Self::F16(Vec::from_f32_slice(values)),
        }
    }

    /// The same in another precision.
    pub fn to(self, precision: Precision) -> Self {
        match self {
            same if same.precision() == precision => same,
            Self::F32(values) => Self::rounded(&values, precision),
            narrow if precision == Precision::F32 => Self::F32(narrow.to_f32()),
            narrow => Self::rounded(&narrow.to_f32(), precision),
        }
    }

    /// The parts end to end, in their precision if they have only one.
    pub fn joined(parts: Vec<Self>) -> Self {
        let join = |all, part| match (all, part) {
            (Self::Bf16(all), Self::Bf16(part)) => Self::Bf16([all, part].concat()),
            (Self::F16(all), Self::F16(part)) => Self::F16([all, part].concat()),
            (all, part) => Self::F32([all, part].map(|one: Self| one.to_f32()).concat()),
        };
        parts.into_iter().reduce(join).expect("there is a part")
    }

    pub fn zeros(len: usize, precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32(bytemuck::zeroed_vec(len)),
            Precision::Bf16 => Self::Bf16(bytemuck::zeroed_vec(len)),
            Precision::F16 => Self::F16(bytemuck::zeroed_vec(len)),
        }
    }

    /// Sets those from `start` on to the nearest to `values`.
    pub fn set(&mut self, start: usize, values: &[f32]) {
        let range = start..start + values.len();
        match self {
            Self::F32(own) => own[range].copy_from_slice(values),
            Self::Bf16(own) => own[range].convert_from_f32_slice(values),
            Self::F16(own) => own[range].convert_from_f32_slice(values),
        }
    }

    pub fn precision(&self) -> Precision {
        match self {
            Self::F32(_) => Precision::F32,
            Self::Bf16(_) => Precision::Bf16,
            Self::F16(_) => Precision::F16,
        }
    }

    pub(super) fn len(&self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::Bf16(values) => values.len(),
            Self::F16(values) => values.len(),
        }
    }

    /// The values at `range` as `f32`: in place if they are stored so, or else in `scratch`.
    pub(super) fn read<'a>(&'a self, range: Range<usize>, scratch: &'a mut [f32]) -> &'a [f32] {
        vectorized! { self.read_inline(range, scratch) }
    }

    /// [`read`](Self::read), for a caller that is compiled per instruction set.
    #[inline(always)]
    pub(super) fn read_inline<'a>(
        &'a self,
        range: Range<usize>,
        scratch: &'a mut [f32],
    ) -> &'a [f32] {
        let wide = &mut scratch[..range.len()];
        match self {
            Self::F32(values) => return &values[range],
            Self::F16(values) => values[range].convert_to_f32_slice(wide),
            Self::Bf16(values) => {
                for (wide, narrow) in wide.iter_mut().zip(&values[range]) {
                    *wide = f32::from_bits(u32::from(narrow.to_bits()) << 16);
                }
            }
        }
        wide
    }

    pub fn to_f32(&self) -> Vec<f32> {
        match self {
            Self::F32(values) => values.clone(),
            Self::Bf16(values) => values.to_f32_vec(),
            Self::F16(values) => values.to_f32_vec(),
        }
    }

    pub fn is_finite(&self) -> bool {
        fn all<T: Copy + Sync>(values: &[T], finite: impl Fn(T) -> bool + Sync) -> bool {
            // No early exit inside a chunk, so that the loop vectorizes.
            values
                .par_chunks(1 << 16)
                .all(|chunk| chunk.iter().fold(true, |all, &v| all & finite(v)))
        }
        match self {
            Self::F32(values) => all(values, f32::is_finite),
            Self::Bf16(values) => all(values, bf16::is_finite),
            Self::F16(values) => all(values, f16::is_finite),
        }
    }

    pub fn checksum(&self) -> Checksum {
        self.checksum_from(0)
    }

    /// What they add to the checksum of more values, in which they begin at this [`CHUNK`].
    pub(super) fn checksum_from(&self, first: usize) -> Checksum {
        let sum = |chunk: usize, values: &[f32]| {
            let sum = vectorized! {
                values.iter().enumerate().fold(0_u32, |sum, (i, value)| {
                    let bits = value.to_bits();
                    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
                    let mixed = (rounded | (i as u32) << 16).wrapping_mul(0x9e37_79b1);
                    sum.wrapping_add(mixed ^ mixed >> 15)
                })
            };
            derive((first + chunk) as u64, sum.into())
        };
        let sums = |(scratch, narrow): &mut (Vec<f32>, Self), chunk: usize| {
            let values = self.read(chunk * CHUNK..self.len().min((chunk + 1) * CHUNK), scratch);
            let (plain, len) = (sum(chunk, values), values.len());
            narrow.set(0, values);
            [plain, sum(chunk, narrow.read(0..len, scratch))]
        };
        let buffers = || (vec![0.0; CHUNK], Self::zeros(CHUNK, Precision::F16));
        let chunks = (0..self.len().div_ceil(CHUNK)).into_par_iter().map_init(buffers, sums);
        let [plain, in_f16] =
            chunks.reduce(|| [0; 2], |a, b| [a[0].wrapping_add(b[0]), a[1].wrapping_add(b[1])]);
        Checksum { plain, in_f16 }
    }

    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::F32(values) => bytemuck::cast_slice(values),
            Self::Bf16(values) => bytemuck::cast_slice(values),
            Self::F16(values) => bytemuck::cast_slice(values),
        }
    }

    #[inline(always)]
    pub(super) fn prefetch(&self, range: Range<usize>) {
        match self {
            Self::F32(values) => prefetch_all(&values[range]),
            Self::Bf16(values) => prefetch_all(&values[range]),
            Self::F16(values) => prefetch_all(&values[range]),
        }
    }

    /// The transpose of these values as a matrix that is `cols` wide.
    pub fn transposed(&self, cols: usize) -> Self {
        match self {
            Self::F32(values) => Self::F32(transpose(values, cols)),
            Self::Bf16(values) => Self::Bf16(transpose(values, cols)),
            Self::F16(values) => Self::F16(transpose(values, cols)),
        }
    }
}

/// The transpose of a row-major matrix that is `cols` wide.
pub(crate) fn transpose<T: Copy + Default + Send + Sync>(values: &[T], cols: usize) -> Vec<T> {
    const STRIP: usize = 8;
    let rows = values.len() / cols;
    let mut out = vec![T::default(); values.len()];
    out.par_chunks_mut(STRIP * rows).enumerate().for_each(|(strip, out)| {
        for (i, row) in values.chunks_exact(cols).enumerate() {
            for (j, &value) in row[strip * STRIP..].iter().take(STRIP).enumerate() {
                out[j * rows + i] = value;
            }
        }
    });
    out
}
