//! GPT-2.

use std::sync::Arc;

use super::decoder::{Decoder, Ends, Outline, ReadEnds};
use super::loader::Loader;
use super::tokens::Tokens;
use super::{LoadOptions, Sizes, config};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::kernels::attention::{Heads, Reach};
use crate::module_tree;
use crate::nn::{Embedding, Linear, Norm, Pass};
use crate::ops::{Activation, AnyOp, Mask, chain, residual};

const PREFIX: &str = "transformer.";

#[derive(Clone)]
pub(super) struct Gpt2 {
    transformer: Transformer,
    activation: Activation,
    embd_pdrop: f64,
    attn_pdrop: f64,
    resid_pdrop: f64,
}

#[derive(Clone)]
struct Transformer {
    wte: Embedding,
    wpe: Embedding,
    h: Vec<Block>,
    ln_f: Norm,
}

#[derive(Clone)]
struct Block {
    ln_1: Norm,
    attn: Attention,
    ln_2: Norm,
    mlp: Mlp,
}

#[derive(Clone)]
struct Attention {
    c_attn: Linear,
    c_proj: Linear,
    heads: Heads,
}

#[derive(Clone)]
struct Mlp {
    c_fc: Linear,
    c_proj: Linear,
}

module_tree!(Gpt2 { transformer });
module_tree!(Transformer { wte, wpe, h, ln_f });
module_tree!(Block { ln_1, attn, ln_2, mlp });
module_tree!(Attention { c_attn, c_proj });
module_tree!(Mlp { c_fc, c_proj });

impl Gpt2 {
    pub fn load<H>(
        checkpoint: &Checkpoint,
        options: &LoadOptions,
        ends: ReadEnds<H>,
    ) -> Result<(Self, H)> {
        let json = checkpoint.config();
        config::refuse(json, &["add_cross_attention", "pruned_heads"])?;
        let Sizes { vocabulary, hidden, inner, layers, queries: heads, size, tied, .. } =
            Sizes::of_gpt2(json)?;
        let positions = config::size(
            json,
            "max_position_embeddings",
            config::size(json, "n_positions", 1024)?,
        )?;
        let scale = if json.get_or("scale_attn_weights", true)? {
            (size as f32).sqrt().recip()
        } else {
            1.0
        };
        let scale_by_depth = json.get_or("scale_attn_by_inverse_layer_idx", false)?;
        let epsilon = config::positive(json, "layer_norm_epsilon", Some(1e-5))?;
        let function = config::activation(json, "activation_function", "gelu_new")?;
        let dropout = |key| config::dropout(json, key, 0.1, options);
        let (embd_pdrop, attn_pdrop, resid_pdrop) =
            (dropout("embd_pdrop")?, dropout("attn_pdrop")?, dropout("resid_pdrop")?);

        let mut weights = Loader::open(checkpoint, PREFIX, options)?;
        let norm = |weights: &mut Loader<'_>, path: &str| weights.layer_norm(path, hidden, epsilon);
        let (wte, head) =
            ends(&mut weights, Ends { embedding: "transformer.wte", tied, vocabulary, hidden })?;
        let wpe = weights.embedding("transformer.wpe", positions, hidden)?;
        let blocks = (0..layers).map(|i| {
            let path = |name| format!("transformer.h.{i}.{name}");
            let scale = if scale_by_depth { scale / (i + 1) as f32 } else { scale };
            Ok(Block {
                ln_1: norm(&mut weights, &path("ln_1"))?,
                attn: Attention {
                    c_attn: weights.conv1d(&path("attn.c_attn"), hidden, 3 * hidden)?,
                    c_proj: weights.conv1d(&path("attn.c_proj"), hidden, hidden)?,
                    heads: Heads { queries: heads, shared: heads, size, scale, reach: Reach::Past },
                },
                ln_2: norm(&mut weights, &path("ln_2"))?,
                mlp: Mlp {
                    c_fc: weights.conv1d(&path("mlp.c_fc"), hidden, inner)?,
                    c_proj: weights.conv1d(&path("mlp.c_proj"), inner, hidden)?,
                },
            })
        });
        let h = blocks.collect::<Result<_>>()?;
        let ln_f = norm(&mut weights, "transformer.ln_f")?;
        weights.finish("transformer.h.", &[".attn.bias", ".attn.masked_bias"])?;

        let transformer = Transformer { wte, wpe, h, ln_f };
        let activation = Activation { function, gated: false };
        Ok((Self { transformer, activation, embd_pdrop, attn_pdrop, resid_pdrop }, head))
    }
}

impl Decoder for Gpt2 {
    fn outline(&self) -> Outline<'_> {
        let Transformer { wte, wpe, h, ln_f } = &self.transformer;
        Outline {
            prefix: PREFIX,
            embedding: wte,
            blocks: h.len(),
            final_norm: ln_f,
            max_positions: Some(wpe.weight.base.rows()),
            default_targets: &["c_attn"],
        }
    }

    fn embed(&self, tokens: &Tokens<'_>) -> AnyOp {
        let Transformer { wte, wpe, .. } = &self.transformer;
        let pass = &tokens.pass;
        let sum = chain([
            wte.op(tokens.ids.clone(), pass),
            residual(wpe.op(tokens.positions.clone(), pass)),
        ]);
        Mask::after(sum, pass.mask("embedding", self.embd_pdrop, tokens.len()))
    }

    fn attention(&self, tokens: &Tokens<'_>) -> Vec<AnyOp> {
        let (pass, rows) = (&tokens.pass, tokens.len());
        let branch = |(i, Block { ln_1, attn, .. }): (usize, &Block)| {
            let branch = chain([
                ln_1.op(pass),
                Linear::op(&[&attn.c_attn], pass, rows),
                tokens.attend(i, attn.heads, self.attn_pdrop, None),
                Linear::op(&[&attn.c_proj], pass, rows),
            ]);
            Mask::after(branch, pass.mask(&format!("attention {i}"), self.resid_pdrop, rows))
        };
        self.transformer.h.iter().enumerate().map(branch).collect()
    }

    fn feed_forward(&self, block: usize, pass: &Pass, rows: usize) -> AnyOp {
        let Block { ln_2, mlp, .. } = &self.transformer.h[block];
        let branch = chain([
            ln_2.op(pass),
            Linear::op(&[&mlp.c_fc], pass, rows),
            Arc::new(self.activation),
            Linear::op(&[&mlp.c_proj], pass, rows),
        ]);
        Mask::after(branch, pass.mask(&format!("mlp {block}"), self.resid_pdrop, rows))
    }
}
