//! Llama, and the models that share its layout, such as SmolLM2.

use std::sync::Arc;

use super::decoder::{Decoder, Ends, Outline, ReadEnds};
use super::loader::Loader;
use super::tokens::Tokens;
use super::{LoadOptions, config, rope};
use crate::checkpoint::{Checkpoint, token_ids};
use crate::error::Result;
use crate::kernels::attention::Heads;
use crate::module_tree;
use crate::nn::{Embedding, Linear, Norm, Pass};
use crate::ops::{Activation, Angles, AnyOp, Rope, chain};

const PREFIX: &str = "model.";

pub(super) struct Llama {
    model: Body,
    heads: Heads,
    frequencies: Vec<f32>,
    activation: Activation,
    attention_dropout: f64,
}

struct Body {
    embed_tokens: Embedding,
    layers: Vec<Block>,
    norm: Norm,
}

struct Block {
    input_layernorm: Norm,
    self_attn: Attention,
    post_attention_layernorm: Norm,
    mlp: Mlp,
}

struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
}

struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

module_tree!(Llama { model });
module_tree!(Body { embed_tokens, layers, norm });
module_tree!(Block { input_layernorm, self_attn, post_attention_layernorm, mlp });
module_tree!(Attention { q_proj, k_proj, v_proj, o_proj });
module_tree!(Mlp { gate_proj, up_proj, down_proj });

impl Llama {
    pub fn load<H>(
        checkpoint: &Checkpoint,
        options: &LoadOptions,
        ends: ReadEnds<H>,
    ) -> Result<(Self, H)> {
        let json = checkpoint.config();
        let vocabulary = config::size(json, "vocab_size", 32_000)?;
        let hidden = config::size(json, "hidden_size", 4096)?;
        let inner = config::size(json, "intermediate_size", 11_008)?;
        let layers = config::size(json, "num_hidden_layers", 32)?;
        let queries = config::size(json, "num_attention_heads", 32)?;
        let shared = config::size(json, "num_key_value_heads", queries)?;
        let size = config::size(json, "head_dim", hidden / queries)?;
        if !queries.is_multiple_of(shared) {
            return Err(json.error(format!("`num_attention_heads` ({queries}) is no multiple of `num_key_value_heads` ({shared})")));
        }
        let heads =
            Heads { queries, shared, size, scale: (size as f32).sqrt().recip(), causal: true };
        let frequencies = rope::frequencies(json, size)?;
        let epsilon = config::positive(json, "rms_norm_eps", Some(1e-6))?;
        let activation =
            Activation { function: config::activation(json, "hidden_act", "silu")?, gated: true };
        let attention_dropout = config::dropout(json, "attention_dropout", 0.0, options)?;
        let (attention_bias, mlp_bias) =
            (json.get_or("attention_bias", false)?, json.get_or("mlp_bias", false)?);
        let tied = json.get_or("tie_word_embeddings", false)?;

        let mut weights = Loader::open(checkpoint, PREFIX, options)?;
        let norm = |weights: &mut Loader<'_>, path: &str| {
            Norm::rms(&weights.vector(&format!("{path}.weight"), hidden)?, epsilon)
        };
        let (mut embed_tokens, head) =
            ends(&mut weights, Ends { embedding: "model.embed_tokens", tied, vocabulary, hidden })?;
        embed_tokens.padding = token_ids(json, "pad_token_id")?.first().copied();
        let blocks = (0..layers).map(|i| {
            let path = |name| format!("model.layers.{i}.{name}");
            let mut linear =
                |name, inputs, outputs, bias| weights.linear(&path(name), inputs, outputs, bias);
            Ok(Block {
                self_attn: Attention {
                    q_proj: linear("self_attn.q_proj", hidden, heads.width(), attention_bias)?,
                    k_proj: linear(
                        "self_attn.k_proj",
                        hidden,
                        heads.shared_width(),
                        attention_bias,
                    )?,
                    v_proj: linear(
                        "self_attn.v_proj",
                        hidden,
                        heads.shared_width(),
                        attention_bias,
                    )?,
                    o_proj: linear("self_attn.o_proj", heads.width(), hidden, attention_bias)?,
                },
                mlp: Mlp {
                    gate_proj: linear("mlp.gate_proj", hidden, inner, mlp_bias)?,
                    up_proj: linear("mlp.up_proj", hidden, inner, mlp_bias)?,
                    down_proj: linear("mlp.down_proj", inner, hidden, mlp_bias)?,
                },
                input_layernorm: norm(&mut weights, &path("input_layernorm"))?,
                post_attention_layernorm: norm(&mut weights, &path("post_attention_layernorm"))?,
            })
        });
        let layers = blocks.collect::<Result<_>>()?;
        let model = Body { embed_tokens, layers, norm: norm(&mut weights, "model.norm")? };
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
            let Attention { q_proj, k_proj, v_proj, o_proj } = &block.self_attn;
            chain([
                block.input_layernorm.op(pass),
                Linear::op(&[q_proj, k_proj, v_proj], pass, rows),
                rope.clone(),
                tokens.attend(i, self.heads, self.attention_dropout, None),
                Linear::op(&[o_proj], pass, rows),
            ])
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
