//! The head and the cross-entropy in one op, so that the logits never exist whole.

use std::sync::Arc;

use candle_core::Tensor;

use super::{AnyOp, Backward, Gradients, Op, Projection, Value, projections};
use crate::kernels::{Buffer, View, even_spans, parallel, vector};

/// Maps hidden rows to `[[summed loss, right guesses]]`.
pub(crate) struct CrossEntropy {
    pub head: Projection,
    /// One per row, each a row of the head.
    pub targets: Vec<u32>,
    /// Whether memory counts for more than speed.
    pub frugal: bool,
}

impl CrossEntropy {
    /// The rows that go through a head of this size at once. Each chunk unpacks the whole head
    /// again, which costs about as much as ten rows; its logits are kept near 64 MiB, or to 16 MiB.
    pub fn chunk_rows(vocabulary: usize, frugal: bool) -> usize {
        ((if frugal { 4 << 20 } else { 16 << 20 }) / vocabulary).clamp(64, 256)
    }
}

/// Replaces each row of logits by its gradient. Returns each row's loss, and whether its largest
/// logit was the target's.
fn score(logits: &mut Buffer, targets: &[u32]) -> Vec<(f32, bool)> {
    let cols = logits.cols();
    let rows = (1_usize << 14).div_ceil(cols);
    let score = |(row, &target): (&mut [f32], &u32)| {
        let target = target as usize;
        let (logit, right) = (row[target], vector::argmax(row) == target);
        let (largest, sum) = vector::softmax(row, 1.0);
        row[target] -= 1.0;
        (largest - logit + sum.ln() as f32, right)
    };
    let tasks = logits.chunks_mut(rows * cols).zip(targets.chunks(rows));
    parallel::map(tasks, |(logits, targets)| {
        Vec::from_iter(logits.chunks_mut(cols).zip(targets).map(score))
    })
    .concat()
}

impl Op for CrossEntropy {
    /// Takes each chunk's gradients at once, while its logits are there; the backward pass only
    /// scales them.
    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        let (x, pool) = (&x.data, x.data.pool());
        let mut dx = needs_dx.then(|| x.with_cols(x.cols()));
        let mut own = Gradients::default();
        let (mut loss, mut right) = (0.0, 0_usize);
        // The gradient of a trained head is a sum over the chunks, whose bits must not change.
        let frugal = self.frugal && self.trainable().is_empty();
        for rows in even_spans(x.rows(), Self::chunk_rows(self.head.weight.shape().0, frugal)) {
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

        (y.into(), scaling(own, self.trainable(), dx))
    }

    fn trainable(&self) -> Vec<Tensor> {
        projections(vec![self.head.clone()]).trainable()
    }
}

/// The backward pass of a loss whose gradients, `own` and `dx`, have been taken already.
fn scaling(mut own: Gradients, trainable: Vec<Tensor>, dx: Option<Buffer>) -> Option<Backward> {
    (dx.is_some() || !trainable.is_empty()).then(|| -> Backward {
        Box::new(move |dy, gradients| {
            for tensor in &trainable {
                let Some(mut part) = own.remove(tensor) else { continue };
                if dy[0] != 1.0 {
                    vector::scale(&mut part, dy[0]);
                }
                gradients.add(tensor, part);
            }
            let mut dx = dx?;
            dx.scale(dy[0]);
            Some(Arc::new(dx))
        })
    })
}

/// The sum of the scores of one model on several parts of a batch. Each part ignores its input and
/// ends in a [`CrossEntropy`].
pub(crate) struct Total(pub Vec<AnyOp>);

impl Op for Total {
    /// Takes each part's gradients at once, so that only one part's activations exist at a time.
    fn fused(self: Arc<Self>, x: Value, _: bool) -> (Value, Option<Backward>) {
        let (mut total, mut own) = (x.data.pool().zeros(1, 2), Gradients::default());
        let seed = Arc::new(x.data.pool().copy(View::new(&[1.0, 0.0], 1, 2)));
        for part in &self.0 {
            let (scores, backward) = part.clone().fused(x.clone(), false);
            total.add(&scores.data);
            if let Some(backward) = backward {
                backward(seed.clone(), &mut own);
            }
        }
        (total.into(), scaling(own, self.trainable(), None))
    }

    /// All parts have the same.
    fn trainable(&self) -> Vec<Tensor> {
        self.0.first().map_or_else(Vec::new, |part| part.trainable())
    }
}
