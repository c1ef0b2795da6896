//! A model without its head: from token ids to hidden states.

use std::sync::Arc;

use super::block::Block;
use super::deberta::{Convolution, Relative};
use super::embeddings::Embeddings;
use super::gemma4::Gemma4;
use super::loader::Loader;
use super::named::Named;
use super::tokens::Tokens;
use crate::arch::Architecture;
use crate::engine::Backend;
use crate::error::Result;
use crate::module_tree;
use crate::nn::{Embedding, Norm};
use crate::ops::{AnyOp, Rows, chain};

#[derive(Clone)]
pub(super) struct Body {
    pub embeddings: Embeddings,
    pub blocks: Named<Vec<Block>>,
    relative: Relative,
    convolution: Option<Convolution>,
    gemma4: Option<Gemma4>,
    final_norm: Option<Named<Norm>>,
}

module_tree!(Body { embeddings as "", blocks as "", relative as "", convolution as "", gemma4 as "", final_norm as "" });

impl Body {
    /// The table of `tokens` is read by the caller, since a head may share it.
    pub fn load(
        weights: &mut Loader<'_>,
        model: &Architecture,
        tokens: Embedding,
    ) -> Result<Named<Self>> {
        let (names, spec) = (model.names, &model.spec);
        let embeddings = Embeddings::load(weights, model, tokens)?;
        let blocks = (0..spec.blocks.len()).map(|index| Block::load(weights, model, index));
        let mut blocks = blocks.collect::<Result<Vec<_>>>()?;
        let relative = Relative::load(weights, model, &mut blocks)?;
        let convolution = Convolution::load(weights, model)?;
        let gemma4 = Gemma4::load(weights, model)?;
        let final_norm =
            weights.norm(names.prefix, names.final_norm, spec.hidden_size, spec.norm)?;
        let blocks = Named(names.blocks, blocks);
        let body = Self { embeddings, blocks, relative, convolution, gemma4, final_norm };
        Ok(Named(names.prefix.trim_end_matches('.'), body))
    }

    /// Refuses a sequence that the model cannot read after `earlier` tokens.
    pub fn check_ids(&self, ids: &[u32], earlier: usize) -> Result<()> {
        self.embeddings.check_ids(ids, earlier)?;
        self.gemma4.as_ref().map_or(Ok(()), |gemma4| gemma4.check_ids(ids))
    }

    pub fn backend(&self) -> &Backend {
        &self.embeddings.tokens.weight.backend
    }

    /// Like [`stages`](Self::stages), but a probe sees every token in the last block too.
    pub fn stages_for(&self, tokens: &Tokens<'_>, wanted: Vec<u32>, head: AnyOp) -> Vec<AnyOp> {
        match tokens.pass.probe() {
            None => self.stages(tokens, &wanted, head),
            Some(_) => self.stages(tokens, &tokens.rows(), chain([Arc::new(Rows(wanted)), head])),
        }
    }

    /// The model as ops: the embeddings, each block, and last `head`, which gets the hidden states
    /// of the `wanted` rows.
    pub fn stages(&self, tokens: &Tokens<'_>, wanted: &[u32], head: AnyOp) -> Vec<AnyOp> {
        let pass = &tokens.pass;
        let mut relative = self.relative.positions(&self.blocks, tokens).into_iter();
        let more = self.gemma4.as_ref().map(|gemma4| gemma4.inputs(tokens));
        let mut stages = vec![chain([self.embeddings.op(tokens)].into_iter().chain(more))];
        let mut last = Vec::new();
        let norms = Vec::from_iter(self.blocks.iter().map(|block| block.first_norm(pass)));
        for (index, block) in self.blocks.iter().enumerate() {
            let convolution = self.convolution.as_ref().filter(|_| index == 0);
            let is_last = index + 1 == self.blocks.len();
            // The convolution's output has all rows, and so has a block of Gemma 4.
            let drops_rows = is_last && convolution.is_none() && self.gemma4.is_none();
            let norms = [index, index + 1].map(|at| norms.get(at).cloned().flatten());
            let op = match &self.gemma4 {
                Some(gemma4) => gemma4.block(&self.blocks, index, tokens),
                None => block.op(tokens, relative.next(), drops_rows.then_some(wanted), norms),
            };
            stages.push(match convolution {
                Some(convolution) => convolution.beside(op, tokens, block.spec.branches.dropout),
                None => op,
            });
            if is_last && !drops_rows {
                last.push(Arc::new(Rows(wanted.into())) as AnyOp);
            }
        }
        last.extend(self.final_norm.as_ref().map(|norm| norm.op(pass) as AnyOp));
        stages.push(chain(last.into_iter().chain([head])));
        stages
    }
}
