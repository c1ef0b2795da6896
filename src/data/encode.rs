//! Turns one record into an example.

use std::sync::OnceLock;

use super::forms::Record;
use super::{Example, ReadOptions};
use crate::Tokenizer;
use crate::error::{Error, Result, ensure};
use crate::prompt::{
    ChatTemplate, Conversation, Oddity, PromptFormat, Renderer, Template, Wording, alpaca,
};

pub(super) struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    options: &'a ReadOptions,
    wording: Option<Wording>,
    /// Whether prompts and completions become turns.
    wraps: bool,
    /// Made at the first conversation, so that other data never needs a template.
    renderer: OnceLock<Result<Renderer>>,
}

/// An example at its full length, or well beyond the maximum.
pub(super) struct Encoded {
    pub example: Example,
    /// Whether all that it learns is where to stop.
    pub is_mute: bool,
    pub oddities: Vec<Oddity>,
}

impl<'a> Encoder<'a> {
    pub fn new(
        tokenizer: &'a Tokenizer,
        options: &'a ReadOptions,
        wording: Option<Wording>,
    ) -> Result<Self> {
        let mut encoder =
            Self { tokenizer, options, wording, wraps: false, renderer: OnceLock::new() };
        let earlier = options
            .earlier
            .as_ref()
            .filter(|format| Some(&format.wording) == encoder.wording.as_ref());
        encoder.wraps = match options.chat.or(earlier.map(|format| format.chat.is_some())) {
            Some(chosen) => chosen,
            None => encoder.wording == Some(Wording::Alpaca) && encoder.template()?.is_some(),
        };
        Ok(encoder)
    }

    fn template(&self) -> Result<Option<ChatTemplate>> {
        let ReadOptions { chat_template, earlier, .. } = self.options;
        let chosen = chat_template.clone().or_else(|| earlier.as_ref()?.chat.clone());
        chosen.map_or_else(|| ChatTemplate::of(self.tokenizer), |chosen| Ok(Some(chosen)))
    }

    /// The format of the records so far.
    pub fn format(self) -> Option<PromptFormat> {
        let chat = self.renderer.into_inner().and_then(Result::ok).map(Renderer::into_template);
        let wording = match self.wording? {
            Wording::AsGiven if chat.is_some() && !self.wraps => Wording::Messages,
            wording => wording,
        };
        Some(PromptFormat { wording, chat })
    }

    pub fn encode(&self, record: &Record) -> Result<Encoded> {
        let plain = |example| Ok(Encoded { example, is_mute: false, oddities: Vec::new() });
        match record {
            Record::Tokens(example) => plain(example.clone()),
            Record::Text(text) if text.trim().is_empty() => plain(Example::new(Vec::new())),
            Record::Text(text) => plain(Example::new(self.with_end(text)?)),
            Record::Pair { prompt, completion } => self.pair("", prompt, completion),
            Record::Instruction { system, instruction, input, output } if self.wraps => {
                self.pair(system, &alpaca::message(instruction, input), output)
            }
            Record::Instruction { system, instruction, input, output } => {
                self.pair("", &alpaca::prompt(system, instruction, input), output)
            }
            Record::Chat(conversation) => self.chat(conversation),
        }
    }

    fn pair(&self, system: &str, prompt: &str, completion: &str) -> Result<Encoded> {
        if self.wraps {
            return self.chat(&Conversation::exchange(system, prompt, Some(completion)));
        }
        // A token that spans the seam holds part of the completion, so it is learned.
        let ids = self.with_end(&format!("{prompt}{completion}"))?;
        let (is_templated, is_unasked) =
            (matches!(self.wording, Some(Wording::Template(_))), prompt.trim().is_empty());
        let prompt = self.tokenizer.encode_start(if is_templated {
            Template::unlearned(prompt)
        } else {
            prompt
        })?;
        let shared = prompt.iter().zip(&ids).take_while(|(a, b)| a == b).count();
        let is_mute = completion.trim().is_empty();
        let oddities =
            Oddity::those([(Oddity::EmptyReply, is_mute), (Oddity::EmptyPrompt, is_unasked)]);
        Ok(Encoded { example: Example::learning(ids, |at| at >= shared), is_mute, oddities })
    }

    fn chat(&self, conversation: &Conversation) -> Result<Encoded> {
        ensure!(
            self.options.chat != Some(false),
            Config,
            "conversations need a chat template, but chats are turned off"
        );
        let renderer = self.renderer.get_or_init(|| {
            Renderer::new(
                self.template()?.ok_or_else(|| ChatTemplate::missing(self.tokenizer))?,
                self.tokenizer,
            )
        });
        let renderer =
            renderer.as_ref().map_err(|fault| Error::new(fault.kind(), fault.to_string()))?;
        let rendered = renderer.with_replies(conversation)?;
        let (ids, offsets) = self.tokenizer.locate_start(&rendered.text)?;
        let is_learned = |at: usize| {
            let (start, end) = offsets[at];
            let next = rendered.replies.partition_point(|reply| reply.end <= start);
            rendered.replies.get(next).is_some_and(|reply| reply.start < end)
        };
        let example = Example::learning(ids, is_learned);
        Ok(Encoded { example, is_mute: conversation.is_mute(), oddities: rendered.oddities })
    }

    /// The ids of `text` and one end-of-text token, whether or not the text spells it out.
    fn with_end(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.tokenizer.encode_start(text)?;
        let end = self.tokenizer.end_token()?;
        if ids.last() != Some(&end) {
            ids.push(end);
        }
        Ok(ids)
    }
}
