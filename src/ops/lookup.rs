//! The adapted embedding: token `t` gives `table[t] + s·B·A[:, t]`.

use std::sync::Arc;

use candle_core::Tensor;

use super::linear::back_through_b;
use super::{Backward, Factors, Floats, Op, Operand, Value};
use crate::kernels::gemm::{Write, product};
use crate::kernels::vector;

/// Looks up `ids`, which must be rows of `table`. It ignores its input.
pub(crate) struct Lookup {
    pub table: Operand,
    pub factors: Option<Factors>,
    /// This token's row and its column of A get no gradient, as in PyTorch.
    pub padding: Option<u32>,
    pub ids: Vec<u32>,
}

impl Op for Lookup {
    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        let (vocabulary, dim) = self.table.shape();
        let places = self.table.places(&self.ids);
        let mut y = x.data.pool().take(self.ids.len(), dim);
        let table = self.table.lend();
        y.for_each_row(|i, y| table.copy_row(self.ids[i] as usize, places[i], y));
        drop(table);

        let inner = self.factors.clone().map(|factors| {
            let mut u = y.with_cols(factors.rank());
            let a: &[f32] = &Floats::of(&factors.a);
            u.for_each_row(|i, u| {
                let column = a[self.ids[i] as usize..].iter().step_by(vocabulary);
                u.iter_mut().zip(column).for_each(|(u, a)| *u = factors.scale * a);
            });
            product(y.view_mut(), Write::Add, u.view(), Floats::of(&factors.b).view().t());
            (factors.clone(), u)
        });
        if !needs_dx && self.trainable().is_empty() {
            return (y.into(), None);
        }
        let backward: Backward = Box::new(move |dy, gradients| {
            let learners =
                || self.ids.iter().enumerate().filter(|&(_, &id)| Some(id) != self.padding);
            if let Some(values) = self.table.trainable() {
                let sums = gradients.of(values);
                for (i, place) in learners().filter_map(|(i, _)| Some((i, places[i]?))) {
                    vector::add_scaled(&mut sums[place * dim..][..dim], 1.0, dy.row(i));
                }
            }
            let (factors, u) = inner?;
            let du = back_through_b(&[(&factors, &u, dy.view())], gradients).remove(0);
            let da = gradients.of(&factors.a);
            for (i, &id) in learners() {
                let column = da[id as usize..].iter_mut().step_by(vocabulary);
                column.zip(du.row(i)).for_each(|(da, du)| *da += du);
            }
            None
        });
        (y.into(), Some(backward))
    }

    fn trainable(&self) -> Vec<Tensor> {
        self.table
            .trainable()
            .cloned()
            .into_iter()
            .chain(self.factors.iter().flat_map(Factors::trainable))
            .collect()
    }
}
