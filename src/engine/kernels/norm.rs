//! Layer norm and RMS norm, which differ in whether the mean is subtracted first.

use super::Buffer;
use super::simd::vectorized;
use super::vector::{add_scaled, dot, sum};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Normalizer {
    pub centered: bool,
    pub epsilon: f32,
}

impl Normalizer {
    fn mean(self, row: &[f32]) -> f32 {
        if self.centered { sum(row) / row.len() as f32 } else { 0.0 }
    }

    /// Writes the centered row to `out`, and returns the factor that normalizes it.
    fn center(self, x: &[f32], out: &mut [f32]) -> f32 {
        let mean = self.mean(x);
        vectorized! { for (out, x) in out.iter_mut().zip(x) { *out = x - mean; } }
        let variance = dot(out, out) / x.len() as f32;
        // An overflow would otherwise give a row of zeros, and hide that the model has diverged.
        if variance.is_finite() { (variance + self.epsilon).sqrt().recip() } else { f32::NAN }
    }

    pub fn forward(self, x: &Buffer, weight: &[f32], bias: Option<&[f32]>) -> Buffer {
        let mut y = x.with_cols(x.cols());
        y.for_each_row(|i, y| {
            let factor = self.center(x.row(i), y);
            vectorized! { for (y, weight) in y.iter_mut().zip(weight) { *y = *y * factor * weight; } }
            if let Some(bias) = bias {
                add_scaled(y, 1.0, bias);
            }
        });
        y
    }

    /// Adds to the gradient of the weight.
    pub fn add_to_weight(self, x: &Buffer, dy: &Buffer, gradient: &mut [f32]) {
        let mut centered = vec![0.0; x.cols()];
        for i in 0..x.rows() {
            let factor = self.center(x.row(i), &mut centered);
            vectorized! {
                for ((sum, x), dy) in gradient.iter_mut().zip(&centered).zip(dy.row(i)) { *sum += factor * x * dy; }
            }
        }
    }

    /// The gradient of `x`. `dy` is used as scratch.
    pub fn backward(self, x: &Buffer, weight: &[f32], mut dy: Buffer) -> Buffer {
        dy.for_each_row(|_, dy| vectorized! { for (dy, weight) in dy.iter_mut().zip(weight) { *dy *= weight; } });
        let mut dx = x.with_cols(x.cols());
        dx.for_each_row(|i, dx| {
            let dy = dy.row(i);
            let factor = self.center(x.row(i), dx);
            let mean = self.mean(dy);
            let along = dot(dy, dx) * factor * factor / dy.len() as f32;
            vectorized! { for (dx, dy) in dx.iter_mut().zip(dy) { *dx = factor * (dy - mean - *dx * along); } }
        });
        dx
    }
}
