//! The scales of 4-bit blocks: as they are, or in a byte each (double quantization).

use std::ops::Range;

use rayon::prelude::*;

use crate::engine::kernels::simd::{prefetch, prefetch_all};
use crate::engine::kernels::vector;

#[derive(PartialEq)]
pub(crate) enum Scales {
    Plain(Vec<f32>),
    Nested(Nested),
}

/// Scale `i` is `table[codes[i]] * absmax[i / 256] + offset`.
#[derive(PartialEq)]
pub(crate) struct Nested {
    pub codes: Vec<u8>,
    pub table: Box<[f32; 256]>,
    pub absmax: Vec<f32>,
    pub offset: f32,
}

impl Scales {
    /// The scales stay plain, `double` or not, if a byte cannot hold them.
    pub(super) fn new(scales: Vec<f32>, double: bool) -> Self {
        let nested = double.then(|| Nested::encode(&scales));
        nested
            .filter(|nested| nested.is_close_to(&scales))
            .map_or(Self::Plain(scales), Self::Nested)
    }

    #[inline(always)]
    pub fn get(&self, block: usize) -> f32 {
        match self {
            Self::Plain(scales) => scales[block],
            Self::Nested(nested) => nested.get(block),
        }
    }

    /// Replaces `out` by those of some blocks, and expects the blocks after them next.
    pub fn read(&self, mut blocks: Range<usize>, out: &mut Vec<f32>) {
        out.clear();
        match self {
            Self::Plain(scales) => out.extend_from_slice(&scales[blocks]),
            Self::Nested(Nested { codes, table, absmax, offset }) => {
                prefetch_all(&codes[blocks.end..codes.len().min(blocks.end + blocks.len())]);
                while !blocks.is_empty() {
                    let group = blocks.start / Nested::GROUP;
                    let (end, absmax) =
                        (blocks.end.min((group + 1) * Nested::GROUP), absmax[group]);
                    let own = codes[blocks.start..end].iter();
                    out.extend(own.map(|&code| table[usize::from(code)] * absmax + offset));
                    blocks.start = end;
                }
            }
        }
    }

    #[inline(always)]
    pub(super) fn prefetch(&self, block: usize) {
        match self {
            Self::Plain(scales) => prefetch(scales.as_ptr().wrapping_add(block)),
            Self::Nested(nested) => prefetch(nested.codes.as_ptr().wrapping_add(block)),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        match self {
            Self::Plain(scales) => size_of_val(&**scales),
            Self::Nested(Nested { codes, table, absmax, .. }) => {
                codes.len() + size_of_val(&**table) + size_of_val(&**absmax)
            }
        }
    }
}

impl Nested {
    /// The scales to one entry of `absmax`.
    pub const GROUP: usize = 256;

    fn encode(scales: &[f32]) -> Self {
        let sum: f64 = scales.iter().copied().map(f64::from).sum();
        let offset = (sum / scales.len() as f64) as f32;
        let table = dynamic_table();
        let midpoints: Vec<_> = table.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0).collect();
        let mut codes = vec![0; scales.len()];
        let groups = codes.par_chunks_mut(Self::GROUP).zip(scales.par_chunks(Self::GROUP));
        let absmax = groups.map(|(codes, scales)| {
            let centered: Vec<_> = scales.iter().map(|scale| scale - offset).collect();
            let absmax = vector::absmax(&centered);
            for (code, value) in codes.iter_mut().zip(centered) {
                let value = if absmax > 0.0 { value / absmax } else { 0.0 };
                *code = midpoints.partition_point(|&midpoint| value > midpoint) as u8;
            }
            absmax
        });
        let absmax = absmax.collect();
        Self { codes, table, absmax, offset }
    }

    #[inline(always)]
    fn get(&self, block: usize) -> f32 {
        self.table[usize::from(self.codes[block])] * self.absmax[block / Self::GROUP] + self.offset
    }

    /// Whether no scale is off by more than half of itself or of the median scale, whichever is
    /// larger. One huge weight moves the offset, and would drown every other block of the matrix.
    fn is_close_to(&self, scales: &[f32]) -> bool {
        let median = median(scales.into());
        scales.iter().enumerate().all(|(block, &scale)| {
            // A block of zeros decodes to zeros at any finite scale.
            let allowed = if scale > 0.0 { scale.max(median) / 2.0 } else { f32::MAX };
            (self.get(block) - scale).abs() <= allowed
        })
    }
}

/// Of the scales above zero; zero if there are none.
pub(crate) fn median(mut scales: Vec<f32>) -> f32 {
    scales.retain(|&scale| scale > 0.0);
    let middle = scales.len() / 2;
    if scales.is_empty() { 0.0 } else { *scales.select_nth_unstable_by(middle, f32::total_cmp).1 }
}

/// The 8-bit dynamic type of Dettmers (2016), in rising order: 0, 1, and with both signs the
/// middles of 2^k equal parts of each decade from 10^(k-7) to 10^(k-6).
fn dynamic_table() -> Box<[f32; 256]> {
    let magnitudes = (0..7).flat_map(|k| {
        let parts = 1 << k;
        let middle = move |part| 0.1 + 0.9 * (f64::from(part) + 0.5) / f64::from(parts);
        (0..parts).map(move |part| (middle(part) * 10_f64.powi(k - 6)) as f32)
    });
    let mut table = Box::new([0.0; 256]);
    for (i, magnitude) in magnitudes.enumerate() {
        (table[126 - i], table[128 + i]) = (-magnitude, magnitude);
    }
    table[255] = 1.0;
    table
}
