//! 8-bit integers with one scale per row.

use rayon::prelude::*;

use crate::engine::kernels::simd::vectorized;
use crate::engine::kernels::{Values, vector};

/// A value is `code / 127 * absmax[row]`.
#[derive(PartialEq)]
pub(crate) struct Int8 {
    pub codes: Vec<i8>,
    pub absmax: Vec<f32>,
}

impl Int8 {
    pub(super) fn encode(values: &Values, cols: usize) -> Self {
        let mut codes = vec![0; values.len()];
        let encode_row = |scratch: &mut Vec<f32>, (row, codes): (usize, &mut [i8])| {
            let values = values.read(row * cols..(row + 1) * cols, scratch);
            let absmax = vector::absmax(values);
            if absmax > 0.0 {
                // `127 / absmax` would overflow for a row of subnormals.
                vectorized! {
                    for (code, value) in codes.iter_mut().zip(values) {
                        *code = (value / absmax * 127.0 + vector::ROUND).to_bits() as i8;
                    }
                }
            }
            absmax
        };
        let rows = codes.par_chunks_mut(cols).enumerate();
        let absmax = rows.map_init(|| vec![0.0; cols], encode_row).collect();
        Self { codes, absmax }
    }

    #[inline(always)]
    pub(super) fn decode(&self, row: usize, start: usize, out: &mut [f32]) {
        let (codes, absmax) = (&self.codes[start..][..out.len()], self.absmax[row]);
        for (out, &code) in out.iter_mut().zip(codes) {
            *out = Self::value(code, absmax);
        }
    }

    /// In this order nothing overflows or underflows on the way.
    #[inline(always)]
    pub fn value(code: i8, absmax: f32) -> f32 {
        f32::from(code) * (1.0 / 127.0) * absmax
    }
}
