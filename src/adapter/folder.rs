//! Replaces an adapter's files as one.
//!
//! All are first written in full under pending names, the weights before the others. Renaming the
//! weights is the moment of change; the others follow. So a pending file without pending weights
//! beside it belongs to the weights in place, and is the one to read. If it is empty, these weights
//! have no such file.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::PREFIX;
use super::record::Record;
use crate::arch::Purpose;
use crate::checkpoint::{
    Checkpoint, HEAD_WEIGHTS, MODULE_FILES, Modules, TEMPLATE, TOKENIZER_FILES, TensorFile,
    Tokenizer, TokenizerFiles, holds_model, sync_folder, write_synced,
};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::json::Json;
use crate::models::POOLED_HEAD;

pub(super) const CONFIG: &str = "adapter_config.json";
pub(super) const WEIGHTS: &str = "adapter_model.safetensors";
pub(super) const PICKLED_WEIGHTS: &str = "adapter_model.bin";

/// Whether `folder` holds an adapter, or a part of one.
pub fn exists(folder: impl AsRef<Path>) -> bool {
    [CONFIG, WEIGHTS, PICKLED_WEIGHTS].iter().any(|name| folder.as_ref().join(name).exists())
}

/// Fails if `folder` is no place for an adapter. It writes nothing.
pub(crate) fn check_place(folder: &Path) -> Result<()> {
    ensure!(
        !folder.is_file(),
        Io,
        "cannot write to {}: it is a file, not a folder",
        folder.display()
    );
    ensure!(
        !holds_model(folder),
        Config,
        "{} holds a model, whose tokenizer an adapter could replace; give the adapter a folder of its own",
        folder.display()
    );
    Ok(())
}

/// Creates `folder`, and fails if an adapter cannot be saved there.
pub(crate) fn prepare(folder: &Path) -> Result<()> {
    check_place(folder)?;
    let probe = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    probe.map(drop).map_err(Error::io("write to", folder))
}

fn pending(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!(".{}.pending", name.replace('/', "-")))
}

/// The file of this name that belongs to the folder's weights.
pub(super) fn find(folder: &Path, name: &str) -> Option<PathBuf> {
    match fs::metadata(pending(folder, name)) {
        Ok(file) if !pending(folder, WEIGHTS).exists() => {
            (file.len() > 0).then(|| pending(folder, name))
        }
        _ => Some(folder.join(name)).filter(|path| path.exists()),
    }
}

fn find_weights(folder: &Path) -> Option<PathBuf> {
    [WEIGHTS, PICKLED_WEIGHTS].into_iter().map(|name| folder.join(name)).find(|path| path.exists())
}

pub(super) fn open_weights(folder: &Path) -> Result<TensorFile> {
    let path = find_weights(folder).ok_or_else(|| {
        error!(Adapter, "{} has no {WEIGHTS} or {PICKLED_WEIGHTS}", folder.display())
    })?;
    TensorFile::open(&path, ErrorKind::Adapter)
}

/// Adds to the `weights` the head that lies among the modules, if the adapter has such a one. There
/// transformers' classes cannot take it for their own.
pub(super) fn join_head(folder: &Path, weights: &mut TensorFile, purpose: Purpose) -> Result<()> {
    if purpose == Purpose::PooledClassifier {
        let lost =
            || error!(Adapter, "{} has no {HEAD_WEIGHTS}, which is its head", folder.display());
        let head =
            TensorFile::open(&find(folder, HEAD_WEIGHTS).ok_or_else(lost)?, ErrorKind::Adapter)?;
        weights.join(head, |name| format!("{PREFIX}{}", name.replacen("linear", POOLED_HEAD, 1)));
    }
    Ok(())
}

/// The folder's own modules. An adapter of ours that was saved with them needs them.
pub(super) fn modules(
    folder: &Path,
    record: &Record,
    purpose: Purpose,
) -> Result<Option<Arc<Modules>>> {
    let is_lost = |name: &&str| record.has_file(name) && find(folder, name).is_none();
    if let Some(name) = MODULE_FILES.into_iter().find(is_lost) {
        return Err(error!(
            Adapter,
            "{} has no {name}, but the adapter was saved with it",
            folder.display()
        ));
    }
    let read = || Modules::read(&|name| Ok(find(folder, name)), ErrorKind::Adapter);
    Ok(purpose.is_headless().then(read).transpose()?.flatten().map(Arc::new))
}

/// The folder's own tokenizer, if it has one.
pub(super) fn tokenizer_files(folder: &Path, record: &Record) -> Result<Option<TokenizerFiles>> {
    // The record holds the chat template too.
    for name in TOKENIZER_FILES.into_iter().filter(|&name| name != TEMPLATE) {
        ensure!(
            !record.has_file(name) || find(folder, name).is_some(),
            Adapter,
            "{} has no {name}, but the adapter was saved with it, and needs it for its tokens",
            folder.display()
        );
    }
    let read = |name| {
        Some(crate::text::read(&find(folder, name)?, ErrorKind::Adapter).map(|text| (name, text)))
    };
    let own = TOKENIZER_FILES.into_iter().filter(|name| !record.is_copy(name));
    Ok(TokenizerFiles::new(own.filter_map(read).collect::<Result<_>>()?))
}

pub(super) fn open_config(folder: &Path) -> Result<Json> {
    let path = find(folder, CONFIG).ok_or_else(|| {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        let within = entries.map(|entry| entry.path()).filter(|path| exists(path)).max();
        let hint = within.map_or(String::new(), |path| format!("; {} is one", path.display()));
        error!(Adapter, "{} has no {CONFIG}, so it is not an adapter{hint}", folder.display())
    })?;
    Json::read(&path, ErrorKind::Adapter)
}

/// The files that give the adapter the tokens of its training on `base`. `own` are its folder's.
pub(super) fn tokenizer_from_training(
    folder: &Path,
    record: &Record,
    own: Option<TokenizerFiles>,
    base: &Checkpoint,
) -> Result<Option<TokenizerFiles>> {
    if !record.is_of_first_release {
        return Ok(own);
    }
    Ok(Tokenizer::verbatim_files(base, own.clone().map(|files| (folder, files)))?.or(own))
}

/// The files of a tokenizer and of modules that belong to the adapter in `folder`, and go when it is replaced. PEFT
/// does not say which were saved with it, so there it is all of them, and likewise if the record
/// is damaged or newer.
pub(super) fn attached(folder: &Path) -> Vec<&'static str> {
    if find_weights(folder).is_none() {
        return Vec::new();
    }
    let record = open_weights(folder).and_then(|file| Record::read(&file)).unwrap_or_default();
    let is_attached =
        |name: &&str| record.fingerprint.is_none() || record.has_file(name) || record.is_copy(name);
    TOKENIZER_FILES.into_iter().chain(MODULE_FILES).filter(is_attached).collect()
}

/// The files that make up the adapter in `folder`, with their names.
pub(crate) fn files(folder: &Path) -> Vec<(&'static str, PathBuf)> {
    let names = attached(folder).into_iter().chain([CONFIG]);
    let others = names.filter_map(|name| Some((name, find(folder, name)?)));
    others.chain([(WEIGHTS, folder.join(WEIGHTS))]).collect()
}

/// The files besides the weights that a save may write or remove.
fn companions() -> impl Iterator<Item = &'static str> {
    TOKENIZER_FILES.into_iter().chain(MODULE_FILES).chain([CONFIG])
}

/// Writes the weights and `files`, removes those of `outdated` that are not among them, and
/// returns the size of the weights.
pub(super) fn write(
    folder: &Path,
    files: &[(&str, &[u8])],
    outdated: &[&str],
    weights: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> Result<u64> {
    let write = || {
        settle(folder)?;
        write_synced(&pending(folder, WEIGHTS), weights)?;
        for name in companions() {
            let bytes = files.iter().find(|file| file.0 == name).map(|file| file.1);
            if let Some(bytes) = bytes.or(outdated.contains(&name).then_some(&[])) {
                write_synced(&pending(folder, name), |out| out.write_all(bytes))?;
            }
        }
        let size = fs::metadata(pending(folder, WEIGHTS))?.len();
        fs::rename(pending(folder, WEIGHTS), folder.join(WEIGHTS)).map(|()| size)
    };
    let (written, settled) = (write(), settle(folder));
    written
        .and_then(|size| settled.map(|()| size))
        .map_err(Error::io("write the adapter to", folder))
}

/// Completes a save that is past its moment of change, and takes back one that is not.
fn settle(folder: &Path) -> io::Result<()> {
    let remove = |path: &Path| if path.exists() { fs::remove_file(path) } else { Ok(()) };
    for name in companions() {
        let (place, within) = (folder.join(name), name.split_once('/').map(|it| folder.join(it.0)));
        match find(folder, name) {
            Some(path) if path == pending(folder, name) => {
                within.map(fs::create_dir_all).transpose()?;
                fs::rename(path, place)?
            }
            None if place.exists() => {
                fs::remove_file(place)?;
                let _ = within.map(fs::remove_dir); // only if it is empty
            }
            _ => {}
        }
        remove(&pending(folder, name))?;
    }
    remove(&pending(folder, WEIGHTS))?;
    sync_folder(folder);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_save_interrupted_at_any_point_leaves_matching_files() {
        const TOKENIZER: &str = "tokenizer.json";
        // The pending files, and whether the weights have been renamed.
        let states: [(&[(&str, &str)], bool); 5] = [
            (&[(WEIGHTS, "ne")], false),
            (&[(WEIGHTS, "new"), (TOKENIZER, ""), (CONFIG, "ne")], false),
            (&[(WEIGHTS, "new"), (TOKENIZER, ""), (CONFIG, "new")], false),
            (&[(TOKENIZER, ""), (CONFIG, "new")], true),
            (&[(TOKENIZER, "new"), (CONFIG, "new")], true),
        ];
        for (files, renamed) in states {
            let folder = tempfile::tempdir().unwrap();
            let folder = folder.path();
            write(folder, &[(CONFIG, b"old"), (TOKENIZER, b"old")], &[], |out| {
                out.write_all(b"old")
            })
            .unwrap();
            files.iter().for_each(|(name, text)| fs::write(pending(folder, name), text).unwrap());
            let mut expected = vec!["old"; 3];
            if renamed {
                fs::write(folder.join(WEIGHTS), "new").unwrap();
                expected = vec!["new"; if files[0].1.is_empty() { 2 } else { 3 }];
            }
            let texts = || {
                let paths =
                    [Some(folder.join(WEIGHTS)), find(folder, CONFIG), find(folder, TOKENIZER)];
                paths
                    .iter()
                    .flatten()
                    .map(|path| fs::read_to_string(path).unwrap())
                    .collect::<Vec<_>>()
            };
            assert_eq!(texts(), expected);
            settle(folder).unwrap();
            assert_eq!(texts(), expected);
            assert_eq!(fs::read_dir(folder).unwrap().count(), expected.len());
        }
    }
}
