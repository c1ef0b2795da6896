//! What a block with experts has beside these: the router, and perhaps a shared expert.

use std::sync::Arc;

use candle_core::{Device, Tensor};

use super::loader::Loader;
use super::named::Group;
use crate::arch::{Architecture, EXPERT_BIASES, ExpertsSpec};
use crate::engine::kernels::activation::Function;
use crate::error::Result;
use crate::module_tree;
use crate::nn::{Linear, Pass};
use crate::ops::{Activation, AnyOp, Experts, Gate, LinearLayer, chain, sum, weighted};

#[derive(Clone)]
pub(super) struct Mixture {
    spec: ExpertsSpec,
    /// In the order of [`beside_experts`](crate::arch::Names::beside_experts).
    layers: Group<Linear>,
    /// Those of the experts' two layers, on the host. They stay frozen.
    biases: [Option<Tensor>; 2],
}

module_tree!(Mixture { layers as "" });

impl Mixture {
    /// That of the block with this index, if it has one.
    pub fn load(
        weights: &mut Loader<'_>,
        model: &Architecture,
        index: usize,
    ) -> Result<Option<Self>> {
        let (mlp, hidden) = (model.spec.blocks[index].mlp, model.spec.hidden_size);
        let Some(spec) = mlp.experts else { return Ok(None) };
        let path = model.names.block_path(index) + ".";
        let layers = model.names.beside_experts(mlp, hidden).into_iter();
        let layers = layers.map(|layer| weights.block_linear(&path, layer));
        let layers = Group(layers.collect::<Result<_>>()?);
        let mut bias = |at: usize, outputs: usize| -> Result<_> {
            let name = format!("{path}{}", EXPERT_BIASES[at]);
            let values = mlp.bias.then(|| weights.numbers(&name, &[spec.routing.experts, outputs]));
            Ok(values.transpose()?.map(|values| Tensor::new(values, &Device::Cpu)).transpose()?)
        };
        let biases = [bias(0, 2 * mlp.intermediate_size)?, bias(1, hidden)?];
        Ok(Some(Self { spec, layers, biases }))
    }

    /// The whole feed-forward network, given the experts' two layers.
    pub fn op(
        &self,
        experts: [&Linear; 2],
        activation: Activation,
        pass: &Pass,
        rows: usize,
    ) -> AnyOp {
        let (own, linear) = (self.layers.layers(), |layers| Linear::op(layers, pass, rows));
        let layer = |at: usize| LinearLayer {
            bias: self.biases[at].clone(),
            ..experts[at].projection(pass, rows).layer
        };
        let routed = Arc::new(Experts {
            router: linear(&own[..1]),
            routing: self.spec.routing,
            layers: [0, 1].map(layer),
            gate: self.spec.clamped.map_or(Gate::Plain(activation), Gate::Clamped),
            probe: pass.probe().cloned(),
        });
        if self.spec.shared_size.is_none() {
            return routed;
        }
        let shared = chain([linear(&own[1..3]), Arc::new(activation), linear(&own[3..4])]);
        let sigmoid = Arc::new(Activation { function: Function::Sigmoid, gated: false });
        sum(routed, weighted(shared, chain([linear(&own[4..]), sigmoid])))
    }
}
