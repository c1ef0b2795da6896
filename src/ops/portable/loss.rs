//! The head and the cross-entropy, a few rows at a time.

use std::sync::Arc;

use candle_core::DType::F32;
use candle_core::{Result, Tensor};

use super::{Backward, Context, Held, Outcome, Portable, backward};
use crate::kernels::even_spans;
use crate::ops::{CrossEntropy, Gradients, Op, Total, projections};

/// The backward pass of a loss whose gradients, `own` and `dx`, have been taken already.
fn scaling(mut own: Gradients, trainable: Vec<Tensor>, dx: Option<Tensor>) -> Option<Backward> {
    backward(dx.is_some() || !trainable.is_empty(), move |dy, gradients| {
        let factor = dy.flatten_all()?.narrow(0, 0, 1)?;
        for tensor in &trainable {
            if let Some(part) = own.remove_tensor(tensor)? {
                gradients.add_with(tensor, || part.broadcast_mul(&factor))?;
            }
        }
        dx.map(|dx| dx.to_dtype(F32)?.broadcast_mul(&factor)?.to_dtype(dx.dtype())).transpose()
    })
}

impl Portable for CrossEntropy {
    fn portable(self: Arc<Self>, x: Held, needs_dx: bool, on: &Context) -> Result<Outcome> {
        let (x, targets) = (x.tensor, on.indices(&self.targets)?);
        let (mut scores, mut dx, mut own) = (Vec::new(), Vec::new(), Gradients::default());
        let size = (4 * on.backend.chunk() / self.head.weight.shape().0).max(16);
        for rows in even_spans(self.targets.len(), size) {
            let chunk = |all: &Tensor| all.narrow(0, rows.start, rows.len());
            let head = projections(vec![self.head.rows(rows.clone())]);
            let (logits, step) = head.portable(chunk(&x)?.into(), needs_dx, &on.precise())?;
            let wanted = step.is_some().then(|| on.dtype());
            let (part, dlogits) = on.engine().score(&logits.tensor, &chunk(&targets)?, wanted)?;
            drop(logits);
            scores.push(part);
            if let Some((step, dlogits)) = step.zip(dlogits) {
                dx.extend(step(dlogits, &mut own)?);
            }
        }
        let dx = needs_dx.then(|| Tensor::cat(&dx, 0)).transpose()?;
        Ok((Tensor::cat(&scores, 0)?.sum_keepdim(0)?.into(), scaling(own, self.trainable(), dx)))
    }
}

impl Portable for Total {
    fn portable(self: Arc<Self>, x: Held, _: bool, on: &Context) -> Result<Outcome> {
        if let [only] = &self.0[..] {
            return only.clone().portable(x, false, on);
        }
        let (mut scores, mut own) = (Vec::new(), Gradients::default());
        let seed = Tensor::new(&[[1_f32, 0.0]], on.backend.device())?;
        for part in &self.0 {
            let (score, step) =
                part.clone().portable(x.clone(), false, &Context::new(&on.backend))?;
            scores.push(score.tensor);
            step.map(|step| step(seed.clone(), &mut own)).transpose()?;
        }
        Ok((Tensor::cat(&scores, 0)?.sum_keepdim(0)?.into(), scaling(own, self.trainable(), None)))
    }
}
