//! Reads a tokenizer's files, from an adapter's folder before the model's.

use std::fmt;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::checkpoint::Checkpoint;
pub(crate) use crate::checkpoint::file_names::{SETTINGS, TEMPLATE, TOKENIZER};
use crate::error::{ErrorKind, Result, unless_it_panics};
use crate::json::Json;

pub(crate) const SPECIAL: &str = "special_tokens_map.json";
pub(crate) const ADDED: &str = "added_tokens.json";

/// The setting that lists added tokens by their ids.
pub(crate) const DECODER: &str = "added_tokens_decoder";

/// The files of a tokenizer that travel with an adapter.
pub(crate) const TOKENIZER_FILES: [&str; 5] = [TOKENIZER, SETTINGS, SPECIAL, ADDED, TEMPLATE];

/// Some of the [`TOKENIZER_FILES`], with their text.
#[derive(Clone)]
pub(crate) struct TokenizerFiles(pub(super) Vec<(&'static str, String)>);

impl TokenizerFiles {
    /// Unless they say nothing of the vocabulary.
    pub fn new(files: Vec<(&'static str, String)>) -> Option<Self> {
        files.iter().any(|(name, _)| [TOKENIZER, ADDED].contains(name)).then_some(Self(files))
    }

    pub fn iter(&self) -> impl Iterator<Item = &(&'static str, String)> {
        self.0.iter()
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.iter().find(|file| file.0 == name).map(|file| file.1.as_str())
    }

    /// Whether the model's file of this name would override what these say.
    pub fn hides(&self, name: &str) -> bool {
        let Some(settings) = self.get(SETTINGS) else { return false };
        if name.ends_with(".jinja") {
            return serde_json::from_str::<Value>(settings)
                .is_ok_and(|settings| !settings["chat_template"].is_null());
        }
        self.get(TOKENIZER).is_some() && [SPECIAL, ADDED].contains(&name)
    }
}

impl fmt::Debug for TokenizerFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter().map(|(name, _)| name)).finish()
    }
}

/// Where a tokenizer comes from.
#[derive(Clone)]
pub(super) struct Origin {
    pub checkpoint: Checkpoint,
    /// An adapter's folder, with its files.
    pub own: Option<(PathBuf, TokenizerFiles)>,
}

/// The text of a token, which settings give as text or as an object.
pub(super) fn content(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

/// That of the special token under `key`.
pub(super) fn token_text(settings: &Json, key: &str) -> Result<Option<String>> {
    Ok(settings.get(key)?.map(|token| content(&token).unwrap_or_default().into()))
}

/// For work on a tokenizer whose files have not been tried yet.
pub(super) fn guarded<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    unless_it_panics(work).unwrap_or_else(|| Err("it is damaged".into()))
}

impl Origin {
    pub fn new(checkpoint: &Checkpoint, own: Option<(&Path, TokenizerFiles)>) -> Self {
        let own = own.map(|(folder, files)| (folder.into(), files));
        Self { checkpoint: checkpoint.clone(), own }
    }

    fn own(&self, name: &str) -> Option<(PathBuf, &str)> {
        let (folder, files) = self.own.as_ref()?;
        Some((folder.join(name), files.get(name)?))
    }

    pub fn read<T>(
        &self,
        name: &str,
        parse: impl Fn(&Path, &str) -> Result<T>,
    ) -> Result<Option<T>> {
        match self.own(name) {
            Some((path, text)) => parse(&path, text).map(Some),
            None if self.own.as_ref().is_some_and(|(_, files)| files.hides(name)) => Ok(None),
            None if name == ADDED && self.own(TOKENIZER).is_some() => Ok(None),
            None => self.checkpoint.source.text(name, parse),
        }
    }

    pub fn json(&self, name: &str) -> Result<Option<Json>> {
        self.read(name, |path, text| {
            Json::parse(text.as_bytes(), path.display().to_string(), ErrorKind::Model)
        })
    }

    /// Whether an adapter brings both the vocabulary and the settings.
    pub fn has_own_vocabulary(&self) -> bool {
        self.own(TOKENIZER).and(self.own(SETTINGS)).is_some()
    }

    /// Whether an adapter lists its new tokens, but has no vocabulary of its own.
    pub fn extends_base(&self) -> bool {
        self.own.is_some() && self.own(TOKENIZER).is_none()
    }

    /// Those of `tokenizer_config.json`, with the tokens of `special_tokens_map.json`. That older
    /// file goes first, but transformers reads it only where there is no `added_tokens_decoder`.
    pub fn settings(&self) -> Result<Json> {
        let mut settings = match self.json(SETTINGS)? {
            Some(settings) => settings,
            None => Json::parse(b"{}", SETTINGS.into(), ErrorKind::Model)?,
        };
        let is_older = !settings.fields.contains_key(DECODER);
        for (key, token) in self.json(SPECIAL)?.into_iter().flat_map(|special| special.fields) {
            let is_used = match settings.is_set(&key) {
                // An adapter's copy of the older file may be stale.
                true => is_older && key.ends_with("_token") && self.own(SETTINGS).is_none(),
                false => is_older || key == "eos_token",
            };
            if is_used {
                settings.fields.insert(key, token);
            }
        }
        // The base's list may give other tokens the ids of the adapter's.
        if self.own(TOKENIZER).is_some() && self.own(SETTINGS).is_none() {
            settings.fields.shift_remove(DECODER);
        }
        Ok(settings)
    }
}
