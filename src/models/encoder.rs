//! The parts that BERT, RoBERTa and DeBERTa share.

use std::sync::Arc;

use super::loader::Loader;
use super::tokens::Tokens;
use super::{LoadOptions, config};
use crate::checkpoint::token_ids;
use crate::error::Result;
use crate::json::Json;
use crate::kernels::activation::Function;
use crate::kernels::attention::{Heads, Reach};
use crate::module_tree;
use crate::nn::{Embedding, Layer, LayerMut, Linear, ModuleTree, Norm, Pass, join_path};
use crate::ops::{Activation, AnyOp, Mask, Positions, Rows, chain, checkpointed, residual};

/// What the three configs spell alike.
#[derive(Clone, Copy)]
pub(super) struct Settings {
    pub vocabulary: usize,
    pub hidden: usize,
    pub layers: usize,
    pub heads: Heads,
    pub inner: usize,
    pub positions: usize,
    pub types: usize,
    pub epsilon: f64,
    pub function: Function,
    pub padding: Option<u32>,
    pub dropout: f64,
    pub attention_dropout: f64,
}

/// An architecture's values for keys that a config leaves out.
pub(super) struct Defaults {
    pub vocabulary: usize,
    pub hidden: usize,
    pub layers_and_heads: usize,
    pub types: usize,
    pub epsilon: f64,
    pub padding: u32,
}

impl Settings {
    pub fn read(json: &Json, options: &LoadOptions, defaults: Defaults) -> Result<Self> {
        config::refuse(json, &["is_decoder", "add_cross_attention", "pruned_heads"])?;
        let hidden = config::size(json, "hidden_size", defaults.hidden)?;
        let heads = config::size(json, "num_attention_heads", defaults.layers_and_heads)?;
        if !hidden.is_multiple_of(heads) {
            return Err(json.error(format!(
                "`hidden_size` ({hidden}) is no multiple of `num_attention_heads` ({heads})"
            )));
        }
        let size = config::size(json, "attention_head_size", hidden / heads)?;
        let padding = json
            .fields
            .contains_key("pad_token_id")
            .then(|| token_ids(json, "pad_token_id"))
            .transpose()?;
        Ok(Self {
            vocabulary: config::size(json, "vocab_size", defaults.vocabulary)?,
            hidden,
            layers: config::size(json, "num_hidden_layers", defaults.layers_and_heads)?,
            heads: Heads {
                queries: heads,
                shared: heads,
                size,
                scale: (size as f32).sqrt().recip(),
                reach: Reach::All,
            },
            inner: config::size(json, "intermediate_size", 4 * defaults.hidden)?,
            positions: config::size(json, "max_position_embeddings", 512)?,
            types: json.get_or("type_vocab_size", defaults.types)?,
            epsilon: config::positive(json, "layer_norm_eps", Some(defaults.epsilon))?,
            function: config::activation(json, "hidden_act", "gelu")?,
            padding: padding.map_or(Some(defaults.padding), |ids| ids.first().copied()),
            dropout: config::dropout(json, "hidden_dropout_prob", 0.1, options)?,
            attention_dropout: config::dropout(json, "attention_probs_dropout_prob", 0.1, options)?,
        })
    }
}

/// A module under a name that depends on the architecture.
#[derive(Clone)]
pub(super) struct Named<T>(pub &'static str, pub T);

impl<T: ModuleTree> ModuleTree for Named<T> {
    fn visit(
        &self,
        path: &str,
        visitor: &mut dyn FnMut(&str, Layer<'_>) -> Result<()>,
    ) -> Result<()> {
        self.1.visit(&join_path(path, self.0), visitor)
    }

    fn visit_mut(
        &mut self,
        path: &str,
        visitor: &mut dyn FnMut(&str, LayerMut<'_>) -> Result<()>,
    ) -> Result<()> {
        self.1.visit_mut(&join_path(path, self.0), visitor)
    }
}

#[derive(Clone)]
pub(super) struct Embeddings {
    pub word_embeddings: Embedding,
    pub position_embeddings: Option<Embedding>,
    pub token_type_embeddings: Option<Embedding>,
    embed_proj: Option<Linear>,
    norm: Norm,
}

#[derive(Clone)]
pub(super) struct Block {
    pub attention: Attention,
    intermediate: Linear,
    output: Output,
}

#[derive(Clone)]
pub(super) struct Attention {
    pub query: Named<Linear>,
    pub key: Named<Linear>,
    value: Named<Linear>,
    /// DeBERTa's projections of distances, where they are not `query` and `key`.
    pub pos_key_proj: Option<Linear>,
    pub pos_query_proj: Option<Linear>,
    output: Output,
}

/// The end of a branch: a projection, and the norm after the residual sum.
#[derive(Clone)]
struct Output {
    dense: Linear,
    norm: Norm,
}

module_tree!(Embeddings { word_embeddings, position_embeddings, token_type_embeddings, embed_proj, norm as "LayerNorm" });
module_tree!(Block { attention, intermediate as "intermediate.dense", output });
module_tree!(Attention { query as "self", key as "self", value as "self", pos_key_proj as "self.pos_key_proj", pos_query_proj as "self.pos_query_proj", output });
module_tree!(Output { dense, norm as "LayerNorm" });

impl Embeddings {
    /// The tables are `width` wide, and there is one of positions if `absolute`.
    pub fn load(
        weights: &mut Loader<'_>,
        prefix: &str,
        settings: &Settings,
        width: usize,
        absolute: bool,
    ) -> Result<Self> {
        let Settings { vocabulary, hidden, positions, types, epsilon, padding, .. } = *settings;
        let path = |name| format!("{prefix}embeddings.{name}");
        Ok(Self {
            word_embeddings: Embedding {
                padding,
                ..weights.embedding(&path("word_embeddings"), vocabulary, width)?
            },
            position_embeddings: absolute
                .then(|| weights.embedding(&path("position_embeddings"), positions, width))
                .transpose()?,
            token_type_embeddings: (types > 0)
                .then(|| weights.embedding(&path("token_type_embeddings"), types, width))
                .transpose()?,
            embed_proj: (width != hidden)
                .then(|| weights.linear(&path("embed_proj"), width, hidden, false))
                .transpose()?,
            norm: weights.layer_norm(&path("LayerNorm"), hidden, epsilon)?,
        })
    }

    pub fn op(&self, tokens: &Tokens<'_>, positions: Vec<u32>, dropout: f64) -> AnyOp {
        let (pass, rows) = (&tokens.pass, tokens.len());
        let mut ops = vec![self.word_embeddings.op(tokens.ids.clone(), pass)];
        for (table, ids) in [
            (&self.token_type_embeddings, tokens.types.clone()),
            (&self.position_embeddings, positions),
        ] {
            ops.extend(table.as_ref().map(|table| residual(table.op(ids, pass))));
        }
        ops.extend(self.embed_proj.as_ref().map(|layer| Linear::op(&[layer], pass, rows)));
        ops.push(self.norm.op(pass));
        Mask::after(chain(ops), pass.mask("embedding", dropout, rows))
    }
}

impl Block {
    /// `names` are those of the projections of queries, keys and values.
    pub fn load(
        weights: &mut Loader<'_>,
        path: &str,
        settings: &Settings,
        names: [&'static str; 3],
    ) -> Result<Self> {
        let Settings { hidden, heads, inner, epsilon, .. } = *settings;
        let [query, key, value] = names.map(|name| {
            weights
                .linear(&format!("{path}.attention.self.{name}"), hidden, heads.width(), true)
                .map(|layer| Named(name, layer))
        });
        let mut output = |name: &str, inputs| -> Result<_> {
            Ok(Output {
                dense: weights.linear(&format!("{path}.{name}.dense"), inputs, hidden, true)?,
                norm: weights.layer_norm(&format!("{path}.{name}.LayerNorm"), hidden, epsilon)?,
            })
        };
        Ok(Self {
            attention: Attention {
                query: query?,
                key: key?,
                value: value?,
                pos_key_proj: None,
                pos_query_proj: None,
                output: output("attention.output", heads.width())?,
            },
            output: output("output", inner)?,
            intermediate: weights.linear(
                &format!("{path}.intermediate.dense"),
                hidden,
                inner,
                true,
            )?,
        })
    }

    /// Block `index`. If only some rows of its output are `wanted`, the others stop after attention,
    /// unless a probe is to see them.
    pub fn op(
        &self,
        index: usize,
        tokens: &Tokens<'_>,
        settings: &Settings,
        positions: Option<Positions>,
        wanted: Option<&[u32]>,
    ) -> AnyOp {
        if let Some(rows) = wanted.filter(|_| tokens.pass.probe().is_some()) {
            return chain([
                self.op(index, tokens, settings, positions, None),
                Arc::new(Rows(rows.into())),
            ]);
        }
        let Attention { query, key, value, output, .. } = &self.attention;
        let (pass, rows) = (&tokens.pass, tokens.len());
        let attention = chain([
            Linear::op(&[&query.1, &key.1, &value.1], pass, rows),
            tokens.attend(index, settings.heads, settings.attention_dropout, positions),
            Linear::op(&[&output.dense], pass, rows),
        ]);
        let mut ops = vec![residual(Mask::after(
            attention,
            pass.mask(&format!("attention {index}"), settings.dropout, rows),
        ))];

        ops.extend(wanted.map(|rows| Arc::new(Rows(rows.into())) as AnyOp));
        let (pass, rows) =
            &wanted.map_or((pass.clone(), rows), |rows| (pass.with_rows(rows), rows.len()));
        let feed_forward = chain([
            Linear::op(&[&self.intermediate], pass, *rows),
            Arc::new(Activation { function: settings.function, gated: false }),
            Linear::op(&[&self.output.dense], pass, *rows),
        ]);
        let feed_forward =
            Mask::after(feed_forward, pass.mask(&format!("mlp {index}"), settings.dropout, *rows));
        ops.extend([output.norm.op(pass), residual(feed_forward), self.output.norm.op(pass)]);
        if pass.checkpointing() { checkpointed(chain(ops)) } else { chain(ops) }
    }
}

/// From each sequence's first token to its logits: a pooling layer, and then the classifier's.
#[derive(Clone)]
pub(super) struct Head {
    pub pooler: Named<Linear>,
    pub classifier: Named<Linear>,
    pub function: Function,
    /// Before each of the two layers.
    pub dropouts: [f64; 2],
}

module_tree!(Head { pooler as "", classifier as "" });

impl Head {
    pub fn op(&self, pass: &Pass, rows: usize) -> AnyOp {
        let activation = Arc::new(Activation { function: self.function, gated: false });
        let pooled = chain([Linear::op(&[&self.pooler.1], pass, rows), activation]);
        chain([
            Mask::after(chain([]), pass.mask("pooler", self.dropouts[0], rows)),
            Mask::after(pooled, pass.mask("classifier", self.dropouts[1], rows)),
            Linear::op(&[&self.classifier.1], pass, rows),
        ])
    }
}

/// The row of each sequence's first token.
pub(super) fn first_rows(tokens: &Tokens<'_>) -> Vec<u32> {
    tokens.sequences.iter().map(|rows| rows.start as u32).collect()
}
