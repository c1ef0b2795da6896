//! The head and the softmax in one op, a few rows at a time, so that the logits never exist whole.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor};

use super::linear::{Projection, projections};
use super::op::{AnyOp, Backward, Context, Op, Output, Value, run};
use super::pointwise::softcapped;
use crate::engine::kernels::even_spans;
use crate::engine::{Array, Gradients, LinearLayer};

/// Maps hidden rows to `[[summed loss, right guesses]]`.
pub(crate) struct CrossEntropy {
    pub head: Projection,
    /// One per row, each a row of the head.
    pub targets: Vec<u32>,
    /// Whether memory counts for more than speed.
    pub low_memory: bool,
    /// The cap on the logits.
    pub softcap: Option<f32>,
}

/// Which gradients to take while a chunk's logits are there.
struct Wanted<'a> {
    needs_dx: bool,
    /// A factor on each row's loss.
    weights: Option<&'a Array>,
    gradients: &'a mut Gradients,
}

impl CrossEntropy {
    /// The rows that go through a head of this size at once. Each chunk unpacks the whole head
    /// again, which costs about as much as ten rows; its logits are kept near 64 MiB, or to 16 MiB.
    pub fn chunk_rows(vocabulary: usize, low_memory: bool) -> usize {
        ((if low_memory { 4 << 20 } else { 16 << 20 }) / vocabulary).clamp(64, 256)
    }

    /// `[loss, whether the guess is right]` for each row, and the gradient of `x` if it is wanted.
    fn scores(
        &self,
        x: Array,
        mut wanted: Option<Wanted<'_>>,
        cx: &Context,
    ) -> Result<(Array, Option<Array>)> {
        let (engine, vocabulary) = (&cx.engine, self.head.layer.weight.shape().0);
        let size = match engine.logits_at_once() {
            Some(logits) => (logits / vocabulary).max(16),
            // The gradient of a trained head is a sum over the chunks, whose bits must not change.
            None => Self::chunk_rows(vocabulary, self.low_memory && self.trainable().is_empty()),
        };
        // That leaves room for the gradient of the logits in integers.
        let size = if cx.backend.takes_integers() { size / 2 } else { size };
        let spans = Vec::from_iter(even_spans(self.targets.len(), size));
        let chunks = spans.iter().map(|rows| engine.narrow(&x, 0, rows.clone()));
        let chunks = chunks.collect::<Result<Vec<_>>>()?;
        drop(x); // which makes room for the parts of its gradient
        let needs_dx = wanted.as_ref().is_some_and(|wanted| wanted.needs_dx);
        let (targets, mut scores, mut dx) = (Arc::from(&self.targets[..]), Vec::new(), Vec::new());
        for (rows, chunk) in spans.into_iter().zip(chunks) {
            let head = softcapped(projections(vec![self.head.rows(rows.clone())]), self.softcap);
            let (logits, backward) = head.forward(chunk.into(), needs_dx, &cx.precise())?;
            let grad = wanted.is_some() && backward.is_some();
            let (part, dlogits) =
                engine.cross_entropy(logits.data, (&targets, rows.clone()), grad)?;
            scores.push(part);
            let Some((mut dlogits, wanted)) = dlogits.zip(wanted.as_mut()) else { continue };
            if let Some(weights) = wanted.weights {
                dlogits = engine.scale_rows(dlogits, &engine.narrow(weights, 0, rows)?)?;
            }
            dx.extend(run(backward, dlogits, wanted.gradients)?);
        }
        Ok((engine.cat(scores, 0)?, needs_dx.then(|| engine.cat(dx, 0)).transpose()?))
    }
}

impl Op for CrossEntropy {
    /// Takes the gradients at once; the backward pass only scales them.
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let mut own = Gradients::default();
        let wanted = Wanted { needs_dx, weights: None, gradients: &mut own };
        let (scores, dx) = self.scores(x.data, Some(wanted), cx)?;
        Ok((cx.engine.sum_rows(&scores)?.into(), scaling(&*self, own, dx, cx)))
    }

    fn trainable(&self) -> Vec<Tensor> {
        projections(vec![self.head.clone()]).trainable()
    }
}

/// The backward pass of a `loss` whose gradients, `own` and `dx`, have been taken already.
fn scaling(loss: &dyn Op, own: Gradients, dx: Option<Array>, cx: &Context) -> Backward {
    cx.backward(dx.is_some() || !loss.trainable().is_empty(), |engine, dy, gradients| {
        engine.add_grads(own, &dy, gradients)?;
        dx.map(|dx| engine.scale_rows(dx, &dy)).transpose()
    })
}

/// Maps hidden rows to `[rows, 1]`: the log-probability that the head gives each row's target.
pub(crate) struct LogProbs(pub CrossEntropy);

impl Op for LogProbs {
    /// Under a frozen head, each row's gradient is taken at once and scaled later. The gradient of
    /// a trained head mixes the rows, so there the backward pass computes the logits again.
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let kept = (!self.trainable().is_empty()).then(|| x.clone().keep());
        let wanted = Wanted { needs_dx, weights: None, gradients: &mut Gradients::default() };
        let (scores, dx) = self.0.scores(x.data, kept.is_none().then_some(wanted), cx)?;
        let (y, again) = (cx.engine.scale(cx.engine.narrow(&scores, 1, 0..1)?, -1.0)?, cx.clone());
        let backward = cx.backward(needs_dx || kept.is_some(), move |engine, dy, gradients| {
            let weights = engine.scale(dy, -1.0)?;
            let Some(x) = kept else {
                return dx.map(|dx| engine.scale_rows(dx, &weights)).transpose();
            };
            let wanted = Wanted { needs_dx, weights: Some(&weights), gradients };
            Ok(self.0.scores(x()?, Some(wanted), &again)?.1)
        });
        Ok((y.into(), backward))
    }

    fn trainable(&self) -> Vec<Tensor> {
        self.0.trainable()
    }
}

/// Gives `[[loss, 0]]`, for a loss that the host makes of an op's few outputs, such as log-probabilities.
pub(crate) struct Criterion<F> {
    pub op: AnyOp,
    /// Gives the loss, and its slope in each output.
    pub loss: F,
}

impl<F: Fn(Vec<f32>) -> (f64, Vec<f32>) + Send + Sync> Op for Criterion<F> {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let (outputs, inner) = self.op.clone().forward(x, needs_dx, cx)?;
        let outputs = outputs.data.into_tensor()?;
        let (loss, slopes) = (self.loss)(outputs.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?);
        let (device, shape, dtype) =
            (cx.backend.device().clone(), outputs.shape().clone(), outputs.dtype());
        let y = cx.engine.import(&Tensor::new(&[[loss as f32, 0.0]], &device)?);
        let backward = cx.backward(inner.is_some(), move |engine, dy, gradients| {
            let slopes = engine.import(&Tensor::from_vec(slopes, shape, &device)?.to_dtype(dtype)?);
            run(inner, engine.scale_rows(slopes, &dy)?, gradients)
        });
        Ok((y.into(), backward))
    }

    fn parts(&self) -> &[AnyOp] {
        std::slice::from_ref(&self.op)
    }
}

/// The sum of the scores of one model on several parts of a batch. Each part ignores its input and
/// ends in a [`CrossEntropy`] or a [`Criterion`].
pub(crate) struct Total(pub Vec<AnyOp>);

impl Op for Total {
    /// Takes each part's gradients at once, so that only one part's activations exist at a time.
    fn forward(self: Arc<Self>, x: Value, _: bool, cx: &Context) -> Output {
        if self.0.len() == 1 && cx.engine.is_launch_bound() {
            // That saves scaling each gradient.
            return self.0[0].clone().forward(x, false, cx);
        }
        let seed = cx.engine.import(&Tensor::new(&[[1_f32, 0.0]], cx.backend.device())?);
        let (mut total, mut own) = (cx.engine.scale(seed.clone(), 0.0)?, Gradients::default());
        for part in &self.0 {
            // An engine of its own, which takes what it has uploaded for the part with it.
            let cx = Context::of(&**part, &cx.backend, &cx.pool)?;
            let (scores, backward) = part.clone().forward(x.clone(), false, &cx)?;
            total = cx.engine.add(total, &scores.data)?;
            run(backward, seed.clone(), &mut own)?;
        }
        Ok((total.into(), scaling(&*self, own, None, cx)))
    }

    /// All parts have the same.
    fn trainable(&self) -> Vec<Tensor> {
        self.0.first().map_or_else(Vec::new, |part| part.trainable())
    }

    fn linear_calls(&self) -> Vec<&[LinearLayer]> {
        if let [only] = &self.0[..] { only.linear_calls() } else { Vec::new() }
    }
}
