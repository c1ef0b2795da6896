//! DeBERTa v2 and v3, whose attention also weighs the distance between two tokens.

use std::sync::Arc;

use super::classifier::{Network, Outline};
use super::encoder::{Attention, Block, Defaults, Embeddings, Head, Named, Settings, first_rows};
use super::loader::Loader;
use super::tokens::Tokens;
use super::{LoadOptions, config};
use crate::checkpoint::Checkpoint;
use crate::data::Labels;
use crate::error::Result;
use crate::json::Json;
use crate::kernels::activation::Function;
use crate::kernels::relative::Distances;
use crate::module_tree;
use crate::nn::{Embedding, Linear, Norm};
use crate::ops::{Activation, AnyOp, Mask, Positions, Rows, Unfold, chain, sum};

const PREFIX: &str = "deberta.";
const RELATIVE: &str = "deberta.encoder.rel_embeddings";
const CONVOLUTION: &str = "deberta.encoder.conv.conv";

#[derive(Clone)]
pub(super) struct Deberta {
    embeddings: Embeddings,
    encoder: Encoder,
    head: Head,
    settings: Settings,
    relative: Relative,
}

#[derive(Clone)]
struct Encoder {
    layer: Vec<Block>,
    rel_embeddings: Option<Embedding>,
    norm: Option<Norm>,
    conv: Option<Convolution>,
}

/// A branch beside the first block, which the larger v2 models have.
#[derive(Clone)]
struct Convolution {
    conv: Linear,
    norm: Norm,
    taps: usize,
    function: Function,
}

module_tree!(Deberta { embeddings as "deberta.embeddings", encoder as "deberta.encoder", head as "" });
module_tree!(Encoder { layer, rel_embeddings, norm as "LayerNorm", conv });
module_tree!(Convolution { conv, norm as "LayerNorm" });

/// How distances enter attention.
#[derive(Clone)]
struct Relative {
    /// Whether keys meet the distances' queries (`p2c`), and queries their keys (`c2p`).
    has_queries: bool,
    has_keys: bool,
    farthest: usize,
    /// Beyond half of this, distances share rows that widen logarithmically.
    buckets: Option<usize>,
}

impl Relative {
    fn read(json: &Json, positions: usize) -> Result<Self> {
        let kinds = json.list::<String>("pos_att_type")?.join("|").to_lowercase();
        let kinds: Vec<_> = kinds.split('|').map(str::trim).collect();
        let size = |key| -> Result<_> {
            (json.get_or(key, -1_i64)? > 0).then(|| config::size(json, key, 1)).transpose()
        };
        Ok(Self {
            has_queries: kinds.contains(&"p2c"),
            has_keys: kinds.contains(&"c2p"),
            farthest: size("max_relative_positions")?.unwrap_or(positions),
            buckets: size("position_buckets")?,
        })
    }

    /// Half the rows of the table.
    fn span(&self) -> usize {
        self.buckets.unwrap_or(self.farthest)
    }

    /// The table's row for `query - key`. It rounds in `f32`, as transformers does.
    fn row(&self, distance: i64) -> u32 {
        let mut bucket = distance;
        if let Some(half) =
            self.buckets.map(|buckets| buckets as i64 / 2).filter(|&half| distance.abs() > half)
        {
            let reach = ((self.farthest - 1) as f64 / half as f64) as f32;
            let steps = (distance.abs() as f32 / half as f32).ln() / reach.ln() * (half - 1) as f32;
            bucket = (steps.ceil().max(0.0) as i32 as i64 + half) * distance.signum();
        }
        (bucket + self.span() as i64).clamp(0, 2 * self.span() as i64 - 1) as u32
    }

    /// The rows of the table that sequences of up to `longest` tokens reach, and their distances.
    fn distances(&self, longest: usize) -> (Vec<u32>, Arc<Distances>) {
        let rows: Vec<_> =
            (1 - longest as i64..longest as i64).map(|distance| self.row(distance)).collect();
        let reached = (rows[0]..=rows[rows.len() - 1]).collect();
        let rows = rows.iter().map(|row| row - rows[0]).collect();
        (
            reached,
            Arc::new(Distances { rows, has_queries: self.has_queries, has_keys: self.has_keys }),
        )
    }
}

impl Deberta {
    pub fn load(checkpoint: &Checkpoint, options: &LoadOptions) -> Result<(Self, Labels)> {
        let json = checkpoint.config();
        let defaults = Defaults {
            vocabulary: 128_100,
            hidden: 1536,
            layers_and_heads: 24,
            types: 0,
            epsilon: 1e-7,
            padding: 0,
        };
        let mut settings = Settings::read(json, options, defaults)?;
        let Settings { hidden, heads, epsilon, .. } = settings;
        let relative = Relative::read(json, settings.positions)?;
        let terms = 1 + usize::from(relative.has_queries) + usize::from(relative.has_keys);
        settings.heads.scale = ((heads.size * terms) as f32).sqrt().recip();
        let is_relative = json.get_or("relative_attention", false)?;
        let is_apart = is_relative && !json.get_or("share_att_key", false)?;
        let is_normed =
            json.get_or("norm_rel_ebd", String::new())?.to_lowercase().contains("layer_norm");
        let taps = json.get_or("conv_kernel_size", 0_usize)?;
        if taps > 0 && (taps.is_multiple_of(2) || json.get_or("conv_groups", 1)? != 1) {
            return Err(json.error("`conv_kernel_size` must be odd, and `conv_groups` 1"));
        }
        let dropouts = [
            config::dropout(json, "pooler_dropout", 0.0, options)?,
            config::dropout(json, "cls_dropout", settings.dropout, options)?,
        ];
        let function = config::activation(json, "pooler_hidden_act", "gelu")?;

        let mut weights = Loader::open(checkpoint, PREFIX, options)?;
        let (width, absolute) = (
            config::size(json, "embedding_size", hidden)?,
            json.get_or("position_biased_input", true)?,
        );
        let embeddings = Embeddings::load(&mut weights, PREFIX, &settings, width, absolute)?;
        let block = |i| {
            let path = format!("deberta.encoder.layer.{i}");
            let mut block = Block::load(
                &mut weights,
                &path,
                &settings,
                ["query_proj", "key_proj", "value_proj"],
            )?;
            let mut projection = |name, is_used: bool| {
                let path = format!("{path}.attention.self.{name}");
                (is_apart && is_used)
                    .then(|| weights.linear(&path, hidden, heads.width(), true))
                    .transpose()
            };
            block.attention.pos_key_proj = projection("pos_key_proj", relative.has_keys)?;
            block.attention.pos_query_proj = projection("pos_query_proj", relative.has_queries)?;
            Ok(block)
        };
        let encoder = Encoder {
            layer: (0..settings.layers).map(block).collect::<Result<_>>()?,
            rel_embeddings: is_relative
                .then(|| weights.embedding(RELATIVE, 2 * relative.span(), hidden))
                .transpose()?,
            norm: is_normed
                .then(|| weights.layer_norm("deberta.encoder.LayerNorm", hidden, epsilon))
                .transpose()?,
            conv: (taps > 0)
                .then(|| Convolution::load(&mut weights, json, &settings, taps))
                .transpose()?,
        };
        let pooler = Named("pooler.dense", weights.linear_or_new("pooler.dense", hidden, hidden)?);
        let (last, labels) = weights.classifier("classifier", hidden, true)?;
        weights.finish("deberta.encoder.", &[])?;
        let head = Head { pooler, classifier: Named("classifier", last), function, dropouts };
        Ok((Self { embeddings, encoder, head, settings, relative }, labels))
    }

    /// One block's vectors for the distances. Only the `reached` rows of the table are projected.
    fn positions(
        &self,
        index: usize,
        tokens: &Tokens<'_>,
        (reached, distances): &(Vec<u32>, Arc<Distances>),
    ) -> Option<Positions> {
        let Attention { query, key, pos_query_proj, pos_key_proj, .. } =
            &self.encoder.layer[index].attention;
        let layers = [
            (distances.has_queries, pos_query_proj, query),
            (distances.has_keys, pos_key_proj, key),
        ];
        let layers = layers
            .into_iter()
            .filter(|(is_used, ..)| *is_used)
            .map(|(_, own, shared)| own.as_ref().unwrap_or(&shared.1));
        let layers = Some(layers.collect::<Vec<_>>()).filter(|layers| !layers.is_empty())?;

        let (pass, rows) = (&tokens.pass.for_table(reached), reached.len());
        let lookup = self.encoder.rel_embeddings.as_ref()?.op(reached.clone(), pass);
        let table =
            chain([lookup].into_iter().chain(self.encoder.norm.as_ref().map(|norm| norm.op(pass))));
        let table = Mask::after(
            table,
            pass.mask(&format!("distances {index}"), self.settings.dropout, rows),
        );
        Some(Positions {
            table: chain([table, Linear::op(&layers, pass, rows)]),
            distances: distances.clone(),
        })
    }
}

impl Convolution {
    fn load(
        weights: &mut Loader<'_>,
        json: &Json,
        settings: &Settings,
        taps: usize,
    ) -> Result<Self> {
        Ok(Self {
            conv: weights.convolution(CONVOLUTION, settings.hidden, taps)?,
            norm: weights.layer_norm(
                "deberta.encoder.conv.LayerNorm",
                settings.hidden,
                settings.epsilon,
            )?,
            function: config::activation(json, "conv_act", "tanh")?,
            taps,
        })
    }

    fn beside(&self, block: AnyOp, tokens: &Tokens<'_>, dropout: f64) -> AnyOp {
        let (pass, rows) = (&tokens.pass, tokens.len());
        let unfold = Arc::new(Unfold { taps: self.taps, sequences: tokens.sequences.clone() });
        let branch = Mask::after(
            chain([unfold, Linear::op(&[&self.conv], pass, rows)]),
            pass.mask("convolution", dropout, rows),
        );
        let branch =
            chain([branch, Arc::new(Activation { function: self.function, gated: false })]);
        chain([sum(block, branch), self.norm.op(pass)])
    }
}

impl Network for Deberta {
    fn outline(&self) -> Outline<'_> {
        Outline {
            embedding: &self.embeddings.word_embeddings,
            max_positions: self
                .embeddings
                .position_embeddings
                .as_ref()
                .map(|_| self.settings.positions),
            types: self.settings.types,
            head: (self.head.classifier.0, &self.head.classifier.1),
            default_targets: &["query_proj", "value_proj"],
            // transformers reads the one's weight without calling it, and PEFT has other factors for the other.
            unadaptable: &[RELATIVE, CONVOLUTION],
        }
    }

    fn stages(&self, tokens: &Tokens<'_>) -> Vec<AnyOp> {
        let (Self { encoder, settings, .. }, first) = (self, first_rows(tokens));
        let distances = self
            .relative
            .distances(tokens.sequences.iter().map(|rows| rows.len()).max().unwrap_or(1));
        let mut ops = vec![self.embeddings.op(tokens, tokens.positions.clone(), settings.dropout)];
        for (i, block) in encoder.layer.iter().enumerate() {
            let (positions, wanted) = (
                self.positions(i, tokens, &distances),
                (i + 1 == encoder.layer.len()).then_some(&first[..]),
            );
            match encoder.conv.as_ref().filter(|_| i == 0) {
                None => ops.push(block.op(i, tokens, settings, positions, wanted)),
                Some(conv) => {
                    ops.push(conv.beside(
                        block.op(i, tokens, settings, positions, None),
                        tokens,
                        settings.dropout,
                    ));
                    ops.extend(wanted.map(|rows| Arc::new(Rows(rows.into())) as AnyOp));
                }
            }
        }
        ops.push(self.head.op(&tokens.pass.with_rows(&first), first.len()));
        ops
    }
}
