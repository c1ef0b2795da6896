//! Makes a conversation of a row: its messages, and the columns that belong with them.

use serde_json::{Value, json};

use super::columns::is_switch;
use super::exclusion::RowMarks;
use super::files::{Row, decode, decoded, is_empty};
use super::message::{self, Message};
use super::names::{HISTORY, SYSTEM, TOOLS, is_among};
use super::tools;
use crate::error::{Result, ensure, error};
use crate::prompt::conversation::{self, Conversation, REASONING, content, is_instruction};

/// Some of a conversation's messages.
pub(super) enum Source<'a> {
    Column(&'a str),
    /// A role and its text.
    Text(&'a str, String),
}

/// The conversation in `replies`. Any `prompt` comes before it, and is not learned.
pub(super) fn read(
    row: &Row<'_>,
    prompt: Option<Source<'_>>,
    replies: Source<'_>,
) -> Result<Conversation> {
    let mut own = Vec::new();
    if let Some(prompt) = prompt {
        own = listed(row, prompt)?;
        own.iter_mut().for_each(|message| message.is_learned = false);
    }
    own = joined(own, listed(row, replies)?)?;
    let is_padded = own.iter().any(|message| message.is_padded);
    let opening = own.iter().take_while(|message| is_instruction(&message.value)).count();

    let mut all: Vec<_> = own.drain(..opening).collect();
    // A column may only repeat what the messages hold.
    let earlier = history(row)?;
    let repeats = earlier.len() <= own.len()
        && earlier.iter().zip(&own).all(|(a, b)| a.value["content"] == b.value["content"]);
    all.extend(earlier.into_iter().filter(|_| !repeats));
    all.append(&mut own);
    while let Some((name, _)) = row.unread_of(&SYSTEM) {
        let system = match row.cell(name)? {
            parts @ Value::Array(_) => {
                let read =
                    message::read(json!({ "role": "system", "content": parts }), row, |_| None);
                content(&read.map_err(|fault| fault.at(format_args!("`{name}`")))?.value).into()
            }
            _ => row.text(name)?,
        };
        match all.first().map(|first| &first.value).filter(|first| is_instruction(first)) {
            Some(first) if first["content"].as_str().map(str::trim) == Some(system.trim()) => {}
            Some(_) => {
                return Err(error!(
                    Data,
                    "`{name}` differs from the conversation's system message; keep one of them (`.ignore_columns([\"{name}\"])`)"
                ));
            }
            None => all.insert(0, unlearned(conversation::message("system", &system))),
        }
    }
    add_reasoning(row, &mut all)?;

    let mut conversation = Conversation::default();
    for Message { value, is_learned, excluded, .. } in all {
        if is_learned && !excluded.is_empty() {
            conversation.excluded.insert(conversation.messages.len(), excluded);
        }
        conversation.push(value, is_learned);
    }
    while let Some((name, _)) = row.unread_of(&TOOLS) {
        match row.nested(name)?.into_owned() {
            Value::Null => {}
            Value::Array(tools) => conversation.tools.extend(tools),
            tool @ Value::Object(_) => conversation.tools.push(tool),
            _ => return Err(error!(Data, "`{name}` is not a list")),
        }
    }
    tools::unpad(&mut conversation, is_padded, row.has_padded_arguments)?;
    if let Value::Object(mut variables) = row.nested("chat_template_kwargs")?.into_owned() {
        variables.retain(|_, value| !value.is_null());
        conversation.variables = variables;
    }
    // These count as read in the rows where they are empty, too.
    for (name, cell) in row.unread() {
        let known: [&[&str]; 4] = [&SYSTEM, &HISTORY, &TOOLS, &REASONING];
        if is_empty(cell) && known.iter().any(|names| is_among(name, names)) {
            row.cell(name)?;
        }
    }
    Ok(conversation)
}

/// A prompt's messages and a completion's. The completion may repeat the prompt, as in UltraFeedback.
fn joined(mut prompt: Vec<Message>, mut completion: Vec<Message>) -> Result<Vec<Message>> {
    let has_system = prompt.first().is_some_and(|first| is_instruction(&first.value));
    let start = completion
        .iter()
        .take_while(|message| !has_system && is_instruction(&message.value))
        .count();
    if prompt.is_empty()
        || completion.get(start).is_none_or(|first| first.value["role"] != prompt[0].value["role"])
    {
        prompt.append(&mut completion);
        return Ok(prompt);
    }
    let said =
        |message: &Message| message.value["content"].as_str().map(|text| text.trim().to_owned());
    ensure!(
        prompt.iter().map(said).eq(completion[start..].iter().take(prompt.len()).map(said)),
        Data,
        "the completion starts a conversation of its own, but not with the prompt; name it alone (`.messages_column(..)`)"
    );
    completion.iter_mut().take(start + prompt.len()).for_each(|message| message.is_learned = false);
    Ok(completion)
}

fn unlearned(value: Value) -> Message {
    Message { value, ..Message::default() }
}

fn listed(row: &Row<'_>, source: Source<'_>) -> Result<Vec<Message>> {
    let name = match source {
        Source::Column(name) => name,
        Source::Text(role, text) => {
            let message = unlearned(conversation::message(role, &text));
            return Ok(vec![Message { is_learned: true, ..message }]);
        }
    };
    let list = match row.nested(name)?.into_owned() {
        Value::Null => return Err(error!(Data, "`{name}` is missing or null")),
        Value::Array(list) => Some(list),
        one if is_message(&one) => Some(vec![one]),
        Value::Object(columns) => transposed(&columns),
        _ => None,
    };
    let list = list.ok_or_else(|| error!(Data, "`{name}` is not a list of messages"))?;
    ensure!(!list.is_empty(), Data, "`{name}` has no messages");
    let read = |(index, given)| {
        let typed = |key: &str| row.typed(name).ok()?.get(index)?.get(key)?.as_str();
        message::read(given, row, typed)
            .map_err(|fault| fault.at(format_args!("message {} of `{name}`", index + 1)))
    };
    list.into_iter().enumerate().map(read).collect()
}

/// The `datasets` library stores a sequence of objects as an object of lists.
fn transposed(columns: &serde_json::Map<String, Value>) -> Option<Vec<Value>> {
    let len = columns.values().next()?.as_array()?.len();
    let field = |at: usize, (key, list): (&String, &Value)| {
        Some((key.clone(), list.as_array().filter(|list| list.len() == len)?[at].clone()))
    };
    (0..len).map(|at| columns.iter().map(|column| field(at, column)).collect()).collect()
}

/// The earlier turns, as messages or as pairs of a request and its reply. They are not learned.
fn history(row: &Row<'_>) -> Result<Vec<Message>> {
    let is_list =
        |cell: &Value| cell.is_array() || cell.as_str().is_some_and(|text| text.starts_with('['));
    let Some((name, _)) = row.unread_of(&HISTORY).filter(|(_, cell)| is_list(cell)) else {
        return Ok(Vec::new());
    };
    let mut messages = Vec::new();
    for turn in row.nested(name)?.as_array().into_iter().flatten() {
        let given = match turn.as_array().map(Vec::as_slice) {
            Some([request, reply]) => {
                vec![
                    json!({ "role": "user", "content": request }),
                    json!({ "role": "assistant", "content": reply }),
                ]
            }
            _ => vec![turn.clone()],
        };
        for given in given {
            let read = message::read(given, row, |_| None).map_err(|_| {
                error!(
                    Data,
                    "`{name}` is neither a list of messages nor of [request, reply] pairs; rewrite it, or train without it (`.ignore_columns([\"{name}\"])`)"
                )
            })?;
            messages.push(unlearned(read.value));
        }
    }
    Ok(messages)
}

/// A column of reasoning belongs to the last reply, unless that has it already.
fn add_reasoning(row: &Row<'_>, messages: &mut [Message]) -> Result<()> {
    let last =
        messages.last_mut().map(|last| &mut last.value).filter(|last| last["role"] == "assistant");
    if let Some(((name, _), reply)) =
        row.unread_of(&REASONING).filter(|(_, cell)| cell.is_string() && !is_switch(cell)).zip(last)
    {
        let reasoning = row.text(name)?;
        let holds = |key| reply[key].as_str().is_some_and(|text| text.contains(reasoning.trim()));
        if !holds("content") && !holds(REASONING[0]) {
            ensure!(
                reply.get(REASONING[0]).is_none(),
                Data,
                "`{name}` differs from the reasoning in the last reply; keep one of them (`.ignore_columns([\"{name}\"])`)"
            );
            reply[REASONING[0]] = reasoning.into();
        }
    }
    Ok(())
}

/// Leaves out of what is learned the replies that a row's lists mark so.
pub(super) fn apply(marks: &RowMarks, conversation: &mut Conversation) -> Result<()> {
    let messages = &conversation.messages;
    let replies: Vec<_> =
        (0..messages.len()).filter(|&at| messages[at]["role"] == "assistant").collect();
    for (name, allows) in &marks.lists {
        if allows.len() == messages.len() {
            conversation.learned.retain(|&index| allows[index]);
        } else if allows.len() == replies.len() {
            conversation
                .learned
                .retain(|index| replies.binary_search(index).is_ok_and(|at| allows[at]));
        } else {
            return Err(error!(
                Data,
                "`{name}` has {} values, for {} messages of which {} are replies; if it does not say what to learn, ignore it (`.ignore_columns([\"{name}\"])`)",
                allows.len(),
                messages.len(),
                replies.len()
            ));
        }
    }
    Ok(())
}

fn is_message(item: &Value) -> bool {
    let mut item = item.clone();
    decode(&mut item);
    [["role", "content"], ["from", "value"]]
        .iter()
        .any(|[role, content]| item[role].is_string() && item.get(content).is_some())
}

/// If the cell holds one message or several: whether they begin with a reply.
pub(super) fn start_with_a_reply(row: &Row<'_>, column: &str) -> Result<Option<bool>> {
    if !are_in(row, column) && !is_message(row.peek(column)?) {
        return Ok(None);
    }
    Ok(Some(listed(row, Source::Column(column))?[0].value["role"] == "assistant"))
}

/// Whether the cell holds messages, as a list or as text that spells one.
pub(super) fn are_in(row: &Row<'_>, column: &str) -> bool {
    match row.peek(column) {
        Ok(Value::String(text)) if text.starts_with('[') => decoded(text).is_ok_and(|list| {
            list.as_array().is_some_and(|items| !items.is_empty() && items.iter().all(is_message))
        }),
        cell => cell.is_ok_and(Value::is_array),
    }
}
