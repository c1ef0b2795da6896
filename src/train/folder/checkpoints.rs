//! The files under `checkpoints`.
//!
//! A checkpoint is written under another name and renamed when it is whole, and loses its name
//! before it is removed. Checksums tell if it was damaged later, as by a copy that broke off.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::adapter::{self, SaveOptions};
use crate::checkpoint::{TensorFile, replace_file, sync_folder, write_synced, write_tensors};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::json::Json;
use crate::nn::ModuleTree;
use crate::train::adamw::AdamW;
use crate::train::pins::Pins;
use crate::train::progress::Progress;

const VERSION: u64 = 1;
const RUN: &str = "run.json";
const STATE: &str = "state.json";
pub(super) const OPTIMIZER: &str = "optimizer.safetensors";
const PARTIAL: &str = ".partial";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct State {
    pub progress: Progress,
    /// The caller's, and the trainer's own.
    pub given: Pins,
    pub own: Pins,
    /// The CRC-32C of each other file in a checkpoint.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    files: BTreeMap<String, u32>,
}

#[derive(Debug)]
pub(super) struct Checkpoints(pub PathBuf);

impl Checkpoints {
    pub fn path(&self, step: usize) -> PathBuf {
        self.0.join(format!("step-{step}"))
    }

    /// The newest first.
    pub fn steps(&self) -> Vec<usize> {
        let step =
            |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("step-")?.parse().ok();
        let mut steps: Vec<_> =
            fs::read_dir(&self.0).into_iter().flatten().flatten().filter_map(step).collect();
        steps.sort_by_key(|&step| std::cmp::Reverse(step));
        steps
    }

    /// Whether a run has begun here.
    pub fn has_run(&self) -> bool {
        self.0.join(RUN).exists()
    }

    /// Whether there are checkpoints that some other program wrote.
    pub fn has_foreign(&self) -> bool {
        !self.has_run()
            && self.steps().into_iter().any(|step| !self.path(step).join(OPTIMIZER).exists())
    }

    /// The state of the run, if it has finished. The inner error says why that cannot be told.
    pub fn finished(&self) -> Result<Result<Option<State>>> {
        if self.has_run() { read(&self.0.join(RUN)) } else { Ok(Ok(None)) }
    }

    /// Takes a checkpoint out of the run, and keeps whatever in it is still good.
    pub fn set_aside(&self, step: usize) -> Result<()> {
        let names = (1..).map(|number| self.0.join(format!("damaged-{number}-step-{step}")));
        let unused = names.into_iter().find(|path| !path.exists()).unwrap_or_default();
        fs::rename(self.path(step), &unused).map_err(Error::io("write", &unused))
    }

    pub fn write_run(&self, finished: Option<&State>) -> Result<()> {
        let path = self.0.join(RUN);
        let finished = finished.map(|state| State { files: BTreeMap::new(), ..state.clone() });
        write(&path, finished.as_ref()).map_err(Error::io("write", &path))?;
        sync_folder(&self.0);
        Ok(())
    }

    /// The inner error says why the checkpoint is not whole.
    pub fn state(&self, step: usize) -> Result<Result<State>> {
        let folder = self.path(step);
        let whole = |state: Option<State>| {
            let state = state.filter(|state| state.progress.step == step);
            let state =
                state.ok_or_else(|| error!(Adapter, "{STATE} is not that of step {step}"))?;
            let found = checksums(&folder).map_err(Error::io("read", &folder))?;
            for (name, sum) in &state.files {
                ensure!(found.get(name) == Some(sum), Adapter, "{name} is damaged or missing");
            }
            Ok(state)
        };
        Ok(read(&folder.join(STATE))?.and_then(whole))
    }

    pub fn optimizer(&self, step: usize) -> Result<TensorFile> {
        TensorFile::open(&self.path(step).join(OPTIMIZER), ErrorKind::Adapter)
    }

    pub fn write(
        &self,
        model: &impl ModuleTree,
        saving: SaveOptions,
        optimizer: &AdamW,
        mut state: State,
    ) -> Result<()> {
        let (partial, path) = (self.0.join(PARTIAL), self.path(state.progress.step));
        self.remove_partial()?;
        let entries = optimizer.entries()?;
        let rest = || {
            write_synced(&partial.join(OPTIMIZER), |out| write_tensors(out, entries, []))?;
            state.files = checksums(&partial)?;
            write(&partial.join(STATE), Some(&state))?;
            sync_folder(&partial);
            fs::rename(&partial, &path)
        };
        let written = adapter::save(model, &partial, saving)
            .and_then(|_| rest().map_err(Error::io("write", &path)));
        sync_folder(&self.0);
        written.and(self.remove_partial())
    }

    pub fn remove(&self, steps: &[usize]) -> Result<()> {
        for path in steps.iter().map(|&step| self.path(step)) {
            self.remove_partial()?;
            fs::rename(&path, self.0.join(PARTIAL)).map_err(Error::io("remove", &path))?;
        }
        self.remove_partial()
    }

    fn remove_partial(&self) -> Result<()> {
        let path = self.0.join(PARTIAL);
        if path.exists() {
            fs::remove_dir_all(&path).map_err(Error::io("remove", &path))
        } else {
            Ok(())
        }
    }
}

fn write(path: &Path, state: Option<&State>) -> io::Result<()> {
    replace_file(path, |out| {
        writeln!(out, "{:#}", serde_json::json!({ "version": VERSION, "state": state }))
    })
}

/// The outer error is for a newer version, which is no damage to be passed over.
fn read(path: &Path) -> Result<Result<Option<State>>> {
    let bytes = fs::read(path).map_err(Error::io("read", path));
    let json =
        bytes.and_then(|bytes| Json::parse(&bytes, path.display().to_string(), ErrorKind::Adapter));
    if let Ok(json) = &json {
        json.check_version(VERSION)?;
    }
    Ok(json.and_then(|json| json.get("state")))
}

fn checksums(folder: &Path) -> io::Result<BTreeMap<String, u32>> {
    let files = fs::read_dir(folder)?.flatten().filter(|entry| entry.path().is_file());
    let checksum = |entry: fs::DirEntry| {
        let mut writer = crc32c::Crc32cWriter::new(io::sink());
        io::copy(&mut File::open(entry.path())?, &mut writer)?;
        Ok((entry.file_name().to_string_lossy().into(), writer.crc32c()))
    };
    files.map(checksum).collect()
}
