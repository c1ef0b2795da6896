//! Reads conversations, in OpenAI's or ShareGPT's form, into the one that chat templates take.

use std::borrow::Cow;

use serde_json::{Map, Value, json};

use super::files::{Row, same};
use crate::error::{Result, ensure, error};
use crate::prompt::Conversation;

/// The conversation in `column`. That in `prompt` comes before it, and is not learned.
pub(super) fn read(row: &Row<'_>, prompt: Option<&str>, column: &str) -> Result<Conversation> {
    let mut conversation = Conversation::default();
    for name in prompt.into_iter().chain([column]) {
        let list = match prompt {
            Some(_) if !are_in(row, name) => {
                Cow::Owned(json!([{ "role": "assistant", "content": row.text(name)? }]))
            }
            _ => row.nested(name)?,
        };
        ensure!(!list.is_null(), Data, "`{name}` is missing or null");
        let list =
            list.as_array().ok_or_else(|| error!(Data, "`{name}` is not a list of messages"))?;
        for (index, given) in list.iter().enumerate() {
            let typed = |key: &str| row.typed(name).ok()?.get(index)?.get(key)?.as_str();
            let (message, weighs) = message(given, typed)
                .map_err(|fault| fault.at(format_args!("message {} of `{name}`", index + 1)))?;
            conversation.push(message, weighs && name == column);
        }
    }
    ensure!(!conversation.messages.is_empty(), Data, "`{column}` has no messages");
    let system = row.optional_text("system")?;
    if !system.trim().is_empty() {
        conversation.begin_with(&system);
        ensure!(
            conversation.messages[0]["content"].as_str().map(str::trim) == Some(system.trim()),
            Data,
            "`system` differs from the system message in `{column}`; keep one of them"
        );
    }
    for name in ["tools", "functions"] {
        match row.nested(name)?.into_owned() {
            Value::Null => {}
            Value::Array(tools) => conversation.tools.extend(tools),
            _ => return Err(error!(Data, "`{name}` is not a list")),
        }
    }
    if let Value::Object(variables) = row.nested("chat_template_kwargs")?.into_owned() {
        conversation.variables = variables;
    }
    Ok(conversation)
}

/// The message, and whether it may be learned. `typed` spells a number under a key as the file does.
fn message<'a>(given: &Value, typed: impl Fn(&str) -> Option<&'a str>) -> Result<(Value, bool)> {
    let Value::Object(mut fields) = given.clone() else {
        return Err(error!(Data, "it is not an object with `role` and `content`"));
    };
    fields.retain(|_, value| !value.is_null());
    let mut take = |names: &[&str]| {
        let key = fields.keys().find(|key| names.iter().any(|name| same(name, key)))?.clone();
        fields.shift_remove_entry(&key)
    };
    let role = take(&["role", "from"]).ok_or_else(|| error!(Data, "it has no `role` or `from`"))?.1;
    let (content, weight) = (take(&["content", "value"]), take(&["weight"]));
    let mut calls = match (take(&["tool_calls"]), take(&["function_call"])) {
        (Some((_, Value::Array(calls))), _) => calls,
        (Some(_), _) => return Err(error!(Data, "`tool_calls` is not a list")),
        (None, call) => call
            .into_iter()
            .map(|(_, call)| json!({ "type": "function", "function": call }))
            .collect(),
    };
    let mut content = match content {
        Some((_, Value::String(text))) => text,
        Some((_, Value::Array(parts))) => parts.iter().map(part).collect::<Result<_>>()?,
        Some((_, Value::Object(_))) if role != "tool" => {
            return Err(error!(Data, "its content is an object, not text"));
        }
        Some((key, other)) => typed(&key).map_or_else(|| other.to_string(), Into::into),
        None if calls.is_empty() => return Err(error!(Data, "its `content` is missing or null")),
        None => String::new(),
    };

    let name = role.as_str().unwrap_or_default().trim().to_lowercase();
    let role = match name.as_str() {
        "user" | "human" => "user",
        "assistant" | "gpt" | "chatgpt" | "bot" | "model" | "ai" => "assistant",
        "tool" | "function" | "observation" | "function_response" => "tool",
        known @ ("system" | "developer" | "ipython") => known,
        "function_call" => {
            let parsed = serde_json::from_str(&std::mem::take(&mut content));
            let parsed = parsed.map_err(|cause| error!(Data, "the call is not JSON: {cause}"))?;
            let list = if let Value::Array(list) = parsed { list } else { vec![parsed] };
            calls.extend(
                list.into_iter().map(|call| json!({ "type": "function", "function": call })),
            );
            "assistant"
        }
        _ => return Err(error!(Data, "the role {role} is not system, user, assistant or tool")),
    };
    let weighs = match weight.map(|(_, weight)| weight) {
        None => true,
        Some(weight) if weight.as_f64() == Some(0.0) => false,
        Some(weight) if weight.as_f64() == Some(1.0) => true,
        Some(weight) => return Err(error!(Data, "its `weight` must be 0 or 1, not {weight}")),
    };

    let mut message =
        Map::from_iter([("role".into(), role.into()), ("content".into(), content.into())]);
    message.extend(fields);
    if !calls.is_empty() {
        calls.iter_mut().try_for_each(parse_arguments)?;
        message.insert("tool_calls".into(), calls.into());
    }
    Ok((message.into(), weighs))
}

fn part(part: &Value) -> Result<&str> {
    let text = part.as_str().or(part["text"].as_str());
    text.ok_or_else(|| error!(Data, "a part of its content is of type {}, not text", part["type"]))
}

/// OpenAI writes a call's arguments as a string of JSON, which templates would put in quotes again.
fn parse_arguments(call: &mut Value) -> Result<()> {
    let function = if call["function"].is_object() { &mut call["function"] } else { call };
    ensure!(function["name"].is_string(), Data, "a tool call has no `name`");
    if let Some(text) = function["arguments"].as_str() {
        function["arguments"] = serde_json::from_str(if text.is_empty() { "{}" } else { text })
            .map_err(|cause| error!(Data, "the arguments of a tool call are not JSON: {cause}"))?;
    }
    Ok(())
}

/// Whether the cell holds messages, as a list or as JSON text.
pub(super) fn are_in(row: &Row<'_>, column: &str) -> bool {
    let is_message = |item: &Value| item["role"].is_string() && item.get("content").is_some();
    match row.cell(column) {
        Ok(Value::String(text)) if text.starts_with('[') => {
            serde_json::from_str::<Vec<Value>>(text)
                .is_ok_and(|items| !items.is_empty() && items.iter().all(is_message))
        }
        cell => cell.is_ok_and(Value::is_array),
    }
}
