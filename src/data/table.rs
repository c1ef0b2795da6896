//! Reads the rows of a file in any of the formats that have columns.

use std::path::Path;

use super::row::Row;
use super::{csv, jsonl};
use crate::error::{ErrorKind, Result, ensure, error};

/// What a task wants of a table.
pub(super) trait Schema {
    /// Which columns to read, and how.
    type Form;
    type Record;

    /// An error if columns with these names hold nothing for the task.
    fn form(&self, names: &[&str]) -> Result<Self::Form>;

    fn read(&self, row: &Row<'_>, form: &Self::Form) -> Result<Self::Record>;

    /// What a file of plain text holds.
    fn plain(&self, _text: &str) -> Result<Self::Record> {
        Err(error!(
            Data,
            "plain text has no columns; the file's name should end in .jsonl, .csv or .tsv"
        ))
    }
}

/// The form of the rows, unless it is plain text, and each record with its line in the file, or 0.
pub(super) type Records<S> = (Option<<S as Schema>::Form>, Vec<(usize, <S as Schema>::Record)>);

pub(super) fn read<S: Schema>(path: &Path, schema: &S) -> Result<Records<S>> {
    let name = path.display();
    let parse: fn(&str, &S) -> Result<Records<S>> = match path
        .extension()
        .map(|extension| extension.to_string_lossy().to_lowercase())
        .as_deref()
    {
        Some("jsonl" | "ndjson" | "json") => jsonl::parse,
        Some("csv" | "tsv") => csv::parse,
        Some("txt" | "text" | "md") => |text, schema| Ok((None, vec![(0, schema.plain(text)?)])),
        _ if !path.is_file() => return Err(error!(Data, "there is no data file {name}")),
        _ => {
            return Err(error!(
                Data,
                "cannot tell the format of {name}: its name should end in .jsonl, .csv, .tsv or .txt"
            ));
        }
    };
    let text = crate::text::read(path, ErrorKind::Data)?;
    ensure!(!text.trim().is_empty(), Data, "{name} has nothing to learn from: it is empty");
    let records = parse(&text, schema).map_err(|fault| fault.at(&name))?;
    ensure!(!records.1.is_empty(), Data, "{name} has nothing to learn from: it has no rows");
    Ok(records)
}
