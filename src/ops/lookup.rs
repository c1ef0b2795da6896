//! The adapted embedding: token `t` gives `table[t] + s·B·A[:, t]`.

use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::{Backward, Factors, Floats, Op, Value, widened};
use crate::kernels::Matrix;
use crate::kernels::gemm::{Write, product};

/// Looks up `ids`, which must be rows of `table`. It ignores its input.
pub(crate) struct Lookup {
    pub table: Arc<Matrix>,
    pub factors: Option<Factors>,
    /// This token's column of A gets no gradient, as in PyTorch.
    pub padding: Option<u32>,
    pub ids: Vec<u32>,
}

impl Op for Lookup {
    fn portable(&self, x: &Tensor) -> Result<Tensor> {
        let device = x.device();
        let ids = Tensor::new(self.ids.as_slice(), device)?;
        let y = widened(&self.table, device)?.index_select(&ids, 0)?;
        let Some(Factors { a, b, scale, .. }) = &self.factors else { return Ok(y) };
        let u = a.to_device(device)?.index_select(&ids, 1)?;
        let learns: Vec<u8> =
            self.ids.iter().map(|&id| u8::from(Some(id) != self.padding)).collect();
        let u =
            Tensor::new(learns, device)?.broadcast_as(u.shape())?.where_cond(&u, &u.detach())?;
        y + (b.to_device(device)?.matmul(&u)?.t()? * f64::from(*scale))?
    }

    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        let (vocabulary, dim) = (self.table.rows(), self.table.cols());
        let mut y = x.data.pool().take(self.ids.len(), dim);
        y.for_each_row(|i, y| self.table.copy_row(self.ids[i] as usize, y));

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
            let (factors, u) = inner?;
            let du = factors.back_through_b(&u, dy.view(), gradients);
            let da = gradients.of(&factors.a);
            for (i, &id) in self.ids.iter().enumerate().filter(|&(_, &id)| Some(id) != self.padding)
            {
                let column = da[id as usize..].iter_mut().step_by(vocabulary);
                column.zip(du.row(i)).for_each(|(da, du)| *da += du);
            }
            None
        });
        (y.into(), Some(backward))
    }

    fn trainable(&self) -> Vec<Tensor> {
        self.factors.iter().flat_map(Factors::trainable).collect()
    }
}
