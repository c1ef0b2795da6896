//! Rows with a prompt for the model to answer, and with whatever a reward needs to judge that.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::encode::{Encoded, Encoder};
use super::files::{DataFile, Row, Schema, listed};
use super::forms::{Form, Record};
use super::prompts::Unanswered;
use super::tally::Tally;
use super::{Example, Examples, ReadOptions, columns, messages};
use crate::Tokenizer;
use crate::error::Result;
use crate::prompt::Prompt;
use crate::prompt::conversation::content;

const ANSWERS: [&str; 9] = [
    "answer",
    "completion",
    "ground_truth",
    "solution",
    "expected",
    "output",
    "response",
    "target",
    "label",
];

/// A prompt, with the row that it came from.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    prompt: Prompt,
    /// The prompt's tokens and an end, with their line and format.
    pub(crate) example: Example,
    row: Arc<Map<String, Value>>,
    answer: Option<String>,
}

impl Problem {
    /// What the model is asked.
    pub fn prompt(&self) -> &Prompt {
        &self.prompt
    }

    /// All the row's columns that are not ignored. In a CSV file, each is a text.
    pub fn row(&self) -> &Map<String, Value> {
        &self.row
    }

    /// The right answer, if the row has one: its [completion](ReadOptions::completion_column), the
    /// reply that ends its conversation, or a column such as `answer` or `solution`.
    pub fn answer(&self) -> Option<&str> {
        self.answer.as_deref()
    }

    /// The line of the file that it came from.
    pub fn line(&self) -> Option<usize> {
        self.example.line()
    }
}

struct Asked<'a>(&'a ReadOptions);

impl Schema for Asked<'_> {
    type Form = Form;

    fn form(&self, names: &[&str]) -> Result<Form> {
        let Self(options) = self;
        options
            .named
            .completion
            .iter()
            .try_for_each(|name| columns::needed(name, names, options).map(drop))?;
        Unanswered(options).lenient_form(names)
    }
}

fn answer(
    row: &Row<'_>,
    options: &ReadOptions,
    form: &Form,
    record: &Record,
) -> Result<Option<String>> {
    let named = options.named.completion.as_deref();
    let is_listed = match form {
        Form::Pair(prompt, _) => messages::are_in(row, prompt),
        _ => matches!(form, Form::Messages(_)),
    };
    if let Record::Chat(chat) = record
        && let Some(last) = chat.messages.last().filter(|last| last["role"] == "assistant")
        && is_listed
        && named.is_none()
    {
        return Ok(Some(content(last).into()));
    }
    let usual = || ANSWERS.into_iter().find(|name| row.unread_of(&[name]).is_some());
    let Some(column) = named.or_else(usual) else { return Ok(None) };
    Ok(match row.cell(column)? {
        Value::Null => None,
        Value::Array(list) if list.last().is_some_and(|last| last["role"] == "assistant") => {
            list.last().map(|last| content(last).into())
        }
        nested @ (Value::Array(_) | Value::Object(_)) => Some(nested.to_string()),
        _ => Some(row.text(column)?),
    })
}

pub(super) fn read(
    file: &DataFile,
    options: &ReadOptions,
    tokenizer: &Tokenizer,
) -> Result<Examples<Problem>> {
    let table = file.table(&Asked(options), options)?;
    let (name, first) =
        (table.form.prompt_name(), table.peek(|row| table.form.prompt(row)).flatten());
    let encoder =
        Encoder::new(tokenizer, options, table.form.wording()).choose(first.as_deref())?;
    let read = |row: &Row<'_>, form: &Form| -> Result<(Encoded, Problem)> {
        let record = form.cells(row, options, encoder.wraps)?;
        let answer = answer(row, options, form, &record)?;
        let (prompt, encoded) = encoder.ask(record)?;
        let row = Arc::new(row.columns().map(|(name, cell)| (name.into(), cell.clone())).collect());
        let example = encoded.examples[0].clone();
        Ok((encoded, Problem { prompt, example, row, answer }))
    };
    let (mut tally, mut problems) = (Tally::new(tokenizer), Vec::new());
    let mut remarks = table.read(read, |chunk| {
        let rows = chunk.into_iter().map(|(line, (row, problem))| ((line, row), problem));
        let (rows, own): (Vec<_>, Vec<_>) = rows.unzip();
        problems.extend(own.into_iter().zip(tally.add(rows)).filter(|(_, count)| *count > 0));
    })?;
    let form = match &std::mem::take(&mut remarks.unused)[..] {
        [] => format!("prompts ({name})"),
        others => format!("prompts ({name}), with {} for the rewards alone", listed(others)),
    };
    let placed = |(example, (problem, _))| Problem { example, ..problem };
    let all = |examples: Vec<_>| examples.into_iter().zip(problems).map(placed).collect();
    let examples = tally.finish(form, &encoder, remarks, options.skip_bad_rows)?;
    Ok(examples.remade(all, |problem: &Problem| problem.prompt.ids()))
}
