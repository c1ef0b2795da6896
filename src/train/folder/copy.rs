//! A run's folder for the ranks that do not write it.

use std::fs;

use super::checkpoints::{OPTIMIZER, State};
use super::{RunFolder, Stage};
use crate::adapter;
use crate::error::{Error, Result};
use crate::train::Cluster;

/// What rank 0 has found, with the names of the files.
type Found = (Stage, State, Vec<String>);

impl Cluster {
    /// Runs `open` on rank 0, which alone needs to reach the folder. The other ranks get a copy of
    /// what there is to resume from, and write nothing.
    pub fn folder(&self, open: impl FnOnce() -> Result<RunFolder>) -> Result<RunFolder> {
        if self.size() == 1 {
            return open();
        }
        self.together(|| if self.rank() == 0 { self.send(open()?) } else { self.receive() })
    }

    fn send(&self, folder: RunFolder) -> Result<RunFolder> {
        let mut files = Vec::new();
        if let Some(saved) = folder.saved() {
            files = adapter::files(&saved);
            if folder.stage == Stage::Saved {
                files.push((OPTIMIZER, saved.join(OPTIMIZER)));
            }
        }
        let names = files.iter().map(|(name, _)| (*name).into()).collect();
        self.exchange::<Option<Found>>(DOING, Some((folder.stage, folder.state.clone(), names)))?;
        for (_, path) in &files {
            self.broadcast(fs::read(path).map_err(Error::io("read", path))?)?;
        }
        Ok(folder)
    }

    fn receive(&self) -> Result<RunFolder> {
        let found = self.exchange::<Option<Found>>(DOING, None)?.swap_remove(0);
        let (stage, state, names) = found.expect("rank 0 has opened the folder");
        let copy = tempfile::tempdir().map_err(Error::io("write to", &std::env::temp_dir()))?;
        let folder = RunFolder::overwrite(copy.path())?;
        let folder = RunFolder { stage, state, copy: Some(copy), ..folder };
        let Some(saved) = &folder.saved() else { return Ok(folder) };
        for name in names {
            let (path, bytes) = (saved.join(name), self.broadcast(Vec::new())?);
            fs::create_dir_all(path.with_file_name(""))
                .and_then(|()| fs::write(&path, bytes))
                .map_err(Error::io("write", &path))?;
        }
        Ok(folder)
    }
}

const DOING: &str = "opening the run's folder";
