//! The adapted embedding.

use std::sync::Arc;

use candle_core::DType::F32;
use candle_core::{Result, Tensor};

use super::{Context, Held, Outcome, Portable, backward};
use crate::device::{Sum, Term};
use crate::ops::{Factors, Gradients, Lookup, Op};

impl Lookup {
    /// `dy` and `u` are in `f32`.
    fn learn(
        &self,
        dy: &Tensor,
        u: Option<Tensor>,
        gradients: &mut Gradients,
        on: &Context,
    ) -> Result<()> {
        // Adds each row of `rows` that has a place to that row of a matrix, or to that column.
        let scatter = |like: &Tensor, rows: &Tensor, places: &[Option<usize>], dim| {
            let learners = self
                .ids
                .iter()
                .zip(places)
                .zip(0..)
                .filter(|((id, _), _)| Some(**id) != self.padding);
            let (from, to): (Vec<u32>, Vec<u32>) =
                learners.filter_map(|((_, place), row)| Some((row, (*place)? as u32))).unzip();
            if from.is_empty() {
                return like.zeros_like();
            }
            let picked =
                rows.index_select(&on.indices(&from)?, 0)?.transpose(0, dim)?.contiguous()?;
            like.zeros_like()?.index_add(&on.indices(&to)?, &picked, dim)
        };
        if let Some(values) = self.table.trainable() {
            gradients.add_with(values, || scatter(values, dy, &self.table.places(&self.ids), 0))?;
        }
        let Some((Factors { a, b, scale, .. }, u)) = self.factors.as_ref().zip(u) else {
            return Ok(());
        };
        gradients.add_with(b, || on.sum([Term::new(&dy.t()?, u).times(*scale)], F32))?;
        gradients.add_with(a, || {
            let du = on.sum([Term::new(dy, b.detach()).times(*scale)], F32)?;
            scatter(a, &du, &Vec::from_iter(self.ids.iter().map(|&id| Some(id as usize))), 1)
        })
    }
}

impl Portable for Lookup {
    fn portable(self: Arc<Self>, _: Held, needs_dx: bool, on: &Context) -> Result<Outcome> {
        let (mut y, mut inner) =
            (self.table.placed_rows(&self.ids, &on.backend, on.dtype())?, None);
        if let Some(Factors { a, b, scale, .. }) = &self.factors {
            let u = a.detach().index_select(&on.indices(&self.ids)?, 1)?.t()?;
            let terms = vec![Term::new(&u, b.detach().t()?).times(*scale)];
            y = on.narrowed(&on.engine().products(&[Sum { start: Some(y), terms }], F32)?)?;
            inner = Some(u);
        }
        let on = on.clone();
        let step = backward(needs_dx || !self.trainable().is_empty(), move |dy, gradients| {
            self.learn(&dy.to_dtype(F32)?, inner, gradients, &on).map(|()| None)
        });
        Ok((y.into(), step))
    }
}
