//! Writes a repository's part of the cache that is shared with Python.
//!
//! A file's content lies in `blobs/<etag>`, `snapshots/<commit>/<name>` links to it, and
//! `refs/<branch>` holds a commit. Readers take no lock, so an entry is only ever replaced by
//! renaming another over it. Python may make a blob a link into a store that all repositories
//! share; renaming replaces that link and leaves the store alone.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Path, PathBuf};

use serde::{Deserialize, de::IgnoredAny};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::client::{Kind, Metadata};
use crate::error::{Error, Result};

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, kind: Kind, id: &str) -> Self {
        let name = format!("{}--{}", kind.plural(), id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn pointer(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(name)
    }

    /// Waits until no other process, ours or Python's, writes this blob or a link to it.
    pub fn lock(&self, etag: &str) -> Result<LockedBlob> {
        let path = self.locks.join(format!("{etag}.lock"));
        let blob = self.folder.join("blobs").join(etag);
        create_parent(&path).map_err(Error::io("create", &self.locks))?;
        create_parent(&blob).map_err(Error::io("create", &self.folder))?;
        let lock = File::options().append(true).read(true).create(true).open(&path);
        let lock = lock.and_then(|lock| lock.lock().map(|()| lock));
        let lock = lock.map_err(Error::io("lock", &path))?;
        Ok(LockedBlob { partial: blob.with_added_extension("incomplete"), path: blob, _lock: lock })
    }

    /// Records the commit of a branch or tag, if it is news.
    pub fn set_ref(&self, revision: &str, commit: &str) -> Result<()> {
        let path = self.folder.join("refs").join(revision);
        if revision == commit || fs::read_to_string(&path).is_ok_and(|known| known == commit) {
            return Ok(());
        }
        let new = self.folder.join(format!("{:016x}.tmp", rand::random::<u64>()));
        let write = || {
            create_parent(&path)?;
            fs::write(&new, commit)?;
            fs::rename(&new, &path)
        };
        write().map_err(Error::io("write", &path))
    }

    /// Whether the commit's list of files, which Python's `snapshot_download` leaves, has `name`.
    /// `None` if there is no list.
    pub fn lists(&self, commit: &str, name: &str) -> Option<bool> {
        #[derive(Deserialize)]
        struct Tree {
            format_version: u32,
            files: HashMap<String, IgnoredAny>,
        }
        let json = fs::read(self.folder.join("trees").join(format!("{commit}.json")));
        let tree: Tree = serde_json::from_slice(&json.ok()?).ok()?;
        (tree.format_version == 1).then(|| tree.files.contains_key(name))
    }

    /// Records that a commit lacks a file. That only saves a request, so it may fail.
    pub fn mark_absent(&self, commit: &str, name: &str) {
        let path = self.folder.join(".no_exist").join(commit).join(name);
        let _ = create_parent(&path).and_then(|()| File::create_new(&path));
    }
}

/// The sole right to write a blob, for as long as this lives.
pub(super) struct LockedBlob {
    pub path: PathBuf,
    /// Where a download gathers. It outlives a process that is interrupted.
    pub partial: PathBuf,
    _lock: File,
}

impl LockedBlob {
    pub fn keep_partial(&self) -> Result<()> {
        fs::rename(&self.partial, &self.path).map_err(Error::io("write", &self.path))
    }

    pub fn discard_partial(&self) -> Result<()> {
        fs::remove_file(&self.partial).map_err(Error::io("remove", &self.partial))
    }

    /// Makes `pointer`, the snapshot's entry for the file `name`, lead to the blob.
    pub fn link(&self, pointer: &Path, name: &str) -> Result<()> {
        let mut target: PathBuf = name.split('/').map(|_| "..").collect();
        target.extend([Path::new(".."), Path::new("blobs")]);
        target.extend(self.path.file_name());
        let new = self.path.with_added_extension("link");
        let _ = fs::remove_file(&new); // left by a process that was killed
        let link = || {
            create_parent(pointer)?;
            // Windows lets few users make symbolic links, and some file systems have no links.
            symlink(&target, &new)
                .or_else(|_| fs::hard_link(&self.path, &new))
                .or_else(|_| fs::rename(&self.path, &new))?;
            fs::rename(&new, pointer)
        };
        link().map_err(Error::io("write", pointer))
    }
}

impl Drop for LockedBlob {
    fn drop(&mut self) {
        if fs::metadata(&self.partial).is_ok_and(|partial| partial.len() == 0) {
            let _ = self.discard_partial(); // an empty file does no harm if it stays
        }
    }
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// How a file compares with what the hub announced.
#[derive(PartialEq)]
pub(super) enum Verdict {
    Sound,
    /// Nothing speaks against it, but the ETag is no hash.
    Unproven,
    Damaged(String),
}

/// Whether the file is there, with the announced size. Its content is not read.
pub(super) fn is_present(path: &Path, metadata: &Metadata) -> bool {
    fs::metadata(path).is_ok_and(|found| metadata.size.is_none_or(|size| size == found.len()))
}

pub(super) fn verify(path: &Path, Metadata { etag, size, .. }: &Metadata) -> Result<Verdict> {
    let verify = || {
        let found = fs::metadata(path)?.len();
        if let Some(size) = size.filter(|size| *size != found) {
            return Ok(Verdict::Damaged(format!("it has {found} bytes instead of {size}")));
        }
        let is_hex = etag.bytes().all(|byte| byte.is_ascii_hexdigit());
        let matches = match etag.len() {
            64 if is_hex => has_hash::<Sha256>(path, "", etag)?,
            // The hub names small files as git does; some mirrors hash the bare content.
            40 if is_hex => {
                has_hash::<Sha1>(path, &format!("blob {found}\0"), etag)?
                    || has_hash::<Sha1>(path, "", etag)?
            }
            _ => return Ok(Verdict::Unproven),
        };
        Ok(if matches {
            Verdict::Sound
        } else {
            Verdict::Damaged("its checksum is not the one that the hub announced".into())
        })
    };
    verify().map_err(Error::io("read", path))
}

fn has_hash<D: Digest>(path: &Path, header: &str, hash: &str) -> io::Result<bool> {
    let (mut file, mut chunk) = (File::open(path)?, vec![0; 1 << 20]);
    let mut digest = D::new_with_prefix(header);
    while let read @ 1.. = file.read(&mut chunk)? {
        digest.update(&chunk[..read]);
    }
    let found: String = digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
    Ok(found.eq_ignore_ascii_case(hash))
}
