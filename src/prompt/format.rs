//! Words a request as the training data worded its prompts.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::conversation::message;
use super::render::KNOWS_TOOLS;
use super::{ChatTemplate, Conversation, Preamble, Template, Turns, alpaca};
use crate::Tokenizer;
use crate::error::{Result, ensure, error};
use crate::wording::{counted, some_of};

/// How training data turned a row into a prompt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PromptFormat {
    pub(crate) wording: Wording,
    pub(crate) chat: Option<ChatTemplate>,
    /// What all rows shared. A release that does not know it asks as it does its own adapters.
    #[serde(default, skip_serializing_if = "Preamble::is_empty")]
    pub(crate) preamble: Preamble,
    /// The white space in which all prompts ended.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(crate) ending: String,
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
    pub(crate) tools: Option<Vec<Value>>,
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

    /// A chat's system message, in place of the [one from training](PromptFormat::system). An empty
    /// text means none.
    pub fn system(self, text: impl Into<String>) -> Self {
        Self { system: Some(text.into()), ..self }
    }

    /// The tools that the model may call, each as its JSON schema, in place of
    /// [those from training](PromptFormat::tools).
    pub fn tools(self, tools: impl IntoIterator<Item = Value>) -> Self {
        Self { tools: Some(tools.into_iter().collect()), ..self }
    }

    /// A field of the prompt template, or Alpaca's `input`.
    pub fn field(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.fields.push((name.into(), value.into()));
        self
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
    /// Whether the answer is made of [harmony](super::harmony)'s messages.
    pub(crate) has_channels: bool,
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

impl Turns {
    /// Asks for the reply to a whole conversation.
    pub fn ask(&self, tokenizer: &Tokenizer, conversation: &Conversation) -> Result<Prompt> {
        let text = self.renderer.render(conversation, true)?;
        let shows_tools = self.renderer.shows_tools(conversation, &text, true);
        ensure!(shows_tools, Config, "the chat template leaves out the tools; {KNOWS_TOOLS}");
        let (lead, ends, has_channels) = (self.lead.clone(), self.answer_ends(), self.has_channels);
        Ok(Prompt { ids: tokenizer.locate(&text)?.0, lead, ends, has_channels })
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

    /// The system message that all training rows had. A request without one gets it.
    pub fn system(&self) -> Option<&str> {
        self.preamble.system()
    }

    /// The tools that all training rows had. A request without any gets them.
    pub fn tools(&self) -> &[Value] {
        &self.preamble.tools
    }

    /// Without anything that it remembers of the training rows, such as their system message.
    #[must_use]
    pub fn bare(&self) -> Self {
        Self { wording: self.wording.clone(), chat: self.chat.clone(), ..Self::default() }
    }

    /// Forgets what the rows of `other` did not have as well.
    pub(crate) fn keep_shared(&mut self, other: &Self) {
        self.preamble.keep_shared(&other.preamble);
        if self.ending != other.ending {
            self.ending.clear();
        }
    }

    /// The first format, with what all of them remember.
    pub(crate) fn shared<'a>(formats: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        let mut formats = formats.into_iter();
        let mut first = formats.next()?.clone();
        formats.for_each(|other| first.keep_shared(other));
        Some(first)
    }

    /// "the system message and 2 tools", if it remembers such.
    pub(crate) fn remembered(&self) -> Option<String> {
        let Preamble { instructions, tools, variables } = &self.preamble;
        let mut parts = Vec::from_iter(instructions.first().map(|_| "the system message".into()));
        parts.extend(tools.first().map(|_| counted(tools.len(), "tool")));
        parts.extend(variables.keys().map(|name| format!("`{name}`")));
        (!parts.is_empty()).then(|| parts.join(" and "))
    }

    /// A typed line, ended as the prompts were in training.
    pub(crate) fn ended(&self, line: &str) -> String {
        if self.ending.is_empty() { line.into() } else { line.trim_end().to_owned() + &self.ending }
    }

    /// Forgets what `request` replaces, and what has no place without a chat template.
    pub(crate) fn keep_usable(&mut self, request: &Request, has_other_tools: bool) {
        let (is_a_chat, preamble) = (self.chat.is_some(), &mut self.preamble);
        if request.system.is_some() || (!is_a_chat && self.wording != Wording::Alpaca) {
            preamble.instructions.clear();
        }
        if request.tools.is_some() || has_other_tools || !is_a_chat {
            preamble.tools.clear();
        }
        preamble.variables.retain(|_, _| is_a_chat);
    }

    /// What it remembers, unless the request brings its own.
    pub(super) fn preamble_for(&self, request: &Request) -> Preamble {
        let mut preamble = self.preamble.clone();
        preamble.tools = request.tools.clone().unwrap_or(preamble.tools);
        request.system.iter().fold(preamble, |preamble, text| preamble.with_system(text))
    }

    /// Asks for the reply to a chat's `messages`.
    pub(crate) fn after(
        &self,
        tokenizer: &Tokenizer,
        request: &Request,
        messages: &[Value],
    ) -> Result<Prompt> {
        let template = self.chat.clone().ok_or_else(|| ChatTemplate::missing(tokenizer))?;
        let mut conversation = Conversation { messages: messages.into(), ..Default::default() };
        self.preamble_for(request).complete(&mut conversation);
        Self::reply_to(template, tokenizer, &conversation)
    }

    /// Asks for the reply to a whole conversation.
    pub(super) fn reply_to(
        template: ChatTemplate,
        tokenizer: &Tokenizer,
        conversation: &Conversation,
    ) -> Result<Prompt> {
        Turns::new(template, tokenizer)?.ask(tokenizer, conversation)
    }

    /// Words and tokenizes a request.
    pub fn prompt(&self, tokenizer: &Tokenizer, request: &Request) -> Result<Prompt> {
        let text = self.word(request)?;
        if self.chat.is_some() {
            return self.after(tokenizer, request, &[message("user", &text)]);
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
        let known = turns.transpose()?.map(|turns| (turns.answer_ends(), turns.has_channels));
        let (ends, has_channels) = known.unwrap_or_default();
        Ok(Prompt { ids, lead: String::new(), ends, has_channels })
    }

    pub(crate) fn word(&self, request: &Request) -> Result<String> {
        let takes_one = self.chat.is_some() || self.wording == Wording::Alpaca;
        let fits = takes_one || request.system.as_deref().is_none_or(str::is_empty);
        ensure!(fits, Config, "a system message needs a chat template");
        let fits = self.chat.is_some() || request.tools.as_ref().is_none_or(Vec::is_empty);
        ensure!(fits, Config, "tools need a chat template");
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
                    None => alpaca::prompt(
                        self.preamble_for(request).system().unwrap_or_default(),
                        instruction,
                        input,
                    ),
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
