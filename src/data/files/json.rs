//! JSON objects: one to a line, in an array, or indented one after another.

use std::fmt;
use std::io::{BufRead, Bytes, Read};

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::Value;

use super::decode::{self, Stream, TextFile, unreadable};
use super::{Entries, Entry, Raw};
use crate::error::{Result, ensure, error};

pub(super) fn open(file: &TextFile) -> Result<Entries> {
    let mut stream = file.stream()?;
    let start = stream.fill_buf().map_err(unreadable)?.trim_ascii_start();
    let mut lines = start.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
    let (first, second) = (lines.next().unwrap_or_default(), lines.next().unwrap_or_default());
    let is_indented =
        first.starts_with(b"{") && (second.starts_with(b"\"") || first.ends_with(b"["));
    if first.starts_with(b"[") || is_indented {
        let mut values = Values { bytes: stream.bytes(), line: 1, array: None };
        return Ok(Box::new(std::iter::from_fn(move || values.next().transpose())));
    }
    let lines = file.lines()?.filter(|line| !line.as_ref().is_ok_and(|line| is_blank(&line.1)));
    Ok(Box::new(lines.map(|line| line.map(|(line, bytes)| entry(line, bytes)))))
}

fn is_blank(line: &[u8]) -> bool {
    line.trim_ascii().is_empty()
}

fn entry(line: usize, bytes: Vec<u8>) -> Entry {
    Entry { line, raw: decode::text(bytes).map(Raw::Json) }
}

/// Finds where each object ends, so that the whole array is never in memory. serde_json's own stream
/// would end at the first bad row, and at the `NaN` that Python writes.
struct Values {
    bytes: Bytes<Stream>,
    line: usize,
    /// The line of the `[` that is open.
    array: Option<usize>,
}

impl Values {
    fn byte(&mut self) -> Result<Option<u8>> {
        let byte = self.bytes.next().transpose().map_err(unreadable)?;
        self.line += usize::from(byte == Some(b'\n'));
        Ok(byte)
    }

    fn next(&mut self) -> Result<Option<Entry>> {
        loop {
            match (self.byte()?, self.array) {
                (Some(b'{'), _) => return self.object().map(Some),
                (Some(b'['), None) => self.array = Some(self.line),
                (Some(b']'), Some(_)) => self.array = None,
                (Some(b' ' | b'\t' | b'\n' | b','), _) => {}
                (Some(_), _) => {
                    return Err(error!(
                        Data,
                        "line {}: not a JSON object; each row must be one, such as {{\"text\": \"...\"}}",
                        self.line
                    ));
                }
                (None, None) => return Ok(None),
                (None, Some(line)) => {
                    return Err(error!(
                        Data,
                        "line {line}: the array is never closed, so the file may be cut off"
                    ));
                }
            }
        }
    }

    fn object(&mut self) -> Result<Entry> {
        let (line, mut bytes) = (self.line, vec![b'{']);
        let (mut depth, mut string) = (1_usize, Strings::default());
        while depth > 0 {
            let byte = self.byte()?.ok_or_else(|| {
                error!(Data, "line {line}: the object is never closed, so the file may be cut off")
            })?;
            match (string.holds(byte), byte) {
                (true, b'\n') => {
                    return Err(error!(
                        Data,
                        "line {}: a quote is opened and never closed; write a line break as \\n",
                        self.line - 1
                    ));
                }
                (false, b'{') => depth += 1,
                (false, b'}') => depth -= 1,
                _ => {}
            }
            bytes.push(byte);
            decode::check_size(bytes.len(), line)?;
        }
        Ok(entry(line, bytes))
    }
}

/// Follows JSON text byte by byte.
#[derive(Default)]
struct Strings {
    inside: bool,
    escaped: bool,
}

impl Strings {
    /// Whether this next byte is part of a string.
    fn holds(&mut self, byte: u8) -> bool {
        let is_quote = byte == b'"' && !self.escaped;
        self.escaped = self.inside && byte == b'\\' && !self.escaped;
        self.inside ^= is_quote;
        self.inside || is_quote
    }
}

/// An object's keys, repeated ones too, and its values. It starts in `line` of its file.
pub(super) fn parse(text: &str, line: usize) -> Result<(Vec<String>, Vec<Value>)> {
    let cause = match fields(text) {
        Ok(fields) => return Ok(fields),
        Err(cause) => cause,
    };
    let message = cause.to_string();
    ensure!(
        !message.starts_with("recursion limit"),
        Data,
        "lists and objects are nested deeper than the limit of 127 levels"
    );
    fields(&respelled(text, false)).map_err(|_| {
        let what = message.split(" at line ").next().unwrap_or_default();
        let place = match cause.line() {
            0 | 1 => String::new(),
            own => format!("line {}, ", line + own - 1),
        };
        error!(Data, "not a JSON object: {what} at {place}column {}", cause.column())
    })
}

/// The values that [`parse`] gave, with every number as a string of its own characters.
pub(super) fn as_typed(text: &str) -> Vec<Value> {
    fields(&respelled(text, true)).unwrap_or_default().1
}

/// With `null` for the `NaN` and `Infinity` that Python writes.
fn respelled(text: &str, quote_numbers: bool) -> String {
    let (mut result, mut word, mut strings) = (String::new(), String::new(), Strings::default());
    for c in text.chars() {
        let is_bare = !strings.holds(u8::try_from(c).unwrap_or(b'?'));
        if is_bare && (c.is_ascii_alphanumeric() || "+-.".contains(c)) {
            word.push(c);
            continue;
        }
        match std::mem::take(&mut word).as_str() {
            "NaN" | "Infinity" | "-Infinity" => result += "null",
            word if quote_numbers && word.parse::<f64>().is_ok() => {
                result += &format!("\"{word}\"")
            }
            word => result += word,
        }
        result.push(c);
    }
    result + &word
}

fn fields(text: &str) -> serde_json::Result<(Vec<String>, Vec<Value>)> {
    struct Fields;

    impl<'de> Visitor<'de> for Fields {
        type Value = (Vec<String>, Vec<Value>);

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            std::iter::from_fn(|| map.next_entry::<String, Value>().transpose()).collect()
        }
    }

    let mut parser = serde_json::Deserializer::from_str(text);
    let fields = parser.deserialize_map(Fields)?;
    parser.end().map(|()| fields)
}
