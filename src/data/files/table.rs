//! Reads a file's rows, a chunk at a time and on all cores.

use std::collections::HashSet;

use rayon::prelude::*;
use serde_json::Value;

use super::{Entries, Entry, Raw, Row, Schema, json};
use crate::data::ReadOptions;
use crate::error::{Error, ErrorKind, Result, ensure, error};

/// A chunk ends at whichever of these comes first.
const CHUNK_ROWS: usize = 2048;
const CHUNK_BYTES: usize = 2 << 20;

/// What came of reading a file, besides its rows.
#[derive(Clone, Debug, Default)]
pub(in crate::data) struct Remarks {
    pub skipped: usize,
    pub warnings: Vec<String>,
    /// The columns that some row has, and that were not read there.
    pub unused: Vec<String>,
    /// For each row that was blank or skipped: how many were read before it, and its line.
    pub left_out: Vec<(usize, usize)>,
}

/// The rows that could not be read.
struct Faults {
    unit: &'static str,
    skips: bool,
    count: usize,
    first: Option<Error>,
}

impl Faults {
    fn pass<T>(&mut self, line: usize, result: Result<T>) -> Result<Option<T>> {
        match result.map_err(|fault| fault.at(format_args!("{} {line}", self.unit))) {
            Err(fault) if self.skips && fault.kind() == ErrorKind::Data => {
                self.count += 1;
                self.first.get_or_insert(fault);
                Ok(None)
            }
            result => result.map(Some),
        }
    }
}

/// Rows, and any error that ends the file after them.
type Chunk = (Vec<Entry>, Result<()>);

pub(in crate::data) struct Table<'a, F> {
    pub form: F,
    header: Vec<String>,
    ignored: &'a [String],
    first: Chunk,
    entries: Entries,
    faults: Faults,
    remarks: Remarks,
}

impl<'a, F: Sync> Table<'a, F> {
    /// JSON has no `header`, so its first row stands for one.
    pub(super) fn new(
        schema: &impl Schema<Form = F>,
        header: Vec<String>,
        mut entries: Entries,
        unit: &'static str,
        options: &'a ReadOptions,
    ) -> Result<Self> {
        let mut faults = Faults { unit, skips: options.skip_bad_rows, count: 0, first: None };
        let recognize = |row: &Row<'_>| match (schema.form(row.names), row.as_a_table()) {
            (Ok(form), _) if !row.unread().any(|(_, cell)| cell.is_object()) => Ok(form),
            (_, Some(advice)) => Err(error!(Data, "{advice}")),
            (form, None) => form,
        };
        let mut remarks = Remarks::default();
        let form = loop {
            if !header.is_empty() {
                break schema.form(&header.iter().map(String::as_str).collect::<Vec<_>>())?;
            }
            let Some(Entry { line, raw }) = entries.next().transpose()? else {
                let empty = || error!(Data, "there is nothing to learn from: it is empty");
                return Err(faults.first.unwrap_or_else(empty));
            };
            let form = |raw| Ok((with_row(&raw, &[], &[], line, recognize)?, raw));
            if let Some((Some(form), raw)) = faults.pass(line, raw.and_then(form))? {
                entries = Box::new([Ok(Entry { line, raw: Ok(raw) })].into_iter().chain(entries));
                break form;
            }
            remarks.left_out.push((0, line));
        };
        let first = next_chunk(&mut entries);
        Ok(Self { form, header, ignored: &options.named.ignored, first, entries, faults, remarks })
    }

    /// What `read` makes of the first row that it can.
    pub fn peek<T>(&self, read: impl Fn(&Row<'_>) -> Result<T>) -> Option<T> {
        let header: Vec<_> = self.header.iter().map(String::as_str).collect();
        self.first.0.iter().find_map(|Entry { line, raw }| {
            with_row(raw.as_ref().ok()?, &header, self.ignored, *line, &read).ok()?
        })
    }

    /// Hands `keep` what `convert` makes of each row, with its line, in the file's order.
    pub fn read<T: Send>(
        mut self,
        convert: impl Fn(&Row<'_>, &F) -> Result<T> + Sync,
        mut keep: impl FnMut(Vec<(usize, T)>),
    ) -> Result<Remarks> {
        let ((mut chunk, mut end), mut remarks) = (self.first, self.remarks);
        let header: Vec<_> = self.header.iter().map(String::as_str).collect();
        let convert = |row: &Row<'_>| {
            Ok((convert(row, &self.form)?, row.unused().map(String::from).collect::<Vec<_>>()))
        };
        let convert = |Entry { line, raw }| {
            let is_an_empty_line = matches!(raw, Ok(Raw::Blank { is_an_empty_line: true }));
            let result = raw.and_then(|raw| with_row(&raw, &header, self.ignored, line, convert));
            (line, is_an_empty_line, result)
        };
        let (mut listed, mut rows, mut empty_lines) = (HashSet::new(), 0, Vec::new());
        while !chunk.is_empty() {
            let goes_on = end.is_ok();
            let (next, results): (_, Vec<_>) = rayon::join(
                || goes_on.then(|| next_chunk(&mut self.entries)),
                || chunk.into_par_iter().map(&convert).collect(),
            );
            let mut passed = Vec::with_capacity(results.len());
            for (line, is_an_empty_line, result) in results {
                // Editors leave empty lines at the end, so one is a row only if more follows.
                if is_an_empty_line {
                    empty_lines.push((rows, line));
                    continue;
                }
                remarks.left_out.append(&mut empty_lines);
                let Some((value, unused)) = self.faults.pass(line, result)?.flatten() else {
                    remarks.left_out.push((rows, line));
                    continue;
                };
                let is_new = |name: &String| !listed.contains(name) && listed.insert(name.clone());
                remarks.unused.extend(unused.into_iter().filter(is_new));
                passed.push((line, value));
                rows += 1;
            }
            keep(passed);
            (chunk, end) = next.unwrap_or((Vec::new(), end));
        }
        end?;
        match self.faults.first {
            Some(fault) if rows == 0 => return Err(fault.at("every row is bad")),
            Some(fault) => remarks.warnings.push(format!("the first bad row is at {fault}")),
            None => {}
        }
        ensure!(rows > 0, Data, "it has no rows");
        Ok(Remarks { skipped: self.faults.count, ..remarks })
    }
}

/// The rows before an error come first, so that the file's first fault is the one reported.
fn next_chunk(entries: &mut Entries) -> Chunk {
    fn size(value: &Value) -> usize {
        8 + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(size).sum(),
            Value::Object(fields) => fields.values().map(size).sum(),
            _ => 0,
        }
    }
    let (mut chunk, mut bytes) = (Vec::new(), 0);
    while chunk.len() < CHUNK_ROWS && bytes < CHUNK_BYTES {
        let entry = match entries.next() {
            Some(Ok(entry)) => entry,
            Some(Err(fault)) => return (chunk, Err(fault)),
            None => break,
        };
        bytes += match &entry.raw {
            Ok(Raw::Json(text)) => text.len(),
            Ok(Raw::Csv(cells) | Raw::Parquet(cells, _)) => cells.iter().map(size).sum(),
            Ok(Raw::Blank { .. }) | Err(_) => 0,
        };
        chunk.push(entry);
    }
    (chunk, Ok(()))
}

/// `None` for a blank row.
fn with_row<T>(
    raw: &Raw,
    header: &[&str],
    ignored: &[String],
    line: usize,
    read: impl FnOnce(&Row<'_>) -> Result<T>,
) -> Result<Option<T>> {
    match raw {
        Raw::Blank { .. } => Ok(None),
        Raw::Csv(cells) | Raw::Parquet(cells, _) => {
            let mut row = Row::new(header, cells, None, ignored);
            row.has_padded_arguments = matches!(raw, Raw::Parquet(_, true));
            row.lacks_nulls = matches!(raw, Raw::Csv(_));
            read(&row).map(Some)
        }
        Raw::Json(text) => {
            let (names, cells) = json::parse(text, line)?;
            let names: Vec<_> = names.iter().map(String::as_str).collect();
            read(&Row::new(&names, &cells, Some(text), ignored)).map(Some)
        }
    }
}
