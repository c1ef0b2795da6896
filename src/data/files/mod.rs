//! Reads the rows of a file in any container, a chunk at a time and on all cores.

mod csv;
pub(super) mod decode;
mod json;
#[cfg(feature = "parquet")]
mod parquet;
mod row;

use std::path::{Path, PathBuf};

use rayon::prelude::*;
use serde_json::Value;

use decode::TextFile;
pub(super) use row::{Row, listed, same};

use crate::checkpoint::{HubOptions, data_set_file};
use crate::error::{Error, ErrorKind, Result, ensure, error};

/// A chunk ends at whichever of these comes first.
const CHUNK_ROWS: usize = 2048;
const CHUNK_BYTES: usize = 2 << 20;

/// What a task wants of a table.
pub(super) trait Schema: Sync {
    /// Which columns to read, and how.
    type Form: Sync;

    /// An error if columns with these names hold nothing for the task.
    fn form(&self, names: &[&str]) -> Result<Self::Form>;
}

/// A row before it is parsed.
enum Raw {
    Json(String),
    Cells(Vec<Value>),
}

struct Entry {
    line: usize,
    /// An error here is this row's alone.
    raw: Result<Raw>,
}

/// An error among these ends the file.
type Entries = Box<dyn Iterator<Item = Result<Entry>> + Send>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Container {
    Json,
    Separated(u8),
    Parquet,
    Plain,
}

/// A file that is there, of a kind that can be read.
#[derive(Clone, Debug)]
pub(super) struct DataFile {
    /// As the user gave it.
    pub name: String,
    path: PathBuf,
    container: Container,
}

/// What came of reading a file, besides its rows.
#[derive(Clone, Debug, Default)]
pub(super) struct Remarks {
    pub skipped: usize,
    pub warnings: Vec<String>,
}

impl DataFile {
    pub fn find(given: &Path, hub: &HubOptions) -> Result<Self> {
        let name = given.display().to_string();
        let path = match name.strip_prefix("hf://") {
            Some(address) => data_set_file(address, hub)?,
            None => given.into(),
        };
        ensure!(
            path.exists(),
            Data,
            "there is no data file {name}{}",
            if given.extension().is_none() || name.contains("://") {
                "; a file on the hub is written hf://datasets/OWNER/NAME/FILE"
            } else {
                ""
            }
        );
        ensure!(path.is_file(), Data, "{name} is a folder or a pipe; give the files themselves");
        let lower = name.to_lowercase();
        let mut extensions = lower.rsplit('.').map(str::trim).skip_while(|part| *part == "gz");
        let container = match extensions.next().unwrap_or_default() {
            "jsonl" | "ndjson" | "json" => Container::Json,
            "csv" => Container::Separated(b','),
            "tsv" | "tab" => Container::Separated(b'\t'),
            "parquet" | "pq" => Container::Parquet,
            "txt" | "text" | "md" => Container::Plain,
            _ => {
                return Err(error!(
                    Data,
                    "cannot tell the format of {name}: its name should end in .jsonl, .json, .csv, .tsv, .parquet or .txt, and may add .gz"
                ));
            }
        };
        Ok(Self { name, path, container })
    }

    pub fn is_plain(&self) -> bool {
        self.container == Container::Plain
    }

    pub fn text(&self, remarks: &mut Remarks) -> Result<TextFile> {
        let file = TextFile::open(&self.path)?;
        if file.is_windows_1252() {
            remarks.warnings.push("it is not UTF-8, and was read as Windows-1252".into());
        }
        Ok(file)
    }

    /// Errors from here and from the table do not name the file.
    pub fn table<S: Schema>(&self, schema: &S, skips_bad_rows: bool) -> Result<Table<S::Form>> {
        let mut remarks = Remarks::default();
        let (header, mut entries) = match self.container {
            Container::Json => (Vec::new(), json::open(&self.text(&mut remarks)?)?),
            Container::Separated(usual) => csv::open(&self.text(&mut remarks)?, usual, schema)?,
            #[cfg(feature = "parquet")]
            Container::Parquet => parquet::open(&self.path)?,
            #[cfg(not(feature = "parquet"))]
            Container::Parquet => {
                return Err(error!(Data, "it needs candle-tune's `parquet` feature"));
            }
            Container::Plain => {
                return Err(error!(
                    Data,
                    "plain text has no columns; the file's name should end in .jsonl, .csv or .tsv"
                ));
            }
        };
        let unit = if self.container == Container::Parquet { "row" } else { "line" };
        let mut faults = Faults { unit, skips: skips_bad_rows, count: 0, first: None };
        let form = if header.is_empty() {
            // The first row of JSON stands for the header.
            loop {
                let Some(Entry { line, raw }) = entries.next().transpose()? else {
                    let empty = || error!(Data, "there is nothing to learn from: it is empty");
                    return Err(faults.first.unwrap_or_else(empty));
                };
                let recognize = |row: &Row<'_>| match (schema.form(row.names), row.as_a_table()) {
                    (Ok(form), _)
                        if row
                            .names
                            .iter()
                            .all(|name| !row.cell(name).is_ok_and(Value::is_object)) =>
                    {
                        Ok(form)
                    }
                    (_, Some(advice)) => Err(error!(Data, "{advice}")),
                    (form, None) => form,
                };
                let form = |raw| Ok((with_row(&raw, &[], line, recognize)?, raw));
                if let Some((form, raw)) = faults.pass(line, raw.and_then(form))? {
                    entries =
                        Box::new([Ok(Entry { line, raw: Ok(raw) })].into_iter().chain(entries));
                    break form;
                }
            }
        } else {
            schema.form(&header.iter().map(String::as_str).collect::<Vec<_>>())?
        };
        Ok(Table { form, header, entries, faults, remarks })
    }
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

pub(super) struct Table<F> {
    pub form: F,
    header: Vec<String>,
    entries: Entries,
    faults: Faults,
    remarks: Remarks,
}

impl<F: Sync> Table<F> {
    /// Hands `keep` what `convert` makes of each row and its line, in the file's order.
    pub fn read<T: Send>(
        self,
        convert: impl Fn(&Row<'_>, &F, usize) -> Result<T> + Sync,
        mut keep: impl FnMut(Vec<T>),
    ) -> Result<Remarks> {
        let Self { form, header, mut entries, mut faults, mut remarks } = self;
        let header: Vec<_> = header.iter().map(String::as_str).collect();
        let convert = |Entry { line, raw }| {
            (
                line,
                raw.and_then(|raw| with_row(&raw, &header, line, |row| convert(row, &form, line))),
            )
        };
        let (mut chunk, mut end) = next_chunk(&mut entries);
        let mut rows = 0;
        while !chunk.is_empty() {
            let goes_on = end.is_ok();
            let (next, results): (_, Vec<_>) = rayon::join(
                || goes_on.then(|| next_chunk(&mut entries)),
                || chunk.into_par_iter().map(&convert).collect(),
            );
            let passed = results.into_iter().map(|(line, result)| faults.pass(line, result));
            let passed = passed.filter_map(Result::transpose).collect::<Result<Vec<_>>>()?;
            rows += passed.len();
            keep(passed);
            (chunk, end) = next.unwrap_or((Vec::new(), end));
        }
        end?;
        match faults.first {
            Some(fault) if rows == 0 => return Err(fault.at("every row is bad")),
            Some(fault) => remarks.warnings.push(format!("the first bad row is at {fault}")),
            None => {}
        }
        ensure!(rows > 0, Data, "there is nothing to learn from: it has no rows");
        Ok(Remarks { skipped: faults.count, ..remarks })
    }
}

/// The rows before an error come first, so that the file's first fault is the one reported.
fn next_chunk(entries: &mut Entries) -> (Vec<Entry>, Result<()>) {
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
            Ok(Raw::Cells(cells)) => cells.iter().map(size).sum(),
            Err(_) => 0,
        };
        chunk.push(entry);
    }
    (chunk, Ok(()))
}

fn with_row<T>(
    raw: &Raw,
    header: &[&str],
    line: usize,
    read: impl FnOnce(&Row<'_>) -> Result<T>,
) -> Result<T> {
    match raw {
        Raw::Cells(cells) => read(&Row::new(header, cells, None)),
        Raw::Json(text) => {
            let (names, cells) = json::parse(text, line)?;
            read(&Row::new(
                &names.iter().map(String::as_str).collect::<Vec<_>>(),
                &cells,
                Some(text),
            ))
        }
    }
}
