//! Checks and cleans the hub cache that is shared with Python.
//!
//! A file's content lies in `blobs/<hash>`, and `snapshots/<commit>/<name>` links to it.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::time::{Duration, SystemTime};

use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};

/// What is wrong with a download that should have `size` bytes (0 if unknown), if anything.
pub(super) fn damage(path: &Path, size: u64) -> Result<Option<String>> {
    let found = fs::metadata(path).map_err(Error::io("read", path))?.len();
    if size != 0 && found != size {
        return Ok(Some(format!("it has {found} bytes instead of {size}")));
    }
    Ok((matches_hash(path)? == Some(false))
        .then(|| "its checksum is not the one that the hub announced".into()))
}

/// Whether the content has the hash that its blob is named after; `None` if the name is no hash.
pub(super) fn matches_hash(path: &Path) -> Result<Option<bool>> {
    let blob = fs::canonicalize(path).map_err(Error::io("read", path))?;
    let name = blob
        .file_name()
        .and_then(|name| name.to_str())
        .filter(|name| name.bytes().all(|b| b.is_ascii_hexdigit()));
    let matches = || match name {
        Some(name) if name.len() == 64 => Ok(Some(hash::<Sha256>("", &blob)? == name)),
        // The hub names small files as git does; some mirrors hash the bare content.
        Some(name) if name.len() == 40 => {
            let git_header = format!("blob {}\0", fs::metadata(&blob)?.len());
            Ok(Some(hash::<Sha1>(&git_header, &blob)? == name || hash::<Sha1>("", &blob)? == name))
        }
        _ => Ok(None),
    };
    matches().map_err(Error::io("read", path))
}

fn hash<D: Digest>(header: &str, path: &Path) -> std::io::Result<String> {
    let (mut file, mut chunk) = (File::open(path)?, vec![0; 1 << 20]);
    let mut digest = D::new_with_prefix(header);
    while let read @ 1.. = file.read(&mut chunk)? {
        digest.update(&chunk[..read]);
    }
    Ok(digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Removes a cached file and its blob.
pub(super) fn remove(path: &Path) -> Result<()> {
    let remove = || {
        let blob = fs::canonicalize(path)?;
        let in_blobs = blob.parent().is_some_and(|folder| folder.ends_with("blobs"));
        fs::remove_file(path)?;
        if in_blobs { fs::remove_file(blob) } else { Ok(()) }
    };
    remove().map_err(Error::io("remove the damaged download", path))
}

/// Removes what a transfer that began at `since` left behind, unless another process holds it.
/// A leftover is never read as the file, so failing to remove it is harmless.
pub(super) fn remove_partial(cache: &Path, repo: &str, since: SystemTime) {
    let repo = repo.replace('/', "--");
    let since = since - Duration::from_secs(2); // file times are coarse
    for entry in fs::read_dir(cache.join(&repo).join("blobs")).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let Some(hash) = name.to_str().and_then(|name| name.strip_suffix(".incomplete")) else {
            continue;
        };
        let recent = entry
            .metadata()
            .and_then(|metadata| metadata.modified())
            .is_ok_and(|time| time >= since);
        if let Ok(lock) = File::open(cache.join(".locks").join(&repo).join(format!("{hash}.lock")))
            && recent
            && lock.try_lock().is_ok()
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}
