//! Replaces an adapter's two files as one.
//!
//! Both are first written in full under pending names, the weights before the config. Renaming
//! the weights is the moment of change; the config follows. So a pending config without pending
//! weights beside it belongs to the weights in place, and is the one to read.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::checkpoint::write_synced;
use crate::error::{Error, Result};

pub(super) const CONFIG: &str = "adapter_config.json";
pub(super) const WEIGHTS: &str = "adapter_model.safetensors";
pub(super) const PICKLED_WEIGHTS: &str = "adapter_model.bin";
const PENDING_CONFIG: &str = ".adapter_config.pending";
const PENDING_WEIGHTS: &str = ".adapter_model.pending";

/// Whether `folder` holds an adapter, or a part of one.
pub fn exists(folder: impl AsRef<Path>) -> bool {
    [CONFIG, WEIGHTS, PICKLED_WEIGHTS].iter().any(|name| folder.as_ref().join(name).exists())
}

/// The config that belongs to the folder's weights.
pub(super) fn config_path(folder: &Path) -> PathBuf {
    let interrupted =
        folder.join(PENDING_CONFIG).exists() && !folder.join(PENDING_WEIGHTS).exists();
    folder.join(if interrupted { PENDING_CONFIG } else { CONFIG })
}

pub(super) fn write(folder: &Path, config: &[u8], weights: &[u8]) -> Result<()> {
    let write = || {
        fs::create_dir_all(folder)?;
        settle(folder)?;
        write_synced(&folder.join(PENDING_WEIGHTS), |out| out.write_all(weights))?;
        write_synced(&folder.join(PENDING_CONFIG), |out| out.write_all(config))?;
        fs::rename(folder.join(PENDING_WEIGHTS), folder.join(WEIGHTS))
    };
    let written = write();
    written.and(settle(folder)).map_err(Error::io("write the adapter to", folder))
}

/// Completes a save that is past its moment of change, and takes back one that is not.
fn settle(folder: &Path) -> io::Result<()> {
    let config = config_path(folder);
    if config.ends_with(PENDING_CONFIG) {
        fs::rename(config, folder.join(CONFIG))?;
    }
    for pending in [PENDING_CONFIG, PENDING_WEIGHTS].map(|name| folder.join(name)) {
        if pending.exists() {
            fs::remove_file(pending)?;
        }
    }
    // Makes the renames durable where a folder can be synced at all.
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_save_interrupted_at_any_point_leaves_a_matching_pair() {
        let states: [(&[(&str, &str)], &str); 4] = [
            (&[(PENDING_WEIGHTS, "ne")], "old"),
            (&[(PENDING_WEIGHTS, "new"), (PENDING_CONFIG, "ne")], "old"),
            (&[(PENDING_WEIGHTS, "new"), (PENDING_CONFIG, "new")], "old"),
            (&[(WEIGHTS, "new"), (PENDING_CONFIG, "new")], "new"),
        ];
        for (files, expected) in states {
            let folder = tempfile::tempdir().unwrap();
            let folder = folder.path();
            let pair = || {
                [config_path(folder), folder.join(WEIGHTS)]
                    .map(|path| fs::read_to_string(path).unwrap())
            };
            write(folder, b"old", b"old").unwrap();
            files.iter().for_each(|(name, text)| fs::write(folder.join(name), text).unwrap());
            assert_eq!(pair(), [expected; 2]);
            settle(folder).unwrap();
            assert_eq!(pair(), [expected; 2]);
            assert_eq!(fs::read_dir(folder).unwrap().count(), 2);
        }
    }
}
