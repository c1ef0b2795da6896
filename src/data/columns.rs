//! Refuses a row that lacks a column, or whose unread columns may change what it means.

use serde_json::Value;

use super::ReadOptions;
use super::files::{Row, is_empty, listed};
use super::names::{HISTORY, SYSTEM, TOOLS, is_among, normalized};
use crate::error::{Result, ensure, error};
use crate::prompt::conversation::REASONING;

/// What a reply may depend on.
const INPUTS: [&str; 16] = [
    "article",
    "background",
    "choices",
    "context",
    "contexts",
    "document",
    "documents",
    "evidence",
    "input",
    "inputs",
    "options",
    "paragraph",
    "passage",
    "passages",
    "schema",
    "sql_context",
];
/// Perhaps a reply's reasoning.
const THOUGHTS: [&str; 3] = ["chain_of_thought", "cot", "thought"];
const REQUESTS: [&str; 4] = ["instruction", "prompt", "query", "question"];
const REPLIES: [&str; 6] = ["answer", "completion", "output", "response", "summary", "target"];
const HALVES: [&str; 7] =
    ["hypothesis", "premise", "question2", "sentence2", "text2", "text_b", "text_pair"];

/// Columns that together show another task: one of the first list, and one of the second.
const OTHER_TASKS: [(&[&str], &[&str], &str); 5] = [
    (
        &["chosen", "chosen_response", "response_j", "messages", "conversations", "prompt"],
        &["rejected", "rejected_response", "rejected_messages", "response_k"],
        "preferences (`.task(Task::Dpo)`); to learn only the better replies, name their column (`.completion_column(..)` or `.messages_column(..)`)",
    ),
    (
        &["anchor", "query", "text", "sentence"],
        &["positive", "negative", "pos", "neg"],
        "pairs for an embedding model (`.task(Task::Embed)`)",
    ),
    (
        &["tokens", "words", "text"],
        &["ner_tags", "pos_tags", "tags", "entities"],
        "words with tags for a tagger (`.task(Task::Tag)`)",
    ),
    (
        &["text", "sentence1", "premise", "question1", "text1"],
        &["text_pair", "sentence2", "hypothesis", "question2", "text2"],
        "pairs of texts to classify (`.task(Task::Classify)`)",
    ),
    (
        &["text", "sentence", "input_ids"],
        &["label", "labels", "label_text"],
        "texts to classify (`.task(Task::Classify)`)",
    ),
];

/// The column `name`, which has to be among `names`.
pub(super) fn needed(name: &str, names: &[&str], options: &ReadOptions) -> Result<String> {
    let is_there = options.sees(name, names);
    ensure!(is_there, Data, "there is no column `{name}`; the columns are {}", listed(names));
    Ok(name.into())
}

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
        "messages" | "conversations" | "prompt" => is_among(name, row.names),
        // Articles have tags too, but no tagger's row lacks its tokens.
        "tags" if text.is_some() => {
            row.unread_of(&["tokens", "words"]).and(row.unread_of(&[name])).is_some()
        }
        _ => row.unread_of(&[name]).is_some(),
    };
    match other_tasks(has) {
        Some(tasks) => Err(error!(
            Config,
            "the task is unclear: {tasks}. To train a language model on these rows as they are, say so (`.task(Task::CausalLm)`)"
        )),
        None => Ok(()),
    }
}

/// Whether a column or a key holds an image, audio or video, or says where one is.
pub(super) fn is_media(name: &str) -> bool {
    const KINDS: [&str; 6] = ["audio", "image", "img", "pixel", "video", "wav"];
    const FORMS: [&str; 9] =
        ["base64", "byte", "data", "file", "filename", "name", "path", "url", "value"];
    let name = normalized(name);
    let mut words =
        name.split('_').map(|word| word.trim_end_matches(|c: char| c == 's' || c.is_ascii_digit()));
    words.next().is_some_and(|first| KINDS.contains(&first))
        && words.all(|word| word.is_empty() || FORMS.contains(&word))
}

/// Whether a column under one of reasoning's names is only a switch or a filler, such as `on` or `N/A`.
pub(super) fn is_switch(cell: &Value) -> bool {
    let is_word = |text: &str| text.chars().all(|c| c.is_ascii_alphabetic() || "_-/".contains(c));
    let is_filler = |text: &str| is_word(text) || text.parse::<f64>().is_ok();
    cell.is_boolean()
        || cell.is_number()
        || cell.as_str().is_some_and(|text| is_filler(text.trim()))
}

/// What a row has been read as.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ReadAs {
    Text,
    Pair {
        is_alpaca: bool,
        is_chat: bool,
    },
    /// With whether the last message is a reply.
    Chat(bool),
    TextToClassify,
}

/// `read` gives the text that was read, with or without the last reply.
pub(super) fn check_unread(
    row: &Row<'_>,
    options: &ReadOptions,
    form: ReadAs,
    read: impl Fn(bool) -> String,
) -> Result<()> {
    let also: &[&[&str]] = match form {
        ReadAs::Text | ReadAs::Chat(false) => &[&REQUESTS, &REPLIES],
        // There `prompt` is the instruction in Alpaca's wording.
        ReadAs::Pair { is_alpaca: true, .. } => &[&["query", "question"]],
        ReadAs::Pair { .. } => &[&REQUESTS],
        ReadAs::Chat(true) => &[&["instruction"]],
        ReadAs::TextToClassify => &[&REQUESTS, &HALVES],
    };
    for (name, cell) in
        row.unread().filter(|(_, cell)| !is_empty(cell) && !options.allows_unused_columns)
    {
        let key = normalized(name);
        let is_in = |lists: &[&[&str]]| lists.iter().any(|names| names.contains(&&*key));
        let needs_a_chat = is_in(&[&SYSTEM, &HISTORY, &TOOLS])
            && matches!(form, ReadAs::Pair { is_chat: false, .. });
        if options.names_columns() && !needs_a_chat {
            continue;
        }
        ensure!(
            !is_media(name),
            Data,
            "the row has `{name}`, but only text can be learned from; leave such rows out (`.skip_bad_rows(true)`), or train on their text alone (`.ignore_columns([\"{name}\"])`)"
        );
        let is_thought = is_in(&[&REASONING, &THOUGHTS]) && !is_switch(cell);
        let matters = is_thought || is_in(&[&INPUTS, &SYSTEM, &HISTORY, &TOOLS]) || is_in(also);
        if !matters || is_within(cell, &read(is_thought || is_in(&[&REPLIES]))) {
            continue;
        }
        let remedy = match form {
            ReadAs::TextToClassify => format!("name the columns to read (`.text_column(..)`, `.text_pair_column(\"{name}\")`)"),
            ReadAs::Text => "name the columns to read (`.prompt_column(..)` and `.completion_column(..)`, or `.text_column(..)`)".into(),
            ReadAs::Chat(_) => "write it into the messages".into(),
            _ if needs_a_chat || is_in(&[&REASONING]) && cell.is_string() => {
                "make the rows chats (`.chat(true)`, or `.chat_template(..)` for a model without one)".into()
            }
            _ if is_thought || !cell.is_string() => "write it into the prompt's or the completion's text".into(),
            ReadAs::Pair { is_chat, .. } => {
                let chat = if is_chat { "`.chat(true)` " } else { "" };
                format!("put it into the prompt ({chat}`.prompt_template(\"{{{name}}}\\n\\n...\")`)")
            }
        };
        return Err(error!(
            Config,
            "the model would never see the column `{name}`; {remedy}, or train without it (`.ignore_columns([\"{name}\"])`)"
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
