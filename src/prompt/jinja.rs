//! Sets `minijinja` up as transformers sets up Jinja.

use std::fmt::Write;

use chrono::{NaiveDate, NaiveTime};
use fancy_regex::Regex;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

use super::growth;
use crate::error::{Result, ensure, error};

pub(super) const USUAL: &str = "template";
pub(super) const FOR_TOOLS: &str = "template for tools";
const MAX_SOURCE: usize = 1 << 20;

pub(super) fn environment(
    source: &str,
    for_tools: Option<&str>,
    date: Option<&str>,
) -> Result<Environment<'static>> {
    let mut jinja = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    jinja.set_syntax(syntax.expect("the default delimiters"));
    jinja.set_auto_escape_callback(|_| AutoEscape::None);
    jinja.set_recursion_limit(100);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_filter("tojson", to_json);
    growth::add_filters(&mut jinja);
    // Jinja has no such filter, and it joins lists at no cost in fuel.
    jinja.remove_filter("chain");
    jinja.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    // In minijinja `none` is iterable, and text is no sequence.
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map)
    });
    let date = date.and_then(|date| date.parse::<NaiveDate>().ok()).unwrap_or_default();
    jinja.add_function("strftime_now", move |format: &str| {
        let mut text = String::new();
        let written = write!(text, "{}", date.and_time(NaiveTime::MIN).format(format));
        written.map(|()| text).map_err(|_| invalid(format!("{format:?} is no format for a date")))
    });

    // Replies are found alike in every template, so the tags that mark them need only let text through.
    let tag = Regex::new(r"(\{%[-+]?\s*(end)?)generation(?=\s*[-+]?%\})").expect("a valid pattern");
    let transparent = |found: &fancy_regex::Captures<'_>| {
        format!("{}filter{}", &found[1], if found.get(2).is_some() { "" } else { " string" })
    };
    for (name, source) in [(USUAL, Some(source)), (FOR_TOOLS, for_tools)] {
        let Some(source) = source else { continue };
        ensure!(
            source.len() <= MAX_SOURCE,
            Config,
            "the chat template is longer than the limit of 1 MiB"
        );
        let source =
            tag.try_replacen(source, 0, transparent).map_or_else(|_| source.to_owned(), Into::into);
        jinja
            .add_template_owned(name, growth::with_filters(&source))
            .map_err(|cause| error!(Config, "the chat template is not valid Jinja: {cause}"))?;
    }
    Ok(jinja)
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

/// Python's `json.dumps`, whose spaces end up in the tokens.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| width.min(64));
    let usual = [if indent.is_some() { "," } else { ", " }, ": "].map(String::from);
    let separators = options.get::<Option<Vec<String>>>("separators")?.unwrap_or(usual.into());
    let style = Style {
        indent,
        separators: separators
            .try_into()
            .map_err(|_| invalid("`separators` must be a pair".into()))?,
        sorted: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        ascii: options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false),
    };
    options.assert_all_used()?;
    let mut text = String::new();
    style.write(value, 0, &mut text).map(|()| text)
}

/// What the filter `tojson` makes of a value.
pub(super) fn dumps(value: &serde_json::Value) -> Option<String> {
    let options = Kwargs::from_iter(std::iter::empty::<(&str, Value)>());
    to_json(&minijinja::value::Serde(value).into(), options).ok()
}

struct Style {
    indent: Option<usize>,
    separators: [String; 2],
    sorted: bool,
    ascii: bool,
}

impl Style {
    fn write(&self, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
        if depth > 128 || out.len() > 128 << 20 {
            return Err(Error::from(ErrorKind::OutOfFuel));
        }
        match value.kind() {
            ValueKind::None => *out += "null",
            ValueKind::Bool => *out += if value.is_true() { "true" } else { "false" },
            ValueKind::Number if value.is_integer() => *out += &value.to_string(),
            ValueKind::Number => *out += &python_float(value.clone().try_into()?),
            ValueKind::String => self.write_text(&value.to_string(), out),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
                self.write_items(value, depth, out)?
            }
            kind => {
                return Err(invalid(format!("a value that is {kind} cannot be written as JSON")));
            }
        }
        Ok(())
    }

    fn write_items(&self, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<_> = value.try_iter()?.take(1 << 22).collect();
        if is_map && self.sorted {
            items.sort();
        }
        let line = |depth: usize| {
            self.indent.map_or(String::new(), |width| format!("\n{:1$}", "", width * depth))
        };
        out.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            *out += if index > 0 { &self.separators[0] } else { "" };
            *out += &line(depth + 1);
            if is_map {
                self.write_text(&item.to_string(), out);
                *out += &self.separators[1];
            }
            self.write(&if is_map { value.get_item(item)? } else { item.clone() }, depth + 1, out)?;
        }
        if !items.is_empty() {
            *out += &line(depth);
        }
        out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn write_text(&self, text: &str, out: &mut String) {
        for c in serde_json::Value::from(text).to_string().chars() {
            if c.is_ascii() || !self.ascii {
                out.push(c);
            } else {
                c.encode_utf16(&mut [0; 2])
                    .iter()
                    .for_each(|unit| *out += &format!("\\u{unit:04x}"));
            }
        }
    }
}

/// Rust's `Debug` turns to an exponent where Python does, but gives it no sign or second digit.
fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    let parts =
        text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)));
    parts.map_or_else(|| text.clone(), |(digits, power)| format!("{digits}e{power:+03}"))
}
