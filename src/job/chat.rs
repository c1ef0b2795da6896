//! A conversation with a tuned model, turn by turn.

use serde_json::Value;

use super::builder::{note, warning};
use super::tuned::Tuned;
use crate::error::{Result, ensure};
use crate::generate::{self, GenerateConfig, Generated};
use crate::prompt::conversation::message;
use crate::prompt::{ChatTemplate, Prompt, PromptFormat, Request, harmony};
use crate::wording::counted;

/// What [`Tuned::chat`] gives: a conversation, in which each reply follows the turns before it.
///
/// ```no_run
/// use candle_tune::generate::GenerateConfig;
/// use candle_tune::job::Job;
/// use candle_tune::prompt::Request;
///
/// let tuned = Job::new().adapter("out").open()?;
/// let mut chat = tuned.chat(Request::new())?;
/// for text in ["Two teas, please.", "Make that three."] {
///     chat.ask(text, &GenerateConfig::new(), |piece| Ok(print!("{piece}")))?;
/// }
/// # Ok::<(), candle_tune::Error>(())
/// ```
#[derive(Debug)]
pub struct Chat<'a> {
    tuned: &'a Tuned,
    format: PromptFormat,
    /// What each turn is asked with.
    request: Request,
    messages: Vec<Value>,
}

impl Tuned {
    /// Begins a conversation with the system message, tools and fields of `request`, or else with
    /// those from training. A model that was not trained on chats answers each message on its own.
    pub fn chat(&self, request: Request) -> Result<Chat<'_>> {
        let (settings, is_tuned) = (&self.sources.settings, self.sources.prompt_format.is_some());
        let is_open = !is_tuned && !settings.no_chat;
        let format =
            self.format(&request, is_open && ChatTemplate::of(&self.tokenizer)?.is_some())?;
        if format.chat_template().is_none() {
            let why = if is_tuned { "was not trained on chats" } else { "has no chat template" };
            let why = if settings.no_chat { "is asked without a chat template" } else { why };
            note!(settings.job, "the model {why}, so it answers each message on its own");
        }
        // What is wrong with the request shows before anything is typed.
        format.prompt(&self.tokenizer, &request.clone().text("Hello"))?;
        Ok(Chat { tuned: self, format, request, messages: Vec::new() })
    }
}

impl Chat<'_> {
    /// Replies to the user's message, and hands `on_text` the reply piece by piece. After an error,
    /// the conversation is as it was.
    pub fn ask(
        &mut self,
        text: &str,
        config: &GenerateConfig,
        on_text: impl FnMut(&str) -> Result<()>,
    ) -> Result<Generated> {
        if self.format.chat_template().is_none() {
            let request = self.request.clone().text(self.format.ended(text));
            let prompt = self.format.prompt(&self.tuned.tokenizer, &request)?;
            return self.stream(&prompt, config, on_text);
        }
        let text = self.format.word(&self.request.clone().text(self.format.ended(text)))?;
        self.reply(vec![message("user", &text)], config, on_text)
    }

    /// Gives the model the result of each tool call in its last reply, and lets it go on.
    pub fn answer_calls(
        &mut self,
        results: impl IntoIterator<Item = impl AsRef<str>>,
        config: &GenerateConfig,
        on_text: impl FnMut(&str) -> Result<()>,
    ) -> Result<Generated> {
        ensure!(!self.messages.is_empty(), Config, "there is no reply yet, so no tool was called");
        let results = results.into_iter().map(|result| message("tool", result.as_ref()));
        self.reply(results.collect(), config, on_text)
    }

    /// Forgets all turns. The system message and the tools stay.
    pub fn clear(&mut self) {
        self.messages.clear();
    }

    fn reply(
        &mut self,
        new: Vec<Value>,
        config: &GenerateConfig,
        on_text: impl FnMut(&str) -> Result<()>,
    ) -> Result<Generated> {
        let mut messages = [self.messages.clone(), new].concat();
        let (forgotten, prompt) = self.fitted(&messages)?;
        if forgotten > 0 {
            warning!(
                self.tuned.sources.settings.job,
                "the conversation has outgrown the model's context, so it forgets the oldest {}",
                counted(forgotten, "message")
            );
        }
        let generated = self.stream(&prompt, config, on_text)?;
        messages.push(match prompt.has_channels {
            true => harmony::as_message(&generated.text),
            false => message("assistant", &generated.text),
        });
        self.messages = messages.split_off(forgotten);
        Ok(generated)
    }

    /// The prompt of as many of the latest turns as leave a quarter of the context for the reply,
    /// and the number of messages before them.
    fn fitted(&self, messages: &[Value]) -> Result<(usize, Prompt)> {
        let context = self.tuned.sources.checkpoint.context_length()?.unwrap_or(usize::MAX);
        let mut start = 0;
        loop {
            let prompt =
                self.format.after(&self.tuned.tokenizer, &self.request, &messages[start..])?;
            match (start + 1..messages.len()).find(|&at| messages[at]["role"] == "user") {
                Some(next) if prompt.ids().len() > context - context / 4 => start = next,
                _ => return Ok((start, prompt)),
            }
        }
    }

    fn stream(
        &self,
        prompt: &Prompt,
        config: &GenerateConfig,
        on_text: impl FnMut(&str) -> Result<()>,
    ) -> Result<Generated> {
        let Tuned { tokenizer, .. } = self.tuned;
        generate::stream(self.tuned.language_model()?, tokenizer, prompt, config, on_text)
    }
}
