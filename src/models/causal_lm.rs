//! A language model of any built-in architecture.

use std::fmt;
use std::sync::Arc;

use candle_core::{IndexOp, Tensor};

use super::LoadOptions;
use super::decoder::{self, Decoder, HEAD};
use super::tokens::{self, Tokens, run};
use crate::checkpoint::{Checkpoint, Tokenizer};
use crate::data::Example;
use crate::device::Backend;
use crate::error::{Result, ensure};
use crate::kernels::parallel::in_pool;
use crate::module_tree;
use crate::nn::{Linear, ModelInfo, Pass};
use crate::ops::{AnyOp, CrossEntropy, KvCache, Projection, Rows, Show, Total, chain, projections};
use crate::quant;

/// A GPT-2, Llama, Mistral, Qwen2 or Qwen3 model that predicts the next token. Weights stay in the
/// precision of their file unless they are [quantized](LoadOptions::quantize).
///
/// A clone shares all tensors with its original, those of an adapter too. Several threads may use
/// one model at once.
#[derive(Clone)]
pub struct CausalLm {
    pub(super) decoder: Box<dyn Decoder>,
    pub(super) lm_head: Linear,
    pub(super) checkpoint: Checkpoint,
    info: ModelInfo,
    stop_tokens: Vec<u32>,
}

module_tree!(CausalLm { decoder as "", lm_head }, |model| model.info.clone());

impl CausalLm {
    /// Reads the weights, downloading them if need be.
    pub fn load(checkpoint: &Checkpoint, options: LoadOptions) -> Result<Self> {
        in_pool(|| Self::read(checkpoint, options))
    }

    fn read(checkpoint: &Checkpoint, options: LoadOptions) -> Result<Self> {
        checkpoint.check_architecture()?;
        options.validate()?;
        ensure!(
            options.labels.is_none(),
            Config,
            "labels are for a `Classifier` (`.task(Task::Classify)`), not for a language model"
        );
        let (decoder, lm_head) =
            decoder::load(checkpoint, &options, |weights, ends| weights.ends(ends))?;
        let info = ModelInfo {
            task: Some("CAUSAL_LM"),
            dropout: options.dropout,
            ..ModelInfo::of(checkpoint)
                .head(HEAD)
                .default_targets(decoder.outline().default_targets.iter().copied())
        };
        let stop_tokens = checkpoint.stop_tokens()?;
        let model = Self { decoder, lm_head, checkpoint: checkpoint.clone(), info, stop_tokens };
        if let Some(config) = &options.quantize {
            config.check(&quant::matrices(&model, |weight| &weight.base)?)?;
        }
        Ok(model)
    }

    /// Where it computes; see [`move_to`](crate::nn::move_to).
    pub fn backend(&self) -> &Backend {
        &self.lm_head.weight.backend
    }

    /// The number of token ids.
    pub fn vocab_size(&self) -> usize {
        self.decoder.outline().embedding.weight.rows()
    }

    /// The logits after each token of one sequence, `[tokens, vocabulary]` in `f32`. Training through
    /// [`Model::loss`](crate::train::Model::loss) never builds this tensor.
    pub fn logits(&self, ids: &[u32], pass: &Pass) -> Result<Tensor> {
        self.check_ids(ids, 0)?;
        let head = |pass: &Pass| Linear::op(&[&self.lm_head], pass, ids.len());
        run(
            self.decoder.stages(&Tokens::new([ids], pass), (0..ids.len() as u32).collect(), head),
            pass,
            self.backend(),
        )
    }

    /// The logits after each example. A probe sees every token at every layer, the head included.
    pub(crate) fn last_logits(&self, batch: &[&Example], pass: &Pass) -> Result<Tensor> {
        for example in batch {
            self.check_ids(example.ids(), 0).map_err(|fault| example.locate(fault))?;
        }
        let tokens = Tokens::new(batch.iter().map(|example| example.ids()), pass);
        let last = tokens.sequences.iter().map(|rows| rows.end as u32 - 1).collect();
        let head = |pass: &Pass| {
            let head = self.lm_head.projection(pass, batch.len());
            let unseen = projections(vec![Projection { probe: None, ..head.clone() }]);
            chain([Arc::new(Show(head)) as AnyOp, Arc::new(Rows(last)), unseen])
        };
        run(
            self.decoder.stages(&tokens, (0..tokens.len() as u32).collect(), head),
            pass,
            self.backend(),
        )
    }

    /// Refuses a sequence that the model cannot read after `earlier` tokens.
    fn check_ids(&self, ids: &[u32], earlier: usize) -> Result<()> {
        let outline = self.decoder.outline();
        tokens::check_ids(outline.embedding, outline.max_positions, ids, earlier)
    }

    /// Refuses the base model's tokenizer where the adapter has one with more tokens.
    pub(crate) fn check_tokenizer(&self, tokenizer: &Tokenizer) -> Result<()> {
        let weight = &self.decoder.outline().embedding.weight;
        let has_own = weight.active().is_some_and(|adapter| adapter.vocabulary.tokenizer.is_some());
        let first_new = weight.base.rows() as u32;
        let rows = weight.active().and_then(|adapter| adapter.trained.as_ref()?.indices.as_ref());
        ensure!(
            !(has_own
                && rows
                    .map_or(weight.rows() > weight.base.rows(), |rows| rows.contains(&first_new)))
                || tokenizer.knows(first_new),
            Config,
            "this tokenizer lacks the adapter's new tokens; take the one from `adapter::tokenizer`"
        );
        Ok(())
    }

    pub(crate) fn check_example(&self, example: &Example) -> Result<()> {
        let embedding = self.decoder.outline().embedding;
        self.check_ids(example.ids(), 0)
            .and_then(|()| {
                example.targets().try_for_each(|(_, label)| embedding.check(label.into()).map(drop))
            })
            .map_err(|fault| example.locate(fault))
    }

    /// The summed loss of the supervised tokens, their count, and how many were guessed right. The
    /// last is left out in training, where it would have to wait for the device.
    pub(crate) fn cross_entropy(
        &self,
        batch: &[&Example],
        pass: &Pass,
    ) -> Result<(Tensor, usize, Option<usize>)> {
        let count = batch.iter().map(|example| example.targets().count()).sum();
        let parts = tokens::parts(batch.iter().map(|example| scored_len(example)), self.backend());
        let passes = pass.split(parts.iter().map(|part| part.start));
        let mut total = Total(Vec::new());
        for (part, pass) in parts.iter().map(|part| &batch[part.clone()]).zip(passes) {
            let stages = self.loss_stages(part, &pass)?;
            if part.iter().any(|example| example.is_supervised()) {
                total.0.push(chain(stages));
            }
        }
        if count == 0 {
            return Ok((Tensor::new(0f32, self.backend().device())?, 0, Some(0)));
        }
        let scores = run(vec![Arc::new(total)], pass, self.backend())?;
        let right =
            (!pass.is_training()).then(|| scores.i((0, 1))?.to_scalar::<f32>()).transpose()?;
        Ok((scores.i((0, 0))?, count, right.map(|right| right as usize)))
    }

    /// The stages that end in the scores of [`CrossEntropy`].
    pub(super) fn loss_stages(&self, batch: &[&Example], pass: &Pass) -> Result<Vec<AnyOp>> {
        let (mut sequences, mut rows, mut targets) = (Vec::new(), Vec::new(), Vec::new());
        let mut start = 0;
        for example in batch {
            self.check_example(example)?;
            let len = scored_len(example);
            sequences.push(&example.ids()[..len]);
            for (at, target) in example.targets() {
                rows.push((start + at) as u32);
                targets.push(target);
            }
            start += len;
        }
        let score = |pass: &Pass| -> AnyOp {
            let head = self.lm_head.projection(pass, targets.len());
            Arc::new(CrossEntropy { head, targets, frugal: pass.checkpointing() })
        };
        Ok(self.decoder.stages(&Tokens::new(sequences, pass), rows, score))
    }

    pub(crate) fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }
}

/// The tokens that the model has to read: nothing after the last scored one can change the loss.
fn scored_len(example: &Example) -> usize {
    example.targets().last().map_or(1, |(at, _)| at + 1)
}

/// One sequence that grows a few tokens at a time, with its keys and values cached.
pub(crate) struct Session<'a> {
    model: &'a CausalLm,
    caches: Vec<KvCache>,
    len: usize,
    pass: Pass,
}

impl<'a> Session<'a> {
    pub fn new(model: &'a CausalLm) -> Self {
        let caches = (0..model.decoder.outline().blocks).map(|_| KvCache::default()).collect();
        Self { model, caches, len: 0, pass: Pass::frozen() }
    }

    /// Whether the model's context has no room for another token.
    pub fn is_full(&self) -> bool {
        self.model.decoder.outline().max_positions == Some(self.len)
    }

    /// Appends `ids`, and returns the logits of the token after them.
    pub fn feed(&mut self, ids: &[u32]) -> Result<Vec<f32>> {
        self.model.check_ids(ids, self.len)?;
        let positions = (self.len as u32..).take(ids.len()).collect();
        let tokens = Tokens { positions, caches: &self.caches, ..Tokens::new([ids], &self.pass) };
        let head = |pass: &Pass| Linear::op(&[&self.model.lm_head], pass, 1);
        let logits = run(
            self.model.decoder.stages(&tokens, vec![ids.len() as u32 - 1], head),
            &self.pass,
            self.model.backend(),
        )?;
        self.len += ids.len();
        Ok(logits.flatten_all()?.to_vec1()?)
    }
}

impl fmt::Debug for CausalLm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CausalLm").field("info", &self.info).finish_non_exhaustive()
    }
}
