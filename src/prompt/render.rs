//! Renders a conversation, and finds the replies in the text.
//!
//! Most templates do not say where a reply is, so that is found by rendering variations.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use minijinja::value::Serde;
use minijinja::{Environment, Value};

use super::conversation::{called, content, is_empty, message};
use super::{ChatTemplate, Conversation, jinja};
use crate::Tokenizer;
use crate::error::{Result, error};

/// Stands in for a reply. It passes through trimming and JSON unchanged.
const MARK: &str = "Zq7Reply7qZ";
/// One unit is an instruction or 64 bytes. Longer conversations get more.
const FUEL: u64 = 1_000_000;

/// Something about a row that is allowed, and likely a mistake.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Oddity {
    EmptyReply,
    EmptyPrompt,
    SpelledEnd,
    LostMessage,
    LostTools,
    LearnedResult,
    NoEnd,
}

impl Oddity {
    /// Those that hold.
    pub fn those(checks: impl IntoIterator<Item = (Self, bool)>) -> Vec<Self> {
        checks.into_iter().filter_map(|(oddity, holds)| holds.then_some(oddity)).collect()
    }
}

impl fmt::Display for Oddity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::EmptyReply => "a completion is empty, which teaches the model to say nothing",
            Self::SpelledEnd => "a message spells out the token that ends a turn, which the chat template adds itself",
            Self::LostMessage => "the chat template leaves out or rewrites a message",
            Self::EmptyPrompt => "a prompt is empty",
            Self::LearnedResult => "the chat template puts a tool's result within a reply, so it is learned too",
            Self::LostTools => "the chat template leaves out `tools`",
            Self::NoEnd => "the chat template puts nothing after a reply, so the model cannot learn to stop",
        })
    }
}

pub(crate) struct Rendered {
    pub text: String,
    /// The bytes of each learned reply with its end of turn, in order.
    pub replies: Vec<Range<usize>>,
    pub oddities: Vec<Oddity>,
}

/// A template with a tokenizer's special tokens.
pub(crate) struct Renderer {
    template: ChatTemplate,
    jinja: Environment<'static>,
    tokens: BTreeMap<String, String>,
    /// What ends a reply: the last, and one that is followed by more.
    pub(super) ends: Vec<String>,
    /// The space that the model has to put before a reply.
    pub(super) lead: String,
}

impl Renderer {
    pub fn new(template: ChatTemplate, tokenizer: &Tokenizer) -> Result<Self> {
        let (jinja, tokens) = (jinja::environment(&template)?, tokenizer.named_tokens()?);
        let mut renderer = Self { template, jinja, tokens, ends: Vec::new(), lead: String::new() };
        // A template may insist on a system message.
        let probed = renderer
            .probe("", tokenizer)
            .or_else(|fault| renderer.probe("Be brief.", tokenizer).map_err(|_| fault));
        (renderer.ends, renderer.lead) = probed?;
        Ok(renderer)
    }

    /// What stands around a reply in a made-up conversation.
    fn probe(&self, system: &str, tokenizer: &Tokenizer) -> Result<(Vec<String>, String)> {
        let mut conversation = Conversation::exchange(system, "Hello", Some(MARK));
        conversation.push(message("user", "Goodbye"), false);
        let (job, reply) = (self.job(&conversation), conversation.learned[0]);
        let text = job
            .render(&job.messages[..=reply], false)
            .map_err(|fault| error!(Config, "{fault}"))?;
        let (before, after) = text.split_once(MARK).ok_or_else(|| {
            error!(Config, "the chat template does not show the assistant's messages; it should loop over `messages`")
        })?;
        let mut ends =
            vec![tokenizer.through_first_marker(after)?.unwrap_or(after).trim().to_owned()];
        let longer = job.render(&job.messages, false).unwrap_or_default();
        if let Some((_, after)) = longer.split_once(MARK).filter(|_| !ends[0].is_empty()) {
            let marker = tokenizer.through_first_marker(after)?.map(str::trim);
            ends.extend(
                marker
                    .filter(|marker| !marker.contains(&ends[0]) && !marker.contains("Goodbye"))
                    .map(Into::into),
            );
        }
        ends.retain(|end| !end.is_empty());
        let asking = job.render(&job.messages[..reply], true).unwrap_or_default();
        let lead = before.strip_prefix(&asking).filter(|gap| gap.trim().is_empty());
        Ok((ends, lead.unwrap_or_default().into()))
    }

    pub fn into_template(self) -> ChatTemplate {
        self.template
    }

    /// The text after which the model is to reply.
    pub fn asking(&self, conversation: &Conversation) -> Result<String> {
        let job = self.job(conversation);
        job.render(&job.messages, true)
    }

    pub fn with_replies(&self, conversation: &Conversation) -> Result<Rendered> {
        let job = self.job(conversation);
        let (text, mut replies) = (job.render(&job.messages, false)?, Vec::<Range<usize>>::new());
        for &index in &conversation.learned {
            let (given, from) =
                (&conversation.messages[index], replies.last().map_or(0, |last| last.end));
            let found =
                job.by_prefix(index, &text).or_else(|| job.by_mark(index, given, &text, from));
            let reply = found.filter(|reply| reply.start >= from).ok_or_else(|| {
                error!(Data, "cannot tell where the chat template puts message {}", index + 1)
            })?;
            if let Some(name) = called(given).find(|name| !text[reply.clone()].contains(name)) {
                return Err(error!(
                    Data,
                    "the chat template leaves out the call of `{name}` in message {}; choose one that knows tools",
                    index + 1
                ));
            }
            replies.push(reply);
        }

        let messages = || conversation.messages.iter();
        // Templates trim text, write results as JSON, and drop a reply's reasoning.
        let is_lost = |given: &serde_json::Value| {
            let text_only = content(given).rsplit("</think>").next().unwrap_or_default();
            let word =
                text_only.split(|c: char| !c.is_ascii_alphanumeric()).max_by_key(|word| word.len());
            !text.contains(word.unwrap_or_default())
        };
        let name = conversation
            .tools
            .first()
            .map(|tool| tool.get("function").unwrap_or(tool)["name"].as_str());
        let calls = |name| messages().flat_map(called).filter(|other| *other == name).count();
        let is_learned = |given: &serde_json::Value| {
            let mut places = text.match_indices(content(given)).peekable();
            places.peek().is_some()
                && places.all(|(at, _)| replies.iter().any(|reply| reply.contains(&at)))
        };
        let oddities = Oddity::those([
            (
                Oddity::EmptyPrompt,
                messages().any(|given| given["role"] == "user" && is_empty(given)),
            ),
            (
                Oddity::LearnedResult,
                messages().any(|given| given["role"] == "tool" && is_learned(given)),
            ),
            (
                Oddity::EmptyReply,
                conversation.learned.iter().any(|&at| is_empty(&conversation.messages[at])),
            ),
            (
                Oddity::SpelledEnd,
                messages().any(|given| self.ends.iter().any(|end| content(given).contains(end))),
            ),
            (Oddity::LostMessage, messages().any(is_lost)),
            (
                Oddity::LostTools,
                name.flatten().is_some_and(|name| text.matches(name).count() <= calls(name)),
            ),
            (Oddity::NoEnd, self.ends.is_empty()),
        ]);
        Ok(Rendered { text, replies, oddities })
    }

    fn job(&self, conversation: &Conversation) -> Job<'_> {
        let Conversation { messages, tools, variables, .. } = conversation;
        let mut jinja = self.jinja.clone();
        let bytes: usize = messages.iter().map(|message| content(message).len()).sum();
        let parts = (messages.len() + tools.len()) as u64;
        jinja.set_fuel(Some(
            FUEL + 10_000 * parts + 8 * messages.len().pow(2) as u64 + bytes as u64 / 4,
        ));
        let for_tools = !tools.is_empty() && self.template.for_tools.is_some();
        let tokens =
            self.tokens.iter().map(|(name, text)| (name.clone(), Value::from(text.as_str())));
        let given = variables.iter().map(|(name, value)| (name.clone(), Value::from(Serde(value))));
        let tools = Value::from(Serde(Some(tools).filter(|tools| !tools.is_empty())));
        Job {
            jinja,
            name: if for_tools { jinja::FOR_TOOLS } else { jinja::USUAL },
            ends: &self.ends,
            messages: messages.iter().map(|message| Serde(message).into()).collect(),
            variables: tokens
                .chain([("tools".into(), tools), ("documents".into(), ().into())])
                .chain(given)
                .collect(),
        }
    }
}

/// One conversation, ready to render.
struct Job<'a> {
    jinja: Environment<'static>,
    name: &'static str,
    ends: &'a [String],
    messages: Vec<Value>,
    variables: Vec<(String, Value)>,
}

impl Job<'_> {
    fn render(&self, messages: &[Value], asks: bool) -> Result<String> {
        let own = [
            ("messages".into(), messages.to_vec().into()),
            ("add_generation_prompt".into(), asks.into()),
        ];
        let context = Value::from_pairs(self.variables.iter().cloned().chain(own));
        self.jinja.get_template(self.name).and_then(|template| template.render(context)).map_err(|cause| {
            let mut causes = std::iter::successors(Some(&cause), |cause| std::error::Error::source(*cause)?.downcast_ref());
            if causes.any(|cause| cause.kind() == minijinja::ErrorKind::OutOfFuel) {
                error!(Config, "the chat template went beyond the limit on its work; it may loop without end")
            } else {
                error!(Data, "the chat template fails: {cause}")
            }
        })
    }

    /// Where the text only grows with each message, a reply is what follows the request for it.
    fn by_prefix(&self, index: usize, text: &str) -> Option<Range<usize>> {
        let before = self.render(&self.messages[..index], true).ok()?;
        let is_last = index + 1 == self.messages.len();
        let through = if is_last {
            text.into()
        } else {
            self.render(&self.messages[..=index], false).ok()?
        };
        let turn = through.strip_prefix(&before).filter(|_| text.starts_with(&through))?;
        let marked = self.ends.iter().filter_map(|end| Some(turn.rfind(end)? + end.len())).max();
        Some(before.len()..before.len() + marked.unwrap_or(turn.trim_end().len()))
    }

    /// Elsewhere, it is what changes when a mark takes the message's place.
    fn by_mark(
        &self,
        index: usize,
        given: &serde_json::Value,
        text: &str,
        from: usize,
    ) -> Option<Range<usize>> {
        let mut messages = self.messages.clone();
        messages[index] = Serde(message("assistant", MARK)).into();
        // What follows may need the call that the mark replaced.
        let marked = self
            .render(&messages, false)
            .or_else(|_| self.render(&messages[..=index], false))
            .ok()?;
        let (before, after) = marked.split_once(MARK)?;
        let mut start = shared(before.chars(), text.chars());
        let [bare, asking] =
            [false, true].map(|asks| self.render(&messages[..index], asks).unwrap_or_default());
        let header = &asking[shared(bare.chars(), asking.chars())..];
        if let Some(at) = text.get(from..start)?.rfind(header).filter(|_| !header.trim().is_empty())
        {
            start = from + at + header.len();
        }

        let rest = &text[start..];
        let changed = rest.len() - shared(after.chars().rev(), rest.chars().rev());
        let end_of = |end: &String| {
            let (at, _) = rest.match_indices(end).nth(content(given).matches(end).count())?;
            (at <= changed || rest[changed..at].trim().is_empty()).then_some(at + end.len())
        };
        Some(start..start + self.ends.iter().filter_map(end_of).min().unwrap_or(changed))
    }
}

/// The bytes of the characters that both start with.
fn shared(one: impl Iterator<Item = char>, other: impl Iterator<Item = char>) -> usize {
    one.zip(other).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum()
}
