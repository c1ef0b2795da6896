//! The text of one answer, while its tokens come.

use crate::Tokenizer;
use crate::checkpoint::TextStream;
use crate::error::Result;
use crate::prompt::{Prompt, harmony};

/// Why generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Stop {
    /// The model ended its text, or its turn in a chat.
    EndOfText,
    /// [`GenerateConfig::max_tokens`](super::GenerateConfig::max_tokens) was reached.
    MaxTokens,
    /// The model's context has no room for more.
    ContextFull,
    /// The model wrote one of the [stop strings](super::GenerateConfig::stop_strings).
    StopString,
}

/// What the model added to a prompt.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Generated {
    /// The new text, without the prompt and without any stop string.
    pub text: String,
    /// The new tokens, without the end-of-text token.
    pub ids: Vec<u32>,
    /// Why there is no more.
    pub stop: Stop,
    /// The token that ended it, if one did.
    pub(crate) end: Option<u32>,
}

pub(super) struct Answer<'a> {
    decoder: TextStream<'a>,
    text: String,
    /// The same with its special tokens, if the text is made from these.
    spelled: Option<String>,
    lead: &'a str,
    /// The texts that end it.
    ends: Vec<(&'a str, Stop)>,
}

impl<'a> Answer<'a> {
    /// `read` are the tokens before it.
    pub fn new(
        tokenizer: &'a Tokenizer,
        read: &[u32],
        prompt: &'a Prompt,
        stop_strings: &'a [String],
    ) -> Result<Self> {
        let ends = prompt.ends.iter().map(|end| (end.as_str(), Stop::EndOfText));
        let ends = ends.chain(stop_strings.iter().map(|end| (end.as_str(), Stop::StopString)));
        let decoder = TextStream::after(tokenizer, read, !prompt.has_channels)?;
        let spelled = prompt.has_channels.then(String::new);
        Ok(Self { decoder, text: String::new(), spelled, lead: &prompt.lead, ends: ends.collect() })
    }

    /// Says why the answer ends, if this token completes one of its ends.
    pub fn push(&mut self, id: u32) -> Result<Option<Stop>> {
        let piece = self.decoder.push(id)?;
        self.add(&piece, false);
        let has_answered = self.spelled.as_deref().is_some_and(harmony::has_answered);
        Ok(self.so_far().1.or(has_answered.then_some(Stop::EndOfText)))
    }

    fn add(&mut self, piece: &str, is_last: bool) {
        match &mut self.spelled {
            Some(spelled) => {
                *spelled += piece;
                self.text = harmony::shown(spelled, is_last);
            }
            None => self.text += piece,
        }
    }

    /// The text after the lead and before the first end, and which end that is.
    fn so_far(&self) -> (&str, Option<Stop>) {
        let Self { text, lead, ends, .. } = self;
        let text =
            if lead.starts_with(text) { "" } else { text.strip_prefix(lead).unwrap_or(text) };
        let found = ends.iter().filter_map(|&(end, stop)| Some((text.find(end)?, stop)));
        found.min_by_key(|&(at, _)| at).map_or((text, None), |(at, stop)| (&text[..at], Some(stop)))
    }

    /// The text without what later tokens may make into an end.
    pub fn settled(&self) -> &str {
        let text = self.so_far().0;
        let may_end = |&at: &usize| self.ends.iter().any(|(end, _)| end.starts_with(&text[at..]));
        &text[..text.char_indices().map(|(at, _)| at).find(may_end).unwrap_or(text.len())]
    }

    pub fn finish(mut self, (ids, end): (Vec<u32>, Option<u32>), stop: Stop) -> Result<Generated> {
        let rest = self.decoder.flush()?;
        self.add(&rest, stop == Stop::EndOfText);
        let (text, found) = self.so_far();
        Ok(Generated { text: text.into(), ids, stop: found.unwrap_or(stop), end })
    }
}
