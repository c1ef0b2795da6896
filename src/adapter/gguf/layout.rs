//! A base model's matrices under transformers' names and llama.cpp's, from its config.

use std::sync::Arc;

use crate::arch::{self, Architecture, GgufWeight, HEAD, Purpose, Role};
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
    /// What llama.cpp has for its weight, or why it would not apply factors here. The first layer of
    /// experts is two tensors there.
    pub weights: Result<Vec<GgufWeight>, &'static str>,
    pub kind: Kind,
    /// As in the checkpoint.
    shape: Vec<usize>,
}

impl Layout {
    pub fn of(base: &Checkpoint) -> Result<Self> {
        let config = base.config();
        let known = Architecture::describe(config)?.and_then(|one| Some((one.family.gguf?, one)));
        let (gguf, model) = known.ok_or_else(|| arch::not_exportable(config))?;
        let (names, tied) = (model.names, model.spec.is_tied());
        let layer = |all: &[GgufWeight]| {
            let (weight, mut shape) = (&all[0], all[0].source_shape());
            let weights = match weight.layer {
                "token_embd" | "output" if tied => {
                    Err("which is one tensor with its tied twin in llama.cpp")
                }
                "position_embd" | "per_layer_token_embd" | "per_layer_model_proj" => {
                    Err("where llama.cpp applies none")
                }
                _ => Ok(all.into()),
            };
            let kind = match weight.role {
                Role::Table => Kind::Embedding,
                Role::Router => Kind::Router,
                Role::Experts => Kind::Experts(shape[0]),
                _ if names.is_conv1d && weight.block.is_some() => Kind::Conv1D,
                _ => Kind::Linear,
            };
            if kind == Kind::Conv1D {
                shape.reverse();
            }
            Layer { path: weight.source.trim_end_matches(".weight").into(), weights, kind, shape }
        };
        let mut matrices = gguf.weights(&model);
        matrices.retain(|weight| weight.role.is_matrix());
        let layers = matrices.chunk_by(|one, next| one.source == next.source).map(layer).collect();
        Ok(Self { architecture: gguf.architecture, prefix: names.prefix, layers, tied })
    }

    /// The first layer with the matrix of this one.
    fn tie(&self, index: usize) -> usize {
        if self.tied && index + 1 == self.layers.len() { 0 } else { index }
    }

    pub fn bare(&self) -> Plan {
        let parameters = self.layers.iter().enumerate().map(|(index, layer)| {
            let Layer { path, kind, shape, .. } = layer;
            Parameter::frozen(path, WEIGHT, Some(*kind), shape.clone(), self.tie(index))
        });
        let info =
            ModelInfo { purpose: Some(Purpose::LanguageModel), ..ModelInfo::new().head(HEAD) };
        Plan::bare(parameters.collect(), info)
    }

    pub fn matrix(&self, base: &Checkpoint, index: usize) -> Result<Arc<Matrix>> {
        let Layer { path, kind, shape, .. } = &self.layers[self.tie(index)];
        let (&last, others) = shape.split_last().expect("it is a matrix");
        let rows = others.iter().product();
        let shape = if *kind == Kind::Conv1D { [last, rows] } else { [rows, last] };
        Weights::open(base, self.prefix)?.matrix(path, shape, *kind == Kind::Conv1D).map(Arc::new)
    }
}
