//! Attention from `[q | k | v]`, within each sequence of a batch.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{Result, Tensor};

use super::{AnyOp, Backward, Mask, Op, Value};
use crate::kernels::View;
use crate::kernels::attention::Heads;
use crate::kernels::relative::{Distances, Relative};

/// One layer's rows `[keys | values]` for the tokens so far of one sequence.
#[derive(Clone, Default)]
pub(crate) struct KvCache {
    rows: Arc<Mutex<Vec<f32>>>,
    /// For the portable form.
    placed: Arc<Mutex<Option<Tensor>>>,
}

impl KvCache {
    /// Appends `new`, and hands all rows to `then`.
    fn extend<T>(&self, new: View<'_>, then: impl FnOnce(View<'_>) -> T) -> T {
        let mut rows = self.rows.lock().unwrap_or_else(PoisonError::into_inner);
        (0..new.rows()).for_each(|i| rows.extend_from_slice(new.row(i)));
        then(View::new(&rows, rows.len() / new.cols(), new.cols()))
    }

    /// Appends `new`, and returns all rows.
    pub(super) fn extend_placed(&self, new: &Tensor) -> Result<Tensor> {
        let mut rows = self.placed.lock().unwrap_or_else(PoisonError::into_inner);
        let all = Tensor::cat(&Vec::from_iter(rows.iter().chain([&new.contiguous()?])), 0)?;
        Ok(rows.insert(all).clone())
    }
}

pub(crate) struct Attention {
    pub heads: Heads,
    /// The rows of each sequence, in order and covering the input.
    pub sequences: Arc<[Range<usize>]>,
    pub dropout: Option<Mask>,
    /// For generation: the input is one sequence's newest tokens, and there is no backward pass.
    pub cache: Option<KvCache>,
    pub positions: Option<Positions>,
}

/// For DeBERTa's attention, whose scores also depend on how far apart two tokens are.
pub(crate) struct Positions {
    /// From nothing to the table of [`Relative`].
    pub table: AnyOp,
    pub distances: Arc<Distances>,
}

impl Attention {
    fn drop_out(&self, token: usize, head: usize, weights: &mut [f32]) {
        if let Some(mask) = &self.dropout {
            mask.apply_row(token, head, weights);
        }
    }

    fn relative<'a>(&'a self, table: Option<&'a Value>) -> Option<Relative<'a>> {
        Some(Relative { table: table?.data.view(), distances: &self.positions.as_ref()?.distances })
    }
}

impl Op for Attention {
    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        let table = self
            .positions
            .as_ref()
            .map(|positions| positions.table.clone().fused(x.clone(), false));
        let (table, table_backward) =
            table.map_or((None, None), |(table, backward)| (Some(table), backward));
        let attend = |past: Option<View<'_>>| {
            let dropout = |token, head, weights: &mut [f32]| self.drop_out(token, head, weights);
            self.heads.forward(
                &x.data,
                &self.sequences,
                past,
                &dropout,
                self.relative(table.as_ref()),
            )
        };
        let y = match &self.cache {
            Some(cache) => {
                assert!(!needs_dx && self.sequences.len() == 1);
                cache.extend(x.data.view().columns(self.heads.key_values()), |past| {
                    attend(Some(past))
                })
            }
            None => attend(None),
        };
        if !needs_dx && table_backward.is_none() {
            return (y.into(), None);
        }
        let backward: Backward = Box::new(move |dy, gradients| {
            let mut dx = x.into_owned();
            let relative = self.relative(table.as_ref());
            let trained = relative.filter(|_| table_backward.is_some());
            let mut dtable =
                trained.map(|Relative { table, .. }| dy.pool().zeros(table.rows(), table.cols()));
            let dropout = |token, head, weights: &mut [f32]| self.drop_out(token, head, weights);
            self.heads.backward(&mut dx, &self.sequences, &dy, &dropout, relative, dtable.as_mut());
            if let Some((backward, dtable)) = table_backward.zip(dtable) {
                backward(Arc::new(dtable), gradients);
            }
            needs_dx.then(|| Arc::new(dx))
        });
        (y.into(), Some(backward))
    }

    fn trainable(&self) -> Vec<Tensor> {
        self.positions.iter().flat_map(|positions| positions.table.trainable()).collect()
    }
}
