//! Texts and pairs of texts to classify.

use std::path::Path;

use rayon::prelude::*;
use serde_json::{Map, Value};

use super::examples::row_key;
use super::files::{DataFile, Remarks, listed, listed_in};
use super::names::{QUERIES, is_among};
use super::text_columns::{Content, Text, TextColumns};
use super::{Examples, ReadOptions, exclusion};
use crate::Tokenizer;
use crate::engine::kernels::random::key_of;
use crate::error::{Error, Result, ensure, error};

/// Texts, or pairs of them, for a [`Classifier`](crate::Classifier). Training and evaluating need
/// their labels; predicting does not.
#[derive(Clone, Debug)]
pub struct Texts {
    /// That of its file.
    name: String,
    columns: Vec<String>,
    remarks: Remarks,
    /// How many rows were marked as not to be learned.
    excluded: usize,
    /// Each with its line in the file, or 0.
    rows: Vec<(usize, Text)>,
}

/// The token ids of one text or pair, with its label if it has one.
#[derive(Clone, Debug)]
pub struct TextExample {
    ids: Box<[u32]>,
    /// For each id, 0 in a pair's first text and 1 in its second. All are 0 if this is empty.
    types: Box<[u32]>,
    label: Option<Box<str>>,
    /// The line of the file that it came from, or 0.
    line: usize,
    /// For a pair, a key that those with the same first text share.
    pub(crate) query: Option<u64>,
}

impl PartialEq for TextExample {
    fn eq(&self, other: &Self) -> bool {
        (self.ids(), self.types(), self.label(), self.line)
            == (other.ids(), other.types(), other.label(), other.line)
    }
}

/// One row of [`Texts`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TextRow<'a> {
    /// The line of the file that it came from.
    pub line: Option<usize>,
    /// Its text, unless it is a pair or has token ids.
    pub text: Option<&'a str>,
    /// All its columns that are not ignored, if it was read [unlabelled](ReadOptions::unlabelled).
    pub columns: &'a Map<String, Value>,
}

impl TextExample {
    /// Ids that already hold the model's special tokens, such as `[CLS]`.
    pub fn new(ids: Vec<u32>) -> Self {
        Self { ids: ids.into(), types: Box::default(), label: None, line: 0, query: None }
    }

    /// Adds `token_type_ids`, one per id.
    #[must_use]
    pub fn with_types(self, types: Vec<u32>) -> Self {
        Self { types: types.into(), ..self }
    }

    /// Adds the label: a name, a number, or for several labels their list in JSON.
    #[must_use]
    pub fn with_label(self, label: impl ToString) -> Self {
        Self { label: Some(label.to_string().into()), ..self }
    }

    /// The token ids.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// The label.
    pub fn label(&self) -> Option<&str> {
        self.label.as_deref()
    }

    /// The line of the file that it came from.
    pub fn line(&self) -> Option<usize> {
        (self.line > 0).then_some(self.line)
    }

    pub(crate) fn types(&self) -> &[u32] {
        &self.types
    }

    /// Adds the example's line to an error about it.
    pub(crate) fn locate(&self, fault: Error) -> Error {
        if self.line == 0 { fault } else { fault.at(format_args!("line {}", self.line)) }
    }
}

impl Texts {
    /// Reads a table with the columns `text` and `label`, or with others
    /// that are usual, such as `sentence`, or `premise` and `hypothesis`.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_file_with(path, ReadOptions::new())
    }

    /// Like [`from_file`](Self::from_file), for columns with other names. [Unlabelled](ReadOptions::unlabelled)
    /// texts may also be the lines of a text file, and `-` stands for lines or JSON Lines on standard input.
    pub fn from_file_with(path: impl AsRef<Path>, options: ReadOptions) -> Result<Self> {
        let file = match options.is_unlabelled {
            true => DataFile::of_texts(path.as_ref(), &options)?,
            false => DataFile::find(path.as_ref(), &options)?,
        };
        let options = options.for_file(&file);
        let (schema, mut rows) = (TextColumns::new(&options)?, Vec::new());
        let mut read = || -> Result<_> {
            let table = file.table(&schema, &options)?;
            let columns = table.form.columns();
            let remarks =
                table.read(|row, form| schema.read(row, form), |chunk| rows.extend(chunk))?;
            Ok((columns, remarks))
        };
        let (columns, remarks) = read().map_err(|fault| fault.at(&file.name))?;
        let (name, count) = (file.name, rows.len());
        if let Some((_, Err(column))) = rows.first()
            && rows.iter().all(|(_, text)| text.is_err())
        {
            return Err(error!(Data, "{name}: {}", exclusion::of_all_rows(column)));
        }
        let mut rows: Vec<_> =
            rows.into_iter().filter_map(|(line, text)| Some((line, text.ok()?))).collect();
        let is_blank = |(_, text): &(_, Text)| matches!(&text.content, Content::Words(first, _) if first.trim().is_empty());
        ensure!(
            !rows.iter().all(is_blank),
            Data,
            "{name} has nothing to classify: every text is empty"
        );
        if options.problem().is_none_or(|problem| !problem.is_numeric()) {
            list_marked(&mut rows);
        }
        Ok(Self { name, columns, remarks, excluded: count - rows.len(), rows })
    }

    /// In the order of the file.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = TextRow<'_>> {
        self.rows.iter().map(|(line, Text { content, columns, .. })| {
            let text = if let Content::Words(text, None) = content { Some(&**text) } else { None };
            TextRow { line: Some(*line).filter(|&line| line > 0), text, columns }
        })
    }

    /// See [`Examples::rows_left_out`].
    pub fn rows_left_out(&self) -> &[(usize, usize)] {
        &self.remarks.left_out
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn warnings(&self) -> &[String] {
        &self.remarks.warnings
    }

    /// Single texts, without labels.
    pub fn from_texts(texts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::in_memory(texts.into_iter().map(|text| Content::Words(text.into(), None)))
    }

    /// Pairs of texts, without labels.
    pub fn from_pairs(
        pairs: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        Self::in_memory(
            pairs
                .into_iter()
                .map(|(first, second)| Content::Words(first.into(), Some(second.into()))),
        )
    }

    fn in_memory(contents: impl Iterator<Item = Content>) -> Self {
        Self {
            name: String::new(),
            columns: Vec::new(),
            remarks: Remarks::default(),
            excluded: 0,
            rows: contents
                .map(|content| (0, Text { content, label: None, columns: Map::new() }))
                .collect(),
        }
    }

    /// Gives each text its label, a name or a number.
    pub fn with_labels(mut self, labels: impl IntoIterator<Item = impl ToString>) -> Result<Self> {
        let labels: Vec<_> = labels.into_iter().map(|label| label.to_string()).collect();
        ensure!(
            labels.len() == self.rows.len(),
            Data,
            "there are {} texts but {} labels",
            self.rows.len(),
            labels.len()
        );
        self.rows.iter_mut().zip(labels).for_each(|((_, text), label)| text.label = Some(label));
        Ok(self)
    }

    /// Tokenizes on all cores. A text that is too long loses its end, or a pair the end of its
    /// longer text, and keeps its special tokens.
    pub fn tokenize(&self, tokenizer: &Tokenizer) -> Result<Examples<TextExample>> {
        let encode = |(line, Text { content, label, .. }): &(usize, Text)| {
            let (mut ids, mut types, mut cut) = match content {
                Content::Words(first, second) => {
                    tokenizer.frame(first, second.as_deref(), tokenizer.max_length())?
                }
                Content::Tokens(ids, types) => (ids.clone(), types.clone(), false),
            };
            cut |= ids.len() > tokenizer.max_length();
            ids.truncate(tokenizer.max_length());
            types.truncate(tokenizer.max_length());
            if types.iter().all(|&kind| kind == 0) {
                types.clear();
            }
            let label = label.as_deref().map(Into::into);
            let query = if let Content::Words(first, Some(_)) = content {
                Some(key_of(first))
            } else {
                None
            };
            Ok((
                TextExample {
                    label,
                    line: *line,
                    query,
                    ..TextExample::new(ids).with_types(types)
                },
                cut,
            ))
        };
        let encoded = self.rows.par_iter().map(encode).collect::<Result<Vec<_>>>()?;
        let truncated = encoded.iter().filter(|(_, cut)| *cut).count();
        // The passages of one query stay on one side of a split.
        let is_ranked = self.columns.first().is_some_and(|it| is_among(it, &QUERIES));
        let key = |it: &TextExample| {
            it.query.filter(|_| is_ranked).unwrap_or_else(|| row_key([it.ids()]))
        };
        let keys = encoded.iter().map(|(example, _)| key(example)).collect();
        let examples = encoded.into_iter().map(|(example, _)| example).collect();
        let form = format!("texts to classify ({})", listed(&self.columns));
        let (remarks, dropped) = (self.remarks.clone(), self.excluded);
        Ok(Examples { truncated, dropped, remarks, ..Examples::new(examples, keys, form) })
    }
}

/// Where each label is a list of as many zeros and ones, as transformers has several labels, it
/// becomes that of the places of its ones.
fn list_marked(rows: &mut [(usize, Text)]) {
    let marks = |label: &str| {
        let is_one =
            |mark: &Value| mark.as_f64().filter(|it| [0.0, 1.0].contains(it)).map(|it| it > 0.5);
        listed_in(label)?.iter().map(is_one).collect::<Option<Vec<_>>>()
    };
    let all: Option<Vec<_>> =
        rows.iter().filter_map(|(_, text)| text.label.as_deref()).map(marks).collect();
    let Some(all) =
        all.filter(|all| all.iter().all(|own| own.len() == all[0].len() && own.len() > 1))
    else {
        return;
    };
    for (label, own) in rows.iter_mut().filter_map(|(_, text)| text.label.as_mut()).zip(all) {
        *label = Value::from_iter((0..own.len()).filter(|&at| own[at])).to_string();
    }
}
