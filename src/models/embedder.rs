//! Sentence embeddings from a body of any built-in architecture.

use std::fmt;
use std::sync::Arc;

use candle_core::Tensor;

use super::body::Body;
use super::named::Named;
use super::tokens::{self, Tokens, part_tokens};
use super::{LoadOptions, headed, pooling};
use crate::arch::Purpose;
use crate::checkpoint::{Checkpoint, Modules, Tokenizer};
use crate::data::{Sentence, SentenceEncoder};
use crate::engine::Backend;
use crate::engine::kernels::vector;
use crate::error::{Result, ensure};
use crate::module_tree;
use crate::nn::{ModelInfo, Pass, vocabulary_of};
use crate::ops::{AnyOp, Criterion, chain};

/// Gives a text a vector, as sentence-transformers does with the model's folder: with its prompts,
/// length, pooling, dense layers and normalization. A folder without these is pooled by the mean,
/// or by the last token of a language model. A clone shares all tensors with its original.
///
/// ```no_run
/// use candle_tune::{Checkpoint, EmbedOptions, Embedder, LoadOptions};
///
/// let base = Checkpoint::open("sentence-transformers/all-MiniLM-L6-v2")?;
/// let model = Embedder::load(&base, LoadOptions::new())?;
/// let vectors = model.embed(&base.tokenizer()?, ["Two teas", "A pot of tea"], &EmbedOptions::new())?;
/// # Ok::<(), candle_tune::Error>(())
/// ```
///
/// To train it, see [`Contrastive`](crate::objective::Contrastive).
#[derive(Clone)]
pub struct Embedder {
    body: Named<Body>,
    /// The base's.
    modules: Arc<Modules>,
    info: ModelInfo,
}

module_tree!(Embedder { body as "" }, |model| model.info.clone());

/// What [`Embedder::embed`] takes.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct EmbedOptions {
    prompt: Option<String>,
    prompt_name: Option<String>,
    truncate_dim: Option<usize>,
}

impl EmbedOptions {
    /// The model's default prompt if it has one, and whole vectors.
    pub fn new() -> Self {
        Self::default()
    }

    /// Puts this text before each.
    pub fn prompt(self, text: impl Into<String>) -> Self {
        Self { prompt: Some(text.into()), prompt_name: None, ..self }
    }

    /// Puts the model's prompt of this name before each, such as `query` or `document`.
    pub fn prompt_name(self, name: impl Into<String>) -> Self {
        Self { prompt_name: Some(name.into()), prompt: None, ..self }
    }

    /// Keeps only the first values of each vector. If the model normalizes, they are normalized again.
    pub fn truncate_dim(self, size: usize) -> Self {
        Self { truncate_dim: Some(size), ..self }
    }

    pub(crate) fn encoder<'a>(&self, tokenizer: &'a Tokenizer) -> Result<SentenceEncoder<'a>> {
        match &self.prompt {
            Some(text) => SentenceEncoder::with_prompt(tokenizer, text),
            None => SentenceEncoder::named(tokenizer, self.prompt_name.as_deref()),
        }
    }
}

/// Unless it is `given`: the most tokens that an embedder keeps activations for at once. A larger
/// step takes a second forward pass, so a small model takes more than a language model does.
pub(crate) fn embedding_part_tokens(
    given: Option<usize>,
    backend: &Backend,
    values: usize,
) -> usize {
    given.unwrap_or(part_tokens(None, backend).max(((1 << 23) / values.max(1)).min(4096)))
}

impl Embedder {
    /// Reads the weights, downloading them if need be.
    pub fn load(checkpoint: &Checkpoint, options: LoadOptions) -> Result<Self> {
        Self::load_on(checkpoint, options, &Backend::cpu())
    }

    /// Like [`load`](Self::load), for a model that is to compute on `backend`, such as a GPU.
    pub fn load_on(
        checkpoint: &Checkpoint,
        options: LoadOptions,
        backend: &Backend,
    ) -> Result<Self> {
        ensure!(options.labels.is_none(), Config, "an embedder has no labels");
        let modules = Arc::new(Modules { head: None, ..(*checkpoint.modules()?).clone() });
        headed::load(
            (checkpoint, &options, backend),
            Purpose::Embedder,
            |_, model, body, mut info| {
                pooling::check(&modules, model.spec.hidden_size)?;
                info.modules = Some(modules.clone());
                Ok(Self { body, modules, info })
            },
        )
    }

    /// Where it computes; see [`move_to`](crate::nn::move_to).
    pub fn backend(&self) -> &Backend {
        self.body.backend()
    }

    /// They are the adapter's if it has any.
    pub(crate) fn modules(&self) -> Arc<Modules> {
        vocabulary_of(self).and_then(|own| own.modules.clone()).unwrap_or(self.modules.clone())
    }

    /// The size of a whole vector.
    pub fn dimension(&self) -> usize {
        self.modules().dimension()
    }

    /// A vector for each text. One that is longer than the model's length loses its end. With an
    /// adapter, give [its tokenizer](crate::adapter::tokenizer), which knows its prompts and length.
    pub fn embed(
        &self,
        tokenizer: &Tokenizer,
        texts: impl IntoIterator<Item = impl AsRef<str>>,
        options: &EmbedOptions,
    ) -> Result<Vec<Vec<f32>>> {
        let encoder = options.encoder(tokenizer)?;
        let sentences = texts.into_iter().map(|text| encoder.encode(text.as_ref()));
        self.embed_sentences(&sentences.collect::<Result<Vec<_>>>()?, options)
    }

    pub(crate) fn embed_sentences(
        &self,
        all: &[Sentence],
        options: &EmbedOptions,
    ) -> Result<Vec<Vec<f32>>> {
        let (modules, whole) = (self.modules(), self.dimension());
        let size =
            options.truncate_dim.or(modules.truncate_dim.map(|it| it.min(whole))).unwrap_or(whole);
        ensure!(
            (1..=whole).contains(&size),
            Config,
            "a vector has {whole} values, so it cannot be cut to {size}"
        );
        let placed = Vec::from_iter(all.iter().map(|sentence| (sentence, (0, 0))));
        let values = self.vectors(&placed, &Pass::frozen())?;
        ensure!(
            values.iter().all(|it| it.is_finite()),
            NonFinite,
            "the model's embeddings are not finite"
        );
        let cut = |vector: &[f32]| {
            let mut own = vector[..size].to_vec();
            if size < whole && modules.normalizes() {
                let length = vector::dot(&own, &own).sqrt().max(1e-12);
                vector::scale(&mut own, length.recip());
            }
            own
        };
        Ok(values.chunks(whole).map(cut).collect())
    }

    /// One whole vector per sentence, `[sentences, dimension]`, for a loss of your own.
    pub fn embeddings(&self, batch: &[&Sentence], pass: &Pass) -> Result<Tensor> {
        ensure!(!batch.is_empty(), Data, "the batch has no examples");
        let placed = Vec::from_iter(batch.iter().zip(0..).map(|(&it, at)| (it, (at, 0))));
        tokens::run(self.stages(&placed, pass)?, pass, self.backend())
    }

    pub(crate) fn check_sentence(&self, sentence: &Sentence) -> Result<()> {
        self.body.check_ids(sentence.ids(), 0)
    }

    /// The most tokens that go forward and backward together.
    pub(crate) fn part_tokens(&self, pass: &Pass) -> usize {
        let values = self.modules.width * self.body.blocks.len();
        embedding_part_tokens(pass.part_tokens(), self.backend(), values)
    }

    fn stages(&self, placed: &[Placed<'_>], pass: &Pass) -> Result<Vec<AnyOp>> {
        placed.iter().try_for_each(|(sentence, _)| self.check_sentence(sentence))?;
        let (modules, pass) = (self.modules(), pass.for_sequences(placed.iter().map(|it| it.1)));
        pooling::check(&modules, self.modules.width)?;
        let tokens = Tokens::new(placed.iter().map(|(sentence, _)| sentence.ids()), &pass);
        let prompts = Vec::from_iter(placed.iter().map(|(sentence, _)| sentence.prompt_len));
        pooling::stages(&self.body, &modules, (&tokens, &prompts), chain([]))
    }

    fn parts(&self, placed: &[Placed<'_>], pass: &Pass) -> Vec<std::ops::Range<usize>> {
        let most = part_tokens(pass.part_tokens(), self.backend());
        tokens::parts(placed.iter().map(|(sentence, _)| sentence.ids().len()), most)
    }

    /// The whole vectors end to end, from a `pass` without gradients.
    pub(crate) fn vectors(&self, placed: &[Placed<'_>], pass: &Pass) -> Result<Vec<f32>> {
        let mut all = Vec::new();
        for part in self.parts(placed, pass) {
            let own = tokens::run(self.stages(&placed[part], pass)?, pass, self.backend())?;
            all.extend(own.flatten_all()?.to_vec1::<f32>()?);
        }
        Ok(all)
    }

    /// A loss of all the vectors. `loss` gives it, and its slope in each of their values.
    pub(crate) fn loss_of(
        &self,
        placed: &[Placed<'_>],
        pass: &Pass,
        loss: impl Fn(Vec<f32>) -> (f64, Vec<f32>) + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let op = chain(self.stages(placed, pass)?);
        tokens::total(vec![Arc::new(Criterion { op, loss })], pass, self.backend())
    }

    /// A loss whose `value` and `slopes` are known, so that it takes the sentences a few at a time.
    pub(crate) fn known_loss(
        &self,
        placed: &[Placed<'_>],
        pass: &Pass,
        (value, slopes): (f64, &[f32]),
    ) -> Result<Tensor> {
        let size = self.dimension();
        let parts = self.parts(placed, pass).into_iter().map(|part| {
            let value = if part.start == 0 { value } else { 0.0 };
            let own = slopes[part.start * size..part.end * size].to_vec();
            let (op, loss) =
                (chain(self.stages(&placed[part], pass)?), move |_| (value, own.clone()));
            Ok(Arc::new(Criterion { op, loss }) as AnyOp)
        });
        tokens::total(parts.collect::<Result<_>>()?, pass, self.backend())
    }
}

/// With the place of its example in the batch, and its own in that example. These key its dropout.
pub(crate) type Placed<'a> = (&'a Sentence, (usize, usize));

impl fmt::Debug for Embedder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Embedder").field("info", &self.info).finish_non_exhaustive()
    }
}
