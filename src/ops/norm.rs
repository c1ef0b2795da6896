//! Norms, alone and at the start of a residual branch. A norm keeps its input, not its output.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor};

use super::op::{AnyOp, Backward, Context, Op, Output, Value, run, tracked};
use crate::engine::kernels::norm::Normalizer;
use crate::engine::{Array, Engine, Gradients, Kept, Normalize, PointwiseBackward, Waiting};

/// The backward pass of a norm.
struct Way {
    norm: Arc<Normalize>,
    x: Kept,
    waiting: Waiting,
    needs_dx: bool,
}

impl Way {
    /// `skip` is added to the input's gradient.
    fn back(
        self,
        engine: &dyn Engine,
        (dy, skip): (Array, Option<&Array>),
        gradients: &mut Gradients,
    ) -> Result<Option<Array>> {
        let (Self { norm, waiting, needs_dx, .. }, x) = (&self, (self.x)()?);
        engine.bias_grad(&dy, norm.bias.as_ref(), gradients)?;
        engine.norm_grad(&x, &dy, norm, gradients)?;
        let call = PointwiseBackward { x, dy, waiting, gradients };
        needs_dx.then(|| engine.norm_backward(call, skip, norm)).transpose()
    }
}

impl Normalize {
    /// The output, and the way back if one is needed.
    fn apply(
        self: Arc<Self>,
        mut x: Value,
        needs_dx: bool,
        cx: &Context,
    ) -> Result<(Value, Option<Way>)> {
        let (norm, waiting) = (self.clone(), Waiting::default());
        let f = move |engine: &dyn Engine, x: &Array| engine.norm(x, &norm);
        let y = match x.normalized.take() {
            Some((norm, y)) if Arc::ptr_eq(&norm, &self) => y,
            _ => f(&*cx.engine, &x.data)?,
        };
        let (y, x) = cx.recomputed((x, y), needs_dx.then_some(&waiting), f);
        let is_needed = needs_dx || !self.trainable().is_empty();
        Ok((y, is_needed.then_some(Way { norm: self, x, waiting, needs_dx })))
    }
}

impl Op for Normalize {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let (y, way) = self.apply(x, needs_dx, cx)?;
        let backward =
            |way: Way| cx.backward(true, |engine, dy, to| way.back(engine, (dy, None), to));
        Ok((y, way.and_then(backward)))
    }

    fn trainable(&self) -> Vec<Tensor> {
        tracked([&self.weight].into_iter().chain(&self.bias))
    }
}

/// An RMS norm without weights, by its epsilon.
pub(crate) struct Unweighted(pub f32);

impl Op for Unweighted {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let weight = Tensor::ones(x.data.shape()[1], DType::F32, cx.backend.device())?;
        let normalizer = Normalizer { centered: false, epsilon: self.0 };
        Arc::new(Normalize { normalizer, weight, bias: None, is_zero_centered: false })
            .forward(x, needs_dx, cx)
    }
}

/// `x + branch(norm(x))`. As one op, it lets an engine do each addition within a norm's kernel.
pub(crate) struct PreNorm {
    pub norm: Arc<Normalize>,
    pub branch: AnyOp,
    /// The norm that the output goes to next, if that is known. It changes no result.
    pub next: Option<Arc<Normalize>>,
}

/// Back through a branch, and then through its norm if that has a way.
fn backward(branch: Backward, norm: Option<Way>, cx: &Context) -> Backward {
    cx.backward(branch.is_some(), |engine, dy, gradients| {
        match (run(branch, dy.clone(), gradients)?, norm) {
            (Some(inner), Some(norm)) => norm.back(engine, (inner, Some(&dy)), gradients),
            (_, norm) => Ok(norm.is_some_and(|norm| norm.needs_dx).then_some(dy)),
        }
    })
}

impl Op for PreNorm {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let skip = x.data.clone();
        let (y, norm) = self.norm.clone().apply(x, needs_dx, cx)?;
        let (y, branch) = self.branch.clone().forward(y, norm.is_some(), cx)?;
        let mut sum;
        if let Some(next) = &self.next {
            let [data, normalized] = cx.engine.add_and_norm(y.data, &skip, next)?;
            sum = Value::from(data);
            sum.normalized = Some((next.clone(), normalized));
        } else {
            sum = cx.engine.add(y.data, &skip)?.into();
        }
        Ok((sum, backward(branch, norm, cx)))
    }

    fn backward_only(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Result<Backward> {
        let (y, norm) = self.norm.clone().apply(x, needs_dx, cx)?;
        Ok(backward(self.branch.clone().backward_only(y, norm.is_some(), cx)?, norm, cx))
    }

    fn parts(&self) -> &[AnyOp] {
        std::slice::from_ref(&self.branch)
    }

    fn trainable(&self) -> Vec<Tensor> {
        [self.norm.trainable(), self.branch.trainable()].concat()
    }
}
