//! Recognizes the form of a row by its columns, and reads its cells.

use super::row::{Row, listed, same};
use super::table::Schema;
use super::{Example, Record};
use crate::error::{Result, ensure, error};

/// The names of the columns to read, where they are not the usual ones.
/// Letter case and spaces around a name do not matter.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Columns {
    pub(super) text: Option<String>,
    pub(super) text_pair: Option<String>,
    pub(super) label: Option<String>,
    prompt: Option<String>,
    completion: Option<String>,
}

/// The columns that say what TRL and transformers would learn of `input_ids`, and attend to.
const BESIDE_IDS: [&str; 4] = ["labels", "completion_mask", "assistant_masks", "attention_mask"];

/// The form of a file's rows, with the names of its columns.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form<'a> {
    Text(&'a str),
    Pair(&'a str, &'a str),
    /// With which of the [`BESIDE_IDS`] columns are there.
    Tokens([bool; BESIDE_IDS.len()]),
}

impl Columns {
    /// The usual names.
    pub fn new() -> Self {
        Self::default()
    }

    /// The column of texts that are learned whole, or classified.
    pub fn text(mut self, name: impl Into<String>) -> Self {
        self.text = Some(name.into());
        self
    }

    /// The column of prompts, which the model reads but does not learn.
    pub fn prompt(mut self, name: impl Into<String>) -> Self {
        self.prompt = Some(name.into());
        self
    }

    /// The column of completions.
    pub fn completion(mut self, name: impl Into<String>) -> Self {
        self.completion = Some(name.into());
        self
    }

    /// For a classifier, the column of each pair's second text.
    pub fn text_pair(mut self, name: impl Into<String>) -> Self {
        self.text_pair = Some(name.into());
        self
    }

    /// For a classifier, the column of labels.
    pub fn label(mut self, name: impl Into<String>) -> Self {
        self.label = Some(name.into());
        self
    }

    pub(super) fn names_a_prompt(&self) -> bool {
        self.prompt.is_some() || self.completion.is_some()
    }

    /// For a language model.
    pub(super) fn validate(&self) -> Result<()> {
        ensure!(
            self.label.is_none() && self.text_pair.is_none(),
            Config,
            "labels and pairs of texts are for the task `classify`"
        );
        ensure!(
            self.text.is_none() || !self.names_a_prompt(),
            Config,
            "name a text column or prompt and completion columns, not both"
        );
        let twice = self
            .prompt
            .as_ref()
            .zip(self.completion.as_ref())
            .is_some_and(|(prompt, completion)| same(prompt, completion));
        ensure!(!twice, Config, "the prompt and the completion cannot be the same column");
        Ok(())
    }
}

impl<'a> Schema for &'a Columns {
    type Form = Form<'a>;
    type Record = Record;

    fn read(&self, row: &Row<'_>, form: &Form<'a>) -> Result<Record> {
        Ok(match *form {
            Form::Text(text) => Record::Text(row.text(text)?),
            Form::Pair(prompt, completion) => {
                Record::Pair { prompt: row.text(prompt)?, completion: row.text(completion)? }
            }
            Form::Tokens(present) => Record::Tokens(row.tokens(present)?),
        })
    }

    fn plain(&self, text: &str) -> Result<Record> {
        ensure!(**self == Columns::new(), Data, "plain text has no columns to choose from");
        Ok(Record::Document(text.into()))
    }

    fn form(&self, names: &[&str]) -> Result<Form<'a>> {
        let has = |wanted: &str| names.iter().any(|name| same(name, wanted));
        let text = self.text.as_deref().unwrap_or("text");
        let prompt = self.prompt.as_deref().unwrap_or("prompt");
        let completion = self.completion.as_deref().unwrap_or("completion");
        let found = || listed(names);

        let (form, needed) = if self.text.is_some() {
            (Form::Text(text), vec![text])
        } else if !self.names_a_prompt() && has("input_ids") {
            (Form::Tokens(BESIDE_IDS.map(has)), vec![])
        } else if self.names_a_prompt() || (has(prompt) && has(completion)) {
            (Form::Pair(prompt, completion), vec![prompt, completion])
        } else if has(text) {
            (Form::Text(text), vec![])
        } else {
            return Err(error!(
                Data,
                "the columns are {}; expected `text`, or `prompt` and `completion`, or `input_ids`, unless you name others",
                found()
            ));
        };
        match needed.into_iter().find(|name| !has(name)) {
            Some(missing) => {
                Err(error!(Data, "there is no column `{missing}`; the columns are {}", found()))
            }
            None => Ok(form),
        }
    }
}

impl Row<'_> {
    fn tokens(&self, present: [bool; BESIDE_IDS.len()]) -> Result<Example> {
        let ids = self.ids()?;
        let packed = self.integers("seq_lengths")?.is_some_and(|lengths| lengths.len() > 1)
            || self
                .integers("position_ids")?
                .is_some_and(|at| !at.iter().copied().eq(0..at.len() as i64));
        ensure!(
            !packed,
            Data,
            "`seq_lengths` or `position_ids` say that the row is packed; give each example a row of its own"
        );

        let [labels, completion, assistant, attention] = std::array::from_fn(|i| {
            let (name, values) = (BESIDE_IDS[i], self.beside_ids(BESIDE_IDS[i], ids.len())?);
            ensure!(values.is_some() || !present[i], Data, "`{name}` is missing or null");
            ensure!(
                values.is_none() || present[i],
                Data,
                "this row has `{name}`, but the first row does not"
            );
            Ok(values)
        });
        let (labels, completion, assistant, attention) =
            (labels?, completion?, assistant?, attention?);
        let allows =
            |mask: &Option<Vec<i64>>, at: usize| mask.as_ref().is_none_or(|mask| mask[at] != 0);
        let token = |at: usize| {
            let id = u32::try_from(ids[at])
                .map_err(|_| error!(Data, "{} in `input_ids` is not a token id", ids[at]))?;
            let learned = allows(&completion, at) && allows(&assistant, at);
            Ok((
                id,
                if learned { labels.as_ref().unwrap_or(&ids)[at] } else { Example::UNSUPERVISED },
            ))
        };
        let (ids, labels): (_, Vec<_>) = (0..ids.len())
            .filter(|&at| allows(&attention, at))
            .map(token)
            .collect::<Result<_>>()?;
        Example::with_labels(ids, &labels)
    }
}
