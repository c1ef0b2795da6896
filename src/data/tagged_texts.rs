//! Reads a tagger's data: lists of words with tags, CoNLL files, or texts with spans.

use std::ops::Range;
use std::path::Path;

use serde_json::Value;

use super::examples::row_key;
use super::exclusion::RowMarks;
use super::files::{DataFile, Row, Schema, brief, listed};
use super::labels::integer;
use super::text_columns::WORDS;
use super::{Examples, ReadOptions, TaggedText, columns};
use crate::Tokenizer;
use crate::error::{Result, ensure, error};

const TAGS: [&str; 5] = ["ner_tags", "tags", "labels", "ner", "label"];
const SPANS: [&str; 4] = ["entities", "spans", "labels", "label"];

/// A file of texts for a [`Tagger`](crate::Tagger) to learn from.
///
/// ```no_run
/// use candle_tune::data::{Labels, TaggedTexts};
/// use candle_tune::lora::{self, LoraConfig, Targets};
/// use candle_tune::train::{TrainConfig, Trainer};
/// use candle_tune::{Checkpoint, LoadOptions, Tagger};
///
/// let base = Checkpoint::open("distilbert/distilbert-base-uncased")?;
/// let data = TaggedTexts::from_file("train.conll")?.tokenize(&base.tokenizer()?)?;
/// let mut model = Tagger::load(&base, LoadOptions::new().labels(Labels::of_tags(&data)?))?;
/// model.fit_head(&data)?;
/// lora::inject(&mut model, &LoraConfig::new(16).targets(Targets::AllLinear))?;
/// Trainer::new(TrainConfig::new().lr(5e-4).epochs(3)).fit(&mut model, &data)?;
/// # Ok::<(), candle_tune::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TaggedTexts {
    file: DataFile,
    options: ReadOptions,
}

struct TagColumns<'a>(&'a ReadOptions);

impl Schema for TagColumns<'_> {
    /// The column of words or of the text, and that of tags or of spans.
    type Form = [String; 2];

    fn form(&self, names: &[&str]) -> Result<[String; 2]> {
        let Self(options) = self;
        let named = [&options.named.text, &options.named.label];
        named
            .into_iter()
            .flatten()
            .try_for_each(|name| columns::needed(name, names, options).map(drop))?;
        let find = |at: usize, usual: &[&str]| {
            let usual = usual.iter().copied().find(|name| options.sees(name, names));
            named[at].as_deref().or(usual).map(String::from)
        };
        let (texts, spans) = (find(0, &["text", "sentence"]), find(1, &SPANS));
        let lists = find(0, &WORDS).zip(find(1, &TAGS));
        let form = lists.or(texts.clone().zip(spans)).or(texts.zip(find(1, &TAGS)));
        form.map(Into::into).ok_or_else(|| {
            error!(
                Data,
                "the columns are {}; expected `tokens` with `ner_tags` or `tags`, or `text` with `entities`, unless you name others (`.text_column(..)`, `.label_column(..)`)",
                listed(names)
            )
        })
    }
}

impl TaggedTexts {
    /// A table with `tokens` and `ner_tags` or `tags`, one with `text` and `entities`, or a CoNLL
    /// file. Tags that are numbers need [names](ReadOptions::labels).
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_file_with(path, ReadOptions::new())
    }

    /// Like [`from_file`](Self::from_file). The text column may hold lists of words, and the label
    /// column has their tags, or the text's spans.
    pub fn from_file_with(path: impl AsRef<Path>, options: ReadOptions) -> Result<Self> {
        options.check_has_no_prompts("a tagger")?;
        ensure!(options.named.text_pair.is_none(), Config, "a tagger reads no pairs of texts");
        let file = DataFile::of_tags(path.as_ref(), &options, &TagColumns(&options))?;
        Ok(Self { options: options.for_file(&file), file })
    }

    /// Nothing is cut: a text that exceeds the [maximum length](Tokenizer::with_max_length) gets
    /// several windows.
    pub fn tokenize(&self, tokenizer: &Tokenizer) -> Result<Examples<TaggedText>> {
        self.read(tokenizer).map_err(|fault| fault.at(&self.file.name))
    }

    fn read(&self, tokenizer: &Tokenizer) -> Result<Examples<TaggedText>> {
        let table = self.file.table(&TagColumns(&self.options), &self.options)?;
        let form = format!("texts to tag ({})", listed(&table.form));
        let (mut texts, mut dropped, mut misaligned) = (Vec::new(), 0, Vec::new());
        let read = |row: &Row<'_>, form: &_| {
            let (text, is_aligned) = self.text(row, form, tokenizer)?;
            let marks = RowMarks::read(row, false)?;
            marks.check_is_whole()?;
            Ok((marks.excluded_by.is_none() && !text.words.is_empty())
                .then_some((text, is_aligned)))
        };
        let mut remarks = table.read(read, |chunk| {
            for (line, row) in chunk {
                let Some((mut text, is_aligned)) = row else {
                    dropped += 1;
                    continue;
                };
                text.line = line;
                texts.push(text);
                misaligned.extend((!is_aligned).then_some(line));
            }
        })?;
        ensure!(
            !texts.is_empty(),
            Data,
            "there is nothing to learn from: each row is empty, or marked as not to be learned"
        );
        remarks.warnings.extend(misaligned.first().map(|line| {
            let rows = crate::wording::counted(misaligned.len(), "row");
            format!("an entity begins or ends within a word, so the whole word is tagged ({rows}, the first at line {line})")
        }));
        let keys =
            texts.iter().map(|text| row_key(text.windows.iter().map(|ids| &ids[..]))).collect();
        Ok(Examples { dropped, remarks, ..Examples::new(texts, keys, form) })
    }

    /// With whether its entities begin and end where words do.
    fn text(
        &self,
        row: &Row<'_>,
        [text, marks]: &[String; 2],
        tokenizer: &Tokenizer,
    ) -> Result<(TaggedText, bool)> {
        let is_listed = row.peek(text)?.is_array() || super::names::is_among(text, &WORDS);
        let items = row.nested(marks)?;
        let items = match &*items {
            Value::Array(items) => &items[..],
            Value::Null if row.lacks_nulls && !is_listed => &[],
            other => return Err(error!(Data, "`{marks}` is not a list, but {}", brief(other))),
        };
        ensure!(
            !items.iter().any(Value::is_null),
            Data,
            "a word has no tag; `{marks}` needs one for each"
        );
        if is_listed || items.first().is_some_and(|item| item.is_string() || item.is_number()) {
            let words = match row.texts(text) {
                Err(_) if !is_listed => {
                    row.text(text)?.split_whitespace().map(Into::into).collect()
                }
                words => words?,
            };
            let tags = row.texts(marks)?.into_iter().map(|tag| self.named(tag));
            return Ok((
                TaggedText::from_words(&words, &tags.collect::<Result<Vec<_>>>()?, tokenizer)?,
                true,
            ));
        }
        let text = row.text(text)?;
        TaggedText::with_spans(
            &text,
            items.iter().map(|item| span(item, &text)).collect::<Result<_>>()?,
            tokenizer,
        )
    }

    /// Data sets number their tags in orders of their own, so a model's names for them would be a guess.
    fn named(&self, tag: String) -> Result<String> {
        let Some(number) = integer(&tag) else { return Ok(tag) };
        let names = self.options.labels.as_ref().ok_or_else(|| {
            error!(Config, "the tag {number} is a number; list the names of the data's tags in their order (`.labels(..)`), such as O,B-PER,I-PER")
        })?;
        let name = usize::try_from(number).ok().and_then(|number| names.get(number));
        name.cloned().ok_or_else(|| {
            error!(Data, "the tag {number} is not one of the {} that are named", names.len())
        })
    }
}

/// `[start, end, label]`, or an object with these.
fn span<'a>(item: &'a Value, text: &str) -> Result<(Range<usize>, &'a str)> {
    let field = |at: usize, names: &[&str]| {
        item.get(at).or_else(|| names.iter().find_map(|name| item.get(name)))
    };
    let place = |at, names| {
        field(at, names)?
            .as_f64()
            .filter(|it| it.fract() == 0.0 && *it >= 0.0)
            .map(|it| it as usize)
    };
    let (start, end) = (place(0, &["start", "start_offset"]), place(1, &["end", "end_offset"]));
    let label =
        field(2, &["label", "type", "entity_group", "entity", "tag"]).and_then(Value::as_str);
    let ((start, end), label) = start.zip(end).zip(label).ok_or_else(|| {
        error!(
            Data,
            "an entity needs a `start` and an `end` in characters, and a `label`, but one is {}",
            brief(item)
        )
    })?;
    if let Some(quoted) = item["text"].as_str() {
        let found = String::from_iter(text.chars().take(end).skip(start));
        ensure!(
            found.trim() == quoted.trim(),
            Data,
            "an entity's text is {quoted:?}, but characters {start} to {end} are {found:?}; count characters from 0, and end after the last"
        );
    }
    Ok((start..end, label))
}
