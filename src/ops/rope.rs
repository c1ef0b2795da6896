//! Rotary position embedding, on the queries and keys of `[q | k | v]`.

use std::sync::Arc;

use super::{Backward, Op, Value, through};
use crate::kernels::{Buffer, vector};

/// Cosines and sines, `[tokens, head size / 2]`.
pub(crate) struct Angles {
    pub(super) cos: Vec<f32>,
    pub(super) sin: Vec<f32>,
    pub(super) half: usize,
}

impl Angles {
    pub fn new(frequencies: &[f32], positions: &[u32]) -> Self {
        // The angle is rounded to f32, as transformers does it.
        let angles =
            positions.iter().flat_map(|&at| frequencies.iter().map(move |f| at as f32 * f));
        let (sin, cos) = angles.map(f32::sin_cos).unzip();
        Self { cos, sin, half: frequencies.len() }
    }
}

/// Rotates the first `heads` heads of each row.
pub(crate) struct Rope {
    pub angles: Angles,
    pub heads: usize,
}

impl Rope {
    fn rotate(&self, mut x: Buffer, sign: f32) -> Buffer {
        let Angles { cos, sin, half } = &self.angles;
        x.for_each_row(|i, row| {
            let token = i * half..(i + 1) * half;
            vector::rotate(
                &mut row[..self.heads * 2 * half],
                &cos[token.clone()],
                &sin[token],
                sign,
            );
        });
        x
    }
}

impl Op for Rope {
    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        let y = self.rotate(x.into_owned(), 1.0);
        (y.into(), through(needs_dx, move |dy| self.rotate(Arc::unwrap_or_clone(dy), -1.0)))
    }
}
