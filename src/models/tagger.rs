//! An encoder that gives each word a tag.

use std::fmt;
use std::sync::Arc;

use candle_core::Tensor;
use serde::Serialize;

use super::body::Body;
use super::classifier_head::ClassifierHead;
use super::classifier_start::{noisy_pass, sample};
use super::named::Named;
use super::tokens::{self, Tokens, part_tokens};
use super::{LoadOptions, headed};
use crate::arch::Purpose;
use crate::checkpoint::{Checkpoint, Tokenizer};
use crate::data::{Labels, ProblemType, TaggedText, Target, chunks};
use crate::engine::Backend;
use crate::engine::kernels::vector;
use crate::error::{Result, ensure};
use crate::module_tree;
use crate::nn::{ModelInfo, Pass};
use crate::ops::{AnyOp, Criterion, chain};

/// The words that a new head is fitted to, at most.
const FITTED_WORDS: usize = 16_384;
/// The size of a new head's weights. A whole fit is some 25 times that, and too large to be learned
/// anew as the body changes. With a random head, `O` can stay the only answer for hundreds of steps.
const SPREAD: f32 = 0.01;

/// Finds entities in a text: an encoder with the head of transformers' class for token
/// classification. A text of any length is read in windows. A clone shares all tensors with its
/// original.
///
/// ```no_run
/// use candle_tune::{Checkpoint, LoadOptions, Tagger};
///
/// let base = Checkpoint::open("dslim/bert-base-NER")?;
/// let model = Tagger::load(&base, LoadOptions::new())?;
/// for entity in &model.predict(&base.tokenizer()?, ["Ada left for Oslo."])?[0] {
///     println!("{}: {}", entity.label, entity.text);
/// }
/// # Ok::<(), candle_tune::Error>(())
/// ```
///
/// It trains on [`TaggedTexts`](crate::data::TaggedTexts), as a [`Classifier`](super::Classifier) does on its data.
#[derive(Clone)]
pub struct Tagger {
    body: Named<Body>,
    head: ClassifierHead,
    info: ModelInfo,
}

module_tree!(Tagger { body as "", head as "" }, |model| model.info.clone());

/// A run of words that a [`Tagger`] has found.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Entity {
    /// Its kind, such as `PER`.
    pub label: String,
    /// The characters of the text before it.
    pub start: usize,
    /// Those up to its end.
    pub end: usize,
    /// As the text has it.
    pub text: String,
    /// The mean probability of its words' tags.
    pub score: f32,
}

/// Some of a batch's windows, and the words that these have.
struct Part<'a> {
    tokens: Tokens<'a>,
    rows: Vec<u32>,
    /// For each row: its text's place in the batch, and its word's in that text.
    words: Vec<(usize, usize)>,
}

impl Tagger {
    /// Reads the weights, downloading them if need be. A head that the checkpoint lacks is drawn at
    /// random. Its own head is kept if it knows all of the [labels](LoadOptions::labels).
    pub fn load(checkpoint: &Checkpoint, options: LoadOptions) -> Result<Self> {
        Self::load_on(checkpoint, options, &Backend::cpu())
    }

    /// Like [`load`](Self::load), for a model that is to compute on `backend`, such as a GPU.
    pub fn load_on(
        checkpoint: &Checkpoint,
        options: LoadOptions,
        backend: &Backend,
    ) -> Result<Self> {
        headed::load(
            (checkpoint, &options, backend),
            Purpose::Tagger,
            |weights, model, body, mut info| {
                let head = ClassifierHead::load(weights, model, Purpose::Tagger, &mut info)?;
                let is_single = head.labels().problem_type() == ProblemType::SingleLabel;
                ensure!(
                    is_single,
                    Config,
                    "a tagger gives each word one tag, and has no other problem type"
                );
                Ok(Self { body, head, info })
            },
        )
    }

    /// Where it computes; see [`move_to`](crate::nn::move_to).
    pub fn backend(&self) -> &Backend {
        self.body.backend()
    }

    /// The tags, in the order of the logits. They are the adapter's if it has any.
    pub fn labels(&self) -> &Labels {
        self.head.labels()
    }

    /// Whether its head comes from the checkpoint or from an adapter. If not, it can only guess.
    pub fn has_trained_head(&self) -> bool {
        self.head.is_trained()
    }

    /// Like [`Classifier::fit_head`](super::Classifier::fit_head), on some 16,000 of the words. The
    /// fit is then scaled down: it shows training the way, and does not yet find entities itself.
    pub fn fit_head(&mut self, examples: &[TaggedText]) -> Result<()> {
        let mut room = FITTED_WORDS;
        let has_room = |text: &&TaggedText| {
            let was = room;
            room = room.saturating_sub(text.words.len());
            was > 0
        };
        let mut chosen = Vec::from_iter(sample(examples, usize::MAX).take_while(has_room).cloned());
        // Tokens that the adapter is to add have no rows yet.
        for id in chosen.iter_mut().flat_map(|text| &mut text.windows).flatten() {
            *id = self.body.embeddings.tokens.check((*id).into()).map_or(0, |_| *id);
        }
        let chosen = Vec::from_iter(&chosen);
        let classes =
            chosen.iter().map(|it| it.classes(self.labels())).collect::<Result<Vec<_>>>()?;
        let (mut features, mut targets) = (Vec::new(), Vec::new());
        self.each_word(&chosen, &noisy_pass(), ClassifierHead::features, |(text, word), row| {
            if let Some(class) = classes[text][word].filter(|_| targets.len() < 2 * FITTED_WORDS) {
                features.extend_from_slice(row);
                targets.push(Target::Class(class));
            }
        })?;
        self.head.start(features, &targets, &[], Some(SPREAD))
    }

    /// The entities of each text. Words are grouped as transformers' pipeline does with
    /// `aggregation_strategy="first"`.
    ///
    /// # Errors
    ///
    /// The model must [have a trained head](Self::has_trained_head).
    pub fn predict(
        &self,
        tokenizer: &Tokenizer,
        texts: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Vec<Vec<Entity>>> {
        let texts = texts.into_iter().map(|text| TaggedText::untagged(text.as_ref(), tokenizer));
        self.entities(&Vec::from_iter(&texts.collect::<Result<Vec<_>>>()?))
    }

    pub(crate) fn entities(&self, texts: &[&TaggedText]) -> Result<Vec<Vec<Entity>>> {
        ensure!(
            self.has_trained_head(),
            Model,
            "the model's head is untrained, so it could only guess; train or load an adapter first"
        );
        let of_text = |(text, logits): (&&TaggedText, Vec<Vec<f32>>)| {
            let guesses = text.guesses(&logits);
            ensure!(
                guesses.iter().flatten().all(|it| it.1.is_finite()),
                NonFinite,
                "the model's logits are not finite"
            );
            let tags =
                guesses.iter().map(|guess| guess.map_or("O", |(class, _)| &self.labels()[class]));
            let (mut bytes, mut characters) = (0, 0);
            let entities = chunks(tags).into_iter().map(|(label, words)| {
                let place =
                    text.units[words.start].bytes.start..text.units[words.end - 1].bytes.end;
                characters += text.text()[bytes..place.start].chars().count();
                bytes = place.start;
                let own = &text.text()[place];
                let sum: f32 = guesses[words.clone()].iter().flatten().map(|it| it.1).sum();
                let (start, end) = (characters, characters + own.chars().count());
                Entity {
                    label: label.into(),
                    start,
                    end,
                    text: own.into(),
                    score: sum / words.len() as f32,
                }
            });
            Ok(entities.collect())
        };
        texts.iter().zip(self.word_logits(texts, &Pass::frozen())?).map(of_text).collect()
    }

    /// For each word of each text, from a `pass` without gradients.
    pub(crate) fn word_logits(
        &self,
        batch: &[&TaggedText],
        pass: &Pass,
    ) -> Result<Vec<Vec<Vec<f32>>>> {
        let mut all = vec![Vec::new(); batch.len()];
        self.each_word(batch, pass, ClassifierHead::op, |(text, _), row| {
            all[text].push(row.into())
        })?;
        Ok(all)
    }

    /// Hands `take` what this `layers` of the head gives for each word, in their order.
    fn each_word(
        &self,
        batch: &[&TaggedText],
        pass: &Pass,
        layers: fn(&ClassifierHead, &Pass, usize) -> AnyOp,
        mut take: impl FnMut((usize, usize), &[f32]),
    ) -> Result<()> {
        for part in self.parts(batch, pass, part_tokens(pass.part_tokens(), self.backend()))? {
            let rows =
                tokens::run(self.stages(&part, layers), pass, self.backend())?.to_vec2::<f32>()?;
            part.words.iter().zip(rows).for_each(|(&word, row)| take(word, &row));
        }
        Ok(())
    }

    /// The logits of all words of the batch, `[words, labels]`.
    pub(crate) fn logits(&self, batch: &[&TaggedText], pass: &Pass) -> Result<Tensor> {
        let parts = self.parts(batch, pass, usize::MAX)?;
        ensure!(!parts.is_empty(), Data, "the batch has no words");
        tokens::run(self.stages(&parts[0], ClassifierHead::op), pass, self.backend())
    }

    /// The summed cross-entropy of the words that have `classes`.
    pub(crate) fn cross_entropy(
        &self,
        batch: &[&TaggedText],
        classes: &[Vec<Option<usize>>],
        pass: &Pass,
    ) -> Result<Tensor> {
        let parts = self.parts(batch, pass, part_tokens(pass.part_tokens(), self.backend()))?;
        let (count, parts) = (self.labels().len(), parts.into_iter());
        let parts = parts.map(|part| {
            let own = Vec::from_iter(part.words.iter().map(|&(text, word)| classes[text][word]));
            let loss = move |mut logits: Vec<f32>| {
                let losses = logits.chunks_mut(count).zip(&own).map(|(row, class)| match class {
                    Some(class) => ProblemType::SingleLabel.loss(row, &Target::Class(*class), &[]),
                    None => {
                        vector::scale(row, 0.0);
                        0.0
                    }
                });
                (losses.sum(), logits)
            };
            Arc::new(Criterion { op: chain(self.stages(&part, ClassifierHead::op)), loss }) as AnyOp
        });
        tokens::total(parts.collect(), pass, self.backend())
    }

    fn stages(
        &self,
        part: &Part<'_>,
        layers: fn(&ClassifierHead, &Pass, usize) -> AnyOp,
    ) -> Vec<AnyOp> {
        let head = layers(&self.head, &part.tokens.pass.with_rows(&part.rows), part.rows.len());
        self.body.stages_for(&part.tokens, part.rows.clone(), head)
    }

    /// Each with about `most` tokens. Windows without a word are left out.
    fn parts(&self, batch: &[&TaggedText], pass: &Pass, most: usize) -> Result<Vec<Part<'static>>> {
        let mut windows = Vec::new();
        for (at, text) in batch.iter().enumerate() {
            self.check_text(text)?;
            let mut first = 0;
            for words in text.words.chunk_by(|a, b| a.place.0 == b.place.0) {
                windows.push((at, words[0].place.0, first..first + words.len()));
                first += words.len();
            }
        }
        let ids = |&(text, window, _): &(usize, usize, _)| &batch[text].windows[window][..];
        let part = |range: std::ops::Range<usize>| {
            let own = &windows[range];
            let tokens = Tokens::new(
                own.iter().map(ids),
                &pass.for_sequences(own.iter().map(|it| (it.0, it.1))),
            );
            let (mut rows, mut words) = (Vec::new(), Vec::new());
            for ((text, _, range), sequence) in own.iter().zip(&*tokens.sequences) {
                let places = batch[*text].words[range.clone()].iter().map(|word| word.place.1);
                rows.extend(places.map(|place| (sequence.start + place) as u32));
                words.extend(range.clone().map(|word| (*text, word)));
            }
            Part { tokens, rows, words }
        };
        Ok(tokens::parts(windows.iter().map(|it| ids(it).len()), most)
            .into_iter()
            .map(part)
            .collect())
    }

    pub(crate) fn check_text(&self, text: &TaggedText) -> Result<()> {
        let checked = text.windows.iter().try_for_each(|ids| self.body.check_ids(ids, 0));
        checked.map_err(|fault| text.locate(fault))
    }
}

impl fmt::Debug for Tagger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tagger").field("info", &self.info).finish_non_exhaustive()
    }
}
