//! Reads one message, in OpenAI's or ShareGPT's form, into the form that chat templates take.

use std::ops::Range;

use serde_json::{Map, Value, json};

use super::columns::is_media;
use super::exclusion::{excludes, outside_details, take_marks};
use super::files::{Row, decode, decoded, is_empty};
use super::names::is_among;
use super::tools;
use crate::error::{Result, ensure, error};
use crate::prompt::conversation::REASONING;

#[derive(Default)]
pub(super) struct Message {
    pub value: Value,
    pub is_learned: bool,
    /// The bytes of its content that are not learned.
    pub excluded: Vec<Range<usize>>,
    /// Whether it had a null for a key, as Arrow gives a message for those of the others.
    pub is_padded: bool,
}

/// An object's fields, without the nulls that Arrow pads it with and the keys to ignore.
struct Fields(Map<String, Value>);

impl Fields {
    fn new(mut fields: Map<String, Value>, row: &Row<'_>) -> Self {
        // Where the row has a column of that name, it is the column that the user means.
        let is_a_mark_still =
            |key: &str, value: &Value| is_among(key, row.names) && excludes(key, value);
        fields.retain(|key, value| {
            !value.is_null() && (!row.ignores(key) || is_a_mark_still(key, value))
        });
        Self(fields)
    }

    fn take_entry(&mut self, names: &[&str]) -> Option<(String, Value)> {
        let key = self.0.keys().find(|key| is_among(key, names))?.clone();
        self.0.shift_remove_entry(&key)
    }

    fn take(&mut self, names: &[&str]) -> Option<Value> {
        self.take_entry(names).map(|(_, value)| value)
    }
}

/// What a message says.
#[derive(Default)]
struct Content {
    text: String,
    excluded: Vec<Range<usize>>,
    reasoning: String,
    calls: Vec<Value>,
}

/// `typed` spells a number under a key as the file does.
pub(super) fn read<'a>(
    mut given: Value,
    row: &Row<'_>,
    typed: impl Fn(&str) -> Option<&'a str>,
) -> Result<Message> {
    decode(&mut given);
    let Value::Object(fields) = given else {
        return Err(error!(Data, "it is not an object with `role` and `content`"));
    };
    let is_padded = fields.iter().any(|(key, value)| value.is_null() && key != "content");
    let mut fields = Fields::new(fields, row);
    let role =
        fields.take(&["role", "from"]).ok_or_else(|| error!(Data, "it has no `role` or `from`"))?;
    let name = role.as_str().unwrap_or_default().trim().to_lowercase();
    let is_call = ["function_call", "tool_call"].contains(&&*name);
    let role = match name.as_str() {
        _ if is_call => "assistant",
        "user" | "human" => "user",
        "assistant" | "gpt" | "chatgpt" | "bot" | "model" | "ai" => "assistant",
        "tool" | "function" | "observation" | "function_response" | "tool_response" => "tool",
        known @ ("system" | "developer" | "ipython") => known,
        _ => return Err(error!(Data, "the role {role} is not system, user, assistant or tool")),
    };
    if let Some((key, _)) = fields.0.iter().find(|(key, media)| is_media(key) && !is_empty(media)) {
        return Err(error!(Data, "it has `{key}`, but only text can be learned from"));
    }

    let mut content = Content::default();
    match (fields.take(&["tool_calls"]), fields.take(&["function_call"])) {
        (Some(calls), _) if !is_empty(&calls) => content.add_calls(calls, |call| call),
        (_, Some(call)) if !is_empty(&call) => content.add_calls(call, of_function),
        _ => {}
    }
    while let Some((key, reasoning)) = fields.take_entry(&[&REASONING[..], &["thought"]].concat()) {
        let reasoning =
            reasoning.as_str().ok_or_else(|| error!(Data, "its `{key}` is not text"))?;
        if !content.reasoning.contains(reasoning) {
            content.reasoning += reasoning;
        }
    }
    let details = fields.take(&["reasoning_details"]).filter(|details| !is_empty(details));
    ensure!(
        details.is_none() || !content.reasoning.is_empty(),
        Data,
        "its reasoning is only in `reasoning_details`; write it as `reasoning_content`, or train without it (`.ignore_columns([\"reasoning_details\"])`)"
    );
    match fields.take_entry(&["content", "value"]) {
        Some((_, Value::String(text))) if is_call => {
            let calls = decoded(&text).map_err(|fault| error!(Data, "the call is {fault}"))?;
            content.add_calls(calls, of_function);
        }
        Some((_, calls)) if is_call => content.add_calls(calls, of_function),
        Some((_, Value::String(text))) => content.text = text,
        // A tool may answer with any list.
        Some((_, Value::Array(parts))) if role != "tool" || parts.iter().all(is_part) => {
            parts.into_iter().try_for_each(|part| content.add_part(part, row))?
        }
        Some((_, Value::Object(_))) if role != "tool" => {
            return Err(error!(Data, "its content is an object, not text"));
        }
        Some((key, other)) => {
            content.text = typed(&key).map_or_else(|| other.to_string(), Into::into)
        }
        None if content.calls.is_empty() => {
            return Err(error!(Data, "its `content` is missing or null"));
        }
        None => {}
    }

    let Content { text, mut excluded, reasoning, calls } = content;
    let details = fields.take(&["train_detail", "training_detail", "train_details"]);
    let mut is_learned = role == "assistant" && take_marks(&mut fields.0)?;
    if let Some(mut details) = details.filter(|details| is_learned && !is_empty(details)) {
        decode(&mut details);
        ensure!(
            excluded.is_empty(),
            Data,
            "it has both `train_detail` and marks on its parts; keep one of them"
        );
        excluded = outside_details(&text, &details)?;
    }
    // With none of its words left, its end of turn would teach the model to stop.
    let words: usize = excluded.iter().map(|part| part.len()).sum();
    is_learned &= excluded.is_empty() || words < text.len() || !calls.is_empty();

    let mut message =
        Map::from_iter([("role".into(), role.into()), ("content".into(), text.into())]);
    message.extend(fields.0);
    if !reasoning.trim().is_empty() {
        message.insert(REASONING[0].into(), reasoning.into());
    }
    if !calls.is_empty() {
        message.insert(
            "tool_calls".into(),
            calls.into_iter().map(tools::call).collect::<Result<_>>()?,
        );
    }
    Ok(Message { value: message.into(), is_learned, excluded, is_padded })
}

fn of_function(function: Value) -> Value {
    json!({ "type": "function", "function": function })
}

fn is_part(item: &Value) -> bool {
    item.is_string() || item["type"].is_string() || item["text"].is_string()
}

impl Content {
    /// One call or a list of them.
    fn add_calls(&mut self, mut calls: Value, framed: fn(Value) -> Value) {
        decode(&mut calls);
        match calls {
            Value::Array(calls) => self.calls.extend(calls.into_iter().map(framed)),
            call => self.calls.push(framed(call)),
        }
    }

    fn add_part(&mut self, part: Value, row: &Row<'_>) -> Result<()> {
        let mut spelled = part.clone();
        decode(&mut spelled);
        let fields = match if spelled["type"].is_string() { spelled } else { part } {
            Value::Object(fields) => fields,
            text => Map::from_iter([("text".into(), text)]),
        };
        let mut fields = Fields::new(fields, row);
        let (kind, is_learned) =
            (fields.take(&["type"]).unwrap_or("text".into()), take_marks(&mut fields.0)?);
        let body = fields.take(&["text", "value", "content", "thinking", "reasoning", "tool_call"]);
        match (kind.as_str().unwrap_or_default(), body) {
            ("text" | "input_text" | "output_text", Some(Value::String(text))) => {
                let start = self.text.len();
                self.text += &text;
                self.excluded.extend((!is_learned).then_some(start..self.text.len()));
                return Ok(());
            }
            ("reasoning" | "thinking", Some(Value::String(text))) => self.reasoning += &text,
            ("tool_call", Some(call)) => self.add_calls(call, of_function),
            ("text", _) => return Err(error!(Data, "a part of its content has no `text`")),
            _ => return Err(error!(Data, "a part of its content is of type {kind}, not text")),
        }
        ensure!(
            is_learned,
            Data,
            "a part of type {kind} cannot be left out of what is learned; mark its whole message"
        );
        Ok(())
    }
}
