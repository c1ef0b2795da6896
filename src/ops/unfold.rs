//! Lays each token's neighbours side by side, so that a convolution becomes a linear layer.

use std::ops::Range;
use std::sync::Arc;

use super::{Backward, Op, Value, through};

/// Column `c · taps + t` of a row is column `c` of the row `t - taps / 2` further on, or zero where
/// that lies outside the sequence.
pub(crate) struct Unfold {
    /// An odd number.
    pub taps: usize,
    pub sequences: Arc<[Range<usize>]>,
}

impl Unfold {
    pub(super) fn neighbour(&self, row: usize, tap: usize) -> Option<usize> {
        let sequence = &self.sequences[self.sequences.partition_point(|rows| rows.end <= row)];
        (row + tap).checked_sub(self.taps / 2).filter(|other| sequence.contains(other))
    }
}

impl Op for Unfold {
    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        let (taps, cols) = (self.taps, x.data.cols());
        let mut y = x.data.pool().zeros(x.data.rows(), cols * taps);
        y.for_each_row(|i, y| {
            for tap in 0..taps {
                let Some(other) = self.neighbour(i, tap) else { continue };
                y[tap..].iter_mut().step_by(taps).zip(x.data.row(other)).for_each(|(y, x)| *y = *x);
            }
        });
        let backward = through(needs_dx, move |dy| {
            let mut dx = dy.pool().zeros(dy.rows(), cols);
            dx.for_each_row(|i, dx| {
                for tap in 0..taps {
                    let Some(other) = self.neighbour(i, taps - 1 - tap) else { continue };
                    dx.iter_mut()
                        .zip(dy.row(other)[tap..].iter().step_by(taps))
                        .for_each(|(dx, dy)| *dx += dy);
                }
            });
            dx
        });
        (y.into(), backward)
    }
}
