//! A mixture of experts. The tokens are grouped by expert, and each group is one call of each layer.

use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::linear::a_and_b;
use super::op::{AnyOp, Backward, Context, Op, Output, Value, run, tracked};
use super::probe::Probe;
use super::routing::{Routes, Routing};
use crate::engine::kernels::activation::ClampedSwiglu;
use crate::engine::{
    Activation, Array, Engine, Gradients, Kept, LinearBackward, LinearLayer, Operand,
    PointwiseBackward, Saved, Waiting,
};

/// It keeps its input, and for each token and chosen expert what the first layer gives.
pub(crate) struct Experts {
    /// Gives a logit for each expert.
    pub router: AnyOp,
    pub routing: Routing,
    /// The first and the second layer of all [experts](LinearLayer::expert).
    pub layers: [LinearLayer; 2],
    pub gate: Gate,
    pub probe: Option<Arc<dyn Probe>>,
}

/// What lies between an expert's two layers.
#[derive(Clone, Copy)]
pub(crate) enum Gate {
    Plain(Activation),
    Clamped(ClampedSwiglu),
}

impl Gate {
    fn forward(self, engine: &dyn Engine, x: &Array) -> Result<Array> {
        match self {
            Self::Plain(how) => engine.activation(x, how),
            Self::Clamped(how) => engine.clamped_swiglu(x, how),
        }
    }

    fn backward(self, engine: &dyn Engine, x: Array, dy: Array) -> Result<Array> {
        let (waiting, gradients) = (&Waiting::default(), &mut Gradients::default());
        match self {
            Self::Plain(how) => {
                engine.activation_backward(PointwiseBackward { x, dy, waiting, gradients }, how)
            }
            Self::Clamped(how) => engine.clamped_swiglu_backward(x, &dy, how),
        }
    }
}

/// What one expert keeps for the backward pass.
struct Group {
    layers: [LinearLayer; 2],
    saved: [Saved; 2],
    /// The first layer's output.
    inner: Array,
    /// One column.
    weights: Array,
}

/// What the whole op keeps.
struct Way {
    op: Arc<Experts>,
    x: Kept,
    routes: Routes,
    groups: Vec<Group>,
    router: Backward,
    needs_dx: bool,
    cx: Context,
}

fn from_host(values: Vec<f32>, cols: usize, cx: &Context) -> Result<Array> {
    Ok(cx.engine.import(&Tensor::from_vec(values, ((), cols), cx.backend.device())?))
}

impl Experts {
    /// The experts' weighted outputs if these are `wanted`, and the backward pass.
    fn run(
        self: Arc<Self>,
        x: Value,
        [needs_dx, wanted]: [bool; 2],
        cx: &Context,
    ) -> Result<(Option<Array>, Backward)> {
        let (engine, is_needed) = (&*cx.engine, needs_dx || !self.trainable().is_empty());
        let (logits, router) = self.router.clone().forward(x.clone(), needs_dx, &cx.precise())?;
        let routes = Routes::new(logits.data.on_host()?.to_vec(), self.routing);
        let (all_weights, mut done) = (from_host(routes.weights(), 1, cx)?, 0);
        let (mut groups, mut outputs) = (Vec::new(), Vec::new());
        for (expert, tokens) in routes.groups() {
            let [up, down] =
                self.layers.each_ref().map(|all| all.expert(expert, cx.backend.device()));
            let layers = [up?, down?];
            let weights = engine.narrow(&all_weights, 0, done..done + tokens.len())?;
            done += tokens.len();
            let own = engine.select_rows(&x.data, tokens)?;
            let (inner, first) = engine.linear(&own, &layers[..1], false)?;
            let gated = self.gate.forward(engine, &inner)?;
            for (layer, x) in layers.iter().zip([&own, &gated]) {
                if let (Some(probe), Operand::Frozen(weight)) = (&self.probe, &layer.weight) {
                    probe.expert_input(weight, x)?;
                }
            }
            let second = if wanted {
                let (y, saved) = engine.linear(&gated, &layers[1..], false)?;
                outputs.push(engine.scale_rows(y, &weights)?);
                saved
            } else {
                engine.linear_saved(&gated, &layers[1..])?
            };
            groups.extend(is_needed.then_some(Group {
                layers,
                saved: [first, second],
                inner,
                weights,
            }));
        }
        let y = wanted.then(|| engine.sum_picked(outputs, &routes.places, self.routing.per_token));
        let way = Way { op: self, x: x.keep(), routes, groups, router, needs_dx, cx: cx.clone() };
        Ok((y.transpose()?, cx.backward(is_needed, |_, dy, gradients| way.back(dy, gradients))))
    }
}

impl Way {
    fn back(self, dy: Array, gradients: &mut Gradients) -> Result<Option<Array>> {
        let Self { op, x, routes, groups, router, needs_dx, cx } = self;
        let (engine, mut own) = (&*cx.engine, Gradients::default());
        let trains = op.layers.each_ref().map(|all| !tracked(a_and_b(&all.factors)).is_empty());
        let x = trains[0].then(|| x()).transpose()?;
        let (mut parts, mut products, mut experts) = (Vec::new(), Vec::new(), Vec::new());
        for ((expert, tokens), group) in routes.groups().zip(groups) {
            let Group { layers, saved: [first, second], inner, weights } = group;
            let mut back = |at: usize, x: Option<Array>, saved, dy, needs_dx| {
                let x = x.map(|x| Arc::new(move || Ok(x.clone())) as Kept);
                let layers = &layers[at..=at];
                let call = LinearBackward { layers, x, waiting: None, saved, dy, needs_dx };
                engine.linear_backward(call, &mut own)
            };
            let dy = engine.scale_rows(engine.select_rows(&dy, tokens)?, &weights)?;
            let gated = op.gate.forward(engine, &inner)?;
            let dgated = back(1, trains[1].then(|| gated.clone()), second, dy.clone(), true)?;
            let dgated = dgated.expect("it was asked for");
            if router.is_some() {
                // This is `dy · output`, without the output.
                let mut product = engine.dot_rows(&dgated, &gated)?;
                if let Some(bias) = &layers[1].bias {
                    let bias = engine.import(&bias.unsqueeze(0)?);
                    product = engine.add(product, &engine.dot_rows(&dy, &bias)?)?;
                }
                products.push(product);
            }
            let x = x.as_ref().map(|all| engine.select_rows(all, tokens)).transpose()?;
            parts.extend(back(0, x, first, op.gate.backward(engine, inner, dgated)?, needs_dx)?);
            experts.push((expert, layers));
        }
        for (at, all) in op.layers.iter().enumerate() {
            for (side, whole) in a_and_b(&all.factors).enumerate() {
                let slices = experts.iter().filter_map(|(expert, layers)| {
                    Some((*expert, a_and_b(&layers[at].factors).nth(side)?))
                });
                gradients.add_slices((whole, op.routing.experts), slices, &mut own)?;
            }
        }
        if router.is_none() {
            return Ok(None);
        }
        let dlogits = routes.backward(&engine.cat(products, 0)?.on_host()?);
        let through_router = run(router, from_host(dlogits, op.routing.experts, &cx)?, gradients)?;
        let with_experts =
            |dx| engine.add(engine.sum_picked(parts, &routes.places, op.routing.per_token)?, &dx);
        through_router.map(with_experts).transpose()
    }
}

impl Op for Experts {
    fn forward(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Output {
        let (y, backward) = self.run(x, [needs_dx, true], cx)?;
        Ok((y.expect("it was asked for").into(), backward))
    }

    fn backward_only(self: Arc<Self>, x: Value, needs_dx: bool, cx: &Context) -> Result<Backward> {
        Ok(self.run(x, [needs_dx, false], cx)?.1)
    }

    fn parts(&self) -> &[AnyOp] {
        std::slice::from_ref(&self.router)
    }

    fn trainable(&self) -> Vec<Tensor> {
        let factors = self.layers.iter().flat_map(|layer| a_and_b(&layer.factors));
        [self.router.trainable(), tracked(factors)].concat()
    }
}
