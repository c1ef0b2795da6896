//! A base model's matrices under transformers' names and llama.cpp's, from its config.

use std::sync::Arc;

use crate::arch::{self, Architecture, HEAD, LinearSpec};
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
    /// llama.cpp's, or why it would not apply factors here.
    pub name: Result<String, &'static str>,
    pub kind: Kind,
    /// As in the checkpoint.
    shape: [usize; 2],
    /// The size of a head, if llama.cpp's converter interleaves the two halves of each for RoPE.
    pub interleaved: Option<usize>,
}

impl Layout {
    pub fn of(base: &Checkpoint) -> Result<Self> {
        let config = base.config();
        let known = Architecture::describe(config)?.and_then(|one| Some((one.family.gguf?, one)));
        let (gguf, model) = known.ok_or_else(|| arch::not_exportable(config))?;
        let (names, spec) = (model.names, &model.spec);
        let (hidden, tied) = (spec.hidden_size, spec.is_tied());

        let outside = |path, name, kind, rows| Layer {
            path,
            name,
            kind,
            shape: [rows, hidden],
            interleaved: None,
        };
        let end = |path, name: &str, kind| {
            let why = "which is one tensor with its tied twin in llama.cpp";
            let name = if tied { Err(why) } else { Ok(name.into()) };
            outside(path, name, kind, spec.embeddings.vocab_size)
        };
        let mut layers = vec![end(names.path(names.tokens), "token_embd", Kind::Embedding)];
        if let Some(rows) = spec.embeddings.positions {
            let name = Err("where llama.cpp applies none");
            layers.push(outside(names.path(names.positions), name, Kind::Embedding, rows));
        }
        for (index, block) in spec.blocks.iter().enumerate() {
            let branches = names.linears(block, hidden).into_iter();
            for layer in branches.flat_map(|(inputs, output)| inputs.into_iter().chain([output])) {
                let LinearSpec { name, gguf_name, inputs, outputs, .. } = layer;
                let (kind, shape) = match names.is_conv1d {
                    true => (Kind::Conv1D, [inputs, outputs]),
                    false => (Kind::Linear, [outputs, inputs]),
                };
                layers.push(Layer {
                    path: format!("{}.{name}", names.block_path(index)),
                    name: Ok(format!("blk.{index}.{gguf_name}")),
                    kind,
                    shape,
                    interleaved: gguf.interleaved(gguf_name, block),
                });
            }
        }
        layers.push(end(HEAD.into(), "output", Kind::Linear));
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
