//! JSON and tool calls in a text.

use serde_json::{Deserializer, Value};

/// The object or array that is all of the text.
pub(crate) fn parse(text: &str) -> Option<Value> {
    serde_json::from_str(text).ok().filter(|value: &Value| value.is_object() || value.is_array())
}

/// What stands in a block of Markdown code, if that is all of the text.
pub(super) fn unfenced(text: &str) -> Option<&str> {
    let code = text.trim().strip_prefix("```")?.strip_suffix("```")?;
    Some(code.strip_prefix("json").unwrap_or(code))
}

/// As in Python, 1 equals 1.0.
pub(super) fn are_equal(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| are_equal(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len()
                && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| are_equal(a, b)))
        }
        (Value::Number(a), Value::Number(b)) if a.is_f64() || b.is_f64() => {
            a.as_f64() == b.as_f64()
        }
        _ => a == b,
    }
}

pub(super) struct Call {
    pub name: String,
    pub arguments: Value,
}

/// Each object in the text with a `name` and its `arguments` or `parameters`, whatever tags a chat
/// template puts around it. Those within the model's reasoning do not count.
pub(super) fn calls(text: &str) -> Vec<Call> {
    let (mut rest, mut calls) = (text.rsplit("</think>").next().unwrap_or(text), Vec::new());
    while let Some(start) = rest.find('{') {
        let mut values = Deserializer::from_str(&rest[start..]).into_iter::<Value>();
        let found = values.next().and_then(|value| call(&value.ok()?));
        rest = &rest[start + if found.is_some() { values.byte_offset() } else { 1 }..];
        calls.extend(found);
    }
    calls
}

fn call(value: &Value) -> Option<Call> {
    let arguments = value.get("arguments").or(value.get("parameters"))?;
    // OpenAI's form spells them as text.
    let spelled = arguments.as_str().and_then(parse);
    Some(Call {
        name: value["name"].as_str()?.into(),
        arguments: spelled.unwrap_or(arguments.clone()),
    })
}

/// Whether the calls pair off, in any order.
pub(super) fn pair_off(a: &[Call], b: &[Call], are_alike: fn(&Call, &Call) -> bool) -> bool {
    let mut left = Vec::from_iter(b);
    let mut take = |a| left.iter().position(|b| are_alike(a, b)).map(|at| left.swap_remove(at));
    a.len() == b.len() && a.iter().all(|a| take(a).is_some())
}
