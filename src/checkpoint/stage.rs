//! Files are written in a hidden folder, and moved out of it once all are whole. What a killed
//! process leaves of that is recognized, and cleared by the next one.

use std::collections::BTreeMap;
use std::fs::{self, DirEntry, File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tempfile::TempDir;

/// A stage's name is this and so many letters or digits.
const PREFIX: &str = ".unfinished";
const RANDOM: usize = 6;

/// Its writer locks this file, and lists in it the files that are about to move out.
const JOURNAL: &str = ".journal";

/// Each file's size and time, which tell it from a later one of the same name.
type Journal = BTreeMap<PathBuf, (u64, SystemTime)>;

fn identity(path: &Path) -> io::Result<(u64, SystemTime)> {
    let file = fs::symlink_metadata(path)?;
    Ok((file.len(), file.modified()?))
}

/// It is removed when it is dropped.
pub(crate) struct Stage {
    journal: File,
    folder: TempDir,
}

impl Stage {
    pub fn new(parent: &Path) -> io::Result<Self> {
        fs::create_dir_all(parent)?;
        let folder =
            tempfile::Builder::new().prefix(PREFIX).rand_bytes(RANDOM).tempdir_in(parent)?;
        let journal = File::create(folder.path().join(JOURNAL))?;
        // Not every file system has locks.
        let _ = journal.lock();
        Ok(Self { journal, folder })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Moves these files out into the folder that holds the stage, in their order: all, or none.
    pub fn publish(mut self, names: &[String]) -> io::Result<()> {
        let (stage, parent) = (self.path().to_owned(), self.path().with_file_name(""));
        let entry = |name: &String| Ok((name.into(), identity(&stage.join(name))?));
        let journal = names.iter().map(entry).collect::<io::Result<Journal>>()?;
        self.journal.write_all(&serde_json::to_vec(&journal)?)?;
        self.journal.sync_all()?;
        let moved = names.iter().try_for_each(|name| {
            fs::create_dir_all(parent.join(name).with_file_name(""))?;
            fs::rename(stage.join(name), parent.join(name))
        });
        sync_folder(&parent);
        moved.inspect_err(|_| drop(remove(&parent, &moved_out(&stage, &parent, journal))))
    }
}

/// The files that left a stage, unless all did. Then the work was finished.
fn moved_out(stage: &Path, parent: &Path, journal: Journal) -> Vec<PathBuf> {
    if !journal.keys().any(|name| stage.join(name).exists()) {
        return Vec::new();
    }
    let present = files_in(parent, 1).unwrap_or_default().into_iter();
    let is_moved = |name: &PathBuf| {
        journal.get(name).is_some_and(|then| identity(&parent.join(name)).ok() == Some(*then))
    };
    present.filter(is_moved).collect()
}

/// Removes files, and the subfolders that this empties.
fn remove(parent: &Path, names: &[PathBuf]) -> io::Result<()> {
    names.iter().try_for_each(|name| {
        fs::remove_file(parent.join(name))?;
        let subfolder = name.parent().filter(|path| !path.as_os_str().is_empty());
        if let Some(path) = subfolder {
            drop(fs::remove_dir(parent.join(path)));
        }
        Ok(())
    })
}

fn is_folder(entry: &DirEntry) -> bool {
    entry.file_type().is_ok_and(|kind| kind.is_dir())
}

/// What `folder` holds, with the contents of subfolders down to `depth` in place of these.
fn files_in(folder: &Path, depth: usize) -> io::Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = PathBuf::from(entry.file_name());
        if depth > 0 && is_folder(&entry) {
            names.extend(files_in(&entry.path(), depth - 1)?.iter().map(|file| name.join(file)));
        } else {
            names.push(name);
        }
    }
    Ok(names)
}

/// A stage that some process has made.
pub(crate) struct Leftover {
    pub path: PathBuf,
    /// Whether that process is still at work.
    pub is_in_use: bool,
    /// The files in it.
    pub staged: Vec<PathBuf>,
    /// Those that had moved out of it when the work was cut off.
    moved: Vec<PathBuf>,
}

impl Leftover {
    /// The stages in `parent`. A folder with any file that `is_own` denies is no stage of ours.
    pub fn all_in(parent: &Path, is_own: impl Fn(&str) -> bool) -> Vec<Self> {
        let read = |entry: DirEntry| {
            let (name, path) = (entry.file_name().into_string().ok()?, entry.path());
            let random = name.strip_prefix(PREFIX).filter(|_| is_folder(&entry))?;
            if random.len() != RANDOM || !random.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
                return None;
            }
            let mut staged = files_in(&path, 1).ok()?;
            staged.retain(|name| name != Path::new(JOURNAL));
            if !staged.iter().all(|name| is_own(&name.to_string_lossy().replace('\\', "/"))) {
                return None;
            }
            let journal = File::open(path.join(JOURNAL)).ok();
            let is_locked =
                |file: &File| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
            let is_in_use = journal.as_ref().is_some_and(is_locked);
            let journal = journal.and_then(|file| serde_json::from_reader(file).ok());
            let moved = moved_out(&path, parent, journal.unwrap_or_default());
            Some(Self { path, is_in_use, staged, moved })
        };
        fs::read_dir(parent).into_iter().flatten().flatten().filter_map(read).collect()
    }

    /// Whether all of this entry of the parent folder is the stage's.
    pub fn covers(&self, entry: &DirEntry) -> bool {
        let name = PathBuf::from(entry.file_name());
        let has_moved_all = |files: Vec<PathBuf>| {
            self.staged.iter().chain(&self.moved).any(|own| own.starts_with(&name))
                && files.iter().all(|file| self.moved.contains(&name.join(file)))
        };
        entry.path() == self.path
            || self.moved.contains(&name)
            || (is_folder(entry) && files_in(&entry.path(), 0).is_ok_and(has_moved_all))
    }

    /// The stage goes last, since it is the proof of what is ours.
    pub fn clear(self) -> io::Result<()> {
        remove(&self.path.with_file_name(""), &self.moved)?;
        fs::remove_dir_all(&self.path)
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

/// The same under a hidden name first, so that `path` is always a whole file, the old or the new.
pub(crate) fn replace_file(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> io::Result<()> {
    let name = path.file_name().unwrap_or_default().display();
    let partial = path.with_file_name(format!(".{name}.partial"));
    write_synced(&partial, write)?;
    fs::rename(partial, path)
}

/// Makes renames durable where a folder can be synced at all.
pub(crate) fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}
