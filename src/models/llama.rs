//! Llama, and the [families](super::family) that share its layout.

use std::sync::Arc;

use super::decoder::{Decoder, Ends, Outline, ReadEnds};
use super::family::Family;
use super::loader::Loader;
use super::tokens::Tokens;
use super::{LoadOptions, Sizes, config, rope};
use crate::checkpoint::{Checkpoint, token_ids};
use crate::error::Result;
use crate::kernels::attention::{Heads, Reach};
use crate::module_tree;
use crate::nn::{Embedding, Linear, Norm, Pass};
use crate::ops::{Activation, Angles, AnyOp, PerHead, Rope, chain};

const PREFIX: &str = "model.";

#[derive(Clone)]
pub(super) struct Llama {
    model: Body,
    heads: Heads,
    frequencies: Vec<f32>,
    activation: Activation,
    attention_dropout: f64,
}

#[derive(Clone)]
struct Body {
    embed_tokens: Embedding,
    layers: Vec<Block>,
    norm: Norm,
}

#[derive(Clone)]
struct Block {
    input_layernorm: Norm,
    self_attn: Attention,
    post_attention_layernorm: Norm,
    mlp: Mlp,
}

#[derive(Clone)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    q_norm: Option<Norm>,
    k_norm: Option<Norm>,
    reach: Reach,
}

#[derive(Clone)]
struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

module_tree!(Llama { model });
module_tree!(Body { embed_tokens, layers, norm });
module_tree!(Block { input_layernorm, self_attn, post_attention_layernorm, mlp });
module_tree!(Attention { q_proj, k_proj, v_proj, o_proj, q_norm, k_norm });
module_tree!(Mlp { gate_proj, up_proj, down_proj });

impl Llama {
    pub fn load<H>(
        checkpoint: &Checkpoint,
        options: &LoadOptions,
        ends: ReadEnds<H>,
    ) -> Result<(Self, H)> {
        let json = checkpoint.config();
        let family = Family::read(checkpoint.model_type(), json)?;
        let Sizes { vocabulary, hidden, inner, layers, queries, shared, size, tied } =
            Sizes::of_family(json, &family)?;
        let heads = Heads {
            queries,
            shared,
            size,
            scale: (size as f32).sqrt().recip(),
            reach: Reach::Past,
        };
        let frequencies = rope::frequencies(json, size)?;
        let epsilon = config::positive(json, "rms_norm_eps", Some(1e-6))?;
        let activation =
            Activation { function: config::activation(json, "hidden_act", "silu")?, gated: true };
        let attention_dropout = config::dropout(json, "attention_dropout", 0.0, options)?;
        let Family { qkv_bias, output_bias, mlp_bias, .. } = family;

        let mut weights = Loader::open(checkpoint, PREFIX, options)?;
        let norm = |weights: &mut Loader<'_>, path: &str, width| {
            Norm::rms(&weights.vector(&format!("{path}.weight"), width)?, epsilon)
        };
        let (mut embed_tokens, head) =
            ends(&mut weights, Ends { embedding: "model.embed_tokens", tied, vocabulary, hidden })?;
        embed_tokens.padding = token_ids(json, "pad_token_id")?.first().copied();
        let blocks = (0..layers).map(|i| {
            let path = |name| format!("model.layers.{i}.{name}");
            let [q_norm, k_norm] = ["self_attn.q_norm", "self_attn.k_norm"].map(|name| {
                family.head_norms.then(|| norm(&mut weights, &path(name), size)).transpose()
            });
            let mut linear =
                |name, inputs, outputs, bias| weights.linear(&path(name), inputs, outputs, bias);
            Ok(Block {
                self_attn: Attention {
                    q_proj: linear("self_attn.q_proj", hidden, heads.width(), qkv_bias)?,
                    k_proj: linear("self_attn.k_proj", hidden, heads.shared_width(), qkv_bias)?,
                    v_proj: linear("self_attn.v_proj", hidden, heads.shared_width(), qkv_bias)?,
                    o_proj: linear("self_attn.o_proj", heads.width(), hidden, output_bias)?,
                    q_norm: q_norm?,
                    k_norm: k_norm?,
                    reach: family.reach(json, i, layers)?,
                },
                mlp: Mlp {
                    gate_proj: linear("mlp.gate_proj", hidden, inner, mlp_bias)?,
                    up_proj: linear("mlp.up_proj", hidden, inner, mlp_bias)?,
                    down_proj: linear("mlp.down_proj", inner, hidden, mlp_bias)?,
                },
                input_layernorm: norm(&mut weights, &path("input_layernorm"), hidden)?,
                post_attention_layernorm: norm(
                    &mut weights,
                    &path("post_attention_layernorm"),
                    hidden,
                )?,
            })
        });
        let layers = blocks.collect::<Result<_>>()?;
        let model = Body { embed_tokens, layers, norm: norm(&mut weights, "model.norm", hidden)? };
        weights.finish("model.layers.", &[".rotary_emb.inv_freq"])?;
        Ok((Self { model, heads, frequencies, activation, attention_dropout }, head))
    }
}

impl Decoder for Llama {
    fn outline(&self) -> Outline<'_> {
        Outline {
            prefix: PREFIX,
            embedding: &self.model.embed_tokens,
            blocks: self.model.layers.len(),
            final_norm: &self.model.norm,
            max_positions: None,
            default_targets: &["q_proj", "v_proj"],
        }
    }

    fn embed(&self, tokens: &Tokens<'_>) -> AnyOp {
        self.model.embed_tokens.op(tokens.ids.clone(), &tokens.pass)
    }

    fn attention(&self, tokens: &Tokens<'_>) -> Vec<AnyOp> {
        let (pass, rows) = (&tokens.pass, tokens.len());
        let angles = Angles::new(&self.frequencies, &tokens.positions);
        let rope: AnyOp = Arc::new(Rope { angles, heads: self.heads.queries + self.heads.shared });
        let branch = |(i, block): (usize, &Block)| {
            let Attention { q_proj, k_proj, v_proj, o_proj, q_norm, k_norm, reach } =
                &block.self_attn;
            let heads = Heads { reach: *reach, ..self.heads };
            let keys = heads.width()..heads.width() + heads.shared_width();
            let norms = [(q_norm, 0..keys.start), (k_norm, keys)].map(|(norm, cols)| {
                Some(Arc::new(PerHead { op: norm.as_ref()?.op(pass), cols, size: heads.size })
                    as AnyOp)
            });
            let before =
                [block.input_layernorm.op(pass), Linear::op(&[q_proj, k_proj, v_proj], pass, rows)];
            chain(before.into_iter().chain(norms.into_iter().flatten()).chain([
                rope.clone(),
                tokens.attend(i, heads, self.attention_dropout, None),
                Linear::op(&[o_proj], pass, rows),
            ]))
        };
        self.model.layers.iter().enumerate().map(branch).collect()
    }

    fn feed_forward(&self, block: usize, pass: &Pass, rows: usize) -> AnyOp {
        let Block { post_attention_layernorm, mlp, .. } = &self.model.layers[block];
        chain([
            post_attention_layernorm.op(pass),
            Linear::op(&[&mlp.gate_proj, &mlp.up_proj], pass, rows),
            Arc::new(self.activation),
            Linear::op(&[&mlp.down_proj], pass, rows),
        ])
    }
}
