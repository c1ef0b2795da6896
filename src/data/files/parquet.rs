//! Parquet, a few rows at a time.

use std::fs::File;
use std::path::Path;

use parquet::basic::{ConvertedType, Repetition};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::schema::types::Type;
use serde_json::Value;

use super::decode::unreadable;
use super::{Entries, Entry, Raw};
use crate::error::{Result, error, unless_it_panics};

pub(super) fn open(path: &Path) -> Result<(Vec<String>, Entries)> {
    let file = File::open(path).map_err(unreadable)?;
    let reader = guarded(|| SerializedFileReader::new(file))?;
    let columns = reader.metadata().file_metadata().schema().get_fields().to_vec();
    let names = columns.iter().map(|column| column.name().to_owned()).collect();
    let mut rows = reader.into_iter().with_batch_size(256);
    let entry = move |line| {
        let row =
            guarded(|| rows.next().transpose()).map_err(|fault| fault.at(format!("row {line}")));
        let cells = |row: parquet::record::Row| {
            let mut is_padded = false;
            let fields = row.get_column_iter().zip(&columns);
            let cells = fields.map(|((_, field), kind)| value(field, kind, &mut is_padded));
            Raw::Parquet(cells.collect(), is_padded)
        };
        Some(row.transpose()?.map(|row| Entry { line, raw: Ok(cells(row)) }))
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

/// `is_padded` is set where the arguments of a call are a struct.
fn value(field: &Field, kind: &Type, is_padded: &mut bool) -> Value {
    let child = |kind, at| child(kind, at).unwrap_or(kind);
    match field {
        Field::Null => Value::Null,
        Field::Bool(value) => (*value).into(),
        Field::Int(value) => (*value).into(),
        Field::Long(value) => (*value).into(),
        Field::Double(value) => (*value).into(),
        // Through its digits, so that 0.1 does not become 0.10000000149.
        Field::Float(value) => value.to_string().parse::<f64>().ok().into(),
        Field::Str(text) if kind.get_basic_info().converted_type() == ConvertedType::JSON => {
            serde_json::from_str(text).unwrap_or_else(|_| text.as_str().into())
        }
        Field::Str(text) => text.as_str().into(),
        Field::Bytes(bytes) => bytes.as_utf8().map_or_else(|_| binary(bytes.len()), Into::into),
        Field::Group(row) => {
            *is_padded |= kind.name() == "arguments";
            let fields = row.get_column_iter().enumerate();
            fields
                .map(|(at, (key, field))| (key, value(field, child(kind, at), is_padded)))
                .collect()
        }
        Field::ListInternal(list) => {
            list.elements().iter().map(|item| value(item, item_of(kind), is_padded)).collect()
        }
        Field::MapInternal(map) => {
            let entry = |(key, item): &(Field, Field)| {
                let key = value(key, child(child(kind, 0), 0), is_padded);
                let key = key.as_str().map_or_else(|| key.to_string(), Into::into);
                (key, value(item, child(child(kind, 0), 1), is_padded))
            };
            map.entries().iter().map(entry).collect()
        }
        other => {
            let text = other.to_string();
            text.parse::<i64>().map_or_else(|_| text.into(), Into::into)
        }
    }
}

/// Stands for bytes that are no text, such as an image's.
fn binary(len: usize) -> Value {
    serde_json::json!({ "bytes": len })
}

fn child(kind: &Type, at: usize) -> Option<&Type> {
    kind.is_group().then(|| kind.get_fields().get(at).map(AsRef::as_ref)).flatten()
}

/// The type of a list's items. Writers put them two levels down, or in older files one or none.
fn item_of(list: &Type) -> &Type {
    let info = list.get_basic_info();
    let is_bare = info.has_repetition() && info.repetition() == Repetition::REPEATED;
    let Some(repeated) = child(list, 0).filter(|_| !is_bare) else { return list };
    let is_item = repeated.name() == "array" || child(repeated, 1).is_some();
    child(repeated, 0).filter(|_| !is_item).unwrap_or(repeated)
}
