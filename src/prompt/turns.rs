//! What a chat template puts around turns, found by rendering made-up conversations.

use serde_json::{Value, json};

use super::conversation::message;
use super::marks::{THINK, THINK_END};
use super::render::{Arguments, Renderer};
use super::{ChatTemplate, Conversation, harmony};
use crate::Tokenizer;
use crate::error::{Result, ensure, error};

// These pass through trimming and JSON unchanged.
const REQUEST: &str = "Zq7Request7qZ";
const REPLY: &str = "Zq7Reply7qZ";
const FOLLOW_UP: &str = "Zq7More7qZ";

/// A chat template with a tokenizer.
pub(crate) struct Turns {
    pub(super) renderer: Renderer,
    /// What ends a reply: the last, and one that is followed by more.
    pub(super) ends: Vec<String>,
    /// The space that the model has to put before a reply.
    pub(super) lead: String,
    /// What stands between a request and its reply.
    header: String,
    /// Whether its generation prompt rules reasoning out, unless a variable asks for it.
    pub(super) thinks_on_request: bool,
    /// Whether a reply is made of [`harmony`]'s messages.
    pub(super) has_channels: bool,
    /// The added tokens that it puts into a conversation, with their ids.
    tokens: Vec<(String, u32)>,
    /// What no message may spell out.
    delimiters: Vec<String>,
}

impl Turns {
    pub fn new(template: ChatTemplate, tokenizer: &Tokenizer) -> Result<Self> {
        let mut renderer = Renderer::new(template, tokenizer)?;
        let with_system = |system| Conversation::exchange(system, REQUEST, Some(REPLY));
        // A template may insist on a system message, or refuse one.
        let [bare, instructed] =
            ["", "Be brief."].map(|system| renderer.render(&with_system(system), false));
        let (mut conversation, text) = match (bare, &instructed) {
            (Ok(text), _) if text.contains(REPLY) => (with_system(""), text),
            (_, Ok(text)) => (with_system("Be brief."), text.clone()),
            (Ok(text), _) => (with_system(""), text),
            (Err(fault), _) => return Err(error!(Config, "{fault}")),
        };
        let (before, after) = text.split_once(REPLY).ok_or_else(|| {
            error!(Config, "the chat template does not show the assistant's messages; it should loop over `messages`")
        })?;
        conversation.push(message("user", FOLLOW_UP), false);
        let longer = renderer.render(&conversation, false).unwrap_or_default();
        conversation.messages.truncate(conversation.learned[0]);
        let asking = renderer.render(&conversation, true).unwrap_or_default();
        renderer.arguments = arguments(&renderer, &conversation);

        let mut ends =
            vec![tokenizer.through_first_marker(after)?.unwrap_or(after).trim().to_owned()];
        if let Some((_, after)) = longer.split_once(REPLY).filter(|_| !ends[0].is_empty()) {
            let marker = tokenizer.through_first_marker(after)?.map(str::trim);
            let is_another =
                |marker: &&str| !marker.contains(&ends[0]) && !marker.contains(FOLLOW_UP);
            ends.extend(marker.filter(is_another).map(Into::into));
        }
        ends.retain(|end| !end.is_empty());

        let lead = before.strip_prefix(&asking).filter(|gap| gap.trim().is_empty());
        let header = asking.rsplit_once(REQUEST).unwrap_or_default().1;
        let header = [THINK, THINK_END].iter().fold(header, |header, tag| {
            header.split_once(tag).map_or(header, |(header, _)| header)
        });
        let all = [&*text, &longer, &asking, instructed.as_deref().unwrap_or_default()].concat();
        // The tokens of its other branches, such as those for tools, stand in its source.
        let ChatTemplate { source, for_tools, .. } = &renderer.template;
        let all = all + source + for_tools.as_deref().unwrap_or_default();
        let tokens = tokenizer.markers_in(&all)?;
        // Data writes these tags into its replies, and means the tokens.
        let is_tag = |token: &str| {
            let has = |word: &str| token.to_lowercase().contains(word);
            has("think") || (has("tool") && (has("call") || !token.contains(['|', '｜', '['])))
        };
        let spelled = tokens.iter().map(|(text, _)| text.clone()).filter(|text| !is_tag(text));
        let mut delimiters: Vec<_> = spelled.chain(tokenizer.text_delimiters()?).collect();
        delimiters.extend(ends.iter().filter(|end| end.starts_with("<|")).cloned());
        Ok(Self {
            renderer,
            ends,
            lead: lead.unwrap_or_default().into(),
            header: header.trim().into(),
            thinks_on_request: asking.trim_end().ends_with(THINK_END),
            has_channels: before.ends_with(harmony::FINAL),
            tokens,
            delimiters,
        })
    }

    /// What ends a reply that the model writes.
    pub(super) fn answer_ends(&self) -> Vec<String> {
        let end = |own: &String| match self.has_channels && own == harmony::END {
            true => harmony::CALL.into(),
            false => own.clone(),
        };
        self.ends.iter().map(end).collect()
    }

    pub fn template(&self) -> &ChatTemplate {
        &self.renderer.template
    }

    /// The ids of the added tokens that it can put into a conversation.
    pub fn token_ids(&self) -> impl Iterator<Item = u32> {
        self.tokens.iter().map(|&(_, id)| id)
    }

    /// Whether the model stops where this template ends a reply, as one does that was tuned with
    /// it. If its files do not say where it stops, it is taken to.
    pub fn suits(&self, tokenizer: &Tokenizer) -> Result<bool> {
        let mut stops = tokenizer.stop_tokens()?;
        let is_unknown = stops.is_empty();
        stops.extend(tokenizer.end_token().ok());
        let ends_a_reply = |text: &String| self.ends.iter().any(|end| end.ends_with(text));
        Ok(is_unknown
            || self.tokens.iter().any(|(text, id)| stops.contains(id) && ends_a_reply(text)))
    }

    /// Whether a prompt has been through this template already.
    pub fn has_rendered(&self, prompt: &str) -> bool {
        let opens = |delimiter: &String| {
            prompt.trim_start().starts_with(delimiter) && !self.ends.contains(delimiter)
        };
        // A header of a character or two could stand in any text.
        let is_asking = self.header.len() > 4 && prompt.trim_end().ends_with(&self.header);
        let has_a_turn = prompt.contains(&self.header)
            || self.ends.iter().any(|end| prompt.trim_end().ends_with(end));
        is_asking || (self.delimiters.iter().any(opens) && has_a_turn)
    }

    /// Refuses a conversation that spells out a delimiter, since that would become the token itself.
    pub(super) fn check_delimiters(&self, conversation: &Conversation) -> Result<()> {
        let messages =
            conversation.messages.iter().zip(1..).map(|(message, at)| (message, Some(at)));
        for (value, number) in messages.chain(conversation.tools.iter().map(|tool| (tool, None))) {
            if let Some(delimiter) = self.delimiter_in(value) {
                return Err(error!(
                    Data,
                    "{} spells out `{delimiter}`, which the model would read as the start or end of a turn. \
                     Remove it, or leave such rows out (`.skip_bad_rows(true)`); prompts that are rendered already need `.chat(false)`",
                    number.map_or("a tool".into(), |number| format!("message {number}"))
                ));
            }
        }
        Ok(())
    }

    fn delimiter_in(&self, value: &Value) -> Option<&String> {
        match value {
            Value::String(text) => self.delimiters.iter().find(|token| text.contains(*token)),
            Value::Array(items) => items.iter().find_map(|item| self.delimiter_in(item)),
            Value::Object(fields) => fields.iter().find_map(|(key, value)| {
                // Arguments as text may hide one behind an escape.
                let parsed =
                    || serde_json::from_str(value.as_str().filter(|_| key == "arguments")?).ok();
                let own = self.delimiters.iter().find(|token| key.contains(*token));
                own.or_else(|| self.delimiter_in(value)).or_else(|| self.delimiter_in(&parsed()?))
            }),
            _ => None,
        }
    }

    pub(super) fn check_ends(&self) -> Result<()> {
        ensure!(
            !self.ends.is_empty(),
            Config,
            "the chat template puts nothing after a reply, so the model could not learn to stop; \
             add `{{{{ eos_token }}}}` there, or choose another (`.chat_template(..)`)"
        );
        Ok(())
    }
}

/// Tries a call with its arguments in each form.
fn arguments(renderer: &Renderer, request: &Conversation) -> Arguments {
    const TEXT: &str = r#"{"probe":true}"#;
    let [of_text, of_object] = [json!(TEXT), json!({ "probe": true })].map(|arguments| {
        let function = json!({ "name": "probe", "arguments": arguments });
        let call = json!({ "id": "probe0001", "type": "function", "function": function });
        let mut conversation = request.clone();
        conversation
            .push(json!({ "role": "assistant", "content": "", "tool_calls": [call] }), true);
        renderer.render(&conversation, false)
    });
    match of_object {
        _ if !of_text.is_ok_and(|text| text.contains(TEXT)) => Arguments::Object,
        Err(_) => Arguments::Text,
        Ok(text) if text.contains("{'probe': True}") => Arguments::AsGiven,
        Ok(_) => Arguments::Object,
    }
}
