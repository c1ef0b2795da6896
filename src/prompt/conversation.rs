//! Messages as chat templates take them.

use serde_json::{Map, Value, json};

#[derive(Clone, Debug, Default)]
pub(crate) struct Conversation {
    /// Each has a `role` and a `content` that are text.
    pub messages: Vec<Value>,
    /// The indices of the replies to learn.
    pub learned: Vec<usize>,
    pub tools: Vec<Value>,
    /// More for the template to read, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

pub(super) fn message(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

pub(super) fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

/// The names of the tools that a message calls.
pub(super) fn called(message: &Value) -> impl Iterator<Item = &str> {
    let calls = message["tool_calls"].as_array().into_iter().flatten();
    calls.filter_map(|call| call["function"]["name"].as_str().or(call["name"].as_str()))
}

/// Whether it says nothing and calls nothing.
pub(super) fn is_empty(message: &Value) -> bool {
    content(message).trim().is_empty() && called(message).next().is_none()
}

impl Conversation {
    /// `system` may be empty.
    pub fn exchange(system: &str, request: &str, reply: Option<&str>) -> Self {
        let mut conversation = Self::default();
        conversation.push(message("user", request), false);
        reply.into_iter().for_each(|reply| conversation.push(message("assistant", reply), true));
        if !system.trim().is_empty() {
            conversation.begin_with(system);
        }
        conversation
    }

    pub fn push(&mut self, message: Value, may_be_learned: bool) {
        if may_be_learned && message["role"] == "assistant" {
            self.learned.push(self.messages.len());
        }
        self.messages.push(message);
    }

    /// Adds a system message, unless it starts with one.
    pub fn begin_with(&mut self, system: &str) {
        if self.messages.first().is_none_or(|first| first["role"] != "system") {
            self.messages.insert(0, message("system", system));
            self.learned.iter_mut().for_each(|index| *index += 1);
        }
    }

    pub fn is_mute(&self) -> bool {
        self.learned.iter().all(|&index| is_empty(&self.messages[index]))
    }
}
