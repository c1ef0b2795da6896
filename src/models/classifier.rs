//! A sequence classifier of any built-in architecture.

use std::fmt;
use std::sync::Arc;

use candle_core::Tensor;
use dyn_clone::DynClone;

use super::LoadOptions;
use super::bert::Bert;
use super::deberta::Deberta;
use super::decoder::{self, Decoder, Ends};
use super::loader::Loader;
use super::tokens::{self, Tokens};
use crate::checkpoint::{Checkpoint, token_ids};
use crate::data::{Labels, TextExample};
use crate::device::{Backend, row_losses};
use crate::error::{Result, ensure, error};
use crate::kernels::parallel::in_pool;
use crate::kernels::vector;
use crate::module_tree;
use crate::nn::{Embedding, Linear, ModelInfo, ModuleTree, Pass, Weight};
use crate::ops::{AnyOp, Rows, chain};
use crate::quant;

/// Gives a text, or a pair of texts, one of several labels. It is BERT, RoBERTa or DeBERTa v2 or
/// v3 with its pooler and head, or the body of any [`CausalLm`](super::CausalLm) with a `score` head.
/// A clone shares all tensors with its original.
///
/// # Train a classifier
///
/// ```no_run
/// use candle_tune::adapter::{self, SaveOptions};
/// use candle_tune::data::{Labels, Texts};
/// use candle_tune::lora::{self, LoraConfig};
/// use candle_tune::train::{TrainConfig, Trainer};
/// use candle_tune::{Checkpoint, Classifier, LoadOptions};
///
/// let base = Checkpoint::open("FacebookAI/roberta-base")?;
/// let tokenizer = base.tokenizer()?;
/// let data = Texts::from_file("examples/data/remarks.csv")?.tokenize(&tokenizer)?;
/// let mut model = Classifier::load(&base, LoadOptions::new().labels(Labels::of(&data)?))?;
/// lora::inject(&mut model, &LoraConfig::new(8))?;
/// Trainer::new(TrainConfig::new()).fit(&mut model, &data)?;
/// adapter::save(&model, "out", SaveOptions::new())?;
///
/// let mut model = Classifier::load(&base, LoadOptions::new())?;
/// adapter::load(&mut model, "out")?; // with its head and its labels
/// let examples = Texts::from_texts(["Not bad at all."]).tokenize(&tokenizer)?;
/// println!("{}", model.predict(&examples)?[0].label);
/// # Ok::<(), candle_tune::Error>(())
/// ```
#[derive(Clone)]
pub struct Classifier {
    network: Box<dyn Network>,
    /// Those of the head as it was loaded.
    labels: Labels,
    info: ModelInfo,
}

module_tree!(Classifier { network as "" }, |model| model.info.clone());

/// What a [`Classifier`] makes of one example.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Prediction {
    /// The most probable label.
    pub label: String,
    /// The probability of each of the classifier's [labels](Classifier::labels).
    pub scores: Vec<f32>,
}

/// What an architecture supplies to a [`Classifier`].
pub(super) trait Network: ModuleTree + DynClone + Send + Sync {
    fn outline(&self) -> Outline<'_>;

    /// From nothing to one row of logits per sequence.
    fn stages(&self, tokens: &Tokens<'_>) -> Vec<AnyOp>;
}

dyn_clone::clone_trait_object!(Network);

pub(super) struct Outline<'a> {
    pub embedding: &'a Embedding,
    /// What no sequence can exceed.
    pub max_positions: Option<usize>,
    /// The token types that it tells apart.
    pub types: usize,
    /// The last layer, with its path.
    pub head: (&'static str, &'a Linear),
    pub default_targets: &'static [&'static str],
    pub unadaptable: &'static [&'static str],
}

impl Classifier {
    /// Reads the weights, downloading them if need be. A head or pooler that the checkpoint lacks
    /// is drawn at random; an adapter then trains and saves it.
    pub fn load(checkpoint: &Checkpoint, options: LoadOptions) -> Result<Self> {
        in_pool(|| Self::read(checkpoint, options))
    }

    fn read(checkpoint: &Checkpoint, options: LoadOptions) -> Result<Self> {
        fn boxed(
            (network, labels): (impl Network + 'static, Labels),
        ) -> (Box<dyn Network>, Labels) {
            (Box::new(network), labels)
        }
        checkpoint.check_architecture()?;
        options.validate()?;
        let (network, labels) = match checkpoint.model_type() {
            "bert" | "roberta" | "xlm-roberta" => boxed(Bert::load(checkpoint, &options)?),
            "deberta-v2" => boxed(Deberta::load(checkpoint, &options)?),
            _ => boxed(Scored::load(checkpoint, &options)?),
        };
        let Outline { head: (head, _), default_targets, unadaptable, .. } = network.outline();
        let info = ModelInfo {
            classifier: head.split('.').next().map(|module| (module, labels.clone())),
            unadaptable,
            dropout: options.dropout,
            ..ModelInfo::of(checkpoint).head(head).default_targets(default_targets.iter().copied())
        };
        let model = Self { network, labels, info };
        if let Some(config) = &options.quantize {
            config.check(&quant::matrices(&model, |weight| &weight.base)?)?;
        }
        Ok(model)
    }

    fn head(&self) -> &Weight {
        &self.network.outline().head.1.weight
    }

    /// Where it computes; see [`move_to`](crate::nn::move_to).
    pub fn backend(&self) -> &Backend {
        &self.head().backend
    }

    /// The labels, in the order of the logits. They are the adapter's if it has any.
    pub fn labels(&self) -> &Labels {
        self.head()
            .active()
            .and_then(|adapter| adapter.vocabulary.labels.as_ref())
            .unwrap_or(&self.labels)
    }

    /// Whether its head comes from the checkpoint or from an adapter. If not, it can only guess.
    pub fn has_trained_head(&self) -> bool {
        !self.head().is_new || self.head().active().is_some()
    }

    /// One row of logits per example, `[examples, labels]`.
    pub fn logits(&self, batch: &[&TextExample], pass: &Pass) -> Result<Tensor> {
        ensure!(!batch.is_empty(), Data, "the batch has no examples");
        let mut tokens = Tokens::new(batch.iter().map(|example| example.ids()), pass);
        // A model with one type of token is given no types by its tokenizer in transformers.
        let has_types = self.network.outline().types > 1;
        for example in batch {
            self.check_example(example)?;
            let end = tokens.types.len() + example.ids().len();
            tokens.types.extend(example.types().iter().filter(|_| has_types));
            tokens.types.resize(end, 0);
        }
        tokens::run(self.network.stages(&tokens), pass, self.backend())
    }

    /// Classifies the examples, a few at a time. Their own labels are ignored.
    ///
    /// # Errors
    ///
    /// The model must [have a trained head](Self::has_trained_head).
    pub fn predict(&self, examples: &[TextExample]) -> Result<Vec<Prediction>> {
        const BATCH: usize = 8;
        ensure!(
            self.has_trained_head(),
            Model,
            "the model's head is untrained, so it could only guess; train or load an adapter first"
        );
        let (pass, mut predictions) = (Pass::eval(), Vec::new());
        for batch in examples.chunks(BATCH) {
            for mut scores in self.logits(&Vec::from_iter(batch), &pass)?.to_vec2::<f32>()? {
                ensure!(
                    scores.iter().all(|logit| logit.is_finite()),
                    NonFinite,
                    "the model's logits are not finite"
                );
                let label = self.labels()[vector::argmax(&scores)].clone();
                vector::softmax(&mut scores, 1.0);
                predictions.push(Prediction { label, scores });
            }
        }
        Ok(predictions)
    }

    pub(crate) fn check_example(&self, example: &TextExample) -> Result<()> {
        let Outline { embedding, max_positions, types: known, .. } = self.network.outline();
        let (ids, types) = (example.ids(), example.types());
        let check = || {
            ensure!(
                types.is_empty() || types.len() == ids.len(),
                Data,
                "there are {} token ids but {} types",
                ids.len(),
                types.len()
            );
            let highest = types.iter().max().map_or(0, |&kind| kind as usize);
            ensure!(
                known <= 1 || highest < known,
                Data,
                "the token type {highest} is not one of the model's {known}"
            );
            tokens::check_ids(embedding, max_positions, ids, 0)
        };
        check().map_err(|fault| example.locate(fault))
    }

    /// The output that is right for the example.
    pub(crate) fn class_of(&self, example: &TextExample) -> Result<usize> {
        let label = example.label().ok_or_else(|| {
            error!(Data, "the text has no label; leave such rows out (`.skip_bad_rows(true)`)")
        });
        label.and_then(|label| self.labels().index(label)).map_err(|fault| example.locate(fault))
    }

    /// The summed loss, and unless in training, each example's class with the model's guess.
    pub(crate) fn cross_entropy(
        &self,
        batch: &[&TextExample],
        pass: &Pass,
    ) -> Result<(Tensor, Vec<(usize, usize)>)> {
        let classes =
            batch.iter().map(|example| self.class_of(example)).collect::<Result<Vec<_>>>()?;
        let logits = self.logits(batch, pass)?;
        let targets =
            Tensor::from_iter(classes.iter().map(|&class| class as u32), logits.device())?;
        let rows = if pass.is_training() { Vec::new() } else { logits.to_vec2::<f32>()? };
        let guesses = classes.into_iter().zip(rows.iter().map(|row| vector::argmax(row)));
        Ok((row_losses(&logits, &targets.unsqueeze(1)?)?.sum_all()?, guesses.collect()))
    }
}

impl fmt::Debug for Classifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Classifier").field("info", &self.info).finish_non_exhaustive()
    }
}

/// A decoder with a head on the last token of each sequence that is not padding.
#[derive(Clone)]
struct Scored {
    decoder: Box<dyn Decoder>,
    score: Linear,
    padding: Option<u32>,
}

module_tree!(Scored { decoder as "", score });

impl Scored {
    fn load(checkpoint: &Checkpoint, options: &LoadOptions) -> Result<(Self, Labels)> {
        let ends = |weights: &mut Loader<'_>, Ends { embedding, vocabulary, hidden, .. }| {
            Ok((
                weights.embedding(embedding, vocabulary, hidden)?,
                weights.classifier("score", hidden, false)?,
            ))
        };
        let (decoder, (score, labels)) = decoder::load(checkpoint, options, ends)?;
        let padding = token_ids(checkpoint.config(), "pad_token_id")?.first().copied();
        Ok((Self { decoder, score, padding }, labels))
    }
}

impl Network for Scored {
    fn outline(&self) -> Outline<'_> {
        let decoder::Outline { embedding, max_positions, default_targets, .. } =
            self.decoder.outline();
        Outline {
            embedding,
            max_positions,
            types: 0,
            head: ("score", &self.score),
            default_targets,
            unadaptable: &[],
        }
    }

    fn stages(&self, tokens: &Tokens<'_>) -> Vec<AnyOp> {
        let last = |rows: &std::ops::Range<usize>| {
            rows.clone().rfind(|&row| Some(tokens.ids[row]) != self.padding).unwrap_or(rows.start)
                as u32
        };
        let last: Vec<_> = tokens.sequences.iter().map(last).collect();
        let head = |pass: &Pass| Linear::op(&[&self.score], pass, tokens.sequences.len());
        if tokens.pass.probe().is_none() {
            return self.decoder.stages(tokens, last, head);
        }
        // A probe sees every token in the last block too.
        let head =
            |pass: &Pass| chain([Arc::new(Rows(last.clone())), head(&pass.with_rows(&last))]);
        self.decoder.stages(tokens, (0..tokens.len() as u32).collect(), head)
    }
}
