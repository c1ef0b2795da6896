//! What GPT-2 and Llama supply to a language model or a classifier, and what they share.

use std::sync::Arc;

use dyn_clone::DynClone;

use super::LoadOptions;
use super::family::FAMILIES;
use super::gpt2::Gpt2;
use super::llama::Llama;
use super::loader::Loader;
use super::tokens::Tokens;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::nn::{Embedding, ModuleTree, Norm, Pass};
use crate::ops::{AnyOp, Precise, Rows, chain, checkpointed, residual};

pub(crate) const HEAD: &str = "lm_head";

/// A stack of blocks, each of which adds an attention branch and then a feed-forward branch to
/// its input.
pub(super) trait Decoder: ModuleTree + DynClone + Send + Sync {
    fn outline(&self) -> Outline<'_>;

    /// From nothing to the first block's input.
    fn embed(&self, tokens: &Tokens<'_>) -> AnyOp;

    /// The attention branch of every block.
    fn attention(&self, tokens: &Tokens<'_>) -> Vec<AnyOp>;

    /// The feed-forward branch of one block.
    fn feed_forward(&self, block: usize, pass: &Pass, rows: usize) -> AnyOp;
}

dyn_clone::clone_trait_object!(Decoder);

pub(super) struct Outline<'a> {
    /// The base model's place in the task model. Files may leave it out.
    pub prefix: &'static str,
    pub embedding: &'a Embedding,
    pub blocks: usize,
    pub final_norm: &'a Norm,
    /// The length of a learned table of positions, which no sequence can exceed.
    pub max_positions: Option<usize>,
    pub default_targets: &'static [&'static str],
}

/// The ends of a decoder, as its config describes them.
pub(super) struct Ends {
    pub embedding: &'static str,
    pub tied: bool,
    pub vocabulary: usize,
    pub hidden: usize,
}

/// Reads the token embedding, and whatever head the task puts on the decoder.
pub(super) type ReadEnds<H> = fn(&mut Loader<'_>, Ends) -> Result<(Embedding, H)>;

/// The decoder and its head. The checkpoint must have passed its check of the architecture.
pub(super) fn load<H>(
    checkpoint: &Checkpoint,
    options: &LoadOptions,
    ends: ReadEnds<H>,
) -> Result<(Box<dyn Decoder>, H)> {
    fn boxed<H>((decoder, head): (impl Decoder + 'static, H)) -> (Box<dyn Decoder>, H) {
        (Box::new(decoder), head)
    }
    match checkpoint.model_type() {
        "gpt2" => Gpt2::load(checkpoint, options, ends).map(boxed),
        family if FAMILIES.contains(&family) => Llama::load(checkpoint, options, ends).map(boxed),
        _ => Err(checkpoint.not_a_language_model()),
    }
}

impl dyn Decoder {
    /// The model as ops: the embeddings, each block, and `head` on the wanted `rows` of the output.
    pub fn stages(
        &self,
        tokens: &Tokens<'_>,
        rows: Vec<u32>,
        head: impl FnOnce(&Pass) -> AnyOp,
    ) -> Vec<AnyOp> {
        let (outline, pass) = (self.outline(), &tokens.pass);
        let wanted = pass.with_rows(&rows);
        let mut ops = vec![self.embed(tokens)];
        for (i, attention) in self.attention(tokens).into_iter().enumerate() {
            // After the last attention no row looks at another, so the rest can be left behind.
            let rest = if i + 1 < outline.blocks {
                residual(self.feed_forward(i, pass, tokens.len()))
            } else {
                chain([
                    Arc::new(Rows(rows.clone())),
                    residual(self.feed_forward(i, &wanted, rows.len())),
                ])
            };
            let block = chain([residual(attention), rest]);
            ops.push(if pass.checkpointing() { checkpointed(block) } else { block });
        }
        ops.push(chain([outline.final_norm.op(pass), Arc::new(Precise(head(&wanted)))]));
        ops
    }
}
