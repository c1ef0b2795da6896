//! Reads a tokenizer's files, from an adapter's folder before the model's, and writes them.

use std::fmt;
use std::path::Path;

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::sentencepiece;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, ErrorKind, Result, error, unless_it_panics};
use crate::json::Json;

const TOKENIZER: &str = "tokenizer.json";
pub(super) const SETTINGS: &str = "tokenizer_config.json";
pub(super) const SPECIAL: &str = "special_tokens_map.json";
const ADDED: &str = "added_tokens.json";
pub(crate) const TEMPLATE: &str = "chat_template.jinja";

/// The files of a tokenizer that travel with an adapter.
pub(crate) const TOKENIZER_FILES: [&str; 5] = [TOKENIZER, SETTINGS, SPECIAL, ADDED, TEMPLATE];

/// Some of the [`TOKENIZER_FILES`], with their text.
#[derive(Clone)]
pub(crate) struct TokenizerFiles(Vec<(&'static str, String)>);

impl TokenizerFiles {
    /// Unless they say nothing of the vocabulary.
    pub fn new(files: Vec<(&'static str, String)>) -> Option<Self> {
        files.iter().any(|(name, _)| [TOKENIZER, ADDED].contains(name)).then_some(Self(files))
    }

    pub fn iter(&self) -> impl Iterator<Item = &(&'static str, String)> {
        self.0.iter()
    }

    /// Whether the model's file of this name would override what these say.
    pub fn hides(&self, name: &str) -> bool {
        let own = |name: &str| self.iter().find(|file| file.0 == name).map(|file| &file.1);
        let Some(settings) = own(SETTINGS) else { return false };
        if name.ends_with(".jinja") {
            return serde_json::from_str::<Value>(settings)
                .is_ok_and(|settings| !settings["chat_template"].is_null());
        }
        own(TOKENIZER).is_some() && [SPECIAL, ADDED].contains(&name)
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
    pub own: Option<(std::path::PathBuf, TokenizerFiles)>,
}

/// A special token, which settings give as text or as an object.
pub(super) fn token_text(settings: &Json, key: &str) -> Result<Option<String>> {
    let token = settings.get::<Value>(key)?;
    Ok(token
        .map(|token| token.get("content").unwrap_or(&token).as_str().unwrap_or_default().into()))
}

/// For work on a tokenizer whose files have not been tried yet.
pub(super) fn guarded<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    unless_it_panics(work).unwrap_or_else(|| Err("it is damaged".into()))
}

impl Origin {
    fn own(&self, name: &str) -> Option<(std::path::PathBuf, &str)> {
        let (folder, files) = self.own.as_ref()?;
        files.iter().find(|file| file.0 == name).map(|(_, text)| (folder.join(name), text.as_str()))
    }

    pub fn read<T>(
        &self,
        name: &str,
        parse: impl Fn(&Path, &str) -> Result<T>,
    ) -> Result<Option<T>> {
        match self.own(name) {
            Some((path, text)) => parse(&path, text).map(Some),
            None if self.own.as_ref().is_some_and(|(_, files)| files.hides(name)) => Ok(None),
            None => self
                .checkpoint
                .source
                .read(name, |path| parse(path, &crate::text::read(path, ErrorKind::Model)?)),
        }
    }

    pub fn json(&self, name: &str) -> Result<Option<Json>> {
        self.read(name, |path, text| {
            Json::parse(text.as_bytes(), path.display().to_string(), ErrorKind::Model)
        })
    }

    pub fn settings(&self) -> Result<Json> {
        self.json(SETTINGS)?
            .map_or_else(|| Json::parse(b"{}", SETTINGS.into(), ErrorKind::Model), Ok)
    }

    /// `None` if the model has no tokenizer.
    pub fn tokenizer(&self) -> Result<Option<tokenizers::Tokenizer>> {
        let fault =
            |path: &Path, cause| error!(Model, "{} is not a tokenizer: {cause}", path.display());
        let parsed = self.read(TOKENIZER, |path, text| {
            let mut inner: tokenizers::Tokenizer =
                guarded(|| text.parse()).map_err(|cause| fault(path, cause))?;
            // Files keep the settings of their last use, which would cut or pad in silence.
            inner.with_padding(None).with_truncation(None).map_err(|cause| fault(path, cause))?;
            Ok(inner)
        })?;
        if let Some(mut inner) = parsed {
            if self.own.is_some() && self.own(TOKENIZER).is_none() {
                self.add_listed(&mut inner)?;
            }
            return Ok(Some(inner));
        } else if self.checkpoint.model_type() != "deberta-v2" {
            return Ok(None);
        }
        let model = self.checkpoint.source.read(sentencepiece::FILE, |path| {
            let bytes = std::fs::read(path).map_err(Error::io("read", path))?;
            Ok((
                path.to_owned(),
                sentencepiece::Model::parse(&bytes).map_err(|cause| fault(path, cause))?,
            ))
        })?;
        let Some((path, model)) = model else { return Ok(None) };
        let settings = self.settings()?;
        guarded(|| model.tokenizer(&settings, |inner| self.add_listed(inner)))
            .map(Some)
            .map_err(|cause| fault(&path, cause))
    }

    /// Adds the tokens that are listed beside a vocabulary, where there is no `tokenizer.json` to hold them.
    fn add_listed(&self, inner: &mut tokenizers::Tokenizer) -> Result<()> {
        let mut listed = std::collections::BTreeMap::<u32, AddedToken>::new();
        if let Some(added) = self.json(ADDED)? {
            for text in added.fields.keys() {
                listed.insert(added.require(text)?, AddedToken::from(text, false));
            }
        }
        if let Some(described) = self.settings()?.object("added_tokens_decoder")? {
            for id in described.fields.keys() {
                listed.insert(
                    id.parse().map_err(|_| described.error(format!("`{id}` is not a token id")))?,
                    described.require(id)?,
                );
            }
        }
        for (id, token) in listed {
            let text = token.content.clone();
            if inner.add_tokens([token]).is_err() || inner.token_to_id(&text) != Some(id) {
                return Err(error!(
                    Model,
                    "the added token `{text}` cannot have the id {id} in the vocabulary of {}",
                    self.checkpoint.name
                ));
            }
        }
        Ok(())
    }

    /// The files from which transformers loads `inner` without the model's config beside them.
    pub fn files(&self, inner: &tokenizers::Tokenizer) -> Result<TokenizerFiles> {
        let text = inner
            .to_string(false)
            .map_err(|cause| error!(Model, "cannot write the tokenizer: {cause}"))?;
        let mut settings: Map<_, _> = self.settings()?.fields;
        // It would hide the tokens that tokenizer.json adds.
        settings.shift_remove("added_tokens_decoder");
        let class = match self.checkpoint.model_type() {
            "gpt2" => "GPT2Tokenizer",
            "bert" => "BertTokenizer",
            "roberta" => "RobertaTokenizer",
            "xlm-roberta" => "XLMRobertaTokenizer",
            "deberta-v2" => "DebertaV2Tokenizer",
            _ => "PreTrainedTokenizerFast",
        };
        settings.entry("tokenizer_class").or_insert(class.into());
        let mut files =
            vec![(TOKENIZER, text), (SETTINGS, format!("{:#}\n", Value::Object(settings)))];
        for name in [SPECIAL, TEMPLATE] {
            files.extend(self.read(name, |_, text| Ok((name, text.to_owned())))?);
        }
        Ok(TokenizerFiles(files))
    }
}
