//! A language model of any built-in architecture.

use std::fmt;
use std::sync::Arc;

use candle_core::Tensor;

use super::LoadOptions;
use super::body::Body;
use super::loader::Loader;
use super::named::Named;
use super::tokens::{self, Tokens, run};
use crate::arch::{Architecture, HEAD, HeadSpec, Purpose};
use crate::checkpoint::{Checkpoint, Tokenizer};
use crate::data::Example;
use crate::engine::Backend;
use crate::engine::kernels::parallel::in_pool;
use crate::error::{Result, ensure};
use crate::module_tree;
use crate::nn::{Linear, ModelInfo, Pass};
use crate::ops::{
    AnyOp, CrossEntropy, F32Output, ForwardHook, LogProbs, Projection, Rows, Scale, Total, chain,
    projections, softcapped,
};

/// A decoder, such as GPT-2, Llama or Qwen, that predicts the next token. Weights stay in the
/// precision of their file unless they are [quantized](LoadOptions::quantize).
///
/// A clone shares all tensors with its original, those of an adapter too. Several threads may use
/// one model at once.
#[derive(Clone)]
pub struct CausalLm {
    pub(super) body: Named<Body>,
    pub(super) lm_head: Linear,
    logit_scale: f32,
    softcap: Option<f32>,
    pub(super) checkpoint: Checkpoint,
    info: ModelInfo,
    stop_tokens: Vec<u32>,
}

module_tree!(CausalLm { body as "", lm_head }, |model| model.info.clone());

impl CausalLm {
    /// Reads the weights, downloading them if need be.
    pub fn load(checkpoint: &Checkpoint, options: LoadOptions) -> Result<Self> {
        Self::load_on(checkpoint, options, &Backend::cpu())
    }

    /// Like [`load`](Self::load), for a model that is to compute on `backend`, such as a GPU. The
    /// weights go there one by one, and the host keeps no copy.
    pub fn load_on(
        checkpoint: &Checkpoint,
        options: LoadOptions,
        backend: &Backend,
    ) -> Result<Self> {
        let mut model = in_pool(|| Self::read(checkpoint, options, backend))?;
        crate::nn::move_to(&mut model, backend).map(|()| model)
    }

    fn read(checkpoint: &Checkpoint, options: LoadOptions, backend: &Backend) -> Result<Self> {
        options.validate()?;
        let model = Architecture::to_run(checkpoint.config(), options.dropout)?;
        ensure!(
            options.labels.is_none(),
            Config,
            "labels are for a `Classifier` (`.task(Task::Classify)`), not for a language model"
        );
        let HeadSpec::LanguageModel { logit_scale, softcap, .. } = model.spec.head else {
            return Err(checkpoint.not_a_language_model());
        };
        ensure!(
            model.spec.is_causal(),
            Model,
            "`use_bidirectional_attention` is set, so the model writes no text; it gives embeddings (`.task(Task::Embed)`)"
        );
        let mut weights = Loader::open(checkpoint, model.names, &options, backend)?;
        let (embedding, lm_head) = weights.embedding_and_head(&model)?;
        let body = Body::load(&mut weights, &model, embedding)?;
        weights.finish(&model)?;
        let info = ModelInfo {
            purpose: Some(Purpose::LanguageModel),
            dropout: options.dropout,
            ..ModelInfo::of(checkpoint)
                .head(HEAD)
                .default_targets(model.family.default_targets.iter().copied())
        };
        let stop_tokens = checkpoint.stop_tokens()?;
        let checkpoint = checkpoint.clone();
        let model = Self { body, lm_head, logit_scale, softcap, checkpoint, info, stop_tokens };
        options.check_loaded(&model)?;
        Ok(model)
    }

    /// Where it computes; see [`move_to`](crate::nn::move_to).
    pub fn backend(&self) -> &Backend {
        &self.lm_head.weight.backend
    }

    /// The number of token ids.
    pub fn vocab_size(&self) -> usize {
        self.body.embeddings.tokens.weight.rows()
    }

    /// The logits after each token of one sequence, `[tokens, vocabulary]` in `f32`. Training through
    /// [`Model::loss`](crate::train::Model::loss) never builds this tensor.
    pub fn logits(&self, ids: &[u32], pass: &Pass) -> Result<Tensor> {
        self.check_ids(ids)?;
        let head = |pass: &Pass| self.head(pass, ids.len());
        let tokens = Tokens::new([ids], pass);
        run(self.stages(&tokens, &tokens.rows(), head), pass, self.backend())
    }

    /// The hidden state of each token of one sequence after the final norm, `[tokens, hidden size]`.
    /// It is transformers' `last_hidden_state`, and in a training pass it has gradients.
    pub fn hidden_states(&self, ids: &[u32], pass: &Pass) -> Result<Tensor> {
        self.check_ids(ids)?;
        let tokens = Tokens::new([ids], pass);
        run(self.body.stages(&tokens, &tokens.rows(), chain([])), pass, self.backend())
    }

    /// The log-probability of each supervised token, `[tokens]`, one example after another. In a
    /// training pass it has gradients. No tensor of logits is built, so it suits a loss of your own
    /// on a large vocabulary.
    pub fn log_probs(&self, batch: &[&Example], pass: &Pass) -> Result<Tensor> {
        ensure!(
            batch.iter().any(|example| example.is_supervised()),
            Data,
            "the batch has no supervised token"
        );
        let stages = self.scored(batch, pass, false, |scores| Arc::new(LogProbs(scores)))?;
        Ok(run(stages, pass, self.backend())?.flatten_all()?)
    }

    /// The logits after each example. A probe sees every token at every layer, the head included.
    pub(crate) fn last_logits(&self, batch: &[&Example], pass: &Pass) -> Result<Tensor> {
        for example in batch {
            self.check_ids(example.ids()).map_err(|fault| example.locate(fault))?;
        }
        let tokens = Tokens::new(batch.iter().map(|example| example.ids()), pass);
        let last = tokens.sequences.iter().map(|rows| rows.end as u32 - 1).collect();
        let head = |pass: &Pass| {
            let head = self.lm_head.projection(pass, batch.len());
            let unseen = projections(vec![Projection { probe: None, ..head.clone() }]);
            chain([
                Arc::new(ForwardHook(head)) as AnyOp,
                Arc::new(Rows(last)),
                softcapped(unseen, self.softcap),
            ])
        };
        run(self.stages(&tokens, &tokens.rows(), head), pass, self.backend())
    }

    /// From hidden states to logits.
    pub(super) fn head(&self, pass: &Pass, rows: usize) -> AnyOp {
        softcapped(Linear::op(&[&self.lm_head], pass, rows), self.softcap)
    }

    /// The body's stages, and last `head` on the hidden states of the `wanted` rows.
    pub(super) fn stages(
        &self,
        tokens: &Tokens<'_>,
        wanted: &[u32],
        head: impl FnOnce(&Pass) -> AnyOp,
    ) -> Vec<AnyOp> {
        // The head is linear, so scaling its input scales the logits, and needs no tensor of them.
        let scale = Scale::after(chain([]), self.logit_scale);
        let head = Arc::new(F32Output(head(&tokens.pass.with_rows(wanted))));
        self.body.stages(tokens, wanted, chain([scale, head]))
    }

    /// Refuses the base model's tokenizer where the adapter has one with more tokens.
    pub(crate) fn check_tokenizer(&self, tokenizer: &Tokenizer) -> Result<()> {
        let weight = &self.body.embeddings.tokens.weight;
        let has_own = weight.active().is_some_and(|adapter| adapter.vocabulary.tokenizer.is_some());
        let first_new = weight.base.rows() as u32;
        let rows = weight.active().and_then(|adapter| adapter.trained.as_ref()?.indices.as_ref());
        let has_new =
            rows.map_or(weight.rows() > weight.base.rows(), |rows| rows.contains(&first_new));
        ensure!(
            !(has_own && has_new) || tokenizer.knows(first_new),
            Config,
            "this tokenizer lacks the adapter's new tokens; take the one from `adapter::tokenizer`"
        );
        Ok(())
    }

    pub(crate) fn check_ids(&self, ids: &[u32]) -> Result<()> {
        self.body.check_ids(ids, 0)
    }

    pub(crate) fn check_example(&self, example: &Example) -> Result<()> {
        let check =
            |(_, label): (_, u32)| self.body.embeddings.tokens.check(label.into()).map(drop);
        self.check_ids(example.ids())
            .and_then(|()| example.targets().try_for_each(check))
            .map_err(|fault| example.locate(fault))
    }

    /// `[[the summed loss, the number of right guesses]]` for the supervised tokens, if there are any.
    pub(crate) fn cross_entropy(&self, batch: &[&Example], pass: &Pass) -> Result<Option<Tensor>> {
        let most = tokens::part_tokens(pass.part_tokens(), self.backend());
        let shared = self.shared_parts(batch, most, pass)?;
        let (shares, lengths) = (shared.is_some(), batch.iter().map(|example| scored_len(example)));
        let (parts, mut total) =
            (shared.unwrap_or_else(|| tokens::parts(lengths, most)), Vec::new());
        for (part, pass) in parts.iter().zip(pass.split(parts.iter().map(|part| part.start))) {
            let part = &batch[part.clone()];
            let stages = self.scored(part, &pass, shares, |scores| Arc::new(scores))?;
            if part.iter().any(|example| example.is_supervised()) {
                total.push(chain(stages));
            }
        }
        let is_supervised = !total.is_empty();
        is_supervised.then(|| run(vec![Arc::new(Total(total))], pass, self.backend())).transpose()
    }

    /// The stages that end in the scores of [`CrossEntropy`].
    pub(super) fn loss_stages(&self, batch: &[&Example], pass: &Pass) -> Result<Vec<AnyOp>> {
        self.scored(batch, pass, false, |scores| Arc::new(scores))
    }

    /// The stages that end in what `last` makes of the head and the supervised tokens. If it
    /// `shares`, a beginning that several examples have goes through them once.
    fn scored(
        &self,
        batch: &[&Example],
        pass: &Pass,
        shares: bool,
        last: fn(CrossEntropy) -> AnyOp,
    ) -> Result<Vec<AnyOp>> {
        batch.iter().try_for_each(|example| self.check_example(example))?;
        let sequences = batch.iter().map(|example| &example.ids()[..scored_len(example)]);
        let (tokens, own_rows) = match shares {
            true => Tokens::sharing(&Vec::from_iter(sequences), pass),
            false => apart(batch, pass),
        };
        let (rows, targets) = supervised(batch, &own_rows);
        Ok(self.stages(&tokens, &rows, |pass| last(self.scores(targets, pass))))
    }

    pub(super) fn scores(&self, targets: Vec<u32>, pass: &Pass) -> CrossEntropy {
        let head = self.lm_head.projection(pass, targets.len());
        CrossEntropy { head, targets, low_memory: pass.checkpointing(), softcap: self.softcap }
    }

    /// The same model, with its logits divided by `temperature`.
    pub(crate) fn at_temperature(&self, temperature: f64) -> Self {
        let divided = |value: f32| value / temperature as f32;
        let (logit_scale, softcap) = (divided(self.logit_scale), self.softcap.map(divided));
        Self { logit_scale, softcap, ..self.clone() }
    }

    /// The most tokens that it can read, if it has a table of positions.
    pub(crate) fn max_len(&self) -> Option<usize> {
        self.body.embeddings.max_len()
    }

    pub(crate) fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }
}

/// The tokens that the model has to read: nothing after the last scored one can change the loss.
pub(super) fn scored_len(example: &Example) -> usize {
    example.targets().last().map_or(1, |(at, _)| at + 1)
}

/// The examples end to end, and the rows of each.
pub(super) fn apart(examples: &[&Example], pass: &Pass) -> (Tokens<'static>, Vec<Vec<u32>>) {
    let sequences = examples.iter().map(|example| &example.ids()[..scored_len(example)]);
    let lengths = examples.iter().map(|example| example.ids().len()).collect();
    let tokens = Tokens { lengths, ..Tokens::new(sequences, pass) };
    let rows = tokens.sequences.iter().map(|own| (own.start as u32..own.end as u32).collect());
    let rows = rows.collect();
    (tokens, rows)
}

/// The rows that are scored, given those of each example, and the token that each is to predict.
pub(super) fn supervised(examples: &[&Example], rows: &[Vec<u32>]) -> (Vec<u32>, Vec<u32>) {
    let both = examples.iter().zip(rows);
    both.flat_map(|(example, own)| example.targets().map(|(at, target)| (own[at], target))).unzip()
}

impl fmt::Debug for CausalLm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CausalLm").field("info", &self.info).finish_non_exhaustive()
    }
}
