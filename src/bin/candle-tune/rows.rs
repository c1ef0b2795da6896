//! Prints an answer for each row of the input, as text, JSON Lines or CSV.

use std::io::IsTerminal;
use std::ops::Range;
use std::path::PathBuf;

use candle_tune::Result;
use candle_tune::data::{TextRow, Texts};
use serde_json::{Map, Value};

use crate::console::Console;
use crate::flags;

/// Rows between two lines of progress.
const CHUNK: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Text,
    Json,
    Csv,
}

/// What a model says of one row.
#[derive(Clone, Default)]
pub struct Answer {
    /// One line.
    pub text: String,
    pub json: Map<String, Value>,
    /// Records of CSV.
    pub cells: Vec<Vec<String>>,
}

pub struct Printer<'a> {
    pub console: &'a Console,
    pub format: Format,
    /// The names of an answer's cells.
    pub header: Vec<String>,
    /// That for a row that is blank or bad.
    pub blank: Answer,
}

/// The file to read unless there is a `text`: the given one, or else standard input if that is no terminal.
pub fn source(text: Option<&String>, data: Option<&PathBuf>) -> Result<Option<PathBuf>> {
    if text.is_none() && data.is_none() && std::io::stdin().is_terminal() {
        return Err(flags::usage("give --text or --data, or texts on standard input"));
    }
    Ok(text.is_none().then(|| data.cloned().unwrap_or("-".into())))
}

impl Printer<'_> {
    /// Prints as it goes. `answer` gives those of a range of the rows.
    pub fn print(
        &self,
        texts: &Texts,
        doing: &str,
        mut answer: impl FnMut(Range<usize>) -> Result<Vec<Answer>>,
    ) -> Result<()> {
        let rows = Vec::from_iter(texts.rows());
        let mut columns = Vec::<&str>::new();
        for name in
            rows.iter().filter(|_| self.format == Format::Csv).flat_map(|row| row.columns.keys())
        {
            columns.extend((!columns.contains(&&**name)).then_some(&**name));
        }
        let mut text = String::new();
        if self.format == Format::Csv {
            let own = columns
                .iter()
                .map(|name| renamed(name, |it| self.header.iter().any(|own| own == it), &columns));
            text = record(own.chain(self.header.clone()));
        }
        let mut left_out = texts.rows_left_out().iter().peekable();
        for start in (0..rows.len()).step_by(CHUNK) {
            let end = rows.len().min(start + CHUNK);
            for (at, answer) in (start..).zip(answer(start..end)?) {
                while let Some(&(_, line)) = left_out.next_if(|&&(before, _)| before <= at) {
                    text += &self.lines(&self.blank, Some(line), None, &columns);
                }
                text += &self.lines(&answer, rows[at].line, Some(rows[at]), &columns);
            }
            self.console.print(&std::mem::take(&mut text))?;
            if end < rows.len() {
                self.console.count(doing, end, rows.len(), "example");
            }
        }
        self.console.print(&String::from_iter(
            left_out.map(|&(_, line)| self.lines(&self.blank, Some(line), None, &columns)),
        ))
    }

    fn lines(
        &self,
        answer: &Answer,
        line: Option<usize>,
        row: Option<TextRow<'_>>,
        columns: &[&str],
    ) -> String {
        match self.format {
            Format::Text => format!("{}\n", answer.text),
            Format::Json => {
                let mut json = answer.json.clone();
                json.insert("line".into(), line.into());
                for own in row.iter().map(|row| row.columns) {
                    let names = Vec::from_iter(own.keys().map(String::as_str));
                    let is_taken = |name: &str| name == "line" || answer.json.contains_key(name);
                    json.extend(
                        own.iter()
                            .map(|(name, cell)| (renamed(name, is_taken, &names), cell.clone())),
                    );
                }
                format!("{}\n", Value::Object(json))
            }
            Format::Csv => {
                let own =
                    columns.iter().map(|&name| match row.and_then(|row| row.columns.get(name)) {
                        None | Some(Value::Null) => String::new(),
                        Some(Value::String(text)) => text.clone(),
                        Some(other) => other.to_string(),
                    });
                let empty = [vec![String::new(); self.header.len()]];
                let records = if answer.cells.is_empty() { &empty[..] } else { &answer.cells };
                records.iter().map(|cells| record(own.clone().chain(cells.clone()))).collect()
            }
        }
    }
}

/// A column keeps its name unless the answer has it, and then avoids the `others` too.
fn renamed(name: &str, is_taken: impl Fn(&str) -> bool, others: &[&str]) -> String {
    let mut new = name.to_owned();
    while is_taken(&new) || (new != name && others.contains(&&*new)) {
        new.insert_str(0, "input_");
    }
    new
}

/// Every cell but a number is quoted. One that a spreadsheet would run gets an apostrophe in front.
fn record(cells: impl Iterator<Item = String>) -> String {
    let cell = |text: String| {
        if text.is_empty()
            || text.parse::<f64>().is_ok_and(f64::is_finite) && !text.starts_with('+')
        {
            return text;
        }
        let is_formula = text.starts_with(['\t', '\r'])
            || text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
        format!("\"{}{}\"", if is_formula { "'" } else { "" }, text.replace('"', "\"\""))
    };
    Vec::from_iter(cells.map(cell)).join(",") + "\n"
}

/// With no more digits than tell it from the next `f32`.
pub fn number(value: f32) -> Value {
    value.to_string().parse::<f64>().ok().into()
}

pub fn object(json: Value) -> Map<String, Value> {
    if let Value::Object(fields) = json { fields } else { Map::new() }
}
