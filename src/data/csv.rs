//! CSV with a header, separated by commas, semicolons or tabs.

use csv::{ReaderBuilder, StringRecord};
use serde_json::Value;

use super::row::Row;
use super::table::{Records, Schema};
use crate::error::{Result, ensure};

const SEPARATORS: [u8; 3] = *b",;\t";
/// The header may come after a title of up to this many rows.
const TITLE_ROWS: usize = 10;
/// A last row that no text file holds. If it is not read as a row, an open quote swallowed it.
const END: &str = "\0";

pub(super) fn parse<S: Schema>(text: &str, schema: &S) -> Result<Records<S>> {
    let mut text = format!("{text}\n{END}");
    let (separator, header_at) = find_header(&text, schema);
    if separator == b'\t' && has_bare_quotes(&text) {
        text = with_every_cell_quoted(&text);
    }
    // A header typed as `a, b` shows that this space belongs to the separator, not to the text.
    let is_spaced = |(_, header): (_, StringRecord)| {
        header.len() > 1 && header.iter().skip(1).all(|name| name.starts_with(' '))
    };
    if rows(&text, separator).nth(header_at).is_some_and(is_spaced) {
        text = without_spaces_after(char::from(separator), &text);
    }
    let mut rows = rows(&text, separator).skip(header_at).peekable();
    let (_, header) = rows.next().unwrap_or_default();
    let names: Vec<_> = header.iter().collect();
    let form = schema.form(&names)?;

    let mut records = Vec::new();
    while let Some((line, row)) = rows.next() {
        if rows.peek().is_none() {
            ensure!(&row[0] == END, Data, "line {line}: a quote is opened and never closed");
            break;
        }
        // Spreadsheets leave empty cells at the ends of rows, and joined exports repeat the header.
        let fits = row.len() >= used(&header) && used(&row) <= header.len();
        ensure!(
            fits,
            Data,
            "line {line}: {} cells under a header of {}; put a cell in quotes if it holds `{}` or a line break",
            row.len(),
            header.len(),
            char::from(separator).escape_default()
        );
        if header.len() == 1 || row != header {
            let row = Row { names: &names, cells: row.iter().map(Value::from).collect() };
            records.push((
                line,
                schema.read(&row, &form).map_err(|fault| fault.at(format_args!("line {line}")))?,
            ));
        }
    }
    Ok((Some(form), records))
}

/// Whether the quotes in tab-separated text belong to its cells, as in GLUE's files, which have no
/// quoting. They do if every line is a whole row, and a cell starts with a quote without being a
/// quoted cell.
fn has_bare_quotes(text: &str) -> bool {
    let rows = || {
        text.lines()
            .filter(|line| !line.trim().is_empty() && *line != END)
            .skip_while(|line| !line.contains('\t'))
    };
    let tabs = rows().next().map(|header| header.matches('\t').count());
    let is_quoted = |inner: &str| {
        inner.strip_suffix('"').is_some_and(|inner| !inner.replace("\"\"", "").contains('"'))
    };
    rows().all(|row| Some(row.matches('\t').count()) == tabs)
        && rows()
            .flat_map(|row| row.split('\t'))
            .filter_map(|cell| cell.strip_prefix('"'))
            .any(|inner| !is_quoted(inner))
}

fn with_every_cell_quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('"', "\"\"").replace('\t', "\"\t\"").replace('\n', "\"\n\""))
}

/// Removes one space after each separator that is not within a quoted cell.
fn without_spaces_after(separator: char, text: &str) -> String {
    let mut result = String::with_capacity(text.len());
    let mut chars = text.chars().peekable();
    // A quote opens only at the start of a cell, or right after a quote that it doubles.
    let (mut quoted, mut may_open) = (false, true);
    while let Some(c) = chars.next() {
        result.push(c);
        let toggles = c == '"' && (quoted || may_open);
        quoted ^= toggles;
        may_open = toggles || c == separator || c == '\n';
        if c == separator && !quoted {
            chars.next_if_eq(&' ');
        }
    }
    result
}

/// The cells up to the last that is not blank.
fn used(row: &StringRecord) -> usize {
    row.len() - row.iter().rev().take_while(|cell| cell.trim().is_empty()).count()
}

/// The rows that are not blank, each with its first line.
fn rows(text: &str, separator: u8) -> impl Iterator<Item = (usize, StringRecord)> {
    let reader = ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes());
    // Valid text in memory, with rows of any length, cannot give an error.
    reader.into_records().flatten().filter(|row| used(row) > 0).map(|row| {
        // A row's position is where the one before it ended, ahead of any empty lines.
        let line = row.position().map_or(0, |at| {
            at.line() as usize
                + text.as_bytes()[at.byte() as usize..].iter().take_while(|&&b| b == b'\n').count()
        });
        (line, row)
    })
}

/// The separator and the row at which the wanted columns first appear. Without them, the first
/// row under the separator that splits it most, for the error to show.
fn find_header(text: &str, schema: &impl Schema) -> (u8, usize) {
    let header_at = |separator| {
        let mut widest = 0;
        rows(text, separator).take(TITLE_ROWS + 1).position(|(_, row)| {
            // A title is narrower than the table. Under a row as wide, `text` is a value.
            let is_first_of_table = used(&row) > widest;
            widest = widest.max(used(&row));
            is_first_of_table && schema.form(&row.iter().collect::<Vec<_>>()).is_ok()
        })
    };
    let found =
        SEPARATORS.into_iter().filter_map(|separator| Some((separator, header_at(separator)?)));
    found.min_by_key(|&(_, at)| at).unwrap_or_else(|| {
        let cells = |&separator: &u8| rows(text, separator).next().map(|(_, row)| row.len());
        (SEPARATORS.into_iter().max_by_key(cells).unwrap_or(b','), 0)
    })
}
