//! A base model's matrices under transformers' names and llama.cpp's, from its config.

use std::sync::Arc;

use crate::arch::{self, Architecture, GgufWeight, HEAD, Order, Role};
use crate::checkpoint::{Checkpoint, Weights};
use crate::engine::kernels::Matrix;
use crate::error::Result;
use crate::lora::{Parameter, Plan};
use crate::nn::{Kind, ModelInfo, WEIGHT};

pub(super) struct Layout {
    pub architecture: &'static str,
    prefix: &'static str,
    /// The token embedding is first, and the head last.
    pub layers: Vec<Layer>,
    tied: bool,
}

pub(super) struct Layer {
    pub path: String,
    /// Its weight's in llama.cpp, or why it would not apply factors here.
    pub name: Result<String, &'static str>,
    pub kind: Kind,
    /// As in the checkpoint.
    shape: [usize; 2],
    /// Where llama.cpp's converter puts the outputs or the inputs in another order.
    pub outputs: Option<Order>,
    pub inputs: Option<Order>,
}

impl Layout {
    pub fn of(base: &Checkpoint) -> Result<Self> {
        let config = base.config();
        let known = Architecture::describe(config)?.and_then(|one| Some((one.family.gguf?, one)));
        let (gguf, model) = known.ok_or_else(|| arch::not_exportable(config))?;
        let (names, tied) = (model.names, model.spec.is_tied());
        let layer = |weight: GgufWeight| {
            let name = match weight.layer {
                "token_embd" | "output" if tied => {
                    Err("which is one tensor with its tied twin in llama.cpp")
                }
                "position_embd" | "per_layer_token_embd" | "per_layer_model_proj" => {
                    Err("where llama.cpp applies none")
                }
                _ => Ok(weight.name()),
            };
            let (rows, cols) = (weight.shape[0], weight.shape[1]);
            let (kind, shape) = match weight.role {
                Role::Table => (Kind::Embedding, [rows, cols]),
                _ if names.is_conv1d && weight.block.is_some() => (Kind::Conv1D, [cols, rows]),
                _ => (Kind::Linear, [rows, cols]),
            };
            let path = weight.source.trim_end_matches(".weight").into();
            Layer { path, name, kind, shape, outputs: weight.rows, inputs: weight.columns }
        };
        let matrices = gguf.weights(&model).into_iter().filter(|weight| weight.role.is_matrix());
        let layers = matrices.map(layer).collect();
        Ok(Self { architecture: gguf.architecture, prefix: names.prefix, layers, tied })
    }

    /// The first layer with the matrix of this one.
    fn tie(&self, index: usize) -> usize {
        if self.tied && index + 1 == self.layers.len() { 0 } else { index }
    }

    pub fn bare(&self) -> Plan {
        let parameters = self.layers.iter().enumerate().map(|(index, layer)| {
            let Layer { path, kind, shape, .. } = layer;
            Parameter::frozen(path, WEIGHT, Some(*kind), shape.into(), self.tie(index))
        });
        let info = ModelInfo { task: Some("CAUSAL_LM"), ..ModelInfo::new().head(HEAD) };
        Plan::bare(parameters.collect(), info)
    }

    pub fn matrix(&self, base: &Checkpoint, index: usize) -> Result<Arc<Matrix>> {
        let Layer { path, kind, shape: [first, second], .. } = &self.layers[self.tie(index)];
        let shape = if *kind == Kind::Conv1D { [*second, *first] } else { [*first, *second] };
        Weights::open(base, self.prefix)?.matrix(path, shape, *kind == Kind::Conv1D).map(Arc::new)
    }
}
