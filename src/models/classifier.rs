//! A sequence classifier of any built-in architecture.

use std::fmt;
use std::sync::Arc;

use candle_core::Tensor;

use super::body::Body;
use super::classifier_head::ClassifierHead;
use super::named::Named;
use super::tokens::{self, Tokens, part_tokens};
use super::{LoadOptions, Pooling, headed, pooling};
use crate::arch::{Purpose, token_ids};
use crate::checkpoint::{Checkpoint, Modules, PoolingMode, default_max_length};
use crate::data::{Labels, ProblemType, TextExample};
use crate::engine::Backend;
use crate::engine::kernels::vector;
use crate::error::{Result, ensure};
use crate::json::Json;
use crate::module_tree;
use crate::nn::{self, ModelInfo, Pass};
use crate::ops::{AnyOp, chain};

/// Gives a text, or a pair of texts, one label, several, or a number, as its [`ProblemType`] says. It
/// is an encoder or the body of any [`CausalLm`](super::CausalLm), with the head of transformers'
/// class or one on its [sentence embedding](Pooling). A clone shares all tensors with its original.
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
/// model.fit_head(&data)?;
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
    pub(super) body: Named<Body>,
    pub(super) head: ClassifierHead,
    /// A decoder's head reads its last token that is not this one.
    padding: Option<u32>,
    /// Whether a reranker's config asks for its logit, and not for the sigmoid of that.
    ranks_by_logit: bool,
    pub(crate) class_weights: Vec<f32>,
    info: ModelInfo,
}

module_tree!(Classifier { body as "", head as "" }, |model| model.info.clone());

/// What a [`Classifier`] makes of one example.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Prediction {
    /// The label with the highest score.
    pub label: String,
    /// The probability of each of the classifier's [labels](Classifier::labels). In regression and
    /// ranking, the number that the model gives.
    pub scores: Vec<f32>,
}

impl Prediction {
    /// The places of the labels, from that with the highest score down.
    pub fn ranking(&self) -> Vec<usize> {
        let mut places = Vec::from_iter(0..self.scores.len());
        places.sort_by(|&a, &b| self.scores[b].total_cmp(&self.scores[a]));
        places
    }
}

impl Classifier {
    /// Reads the weights, downloading them if need be. A head or pooler that the checkpoint lacks
    /// is drawn at random; an adapter then trains and saves it.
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
        let is_pooled = options.pooling == Pooling::Sentence || checkpoint.has_pooled_head();
        let purpose = if is_pooled { Purpose::PooledClassifier } else { Purpose::Classifier };
        let (modules, config) =
            (is_pooled.then(|| checkpoint.modules()).transpose()?, checkpoint.config());
        headed::load((checkpoint, &options, backend), purpose, |weights, model, body, mut info| {
            let head = match modules {
                None => ClassifierHead::load(weights, model, purpose, &mut info)?,
                Some(modules) => {
                    pooling::check(&modules, model.spec.hidden_size)?;
                    let length = modules.head.as_ref().and(modules.max_length);
                    let length = length.unwrap_or(default_max_length(checkpoint.context_length()?));
                    info.modules = Some(modules.for_classifier(length).into());
                    let stored = (modules.dimension(), modules.head.as_deref());
                    ClassifierHead::pooled(weights, stored, &mut info)?
                }
            };
            let padding = token_ids(config, "pad_token_id")?.first().copied();
            let ranks_by_logit = Self::ranks_by_logit(config);
            Ok(Self { body, head, padding, ranks_by_logit, class_weights: Vec::new(), info })
        })
    }

    /// Where it computes; see [`move_to`](crate::nn::move_to).
    pub fn backend(&self) -> &Backend {
        self.body.backend()
    }

    /// The labels, in the order of the logits. They are the adapter's if it has any.
    pub fn labels(&self) -> &Labels {
        self.head.labels()
    }

    /// Whether its head comes from the checkpoint or from an adapter. If not, it can only guess.
    pub fn has_trained_head(&self) -> bool {
        self.head.is_trained()
    }

    /// Multiplies the loss of each label's examples by a weight, as PyTorch's `weight` does. With
    /// several labels to a text, it is `pos_weight`.
    pub fn set_class_weights(&mut self, weights: impl IntoIterator<Item = f32>) -> Result<()> {
        let (weights, labels) = (Vec::from_iter(weights), self.labels());
        ensure!(
            !labels.problem_type().is_numeric(),
            Config,
            "the model gives a number, so it has no classes to weigh"
        );
        ensure!(
            weights.len() == labels.len(),
            Config,
            "there are {} labels but {} weights",
            labels.len(),
            weights.len()
        );
        for (label, weight) in labels.iter().zip(&weights) {
            ensure!(
                *weight > 0.0 && weight.is_finite(),
                Config,
                "the weight of `{label}` must be above 0, not {weight}"
            );
        }
        self.class_weights = weights;
        Ok(())
    }

    /// Those that it pools by, unless it has transformers' head.
    pub(crate) fn modules(&self) -> Option<&Arc<Modules>> {
        let adapter = self.head.output.weight.active();
        adapter
            .and_then(|adapter| adapter.vocabulary.modules.as_ref())
            .or(self.info.modules.as_ref())
    }

    /// Has an adapter on sentence embeddings saved with the length of its training, if that was given.
    pub(crate) fn limit_length(&mut self, max_length: Option<usize>) -> Result<()> {
        let Some((modules, length)) = self.modules().zip(max_length) else { return Ok(()) };
        let modules = Some(Arc::new(modules.for_classifier(length)));
        self.info.modules.clone_from(&modules);
        nn::change_vocabulary(self, |vocabulary| vocabulary.modules.clone_from(&modules))
    }

    /// One row of logits per example, `[examples, labels]`.
    pub fn logits(&self, batch: &[&TextExample], pass: &Pass) -> Result<Tensor> {
        self.through(batch, pass, ClassifierHead::op)
    }

    /// What this `part` of the head gives for each example.
    pub(super) fn through(
        &self,
        batch: &[&TextExample],
        pass: &Pass,
        part: fn(&ClassifierHead, &Pass, usize) -> AnyOp,
    ) -> Result<Tensor> {
        ensure!(!batch.is_empty(), Data, "the batch has no examples");
        let mut tokens = Tokens::new(batch.iter().map(|example| example.ids()), pass);
        // A model with one type of token is given no types by its tokenizer in transformers.
        let has_types = self.body.embeddings.spec.token_types > 1;
        for example in batch {
            self.check_example(example)?;
            let end = tokens.types.len() + example.ids().len();
            tokens.types.extend(example.types().iter().filter(|_| has_types));
            tokens.types.resize(end, 0);
        }
        let rows = tokens.sequences.iter().map(|rows| {
            let last = rows.clone().rfind(|&row| Some(tokens.ids[row]) != self.padding);
            last.filter(|_| self.head.spec.is_none()).unwrap_or(rows.start) as u32
        });
        let rows = Vec::from_iter(rows);
        let head = part(&self.head, &tokens.pass.with_rows(&rows), rows.len());
        let stages = if let Some(modules) = self.modules() {
            pooling::stages(&self.body, modules, (&tokens, &[]), head)?
        } else if self.head.spec.is_some_and(|spec| spec.takes_mean) {
            let mean = pooling::pool(PoolingMode::Mean, &tokens, &tokens.sequences);
            self.body.stages(&tokens, &tokens.rows(), chain([mean, head]))
        } else {
            self.body.stages_for(&tokens, rows, head)
        };
        tokens::run(stages, pass, self.backend())
    }

    /// Classifies the examples, a few at a time. Their own labels are ignored.
    ///
    /// # Errors
    ///
    /// The model must [have a trained head](Self::has_trained_head).
    pub fn predict(&self, examples: &[TextExample]) -> Result<Vec<Prediction>> {
        ensure!(
            self.has_trained_head(),
            Model,
            "the model's head is untrained, so it could only guess; train or load an adapter first"
        );
        let (pass, mut predictions) = (Pass::frozen(), Vec::new());
        let (labels, lengths) = (self.labels(), examples.iter().map(|it| it.ids().len()));
        for part in tokens::parts(lengths, part_tokens(None, self.backend())) {
            for mut scores in
                self.logits(&Vec::from_iter(&examples[part]), &pass)?.to_vec2::<f32>()?
            {
                ensure!(
                    scores.iter().all(|logit| logit.is_finite()),
                    NonFinite,
                    "the model's logits are not finite"
                );
                let label = labels[vector::argmax(&scores)].clone();
                if labels.problem_type() != ProblemType::Ranking || !self.ranks_by_logit {
                    labels.problem_type().activate(&mut scores);
                }
                predictions.push(Prediction { label, scores });
            }
        }
        Ok(predictions)
    }

    /// Whether a reranker's score is its logit.
    pub(crate) fn ranks_by_logit(config: &Json) -> bool {
        let own = config.fields.get("sentence_transformers").and_then(|it| it.get("activation_fn"));
        let class = own.or(config.fields.get("sbert_ce_default_activation_function"));
        class.and_then(|class| class.as_str()).is_some_and(|class| class.ends_with("Identity"))
    }

    pub(crate) fn check_example(&self, example: &TextExample) -> Result<()> {
        let known = self.body.embeddings.spec.token_types;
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
            self.body.embeddings.check_ids(ids, 0)
        };
        check().map_err(|fault| example.locate(fault))
    }
}

impl fmt::Debug for Classifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Classifier").field("info", &self.info).finish_non_exhaustive()
    }
}
