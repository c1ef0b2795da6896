//! The head and the cross-entropy in one op, so that the logits never exist whole.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor};
use rayon::prelude::*;

use super::{Backward, Gradients, Op, Projection, Value, projections};
use crate::kernels::{Buffer, even_spans, vector};

/// Maps hidden rows to `[[summed loss, right guesses]]`.
pub(crate) struct CrossEntropy {
    pub head: Projection,
    /// One per row, each a row of the head.
    pub targets: Vec<u32>,
}

impl CrossEntropy {
    /// The rows that go through the head at once. Each chunk unpacks the whole head again, which
    /// costs about as much as ten rows; a chunk of a very large vocabulary is kept near 64 MiB.
    fn chunk_rows(&self) -> usize {
        ((16 << 20) / self.head.weight.shape().0).clamp(64, 256)
    }
}

/// Replaces each row of logits by its gradient. Returns each row's loss, and whether its largest
/// logit was the target's.
fn score(logits: &mut Buffer, targets: &[u32]) -> Vec<(f32, bool)> {
    let cols = logits.cols();
    let rows = logits.par_chunks_mut(cols).zip(targets);
    rows.map(|(row, &target)| {
        let target = target as usize;
        let (logit, right) = (row[target], vector::argmax(row) == target);
        let (largest, log_sum) = vector::softmax(row, 1.0);
        row[target] -= 1.0;
        (largest - logit + log_sum, right)
    })
    .collect()
}

/// The cross-entropy of each row, `[rows, 1]`, for `targets` of that shape.
pub(crate) fn row_losses(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    let shifted = logits.broadcast_sub(&logits.max_keepdim(1)?.detach())?;
    shifted.exp()?.sum_keepdim(1)?.log()? - shifted.gather(targets, 1)?
}

impl Op for CrossEntropy {
    fn portable(&self, x: &Tensor) -> Result<Tensor> {
        let logits = projections(vec![self.head.clone()]).portable(x)?;
        let targets = Tensor::new(self.targets.as_slice(), x.device())?.unsqueeze(1)?;
        let losses = row_losses(&logits, &targets)?;
        let right = logits.detach().argmax_keepdim(1)?.eq(&targets)?.to_dtype(DType::F32)?;
        Tensor::cat(&[losses, right], 1)?.sum_keepdim(0)
    }

    /// Takes each chunk's gradients at once, while its logits are there; the backward pass only
    /// scales them.
    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        let (x, pool) = (&x.data, x.data.pool());
        let mut dx = needs_dx.then(|| x.with_cols(x.cols()));
        let mut own = Gradients::default();
        let (mut loss, mut right) = (0.0, 0_usize);
        for rows in even_spans(x.rows(), self.chunk_rows()) {
            let head = projections(vec![self.head.rows(rows.clone())]);
            let chunk = pool.copy(x.view().block(rows.clone(), 0..x.cols()));
            let (logits, backward) = head.fused(chunk.into(), needs_dx);
            let mut logits = logits.into_owned();
            for (row_loss, row_right) in score(&mut logits, &self.targets[rows.clone()]) {
                loss += f64::from(row_loss);
                right += usize::from(row_right);
            }
            let part = backward.and_then(|backward| backward(Arc::new(logits), &mut own));
            if let Some((dx, part)) = dx.as_mut().zip(part) {
                dx[rows.start * x.cols()..][..part.len()].copy_from_slice(&part);
            }
        }
        let mut y = pool.take(1, 2);
        y.copy_from_slice(&[loss as f32, right as f32]);

        let trainable = self.trainable();
        if !needs_dx && trainable.is_empty() {
            return (y.into(), None);
        }
        let backward: Backward = Box::new(move |dy, gradients| {
            for tensor in &trainable {
                let Some(mut part) = own.0.remove(&tensor.id()) else { continue };
                vector::scale(&mut part, dy[0]);
                gradients.add(tensor, part);
            }
            let mut dx = dx?;
            dx.scale(dy[0]);
            Some(Arc::new(dx))
        });
        (y.into(), Some(backward))
    }

    fn trainable(&self) -> Vec<Tensor> {
        projections(vec![self.head.clone()]).trainable()
    }
}
