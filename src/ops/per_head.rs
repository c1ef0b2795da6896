//! An op on single heads of `[q | k | v]`, as Qwen3 norms its queries and keys.

use std::ops::Range;
use std::sync::Arc;

use candle_core::Tensor;

use super::{AnyOp, Backward, Op, Value};
use crate::kernels::Buffer;

/// Runs `op` on each run of `size` values within `cols`, and leaves the other columns.
pub(crate) struct PerHead {
    pub op: AnyOp,
    pub cols: Range<usize>,
    pub size: usize,
}

impl PerHead {
    /// One row per token and head.
    fn heads(&self, x: &Buffer) -> Buffer {
        let count = self.cols.len() / self.size;
        let mut heads = x.pool().take(x.rows() * count, self.size);
        heads.for_each_row(|i, head| {
            let start = self.cols.start + i % count * self.size;
            head.copy_from_slice(&x.row(i / count)[start..start + self.size]);
        });
        heads
    }

    fn with_heads(&self, mut x: Buffer, heads: &Buffer) -> Buffer {
        let width = self.cols.len();
        x.for_each_row(|i, row| {
            row[self.cols.clone()].copy_from_slice(&heads[i * width..][..width])
        });
        x
    }
}

impl Op for PerHead {
    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        let (heads, inner) = self.op.clone().fused(self.heads(&x.data).into(), needs_dx);
        let y = self.with_heads(x.into_owned(), &heads.data);
        let backward = inner.map(|inner| -> Backward {
            Box::new(move |dy, gradients| {
                let heads = inner(Arc::new(self.heads(&dy)), gradients)?;
                Some(Arc::new(self.with_heads(Arc::unwrap_or_clone(dy), &heads)))
            })
        });
        (y.into(), backward)
    }

    fn trainable(&self) -> Vec<Tensor> {
        self.op.trainable()
    }
}
