//! The files beside a new model's weights. Converters read other ones than transformers does, so
//! all must say the same.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::file_names::NAMED_TEMPLATES;
use super::tokenizer::chat::PROCESSOR_TEMPLATE;
use super::tokenizer::{ADDED, DECODER, SETTINGS, SPECIAL, TOKENIZER};
use super::{Checkpoint, GENERATION, MODULE_FILES, TEMPLATE, TokenizerFiles};
use crate::error::{Error, Result};

/// The files that are copied, where a checkpoint has them.
const COPIED: [&str; 18] = [
    GENERATION,
    TOKENIZER,
    SETTINGS,
    SPECIAL,
    ADDED,
    "tokenizer.model",
    "spm.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    PROCESSOR_TEMPLATE,
    TEMPLATE,
    "additional_chat_templates/tool_use.jinja",
];

/// Each with its path in the model's folder.
pub(super) struct Companions(pub Vec<(String, Vec<u8>)>);

pub(crate) fn is_companion(path: &str) -> bool {
    COPIED.contains(&path) || MODULE_FILES.contains(&path) || template_name(path).is_some()
}

/// The paths in `folder`, and in those of its chat templates and modules, for which `is_wanted` holds.
pub(crate) fn files_among(folder: &Path, is_wanted: fn(&str) -> bool) -> Vec<String> {
    let names = |folder: &Path| {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()))
    };
    let templates = names(&folder.join(NAMED_TEMPLATES)).into_iter();
    let mut all = names(folder);
    all.extend(templates.map(|name| format!("{NAMED_TEMPLATES}/{name}")));
    let nested = MODULE_FILES.into_iter().filter(|name| name.contains('/'));
    all.extend(nested.filter(|name| folder.join(name).exists()).map(String::from));
    all.retain(|path| is_wanted(path));
    all.sort();
    all
}

fn template_name(path: &str) -> Option<&str> {
    path.strip_prefix(NAMED_TEMPLATES)?.strip_prefix('/')?.strip_suffix(".jinja")
}

impl Companions {
    /// The checkpoint's files. `tokenizer` takes the place of these, and `texts` that of all others.
    pub fn of(
        checkpoint: &Checkpoint,
        tokenizer: Option<&TokenizerFiles>,
        texts: Vec<(String, String)>,
    ) -> Result<Self> {
        let replaces_templates = texts.iter().any(|(path, _)| path == TEMPLATE);
        let mut files = Self(Vec::new());
        for path in COPIED {
            if tokenizer.is_some_and(|own| own.hides(path))
                || (replaces_templates
                    && (template_name(path).is_some() || path == PROCESSOR_TEMPLATE))
            {
                continue;
            }
            // transformers reads these as UTF-8 without a byte order mark.
            let is_text = path.ends_with(".json") || path.ends_with(".jinja");
            let source = &checkpoint.source;
            let bytes = match is_text {
                true => source.text(path, |_, text| Ok(text.as_bytes().to_vec()))?,
                false => {
                    source.read(path, |path| fs::read(path).map_err(Error::io("read", path)))?
                }
            };
            files.0.extend(bytes.map(|bytes| (path.into(), bytes)));
        }
        for (path, text) in tokenizer.into_iter().flat_map(TokenizerFiles::iter) {
            files.set(path, text.clone());
        }
        texts.into_iter().for_each(|(path, text)| files.set(&path, text));

        let has_own = |path| tokenizer.is_some_and(|own| own.get(path).is_some());
        let before = files.object(SETTINGS);
        let mut settings = before.clone();
        if has_own(TOKENIZER) {
            files.list_added_tokens(&mut settings, has_own(SETTINGS));
        }
        if replaces_templates || has_own(TEMPLATE) {
            settings.insert("chat_template".into(), files.templates());
        }
        if settings != before {
            files.set(SETTINGS, format!("{:#}\n", Value::Object(settings)));
        }
        Ok(files)
    }

    fn set(&mut self, path: &str, text: String) {
        self.0.retain(|file| file.0 != path);
        self.0.push((path.into(), text.into_bytes()));
    }

    fn object(&self, path: &str) -> Map<String, Value> {
        let file = self.0.iter().find(|file| file.0 == path);
        file.and_then(|(_, bytes)| serde_json::from_slice(bytes).ok()).unwrap_or_default()
    }

    /// The templates' files as `chat_template` in the settings, which llama.cpp's converter prefers.
    fn templates(&self) -> Value {
        let named = |(path, bytes): &(String, Vec<u8>)| {
            let name = if path == TEMPLATE { "default" } else { template_name(path)? };
            Some(json!({ "name": name, "template": String::from_utf8_lossy(bytes) }))
        };
        match &Vec::from_iter(self.0.iter().filter_map(named))[..] {
            [only] => only["template"].clone(),
            all => all.into(),
        }
    }

    /// For a SentencePiece model, llama.cpp's converter reads `tokenizer.model` and this list in the
    /// settings. A token that only `tokenizer.json` has would become padding.
    fn list_added_tokens(&self, settings: &mut Map<String, Value>, are_own: bool) {
        let Some(Value::Array(tokens)) = self.object(TOKENIZER).shift_remove("added_tokens") else {
            return;
        };
        let listed = settings.get(DECODER).and_then(Value::as_object).cloned();
        if listed.is_none() {
            // Once there is a list, transformers passes over this older file.
            let text = |token: &Value| token.get("content").unwrap_or(token).clone();
            for (role, token) in self.object(SPECIAL) {
                if settings.get(&role).is_none_or(Value::is_null) {
                    let all = token.as_array().map(|tokens| tokens.iter().map(text).collect());
                    settings.insert(role, all.unwrap_or_else(|| text(&token)));
                }
            }
        }
        // The base's list may give other tokens the ids of the adapter's.
        let mut listed = listed.filter(|_| are_own).unwrap_or_default();
        for token in tokens {
            let Value::Object(mut token) = token else { continue };
            let Some(id) = token.shift_remove("id") else { continue };
            listed.entry(id.to_string()).or_insert(token.into());
        }
        settings.insert(DECODER.into(), listed.into());
    }
}
