//! Opens a data file in any container.

mod csv;
pub(super) mod decode;
mod entry;
mod json;
mod lines;
#[cfg(feature = "parquet")]
mod parquet;
mod python;
mod row;
mod table;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use encoding_rs::Encoding;
use tempfile::{NamedTempFile, TempPath};

use decode::TextFile;
pub(super) use entry::Schema;
use entry::{Entries, Entry, Raw};
pub(super) use row::{Row, brief, decode, decoded, is_empty, listed, listed_in};
pub(super) use table::{Remarks, Table};

use super::ReadOptions;
use crate::checkpoint::data_set_file;
use crate::error::{Result, ensure, error};

#[derive(Clone, Debug, PartialEq)]
enum Container {
    /// No file, but rows in memory, each as JSON.
    Rows(Arc<[String]>),
    Json,
    Separated(u8),
    Parquet,
    Plain,
    /// Plain text, as a table with one column.
    Lines,
    Conll,
}

/// A file that is there, of a kind that can be read.
#[derive(Clone, Debug)]
pub(super) struct DataFile {
    /// As the user gave it.
    pub name: String,
    path: PathBuf,
    container: Container,
    encoding: &'static Encoding,
    /// Holds the copy of standard input at `path`.
    _copy: Option<Arc<TempPath>>,
}

impl DataFile {
    pub fn find(given: &Path, options: &ReadOptions) -> Result<Self> {
        Self::find_or(given, options, None)
    }

    /// Of texts to predict on. `-` is standard input: JSON Lines if it begins so, and otherwise lines.
    pub fn of_texts(given: &Path, options: &ReadOptions) -> Result<Self> {
        if given != "-" {
            let file = Self::find(given, options)?;
            return Ok(if file.is_plain() {
                Self { container: Container::Lines, ..file }
            } else {
                file
            });
        }
        let copy = NamedTempFile::new().and_then(|mut copy| {
            std::io::copy(&mut std::io::stdin(), &mut copy).map(|_| copy.into_temp_path())
        });
        let copy =
            Arc::new(copy.map_err(|cause| error!(Io, "cannot read standard input: {cause}"))?);
        let (name, path, encoding) =
            ("standard input".into(), copy.to_path_buf(), options.text_encoding()?);
        let file = Self { name, path, container: Container::Lines, encoding, _copy: Some(copy) };
        let first =
            file.text()?.lines()?.map_while(Result::ok).find(|it| !it.1.trim_ascii().is_empty());
        let is_json = first.is_some_and(|(_, line)| line.trim_ascii().starts_with(b"{\""));
        Ok(if is_json { Self { container: Container::Json, ..file } } else { file })
    }

    /// Of words with tags. It is CoNLL, unless it is a table whose columns `schema` knows.
    pub fn of_tags(given: &Path, options: &ReadOptions, schema: &impl Schema) -> Result<Self> {
        let file = Self::find_or(given, options, Some(Container::Conll))?;
        let has_tabs = file.container == Container::Separated(b'\t');
        let is_conll = file.is_plain()
            || (has_tabs && !options.names_columns() && !file.has_lists(schema, options));
        Ok(if is_conll { Self { container: Container::Conll, ..file } } else { file })
    }

    /// Whether it is a table for `schema` with a list in its first row.
    fn has_lists(&self, schema: &impl Schema, options: &ReadOptions) -> bool {
        let is_list = |row: &Row<'_>| {
            Ok(row.names.iter().any(|name| row.nested(name).is_ok_and(|it| it.is_array())))
        };
        self.table(schema, options).is_ok_and(|table| table.peek(is_list) == Some(true))
    }

    /// `other` is the container of a file whose name does not tell.
    fn find_or(given: &Path, options: &ReadOptions, other: Option<Container>) -> Result<Self> {
        let encoding = options.text_encoding()?;
        let name = given.display().to_string();
        let path = match name.strip_prefix("hf://") {
            Some(address) => data_set_file(address, &options.hub)?,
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
            "conll" | "iob" | "iob2" | "bio" => Container::Conll,
            _ => other.ok_or_else(|| error!(
                Data,
                "cannot tell the format of {name}: its name should end in .jsonl, .json, .csv, .tsv, .parquet or .txt, and may add .gz"
            ))?,
        };
        Ok(Self { name, path, container, encoding, _copy: None })
    }

    pub fn in_memory(rows: Arc<[String]>) -> Self {
        let (name, container) = ("the rows in memory".into(), Container::Rows(rows));
        Self { name, path: PathBuf::new(), container, encoding: encoding_rs::UTF_8, _copy: None }
    }

    pub fn is_plain(&self) -> bool {
        self.container == Container::Plain
    }

    /// Whether its name says that it is prose, whatever it looks like. Excel calls its
    /// tab-separated files `.txt`.
    pub fn is_prose(&self) -> bool {
        self.is_plain() && !self.name.to_lowercase().trim_end_matches(".gz").ends_with(".txt")
    }

    pub fn text(&self) -> Result<TextFile> {
        TextFile::open(&self.path, self.encoding)
    }

    /// Errors from here and from the table do not name the file.
    pub fn table<'a, S: Schema>(
        &self,
        schema: &S,
        options: &'a ReadOptions,
    ) -> Result<Table<'a, S::Form>> {
        let (header, entries) = match self.container.clone() {
            Container::Rows(rows) => {
                let filled = rows.iter().zip(1..).filter(|(row, _)| !row.trim().is_empty());
                let lines = Vec::from_iter(filled.map(|(_, line)| line)).into_iter();
                let entry =
                    move |line: usize| Entry { line, raw: Ok(Raw::Json(rows[line - 1].clone())) };
                (Vec::new(), Box::new(lines.map(entry).map(Ok)) as Entries)
            }
            Container::Lines => lines::texts(&self.text()?)?,
            Container::Conll => lines::conll(&self.text()?)?,
            Container::Json => (Vec::new(), json::open(&self.text()?)?),
            Container::Separated(usual) => csv::open(&self.text()?, usual, schema)?,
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
        let unit = if matches!(self.container, Container::Parquet | Container::Rows(_)) {
            "row"
        } else {
            "line"
        };
        Table::new(schema, header, entries, unit, options)
    }
}
