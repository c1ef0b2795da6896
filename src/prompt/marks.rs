//! Shows where a chat template puts each message.
//!
//! Every piece of a message's text gets a numbered mark at both ends. The marks come out of the
//! template wherever the piece does, in any script, and are missing where it was left out.

use std::ops::Range;

use serde_json::Value;

use super::Conversation;
use super::conversation::{REASONING, content, reasoning};

/// A mark is this, a number and a `~`. It has no letter or space, so it passes through trimming,
/// changes of case and JSON.
const MARK: &str = "@~48151623~";
pub(super) const THINK: &str = "<think>";
pub(super) const THINK_END: &str = "</think>";

/// A run of a message's text that templates keep or drop as a whole.
pub(super) struct Piece {
    pub message: usize,
    pub is_reasoning: bool,
    /// Whether the data says not to learn it.
    pub is_excluded: bool,
    pub is_empty: bool,
}

/// A conversation's messages with marks in them.
pub(super) struct Marked {
    pub messages: Vec<Value>,
    /// In the order of the messages.
    pub pieces: Vec<Piece>,
}

/// Where a mark stood.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    pub at: usize,
    pub piece: usize,
    pub is_end: bool,
}

/// A text with its marks taken out.
#[derive(Clone, Default)]
pub(super) struct Traced {
    pub text: String,
    /// In the order of the text.
    pub marks: Vec<Mark>,
}

impl Marked {
    pub fn new(conversation: &Conversation) -> Self {
        let mut marked = Self { messages: conversation.messages.clone(), pieces: Vec::new() };
        for (index, message) in conversation.messages.iter().enumerate() {
            let piece = |is_reasoning, is_excluded| Piece {
                message: index,
                is_reasoning,
                is_excluded,
                is_empty: false,
            };
            let (text, mut result) = (content(message), String::new());
            if message["role"] == "assistant" {
                if !reasoning(message).is_empty() {
                    marked.wrap(reasoning(message), piece(true, false), &mut result);
                    marked.messages[index][REASONING[0]] = std::mem::take(&mut result).into();
                }
                let excluded = conversation.excluded.get(&index).map_or(&[][..], Vec::as_slice);
                let answer = answer_start(text);
                for range in cuts(text, excluded) {
                    let next = excluded.partition_point(|part| part.end <= range.start);
                    let is_excluded =
                        excluded.get(next).is_some_and(|part| part.start <= range.start);
                    match &text[range.clone()] {
                        tag @ (THINK | THINK_END) => result += tag,
                        part => {
                            marked.wrap(part, piece(range.start < answer, is_excluded), &mut result)
                        }
                    }
                }
            } else if text.trim().is_empty() && message["role"] != "system" {
                // The reply after it is found from its marks.
                marked.enclose(text, Piece { is_empty: true, ..piece(false, false) }, &mut result);
            } else {
                // Templates look for tags at the ends, such as `<tool_response>`.
                let inner = within_tags(text);
                result += &text[..inner.start];
                marked.wrap(&text[inner.clone()], piece(false, false), &mut result);
                result += &text[inner.end..];
            }
            marked.messages[index]["content"] = result.into();
        }
        marked
    }

    /// Marks `text` within its outer spaces, unless it is blank.
    fn wrap(&mut self, text: &str, piece: Piece, out: &mut String) {
        let (start, core) = (text.len() - text.trim_start().len(), text.trim());
        *out += &text[..start];
        if !core.is_empty() {
            self.enclose(core, piece, out);
        }
        *out += &text[start + core.len()..];
    }

    fn enclose(&mut self, text: &str, piece: Piece, out: &mut String) {
        let number = 2 * self.pieces.len();
        self.pieces.push(piece);
        *out += &format!("{MARK}{number}~{text}{MARK}{}~", number + 1);
    }

    /// The numbers of a message's pieces.
    pub fn pieces_of(&self, message: usize) -> Range<usize> {
        let first = |message| self.pieces.partition_point(|piece| piece.message < message);
        first(message)..first(message + 1)
    }

    pub fn trace(&self, rendered: &str) -> Traced {
        let mut parts = rendered.split(MARK);
        let mut traced =
            Traced { text: parts.next().unwrap_or_default().into(), marks: Vec::new() };
        for part in parts {
            let (number, rest) = part.split_once('~').unwrap_or(("", part));
            if let Some(number) = number.parse::<usize>().ok().filter(|n| n / 2 < self.pieces.len())
            {
                let at = traced.text.len();
                traced.marks.push(Mark { at, piece: number / 2, is_end: number % 2 == 1 });
            }
            traced.text += rest;
        }
        traced
    }
}

impl Traced {
    /// Adds some of another text, with its marks.
    pub fn append(&mut self, other: &Self, range: Range<usize>) {
        let base = self.text.len();
        let marks = other.marks_in(range.clone()).iter();
        self.marks.extend(marks.map(|&mark| Mark { at: base + mark.at - range.start, ..mark }));
        self.text += &other.text[range];
    }

    /// The marks within these bytes or at their ends.
    pub fn marks_in(&self, range: Range<usize>) -> &[Mark] {
        let first = self.marks.partition_point(|mark| mark.at < range.start);
        &self.marks[first..self.marks.partition_point(|mark| mark.at <= range.end)]
    }
}

/// Where the answer follows any reasoning that is written into a reply.
pub(super) fn answer_start(content: &str) -> usize {
    content.rfind(THINK_END).map_or(0, |at| at + THINK_END.len())
}

/// A reply, cut at the tags around its reasoning and at the ends of `excluded`.
fn cuts(text: &str, excluded: &[Range<usize>]) -> Vec<Range<usize>> {
    let reasoning = &text[..answer_start(text)];
    let tags = reasoning.match_indices(THINK).chain(reasoning.match_indices(THINK_END));
    let ranges = tags.map(|(at, tag)| at..at + tag.len()).chain(excluded.iter().cloned());
    let mut ends: Vec<_> = ranges.flat_map(|range| [range.start, range.end]).collect();
    ends.extend([0, text.len()]);
    ends.sort_unstable();
    ends.dedup();
    ends.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

/// What stands between `<tag>` and `</tag>`, if those are the ends of `text`, or else all of it.
fn within_tags(text: &str) -> Range<usize> {
    let inner = || {
        let (tag, rest) = text.strip_prefix('<')?.split_once('>')?;
        let inner = rest.strip_suffix('>')?.strip_suffix(tag)?.strip_suffix("</")?;
        (!inner.trim().is_empty()).then(|| tag.len() + 2..tag.len() + 2 + inner.len())
    };
    inner().unwrap_or(0..text.len())
}
