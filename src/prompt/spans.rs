//! Finds a reply in a rendered conversation.
//!
//! Most templates do not say where a reply is. It starts where the generation prompt would end, so
//! we render the few messages before it with that prompt, and look for the same ending in the whole
//! text. The work for a reply thus does not grow with the conversation.

use std::ops::Range;

use minijinja::Value;

use super::Conversation;
use super::conversation::{called, is_instruction};
use super::marks::{Mark, Marked, THINK_END, Traced};
use super::render::Scope;
use crate::error::Result;

/// The larger Gemma 4 models are asked with this, but their template shows no reply after it.
pub(super) const NO_THOUGHT: &str = "<|channel>thought\n<channel|>";

/// A conversation with marks in its messages, ready to render.
pub(super) struct Spans<'a> {
    pub conversation: &'a Conversation,
    pub marked: &'a Marked,
    pub scope: &'a Scope,
    /// Those of `marked`, as the template takes them.
    pub messages: Vec<Value>,
    pub ends: &'a [String],
    /// For each message, the last of the user's before it.
    pub requests: Vec<Option<usize>>,
}

impl Spans<'_> {
    pub fn render(&self, messages: Vec<Value>, asks: bool) -> Result<Traced> {
        Ok(self.marked.trace(&self.scope.render(messages, asks)?))
    }

    /// What a template needs before a reply: the system message, the request, and the last call
    /// with its results.
    fn context(&self, index: usize) -> Vec<Value> {
        let messages = &self.conversation.messages[..index];
        let opening = messages.iter().take(2).take_while(|message| is_instruction(message)).count();
        let after = self.requests[index].map_or(opening, |request| request + 1);
        let last = (after..index).rfind(|&at| messages[at]["role"] == "assistant").unwrap_or(after);
        let kept = (0..opening).chain(self.requests[index]).chain(last..index);
        kept.map(|at| self.messages[at].clone()).collect()
    }

    /// Whether the generation prompt for the reply at `index` ends in `text`.
    pub fn is_asked_with(&self, index: usize, text: &str) -> bool {
        self.render(self.context(index), true).is_ok_and(|asking| asking.text.ends_with(text))
    }

    /// The bytes in `whole` of the reply at `index`, with its end of turn. `from` is where an
    /// earlier reply starts, or 0.
    pub fn find(&self, index: usize, whole: &Traced, from: usize) -> Option<Range<usize>> {
        let (text, own) = (&whole.text, self.marked.pieces_of(index));
        let is_own = |mark: &&Mark| own.contains(&mark.piece);
        let mut context = self.context(index);
        let mut asking = self.render(context.clone(), true).ok();
        if let Some(asking) = asking.as_mut().filter(|_| !text.contains(NO_THOUGHT)) {
            asking.text.truncate(asking.text.trim_end_matches(NO_THOUGHT).len());
        }
        // The marks up to those of a later message. A template may move the system message there.
        let later = whole.marks_in(from..text.len());
        let near = &later[..later.iter().take_while(|mark| mark.piece < own.end).count()];

        // What follows the last message before the reply: in the prompt, and in the whole text.
        let tails = asking.as_ref().and_then(|asking| match asking.marks.last() {
            Some(last) => {
                let is_same = |mark: &&Mark| (mark.piece, mark.is_end) == (last.piece, last.is_end);
                Some((&asking.text[last.at..], near.iter().rfind(is_same)?.at))
            }
            None => Some((&asking.text, 0)),
        });
        let first = near.iter().find(is_own);
        let follows_a_mark = index == 0 || !self.marked.pieces_of(index - 1).is_empty();
        let start = match (tails, first) {
            (Some((tail, at)), _) if text[at..].starts_with(tail) => at + tail.len(),
            (_, Some(first)) if !self.marked.pieces[first.piece].is_reasoning => first.at,
            (Some((tail, at)), _) if follows_a_mark => at + header_len(tail, &text[at..]),
            _ => return None,
        };

        let is_all = context.len() == index && index + 1 == self.messages.len();
        context.push(self.messages[index].clone());
        let alone = if is_all {
            Some(text.clone())
        } else {
            self.render(context, false).ok().map(|alone| alone.text)
        };
        let turn = asking.zip(alone).and_then(|(asking, alone)| {
            let turn = alone.strip_prefix(&asking.text)?;
            let calls = self.after_calls(index, turn, 0)?;
            let ends = self.ends.iter().filter_map(|end| Some(turn.rfind(end)? + end.len()));
            let len = ends.max().filter(|&len| len > calls).unwrap_or(turn.trim_end().len());
            text[start..].starts_with(&turn[..len]).then_some(len)
        });
        let said = near.iter().rfind(is_own).map_or(start, |mark| mark.at.max(start));
        if let Some(len) = turn.filter(|len| start + len >= said) {
            return Some(start..start + len);
        }

        // The template writes it otherwise once more has been said, as Qwen3's does.
        let limit = later.get(near.len()).map_or(text.len(), |mark| mark.at);
        let said = said.max(self.after_calls(index, text.get(..limit)?, start).unwrap_or(start));
        let rest = text.get(said..limit)?;
        let ends = self.ends.iter().filter_map(|end| Some(rest.find(end)? + end.len()));
        Some(start..said + ends.min()?)
    }

    /// Where in `text`, from `start` on, the name of a message's last call ends.
    pub fn after_calls(&self, index: usize, text: &str, start: usize) -> Option<usize> {
        called(&self.conversation.messages[index])
            .try_fold(start, |at, name| Some(at + text.get(at..)?.find(name)? + name.len()))
    }
}

/// How much of `text` is still the generation prompt, which goes on otherwise, as with `<think>`.
fn header_len(prompt: &str, text: &str) -> usize {
    let shared = prompt.chars().zip(text.chars()).take_while(|(a, b)| a == b);
    let shared = &text[..shared.map(|(a, _)| a.len_utf8()).sum()];
    // Two tags may begin alike.
    let len = shared.rfind('<').filter(|&at| !shared[at..].contains('>')).unwrap_or(shared.len());
    len + if text[len..].starts_with(THINK_END) { THINK_END.len() } else { 0 }
}
