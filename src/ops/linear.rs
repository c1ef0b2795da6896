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
use crate::kernels::gemm::{Sum, Term, Write, compute, product};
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

    /// `[left, right]`, whose product is the update in the layout of a table or of a linear layer.
    /// With initial factors that is `B·(A − A₀) + (B − B₀)·A₀`, which starts at exactly zero.
    pub fn sides(&self, is_table: bool) -> Result<[Tensor; 2]> {
        let (mut a, mut b) = (self.a.clone(), self.b.clone());
        if let Some([a0, b0]) = &self.initial {
            (a, b) = (Tensor::cat(&[&(a - a0)?, a0], 0)?, Tensor::cat(&[&b, &(&b - b0)?], 1)?);
        }
        let b = (b * f64::from(self.scale))?;
        Ok(if is_table { [a.t()?, b.t()?] } else { [b, a] })
    }

    fn dropped<'a>(&self, x: &'a Buffer) -> Cow<'a, Buffer> {
        self.dropout.as_ref().map_or(Cow::Borrowed(x), |mask| Cow::Owned(mask.apply(x.clone())))
    }

    /// `u·Bᵀ − u₀·B₀ᵀ` is computed as `(u − u₀)·Bᵀ + u₀·(B − B₀)ᵀ`. That starts at exactly zero,
    /// and later subtracts no two large outputs. These are `u − u₀`, `u₀` and `B − B₀`.
    fn changes(&self, x: &Buffer, u: &Buffer) -> Option<[Buffer; 3]> {
        let [a, b] = self.initial.as_ref()?;
        let initial = scaled_product(x.pool(), self.scale, x.view(), Floats::of(a).view().t());
        let mut inner = u.clone();
        let mut outer = x.pool().copy(Floats::of(&self.b).view());
        vector::add_scaled(&mut inner, -1.0, &initial);
        vector::add_scaled(&mut outer, -1.0, &Floats::of(b));
        Some([inner, initial, outer])
    }
}

/// The way back through each `u · Bᵀ`, given `u` and `dy`: adds to B's gradient, and returns
/// `s · dy · B`.
pub(super) fn back_through_b(
    adapters: &[(&Factors, &Buffer, View<'_>)],
    gradients: &mut Gradients,
) -> Vec<Buffer> {
    let mut parts = Vec::from_iter(adapters.iter().map(|(factors, u, _)| {
        let db = factors.b.track_op().then(|| gradients.take(&factors.b));
        (Floats::of(&factors.b), db, u.with_cols(u.cols()))
    }));
    let mut sums = Vec::new();
    for ((b, db, du), (_, u, dy)) in parts.iter_mut().zip(adapters) {
        sums.push(Sum::of(du.view_mut(), Write::Replace, *dy, b.view()));
        if let Some(db) = db {
            sums.push(Sum::of(ViewMut::new(db, dy.cols(), u.cols()), Write::Add, dy.t(), u.view()));
        }
    }
    compute(sums);
    let finish = |((_, db, mut du), (factors, ..)): ((_, Option<_>, Buffer), &(&Factors, _, _))| {
        db.into_iter().for_each(|db| gradients.add(&factors.b, db));
        du.scale(factors.scale);
        du
    };
    parts.into_iter().zip(adapters).map(finish).collect()
}

/// Adds to the gradient of each A that is trained, given `du`.
fn add_to_a(adapters: &[(&Factors, Buffer)], x: &Buffer, gradients: &mut Gradients) {
    let trained = adapters.iter().filter(|(factors, _)| factors.a.track_op());
    let mut parts = Vec::from_iter(
        trained
            .map(|(factors, du)| (&factors.a, gradients.take(&factors.a), du, factors.dropped(x))),
    );
    let sums = parts.iter_mut().map(|(_, da, du, x)| {
        Sum::of(ViewMut::new(da, du.cols(), x.cols()), Write::Add, du.view().t(), x.view())
    });
    compute(sums.collect());
    parts.into_iter().for_each(|(a, da, ..)| gradients.add(a, da));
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

    /// Whether a gradient of its tensors depends on the input.
    pub(super) fn needs_input(&self) -> bool {
        self.weight.trainable().is_some()
            || self.factors.as_ref().is_some_and(|factors| factors.a.track_op())
    }

    fn trainable(&self) -> Vec<Tensor> {
        let own = tracked(self.weight.trainable().into_iter().chain(&self.bias));
        own.into_iter().chain(self.factors.iter().flat_map(Factors::trainable)).collect()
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
    pub(super) fn parts(&self) -> impl Iterator<Item = (&Projection, Range<usize>)> {
        self.0.iter().scan(0, |end, layer| {
            let start = *end;
            *end += layer.weight.shape().0;
            Some((layer, start..*end))
        })
    }

    /// `u = s · dropout(x) · Aᵀ`, for each layer that has an adapter.
    fn inner(&self, x: &Buffer) -> Vec<Option<Buffer>> {
        let mut parts = Vec::from_iter(self.0.iter().map(|layer| {
            let factors = layer.factors.as_ref()?;
            Some((
                x.with_cols(factors.rank()),
                factors.dropped(x),
                Floats::of(&factors.a),
                factors.scale,
            ))
        }));
        let adapted = parts.iter_mut().flatten();
        let sums = adapted
            .map(|(u, x, a, _)| Sum::of(u.view_mut(), Write::Replace, x.view(), a.view().t()));
        compute(sums.collect());
        let scaled = |(mut u, _, _, scale): (Buffer, _, _, f32)| {
            u.scale(scale);
            u
        };
        parts.into_iter().map(|part| part.map(scaled)).collect()
    }

    fn output(&self, x: &Buffer, inner: &[Option<Buffer>]) -> Buffer {
        let mut y = x.with_cols(self.0.iter().map(|layer| layer.weight.shape().0).sum());
        let operands = Vec::from_iter(self.0.iter().zip(inner).map(|(layer, u)| {
            let adapter = layer.factors.as_ref().zip(u.as_ref());
            let adapter =
                adapter.map(|(factors, u)| (factors.changes(x, u), u, Floats::of(&factors.b)));
            (layer.weight.lend(), layer.bias.as_ref().map(Floats::of), adapter)
        }));
        let (mut rest, mut sums) = (y.view_mut(), Vec::new());
        for ((weight, bias, adapter), (_, cols)) in operands.iter().zip(self.parts()) {
            let mut out;
            (out, rest) = rest.split_columns(cols.len());
            let begun = weight.multiply_patched(x, &mut out);
            let mut terms = Vec::from_iter((!begun).then(|| (x.view(), weight.rhs().t())));
            match adapter {
                Some((Some([inner, initial, outer]), _, b)) => terms.extend([
                    (inner.view(), b.view().t().into()),
                    (initial.view(), outer.view().t().into()),
                ]),
                Some((None, u, b)) => terms.push((u.view(), b.view().t().into())),
                None => {}
            }
            let write = if begun { Write::Add } else { Write::Replace };
            sums.push(Sum { out, write, bias: bias.as_deref(), terms });
        }
        compute(sums);
        y
    }

    fn backward(
        self: Arc<Self>,
        x: Value,
        inner: Vec<Option<Buffer>>,
        needs_dx: bool,
    ) -> Option<Backward> {
        if !needs_dx && self.trainable().is_empty() {
            return None;
        }
        let x = self.0.iter().any(Projection::needs_input).then(|| x.keep());
        Some(Box::new(move |dy, gradients| {
            let mut adapters = Vec::new();
            for ((layer, cols), u) in self.parts().zip(&inner) {
                let dy = dy.view().columns(cols);
                gradients.add_to_bias(layer.bias.as_ref(), dy);
                adapters.extend(
                    layer.factors.as_ref().zip(u.as_ref()).map(|(factors, u)| (factors, u, dy)),
                );
            }
            let du = back_through_b(&adapters, gradients);
            let adapters = Vec::from_iter(adapters.iter().map(|adapter| adapter.0).zip(du));
            if let Some(x) = x.map(|kept| kept()) {
                for (layer, cols) in self.parts() {
                    layer.weight.add_gradient(&x, dy.view().columns(cols), gradients);
                }
                add_to_a(&adapters, &x, gradients);
            }
            needs_dx.then(|| Arc::new(self.input_gradient(&dy, &adapters)))
        }))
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
        compute(vec![Sum { out: dx.view_mut(), write: Write::Replace, bias: None, terms }]);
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
    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        probe::show(&self.0, &x.data);
        let inner = self.inner(&x.data);
        let y = self.output(&x.data, &inner);
        (y.into(), self.backward(x, inner, needs_dx))
    }

    fn backward_only(self: Arc<Self>, x: Value, needs_dx: bool) -> Option<Backward> {
        let inner = self.inner(&x.data);
        self.backward(x, inner, needs_dx)
    }

    fn trainable(&self) -> Vec<Tensor> {
        self.0.iter().flat_map(Projection::trainable).collect()
    }
}
