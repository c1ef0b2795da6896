//! Turns a conversation into the texts to train on, and checks that they hold all that it says.
//!
//! One text serves if the template shows everything. Some drop the reasoning of earlier replies, or
//! show the system message only while they ask. Then each turn, or even each reply, gets a text of
//! its own, in which it follows what the model would have seen when it wrote that reply.

use std::borrow::Cow;
use std::collections::HashSet;
use std::ops::{ControlFlow, Range};

use super::conversation::{REASONING, called, content, functions, reasoning};
use super::marks::{Marked, THINK, THINK_END, Traced, answer_start};
use super::render::KNOWS_TOOLS;
use super::spans::{NO_THOUGHT, Spans};
use super::{Conversation, Turns};
use crate::error::{Error, ErrorKind, Result, ensure, error};

/// The variables by which templates turn thinking on.
const SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];

/// A text to train on.
pub(crate) struct TrainingText {
    pub text: String,
    /// The bytes of each learned reply with its end of turn, in order.
    pub replies: Vec<Range<usize>>,
    /// The bytes within those that are not learned after all, in order.
    pub excluded: Vec<Range<usize>>,
}

impl Turns {
    /// Hands `take` each text, until it has had enough. A conversation whose whole text
    /// `is_hopeless` is not taken apart; that text comes without replies.
    pub fn training_texts(
        &self,
        conversation: &Conversation,
        is_hopeless: impl Fn(&str) -> Result<bool>,
        mut take: impl FnMut(TrainingText) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        self.check_ends()?;
        self.check_delimiters(conversation)?;
        let conversation = &*self.with_thinking(conversation);
        let Conversation { messages, learned, tools, .. } = conversation;
        if learned.is_empty() {
            return Ok(());
        }
        let (marked, scope) = (Marked::new(conversation), self.renderer.scope(conversation, tools));
        let requests = messages.iter().enumerate().scan(None, |last, (index, message)| {
            let next = if message["role"] == "user" { Some(index) } else { *last };
            Some(std::mem::replace(last, next))
        });
        let spans = Spans {
            conversation,
            marked: &marked,
            scope: &scope,
            messages: self.renderer.values(&marked.messages),
            ends: &self.ends,
            requests: requests.collect(),
        };
        let masker = LossMasker { turns: self, plain: self.renderer.values(messages), spans };

        let text = scope.render(masker.plain.clone(), false)?;
        ensure!(
            self.renderer.shows_tools(conversation, &text, false),
            Data,
            "the chat template leaves out `tools`; {KNOWS_TOOLS}, or train without them (`.ignore_columns([\"tools\"])`)"
        );
        masker.check_calls()?;
        if let Some(masked) =
            unless_unfaithful(masker.together(text.clone(), messages.len(), learned))?
        {
            return take(masked).map(drop);
        } else if is_hopeless(&text)? {
            return take(TrainingText { text, replies: Vec::new(), excluded: Vec::new() })
                .map(drop);
        }
        let requests = &masker.spans.requests;
        for turn in learned.chunk_by(|&a, &b| requests[a] == requests[b]) {
            if let Some(masked) = unless_unfaithful(masker.through(turn))? {
                if take(masked)?.is_break() {
                    return Ok(());
                }
                continue;
            }
            for &index in turn {
                let masked = unless_unfaithful(masker.through(&[index]))?;
                if take(masked.map_or_else(|| masker.joined(index), Ok)?)?.is_break() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Turns thinking on for replies that have reasoning, unless the row has chosen.
    fn with_thinking<'a>(&self, conversation: &'a Conversation) -> Cow<'a, Conversation> {
        let Conversation { messages, learned, variables, .. } = conversation;
        let reasons = |&index: &usize| {
            !reasoning(&messages[index]).is_empty() || has_thought(content(&messages[index]))
        };
        let is_chosen = SWITCHES.iter().any(|name| variables.contains_key(*name));
        let mut conversation = Cow::Borrowed(conversation);
        if self.thinks_on_request && !is_chosen && learned.iter().any(reasons) {
            conversation.to_mut().variables.extend(SWITCHES.map(|name| (name.into(), true.into())));
        }
        conversation
    }
}

/// Whether a reply has reasoning written into it.
fn has_thought(content: &str) -> bool {
    !content[..answer_start(content)].replace(THINK, "").replace(THINK_END, "").trim().is_empty()
}

/// `None` if a smaller part of the conversation may do better.
fn unless_unfaithful(masked: Result<TrainingText>) -> Result<Option<TrainingText>> {
    match masked {
        Err(fault) if fault.kind() == ErrorKind::Data => Ok(None),
        masked => masked.map(Some),
    }
}

fn left_out(index: usize, name: &str) -> Error {
    error!(
        Data,
        "the chat template leaves out the call of `{name}` in message {}; {KNOWS_TOOLS}",
        index + 1
    )
}

fn unplaced(index: usize) -> Error {
    error!(
        Data,
        "cannot tell where the chat template starts and ends message {}; choose another (`.chat_template(..)`)",
        index + 1
    )
}

struct LossMasker<'a> {
    turns: &'a Turns,
    spans: Spans<'a>,
    /// The messages without marks.
    plain: Vec<minijinja::Value>,
}

impl LossMasker<'_> {
    /// Refuses a conversation of whose calls the template leaves one out. Their names may stand in
    /// the text anyway, so it is rendered with other names.
    fn check_calls(&self) -> Result<()> {
        const TAG: &str = "Zq7Call";
        let Conversation { messages, learned, .. } = self.spans.conversation;
        let messages = &messages[..=learned[learned.len() - 1]];
        let calls = messages
            .iter()
            .enumerate()
            .flat_map(|(at, message)| called(message).map(move |name| (at, name)));
        let calls: Vec<_> = calls.collect();
        if calls.is_empty() {
            return Ok(());
        }
        let mut renamed = messages.to_vec();
        for (number, function) in renamed.iter_mut().flat_map(functions).enumerate() {
            function["name"] = format!("{TAG}{number}_").into();
        }
        // A template that insists on the tools' own names shows that it reads them.
        let Ok(text) = self.spans.scope.render(self.turns.renderer.values(&renamed), false) else {
            return Ok(());
        };
        let shown: HashSet<usize> = text
            .split(TAG)
            .skip(1)
            .filter_map(|rest| rest.split_once('_')?.0.parse().ok())
            .collect();
        match (0..calls.len()).find(|number| !shown.contains(number)) {
            Some(number) => Err(left_out(calls[number].0, calls[number].1)),
            None => Ok(()),
        }
    }

    /// The conversation as far as the last of `learned`.
    fn through(&self, learned: &[usize]) -> Result<TrainingText> {
        let count = learned[learned.len() - 1] + 1;
        self.together(self.spans.scope.render(self.plain[..count].into(), false)?, count, learned)
    }

    /// `text` is what the template makes of the first `count` messages.
    fn together(&self, text: String, count: usize, learned: &[usize]) -> Result<TrainingText> {
        let traced = self.spans.render(self.spans.messages[..count].into(), false)?;
        let mut replies = Vec::<Range<usize>>::new();
        for &index in learned {
            let Range { start, end } = replies.last().cloned().unwrap_or_default();
            let reply = self.spans.find(index, &traced, start).filter(|reply| reply.start >= end);
            let follows_its_prompt = |reply: &Range<usize>| {
                !self.turns.template().source().contains("<channel|>")
                    || traced.text[..reply.start].ends_with(NO_THOUGHT)
                    || !self.spans.is_asked_with(index, NO_THOUGHT)
            };
            replies.push(reply.filter(follows_its_prompt).ok_or_else(|| unplaced(index))?);
        }
        self.checked(&traced, text, learned, replies)
    }

    /// The generation prompt for one reply, then its reasoning, then the rest of it.
    fn joined(&self, index: usize) -> Result<TrainingText> {
        let Spans { marked, scope, messages, .. } = &self.spans;
        let mut traced = self.spans.render(messages[..index].into(), true)?;
        let (mut text, start) =
            (scope.render(self.plain[..index].into(), true)?, traced.text.len());

        let mut through = messages[..=index].to_vec();
        let mut alone = self.spans.render(through.clone(), false)?;
        let own = marked.pieces_of(index);
        let is_dropped = |piece: usize| {
            marked.pieces[piece].is_reasoning && !alone.marks.iter().any(|mark| mark.piece == piece)
        };
        let lifts_reasoning = own.clone().any(is_dropped);
        if lifts_reasoning {
            let source = self.turns.template().source();
            ensure!(
                source.contains(THINK_END) || !source.contains(REASONING[0]),
                Data,
                "the chat template leaves out the reasoning of message {}, and has a form of its own for that; \
                 choose one that shows it (`.chat_template(..)`)",
                index + 1
            );
            let mut reply = marked.messages[index].clone();
            let thought = marked.trace(&lift_reasoning(&mut reply, &text, index)?);
            traced.append(&thought, 0..thought.text.len());
            through.splice(index.., self.turns.renderer.values(&[reply]));
            alone = self.spans.render(through.clone(), false)?;
        }
        let spans = Spans {
            messages: through,
            requests: self.spans.requests[..=index].into(),
            ..self.spans
        };
        let mut rest =
            spans.find(index, &alone, 0).ok_or_else(|| self.left_out_call(index, &alone.text))?;
        if lifts_reasoning {
            // The template may have put in an empty block of its own.
            let answer = &alone.text[rest.clone()][answer_start(&alone.text[rest.clone()])..];
            rest.start = rest.end - answer.trim_start().len();
        }
        traced.append(&alone, rest);
        text += &traced.text[start..];
        let reply = start..traced.text.len();
        self.checked(&traced, text, &[index], vec![reply])
    }

    /// The error for a reply that is not in `text` as it should be.
    fn left_out_call(&self, index: usize, text: &str) -> Error {
        let mut names = called(&self.spans.conversation.messages[index]);
        names
            .find(|name| !text.contains(name))
            .map_or_else(|| unplaced(index), |name| left_out(index, name))
    }

    /// Checks the `replies` in `traced`, and finds them in `text`, which was rendered without marks.
    fn checked(
        &self,
        traced: &Traced,
        text: String,
        learned: &[usize],
        replies: Vec<Range<usize>>,
    ) -> Result<TrainingText> {
        let Spans { conversation, marked, .. } = self.spans;
        let describe = |index: usize| {
            let role = conversation.messages[index]["role"].as_str().unwrap_or_default();
            format!("message {} ({role})", index + 1)
        };
        // Where each end of each piece first stands.
        let mut places = vec![[usize::MAX; 2]; marked.pieces_of(learned[learned.len() - 1]).end];
        for mark in traced.marks.iter().rev() {
            if let Some(place) = places.get_mut(mark.piece) {
                place[usize::from(mark.is_end)] = mark.at;
            }
        }

        let mut masked = TrainingText { text, replies: Vec::new(), excluded: Vec::new() };
        let (mut seen, mut done, is_same) = (0, [0, 0], masked.text == traced.text);
        for (&index, reply) in learned.iter().zip(replies) {
            let own = marked.pieces_of(index);
            for (piece, place) in marked.pieces[seen..own.start].iter().zip(&places[seen..]) {
                // What the model thought, or said beside a call, is not kept in its history by all.
                let is_aside = piece.is_reasoning
                    || called(&conversation.messages[piece.message]).next().is_some();
                ensure!(
                    is_aside || piece.is_empty || place.iter().all(|&at| at <= reply.start),
                    Data,
                    "the chat template leaves out {}, or a part of it; choose one that shows it (`.chat_template(..)`)",
                    describe(piece.message)
                );
            }
            seen = own.end;

            let marks = traced.marks_in(reply.clone());
            for mark in marks {
                let (piece, edge) =
                    (&marked.pieces[mark.piece], if mark.is_end { reply.start } else { reply.end });
                ensure!(
                    piece.message == index || piece.is_empty || mark.at == edge,
                    Data,
                    "the chat template puts {} within {}, where it would be learned; choose another (`.chat_template(..)`)",
                    describe(piece.message),
                    describe(index)
                );
            }
            if self.spans.after_calls(index, &traced.text[..reply.end], reply.start).is_none() {
                return Err(self.left_out_call(index, &traced.text[reply]));
            }
            let start = if is_same {
                reply.start
            } else {
                find_again(traced, &reply, &masked.text, done).ok_or_else(|| unplaced(index))?
            };
            for piece in own {
                let [first, last] = places[piece];
                ensure!(
                    last <= reply.end
                        && first <= last
                        && (reply.start <= first || reply.start < last),
                    Data,
                    "the chat template leaves out {}, or a part of it; choose one that shows it (`.chat_template(..)`)",
                    describe(index)
                );
                if marked.pieces[piece].is_excluded {
                    let moved = |at: usize| start + at.saturating_sub(reply.start);
                    masked.excluded.push(moved(first)..moved(last));
                }
            }
            done = [reply.end, start + reply.len()];
            masked.replies.push(start..start + reply.len());
        }
        masked.excluded.sort_by_key(|range| range.start);
        Ok(masked)
    }
}

/// Where a reply starts in `text`, which differs from `traced` because the template has looked into
/// a message. `done` is where the last reply ended in each.
fn find_again(
    traced: &Traced,
    reply: &Range<usize>,
    text: &str,
    done: [usize; 2],
) -> Option<usize> {
    // The end of its header tells it from a request with the same words.
    let marks = traced.marks_in(done[0]..reply.start).iter().map(|mark| mark.at);
    let header = marks.rev().find(|&at| at < reply.start).unwrap_or(done[0]);
    let header = traced.text.ceil_char_boundary(header.max(reply.start.saturating_sub(16)));
    let wanted = &traced.text[header..reply.end];
    let earlier = traced.text[done[0]..header].matches(wanted).count();
    let (at, _) = text[done[1]..].match_indices(wanted).nth(earlier)?;
    Some(done[1] + at + reply.start - header)
}

/// Takes the reasoning out of a reply, and returns it as the model writes it after `prompt`.
fn lift_reasoning(reply: &mut serde_json::Value, prompt: &str, index: usize) -> Result<String> {
    ensure!(
        !prompt.trim_end().ends_with(THINK_END),
        Data,
        "message {} has reasoning, but the chat template asks for a reply without; turn thinking on in the row's `chat_template_kwargs`",
        index + 1
    );
    let answer = content(reply)[answer_start(content(reply))..].trim_start().to_owned();
    let written = &content(reply)[..content(reply).len() - answer.len()];
    let mut thought = match reasoning(reply).trim() {
        "" if written.contains(THINK) => written.to_owned(),
        "" => format!("{THINK}\n{}", written.trim_start()),
        apart => format!("{THINK}\n{apart}\n{THINK_END}\n\n{written}"),
    };
    if let Some((_, space)) = prompt.rsplit_once(THINK).filter(|(_, rest)| rest.trim().is_empty())
        && let Some(rest) = thought.trim_start().strip_prefix(THINK)
    {
        thought = if space.is_empty() { rest } else { rest.trim_start() }.into();
    }
    reply["content"] = answer.into();
    if let Some(fields) = reply.as_object_mut() {
        fields.shift_remove(REASONING[0]);
    }
    Ok(thought)
}
