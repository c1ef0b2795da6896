//! How a data file is read.

use encoding_rs::{Encoding, UTF_8};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::names::{SYSTEM, TOOLS, is_among, same};
use super::{Labels, ProblemType};
use crate::HubOptions;
use crate::error::{Result, ensure, error};
use crate::prompt::{ChatTemplate, Preamble, PromptFormat, Template};

/// How to read a file, where the usual columns and formats will not do. Letter case and spaces in
/// a column's name do not matter.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ReadOptions {
    pub(super) named: Columns,
    pub(super) prompt_template: Option<String>,
    pub(super) chat: Option<bool>,
    pub(super) chat_template: Option<ChatTemplate>,
    pub(super) earlier: Option<PromptFormat>,
    pub(super) tools: Option<Vec<Value>>,
    pub(super) skip_bad_rows: bool,
    pub(super) hub: HubOptions,
    pub(super) encoding: Option<String>,
    pub(super) allows_unused_columns: bool,
    pub(super) allows_empty_replies: bool,
    pub(super) refuses_other_tasks: bool,
    pub(super) joins_pairs: bool,
    pub(super) labels: Option<Labels>,
    pub(super) problem_type: Option<ProblemType>,
    pub(super) is_unlabelled: bool,
    pub(super) earlier_columns: Columns,
}

/// The columns that a user has named.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Columns {
    pub(super) text: Option<String>,
    pub(super) text_pair: Option<String>,
    pub(super) label: Option<String>,
    pub(super) prompt: Option<String>,
    pub(super) completion: Option<String>,
    pub(super) messages: Option<String>,
    pub(super) ignored: Vec<String>,
}

macro_rules! text_setters {
    ($($(#[$doc:meta])+ $name:ident($argument:ident) => $($field:ident).+,)+) => {$(
        $(#[$doc])+
        pub fn $name(mut self, $argument: impl Into<String>) -> Self {
            self.$($field).+ = Some($argument.into());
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
        text_column(name) => named.text,
        /// The column of prompts, which the model reads but does not learn.
        prompt_column(name) => named.prompt,
        /// The column of completions.
        completion_column(name) => named.completion,
        /// The column of conversations, in OpenAI's or ShareGPT's form.
        messages_column(name) => named.messages,
        /// For a classifier, the column of each pair's second text.
        text_pair_column(name) => named.text_pair,
        /// For a classifier or for KTO, the column of labels.
        label_column(name) => named.label,
        /// Makes each prompt from columns, as in `"Q: {question}\n"`. `{{` and `}}` are braces.
        prompt_template(template) => prompt_template,
        /// The encoding of a text file without a byte order mark, such as `windows-1250`; UTF-8.
        encoding(name) => encoding,
    }

    /// Whether a prompt and its completion become a user's message and the reply. By default they do
    /// for a chat model, unless the prompts are in its template already or come from a
    /// [prompt template](Self::prompt_template). Alpaca's rows do wherever there is a chat template.
    pub fn chat(self, chat: bool) -> Self {
        Self { chat: Some(chat), ..self }
    }

    /// A template in place of the model's own.
    pub fn chat_template(self, template: ChatTemplate) -> Self {
        Self { chat_template: Some(template), ..self }
    }

    /// Follows the format that an adapter was trained with, as far as the file's columns allow and
    /// no other option says otherwise. A row without a system message or tools gets those that the
    /// format remembers, unless `system` or `tools` is [ignored](Self::ignore_columns).
    pub fn prompt_format(self, format: PromptFormat) -> Self {
        Self { earlier: Some(format), ..self }
    }

    /// The tools of each conversation that has none of its own, each as its JSON schema.
    pub fn tools(self, tools: impl IntoIterator<Item = Value>) -> Self {
        Self { tools: Some(tools.into_iter().collect()), ..self }
    }

    /// Leaves out and [counts](super::Examples::skipped) the rows that would be errors.
    pub fn skip_bad_rows(self, skip: bool) -> Self {
        Self { skip_bad_rows: skip, ..self }
    }

    /// Columns, and keys of messages, to read as if they were not there.
    pub fn ignore_columns(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.named.ignored = names.into_iter().map(Into::into).collect();
        self
    }

    /// Only [lists](super::Examples::unused_columns) a column such as `context` or `images` that
    /// the model would not see. By default that is an error, unless the columns to read are named.
    pub fn allow_unused_columns(self, allow: bool) -> Self {
        Self { allows_unused_columns: allow, ..self }
    }

    /// Takes an empty cell of CSV for an empty completion. By default it is a missing one, as pandas
    /// writes those, and so a bad row.
    pub fn allow_empty_replies(self, allow: bool) -> Self {
        Self { allows_empty_replies: allow, ..self }
    }

    /// Refuses a language model's rows that look like another task's, such as `chosen` with
    /// `rejected`, or `text` with `label`. Use it where the task is a guess.
    pub fn refuse_other_tasks(self, refuse: bool) -> Self {
        Self { refuses_other_tasks: refuse, ..self }
    }

    /// Joins a prompt and its completion as given, even for a chat model. Unlike
    /// [`chat(false)`](Self::chat), it leaves conversations and Alpaca's rows their template.
    pub fn join_pairs(self, join: bool) -> Self {
        Self { joins_pairs: join, ..self }
    }

    /// A classifier's labels. One of them that usually marks a missing label, such as -1, then
    /// does not make a [bad row](Self::skip_bad_rows). For a tagger, they name tags that are numbers.
    pub fn labels(self, labels: Labels) -> Self {
        Self { labels: Some(labels), ..self }
    }

    /// What the labels stand for, if not what the [labels](Self::labels) say. With several labels to
    /// a text, an empty cell of CSV then means that it has none of them.
    pub fn problem_type(self, problem_type: ProblemType) -> Self {
        Self { problem_type: Some(problem_type), ..self }
    }

    pub(super) fn problem(&self) -> Option<ProblemType> {
        self.problem_type.or(self.labels.as_ref().map(Labels::problem_type))
    }

    /// Reads texts to predict on: every row, without its label.
    pub fn unlabelled(self, unlabelled: bool) -> Self {
        Self { is_unlabelled: unlabelled, ..self }
    }

    /// For a file on the hub.
    pub fn hub(self, options: HubOptions) -> Self {
        Self { hub: options, ..self }
    }

    /// What a row gets from the adapter's format, if it has none of its own.
    pub(super) fn remembered(&self) -> Preamble {
        let mut preamble = self.earlier.as_ref().map(|it| it.preamble.clone()).unwrap_or_default();
        let ignores = |names: &[&str]| names.iter().any(|name| is_among(name, &self.named.ignored));
        if ignores(&SYSTEM) {
            preamble.instructions.clear();
        }
        if ignores(&TOOLS) || self.tools.is_some() {
            preamble.tools.clear();
        }
        if ignores(&["chat_template_kwargs"]) {
            preamble.variables.clear();
        }
        preamble
    }

    pub(super) fn text_encoding(&self) -> Result<&'static Encoding> {
        let Some(name) = &self.encoding else { return Ok(UTF_8) };
        Encoding::for_label_no_replacement(name.as_bytes()).ok_or_else(|| {
            error!(
                Config,
                "there is no encoding `{name}`; write it as browsers do, such as windows-1252, iso-8859-2, macintosh, shift_jis, gbk or utf-16le"
            )
        })
    }

    /// Whether one of `names` is this column, and it is not to be ignored.
    pub(super) fn sees(&self, column: &str, names: &[&str]) -> bool {
        is_among(column, names) && !is_among(column, &self.named.ignored)
    }

    pub(super) fn names_columns(&self) -> bool {
        self.names_a_pair()
            || self.named.text.is_some()
            || self.named.text_pair.is_some()
            || self.named.messages.is_some()
    }

    pub(super) fn names_a_pair(&self) -> bool {
        self.named.prompt.is_some()
            || self.named.completion.is_some()
            || self.prompt_template.is_some()
    }

    pub(super) fn is_for_language_models(&self) -> bool {
        self.names_a_pair()
            || self.named.messages.is_some()
            || self.chat.is_some()
            || self.chat_template.is_some()
    }

    pub(super) fn check_has_no_labels(&self) -> Result<()> {
        ensure!(self.named.label.is_none(), Config, "labels are for the task `classify`, or `kto`");
        Ok(())
    }

    /// For the data of a `model` that writes no text.
    pub(super) fn check_has_no_prompts(&self, model: &str) -> Result<()> {
        ensure!(
            !self.is_for_language_models(),
            Config,
            "{model} has no prompts, completions or chats; name a text column instead"
        );
        Ok(())
    }

    /// For a language model.
    pub(super) fn validate(&self) -> Result<()> {
        ensure!(
            self.named.text_pair.is_none(),
            Config,
            "pairs of texts are for the task `classify`"
        );
        let forms = [self.named.text.is_some(), self.names_a_pair(), self.named.messages.is_some()];
        ensure!(
            forms.into_iter().filter(|&named| named).count() <= 1,
            Config,
            "name a text column, or a prompt and a completion, or a column of messages, not several of these"
        );
        ensure!(
            self.named.prompt.is_none() || self.prompt_template.is_none(),
            Config,
            "give a prompt column or a prompt template, not both"
        );
        let template = self.prompt_template.as_deref().map(Template::parse).transpose()?;
        let mut prompts =
            template.iter().flat_map(Template::fields).chain(self.named.prompt.as_deref());
        ensure!(
            !prompts
                .any(|name| same(name, self.named.completion.as_deref().unwrap_or("completion"))),
            Config,
            "the prompt and the completion cannot be the same column"
        );
        Ok(())
    }
}
