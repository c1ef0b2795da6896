//! Words a request as the training data worded its prompts.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{ChatTemplate, Conversation, Template, Turns, alpaca};
use crate::Tokenizer;
use crate::error::{Result, ensure, error};
use crate::wording::some_of;

/// How training data turned a row into a prompt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PromptFormat {
    pub(crate) wording: Wording,
    pub(crate) chat: Option<ChatTemplate>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Wording {
    #[default]
    AsGiven,
    Messages,
    Alpaca,
    Template(String),
}

/// What a user asks, before it is worded.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Request {
    text: Option<String>,
    pub(crate) system: Option<String>,
    fields: Vec<(String, String)>,
}

impl Request {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// The prompt, the user's message, Alpaca's instruction, or the one field of a prompt template
    /// that has no other value.
    pub fn text(self, text: impl Into<String>) -> Self {
        Self { text: Some(text.into()), ..self }
    }

    /// A chat's system message.
    pub fn system(self, text: impl Into<String>) -> Self {
        Self { system: Some(text.into()), ..self }
    }

    /// A field of the prompt template, or Alpaca's `input`.
    pub fn field(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.fields.push((name.into(), value.into()));
        self
    }

    fn system_text(&self) -> &str {
        self.system.as_deref().unwrap_or_default()
    }

    /// The value of each of `names`. The text fills the first that has none.
    fn values<'a>(&'a self, names: &[&str]) -> Result<Vec<Option<&'a str>>> {
        for (name, _) in &self.fields {
            ensure!(
                names.iter().any(|known| known.eq_ignore_ascii_case(name)),
                Config,
                "the prompt format has no field `{name}`, only {}",
                some_of(names, ", ")
            );
        }
        let mut text = self.text.as_deref();
        let value = |name: &&str| {
            let given = self.fields.iter().rfind(|(given, _)| given.eq_ignore_ascii_case(name));
            given.map(|(_, value)| value.as_str()).or_else(|| text.take())
        };
        let values = names.iter().map(value).collect();
        ensure!(
            text.is_none(),
            Config,
            "every field of the prompt format has a value, so the prompt has no place"
        );
        Ok(values)
    }
}

/// Tokens for [`generate::stream`](crate::generate::stream), with what ends the answer.
#[derive(Clone, Debug, PartialEq)]
pub struct Prompt {
    pub(crate) ids: Vec<u32>,
    /// Space that the model was trained to begin with, and that is no part of its answer.
    pub(crate) lead: String,
    pub(crate) ends: Vec<String>,
}

impl Prompt {
    /// The tokens that the model reads.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// The tokens that end its answer. Training ends examples with the tokenizer's, which the
    /// model's config may not list.
    pub(crate) fn end_tokens(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let mut tokens = Vec::from_iter(tokenizer.end_token().ok());
        for text in &self.ends {
            if tokenizer.through_first_marker(text)?.is_some() {
                tokens.extend(tokenizer.locate(text)?.0.last());
            }
        }
        Ok(tokens)
    }
}

impl PromptFormat {
    /// Leaves a request's text as it is.
    pub fn new() -> Self {
        Self::default()
    }

    /// Then makes the prompt a user's message in this template.
    #[must_use]
    pub fn chat(self, template: ChatTemplate) -> Self {
        Self { chat: Some(template), ..self }
    }

    /// Its chat template, if it is a chat.
    pub fn chat_template(&self) -> Option<&ChatTemplate> {
        self.chat.as_ref()
    }

    /// Words and tokenizes a request.
    pub fn prompt(&self, tokenizer: &Tokenizer, request: &Request) -> Result<Prompt> {
        let text = self.word(request)?;
        if let Some(template) = &self.chat {
            let turns = Turns::new(template.clone(), tokenizer)?;
            let conversation = Conversation::exchange(request.system_text(), &text, None);
            let text = turns.renderer.render(&conversation, true)?;
            let ids = tokenizer.locate(&text)?.0;
            return Ok(Prompt { ids, lead: turns.lead, ends: turns.ends });
        }
        let mut prompt = self.tokenized(tokenizer, tokenizer.encode(&text)?)?;
        // What training counted as the completion's is left for the model to write.
        if matches!(self.wording, Wording::Template(_)) && text.ends_with(char::is_whitespace) {
            let (whole, joined) =
                (tokenizer.decode(&prompt.ids)?, tokenizer.encode(&format!("{text}The"))?);
            let mut ids = tokenizer.encode(Template::unlearned(&text))?;
            ids.truncate(ids.iter().zip(joined).take_while(|&(&a, b)| a == b).count());
            if let Some(lead) =
                whole.strip_prefix(&tokenizer.decode(&ids)?).filter(|lead| lead.trim().is_empty())
            {
                (prompt.ids, prompt.lead) = (ids, lead.into());
            }
        }
        Ok(prompt)
    }

    /// For tokens that are in this format already, such as the start of an example.
    pub fn tokenized(&self, tokenizer: &Tokenizer, ids: Vec<u32>) -> Result<Prompt> {
        let turns = self.chat.clone().map(|template| Turns::new(template, tokenizer));
        let ends = turns.transpose()?.map_or_else(Vec::new, |turns| turns.ends);
        Ok(Prompt { ids, lead: String::new(), ends })
    }

    fn word(&self, request: &Request) -> Result<String> {
        let takes_one = self.chat.is_some() || self.wording == Wording::Alpaca;
        let fits = takes_one || request.system_text().is_empty();
        ensure!(fits, Config, "a system message needs a chat template");
        let missing = |name: &str| error!(Config, "the prompt format needs a value for `{name}`");
        match &self.wording {
            Wording::AsGiven | Wording::Messages => {
                request.values(&["prompt"])?[0].map(Into::into).ok_or_else(|| missing("prompt"))
            }
            Wording::Alpaca => {
                let values = request.values(&["instruction", "input"])?;
                let instruction = values[0].ok_or_else(|| missing("instruction"))?;
                let input = values[1].unwrap_or_default();
                Ok(match self.chat {
                    Some(_) => alpaca::message(instruction, input),
                    None => alpaca::prompt(request.system_text(), instruction, input),
                })
            }
            Wording::Template(text) => {
                let (template, mut seen) =
                    (Template::parse(text)?, std::collections::HashSet::new());
                let names: Vec<_> = template.fields().filter(|name| seen.insert(*name)).collect();
                let values = request.values(&names)?;
                let value =
                    |name: &str| *names.iter().zip(&values).find(|(known, _)| **known == name)?.1;
                template.fill(|name| value(name).map(Into::into).ok_or_else(|| missing(name)))
            }
        }
    }
}

impl fmt::Display for PromptFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.wording, &self.chat) {
            (Wording::Template(text), None) => write!(f, "the template {text:?}"),
            (Wording::Template(text), Some(_)) => write!(f, "the template {text:?}, in a chat"),
            (Wording::Alpaca, None) => f.write_str("Alpaca's prompt"),
            (_, None) => f.write_str("as given"),
            (_, Some(_)) => f.write_str("a chat"),
        }
    }
}
