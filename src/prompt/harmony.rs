//! gpt-oss's replies, which are several messages in channels. They are shown as other models write
//! theirs: reasoning within `<think>`, and a call as JSON within `<tool_call>`.

use serde_json::{Value, json};

use super::conversation::message;
use super::marks::{THINK, THINK_END};

/// What the template puts before an answer.
pub(super) const FINAL: &str = "<|channel|>final<|message|>";
/// It ends each message, and so also the reasoning within a reply.
pub(crate) const END: &str = "<|end|>";
/// It ends a reply that calls a tool.
pub(super) const CALL: &str = "<|call|>";
const BODY: &str = "<|message|>";
const TAGS: [&str; 2] = ["<tool_call>", "</tool_call>"];

/// The text of a reply that is `spelled` with its special tokens. Unless it `is_whole`, the text of
/// any longer reply begins with this one.
pub(crate) fn shown(spelled: &str, is_whole: bool) -> String {
    let may_begin =
        |start: &str| spelled.starts_with(start) || (!is_whole && start.starts_with(spelled));
    if !may_begin("<|channel|>") && !may_begin(" to=") {
        return spelled.into();
    }
    let (mut text, mut messages) = (String::new(), spelled.split(END).peekable());
    while let Some(message) = messages.next() {
        let Some((header, body)) = message.split_once(BODY) else { continue };
        let recipient =
            header.split_once("to=").and_then(|(_, rest)| rest.split([' ', '<']).next());
        let [opening, closing] = match recipient {
            Some(name) => {
                let name = json!(name.strip_prefix("functions.").unwrap_or(name));
                [
                    format!("{}{{\"name\": {name}, \"arguments\": ", TAGS[0]),
                    format!("}}{}", TAGS[1]),
                ]
            }
            None if header.contains("analysis") => [THINK.into(), format!("{THINK_END}\n")],
            None => Default::default(),
        };
        let has_ended = is_whole || messages.peek().is_some();
        text.extend([opening.as_str(), body, if has_ended { &closing } else { "" }]);
    }
    text
}

/// Whether the answer itself has ended as a message does, which is how earlier turns teach it.
pub(crate) fn has_answered(spelled: &str) -> bool {
    spelled.ends_with(END) && spelled.contains(FINAL)
}

/// The assistant's message that the template takes for a reply which was [`shown`] as `text`.
pub(crate) fn as_message(text: &str) -> Value {
    let (thinking, answer) = text.rsplit_once(THINK_END).unwrap_or(("", text));
    let call = answer.split_once(TAGS[0]).and_then(|(_, rest)| rest.strip_suffix(TAGS[1]));
    match call.and_then(|call| serde_json::from_str::<Value>(call).ok()) {
        // Only a call keeps its reasoning in later prompts.
        Some(function) => json!({
            "role": "assistant",
            "thinking": thinking.trim_start_matches(THINK),
            "tool_calls": [{ "type": "function", "function": function }],
        }),
        None => message("assistant", answer.trim_start()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const THOUGHT: &str = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";

    #[test]
    fn a_reply_grows_into_its_whole_text() {
        let call = r#"<tool_call>{"name": "add", "arguments": {"a":1}}</tool_call>"#;
        for (spelled, text) in [
            ("<|channel|>final<|message|>Yes".into(), "Yes".into()),
            (format!("{THOUGHT}{FINAL}No<|end|>"), "<think>Hm.</think>\nNo".into()),
            (
                r#" to=functions.add<|channel|>commentary json<|message|>{"a":1}"#.into(),
                call.into(),
            ),
            (
                format!(
                    r#"{THOUGHT}<|channel|>commentary to=functions.add <|constrain|>json<|message|>{{"a":1}}"#
                ),
                format!("<think>Hm.</think>\n{call}"),
            ),
            (" too plain".to_owned(), " too plain".to_owned()),
        ] {
            assert_eq!(shown(&spelled, true), text);
            // A special token comes whole.
            let starts = (0..spelled.len()).map(|len| &spelled[..len]);
            for start in starts.filter(|it| it.matches('<').count() == it.matches('>').count()) {
                assert!(text.starts_with(&shown(start, false)), "{start}");
            }
        }
    }
}
