//! A sequence classifier of any built-in architecture.

use std::fmt;
use std::sync::Arc;

use candle_core::Tensor;

use super::LoadOptions;
use super::body::Body;
use super::classifier_head::ClassifierHead;
use super::deberta::UNADAPTABLE;
use super::loader::Loader;
use super::named::Named;
use super::tokens::{self, Tokens};
use crate::arch::{Architecture, is_multimodal};
use crate::checkpoint::Checkpoint;
use crate::data::{Labels, TextExample};
use crate::engine::Backend;
use crate::engine::kernels::parallel::in_pool;
use crate::engine::kernels::vector;
use crate::error::{Result, ensure, error};
use crate::module_tree;
use crate::nn::matching::root;
use crate::nn::{ModelInfo, Pass, Weight};
use crate::ops::{AnyOp, Rows, chain};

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
    body: Named<Body>,
    head: ClassifierHead,
    /// Those of the head as it was loaded.
    labels: Labels,
    info: ModelInfo,
}

module_tree!(Classifier { body as "", head as "" }, |model| model.info.clone());

/// What a [`Classifier`] makes of one example.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Prediction {
    /// The most probable label.
    pub label: String,
    /// The probability of each of the classifier's [labels](Classifier::labels).
    pub scores: Vec<f32>,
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
        let mut model = in_pool(|| Self::read(checkpoint, options, backend))?;
        crate::nn::move_to(&mut model, backend).map(|()| model)
    }

    fn read(checkpoint: &Checkpoint, options: LoadOptions, backend: &Backend) -> Result<Self> {
        options.validate()?;
        let model = Architecture::to_run(checkpoint.config(), options.dropout)?;
        let (names, embeddings) = (model.names, model.spec.embeddings);
        let (kind, has_class) = (model.family.model_type, !names.classifier.is_empty());
        ensure!(
            !is_multimodal(checkpoint.config()),
            Model,
            "a multimodal checkpoint loads only as a language model"
        );
        ensure!(has_class, Model, "`{kind}` cannot classify, since transformers has no such class");
        let mut weights = Loader::open(checkpoint, names, &options, backend)?;
        let embedding =
            weights.embedding(&names.path(names.tokens), embeddings.vocab_size, embeddings.size)?;
        let body = Body::load(&mut weights, &model, embedding)?;
        let (head, labels) = ClassifierHead::load(&mut weights, &model, checkpoint.config())?;
        weights.finish(&model)?;
        let info = ModelInfo {
            classifier: Some((root(names.classifier), labels.clone())),
            unadaptable: &UNADAPTABLE,
            dropout: options.dropout,
            ..ModelInfo::of(checkpoint)
                .head(names.classifier)
                .default_targets(model.family.default_targets.iter().copied())
        };
        let model = Self { body, head, labels, info };
        options.check_loaded(&model)?;
        Ok(model)
    }

    fn head(&self) -> &Weight {
        &self.head.output.weight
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
        let has_types = self.body.embeddings.spec.token_types > 1;
        for example in batch {
            self.check_example(example)?;
            let end = tokens.types.len() + example.ids().len();
            tokens.types.extend(example.types().iter().filter(|_| has_types));
            tokens.types.resize(end, 0);
        }
        tokens::run(self.stages(&tokens), pass, self.backend())
    }

    fn stages(&self, tokens: &Tokens<'_>) -> Vec<AnyOp> {
        let rows = self.head.rows(tokens);
        let head = self.head.op(&tokens.pass.with_rows(&rows), rows.len());
        if tokens.pass.probe().is_none() {
            return self.body.stages(tokens, &rows, head);
        }
        // A probe sees every token in the last block too.
        self.body.stages(tokens, &tokens.rows(), chain([Arc::new(Rows(rows)), head]))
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

    /// The output that is right for the example.
    pub(crate) fn class_of(&self, example: &TextExample) -> Result<usize> {
        let label = example.label().ok_or_else(|| {
            error!(Data, "the text has no label; leave such rows out (`.skip_bad_rows(true)`)")
        });
        label.and_then(|label| self.labels().index(label)).map_err(|fault| example.locate(fault))
    }
}

impl fmt::Debug for Classifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Classifier").field("info", &self.info).finish_non_exhaustive()
    }
}
