//! The adapted linear layer: `x·Wᵀ + bias + s·dropout(x)·Aᵀ·Bᵀ`.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::compose::beside;
use super::{
    AnyOp, Backward, Floats, Gradients, Magnitude, Mask, Op, Operand, Probing, Value, magnitude,
    probe, tracked,
};
use crate::kernels::gemm::{Term, Write, product, sum_of_products};
use crate::kernels::{Buffer, Pool, View, ViewMut, vector};

/// A low-rank update `scale · B · A`.
#[derive(Clone)]
pub(crate) struct Factors {
    /// `[rank, in]`
    pub a: Tensor,
    /// `[out, rank]`
    pub b: Tensor,
    pub scale: f32,
    pub dropout: Option<Mask>,
    /// `[A₀, B₀]`, whose update is taken off again, without dropout. Only linear layers have them.
    pub initial: Option<[Tensor; 2]>,
    pub magnitude: Option<Magnitude>,
}

impl Factors {
    pub(super) fn rank(&self) -> usize {
        self.a.dims()[0]
    }

    pub(super) fn trainable(&self) -> Vec<Tensor> {
        tracked([&self.a, &self.b])
    }

    fn dropped<'a>(&self, x: &'a Buffer) -> Cow<'a, Buffer> {
        self.dropout.as_ref().map_or(Cow::Borrowed(x), |mask| Cow::Owned(mask.apply(x.clone())))
    }

    /// `u = s · x · Aᵀ`
    fn down(&self, x: &Buffer, a: &Tensor) -> Buffer {
        scaled_product(x.pool(), self.scale, x.view(), Floats::of(a).view().t())
    }

    /// `u·Bᵀ − u₀·B₀ᵀ` is computed as `(u − u₀)·Bᵀ + u₀·(B − B₀)ᵀ`. That starts at exactly zero,
    /// and later subtracts no two large outputs. These are `u − u₀`, `u₀` and `B − B₀`.
    fn changes(&self, x: &Buffer, u: &Buffer) -> Option<[Buffer; 3]> {
        let [a, b] = self.initial.as_ref()?;
        let (mut inner, initial) = (u.clone(), self.down(x, a));
        let mut outer = x.pool().copy(Floats::of(&self.b).view());
        vector::add_scaled(&mut inner, -1.0, &initial);
        vector::add_scaled(&mut outer, -1.0, &Floats::of(b));
        Some([inner, initial, outer])
    }

    /// The way back through `u · Bᵀ`: adds to B's gradient, and returns `s · dy · B`.
    pub(super) fn back_through_b(
        &self,
        u: &Buffer,
        dy: View<'_>,
        gradients: &mut Gradients,
    ) -> Buffer {
        if self.b.track_op() {
            let db = ViewMut::new(gradients.of(&self.b), dy.cols(), self.rank());
            product(db, Write::Add, dy.t(), u.view());
        }
        scaled_product(u.pool(), self.scale, dy, Floats::of(&self.b).view())
    }

    fn add_to_a(&self, du: &Buffer, x: &Buffer, gradients: &mut Gradients) {
        let da = ViewMut::new(gradients.of(&self.a), self.rank(), x.cols());
        product(da, Write::Add, du.view().t(), self.dropped(x).view());
    }
}

fn scaled_product(pool: &Pool, scale: f32, lhs: View<'_>, rhs: View<'_>) -> Buffer {
    let mut out = pool.take(lhs.rows(), rhs.cols());
    product(out.view_mut(), Write::Replace, lhs, rhs);
    out.scale(scale);
    out
}

/// One linear layer.
#[derive(Clone)]
pub(crate) struct Projection {
    /// `[out, in]`
    pub weight: Operand,
    pub bias: Option<Tensor>,
    pub factors: Option<Factors>,
    pub probe: Option<Probing>,
}

impl Projection {
    /// The layer for a range of the input's rows.
    pub(super) fn rows(&self, rows: Range<usize>) -> Self {
        let mut part = self.clone();
        if let Some(Factors { dropout: Some(mask), .. }) = &mut part.factors {
            *mask = mask.rows(rows);
        }
        part
    }

    fn portable(&self, x: &Tensor) -> Result<Tensor> {
        let device = x.device();
        let mut y = x.matmul(&self.weight.portable(device)?.t()?)?;
        if let Some(bias) = &self.bias {
            y = y.broadcast_add(&bias.to_device(device)?)?;
        }
        if let Some(Factors { a, b, scale, dropout, initial, .. }) = &self.factors {
            let update = |x: &Tensor, a: &Tensor, b: &Tensor| {
                x.matmul(&a.to_device(device)?.t()?)?.matmul(&b.to_device(device)?.t()?)?
                    * f64::from(*scale)
            };
            let dropped = dropout.as_ref().map_or(Ok(x.clone()), |mask| mask.portable(x))?;
            let change = initial
                .iter()
                .try_fold(update(&dropped, a, b)?, |change, [a, b]| change - update(x, a, b)?);
            y = (y + change?)?;
        }
        Ok(y)
    }

    fn trainable(&self) -> Vec<Tensor> {
        let own = tracked(self.weight.trainable().into_iter().chain(&self.bias));
        own.into_iter().chain(self.factors.iter().flat_map(Factors::trainable)).collect()
    }

    /// Writes the output, and returns the adapter's inner activation.
    fn forward(&self, x: &Buffer, mut y: ViewMut<'_>) -> Option<Buffer> {
        let weight = self.weight.lend();
        let inner = self.factors.as_ref().map(|factors| {
            let u = factors.down(&factors.dropped(x), &factors.a);
            (factors.changes(x, &u), u, Floats::of(&factors.b))
        });
        let begun = weight.multiply_patched(x, &mut y);
        let mut terms = Vec::from_iter((!begun).then(|| (x.view(), weight.rhs().t())));
        match &inner {
            Some((Some([inner, initial, outer]), _, b)) => terms.extend([
                (inner.view(), b.view().t().into()),
                (initial.view(), outer.view().t().into()),
            ]),
            Some((None, u, b)) => terms.push((u.view(), b.view().t().into())),
            None => {}
        }
        if let Some(bias) = self.bias.as_ref().map(Floats::of) {
            for row in 0..y.rows() {
                if begun {
                    vector::add_scaled(y.row(row), 1.0, &bias)
                } else {
                    y.row(row).copy_from_slice(&bias)
                }
            }
        }
        if !terms.is_empty() {
            sum_of_products(
                y,
                if begun || self.bias.is_some() { Write::Add } else { Write::Replace },
                &terms,
            );
        }
        inner.map(|(_, u, _)| u)
    }
}

/// Layers that read one input. Their outputs lie side by side, as in `[q | k | v]`.
pub(crate) fn projections(layers: Vec<Projection>) -> AnyOp {
    if layers.iter().flat_map(|layer| &layer.factors).any(|factors| factors.magnitude.is_some()) {
        beside(layers.into_iter().map(magnitude::alone))
    } else {
        Arc::new(Projections(layers))
    }
}

/// The [`projections`] of layers without magnitudes, which share one product in the backward pass.
pub(super) struct Projections(pub Vec<Projection>);

impl Projections {
    /// Each layer with its columns of the output.
    fn parts(&self) -> impl Iterator<Item = (&Projection, Range<usize>)> {
        self.0.iter().scan(0, |end, layer| {
            let start = *end;
            *end += layer.weight.shape().0;
            Some((layer, start..*end))
        })
    }

    /// `dx = Σ dy·W + dropout(du·A) − du₀·A₀`
    fn input_gradient(&self, dy: &Buffer, inner: &[(&Factors, Buffer)]) -> Buffer {
        let a: Vec<_> = inner.iter().map(|(factors, _)| Floats::of(&factors.a)).collect();
        let weights: Vec<_> = self
            .parts()
            .map(|(layer, cols)| (dy.view().columns(cols), layer.weight.lend()))
            .collect();
        let initial = self.parts().filter_map(|(layer, cols)| {
            let factors = layer.factors.as_ref()?;
            let [a, b] = factors.initial.as_ref()?.each_ref().map(Floats::of);
            Some((scaled_product(dy.pool(), -factors.scale, dy.view().columns(cols), b.view()), a))
        });
        let initial: Vec<_> = initial.collect();
        let mut terms: Vec<Term<'_>> = weights
            .iter()
            .map(|(dy, weight)| (dy.columns(0..weight.unpatched_rows()), weight.rhs()))
            .collect();
        terms.extend(initial.iter().map(|(du, a)| (du.view(), a.view().into())));
        let mut masked = Vec::new();
        for ((factors, du), a) in inner.iter().zip(&a) {
            match &factors.dropout {
                None => terms.push((du.view(), a.view().into())),
                Some(mask) => masked.push((mask, du, a)),
            }
        }
        let mut dx = dy.with_cols(self.0[0].weight.shape().1);
        sum_of_products(dx.view_mut(), Write::Replace, &terms);
        weights.iter().for_each(|(dy, weight)| weight.add_patch(*dy, &mut dx));
        for (mask, du, a) in masked {
            let mut part = dx.with_cols(dx.cols());
            product(part.view_mut(), Write::Replace, du.view(), a.view());
            dx.add(&mask.apply(part));
        }
        dx
    }
}

impl Op for Projections {
    fn portable(&self, x: &Tensor) -> Result<Tensor> {
        Tensor::cat(&self.0.iter().map(|layer| layer.portable(x)).collect::<Result<Vec<_>>>()?, 1)
    }

    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        probe::show(&self.0, &x.data);
        let mut y = x.data.with_cols(self.0.iter().map(|layer| layer.weight.shape().0).sum());
        let inner: Vec<_> = self
            .parts()
            .map(|(layer, cols)| layer.forward(&x.data, y.view_mut().columns(cols)))
            .collect();

        let needs_x = |layer: &Projection| {
            layer.weight.trainable().is_some()
                || layer.factors.as_ref().is_some_and(|factors| factors.a.track_op())
        };
        let x = self.0.iter().any(needs_x).then(|| x.keep());
        if !needs_dx && self.trainable().is_empty() {
            return (y.into(), None);
        }
        let backward: Backward = Box::new(move |dy, gradients| {
            let x = x.map(|kept| kept());
            let mut inner_gradients = Vec::new();
            for ((layer, cols), u) in self.parts().zip(inner) {
                let dy = dy.view().columns(cols);
                gradients.add_to_bias(layer.bias.as_ref(), dy);
                x.iter().for_each(|x| layer.weight.add_gradient(x, dy, gradients));
                let Some((factors, u)) = layer.factors.as_ref().zip(u) else { continue };
                let du = factors.back_through_b(&u, dy, gradients);
                if let Some(x) = x.as_ref().filter(|_| factors.a.track_op()) {
                    factors.add_to_a(&du, x, gradients);
                }
                inner_gradients.push((factors, du));
            }
            drop(x);
            needs_dx.then(|| Arc::new(self.input_gradient(&dy, &inner_gradients)))
        });
        (y.into(), Some(backward))
    }

    fn trainable(&self) -> Vec<Tensor> {
        self.0.iter().flat_map(Projection::trainable).collect()
    }
}
