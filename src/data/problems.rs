//! Rows with a prompt for the model to answer, and with whatever a reward needs to judge that.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::encode::{Encoded, Encoder};
use super::files::{DataFile, Row, Schema, listed};
use super::forms::{Form, Record};
use super::names::same;
use super::prompts::Unanswered;
use super::tally::Tally;
use super::{Example, Examples, ReadOptions, columns, messages};
use crate::Tokenizer;
use crate::error::{Result, ensure};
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

    /// The right answer, if the row has one: its [completion](ReadOptions::completion_column), a
    /// column such as `answer` or `solution`, or else the reply that ends its `messages`.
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
    /// With the column of answers, if there is one.
    type Form = (Form, Option<String>);

    fn form(&self, names: &[&str]) -> Result<Self::Form> {
        let Self(options) = self;
        let form = Unanswered(options).lenient_form(names)?;
        let is_free = |name: &str| !matches!(&form, Form::Pair(prompt, _) if same(prompt, name));
        let usual = ANSWERS.into_iter().find(|name| options.sees(name, names) && is_free(name));
        let column = options.named.completion.as_deref().or(usual);
        let column = column.map(|name| columns::needed(name, names, options)).transpose()?;
        Ok((form, column))
    }
}

fn answer(
    row: &Row<'_>,
    (form, column): &(Form, Option<String>),
    record: &Record,
) -> Result<Option<String>> {
    let reply = |list: &[Value]| {
        list.last().filter(|last| last["role"] == "assistant").map(|last| content(last).to_owned())
    };
    let last = if let Record::Chat(chat) = record { reply(&chat.messages) } else { None };
    if let Form::Pair(prompt, _) = form {
        ensure!(
            last.is_none() || !messages::are_in(row, prompt),
            Data,
            "`{prompt}` ends with the assistant's message, but a completion cannot go on from one; remove it"
        );
    }
    let Some(column) = column else {
        return Ok(last.filter(|_| matches!(form, Form::Messages(_))));
    };
    let text = match row.cell(column)? {
        nested @ Value::Array(list) => reply(list).unwrap_or_else(|| nested.to_string()),
        nested @ Value::Object(_) => nested.to_string(),
        _ => row.optional_text(column)?,
    };
    Ok(Some(text).filter(|text| !text.trim().is_empty()))
}

pub(super) fn read(
    file: &DataFile,
    options: &ReadOptions,
    tokenizer: &Tokenizer,
) -> Result<Examples<Problem>> {
    let table = file.table(&Asked(options), options)?;
    let (name, first) =
        (table.form.0.prompt_name(), table.peek(|row| table.form.0.prompt(row)).flatten());
    let encoder =
        Encoder::new(tokenizer, options, table.form.0.wording()).choose(first.as_deref())?;
    let read = |row: &Row<'_>, form: &(Form, _)| -> Result<(Encoded, Problem)> {
        let record = form.0.cells(row, options, encoder.wraps)?;
        let answer = answer(row, form, &record)?;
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
