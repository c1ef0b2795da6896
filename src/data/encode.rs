//! Turns one record into examples.

use std::ops::{ControlFlow, Range};
use std::sync::OnceLock;

use super::forms::Record;
use super::{Example, Provenance, ReadOptions, document};
use crate::Tokenizer;
use crate::error::{Error, Result, ensure, error};
use crate::prompt::conversation::content;
use crate::prompt::{
    Asker, ChatTemplate, Conversation, Preamble, Prompt, PromptFormat, Request, Template,
    TrainingText, Turns, Wording, alpaca,
};

pub(super) struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    options: &'a ReadOptions,
    wording: Option<Wording>,
    remembered: Preamble,
    /// Whether prompts and completions become turns.
    pub wraps: bool,
    /// Whether they do not only because the first prompt is in the chat template already.
    is_rendered: bool,
    /// Made when it is first needed, so that other data never needs a template.
    turns: OnceLock<Result<Turns>>,
    has_chats: OnceLock<()>,
    /// The spellings of the tokens that start and end a text.
    delimiters: OnceLock<Vec<String>>,
}

/// What came of a row.
#[derive(Default)]
pub(super) struct Encoded {
    /// Each at its full length, or well beyond the limit.
    pub examples: Vec<Example>,
    /// Whether they are the windows of one text.
    pub are_windows: bool,
    /// Whether they are two replies to compare, which are of no use unless both remain and differ.
    pub is_a_pair: bool,
    /// The column that marks it as not to be learned.
    pub excluded_by: Option<String>,
    /// Whether all that it learns is where to stop.
    pub is_mute: bool,
    pub has_empty_reply: bool,
    pub has_empty_prompt: bool,
    /// Whether it got some of what the adapter's format remembers.
    pub is_completed: bool,
    /// What the format may remember of it.
    pub own: PromptFormat,
}

impl Encoded {
    fn of(example: Example) -> Self {
        Self { examples: vec![example], ..Self::default() }
    }
}

impl<'a> Encoder<'a> {
    /// It joins prompts and completions as given.
    pub fn new(
        tokenizer: &'a Tokenizer,
        options: &'a ReadOptions,
        wording: Option<Wording>,
    ) -> Self {
        let (turns, has_chats, delimiters) = Default::default();
        Self {
            tokenizer,
            options,
            wording,
            remembered: options.remembered(),
            wraps: false,
            is_rendered: false,
            turns,
            has_chats,
            delimiters,
        }
    }

    /// Decides whether prompts and completions become turns. `prompt` is the file's first.
    pub fn choose(mut self, prompt: Option<&str>) -> Result<Self> {
        let ReadOptions { chat, earlier, joins_pairs, .. } = self.options;
        let alike =
            earlier.as_ref().filter(|format| Some(&format.wording) == self.wording.as_ref());
        let was_a_chat = earlier.as_ref().is_some_and(|format| format.chat.is_some());
        self.wraps = match (chat, alike, &self.wording) {
            (Some(chosen), ..) => return Ok(Self { wraps: *chosen, ..self }),
            (_, Some(format), _) => format.chat.is_some(),
            (.., Some(Wording::Alpaca)) => self.template()?.is_some(),
            (.., Some(Wording::AsGiven)) if !joins_pairs && prompt.is_some() => {
                was_a_chat
                    || self.is_for_a_chat_model().map_err(|fault| {
                        error!(
                            Config,
                            "{fault}. Choose another template (`.chat_template(..)`), or join prompts and completions as given (`.chat(false)`)"
                        )
                    })?
            }
            _ => false,
        };
        if let Some(prompt) = prompt.filter(|_| self.wraps) {
            self.is_rendered = self.turns()?.has_rendered(prompt);
            self.wraps = !self.is_rendered;
        }
        Ok(self)
    }

    /// Some base models come with a template too, but they do not stop where it ends a turn.
    fn is_for_a_chat_model(&self) -> Result<bool> {
        Ok(self.template()?.is_some() && self.turns()?.suits(self.tokenizer)?)
    }

    fn template(&self) -> Result<Option<ChatTemplate>> {
        let ReadOptions { chat_template, earlier, .. } = self.options;
        let chosen = chat_template.clone().or_else(|| earlier.as_ref()?.chat.clone());
        chosen.map_or_else(|| ChatTemplate::of(self.tokenizer), |chosen| Ok(Some(chosen)))
    }

    fn turns(&self) -> Result<&Turns> {
        let turns = self.turns.get_or_init(|| {
            let template = self.template()?.ok_or_else(|| ChatTemplate::missing(self.tokenizer))?;
            Turns::new(template, self.tokenizer)
        });
        turns.as_ref().map_err(|fault| Error::new(fault.kind(), fault.to_string()))
    }

    /// That of the records so far, which have `shared` in common.
    pub fn provenance(&self, shared: PromptFormat) -> Result<Provenance> {
        let turns = self.has_chats.get().map(|()| self.turns()).transpose()?;
        let format = self.wording.clone().map(|wording| PromptFormat {
            wording: match wording {
                Wording::AsGiven if turns.is_some() && !self.wraps => Wording::Messages,
                wording => wording,
            },
            chat: turns.map(|turns| turns.template().clone()),
            ..shared
        });
        let Some(turns) = turns else { return Ok(Provenance { format, ..Provenance::default() }) };
        let (template_tokens, mut foreign_tokens) =
            (turns.token_ids().collect::<Vec<_>>(), Vec::new());
        if !turns.suits(self.tokenizer)? {
            let mut own = self.tokenizer.stop_tokens()?;
            own.extend(
                self.tokenizer.start_token().into_iter().chain(self.tokenizer.end_token().ok()),
            );
            foreign_tokens.extend(template_tokens.iter().filter(|id| !own.contains(id)));
        }
        Ok(Provenance { format, template_tokens, foreign_tokens })
    }

    pub fn encode(&self, record: &Record) -> Result<Encoded> {
        match record {
            Record::Excluded(column) => {
                Ok(Encoded { excluded_by: Some(column.clone()), ..Encoded::default() })
            }
            Record::Tokens(example) => Ok(Encoded::of(example.clone())),
            Record::Text(text) if text.trim().is_empty() => Ok(Encoded::default()),
            Record::Text(text) if self.tokenizer.cuts() => {
                Ok(Encoded::of(Example::new(self.with_end(text)?)))
            }
            Record::Text(text) => self.windows(text),
            Record::Pair { prompt, completion } => self.pair(prompt, completion),
            Record::Chat(conversation) => self.chat(conversation),
        }
    }

    fn windows(&self, text: &str) -> Result<Encoded> {
        let end = self.tokenizer.end_token()?;
        let examples = if text.len() <= document::PIECE {
            let mut ids = self.tokenizer.encode(text)?;
            ids.extend(Some(end).filter(|end| ids.last() != Some(end)));
            document::split(&ids, self.tokenizer)
        } else {
            document::windows(text.as_bytes(), Some(end), self.tokenizer)?
        };
        Ok(Encoded { examples, are_windows: true, ..Encoded::default() })
    }

    /// The same for a reply whose log-probability is compared. As in TRL, that includes what the
    /// chat template puts after the last end of a turn.
    pub fn encode_to_the_end(&self, record: &Record) -> Result<Encoded> {
        let mut encoded = self.encode(record)?;
        if let (Record::Chat(chat), Some(last)) = (record, encoded.examples.last_mut())
            && chat.learned.last().is_some_and(|&index| index + 1 == chat.messages.len())
        {
            *last = last.to_the_end();
        }
        Ok(encoded)
    }

    /// A record's prompt as generation words it, and as an example with nothing but an end to learn.
    pub fn ask(&self, record: Record) -> Result<(Prompt, Encoded)> {
        let (prompt, encoded) = match record {
            Record::Chat(mut conversation) => {
                conversation.messages.pop_if(|last| last["role"] == "assistant");
                let (conversation, encoded) = self.completed_chat(&conversation)?;
                (self.turns()?.ask(self.tokenizer, &conversation)?, encoded)
            }
            Record::Pair { prompt, .. } => {
                let (text, encoded) = self.completed_prompt(&prompt)?;
                let (format, request) = (PromptFormat::new(), &Request::new());
                let asker = Asker { format, tokenizer: self.tokenizer, request };
                (asker.worded(&text, self.wording.clone())?, encoded)
            }
            _ => return Err(error!(Data, "prompts have to be texts or conversations")),
        };
        let example = Example::completion(prompt.ids(), &[self.tokenizer.end_token()?]);
        Ok((prompt, Encoded { examples: vec![example], ..encoded }))
    }

    /// With what the adapter's format remembers, and what is known of its row so far.
    fn completed_prompt(&self, prompt: &str) -> Result<(String, Encoded)> {
        ensure!(
            !self.is_rendered || self.turns()?.has_rendered(prompt),
            Data,
            "the first prompt is in the chat template already, but this one is not; give each kind a file of its own, \
             or join all as given (`.chat(false)`)"
        );
        ensure!(
            self.options.tools.as_ref().is_none_or(Vec::is_empty),
            Config,
            "tools need a chat, but the prompts and completions are joined as given; give `.chat(true)`"
        );
        let (mut own, mut completed) = (PromptFormat::new(), None);
        if self.wording == Some(Wording::Alpaca) {
            let (system, remembered) = (alpaca::system(prompt), self.remembered.system());
            let remembered = remembered.filter(|_| system.is_empty());
            own.preamble = own.preamble.with_system(remembered.unwrap_or(system));
            completed = remembered.map(|system| alpaca::with_system(system, prompt));
        } else if self.wording == Some(Wording::AsGiven) {
            own.ending = ending(prompt);
        }
        let (is_completed, prompt) = (completed.is_some(), completed.unwrap_or(prompt.into()));
        let has_empty_prompt = prompt.trim().is_empty();
        Ok((prompt, Encoded { has_empty_prompt, is_completed, own, ..Encoded::default() }))
    }

    fn pair(&self, prompt: &str, completion: &str) -> Result<Encoded> {
        let (prompt, encoded) = self.completed_prompt(prompt)?;
        let prompt = &*prompt;
        self.check_ends_once(prompt, completion)?;
        // A token that spans the seam holds part of the completion, so it is learned.
        let ids = self.with_end(&format!("{prompt}{completion}"))?;
        let is_templated = matches!(self.wording, Some(Wording::Template(_)));
        let asked = self.tokenizer.encode_start(if is_templated {
            Template::unlearned(prompt)
        } else {
            prompt
        })?;
        let shared = asked.iter().zip(&ids).take_while(|(a, b)| a == b).count();
        let is_mute = completion.trim().is_empty();
        let examples = vec![Example::learning(ids, |at| at >= shared)];
        Ok(Encoded { examples, is_mute, has_empty_reply: is_mute, ..encoded })
    }

    /// Refuses a completion that would teach the model to stop in its middle. One that was rendered
    /// beforehand, as its prompt's start shows, may hold several turns.
    fn check_ends_once(&self, prompt: &str, completion: &str) -> Result<()> {
        let delimiters =
            self.delimiters.get_or_init(|| self.tokenizer.text_delimiters().unwrap_or_default());
        let mut body = completion.trim_end();
        while let Some(rest) = delimiters.iter().find_map(|end| body.strip_suffix(end)) {
            body = rest.trim_end();
        }
        let Some(delimiter) = delimiters.iter().find(|delimiter| body.contains(*delimiter)) else {
            return Ok(());
        };
        let opening = self.tokenizer.through_first_marker(prompt.trim_start())?.unwrap_or_default();
        let is_rendered =
            self.tokenizer.markers_in(opening)?.iter().any(|(marker, _)| marker == opening)
                || self.turns().is_ok_and(|turns| turns.has_rendered(prompt));
        ensure!(
            is_rendered,
            Data,
            "the completion spells out `{delimiter}` before its end, so the model would learn to stop there. \
             Remove it, or leave such rows out (`.skip_bad_rows(true)`)"
        );
        Ok(())
    }

    /// As [`completed_prompt`](Self::completed_prompt), for a conversation.
    fn completed_chat(&self, conversation: &Conversation) -> Result<(Conversation, Encoded)> {
        ensure!(
            self.options.chat != Some(false),
            Config,
            "conversations need a chat template, but chats are turned off"
        );
        let (mut conversation, given) = (conversation.clone(), Preamble::of(conversation));
        self.remembered.complete(&mut conversation);
        let is_completed = Preamble::of(&conversation) != given;
        if let Some(tools) = self.options.tools.as_ref().filter(|_| given.tools.is_empty()) {
            conversation.tools.clone_from(tools);
        }
        let mut own = PromptFormat { preamble: Preamble::of(&conversation), ..Default::default() };
        if !matches!(self.wording, Some(Wording::Alpaca | Wording::Template(_))) {
            let last = conversation.messages.iter().rfind(|message| message["role"] == "user");
            own.ending = ending(last.map_or("", content));
        }
        self.has_chats.get_or_init(|| ());
        let has_empty_prompt = conversation.has_empty_request();
        Ok((conversation, Encoded { has_empty_prompt, is_completed, own, ..Encoded::default() }))
    }

    fn chat(&self, conversation: &Conversation) -> Result<Encoded> {
        let (conversation, encoded) = self.completed_chat(conversation)?;
        let (turns, mut examples) = (self.turns()?, Vec::new());
        let limit = self.tokenizer.limit();
        let is_hopeless = |text: &str| {
            Ok(!self.tokenizer.cuts() && self.tokenizer.locate_start(text)?.0.len() > limit)
        };
        turns.training_texts(
            &conversation,
            is_hopeless,
            |TrainingText { text, replies, excluded }| {
                let (ids, offsets) = self.tokenizer.locate_start(&text)?;
                let touches = |ranges: &[Range<usize>], (start, end): (usize, usize)| {
                    let next = ranges.partition_point(|range| range.end <= start);
                    ranges.get(next).is_some_and(|range| range.start < end)
                };
                let example = Example::learning(ids, |at| {
                    touches(&replies, offsets[at]) && !touches(&excluded, offsets[at])
                });
                // The later ones have longer prompts still.
                let is_beyond = example.ids().len() > limit
                    && (!self.tokenizer.cuts()
                        || example.targets().next().is_none_or(|(at, _)| at + 1 >= limit));
                examples.push(example);
                Ok(if is_beyond { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
            },
        )?;
        Ok(Encoded {
            examples,
            is_mute: conversation.empty_replies().all(|is_empty| is_empty),
            has_empty_reply: conversation.empty_replies().any(|is_empty| is_empty),
            ..encoded
        })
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

/// The white space in which a prompt ends.
fn ending(prompt: &str) -> String {
    prompt[prompt.trim_end().len()..].into()
}
