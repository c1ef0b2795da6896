//! Recognizes the form of a row by its columns, and reads its cells.

use serde_json::Value;

use super::{Example, Record};
use crate::error::{Result, ensure, error, some_of};

/// The names of the columns to read, where they are not `text`, `prompt` and `completion`.
/// Letter case and spaces around a name do not matter.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Columns {
    text: Option<String>,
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

    /// The column of texts that are learned whole.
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

    fn names_a_pair(&self) -> bool {
        self.prompt.is_some() || self.completion.is_some()
    }

    pub(super) fn validate(&self) -> Result<()> {
        ensure!(
            self.text.is_none() || !self.names_a_pair(),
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

    /// The form that columns with these names hold.
    pub(super) fn form(&self, names: &[&str]) -> Result<Form<'_>> {
        let has = |wanted: &str| names.iter().any(|name| same(name, wanted));
        let text = self.text.as_deref().unwrap_or("text");
        let prompt = self.prompt.as_deref().unwrap_or("prompt");
        let completion = self.completion.as_deref().unwrap_or("completion");
        let found = || {
            some_of(
                names.iter().map(|name| format!("`{}`", name.chars().take(40).collect::<String>())),
                ", ",
            )
        };

        let (form, needed) = if self.text.is_some() {
            (Form::Text(text), vec![text])
        } else if !self.names_a_pair() && has("input_ids") {
            (Form::Tokens(BESIDE_IDS.map(has)), vec![])
        } else if self.names_a_pair() || (has(prompt) && has(completion)) {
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

fn same(a: &str, b: &str) -> bool {
    a.trim().eq_ignore_ascii_case(b.trim())
}

/// One row's cells, under their column names.
pub(super) struct Row<'a> {
    pub names: &'a [&'a str],
    pub cells: Vec<Value>,
}

impl Row<'_> {
    pub fn read(&self, form: Form<'_>) -> Result<Record> {
        Ok(match form {
            Form::Text(text) => Record::Text(self.text(text)?),
            Form::Pair(prompt, completion) => {
                Record::Pair { prompt: self.text(prompt)?, completion: self.text(completion)? }
            }
            Form::Tokens(present) => Record::Tokens(self.tokens(present)?),
        })
    }

    fn cell(&self, wanted: &str) -> Result<&Value> {
        let mut found = self.names.iter().zip(&self.cells).filter(|(name, _)| same(name, wanted));
        let cell = found.next().map_or(&Value::Null, |(_, cell)| cell);
        ensure!(found.next().is_none(), Data, "two columns are named `{wanted}`");
        Ok(cell)
    }

    fn text(&self, name: &str) -> Result<String> {
        match self.cell(name)? {
            Value::String(text) => Ok(text.clone()),
            Value::Number(number) if !number.is_f64() => Ok(number.to_string()),
            Value::Null => Err(error!(Data, "`{name}` is missing or null")),
            Value::Array(_) | Value::Object(_) => {
                Err(error!(Data, "`{name}` is a list or an object, not text"))
            }
            other => Err(error!(Data, "`{name}` is {other}, not text; put it in quotes")),
        }
    }

    /// A list of integers. In a CSV cell it is written as in JSON.
    fn integers(&self, name: &str) -> Result<Option<Vec<i64>>> {
        let list = match self.cell(name)? {
            Value::Null => return Ok(None),
            Value::String(text) => serde_json::from_str(text),
            other => serde::Deserialize::deserialize(other),
        };
        list.map(Some).map_err(|cause| error!(Data, "`{name}` is not a list of integers: {cause}"))
    }

    fn tokens(&self, present: [bool; BESIDE_IDS.len()]) -> Result<Example> {
        let ids = self
            .integers("input_ids")?
            .ok_or_else(|| error!(Data, "`input_ids` is missing or null"))?;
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
            let (name, values) = (BESIDE_IDS[i], self.integers(BESIDE_IDS[i])?);
            ensure!(values.is_some() || !present[i], Data, "`{name}` is missing or null");
            ensure!(
                values.is_none() || present[i],
                Data,
                "this row has `{name}`, but the first row does not"
            );
            let len = values.as_ref().map_or(ids.len(), Vec::len);
            ensure!(
                len == ids.len(),
                Data,
                "there are {} `input_ids` but {len} `{name}`",
                ids.len()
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
