//! Finds an adapter's folder, on this machine or on the hub.

use std::path::{Path, PathBuf};

use super::folder::{CONFIG, PICKLED_WEIGHTS, WEIGHTS, open_config};
use super::record::Record;
use crate::checkpoint::{HubOptions, Modules, Source, TOKENIZER_FILES, TensorFile, repository};
use crate::error::{ErrorKind, Result, ensure, error};

/// The folder of an adapter: `id_or_folder` if that is one, or else the cache's copy of
/// `owner/name` or `owner/name@revision` on the hub, which is downloaded if need be.
///
/// Every function that reads an adapter does this itself. Call it to see the download's progress,
/// or to be sure that several calls read the same commit.
pub fn fetch(id_or_folder: impl AsRef<Path>, options: HubOptions) -> Result<PathBuf> {
    let path = id_or_folder.as_ref();
    if path.is_dir() {
        return Ok(path.into());
    }
    let shown = path.display();
    ensure!(
        !path.exists(),
        Adapter,
        "{shown} is a file; give the folder that holds the adapter's {CONFIG}"
    );
    let (id, options) =
        path.to_str().and_then(|text| repository(text, options)).ok_or_else(|| {
            error!(
                Adapter,
                "there is no adapter folder {shown}, and it is no hub id such as `owner/name`"
            )
        })?;
    let source = Source::hub(&id, "adapter", CONFIG, options)?;
    let folder_of =
        |file: &Path| TensorFile::open(file, ErrorKind::Adapter).map(|_| file.with_file_name(""));
    let folder = [WEIGHTS, PICKLED_WEIGHTS]
        .into_iter()
        .find_map(|name| source.read(name, folder_of).transpose());
    let folder = folder
        .ok_or_else(|| error!(Adapter, "found no {WEIGHTS} or {PICKLED_WEIGHTS} for {id}"))??;
    for name in TOKENIZER_FILES {
        source.read(name, |_| Ok(()))?;
    }
    // The cache keeps what is fetched, so the modules' files lie in the folder afterwards.
    if Record::default().purpose(&open_config(&folder)?)?.is_headless() {
        Modules::read(&|name| source.read(name, |path| Ok(path.into())), ErrorKind::Adapter)?;
    }
    Ok(folder)
}

pub(super) fn locate(id_or_folder: &Path) -> Result<PathBuf> {
    fetch(id_or_folder, HubOptions::new())
}
