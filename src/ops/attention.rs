//! Attention from `[q | k | v]`, within each sequence of a batch.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::op::{AnyOp, Context, Op, Output, Value, run};
use super::rows::Prefixes;
use crate::engine::kernels::attention::{DistanceBias, Heads};
use crate::engine::kernels::relative::Distances;
use crate::engine::{Array, AttentionCall, Engine, KvCache, Mask};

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
    pub bias: Option<Arc<DistanceBias>>,
    /// gpt-oss's, one for each head, or none. They are frozen.
    pub sinks: Arc<[f32]>,
    /// With these, the `sequences` are ranges of their [whole](Prefixes::whole) rows.
    pub prefixes: Option<Arc<Prefixes>>,
}

/// For DeBERTa's attention, whose scores also depend on how far apart two tokens are.
pub(crate) struct Positions {
    /// Ignores its input, and gives a row `[queries | keys]` for each bucket of distances.
    pub table: AnyOp,
    pub distances: Arc<Distances>,
}

impl Attention {
    pub fn new(heads: Heads, sequences: Arc<[Range<usize>]>) -> Self {
        let (dropout, caches, positions, bias, sinks, prefixes) = Default::default();
        Self { heads, sequences, dropout, caches, positions, bias, sinks, prefixes }
    }

    fn whole(&self, engine: &dyn Engine, x: Array) -> Result<Array> {
        let Some(prefixes) = &self.prefixes else { return Ok(x) };
        engine.select_rows(&x, &prefixes.whole)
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
            bias: self.bias.clone(),
            sinks: self.sinks.clone(),
            unasked: self.prefixes.as_ref().map(|it| it.shared.clone()).unwrap_or_default(),
        };
        let (mut y, saved) =
            cx.engine.attention(&self.whole(&*cx.engine, x.data.clone())?, &call)?;
        if let Some(prefixes) = &self.prefixes {
            y = cx.engine.select_rows(&y, &prefixes.own)?;
        }
        let is_needed = needs_dx || call.needs_dtable;
        let backward = cx.backward(is_needed, move |engine, mut dy, gradients| {
            if let Some(Prefixes { whole, own, .. }) = self.prefixes.as_deref() {
                dy = engine.select_rows_backward(&dy, own, whole.len())?;
            }
            let (mut dx, dtable) =
                engine.attention_backward(self.whole(engine, x.data)?, &dy, &call, saved)?;
            if let Some(Prefixes { whole, own, .. }) = self.prefixes.as_deref() {
                dx = engine.select_rows_backward(&dx, whole, own.len())?;
            }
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
