//! Adapted linear layers on the CPU. Layers that read one input share each pass over it.

use std::borrow::Cow;

use candle_core::{Result, Tensor};

use super::weights;
use crate::engine::args::{Factors, LinearBackward, LinearLayer, Mask, Saved, with_columns};
use crate::engine::kernels::gemm::{Sum, Term, Write, compute, product};
use crate::engine::kernels::{Buffer, Pool, View, ViewMut, vector};
use crate::engine::{Array, Floats, Gradients};

pub(super) fn dropout(mut x: Buffer, mask: &Mask) -> Buffer {
    x.for_each_row(|row, values| mask.apply(row, 0, values));
    x
}

fn dropped<'a>(x: &'a Buffer, factors: &Factors) -> Cow<'a, Buffer> {
    factors.dropout.as_ref().map_or(Cow::Borrowed(x), |mask| Cow::Owned(dropout(x.clone(), mask)))
}

fn scaled_product(pool: &Pool, scale: f32, lhs: View<'_>, rhs: View<'_>) -> Buffer {
    let mut out = pool.take(lhs.rows(), rhs.cols());
    product(out.view_mut(), Write::Replace, lhs, rhs);
    out.scale(scale);
    out
}

/// `u = s · dropout(x) · Aᵀ`, for each layer that has an adapter.
pub(super) fn inner(x: &Buffer, layers: &[LinearLayer]) -> Saved {
    let mut parts = Vec::from_iter(layers.iter().flat_map(|layer| &layer.factors).map(|factors| {
        (x.with_cols(factors.a.dims()[0]), dropped(x, factors), Floats::of(&factors.a), factors)
    }));
    let sums = parts
        .iter_mut()
        .map(|(u, x, a, _)| Sum::of(u.view_mut(), Write::Replace, x.view(), a.view().t()));
    compute(x.pool(), sums.collect());
    parts.iter_mut().for_each(|(u, .., factors)| u.scale(factors.scale));
    parts.into_iter().map(|(u, ..)| u.into()).collect()
}

/// `u·Bᵀ − u₀·B₀ᵀ` is computed as `(u − u₀)·Bᵀ + u₀·(B − B₀)ᵀ`. That starts at exactly zero, and
/// later subtracts no two large outputs. These are `u − u₀`, `u₀` and `B − B₀`.
fn changes(factors: &Factors, x: &Buffer, u: &Buffer) -> Option<[Buffer; 3]> {
    let [a, b] = factors.initial.as_ref()?;
    let initial = scaled_product(x.pool(), factors.scale, x.view(), Floats::of(a).view().t());
    let mut inner = u.clone();
    let mut outer = x.pool().copy(Floats::of(&factors.b).view());
    vector::add_scaled(&mut inner, -1.0, &initial);
    vector::add_scaled(&mut outer, -1.0, &Floats::of(b));
    Some([inner, initial, outer])
}

pub(super) fn forward(
    x: &Buffer,
    layers: &[LinearLayer],
    inner: &[Array],
    in_integers: bool,
) -> Buffer {
    let mut y = x.with_cols(layers.iter().map(|layer| layer.weight.shape().0).sum());
    let mut inner = inner.iter().map(Array::buffer);
    let operands = Vec::from_iter(layers.iter().map(|layer| {
        let adapter = layer.factors.iter().zip(&mut inner).next();
        let adapter =
            adapter.map(|(factors, u)| (changes(factors, x, u), u, Floats::of(&factors.b)));
        let weight = layer.weight.borrow();
        (weights::turned(&weight, x), weight, layer.bias.as_ref().map(Floats::of), adapter)
    }));
    let (mut rest, mut sums) = (y.view_mut(), Vec::new());
    for ((turned, weight, bias, adapter), (_, cols)) in operands.iter().zip(with_columns(layers)) {
        let mut out;
        (out, rest) = rest.split_columns(cols.len());
        let begun = weights::multiply_patched(weight, x, &mut out);
        let turned = turned.as_ref().map(|values| View::new(values, cols.len(), x.cols()).into());
        let rhs = turned.unwrap_or_else(|| weights::rhs(weight).in_integers(in_integers));
        let mut terms = Vec::from_iter((!begun).then(|| (x.view(), rhs.t())));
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
    compute(x.pool(), sums);
    y
}

pub(super) fn backward(
    LinearBackward { layers, x, saved, dy, needs_dx, .. }: LinearBackward<'_>,
    gradients: &mut Gradients,
    in_integers: bool,
) -> Result<Option<Array>> {
    let (dy, mut inner, mut adapters) = (dy.buffer(), saved.iter().map(Array::buffer), Vec::new());
    for (layer, cols) in with_columns(layers) {
        let dy = dy.view().columns(cols);
        add_to_bias(layer.bias.as_ref(), dy, gradients);
        adapters.extend(layer.factors.iter().zip(&mut inner).map(|(factors, u)| (factors, u, dy)));
    }
    let du = back_through_b(&adapters, gradients);
    let adapters = Vec::from_iter(adapters.iter().map(|adapter| adapter.0).zip(du));
    if let Some(x) = x.map(|kept| kept()).transpose()? {
        for (layer, cols) in with_columns(layers) {
            weights::add_gradient(&layer.weight, x.buffer(), dy.view().columns(cols), gradients);
        }
        add_to_a(&adapters, x.buffer(), gradients);
    }
    Ok(needs_dx.then(|| input_gradient(layers, dy, &adapters, in_integers).into()))
}

pub(super) fn add_to_bias(bias: Option<&Tensor>, dy: View<'_>, gradients: &mut Gradients) {
    if let Some(bias) = bias.filter(|bias| bias.track_op()) {
        let sum = gradients.of(bias);
        (0..dy.rows()).for_each(|row| vector::add_scaled(sum, 1.0, dy.row(row)));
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
    compute(&Pool::default(), sums);
    for ((_, db, du), (factors, ..)) in parts.iter_mut().zip(adapters) {
        if let Some(db) = db.take() {
            gradients.add_floats(factors.b.id(), db);
        }
        du.scale(factors.scale);
    }
    parts.into_iter().map(|(.., du)| du).collect()
}

/// Adds to the gradient of each A that is trained, given `du`.
fn add_to_a(adapters: &[(&Factors, Buffer)], x: &Buffer, gradients: &mut Gradients) {
    let trained = adapters.iter().filter(|(factors, _)| factors.a.track_op());
    let mut parts = Vec::from_iter(
        trained.map(|(of, du)| (of.a.id(), gradients.take(&of.a), du, dropped(x, of))),
    );
    let sums = parts.iter_mut().map(|(_, da, du, x)| {
        Sum::of(ViewMut::new(da, du.cols(), x.cols()), Write::Add, du.view().t(), x.view())
    });
    compute(x.pool(), sums.collect());
    parts.into_iter().for_each(|(a, da, ..)| gradients.add_floats(a, da));
}

/// `dx = Σ dy·W + dropout(du·A) − du₀·A₀`
fn input_gradient(
    layers: &[LinearLayer],
    dy: &Buffer,
    inner: &[(&Factors, Buffer)],
    in_integers: bool,
) -> Buffer {
    let a: Vec<_> = inner.iter().map(|(factors, _)| Floats::of(&factors.a)).collect();
    let parts = || with_columns(layers).map(|(layer, cols)| (layer, dy.view().columns(cols)));
    let bases = Vec::from_iter(parts().map(|(layer, dy)| (dy, layer.weight.borrow())));
    let initial = Vec::from_iter(parts().filter_map(|(layer, part)| {
        let factors = layer.factors.as_ref()?;
        let [a, b] = factors.initial.as_ref()?.each_ref().map(Floats::of);
        Some((scaled_product(dy.pool(), -factors.scale, part, b.view()), a))
    }));
    let (mut terms, mut masked) = (Vec::<Term<'_>>::new(), Vec::new());
    for (dy, rhs) in bases.iter().map(|(dy, weight)| (dy, weights::rhs(weight))) {
        terms.push((dy.columns(0..rhs.shape().0), rhs.in_integers(in_integers)));
    }
    terms.extend(initial.iter().map(|(du, a)| (du.view(), a.view().into())));
    for ((factors, du), a) in inner.iter().zip(&a) {
        match &factors.dropout {
            None => terms.push((du.view(), a.view().into())),
            Some(mask) => masked.push((mask, du, a)),
        }
    }
    let mut dx = dy.with_cols(layers[0].weight.shape().1);
    compute(dy.pool(), vec![Sum { out: dx.view_mut(), write: Write::Replace, bias: None, terms }]);
    bases.iter().for_each(|(dy, weight)| weights::add_patch(weight, *dy, &mut dx));
    for (mask, du, a) in masked {
        let mut part = dx.with_cols(dx.cols());
        product(part.view_mut(), Write::Replace, du.view(), a.view());
        dx.add(&dropout(part, mask));
    }
    dx
}
