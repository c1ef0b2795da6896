//! Recognizes the form of a language model's rows by their columns, and reads their cells.

use std::fmt;

use super::files::{Row, Schema, listed, same};
use super::token_ids::{self, BESIDE_IDS};
use super::{Example, ReadOptions, messages};
use crate::error::{Result, ensure, error};
use crate::prompt::{Conversation, Template, Wording};

const COMPLETIONS: [&str; 3] = ["completion", "output", "response"];

/// What a row holds, before any prompt format is applied.
#[derive(Clone, Debug)]
pub(super) enum Record {
    Text(String),
    Pair { prompt: String, completion: String },
    Instruction { system: String, instruction: String, input: String, output: String },
    Chat(Conversation),
    Tokens(Example),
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
        let has = |wanted: &str| names.iter().any(|name| same(name, wanted));
        let first = |usual: &[&'static str]| usual.iter().copied().find(|name| has(name));
        let needed = |name: &str| {
            ensure!(
                has(name),
                Data,
                "there is no column `{name}`; the columns are {}",
                listed(names)
            );
            Ok(name.to_owned())
        };
        let completion =
            || needed(self.completion.as_deref().or(first(&COMPLETIONS)).unwrap_or(COMPLETIONS[0]));
        let templated = |text: &str| {
            let template = Template::parse(text)?;
            template.fields().try_for_each(|name| needed(name).map(drop))?;
            Ok(Form::Template(template, completion()?))
        };
        let earlier = match self.earlier.as_ref().map(|format| &format.wording) {
            Some(Wording::Template(text)) if self.prompt.is_none() => templated(text).ok(),
            _ => None,
        };

        if let Some(text) = &self.text {
            needed(text).map(Form::Text)
        } else if let Some(messages) = &self.messages {
            needed(messages).map(Form::Messages)
        } else if let Some(template) = &self.prompt_template {
            templated(template)
        } else if let Some(form) = earlier {
            Ok(form)
        } else if self.names_a_pair() {
            Ok(Form::Pair(needed(self.prompt.as_deref().unwrap_or("prompt"))?, completion()?))
        } else if has("input_ids") {
            Ok(Form::Tokens(BESIDE_IDS.map(has)))
        } else if let Some(name) = first(&["messages", "conversations", "conversation"]) {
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
                 `text` or `input_ids`, unless you name others",
                listed(names)
            ))
        }
    }
}

impl Form {
    /// Rows of JSON need not have the same keys, and `text` often lies beside a richer form.
    pub fn check(&self, row: &Row<'_>, options: &ReadOptions) -> Result<()> {
        if let Self::Text(_) = self
            && let Ok(own) = options.form(row.names)
        {
            ensure!(
                matches!(own, Self::Text(_)),
                Data,
                "this row holds {own}, but the first holds {self}; give each form a file of its own"
            );
        }
        Ok(())
    }

    pub fn read(&self, row: &Row<'_>) -> Result<Record> {
        Ok(match self {
            Self::Text(text) => Record::Text(row.text(text)?),
            Self::Pair(prompt, completion)
                if row.cell(prompt)?.is_array()
                    || (messages::are_in(row, prompt) && messages::are_in(row, completion)) =>
            {
                Record::Chat(messages::read(row, Some(prompt), completion)?)
            }
            Self::Pair(prompt, completion) => {
                Record::Pair { prompt: row.text(prompt)?, completion: row.text(completion)? }
            }
            Self::Template(template, completion) => Record::Pair {
                prompt: template.fill(|name| row.text(name))?,
                completion: row.text(completion)?,
            },
            Self::Alpaca { input, output } => {
                let history = row.nested("history")?;
                let other = if *input == "input" { "context" } else { "input" };
                ensure!(
                    history.is_null() || history.as_array().is_some_and(Vec::is_empty),
                    Data,
                    "the earlier turns in `history` would be lost; write such rows as `messages`"
                );
                Record::Instruction {
                    system: row.optional_text("system")?,
                    instruction: row.text("instruction")?,
                    input: row.optional_text(if row.cell(input)?.is_null() {
                        other
                    } else {
                        input
                    })?,
                    output: row.text(output)?,
                }
            }
            Self::Messages(name) => Record::Chat(messages::read(row, None, name)?),
            Self::Tokens(present) => Record::Tokens(token_ids::read(row, *present)?),
        })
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
