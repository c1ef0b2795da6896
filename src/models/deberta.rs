//! The layers that only DeBERTa has: a table of the distances between tokens, and a convolution.

use std::sync::Arc;

use super::block::Block;
use super::loader::Loader;
use super::named::Named;
use super::tokens::Tokens;
use crate::arch::{Architecture, LinearSpec, RelativeSpec};
use crate::engine::kernels::activation::Function;
use crate::engine::kernels::relative::Distances;
use crate::error::Result;
use crate::module_tree;
use crate::nn::{Embedding, Linear, Norm};
use crate::ops::{Activation, AnyOp, Mask, Positions, Unfold, chain, sum};

const TABLE: &str = "deberta.encoder.rel_embeddings";
const CONVOLUTION: &str = "deberta.encoder.conv.conv";

/// transformers reads the table's weight without calling it, and PEFT has other factors for a
/// convolution.
pub(super) const UNADAPTABLE: [&str; 4] =
    [TABLE, CONVOLUTION, "encoder.rel_embeddings", "encoder.conv.conv"];

/// In any other family it is empty.
#[derive(Clone)]
pub(super) struct Relative {
    spec: Option<RelativeSpec>,
    table: Option<Embedding>,
    norm: Option<Named<Norm>>,
}

/// A branch beside the first block, which the larger v2 models have.
#[derive(Clone)]
pub(super) struct Convolution {
    conv: Linear,
    norm: Option<Named<Norm>>,
    kernel_size: usize,
    activation: Function,
}

module_tree!(Relative { table as "encoder.rel_embeddings", norm as "" });
module_tree!(Convolution { conv as "encoder.conv.conv", norm as "" });

impl Relative {
    /// Also gives the `blocks` their own projections of distances, if they have any.
    pub fn load(
        weights: &mut Loader<'_>,
        model: &Architecture,
        blocks: &mut [Block],
    ) -> Result<Self> {
        let Architecture { names, spec, .. } = model;
        let (hidden, relative) = (spec.hidden_size, spec.deberta.relative);
        if let Some(relative) = relative.filter(|relative| !relative.shares_projections) {
            let used = [
                ("attention.self.pos_key_proj", relative.c2p),
                ("attention.self.pos_query_proj", relative.p2c),
            ];
            for (index, block) in blocks.iter_mut().enumerate() {
                let [(qkv, _), _] = names.linears(&block.spec, hidden);
                for (name, _) in used.into_iter().filter(|(_, is_used)| *is_used) {
                    let layer = LinearSpec { name, ..qkv[0] };
                    let layer = weights.block_linear(&(names.block_path(index) + "."), layer)?;
                    block.mixing.relative.0.push(layer);
                }
            }
        }
        let table = relative.map(|relative| weights.embedding(TABLE, 2 * span(&relative), hidden));
        let norm = if spec.deberta.has_relative_norm { "encoder.LayerNorm" } else { "" };
        Ok(Self {
            spec: relative,
            table: table.transpose()?,
            norm: weights.norm(names.prefix, norm, hidden, spec.norm)?,
        })
    }

    /// For each block, its vectors for the distances. Only the rows of the table that the longest
    /// sequence can reach are projected.
    pub fn positions(&self, blocks: &[Block], tokens: &Tokens<'_>) -> Vec<Positions> {
        let spec = self.spec.filter(|spec| spec.p2c || spec.c2p);
        let Some((spec, table)) = spec.zip(self.table.as_ref()) else { return Vec::new() };
        let longest = tokens.sequences.iter().map(|rows| rows.len()).max().unwrap_or(1) as i64;
        let rows = Vec::from_iter((1 - longest..longest).map(|distance| row(&spec, distance)));
        let reached = Vec::from_iter(rows[0]..=rows[rows.len() - 1]);
        let rows = rows.iter().map(|row| row - rows[0]).collect();
        let distances = Arc::new(Distances { rows, has_queries: spec.p2c, has_keys: spec.c2p });

        let (pass, rows) = (&tokens.pass.for_table(&reached), reached.len());
        let of_block = |(index, block): (usize, &Block)| {
            // Attention takes the queries first, and a checkpoint has the keys' layer first.
            let mut layers = Vec::from_iter(block.mixing.relative.layers().into_iter().rev());
            if spec.shares_projections {
                let shared = block.mixing.inputs.layers().into_iter().zip([spec.p2c, spec.c2p]);
                layers.extend(shared.filter_map(|(layer, is_used)| is_used.then_some(layer)));
            }
            let mut ops = vec![table.op(reached.clone(), pass)];
            ops.extend(self.norm.as_ref().map(|norm| norm.op(pass) as AnyOp));
            let mask = pass.mask(&format!("distances {index}"), block.spec.branches.dropout, rows);
            let table = chain([Mask::after(chain(ops), mask), Linear::op(&layers, pass, rows)]);
            Positions { table, distances: distances.clone() }
        };
        blocks.iter().enumerate().map(of_block).collect()
    }
}

/// Half the rows of the table.
fn span(spec: &RelativeSpec) -> usize {
    spec.buckets.unwrap_or(spec.max_distance)
}

/// The table's row for `query - key`. It rounds in `f32`, as transformers does.
fn row(spec: &RelativeSpec, distance: i64) -> u32 {
    let (mut bucket, span) = (distance, span(spec) as i64);
    if let Some(half) =
        spec.buckets.map(|buckets| buckets as i64 / 2).filter(|&half| distance.abs() > half)
    {
        let reach = ((spec.max_distance - 1) as f64 / half as f64) as f32;
        let steps = (distance.abs() as f32 / half as f32).ln() / reach.ln() * (half - 1) as f32;
        bucket = (steps.ceil().max(0.0) as i32 as i64 + half) * distance.signum();
    }
    (bucket + span).clamp(0, 2 * span - 1) as u32
}

impl Convolution {
    pub fn load(weights: &mut Loader<'_>, model: &Architecture) -> Result<Option<Self>> {
        let Architecture { names, spec, .. } = model;
        let Some((kernel_size, activation)) = spec.deberta.convolution else { return Ok(None) };
        let (prefix, hidden) = (names.prefix, spec.hidden_size);
        Ok(Some(Self {
            conv: weights.convolution(CONVOLUTION, hidden, kernel_size)?,
            norm: weights.norm(prefix, "encoder.conv.LayerNorm", hidden, spec.norm)?,
            kernel_size,
            activation,
        }))
    }

    /// `norm(block(x) + activation(dropout(conv(x))))`
    pub fn beside(&self, block: AnyOp, tokens: &Tokens<'_>, dropout: f64) -> AnyOp {
        let (pass, rows) = (&tokens.pass, tokens.len());
        let unfold = Unfold { kernel_size: self.kernel_size, sequences: tokens.sequences.clone() };
        let branch = chain([Arc::new(unfold), Linear::op(&[&self.conv], pass, rows)]);
        let branch = chain([
            Mask::after(branch, pass.mask("convolution", dropout, rows)),
            Arc::new(Activation { function: self.activation, gated: false }),
        ]);
        chain(
            [sum(block, branch)]
                .into_iter()
                .chain(self.norm.as_ref().map(|norm| norm.op(pass) as AnyOp)),
        )
    }
}
