//! An adapter's files as others may see them.

use std::path::Path;

use serde_json::{Value, json};

use super::folder::{self, CONFIG};
use super::record::{Record, VERSION};
use crate::checkpoint::{
    Entry, Shared, TensorFile, files_among, is_companion, stamp, write_tensors,
};
use crate::data::Columns;
use crate::error::{ErrorKind, Result};
use crate::prompt::PromptFormat;

/// Whether an adapter's folder would have a file at this path.
#[cfg(feature = "hub")]
pub(crate) fn is_adapter_file(path: &str) -> bool {
    [CONFIG, folder::WEIGHTS, folder::PICKLED_WEIGHTS].contains(&path) || is_companion(path)
}

/// The config, the weights and the tokenizer. They name `base` as the base model, and record
/// `format` if there is one, but not the columns of the training data.
pub(crate) fn shared_files(
    folder: &Path,
    base: Option<&str>,
    format: Option<&PromptFormat>,
) -> Result<Vec<(String, Shared)>> {
    let weights = folder::open_weights(folder)?;
    let record = Record::read(&weights)?;
    // It fails if a file is lost that the adapter needs.
    folder::tokenizer_files(folder, &record)?;
    folder::modules(folder, &record, record.purpose(&folder::open_config(folder)?)?)?;
    let name = weights.path().file_name().unwrap_or_default().to_string_lossy().into_owned();
    let mut files = match rewritten(&weights, &record, format)? {
        Some(bytes) => vec![(name, Shared::Bytes(bytes))],
        None => vec![(name, Shared::AsIn(weights.path().into()))],
    };

    // After an interrupted save, some may still be under their pending names.
    let mut names = files_among(folder, is_companion);
    names.extend(folder::attached(folder).into_iter().chain([CONFIG]).map(String::from));
    names.sort();
    names.dedup();
    for name in names {
        let Some(path) = folder::find(folder, &name) else { continue };
        let file = Shared::edited(&name, path, ErrorKind::Adapter, |config| {
            const BASE: &str = "base_model_name_or_path";
            if name == CONFIG && config.get(BASE).and_then(Value::as_str) != base {
                config.extend([(BASE.into(), base.into()), ("revision".into(), Value::Null)]);
            }
        });
        files.push((name, file?));
    }
    Ok(files)
}

/// The file with its record changed, unless that can stay as it is.
fn rewritten(
    weights: &TensorFile,
    own: &Record,
    format: Option<&PromptFormat>,
) -> Result<Option<Vec<u8>>> {
    let format = format.or(own.prompt_format.as_ref());
    if format == own.prompt_format.as_ref() && own.columns == Columns::default() {
        return Ok(None);
    }
    let mut record = weights.stamp(VERSION)?.map(|record| record.fields).unwrap_or_default();
    record.shift_remove("columns");
    record.insert("prompt_format".into(), json!(format));
    let mut entries = Vec::new();
    for name in weights.names() {
        let (dtype, shape) = weights.dtype(&name).zip(weights.shape(&name)).expect("it is listed");
        entries.push(Entry::new(name.clone(), dtype, shape, weights.read_bytes::<u8>(&name)?));
    }
    let mut bytes = Vec::new();
    write_tensors(&mut bytes, entries, [stamp(&record.into())])?;
    Ok(Some(bytes))
}
