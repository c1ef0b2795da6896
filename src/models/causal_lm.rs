//! A language model of any built-in architecture.

use std::fmt;
use std::sync::Arc;

use candle_core::{DType, Device, IndexOp, Tensor};

use super::LoadOptions;
use super::decoder::{Decoder, HEAD, Tokens};
use super::gpt2::Gpt2;
use super::llama::Llama;
use crate::checkpoint::Checkpoint;
use crate::data::Example;
use crate::error::{Result, ensure};
use crate::nn::{Layer, LayerMut, Linear, ModelInfo, ModuleTree, Pass, Weight};
use crate::ops::{self, AnyOp, CrossEntropy, KvCache, Rows, chain, checkpointed, residual};
use crate::quant::{self, QuantConfig};

/// A GPT-2 or Llama model that predicts the next token. Weights stay in the precision of their
/// file unless they are [quantized](LoadOptions::quantize); activations are `f32`.
pub struct CausalLm {
    pub(super) decoder: Box<dyn Decoder>,
    pub(super) checkpoint: Checkpoint,
    info: ModelInfo,
    stop_tokens: Vec<u32>,
}

impl CausalLm {
    /// Reads the weights, downloading them if need be.
    pub fn load(checkpoint: &Checkpoint, options: LoadOptions) -> Result<Self> {
        let dropout = options.dropout.unwrap_or(0.0);
        ensure!(
            (0.0..1.0).contains(&dropout),
            Config,
            "the model's dropout must be at least 0 and below 1, not {dropout}"
        );
        let json = checkpoint.config();

        let decoder: Box<dyn Decoder> = match json.require::<String>("model_type")?.as_str() {
            "gpt2" => Box::new(Gpt2::load(checkpoint, &options)?),
            "llama" => Box::new(Llama::load(checkpoint, &options)?),
            other => {
                return Err(json.error(format!(
                    "the architecture `{other}` is not supported; gpt2 and llama are"
                )));
            }
        };
        let info = ModelInfo {
            name: Some(checkpoint.name().into()),
            revision: checkpoint.revision().map(Into::into),
            task: Some("CAUSAL_LM"),
            ..ModelInfo::new()
                .head(HEAD)
                .default_targets(decoder.outline().default_targets.iter().copied())
        };
        let stop_tokens = checkpoint.stop_tokens()?;
        let model = Self { decoder, checkpoint: checkpoint.clone(), info, stop_tokens };
        if let Some(config) = &options.quantize {
            config.check(&quant::matrices(&model, |weight| &weight.base)?)?;
        }
        Ok(model)
    }

    /// How the weights that the model computes with are quantized, if any are, whether here or in
    /// its checkpoint.
    pub fn quantization(&self) -> Option<QuantConfig> {
        quant::describe(&quant::matrices(self, Weight::matrix).ok()?).into_iter().next()
    }

    /// The number of token ids.
    pub fn vocab_size(&self) -> usize {
        self.decoder.outline().embedding.weight.base.rows()
    }

    /// The logits after each token of one sequence, `[tokens, vocabulary]`. Training through
    /// [`Model::loss`](crate::train::Model::loss) never builds this tensor.
    pub fn logits(&self, ids: &[u32], pass: &Pass) -> Result<Tensor> {
        self.check_ids(ids, 0)?;
        let head = |head: &Linear, pass: &Pass| Linear::op(&[head], pass, ids.len());
        run(self.stages(&Tokens::new([ids], pass), (0..ids.len() as u32).collect(), head), pass)
    }

    /// Refuses a sequence that the model cannot read after `earlier` tokens.
    fn check_ids(&self, ids: &[u32], earlier: usize) -> Result<()> {
        let outline = self.decoder.outline();
        let (len, limit) = (earlier + ids.len(), outline.max_positions.unwrap_or(usize::MAX));
        ensure!(!ids.is_empty(), Data, "the sequence has no tokens");
        ensure!(
            len <= limit,
            Data,
            "the sequence has {len} tokens, but the model's context holds {limit}"
        );
        ids.iter().try_for_each(|&id| outline.embedding.check(id.into()).map(drop))
    }

    pub(crate) fn check_example(&self, example: &Example) -> Result<()> {
        let embedding = self.decoder.outline().embedding;
        self.check_ids(example.ids(), 0)
            .and_then(|()| {
                example.targets().try_for_each(|(_, label)| embedding.check(label.into()).map(drop))
            })
            .map_err(|fault| example.locate(fault))
    }

    /// The summed loss of the supervised tokens, their count, and how many were guessed right.
    pub(crate) fn cross_entropy(
        &self,
        batch: &[&Example],
        pass: &Pass,
    ) -> Result<(Tensor, usize, usize)> {
        let count = batch.iter().map(|example| example.targets().count()).sum();
        let stages = self.loss_stages(batch, pass)?;
        if count == 0 {
            return Ok((Tensor::new(0f32, &Device::Cpu)?, 0, 0));
        }
        let scores = run(stages, pass)?;
        Ok((scores.i((0, 0))?, count, scores.i((0, 1))?.to_scalar::<f32>()? as usize))
    }

    /// The [`stages`](Self::stages) that end in the scores of [`CrossEntropy`].
    pub(super) fn loss_stages(&self, batch: &[&Example], pass: &Pass) -> Result<Vec<AnyOp>> {
        let (mut sequences, mut rows, mut targets) = (Vec::new(), Vec::new(), Vec::new());
        let mut start = 0;
        for example in batch {
            self.check_example(example)?;
            // Nothing after the last scored position can change the loss.
            let len = example.targets().last().map_or(1, |(at, _)| at + 1);
            sequences.push(&example.ids()[..len]);
            for (at, target) in example.targets() {
                rows.push((start + at) as u32);
                targets.push(target);
            }
            start += len;
        }
        let score = |head: &Linear, pass: &Pass| -> AnyOp {
            Arc::new(CrossEntropy { head: head.projection(pass, targets.len()), targets })
        };
        Ok(self.stages(&Tokens::new(sequences, pass), rows, score))
    }

    /// The model as ops: the embeddings, each block, and `head` on the wanted `rows` of the output.
    fn stages(
        &self,
        tokens: &Tokens<'_>,
        rows: Vec<u32>,
        head: impl FnOnce(&Linear, &Pass) -> AnyOp,
    ) -> Vec<AnyOp> {
        let (decoder, pass) = (&self.decoder, &tokens.pass);
        let outline = decoder.outline();
        let wanted = pass.with_rows(&rows);
        let mut ops = vec![decoder.embed(tokens)];
        for (i, attention) in decoder.attention(tokens).into_iter().enumerate() {
            // After the last attention no row looks at another, so the rest can be left behind.
            let rest = if i + 1 < outline.blocks {
                residual(decoder.feed_forward(i, pass, tokens.len()))
            } else {
                chain([
                    Arc::new(Rows(rows.clone())),
                    residual(decoder.feed_forward(i, &wanted, rows.len())),
                ])
            };
            let block = chain([residual(attention), rest]);
            ops.push(if pass.checkpointing() { checkpointed(block) } else { block });
        }
        ops.push(chain([outline.final_norm.op(), head(outline.head, &wanted)]));
        ops
    }

    pub(crate) fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }
}

pub(super) fn run(stages: Vec<AnyOp>, pass: &Pass) -> Result<Tensor> {
    Ok(ops::apply(chain(stages), &nothing()?, pass)?)
}

/// The input of the first stage.
pub(super) fn nothing() -> Result<Tensor> {
    Ok(Tensor::zeros((0, 0), DType::F32, &Device::Cpu)?)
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
        Self { model, caches, len: 0, pass: Pass::eval() }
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
        let head = |head: &Linear, pass: &Pass| Linear::op(&[head], pass, 1);
        let logits = run(self.model.stages(&tokens, vec![ids.len() as u32 - 1], head), &self.pass)?;
        self.len += ids.len();
        Ok(logits.flatten_all()?.to_vec1()?)
    }
}

impl ModuleTree for CausalLm {
    fn visit(
        &self,
        path: &str,
        visitor: &mut dyn FnMut(&str, Layer<'_>) -> Result<()>,
    ) -> Result<()> {
        self.decoder.visit(path, visitor)
    }

    fn visit_mut(
        &mut self,
        path: &str,
        visitor: &mut dyn FnMut(&str, LayerMut<'_>) -> Result<()>,
    ) -> Result<()> {
        self.decoder.visit_mut(path, visitor)
    }

    fn info(&self) -> ModelInfo {
        self.info.clone()
    }
}

impl fmt::Debug for CausalLm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CausalLm").field("info", &self.info).finish_non_exhaustive()
    }
}
