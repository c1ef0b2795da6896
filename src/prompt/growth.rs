//! Limits the lists and dicts that a chat template builds.
//!
//! minijinja adds lists lazily and shares the items of nested ones, at no cost in fuel. So a
//! template could double one until printing it never ends. We put filters into its code that
//! measure what it has built.

use std::cell::Cell;

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value};

/// The most items of a list that another is added to.
const MAX_ITEMS: usize = 1 << 16;
/// Data may nest 127 levels deep.
const MAX_DEPTH: usize = 160;
/// After these words, a bracket opens a list and no subscript.
const KEYWORDS: [&str; 9] = ["and", "elif", "else", "if", "in", "is", "not", "or", "filter"];

thread_local! {
    /// How many more items the template that this thread renders may build.
    static BUDGET: Cell<u64> = const { Cell::new(0) };
}

/// For the next rendering on this thread.
pub(super) fn allow(items: u64) {
    BUDGET.set(items);
}

pub(super) fn add_filters(jinja: &mut Environment<'_>) {
    jinja.add_filter("summand", summand);
    jinja.add_filter("measured", |value: Value| {
        if is_collection(&value) { charge(&value, MAX_DEPTH).map(|()| value) } else { Ok(value) }
    });
}

fn is_collection(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map)
}

fn summand(value: Value) -> Result<Value, Error> {
    let count = || Ok::<_, Error>(value.try_iter()?.take(MAX_ITEMS + 1).count());
    if is_collection(&value) && value.len().map_or_else(count, Ok)? > MAX_ITEMS {
        return Err(ErrorKind::OutOfFuel.into());
    }
    Ok(value)
}

/// Takes from the budget one for each item at any depth, and one for each 64 bytes of text.
fn charge(value: &Value, depth: usize) -> Result<(), Error> {
    let cost = 1 + value.as_str().map_or(0, |text| text.len() as u64 / 64);
    let (rest, depth) =
        BUDGET.get().checked_sub(cost).zip(depth.checked_sub(1)).ok_or(ErrorKind::OutOfFuel)?;
    BUDGET.set(rest);
    for item in is_collection(value).then(|| value.try_iter().ok()).into_iter().flatten().flatten()
    {
        charge(&if value.kind() == ValueKind::Map { value.get_item(&item)? } else { item }, depth)?;
    }
    Ok(())
}

/// The template with `summand` before each `+`, and with `measured` on each list or dict that it
/// writes out and on each value that it assigns.
pub(super) fn with_filters(source: &str) -> String {
    let (mut result, mut rest) = (String::new(), source);
    while let Some(at) = rest.find('{') {
        let tag = &rest[at..];
        let text_len = match tag.as_bytes().get(1) {
            _ if starts_statement(tag, "raw") => tag.find("endraw").unwrap_or(tag.len()),
            Some(b'#') => tag.find("#}").unwrap_or(tag.len()),
            Some(b'{' | b'%') => 0,
            _ => 1,
        };
        result += &rest[..at + text_len];
        rest = &tag[text_len..];
        if text_len == 0 {
            rest = &rest[copy_code(rest, &mut result)..];
        }
    }
    result + rest
}

fn is_in_name(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn starts_statement(tag: &str, keyword: &str) -> bool {
    let code = tag.strip_prefix("{%").map(|code| code.trim_start_matches(['-', '+']).trim_start());
    code.and_then(|code| code.strip_prefix(keyword))
        .is_some_and(|rest| !rest.starts_with(is_in_name))
}

/// Whether the code ends in a name, an item or a bracket, which `+` or `[` would then apply to.
fn ends_in_a_value(code: &str) -> bool {
    let code = code.trim_end();
    let (before, word) = code.split_at(code.trim_end_matches(is_in_name).len());
    let is_name = word.starts_with(|c: char| !c.is_ascii_digit()) && !KEYWORDS.contains(&word);
    is_name || (before.ends_with('.') && !word.is_empty()) || code.ends_with([')', ']', '}'])
}

/// Copies the tag that `source` starts with, and returns its length.
fn copy_code(source: &str, out: &mut String) -> usize {
    let end = if source.starts_with("{%") { "%}" } else { "}}" };
    let (mut is_target, mut is_value) = (starts_statement(source, "set"), false);
    // For each bracket that is open, whether it began a list or a dict.
    let (mut brackets, mut quote, mut is_escaped) = (Vec::new(), None, false);
    *out += &source[..2];
    for (at, c) in source.char_indices().skip(2) {
        let (before, rest) = source.split_at(at);
        let is_end = rest.strip_prefix(['-', '+']).unwrap_or(rest).starts_with(end);
        match (quote, c) {
            (Some(open), _) => {
                quote = quote.filter(|_| is_escaped || c != open);
                is_escaped = c == '\\' && !is_escaped;
            }
            _ if is_end && brackets.is_empty() => {
                *out += if is_value { ")|measured " } else { "" };
                return at;
            }
            (_, '"' | '\'') => quote = Some(c),
            (_, '(' | '[' | '{') => {
                let is_subscript =
                    ends_in_a_value(before) || before.trim_end().ends_with(['"', '\'']);
                let is_literal = c == '{' || (c == '[' && !is_subscript);
                *out += if is_literal { "(" } else { "" };
                brackets.push(is_literal);
            }
            (_, ')' | ']' | '}') if brackets.pop() == Some(true) => {
                *out += &format!("{c}|measured)");
                continue;
            }
            (_, '=') if is_target && brackets.is_empty() => {
                (is_target, is_value) = (false, true);
                *out += "=(";
                continue;
            }
            (_, '+') if ends_in_a_value(before) => *out += "|summand",
            _ => {}
        }
        out.push(c);
    }
    source.len()
}
