//! Recognizes the columns of texts to classify, and reads their cells.

use serde_json::{Map, Value};

use super::columns::{self, ReadAs};
use super::exclusion::RowMarks;
use super::files::{Row, Schema, listed};
use super::labels::{is_missing, number_in};
use super::names::{is_among, same};
use super::{ProblemType, ReadOptions};
use crate::error::{Result, ensure, error};

#[derive(Clone, Debug)]
pub(super) struct Text {
    pub content: Content,
    pub label: Option<String>,
    /// Those of a row to predict on.
    pub columns: Map<String, Value>,
}

#[derive(Clone, Debug)]
pub(super) enum Content {
    Words(String, Option<String>),
    /// Token ids and their types, which are used as given.
    Tokens(Vec<u32>, Vec<u32>),
}

/// The usual names, pairs before the single texts that they contain.
const PAIRS: [[&str; 2]; 12] = [
    ["text", "text_pair"],
    ["sentence1", "sentence2"],
    ["premise", "hypothesis"],
    ["question", "sentence"],
    ["question1", "question2"],
    ["text1", "text2"],
    ["query", "passage"],
    ["query", "document"],
    ["query", "answer"],
    ["query", "text"],
    ["question", "passage"],
    ["question", "answer"],
];
/// Of the pairs, those whose halves are not taken for a text by themselves.
const STRICT_PAIRS: usize = 6;
/// A tagger's lists of words, which are joined to predict on.
pub(super) const WORDS: [&str; 2] = ["tokens", "words"];
const SINGLES: [&str; 2] = ["text", "sentence"];
const LABELS: [&str; 3] = ["label", "labels", "score"];
/// Columns that are not taken for the text, even where there is no other.
const IDS: [&str; 4] = ["id", "idx", "index", "Unnamed: 0"];

pub(super) struct TextColumns<'a>(&'a ReadOptions);

pub(super) struct Form {
    /// One or two, or none for `input_ids`.
    texts: Vec<String>,
    label: Option<String>,
}

impl Form {
    pub fn columns(&self) -> Vec<String> {
        let ids = self.texts.is_empty().then(|| "input_ids".into());
        ids.into_iter().chain(self.texts.clone()).chain(self.label.clone()).collect()
    }
}

impl<'a> TextColumns<'a> {
    pub fn new(columns: &'a ReadOptions) -> Result<Self> {
        ensure!(
            !columns.is_for_language_models(),
            Config,
            "a classifier has no prompts, completions or chats; name a text column, and for pairs a second one"
        );
        let named: Vec<_> = [&columns.named.text, &columns.named.text_pair, &columns.named.label]
            .into_iter()
            .flatten()
            .collect();
        for (at, name) in named.iter().enumerate() {
            ensure!(!is_among(name, &named[..at]), Config, "the column `{name}` is named twice");
        }
        Ok(Self(columns))
    }
}

impl Schema for TextColumns<'_> {
    type Form = Form;

    fn form(&self, names: &[&str]) -> Result<Form> {
        let super::Columns { text, text_pair, label, ignored, .. } = &self.0.named;
        let has = |wanted: &&str| self.0.sees(wanted, names);
        for name in [text, text_pair, label].into_iter().flatten() {
            columns::needed(name, names, self.0)?;
        }
        let label = label.as_deref().or(LABELS.into_iter().find(has));
        let taken = |name: &&str| {
            label.into_iter().chain(text_pair.as_deref()).any(|other| same(name, other))
        };
        let is_free =
            |name: &&str| !name.trim().is_empty() && !taken(name) && !is_among(name, ignored);
        let rest: Vec<_> = names.iter().copied().filter(is_free).collect();
        let single = SINGLES.into_iter().find(|name| has(name) && !taken(name));
        let is_half =
            |name| is_among(name, PAIRS[..STRICT_PAIRS].as_flattened()) && !same(name, "question");
        let only = rest.first().copied().filter(|name| {
            rest.len() == 1 && !is_among(name, &IDS) && (text_pair.is_some() || !is_half(name))
        });
        let words = WORDS.into_iter().find(has).filter(|_| self.0.is_unlabelled);
        let single = single.or(words).or(only.filter(|_| label.is_some()));

        let texts = if text.is_some() || text_pair.is_some() {
            text.as_deref()
                .or(single)
                .map(|first| [first].into_iter().chain(text_pair.as_deref()).collect())
        } else if has(&"input_ids") {
            Some(Vec::new())
        } else {
            PAIRS
                .iter()
                .find(|pair| pair.iter().all(has))
                .map(|pair| pair.to_vec())
                .or(single.map(|name| vec![name]))
        };
        let texts = texts.ok_or_else(|| {
            error!(Data, "the columns are {}; expected `text` and `label`, or `text`, `text_pair` and `label`, unless you name others{}", listed(names), columns::other_tasks(|name| has(&name)).filter(|tasks| !tasks.contains("`.task(Task::Classify)`")).map_or(String::new(), |tasks| format!(". {tasks}")))
        })?;
        Ok(Form {
            texts: texts.into_iter().map(Into::into).collect(),
            label: label.map(Into::into),
        })
    }
}

impl TextColumns<'_> {
    /// The inner error is the column that marks the row as not to be learned.
    pub fn read(
        &self,
        row: &Row<'_>,
        Form { texts, label }: &Form,
    ) -> Result<Result<Text, String>> {
        // The rows of JSON Lines need not have the same keys.
        let own = self.form(row.names).ok();
        if let Some(more) =
            own.as_ref().and_then(|own| own.texts.get(texts.len())).filter(|_| !texts.is_empty())
        {
            return Err(error!(
                Data,
                "this row has a pair with `{more}`, but the first row has a single text"
            ));
        }
        let label = label.as_ref().or(own.as_ref().and_then(|own| own.label.as_ref()));
        let content = match texts.split_first() {
            Some((first, [])) if self.0.is_unlabelled && is_among(first, &WORDS) => {
                Content::Words(row.texts(first)?.join(" "), None)
            }
            Some((first, rest)) => Content::Words(
                row.text(first)?,
                rest.first().map(|second| row.text(second)).transpose()?,
            ),
            None => tokens(row)?,
        };
        let ReadOptions { is_unlabelled, skip_bad_rows, labels, .. } = self.0;
        if *is_unlabelled {
            let columns = row.columns().map(|(name, cell)| (name.into(), cell.clone())).collect();
            return Ok(Ok(Text { content, label: None, columns }));
        }
        let has_labels = label.is_some();
        let label = match label.map(|name| row.cell(name)).transpose()? {
            None | Some(Value::Null) => None,
            Some(Value::String(text)) => {
                Some(text.trim().to_owned()).filter(|text| !text.is_empty())
            }
            Some(other) => Some(other.to_string()),
        };
        let problem = self.0.problem();
        let has_none = has_labels && row.lacks_nulls && problem == Some(ProblemType::MultiLabel);
        let label = label.or_else(|| has_none.then(|| "[]".into()));
        // Otherwise the texts are kept, since predicting needs no labels.
        if *skip_bad_rows && has_labels {
            let is_named = |label: &str| match problem.is_some_and(ProblemType::is_numeric) {
                true => number_in(label).is_some(),
                false => labels.as_ref().is_some_and(|labels| labels.find(label).is_some()),
            };
            let is_known =
                label.as_deref().is_some_and(|label| !is_missing(label) || is_named(label));
            ensure!(is_known, Data, "its label is missing");
        }
        let marks = RowMarks::read(row, false)?;
        marks.check_is_whole()?;
        if let Some(column) = marks.excluded_by {
            return Ok(Err(column));
        }
        if let Content::Words(first, second) = &content {
            let words = |_| format!("{first}{}", second.as_deref().unwrap_or_default());
            columns::check_unread(row, self.0, ReadAs::TextToClassify, words)?;
        }
        Ok(Ok(Text { content, label, columns: Map::new() }))
    }
}

fn tokens(row: &Row<'_>) -> Result<Content> {
    let count = row.ids()?.len();
    let places = row.attended(count)?;
    let kept = |name: &str| {
        let Some(values) = row.beside_ids(name, count)? else { return Ok(Vec::new()) };
        let id = |value: i64| {
            u32::try_from(value).map_err(|_| error!(Data, "{value} in `{name}` is not an id"))
        };
        places.iter().map(|&at| id(values[at])).collect::<Result<_>>()
    };
    Ok(Content::Tokens(kept("input_ids")?, kept("token_type_ids")?))
}
