//! Parquet, a few rows at a time.

use std::fs::File;
use std::path::Path;

use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use serde_json::Value;

use super::decode::unreadable;
use super::{Entries, Entry, Raw};
use crate::error::{Result, error, unless_it_panics};

pub(super) fn open(path: &Path) -> Result<(Vec<String>, Entries)> {
    let file = File::open(path).map_err(unreadable)?;
    let reader = guarded(|| SerializedFileReader::new(file))?;
    let columns = reader.metadata().file_metadata().schema().get_fields();
    let names = columns.iter().map(|column| column.name().to_owned()).collect();
    let mut rows = reader.into_iter().with_batch_size(256);
    let entry = move |line| {
        let row =
            guarded(|| rows.next().transpose()).map_err(|fault| fault.at(format!("row {line}")));
        let cells = |row: parquet::record::Row| {
            row.get_column_iter().map(|(_, field)| value(field)).collect()
        };
        Some(row.transpose()?.map(|row| Entry { line, raw: Ok(Raw::Cells(cells(row))) }))
    };
    Ok((names, Box::new((1..).map_while(entry))))
}

/// The reader panics on some damaged files, and on types that it does not know.
fn guarded<T>(read: impl FnOnce() -> parquet::errors::Result<T>) -> Result<T> {
    let cause = match unless_it_panics(read) {
        Some(Ok(value)) => return Ok(value),
        Some(Err(cause)) if cause.to_string().contains("brotli") => {
            "it is in Brotli; write it with Snappy or Zstandard".into()
        }
        Some(Err(cause)) => cause.to_string(),
        None => "it is damaged, or has a column of an unsupported type".into(),
    };
    Err(error!(Data, "cannot read it as Parquet: {cause}"))
}

fn value(field: &Field) -> Value {
    let text = |field: &Field| match value(field) {
        Value::String(text) => text,
        other => other.to_string(),
    };
    match field {
        Field::Null => Value::Null,
        Field::Bool(value) => (*value).into(),
        Field::Int(value) => (*value).into(),
        Field::Long(value) => (*value).into(),
        Field::Double(value) => (*value).into(),
        // Through its digits, so that 0.1 does not become 0.10000000149.
        Field::Float(value) => value.to_string().parse::<f64>().ok().into(),
        Field::Str(text) => text.as_str().into(),
        Field::Bytes(bytes) => bytes.as_utf8().ok().into(),
        // Every object in a column has the keys of all the others, with null for a value.
        Field::Group(row) => {
            let fields = row.get_column_iter().filter(|(_, field)| **field != Field::Null);
            fields.map(|(key, field)| (key, value(field))).collect()
        }
        Field::ListInternal(list) => list.elements().iter().map(value).collect(),
        Field::MapInternal(map) => map.entries().iter().map(|(k, v)| (text(k), value(v))).collect(),
        other => {
            let text = other.to_string();
            text.parse::<i64>().map_or_else(|_| text.into(), Into::into)
        }
    }
}
