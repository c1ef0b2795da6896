//! Ops that are made of other ops, or that only route values.

use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::{Backward, Context, Held, Outcome, Portable, backward, by_formula, plus, through};
use crate::ops::compose::{Beside, Chain, Checkpointed, Precise, Sum};
use crate::ops::{AnyOp, PerHead, Rows, Unfold};

fn forward(
    ops: &[AnyOp],
    mut x: Held,
    needs_dx: bool,
    on: &Context,
) -> Result<(Held, Vec<Backward>)> {
    let mut steps = Vec::new();
    for op in ops {
        let step;
        (x, step) = op.clone().portable(x, needs_dx || !steps.is_empty(), on)?;
        steps.extend(step);
    }
    Ok((x, steps))
}

fn in_reverse(steps: Vec<Backward>, needs_dx: bool) -> Option<Backward> {
    backward(needs_dx || !steps.is_empty(), |dy, gradients| {
        let back = |dy: Option<_>, step: Backward| dy.map_or(Ok(None), |dy| step(dy, gradients));
        steps.into_iter().rev().try_fold(Some(dy), back)
    })
}

/// For ops on one input. `part` takes an op's share of the gradient, by its index.
fn summed(
    steps: Vec<Option<Backward>>,
    part: impl Fn(usize, &Tensor) -> Result<Tensor> + Send + 'static,
) -> Option<Backward> {
    backward(steps.iter().any(Option::is_some), move |dy, gradients| {
        let mut sum = None;
        for (index, step) in steps.into_iter().enumerate() {
            let Some(step) = step else { continue };
            if let Some(dx) = step(part(index, &dy)?, gradients)? {
                sum = Some(sum.map_or(Ok(dx.clone()), |sum| plus(&sum, &dx))?);
            }
        }
        Ok(sum)
    })
}

impl Portable for Chain {
    fn portable(self: Arc<Self>, x: Held, needs_dx: bool, on: &Context) -> Result<Outcome> {
        let (y, steps) = forward(&self.0, x, needs_dx, on)?;
        Ok((y, in_reverse(steps, needs_dx)))
    }

    fn portable_backward(
        self: Arc<Self>,
        x: Held,
        needs_dx: bool,
        on: &Context,
    ) -> Result<Option<Backward>> {
        let (x, mut steps) = forward(&self.0[..self.0.len().saturating_sub(1)], x, needs_dx, on)?;
        if let Some(last) = self.0.last() {
            steps.extend(last.clone().portable_backward(x, needs_dx || !steps.is_empty(), on)?);
        }
        Ok(in_reverse(steps, needs_dx))
    }
}

impl Portable for Sum {
    fn portable(self: Arc<Self>, x: Held, needs_dx: bool, on: &Context) -> Result<Outcome> {
        let (y, first) = self.0.clone().portable(x.clone(), needs_dx, on)?;
        let (other, second) = self.1.clone().portable(x, needs_dx, on)?;
        Ok((
            plus(&y.tensor, &other.tensor)?.into(),
            summed(vec![first, second], |_, dy| Ok(dy.clone())),
        ))
    }

    fn portable_backward(
        self: Arc<Self>,
        x: Held,
        needs_dx: bool,
        on: &Context,
    ) -> Result<Option<Backward>> {
        let steps =
            [&self.0, &self.1].map(|op| op.clone().portable_backward(x.clone(), needs_dx, on));
        Ok(summed(steps.into_iter().collect::<Result<_>>()?, |_, dy| Ok(dy.clone())))
    }
}

impl Portable for Beside {
    fn portable(self: Arc<Self>, x: Held, needs_dx: bool, on: &Context) -> Result<Outcome> {
        let (mut parts, mut steps, mut ends) = (Vec::new(), Vec::new(), vec![0]);
        for op in &self.0 {
            let (part, step) = op.clone().portable(x.clone(), needs_dx, on)?;
            ends.push(ends[parts.len()] + part.tensor.dim(1)?);
            parts.push(part.tensor);
            steps.push(step);
        }
        let part =
            move |i: usize, dy: &Tensor| dy.narrow(1, ends[i], ends[i + 1] - ends[i])?.contiguous();
        Ok((Tensor::cat(&parts, 1)?.into(), summed(steps, part)))
    }
}

impl Portable for Checkpointed {
    fn portable(self: Arc<Self>, x: Held, needs_dx: bool, on: &Context) -> Result<Outcome> {
        let ((y, discarded), on) = (self.0.clone().portable(x.clone(), needs_dx, on)?, on.clone());
        let step = backward(discarded.is_some(), move |dy, gradients| {
            let step = self.0.clone().portable_backward(x, needs_dx, &on)?;
            step.map_or(Ok(None), |step| step(dy, gradients))
        });
        Ok((y, step))
    }
}

impl Portable for Precise {
    fn portable(self: Arc<Self>, x: Held, needs_dx: bool, on: &Context) -> Result<Outcome> {
        self.0.clone().portable(x, needs_dx, &on.precise())
    }
}

impl Portable for Rows {
    fn portable(self: Arc<Self>, x: Held, needs_dx: bool, on: &Context) -> Result<Outcome> {
        let (picked, rows, on) = (on.indices(&self.0)?, x.tensor.dim(0)?, on.clone());
        let y = x.tensor.index_select(&picked, 0)?;
        let step = through(needs_dx, move |dy| {
            // A GPU adds rows one after another, so it picks them instead if none comes twice.
            let (none, mut is_repeated) = (self.0.len() as u32, false);
            let mut sources = vec![none; rows];
            for (&row, place) in self.0.iter().zip(0..) {
                is_repeated |= std::mem::replace(&mut sources[row as usize], place) != none;
            }
            if is_repeated {
                Tensor::zeros((rows, dy.dim(1)?), dy.dtype(), dy.device())?
                    .index_add(&picked, &dy, 0)
            } else {
                dy.pad_with_zeros(0, 0, 1)?.index_select(&on.indices(&sources)?, 0)
            }
        });
        Ok((y.into(), step))
    }
}

impl PerHead {
    fn placed_heads(&self, x: &Tensor) -> Result<Tensor> {
        x.narrow(1, self.cols.start, self.cols.len())?.contiguous()?.reshape(((), self.size))
    }

    fn with_placed_heads(&self, x: &Tensor, heads: &Tensor) -> Result<Tensor> {
        let all = x.force_contiguous()?;
        all.slice_set(&heads.reshape((x.dim(0)?, ()))?.to_dtype(x.dtype())?, 1, self.cols.start)?;
        Ok(all)
    }
}

impl Portable for PerHead {
    fn portable(self: Arc<Self>, x: Held, needs_dx: bool, on: &Context) -> Result<Outcome> {
        let (heads, inner) =
            self.op.clone().portable(self.placed_heads(&x.tensor)?.into(), needs_dx, on)?;
        let y = self.with_placed_heads(&x.tensor, &heads.tensor)?;
        let step = inner.and_then(|inner| {
            backward(true, move |dy, gradients| {
                let heads = inner(self.placed_heads(&dy)?, gradients)?;
                heads.map(|heads| self.with_placed_heads(&dy, &heads)).transpose()
            })
        });
        Ok((y.into(), step))
    }
}

impl Portable for Unfold {
    fn portable(self: Arc<Self>, x: Held, needs_dx: bool, _: &Context) -> Result<Outcome> {
        by_formula(x, Vec::new(), needs_dx, move |x| {
            let (rows, padded) = (x[0].dim(0)?, x[0].pad_with_zeros(0, 0, 1)?);
            let taps = (0..self.taps).map(|tap| {
                let others = (0..rows).map(|row| self.neighbour(row, tap).unwrap_or(rows) as u32);
                padded.index_select(&Tensor::from_iter(others, padded.device())?, 0)
            });
            Tensor::stack(&taps.collect::<Result<Vec<_>>>()?, 2)?.flatten_from(1)
        })
    }
}
