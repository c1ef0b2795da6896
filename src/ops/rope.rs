//! Rotary position embedding, on the queries and keys of `[q | k | v]`.

use std::collections::HashMap;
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
        let (half, mut known) = (frequencies.len(), HashMap::new());
        let (mut sin, mut cos) = (Vec::new(), Vec::new());
        // Every sequence has the same positions, and a GPU waits for this.
        for &at in positions {
            let row = *known.entry(at).or_insert(cos.len());
            if row < cos.len() {
                sin.extend_from_within(row..row + half);
                cos.extend_from_within(row..row + half);
                continue;
            }
            // The angle is rounded to f32, as transformers does it.
            for (sine, cosine) in frequencies.iter().map(|f| (at as f32 * f).sin_cos()) {
                sin.push(sine);
                cos.push(cosine);
            }
        }
        Self { cos, sin, half }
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
