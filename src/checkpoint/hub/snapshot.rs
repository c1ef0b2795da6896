//! Tells which files a cached commit can do without while the hub does not answer.

use std::fs;
use std::path::Path;

/// Each holds all the weights, so one of them is enough.
const WHOLE: [&str; 4] =
    ["model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin"];

/// What may stand in for `tokenizer.json`. An adapter has its base's.
const VOCABULARIES: [&str; 5] =
    ["vocab.txt", "vocab.json", "spm.model", "sentencepiece.bpe.model", "adapter_config.json"];

/// The names of a commit's files in the cache.
#[derive(Default)]
pub(super) struct Snapshot(Vec<String>);

impl Snapshot {
    pub fn of(folder: &Path) -> Self {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        Self(entries.filter_map(|entry| entry.file_name().into_string().ok()).collect())
    }

    /// One without weights is a first download that is not over, and can do without nothing.
    pub fn can_do_without(&self, name: &str) -> bool {
        let is_weights = |name: &str| name.ends_with(".safetensors") || name.ends_with(".bin");
        let has = |wanted: &dyn Fn(&str) -> bool| self.0.iter().any(|name| wanted(name));
        has(&is_weights)
            && match name {
                "tokenizer.json" => has(&|name| VOCABULARIES.contains(&name)),
                _ => !is_weights(name) || WHOLE.contains(&name),
            }
    }
}
