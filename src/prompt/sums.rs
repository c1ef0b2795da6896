//! Limits the lists that a chat template adds up.
//!
//! minijinja adds lists lazily, at no cost in fuel, so a template could double one without end.

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, Value};

/// The most items of a list that another is added to.
const MAX_ITEMS: usize = 1 << 16;

/// Puts the filter [`summand`] before each `+` in the template's code.
pub(super) fn with_checked_sums(source: &str) -> String {
    let (mut result, mut rest) = (String::new(), source);
    while let Some(at) = rest.find('{') {
        let tag = &rest[at..];
        let is_raw = tag.strip_prefix("{%").is_some_and(|code| {
            code.trim_start_matches(['-', '+'])
                .trim_start()
                .strip_prefix("raw")
                .is_some_and(|rest| rest.trim_start().starts_with(['-', '+', '%']))
        });
        let text_len = match tag.as_bytes().get(1) {
            _ if is_raw => tag.find("endraw").unwrap_or(tag.len()),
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

/// Copies the tag that `source` starts with, and returns its length.
fn copy_code(source: &str, out: &mut String) -> usize {
    let (mut depth, mut quote, mut is_escaped) = (0, None, false);
    for (at, c) in source.char_indices() {
        match (quote, c) {
            (Some(open), _) => {
                quote = quote.filter(|_| is_escaped || c != open);
                is_escaped = c == '\\' && !is_escaped;
            }
            (_, '"' | '\'') => quote = Some(c),
            (_, '{') => depth += 1,
            (_, '}') => depth -= 1,
            (_, '+') if !source[at + 1..].starts_with(['%', '}']) => {
                let before = source[..at].trim_end();
                let is_in_name = |c: char| c.is_alphanumeric() || c == '_';
                let word = &before[before.trim_end_matches(is_in_name).len()..];
                let is_name = word.starts_with(|c: char| !c.is_ascii_digit());
                let is_item = before[..before.len() - word.len()].ends_with('.');
                if is_name || is_item || before.ends_with([')', ']']) {
                    *out += "|summand";
                }
            }
            _ => {}
        }
        out.push(c);
        if depth == 0 {
            return at + 1;
        }
    }
    source.len()
}

pub(super) fn summand(value: Value) -> Result<Value, Error> {
    let is_list = matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable);
    let count = || Ok::<_, Error>(value.try_iter()?.take(MAX_ITEMS + 1).count());
    if is_list && value.len().map_or_else(count, Ok)? > MAX_ITEMS {
        return Err(ErrorKind::OutOfFuel.into());
    }
    Ok(value)
}
