//! Refuses a row whose unread columns may change what it means.

use serde_json::Value;

use super::ReadOptions;
use super::files::{Row, is_empty, normalized, same};
use super::messages::{HISTORY, SYSTEM, TOOLS};
use crate::error::{Result, error};
use crate::prompt::conversation::REASONING;

pub(super) const MEDIA: [&str; 14] = [
    "audio",
    "audio_path",
    "audios",
    "image",
    "image_path",
    "image_paths",
    "image_url",
    "image_urls",
    "images",
    "img",
    "pixel_values",
    "video",
    "video_path",
    "videos",
];
/// What a reply may depend on, and what may belong to it.
const INPUTS: [&str; 19] = [
    "background",
    "chain_of_thought",
    "choices",
    "context",
    "contexts",
    "cot",
    "document",
    "documents",
    "evidence",
    "input",
    "inputs",
    "knowledge",
    "options",
    "paragraph",
    "passage",
    "passages",
    "schema",
    "sql_context",
    "thought",
];
const REQUESTS: [&str; 4] = ["instruction", "prompt", "query", "question"];
const REPLIES: [&str; 6] = ["answer", "completion", "output", "response", "summary", "target"];

/// Columns that together show another task: one of the first list, and one of the second.
const OTHER_TASKS: [(&[&str], &[&str], &str); 5] = [
    (
        &["chosen", "chosen_response", "response_j", "messages", "conversations", "prompt"],
        &["rejected", "rejected_response", "rejected_messages", "response_k"],
        "preferences for DPO, which candle-tune cannot train on; to learn the better replies, name their column (--completion-column or --messages-column)",
    ),
    (
        &["anchor", "query", "text", "sentence"],
        &["positive", "negative", "pos", "neg"],
        "pairs for an embedding model, which candle-tune cannot train",
    ),
    (
        &["tokens", "words", "text"],
        &["ner_tags", "pos_tags", "tags", "entities"],
        "words with tags for a tagger, which candle-tune cannot train",
    ),
    (
        &["text", "sentence1", "premise", "question1", "text1"],
        &["text_pair", "sentence2", "hypothesis", "question2", "text2"],
        "pairs of texts to classify (--task classify)",
    ),
    (
        &["text", "sentence", "input_ids"],
        &["label", "labels", "label_text"],
        "texts to classify (--task classify)",
    ),
];

/// What rows with these columns may be for instead of a language model.
pub(super) fn other_tasks(has: impl Fn(&str) -> bool) -> Option<String> {
    let fitting = OTHER_TASKS.iter().filter_map(|(firsts, seconds, task)| {
        let [first, second] = [firsts, seconds].map(|names| names.iter().find(|name| has(name)));
        Some(format!("`{}` and `{}` suggest {task}", first?, second?))
    });
    fitting.reduce(|all, next| format!("{all}; {next}"))
}

/// For a row that has been read as a language model's. `text` is its column, if it is a text.
pub(super) fn check_task(row: &Row<'_>, text: Option<&str>, is_tokens: bool) -> Result<()> {
    let has = |name: &str| match name {
        "text" => text.is_some(),
        "input_ids" => is_tokens,
        "messages" | "conversations" | "prompt" => row.names.iter().any(|own| same(own, name)),
        // Articles have tags too, but no tagger's row lacks its tokens.
        "tags" if text.is_some() => {
            row.unread_of(&["tokens", "words"]).and(row.unread_of(&[name])).is_some()
        }
        _ => row.unread_of(&[name]).is_some(),
    };
    match other_tasks(has) {
        Some(tasks) => Err(error!(
            Config,
            "the task is unclear: {tasks}. To train a language model on these rows as they are, say so (--task causal-lm)"
        )),
        None => Ok(()),
    }
}

/// What a row has been read as.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ReadAs {
    Text,
    Pair,
    Instruction,
    /// With whether the last message is a reply.
    Chat(bool),
    TextToClassify,
}

/// `read` gives all the text that was read.
pub(super) fn check_unread(
    row: &Row<'_>,
    options: &ReadOptions,
    form: ReadAs,
    read: impl Fn() -> String,
) -> Result<()> {
    if options.names_columns() || options.allows_unused_columns {
        return Ok(());
    }
    let also: &[&[&str]] = match form {
        ReadAs::Text => &[&REQUESTS, &REPLIES],
        ReadAs::Pair | ReadAs::TextToClassify => &[&REQUESTS],
        ReadAs::Instruction | ReadAs::Chat(true) => &[],
        ReadAs::Chat(false) => &[&REQUESTS, &REPLIES],
    };
    for (name, cell) in row.unread().filter(|(_, cell)| !is_empty(cell)) {
        let key = normalized(name);
        let is_in = |lists: &[&[&str]]| lists.iter().any(|names| names.contains(&&*key));
        let is_switch =
            || is_in(&[&REASONING]) && cell.as_str().is_none_or(|text| !text.trim().contains(' '));
        if is_in(&[&MEDIA]) {
            return Err(error!(
                Data,
                "the row has `{name}`, but only text can be learned from; leave such rows out (--skip-bad-rows), or train on their text alone (--ignore-columns {name})"
            ));
        }
        let matters = is_in(&[&INPUTS, &SYSTEM, &HISTORY, &TOOLS, &REASONING]) || is_in(also);
        if !matters || is_switch() || is_within(cell, &read()) {
            continue;
        }
        let remedy = if form == ReadAs::TextToClassify {
            format!("name the columns to read (--text-column, --text-pair-column {name})")
        } else if is_in(&[&SYSTEM, &HISTORY, &TOOLS])
            && matches!(form, ReadAs::Pair | ReadAs::Instruction)
        {
            "make the rows chats (--chat, or --chat-template for a model without one), put it into the prompt (--prompt-template)".into()
        } else {
            format!(
                "put it into the prompt (--prompt-template \"{{{name}}}\\n\\n...\"), name the columns to read (--prompt-column, --completion-column, --text-column, --messages-column)"
            )
        };
        return Err(error!(
            Config,
            "the model would never see the column `{name}`; {remedy}, or train without it (--ignore-columns {name})"
        ));
    }
    Ok(())
}

/// Whether the cell only repeats what is in `text`. Of a list, the first texts stand for all.
fn is_within(cell: &Value, text: &str) -> bool {
    match cell {
        Value::String(own) => text.contains(own.trim()),
        Value::Array(items) => items.iter().take(8).all(|item| is_within(item, text)),
        Value::Object(fields) => fields
            .iter()
            .filter(|(key, _)| !["role", "from"].contains(&key.as_str()))
            .take(8)
            .all(|(_, value)| is_within(value, text)),
        Value::Null => true,
        other => text.contains(&other.to_string()),
    }
}
