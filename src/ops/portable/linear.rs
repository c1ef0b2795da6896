//! The adapted linear layer.

use std::sync::Arc;

use candle_core::DType::F32;
use candle_core::{Result, Tensor};

use super::{Backward, Context, Held, Outcome, Portable, backward, plus};
use crate::device::{Rhs, Sum, Term};
use crate::ops::{Factors, Gradients, Op, Operand, Projection, Projections, Show, probe};

/// What an adapter keeps of its forward pass, in the type of products.
struct Inner {
    /// `s · dropout(x) · Aᵀ`
    u: Tensor,
    a: Tensor,
    b: Tensor,
}

/// One for each layer of an op.
type Inners = Vec<Option<Inner>>;

impl Factors {
    fn placed_dropped(&self, x: &Tensor, on: &Context) -> Result<Tensor> {
        self.dropout.as_ref().map_or(Ok(x.clone()), |mask| mask.drop_out(x, on))
    }

    /// With the terms of the update. Differences from initial factors are taken before they are
    /// rounded, and so start at exactly zero.
    fn forward(&self, x: &Tensor, on: &Context) -> Result<(Inner, Vec<Term>)> {
        let (a, b, dropped) =
            (on.narrowed(&self.a)?, on.narrowed(&self.b)?, self.placed_dropped(x, on)?);
        let down = |x: &Tensor, a: &Tensor| a.t().map(|a| Term::new(x, a).times(self.scale));
        let u = on.sum([down(&dropped, &a)?], on.dtype())?;
        let terms = match &self.initial {
            None => vec![Term::new(&u, b.t()?)],
            Some([a0, b0]) => {
                let change = |now: &Tensor, then| on.narrowed(&(now.detach() - then)?);
                let (mut parts, first) =
                    (vec![down(&dropped, &change(&self.a, a0)?)?], on.narrowed(a0)?);
                if self.dropout.is_some() {
                    parts.push(down(&(dropped - x)?, &first)?);
                }
                vec![
                    Term::new(&on.sum(parts, on.dtype())?, b.t()?),
                    Term::new(&on.sum([down(x, &first)?], on.dtype())?, change(&self.b, b0)?.t()?),
                ]
            }
        };
        Ok((Inner { u, a, b }, terms))
    }
}

impl Operand {
    /// All that is not a patch, `[out, in]`.
    fn placed(&self, on: &Context) -> Result<Rhs> {
        Ok(match self {
            Self::Frozen(base) | Self::Patched { base, .. } => {
                Rhs::Frozen { matrix: on.backend.packed(base)?, transposed: false }
            }
            Self::Whole { values, transposed } => {
                let values = on.narrowed(values)?.flatten_from(1)?;
                if *transposed { values.t()? } else { values }.into()
            }
        })
    }

    /// The columns of `dy` that belong to a patch.
    fn patch_of(&self, dy: &Tensor, on: &Context) -> Result<Option<Tensor>> {
        let Self::Patched { indices, .. } = self else { return Ok(None) };
        dy.contiguous()?.index_select(&on.indices(indices)?, 1).map(Some)
    }

    /// The terms of `dy · self`.
    fn back(&self, dy: &Tensor, on: &Context) -> Result<Vec<Term>> {
        let rhs = self.placed(on)?;
        let mut terms = vec![Term::new(&dy.narrow(1, 0, rhs.shape()?.0)?, rhs)];
        if let (Self::Patched { base, indices, values }, Some(own)) = (self, self.patch_of(dy, on)?)
        {
            let last = base.rows() as u32 - 1;
            let old = Vec::from_iter(indices.iter().map(|&at| at.min(last)));
            let old = on.engine().rows(&*on.backend.packed(base)?, &old, F32)?;
            let is_old = indices.iter().map(|&at| f32::from(at <= last));
            let old = old.broadcast_mul(&Tensor::from_iter(is_old, dy.device())?.unsqueeze(1)?)?;
            terms.push(Term::new(&own, on.narrowed(&(values.detach() - old)?)?));
        }
        Ok(terms)
    }
}

impl Projection {
    /// The update comes first, so that the far larger base product is rounded only once.
    fn forward(&self, x: &Tensor, mut terms: Vec<Term>, on: &Context) -> Result<Sum> {
        let (bias, base) =
            (self.bias.as_ref().map(Tensor::detach), Term::new(x, self.weight.placed(on)?.t()?));
        let Operand::Patched { base: matrix, indices, values } = &self.weight else {
            terms.push(base);
            return Ok(Sum { start: bias, terms });
        };
        let own = Term::new(x, on.narrowed(values)?.t()?);
        let both = [base, own].map(|term| Sum { start: None, terms: vec![term] });
        let order =
            on.once(indices, matrix.rows() as u64, || on.indices(&self.weight.order(matrix)))?;
        let y = on.engine().products(&both, F32)?.index_select(&order, 1)?;
        Ok(Sum { start: Some(bias.iter().try_fold(y, |y, bias| y.broadcast_add(bias))?), terms })
    }

    /// The gradients of its own weight and bias.
    fn learn(
        &self,
        x: Option<&Tensor>,
        dy: &Tensor,
        gradients: &mut Gradients,
        on: &Context,
    ) -> Result<()> {
        if let Some(bias) = &self.bias {
            gradients.add_with(bias, || {
                let ones = Tensor::ones((1, dy.dim(0)?), dy.dtype(), dy.device())?;
                on.sum([Term::new(&ones, dy.clone())], F32)
            })?;
        }
        let Some((values, x)) = self.weight.trainable().zip(x) else { return Ok(()) };
        let term = match (&self.weight, self.weight.patch_of(dy, on)?) {
            (Operand::Whole { transposed: true, .. }, _) => Term::new(&x.t()?, dy.clone()),
            (_, own) => Term::new(&own.as_ref().unwrap_or(dy).t()?, x.clone()),
        };
        gradients.add_with(values, || on.sum([term], F32))
    }
}

impl Projections {
    fn placed_inner(&self, x: &Tensor, on: &Context) -> Result<(Inners, Vec<Vec<Term>>)> {
        let one = |layer: &Projection| match &layer.factors {
            Some(factors) => factors.forward(x, on).map(|(inner, terms)| (Some(inner), terms)),
            None => Ok((None, Vec::new())),
        };
        self.0.iter().map(one).collect()
    }

    fn placed_backward(
        self: Arc<Self>,
        x: Held,
        inner: Inners,
        needs_dx: bool,
        on: &Context,
    ) -> Option<Backward> {
        let (x, on) = (self.0.iter().any(Projection::needs_input).then(|| x.keep()), on.clone());
        backward(needs_dx || !self.trainable().is_empty(), move |dy, gradients| {
            let (dy, x) = (on.narrowed(&dy)?, x.map(|kept| on.narrowed(&kept()?)).transpose()?);
            let (mut terms, mut bases, mut masked) = (Vec::new(), Vec::new(), None);
            for ((layer, cols), inner) in self.parts().zip(inner) {
                let dy = dy.narrow(1, cols.start, cols.len())?;
                layer.learn(x.as_ref(), &dy, gradients, &on)?;
                if needs_dx {
                    bases.extend(layer.weight.back(&dy, &on)?);
                }
                let Some((factors, Inner { u, a, b })) = layer.factors.as_ref().zip(inner) else {
                    continue;
                };
                let up = |b, scale| on.sum([Term::new(&dy, b).times(scale)], on.dtype());
                let du = up(b, factors.scale)?;
                gradients.add_with(&factors.b, || on.sum([Term::new(&dy.t()?, u)], F32))?;
                if let Some(x) = &x {
                    gradients.add_with(&factors.a, || {
                        on.sum([Term::new(&du.t()?, factors.placed_dropped(x, &on)?)], F32)
                    })?;
                }
                if let Some([a0, b0]) = factors.initial.as_ref().filter(|_| needs_dx) {
                    terms.push(Term::new(&up(on.narrowed(b0)?, -factors.scale)?, on.narrowed(a0)?));
                }
                match factors.dropout.as_ref().filter(|_| needs_dx) {
                    None => terms.push(Term::new(&du, a)),
                    Some(mask) => {
                        let part = mask.drop_out(&on.sum([Term::new(&du, a)], on.dtype())?, &on)?;
                        masked = Some(masked.map_or(Ok(part.clone()), |sum| plus(&sum, &part))?);
                    }
                }
            }
            drop(x);
            terms.extend(bases);
            needs_dx
                .then(|| on.engine().products(&[Sum { start: masked, terms }], on.dtype()))
                .transpose()
        })
    }
}

impl Portable for Projections {
    fn portable(self: Arc<Self>, x: Held, needs_dx: bool, on: &Context) -> Result<Outcome> {
        let input = on.narrowed(&x.tensor)?;
        probe::show_placed(&self.0, &input, &on.backend)?;
        let (inner, updates) = self.placed_inner(&input, on)?;
        let sums =
            self.0.iter().zip(updates).map(|(layer, terms)| layer.forward(&input, terms, on));
        let y = on.engine().products(&sums.collect::<Result<Vec<_>>>()?, on.output)?;
        Ok((y.into(), self.placed_backward(x, inner, needs_dx, on)))
    }

    fn portable_backward(
        self: Arc<Self>,
        x: Held,
        needs_dx: bool,
        on: &Context,
    ) -> Result<Option<Backward>> {
        let inner = self.placed_inner(&on.narrowed(&x.tensor)?, on)?.0;
        Ok(self.placed_backward(x, inner, needs_dx, on))
    }
}

impl Portable for Show {
    fn portable(self: Arc<Self>, x: Held, _: bool, on: &Context) -> Result<Outcome> {
        probe::show_placed(std::slice::from_ref(&self.0), &x.tensor, &on.backend)?;
        Ok((x, None))
    }
}
