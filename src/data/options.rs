//! How a data file is read.

use super::files::same;
use crate::HubOptions;
use crate::error::{Result, ensure};
use crate::prompt::{ChatTemplate, PromptFormat, Template};

/// How to read a file, where the usual columns and formats will not do. Letter case and spaces in
/// a column's name do not matter.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ReadOptions {
    pub(super) text: Option<String>,
    pub(super) text_pair: Option<String>,
    pub(super) label: Option<String>,
    pub(super) prompt: Option<String>,
    pub(super) completion: Option<String>,
    pub(super) messages: Option<String>,
    pub(super) prompt_template: Option<String>,
    pub(super) chat: Option<bool>,
    pub(super) chat_template: Option<ChatTemplate>,
    pub(super) earlier: Option<PromptFormat>,
    pub(super) skip_bad_rows: bool,
    pub(super) hub: HubOptions,
}

macro_rules! text_setters {
    ($($(#[$doc:meta])+ $name:ident($argument:ident) => $field:ident,)+) => {$(
        $(#[$doc])+
        pub fn $name(mut self, $argument: impl Into<String>) -> Self {
            self.$field = Some($argument.into());
            self
        }
    )+};
}

impl ReadOptions {
    /// The usual columns, and an error for any bad row.
    pub fn new() -> Self {
        Self::default()
    }

    text_setters! {
        /// The column of texts that are learned whole, or classified.
        text_column(name) => text,
        /// The column of prompts, which the model reads but does not learn.
        prompt_column(name) => prompt,
        /// The column of completions.
        completion_column(name) => completion,
        /// The column of conversations, in OpenAI's or ShareGPT's form.
        messages_column(name) => messages,
        /// For a classifier, the column of each pair's second text.
        text_pair_column(name) => text_pair,
        /// For a classifier, the column of labels.
        label_column(name) => label,
        /// Makes each prompt from columns, as in `"Q: {question}\n"`. `{{` and `}}` are braces.
        prompt_template(template) => prompt_template,
    }

    /// Whether a prompt and its completion become a user's message and the reply. By default only
    /// Alpaca's rows do, where there is a chat template.
    pub fn chat(mut self, chat: bool) -> Self {
        self.chat = Some(chat);
        self
    }

    /// A template in place of the model's own.
    pub fn chat_template(mut self, template: ChatTemplate) -> Self {
        self.chat_template = Some(template);
        self
    }

    /// Follows the format that an adapter was trained with, as far as the file's columns allow and
    /// no other option says otherwise.
    pub fn prompt_format(mut self, format: PromptFormat) -> Self {
        self.earlier = Some(format);
        self
    }

    /// Leaves out and [counts](super::Examples::skipped) the rows that would be errors.
    pub fn skip_bad_rows(mut self, skip: bool) -> Self {
        self.skip_bad_rows = skip;
        self
    }

    /// For a file on the hub.
    pub fn hub(mut self, options: HubOptions) -> Self {
        self.hub = options;
        self
    }

    pub(super) fn names_a_pair(&self) -> bool {
        self.prompt.is_some() || self.completion.is_some() || self.prompt_template.is_some()
    }

    pub(super) fn is_for_language_models(&self) -> bool {
        self.names_a_pair()
            || self.messages.is_some()
            || self.chat.is_some()
            || self.chat_template.is_some()
    }

    /// For a language model.
    pub(super) fn validate(&self) -> Result<()> {
        ensure!(
            self.label.is_none() && self.text_pair.is_none(),
            Config,
            "labels and pairs of texts are for the task `classify`"
        );
        let forms = [self.text.is_some(), self.names_a_pair(), self.messages.is_some()];
        ensure!(
            forms.into_iter().filter(|&named| named).count() <= 1,
            Config,
            "name a text column, or a prompt and a completion, or a column of messages, not several of these"
        );
        ensure!(
            self.prompt.is_none() || self.prompt_template.is_none(),
            Config,
            "give a prompt column or a prompt template, not both"
        );
        let template = self.prompt_template.as_deref().map(Template::parse).transpose()?;
        let mut prompts = template.iter().flat_map(Template::fields).chain(self.prompt.as_deref());
        ensure!(
            !prompts.any(|name| same(name, self.completion.as_deref().unwrap_or("completion"))),
            Config,
            "the prompt and the completion cannot be the same column"
        );
        Ok(())
    }
}
