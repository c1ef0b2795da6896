//! Messages as chat templates take them.

use std::collections::BTreeMap;
use std::ops::Range;

use serde_json::{Map, Value, json};

/// The keys under which data sets and templates keep a reply's reasoning. A [`Conversation`] uses the first.
pub(crate) const REASONING: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];

#[derive(Clone, Debug, Default)]
pub(crate) struct Conversation {
    /// Each has a `role` and a `content` that are text.
    pub messages: Vec<Value>,
    /// The indices of the replies to learn.
    pub learned: Vec<usize>,
    /// For some of those, the bytes of the content that are not learned after all, in order.
    pub excluded: BTreeMap<usize, Vec<Range<usize>>>,
    pub tools: Vec<Value>,
    /// More for the template to read, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

pub(crate) fn message(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

pub(crate) fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

pub(crate) fn is_instruction(message: &Value) -> bool {
    message["role"] == "system" || message["role"] == "developer"
}

/// The reasoning that a message holds apart from its content.
pub(super) fn reasoning(message: &Value) -> &str {
    message[REASONING[0]].as_str().unwrap_or_default()
}

/// The names of the tools that a message calls.
pub(super) fn called(message: &Value) -> impl Iterator<Item = &str> {
    let calls = message["tool_calls"].as_array().into_iter().flatten();
    calls.filter_map(|call| call["function"]["name"].as_str().or(call["name"].as_str()))
}

/// The object with the `name` and the `arguments` of each call in a message.
pub(crate) fn functions(message: &mut Value) -> impl Iterator<Item = &mut Value> {
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    calls.map(|call| if call["function"].is_object() { &mut call["function"] } else { call })
}

/// Whether it says nothing and calls nothing.
fn is_empty(message: &Value) -> bool {
    content(message).trim().is_empty() && called(message).next().is_none()
}

impl Conversation {
    /// `system` may be empty.
    pub fn exchange(system: &str, request: &str, reply: Option<&str>) -> Self {
        let mut conversation = Self::default();
        if !system.trim().is_empty() {
            conversation.push(message("system", system), false);
        }
        conversation.push(message("user", request), false);
        if let Some(reply) = reply {
            conversation.push(message("assistant", reply), true);
        }
        conversation
    }

    pub fn push(&mut self, message: Value, may_be_learned: bool) {
        if may_be_learned && message["role"] == "assistant" {
            self.learned.push(self.messages.len());
        }
        self.messages.push(message);
    }

    /// Whether each reply to learn is empty.
    pub fn empty_replies(&self) -> impl Iterator<Item = bool> {
        self.learned.iter().map(|&index| is_empty(&self.messages[index]))
    }

    pub fn has_empty_request(&self) -> bool {
        self.messages.iter().any(|message| message["role"] == "user" && is_empty(message))
    }
}
