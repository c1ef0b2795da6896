//! The layers and the wiring that only Gemma 4 has.
//!
//! Its blocks read more than the hidden state, so what passes from one to the next is a wider row:
//! `[hidden | keys and values that later blocks share, newest first | the later blocks' own inputs]`.

use std::ops::Range;
use std::sync::Arc;

use super::block::{Block, Branch};
use super::loader::Loader;
use super::named::Named;
use super::tokens::Tokens;
use crate::arch::{Architecture, Gemma4Spec, KeyValues, LAYER_SCALAR, LinearSpec};
use crate::engine::kernels::end_to_end;
use crate::error::{Result, ensure};
use crate::module_tree;
use crate::nn::{Embedding, Linear, Norm};
use crate::ops::{AnyOp, PerHead, Scale, chain, checkpointed, columns, concat, gated, sum};

#[derive(Clone)]
pub(super) struct Gemma4 {
    hidden: usize,
    /// The width of a block's own input.
    size: usize,
    inputs: Option<Inputs>,
    /// For each block, the branch that takes in its own input.
    layers: Vec<Option<Branch>>,
    /// The factor on each block's output.
    scales: Vec<f32>,
}

/// What makes all blocks' own inputs.
#[derive(Clone)]
struct Inputs {
    table: Named<Embedding>,
    projection: Named<Linear>,
    norm: Option<Named<Norm>>,
}

module_tree!(Gemma4 { inputs as "", layers });
module_tree!(Inputs { table as "", projection as "", norm as "" });

/// `op(x)`, and beside it these columns of `x`.
fn beside(op: AnyOp, runs: impl IntoIterator<Item = Range<usize>>) -> AnyOp {
    let runs = Vec::from_iter(runs.into_iter().filter(|run| !run.is_empty()));
    if runs.is_empty() { op } else { concat([op, columns(runs)]) }
}

/// The width of a block's keys and values if a later block uses them, and otherwise 0.
fn shared_width(blocks: &[Block], index: usize) -> usize {
    let users = blocks.iter().filter_map(|block| block.spec.attention());
    let mut users = users.filter(|user| user.key_values == KeyValues::Shared(index));
    users.next().map_or(0, |user| user.heads.key_values().len())
}

impl Gemma4 {
    pub fn load(weights: &mut Loader<'_>, model: &Architecture) -> Result<Option<Self>> {
        const TABLE: &str = "embed_tokens_per_layer";
        const PROJECTION: &str = "per_layer_model_projection";
        let Architecture { names, spec, .. } = model;
        let Some(Gemma4Spec { per_layer_size: size, per_layer_vocab_size }) = spec.gemma4 else {
            return Ok(None);
        };
        let (hidden, count) = (spec.hidden_size, spec.blocks.len());
        let mut own = Self { hidden, size, inputs: None, layers: Vec::new(), scales: Vec::new() };
        if size > 0 {
            let table =
                weights.embedding(&names.path(TABLE), per_layer_vocab_size, count * size)?;
            own.inputs = Some(Inputs {
                table: Named(TABLE, Embedding { padding: spec.embeddings.padding, ..table }),
                projection: Named(
                    PROJECTION,
                    weights.linear(&names.path(PROJECTION), hidden, count * size, false)?,
                ),
                norm: weights.norm(names.prefix, "per_layer_projection_norm", size, spec.norm)?,
            });
        }
        let layer = LinearSpec::new;
        for index in 0..count {
            let gate = layer("per_layer_input_gate", "inp_gate", hidden, size);
            let layers = (vec![gate], layer("per_layer_projection", "proj", size, hidden));
            let branch = (size > 0).then(|| {
                Branch::load(weights, (model, index), ["", "post_per_layer_input_norm"], layers)
            });
            own.layers.push(branch.transpose()?);
            own.scales.extend(
                weights.numbers(&format!("{}.{LAYER_SCALAR}", names.block_path(index)), &[1])?,
            );
        }
        Ok(Some(own))
    }

    pub fn check_ids(&self, ids: &[u32]) -> Result<()> {
        let rows = self.inputs.as_ref().map_or(usize::MAX, |inputs| inputs.table.weight.rows());
        let id = ids.iter().copied().fold(0, u32::max);
        ensure!(
            (id as usize) < rows,
            Data,
            "the token {id} has no row in `embed_tokens_per_layer`, which cannot get new ones; use one of the tokenizer's unused tokens"
        );
        Ok(())
    }

    /// From the embeddings to the first block's row.
    pub fn inputs(&self, tokens: &Tokens<'_>) -> AnyOp {
        let Some(Inputs { table, projection, norm }) = &self.inputs else { return chain([]) };
        let (pass, cols) = (&tokens.pass, 0..self.size * self.layers.len());
        let projected = Scale::after(
            Linear::op(&[projection], pass, tokens.len()),
            (self.hidden as f32).powf(-0.5),
        );
        let norm = norm.iter().map(|norm| {
            Arc::new(PerHead { op: norm.op(pass), cols: cols.clone(), head_dim: self.size })
                as AnyOp
        });
        let looked_up = Scale::after(table.op(tokens.ids.clone(), pass), (self.size as f32).sqrt());
        let both = sum(chain([projected].into_iter().chain(norm)), looked_up);
        concat([chain([]), Scale::after(both, std::f32::consts::FRAC_1_SQRT_2)])
    }

    /// From a block's row to the next block's. The last gives only the hidden state.
    pub fn block(&self, blocks: &[Block], index: usize, tokens: &Tokens<'_>) -> AnyOp {
        let widths = (0..index).rev().map(|earlier| shared_width(blocks, earlier));
        let shared = Vec::from_iter(end_to_end([self.hidden].into_iter().chain(widths)));
        let (hidden, first) = (shared[0].clone(), shared[index].end);
        let borrowed = match blocks[index].spec.attention().map(|it| it.key_values) {
            Some(KeyValues::Shared(owner)) => shared[index - owner].clone(),
            _ => 0..0,
        };
        // Only what the block reads is kept for its checkpoint.
        let own = self.narrow_block(blocks, index, tokens);
        let own = if tokens.pass.checkpointing() { checkpointed(own) } else { own };
        let own = chain([columns([hidden.clone(), first..first + self.size, borrowed]), own]);
        if index + 1 == blocks.len() {
            return own;
        }
        beside(
            own,
            [hidden.end..first, first + self.size..first + self.size * (blocks.len() - index)],
        )
    }

    /// From `[hidden | own input | borrowed keys and values]` to `[hidden | keys and values to share]`.
    fn narrow_block(&self, blocks: &[Block], index: usize, tokens: &Tokens<'_>) -> AnyOp {
        let (block, pass, rows) = (&blocks[index], &tokens.pass, tokens.len());
        let attention = block.spec.attention().expect("all its blocks have attention");
        let (heads, borrows) =
            (attention.heads, matches!(attention.key_values, KeyValues::Shared(_)));
        let (hidden, input) = (0..self.hidden, self.hidden..self.hidden + self.size);
        let mut project = vec![columns([hidden.clone()])];
        project.extend(block.first_norm(pass).map(|norm| norm as AnyOp));
        project.extend([block.mixing.opening(pass, rows), block.mixer.before_attention(tokens)]);

        // The row is `[hidden | own input | k | v | q]` if it borrows, and else `[hidden | own input | q | k | v]`.
        let (width, kv_width) = (heads.width(), heads.key_values().len());
        let (q, kv) = if borrows {
            (input.end + kv_width, input.end)
        } else {
            (input.end, input.end + width)
        };
        let qkv = columns([q..q + width, kv..kv + kv_width]);
        let attend = Arc::new(tokens.attend(index, heads, attention.dropout));
        let attended =
            sum(chain([qkv, attend, block.mixing.closing(pass, rows)]), columns([hidden.clone()]));
        let shared = shared_width(blocks, index);
        let both = beside(
            chain([attended, block.feed_forward(pass, rows)]),
            [input.clone(), kv..kv + shared],
        );

        let mut last = columns([hidden.clone()]);
        if let Some(branch) = &self.layers[index] {
            let gate = chain([columns([hidden]), branch.opening(pass, rows)]);
            let mixed = gated(block.spec.mlp.activation, gate, columns([input.clone()]));
            last = sum(chain([mixed, branch.closing(pass, rows)]), last);
        }
        let last =
            beside(Scale::after(last, self.scales[index]), Some(input.end..input.end + shared));
        chain([concat([chain([]), chain(project)]), both, last])
    }
}
