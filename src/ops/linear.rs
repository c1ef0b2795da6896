//! Adapted layers: linear layers, embeddings, and DoRA's gains on either.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::compose::chain;
use super::join::{Concat, join, sum};
use super::op::{AnyOp, Backward, Context, Op, Output, Value, tracked};
use super::pointwise::DroppedPart;
use super::probe::Probing;
use crate::engine::{Factors, LinearBackward, LinearLayer, Lookup, Magnitude, Saved};

/// One linear layer in one pass.
#[derive(Clone)]
pub(crate) struct Projection {
    pub layer: LinearLayer,
    pub probe: Option<Probing>,
}

impl From<LinearLayer> for Projection {
    fn from(layer: LinearLayer) -> Self {
        Self { layer, probe: None }
    }
}

impl Projection {
    /// The layer for a range of the input's rows.
    pub(super) fn rows(&self, rows: Range<usize>) -> Self {
        let mut part = self.clone();
        if let Some(Factors { dropout: Some(mask), .. }) = &mut part.layer.factors {
            mask.row_keys = mask.row_keys[rows].into();
        }
        part
    }
}

/// Layers that read one input. Their outputs lie side by side, as in `[q | k | v]`.
pub(crate) fn projections(layers: Vec<Projection>) -> AnyOp {
    let probe = layers[0].probe.clone();
    let mut layers = Vec::from_iter(layers.into_iter().map(|one| one.layer));
    if layers.iter().flat_map(|layer| &layer.factors).all(|factors| factors.magnitude.is_none()) {
        Arc::new(Projections { layers, probe })
    } else if layers.len() == 1 {
        with_dora(layers.remove(0))
    } else {
        join(Concat, Vec::from_iter(layers.into_iter().map(with_dora)))
    }
}

/// The [`projections`] of layers without magnitudes.
struct Projections {
    layers: Vec<LinearLayer>,
    probe: Option<Probing>,
}

impl Projections {
    /// It keeps the input only if the gradient of a weight or of an A depends on it.
    fn backward(self: Arc<Self>, x: Value, saved: Saved, needs_dx: bool, cx: &Context) -> Backward {
        let needs_x = self.layers.iter().any(|LinearLayer { weight, factors, .. }| {
            weight.trainable().is_some() || factors.as_ref().is_some_and(|of| of.a.track_op())
        });
        let waiting = x.waiting.clone();
        let x = needs_x.then(|| x.keep());
        cx.backward(needs_dx || !self.trainable().is_empty(), move |engine, dy, gradients| {
            let waiting = waiting.upgrade().filter(|_| needs_dx);
            let call = LinearBackward { layers: &self.layers, x, waiting, saved, dy, needs_dx };
            engine.linear_backward(call, gradients)
        })
    }
}

impl Op for Projections {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        if let Some(probe) = &self.probe {
            probe.show(&self.layers, &x.data, &cx.backend)?;
        }
        let (y, saved) = cx.engine.linear(&x.data, &self.layers, cx.precise)?;
        Ok((y.into(), self.backward(x, saved, needs_dx, cx)))
    }

    fn backward_only(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Result<Backward> {
        let saved = cx.engine.linear_saved(&x.data, &self.layers)?;
        Ok(self.backward(x, saved, needs_dx, cx))
    }

    fn trainable(&self) -> Vec<Tensor> {
        tracked(self.layers.iter().flat_map(|LinearLayer { weight, bias, factors }| {
            weight.trainable().into_iter().chain(bias).chain(a_and_b(factors))
        }))
    }

    fn linear_calls(&self) -> Vec<&[LinearLayer]> {
        vec![&self.layers]
    }
}

pub(super) fn a_and_b(factors: &Option<Factors>) -> impl Iterator<Item = &Tensor> {
    factors.iter().flat_map(|factors| [&factors.a, &factors.b])
}

/// Shows a layer's input to its probe, and passes that input on. It is for evaluation only.
pub(crate) struct ForwardHook(pub Projection);

impl Op for ForwardHook {
    fn forward(self: Arc<Self>, x: Value, _: bool, cx: &Context) -> Output {
        if let Some(probe) = &self.0.probe {
            probe.show(std::slice::from_ref(&self.0.layer), &x.data, &cx.backend)?;
        }
        Ok((x, None))
    }
}

/// It ignores its input. The ids must be rows of the table.
impl Op for Lookup {
    fn forward(self: Arc<Self>, _: Value, needs_dx: bool, cx: &Context) -> Output {
        let (y, saved) = cx.engine.embedding(&self)?;
        let is_needed = needs_dx || !self.trainable().is_empty();
        let backward = cx.backward(is_needed, move |engine, dy, gradients| {
            engine.embedding_grad(&dy, &self, saved, gradients).map(|()| None)
        });
        Ok((y.into(), backward))
    }

    fn trainable(&self) -> Vec<Tensor> {
        tracked(self.table.trainable().into_iter().chain(a_and_b(&self.factors)))
    }
}

/// One layer as an op. With dropout, as in PEFT, the gains apply to what the layer makes of the
/// dropped input, and the rest of the input passes through the base weight alone.
fn with_dora(layer: LinearLayer) -> AnyOp {
    let plain = |layer| Arc::new(Projections { layers: vec![layer], probe: None }) as AnyOp;
    let Some(Factors { magnitude: Some(magnitude), dropout, .. }) = layer.factors.clone() else {
        return plain(layer);
    };
    let bare = LinearLayer { weight: layer.weight, bias: None, factors: None };
    let factors = layer.factors.map(|of| Factors { dropout: None, magnitude: None, ..of });
    let scaled = magnitude.after(plain(LinearLayer { factors, ..bare.clone() }), layer.bias);
    let Some(mask) = dropout else { return scaled };
    sum(chain([Arc::new(mask.clone()), scaled]), chain([Arc::new(DroppedPart(mask)), plain(bare)]))
}

impl Magnitude {
    /// `gains ⊙ op(x) + bias`
    pub fn after(self, op: AnyOp, bias: Option<Tensor>) -> AnyOp {
        chain([op, Arc::new(DoraScale { magnitude: self, bias })])
    }
}

struct DoraScale {
    magnitude: Magnitude,
    bias: Option<Tensor>,
}

impl Op for DoraScale {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let kept = self.magnitude.values.track_op().then(|| x.clone().keep());
        let y = cx.engine.dora(x.data, &self.magnitude, self.bias.as_ref())?;
        let is_needed = needs_dx || !self.trainable().is_empty();
        let backward = cx.backward(is_needed, move |engine, dy, gradients| {
            engine.bias_grad(&dy, self.bias.as_ref(), gradients)?;
            if let Some(x) = kept {
                engine.dora_grad(&x()?, &dy, &self.magnitude, gradients)?;
            }
            needs_dx.then(|| engine.dora(dy, &self.magnitude, None)).transpose()
        });
        Ok((y.into(), backward))
    }

    fn trainable(&self) -> Vec<Tensor> {
        tracked([&self.magnitude.values].into_iter().chain(&self.bias))
    }
}
