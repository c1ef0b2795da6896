//! Writes a model folder: new weights and config beside a checkpoint's other files.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde_json::{Map, Value};

use super::{CONFIG, Checkpoint, Entry, TokenizerFiles, WEIGHTS, write_tensors};
use crate::error::{Error, Result, ensure};

/// The files that are copied as they are, where a checkpoint has them.
const COMPANIONS: [&str; 9] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
];

impl Checkpoint {
    /// `folder` must be new or empty. The config arrives last, so a folder that has one is whole.
    /// The files of `tokenizer` take the place of the checkpoint's.
    pub(crate) fn save_as(
        &self,
        folder: &Path,
        config: Map<String, Value>,
        tensors: Vec<Entry<'_>>,
        tokenizer: Option<&TokenizerFiles>,
    ) -> Result<()> {
        ensure!(
            !fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some()),
            Config,
            "{} is not empty; a model is saved only into a new or empty folder",
            folder.display()
        );
        let mut files = Vec::new();
        for name in COMPANIONS {
            let bytes =
                self.source.read(name, |path| fs::read(path).map_err(Error::io("read", path)))?;
            files.extend(bytes.map(|bytes| (name, bytes)));
        }
        for (name, text) in tokenizer.iter().flat_map(|files| files.iter()) {
            files.retain(|file| file.0 != *name);
            files.push((name, text.clone().into_bytes()));
        }
        files.push((CONFIG, format!("{:#}\n", Value::Object(config)).into_bytes()));

        let write = || {
            fs::create_dir_all(folder)?;
            let stage = tempfile::Builder::new().prefix(".unfinished").tempdir_in(folder)?;
            write_synced(&stage.path().join(WEIGHTS), |out| write_tensors(out, tensors, []))?;
            for (name, bytes) in &files {
                write_synced(&stage.path().join(name), |out| out.write_all(bytes))?;
            }
            let mut names = [WEIGHTS].into_iter().chain(files.iter().map(|&(name, _)| name));
            names.try_for_each(|name| fs::rename(stage.path().join(name), folder.join(name)))
        };
        write().map_err(Error::io("write the model to", folder))
    }
}

/// Creates a file, and returns once all that `write` gave it is on the disk.
pub(crate) fn write_synced(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> io::Result<()> {
    let mut out = BufWriter::new(File::create(path)?);
    write(&mut out)?;
    out.into_inner()?.sync_all()
}

/// Makes renames durable where a folder can be synced at all.
pub(crate) fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}
