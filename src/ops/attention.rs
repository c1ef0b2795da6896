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
pub(crate) struct KvCache(Arc<Mutex<Vec<f32>>>);

impl KvCache {
    /// Appends `new`, and hands all rows to `then`.
    fn extend<T>(&self, new: View<'_>, then: impl FnOnce(View<'_>) -> T) -> T {
        let mut rows = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        (0..new.rows()).for_each(|i| rows.extend_from_slice(new.row(i)));
        then(View::new(&rows, rows.len() / new.cols(), new.cols()))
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

    /// What the distances add to one head's `scores`.
    fn portable_terms(
        &self,
        mut scores: Tensor,
        [q, k]: [&Tensor; 2],
        table: Option<&Tensor>,
        head: usize,
    ) -> Result<Tensor> {
        let Some((Positions { distances, .. }, table)) = self.positions.as_ref().zip(table) else {
            return Ok(scores);
        };
        let len = q.dim(0)?;
        let rows = (0..len * len).map(|at| distances.window(len)[len - 1 + at / len - at % len]);
        let rows = Tensor::from_iter(rows, q.device())?.reshape((len, len))?;
        let vectors =
            |cols: Range<usize>| table.narrow(1, cols.start, cols.len())?.t()?.contiguous();
        let [queries, keys] = distances.columns(head, self.heads.size, self.heads.width());
        if let Some(cols) = queries {
            scores = (scores
                + k.matmul(&vectors(cols)?)?
                    .gather(&rows.t()?.contiguous()?, 1)?
                    .t()?
                    .contiguous()?)?;
        }
        if let Some(cols) = keys {
            scores = (scores + q.matmul(&vectors(cols)?)?.gather(&rows, 1)?)?;
        }
        Ok(scores)
    }

    fn portable_sequence(
        &self,
        x: &Tensor,
        first_token: usize,
        table: Option<&Tensor>,
    ) -> Result<Tensor> {
        let Heads { queries, shared, size, scale, reach } = self.heads;
        let (rows, device) = (x.dim(0)?, x.device());
        let mut kv = x.narrow(1, self.heads.width(), 2 * self.heads.shared_width())?;
        if let Some(cache) = &self.cache {
            let (new, cols) = (kv.flatten_all()?.to_vec1()?, kv.dim(1)?);
            kv = cache.extend(View::new(&new, rows, cols), |all| {
                let values = (0..all.rows()).flat_map(|i| all.row(i)).copied().collect();
                Tensor::from_vec(values, (all.rows(), cols), device)
            })?;
        }
        let keys = kv.dim(0)?;
        let hidden = (0..rows * keys).map(|at| {
            let seen = reach.seen(keys - rows + at / keys, keys);
            if seen.contains(&(at % keys)) { 0.0 } else { f32::NEG_INFINITY }
        });
        let hidden = Tensor::from_vec(hidden.collect(), (rows, keys), device)?;

        let outputs = (0..queries).map(|index| {
            let head = |of: &Tensor, index: usize| of.narrow(1, index * size, size)?.contiguous();
            let group = index / (queries / shared);
            let (q, k) = (head(x, index)?, head(&kv, group)?);
            let scores = self.portable_terms(q.matmul(&k.t()?)?, [&q, &k], table, index)?;
            let scores = ((scores * f64::from(scale))? + &hidden)?;
            let weights = scores.broadcast_sub(&scores.max_keepdim(1)?.detach())?.exp()?;
            let mut weights = weights.broadcast_div(&weights.sum_keepdim(1)?)?;
            if let Some(mask) = &self.dropout {
                weights = mask.apply_portable(&weights, first_token, index)?;
            }
            weights.matmul(&head(&kv, shared + group)?)
        });
        Tensor::cat(&outputs.collect::<Result<Vec<_>>>()?, 1)
    }
}

impl Op for Attention {
    fn portable(&self, x: &Tensor) -> Result<Tensor> {
        let table =
            self.positions.as_ref().map(|positions| positions.table.portable(x)).transpose()?;
        let outputs = self.sequences.iter().map(|rows| {
            self.portable_sequence(
                &x.narrow(0, rows.start, rows.len())?,
                rows.start,
                table.as_ref(),
            )
        });
        Tensor::cat(&outputs.collect::<Result<Vec<_>>>()?, 0)
    }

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
