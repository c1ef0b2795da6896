//! Causal attention from `[q | k | v]`, within each sequence of a batch.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{Result, Tensor};

use super::{Backward, Mask, Op, Value, through};
use crate::kernels::View;
use crate::kernels::attention::Heads;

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
}

impl Attention {
    fn drop_out(&self, token: usize, head: usize, weights: &mut [f32]) {
        if let Some(mask) = &self.dropout {
            mask.apply_row(token, head, weights);
        }
    }

    fn portable_sequence(&self, x: &Tensor, first_token: usize) -> Result<Tensor> {
        let Heads { queries, shared, size, scale } = self.heads;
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
        let future = (0..rows * keys)
            .map(|at| if at % keys > keys - rows + at / keys { f32::NEG_INFINITY } else { 0.0 });
        let future = Tensor::from_vec(future.collect(), (rows, keys), device)?;

        let outputs = (0..queries).map(|index| {
            let head = |of: &Tensor, index: usize| of.narrow(1, index * size, size)?.contiguous();
            let group = index / (queries / shared);
            let scores =
                ((head(x, index)?.matmul(&head(&kv, group)?.t()?)? * f64::from(scale))? + &future)?;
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
        let outputs = self
            .sequences
            .iter()
            .map(|rows| self.portable_sequence(&x.narrow(0, rows.start, rows.len())?, rows.start));
        Tensor::cat(&outputs.collect::<Result<Vec<_>>>()?, 0)
    }

    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        let attend = |past: Option<View<'_>>| {
            self.heads.forward(&x.data, &self.sequences, past, &|token, head, weights| {
                self.drop_out(token, head, weights)
            })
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
        let backward = through(needs_dx, move |dy| {
            let mut dx = x.into_owned();
            self.heads.backward(&mut dx, &self.sequences, &dy, &|token, head, weights| {
                self.drop_out(token, head, weights)
            });
            dx
        });
        (y.into(), backward)
    }
}
