//! Attention from `[q | k | v]`, within each sequence of a batch.

use std::ops::Range;
use std::sync::Arc;

use candle_core::Tensor;

use super::op::{AnyOp, Context, Op, Output, Value, run};
use crate::engine::kernels::attention::Heads;
use crate::engine::kernels::relative::Distances;
use crate::engine::{AttentionCall, KvCache, Mask};

/// It keeps its input. The backward pass computes the scores again.
pub(crate) struct Attention {
    pub heads: Heads,
    /// The rows of each sequence, in order and covering the input.
    pub sequences: Arc<[Range<usize>]>,
    pub dropout: Option<Mask>,
    /// For generation, one for each sequence: the input is then their newest tokens, and there is no
    /// backward pass.
    pub caches: Vec<Arc<KvCache>>,
    pub positions: Option<Positions>,
    /// gpt-oss's, one for each head, or none. They are frozen.
    pub sinks: Arc<[f32]>,
}

/// For DeBERTa's attention, whose scores also depend on how far apart two tokens are.
pub(crate) struct Positions {
    /// Ignores its input, and gives a row `[queries | keys]` for each bucket of distances.
    pub table: AnyOp,
    pub distances: Arc<Distances>,
}

impl Attention {
    pub fn new(heads: Heads, sequences: Arc<[Range<usize>]>) -> Self {
        let (caches, sinks) = Default::default();
        Self { heads, sequences, dropout: None, caches, positions: None, sinks }
    }
}

impl Op for Attention {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        assert!(self.caches.is_empty() || (!needs_dx && self.caches.len() == self.sequences.len()));
        let (mut relative, mut table_backward) = (None, None);
        if let Some(Positions { table, distances }) = &self.positions {
            let (table, backward) = table.clone().forward(x.clone(), false, cx)?;
            (relative, table_backward) = (Some((table.data, distances.clone())), backward);
        }
        let call = AttentionCall {
            heads: self.heads,
            sequences: self.sequences.clone(),
            dropout: self.dropout.clone(),
            caches: self.caches.clone(),
            relative,
            needs_dtable: table_backward.is_some(),
            sinks: self.sinks.clone(),
        };
        let (y, saved) = cx.engine.attention(&x.data, &call)?;
        let backward = cx.backward(needs_dx || call.needs_dtable, move |engine, dy, gradients| {
            let (dx, dtable) = engine.attention_backward(x.data, &dy, &call, saved)?;
            if let Some(dtable) = dtable {
                run(table_backward, dtable, gradients)?;
            }
            Ok(needs_dx.then_some(dx))
        });
        Ok((y.into(), backward))
    }

    fn trainable(&self) -> Vec<Tensor> {
        self.positions.iter().flat_map(|positions| positions.table.trainable()).collect()
    }
}
