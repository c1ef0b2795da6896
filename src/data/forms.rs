//! Recognizes the form of a language model's rows by their columns, and reads their cells.

use std::fmt;

use serde_json::Value;

use super::columns::{self, ReadAs};
use super::exclusion::RowMarks;
use super::files::{Row, Schema, listed};
use super::messages::{self, Source};
use super::token_ids::{self, BESIDE_IDS};
use super::{Example, ReadOptions};
use crate::error::{Result, ensure, error};
use crate::prompt::{Conversation, Template, Wording, alpaca};

const COMPLETIONS: [&str; 3] = ["completion", "output", "response"];
pub(super) const MESSAGES: [&str; 3] = ["messages", "conversations", "conversation"];

/// What a row holds.
#[derive(Clone, Debug)]
pub(super) enum Record {
    Text(String),
    Pair {
        prompt: String,
        completion: String,
    },
    Chat(Conversation),
    Tokens(Example),
    /// This column marks the row as not to be learned.
    Excluded(String),
}

impl Record {
    /// All that it says, in no useful order.
    pub fn words(&self, with_reply: bool) -> String {
        fn add(value: &Value, words: &mut String) {
            match value {
                Value::String(text) => *words += text,
                Value::Array(items) => items.iter().for_each(|item| add(item, words)),
                Value::Object(fields) => fields.values().for_each(|value| add(value, words)),
                _ => {}
            }
        }
        match self {
            Self::Text(text) => text.clone(),
            Self::Pair { prompt, .. } if !with_reply => prompt.clone(),
            Self::Pair { prompt, completion } => format!("{prompt}{completion}"),
            Self::Chat(chat) => {
                let mut words = String::new();
                let skipped = usize::from(
                    !with_reply && chat.learned.last() == Some(&(chat.messages.len() - 1)),
                );
                chat.messages
                    .iter()
                    .rev()
                    .skip(skipped)
                    .for_each(|message| add(message, &mut words));
                words
            }
            Self::Tokens(_) | Self::Excluded(_) => String::new(),
        }
    }
}

/// The form of a file's rows, with the names of its columns.
#[derive(Clone)]
pub(super) enum Form {
    Text(String),
    Pair(String, String),
    Template(Template, String),
    Alpaca {
        input: &'static str,
        output: &'static str,
    },
    Messages(String),
    /// With which of the [`BESIDE_IDS`] columns are there.
    Tokens([bool; BESIDE_IDS.len()]),
}

impl Schema for ReadOptions {
    type Form = Form;

    fn form(&self, names: &[&str]) -> Result<Form> {
        let has = |wanted: &str| self.sees(wanted, names);
        let first = |usual: &[&'static str]| usual.iter().copied().find(|name| has(name));
        let needed = |name: &str| columns::needed(name, names, self);
        let completion = || {
            needed(
                self.named.completion.as_deref().or(first(&COMPLETIONS)).unwrap_or(COMPLETIONS[0]),
            )
        };
        let templated = |text: &str| {
            let template = Template::parse(text)?;
            template.fields().try_for_each(|name| needed(name).map(drop))?;
            Ok(Form::Template(template, completion()?))
        };
        let earlier = match self.earlier.as_ref().map(|format| &format.wording) {
            Some(Wording::Template(text)) if self.named.prompt.is_none() => templated(text).ok(),
            _ => None,
        };

        if let Some(text) = &self.named.text {
            needed(text).map(Form::Text)
        } else if let Some(messages) = &self.named.messages {
            needed(messages).map(Form::Messages)
        } else if let Some(template) = &self.prompt_template {
            templated(template)
        } else if let Some(form) = earlier {
            Ok(form)
        } else if self.names_a_pair() {
            Ok(Form::Pair(needed(self.named.prompt.as_deref().unwrap_or("prompt"))?, completion()?))
        } else if has("input_ids") {
            Ok(Form::Tokens(BESIDE_IDS.map(has)))
        } else if let Some(name) = first(&MESSAGES) {
            Ok(Form::Messages(name.into()))
        } else if has("prompt") && has("completion") {
            Ok(Form::Pair("prompt".into(), "completion".into()))
        } else if let Some(output) = first(&COMPLETIONS[1..]).filter(|_| has("instruction")) {
            Ok(Form::Alpaca { input: first(&["input", "context"]).unwrap_or("input"), output })
        } else if has("text") {
            Ok(Form::Text("text".into()))
        } else if let Some(completion) = first(&COMPLETIONS).filter(|_| has("prompt")) {
            Ok(Form::Pair("prompt".into(), completion.into()))
        } else {
            Err(error!(
                Data,
                "the columns are {}; expected `messages`, `conversations`, `prompt` and `completion`, `instruction` and `output`, \
                 `text` or `input_ids`, unless you name others{}",
                listed(names),
                columns::other_tasks(has).map_or(String::new(), |tasks| format!(". {tasks}"))
            ))
        }
    }
}

impl Form {
    /// `wraps` says whether a prompt and its completion become turns.
    pub fn read(&self, row: &Row<'_>, options: &ReadOptions, wraps: bool) -> Result<Record> {
        // Rows of JSON need not have the same keys, and `text` often lies beside a richer form.
        if matches!(self, Self::Text(_))
            && let Ok(own) = options.form(row.names)
        {
            ensure!(
                matches!(own, Self::Text(_)),
                Data,
                "this row holds {own}, but the first holds {self}; give each form a file of its own"
            );
        }
        self.checked(row, options, self.cells(row, options, wraps)?)
    }

    /// What has been read of a row, unless its other columns say otherwise.
    pub fn checked(
        &self,
        row: &Row<'_>,
        options: &ReadOptions,
        mut record: Record,
    ) -> Result<Record> {
        let text = if let Self::Text(column) = self { Some(&**column) } else { None };
        if options.refuses_other_tasks
            && !options.names_a_pair()
            && options.named.messages.is_none()
        {
            columns::check_task(row, text, matches!(self, Self::Tokens(_)))?;
        }
        let marks = RowMarks::read(row, self.wording().is_some())?;
        match &mut record {
            Record::Chat(chat) => messages::apply(&marks, chat)?,
            Record::Tokens(example) => token_ids::apply(&marks, row, example)?,
            _ => marks.check_is_whole()?,
        }
        if let Some(column) = marks.excluded_by {
            return Ok(Record::Excluded(column));
        }
        let form = match (self, &record) {
            (Self::Tokens(_), _) if options.allows_unused_columns => return Ok(record),
            (Self::Tokens(_), _) => return token_ids::check_unread(row).map(|()| record),
            (Self::Text(_), _) => ReadAs::Text,
            (Self::Messages(_), Record::Chat(chat)) => {
                ReadAs::Chat(chat.messages.last().is_some_and(|last| last["role"] == "assistant"))
            }
            _ => ReadAs::Pair {
                is_alpaca: matches!(self, Self::Alpaca { .. }),
                is_chat: matches!(record, Record::Chat(_)),
            },
        };
        columns::check_unread(row, options, form, |with_reply| record.words(with_reply))?;
        Ok(record)
    }

    /// The text of a row's prompt, where that is a column of its own.
    pub fn prompt(&self, row: &Row<'_>) -> Result<Option<String>> {
        let Self::Pair(prompt, _) = self else { return Ok(None) };
        row.text(prompt).map(Some)
    }

    pub fn cells(&self, row: &Row<'_>, options: &ReadOptions, wraps: bool) -> Result<Record> {
        let reply = |column, is_listed| match is_listed {
            true => Ok(Source::Column(column)),
            false => row.text(column).map(|text| Source::Text("assistant", text)),
        };
        let chat = |prompt, replies| messages::read(row, prompt, replies).map(Record::Chat);
        let pair = |prompt: String, column| -> Result<_> {
            ensure!(
                !row.lacks_nulls || options.allows_empty_replies || row.peek(column)? != "",
                Data,
                "`{column}` is empty, which in CSV is how a missing value is written; leave such rows out (`.skip_bad_rows(true)`), \
                 or to teach an empty answer, save the table as JSON Lines"
            );
            // A completion of text is text, even if it spells messages.
            let is_listed = row.peek(column)?.is_array();
            if is_listed || wraps {
                chat(Some(Source::Text("user", prompt)), reply(column, is_listed)?)
            } else {
                Ok(Record::Pair { prompt, completion: row.text(column)? })
            }
        };
        match self {
            Self::Text(text) => Ok(Record::Text(row.text(text)?)),
            Self::Pair(prompt, completion) if messages::are_in(row, prompt) => {
                let reply = reply(completion, messages::are_in(row, completion))?;
                chat(Some(Source::Column(prompt)), reply)
            }
            Self::Pair(prompt, completion) => pair(row.text(prompt)?, completion),
            Self::Template(template, completion) => {
                pair(template.fill(|name| row.text(name))?, completion)
            }
            Self::Alpaca { input, output } => {
                let (instruction, mut given) =
                    (row.text("instruction")?, row.optional_text(input)?);
                if given.trim().is_empty() {
                    let other =
                        row.optional_text(if *input == "input" { "context" } else { "input" })?;
                    given = if other.trim().is_empty() { given } else { other };
                }
                if wraps {
                    return pair(alpaca::message(&instruction, &given), output);
                }
                let system =
                    row.unread_of(&super::names::SYSTEM).map_or("system", |(name, _)| name);
                pair(alpaca::prompt(&row.optional_text(system)?, &instruction, &given), output)
            }
            Self::Messages(name) => chat(None, Source::Column(name)),
            Self::Tokens(present) => token_ids::read(row, *present).map(Record::Tokens),
        }
    }

    /// Where its prompts come from, for people.
    pub fn prompt_name(&self) -> String {
        match self {
            Self::Text(name) | Self::Pair(name, _) | Self::Messages(name) => format!("`{name}`"),
            Self::Template(template, _) => format!("{:?}", template.text()),
            Self::Alpaca { input, .. } => format!("`instruction`, `{input}`"),
            Self::Tokens(_) => "`input_ids`".into(),
        }
    }

    /// How its prompts are worded, if it has any.
    pub fn wording(&self) -> Option<Wording> {
        match self {
            Self::Text(_) | Self::Tokens(_) => None,
            Self::Pair(..) => Some(Wording::AsGiven),
            Self::Template(template, _) => Some(Wording::Template(template.text().into())),
            Self::Alpaca { .. } => Some(Wording::Alpaca),
            Self::Messages(_) => Some(Wording::Messages),
        }
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => write!(f, "text (`{text}`)"),
            Self::Pair(prompt, completion) => {
                write!(f, "prompt and completion (`{prompt}`, `{completion}`)")
            }
            Self::Template(template, completion) => {
                write!(f, "prompt and completion ({:?}, `{completion}`)", template.text())
            }
            Self::Alpaca { input, output } => {
                write!(f, "Alpaca instructions (`instruction`, `{input}`, `{output}`)")
            }
            Self::Messages(name) if name == "conversations" => write!(f, "ShareGPT (`{name}`)"),
            Self::Messages(name) => write!(f, "conversations (`{name}`)"),
            Self::Tokens(_) => f.write_str("token ids (`input_ids`)"),
        }
    }
}
