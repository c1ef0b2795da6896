//! A base model's matrices under transformers' names and llama.cpp's, from its config.

use std::sync::Arc;

use crate::checkpoint::{Checkpoint, Weights};
use crate::error::{Result, ensure};
use crate::kernels::Matrix;
use crate::lora::{Parameter, Plan};
use crate::models::{FAMILIES, HEAD, Sizes};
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
        let unknown = || {
            let (name, known) = (base.model_type(), FAMILIES.join(", "));
            base.config()
                .error(format!("the architecture `{name}` cannot be exported; gpt2, {known} can"))
        };
        let architecture = match base.model_type() {
            "llama" | "mistral" => "llama",
            "qwen2" => "qwen2",
            "qwen3" => "qwen3",
            "gpt2" => "gpt2",
            _ => return Err(unknown()),
        };
        let Sizes { vocabulary, hidden, inner, layers: blocks, queries, shared, size, tied } =
            Sizes::of(base)?.ok_or_else(unknown)?;
        ensure!(blocks <= 1 << 12, Model, "{} cannot have {blocks} layers", base.name());
        let (prefix, embedding, list, kind, parts) = if architecture == "gpt2" {
            let parts = vec![
                ("attn.c_attn", "attn_qkv", [hidden, 3 * hidden]),
                ("attn.c_proj", "attn_output", [hidden, hidden]),
                ("mlp.c_fc", "ffn_up", [hidden, inner]),
                ("mlp.c_proj", "ffn_down", [inner, hidden]),
            ];
            ("transformer.", "wte", "h", Kind::Conv1D, parts)
        } else {
            let parts = vec![
                ("self_attn.q_proj", "attn_q", [queries * size, hidden]),
                ("self_attn.k_proj", "attn_k", [shared * size, hidden]),
                ("self_attn.v_proj", "attn_v", [shared * size, hidden]),
                ("self_attn.o_proj", "attn_output", [hidden, queries * size]),
                ("mlp.gate_proj", "ffn_gate", [inner, hidden]),
                ("mlp.up_proj", "ffn_up", [inner, hidden]),
                ("mlp.down_proj", "ffn_down", [hidden, inner]),
            ];
            ("model.", "embed_tokens", "layers", Kind::Linear, parts)
        };

        let end = |path, name: &str, kind| {
            let why = "which is one tensor with its tied twin in llama.cpp";
            let name = if tied { Err(why) } else { Ok(name.into()) };
            Layer { path, name, kind, shape: [vocabulary, hidden], interleaved: None }
        };
        let mut layers = vec![end(format!("{prefix}{embedding}"), "token_embd", Kind::Embedding)];
        if architecture == "gpt2" {
            let (name, positions) =
                (Err("where llama.cpp applies none"), base.context_length()?.unwrap_or(1024));
            let path = format!("{prefix}wpe");
            layers.push(Layer {
                path,
                name,
                kind: Kind::Embedding,
                shape: [positions, hidden],
                interleaved: None,
            });
        }
        for block in 0..blocks {
            layers.extend(parts.iter().map(|&(path, name, shape)| {
                Layer {
                    path: format!("{prefix}{list}.{block}.{path}"),
                    name: Ok(format!("blk.{block}.{name}")),
                    kind,
                    shape,
                    interleaved: (architecture == "llama" && ["attn_q", "attn_k"].contains(&name))
                        .then_some(size),
                }
            }));
        }
        layers.push(end(HEAD.into(), "output", Kind::Linear));
        Ok(Self { architecture, prefix, layers, tied })
    }

    fn is_tied_head(&self, index: usize) -> bool {
        self.tied && index + 1 == self.layers.len()
    }

    pub fn bare(&self) -> Plan {
        let parameters =
            self.layers.iter().enumerate().map(|(index, Layer { path, kind, shape, .. })| {
                Parameter::frozen(
                    path,
                    WEIGHT,
                    Some(*kind),
                    shape.into(),
                    if self.is_tied_head(index) { 0 } else { index },
                )
            });
        Plan::bare(
            parameters.collect(),
            ModelInfo { task: Some("CAUSAL_LM"), ..ModelInfo::new().head(HEAD) },
        )
    }

    pub fn matrix(&self, base: &Checkpoint, index: usize) -> Result<Arc<Matrix>> {
        let Layer { path, kind, shape: [first, second], .. } =
            &self.layers[if self.is_tied_head(index) { 0 } else { index }];
        let shape = if *kind == Kind::Conv1D { [*second, *first] } else { [*first, *second] };
        Weights::open(base, self.prefix)?.matrix(path, shape, *kind == Kind::Conv1D).map(Arc::new)
    }
}
