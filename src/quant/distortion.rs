//! How far a quantized matrix is from its original.

use rayon::prelude::*;

use crate::engine::kernels::gemm::{Rhs, Write, product};
use crate::engine::kernels::{Buffer, Matrix, vector};

/// The squared lengths of `found - exact` and of `exact`, in `f64` so that neither overflows.
fn squares(exact: &[f32], found: &[f32]) -> [f64; 2] {
    exact.iter().zip(found).fold([0.0; 2], |[error, size], (&exact, &found)| {
        let (exact, found) = (f64::from(exact), f64::from(found));
        [error + (found - exact) * (found - exact), size + exact * exact]
    })
}

/// `‖quantized - dense‖ / ‖dense‖`
pub(super) fn weight_error(dense: &Matrix, quantized: &Matrix) -> f64 {
    let cols = dense.cols();
    let row = |[first, second]: &mut [Vec<f32>; 2], row| {
        squares(dense.read(row, 0..cols, first), quantized.read(row, 0..cols, second))
    };
    let scratch = || [vec![0.0; cols], vec![0.0; cols]];
    let rows: Vec<_> = (0..dense.rows()).into_par_iter().map_init(scratch, row).collect();
    let [error, size] = [0, 1].map(|part| rows.iter().map(|row| row[part]).sum::<f64>());
    if size > 0.0 { (error / size).sqrt() } else { 0.0 }
}

/// The relative error of a layer's output, as a root mean square over tokens.
///
/// The weights' error misleads where it matters most: outliers that ruin their blocks also
/// dominate the norm, so that error falls. Tokens weigh alike here for the same reason.
pub(crate) struct OutputError {
    of_logits: bool,
    sum: f64,
    tokens: usize,
}

impl OutputError {
    /// The most tokens that are taken from one input, evenly spread.
    const SAMPLE: usize = 48;

    /// Logits are taken less their mean, which changes no probability. GPT-2's lie near -100, and
    /// would make a ruinous error look small.
    pub fn new(of_logits: bool) -> Self {
        Self { of_logits, sum: 0.0, tokens: 0 }
    }

    pub fn add(&mut self, dense: &Matrix, quantized: &Matrix, x: &Buffer) {
        let step = x.rows().div_ceil(Self::SAMPLE);
        let mut sample = x.pool().take(x.rows().div_ceil(step), x.cols());
        sample.for_each_row(|i, row| row.copy_from_slice(x.row(x.rows() - 1 - i * step)));
        let [exact, found] = [dense, quantized].map(|matrix| {
            let mut y = sample.with_cols(matrix.rows());
            product(y.view_mut(), Write::Replace, sample.view(), Rhs::from(matrix).t());
            if self.of_logits {
                y.for_each_row(|_, row| {
                    let mean = vector::sum(row) / row.len() as f32;
                    row.iter_mut().for_each(|logit| *logit -= mean);
                });
            }
            y
        });
        for [error, size] in (0..sample.rows()).map(|i| squares(exact.row(i), found.row(i))) {
            if size != 0.0 {
                self.sum += error / size;
                self.tokens += 1;
            }
        }
    }

    pub fn value(&self) -> Option<f64> {
        (self.tokens > 0).then(|| (self.sum / self.tokens as f64).sqrt())
    }
}
