//! Ops that only move values about.

use std::ops::Range;
use std::sync::Arc;

use super::op::{AnyOp, Context, Op, Output, Value, run};
use crate::engine::Unfold;

/// Picks rows of the input.
pub(crate) struct Rows(pub Vec<u32>);

impl Op for Rows {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let (y, [len, _]) = (cx.engine.select_rows(&x.data, &self.0)?, x.data.shape());
        let backward =
            cx.through(needs_dx, move |engine, dy| engine.select_rows_backward(&dy, &self.0, len));
        Ok((y.into(), backward))
    }
}

/// For a batch whose sequences begin alike, and that has one row for the tokens that they share.
pub(crate) struct Prefixes {
    /// The row of each token of the whole sequences, laid end to end.
    pub whole: Vec<u32>,
    /// For each row, its first place there.
    pub own: Vec<u32>,
    /// For each sequence, how many of its tokens an earlier one has too.
    pub shared: Arc<[usize]>,
}

/// Picks runs of the input's columns, and lays them side by side.
pub(crate) fn columns(runs: impl IntoIterator<Item = Range<usize>>) -> AnyOp {
    Arc::new(Columns(runs.into_iter().collect()))
}

struct Columns(Vec<Range<usize>>);

impl Op for Columns {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let (y, [_, len]) = (cx.engine.select_columns(&x.data, &self.0)?, x.data.shape());
        let backward = cx
            .through(needs_dx, move |engine, dy| engine.select_columns_backward(&dy, &self.0, len));
        Ok((y.into(), backward))
    }
}

/// Runs `op` on each head within `cols`, as Qwen3 norms its queries and keys. Other columns stay.
pub(crate) struct PerHead {
    pub op: AnyOp,
    pub cols: Range<usize>,
    pub head_dim: usize,
}

impl Op for PerHead {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let (cols, head_dim) = (self.cols.clone(), self.head_dim);
        let heads = cx.engine.split_heads(&x.data, cols.clone(), head_dim)?;
        let (heads, inner) = self.op.clone().forward(heads.into(), needs_dx, cx)?;
        let y = cx.engine.merge_heads(x.data, cols.clone(), &heads.data)?;
        let backward = cx.backward(inner.is_some(), move |engine, dy, gradients| {
            let heads = run(inner, engine.split_heads(&dy, cols.clone(), head_dim)?, gradients)?;
            heads.map(|heads| engine.merge_heads(dy, cols, &heads)).transpose()
        });
        Ok((y.into(), backward))
    }

    fn parts(&self) -> &[AnyOp] {
        std::slice::from_ref(&self.op)
    }
}

impl Op for Unfold {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let y = cx.engine.unfold(&x.data, &self)?;
        Ok((y.into(), cx.through(needs_dx, move |engine, dy| engine.unfold_backward(&dy, &self))))
    }
}
