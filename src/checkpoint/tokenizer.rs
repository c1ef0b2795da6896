//! A model's tokenizer, with its end-of-text token and a limit on an example's length.

use std::fmt;

use serde_json::Value;

use super::{Checkpoint, token_ids};
use crate::error::{Result, error};

const DEFAULT_MAX_LENGTH: usize = 1024;

/// Turns text into token ids and back, as the model's `tokenizer.json` defines.
#[derive(Clone)]
pub struct Tokenizer {
    model: String,
    /// Or why there is none.
    inner: Result<tokenizers::Tokenizer, String>,
    start: Option<u32>,
    end: Option<u32>,
    pub(crate) max_length: usize,
}

impl Tokenizer {
    pub(super) fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let inner = checkpoint.source.read("tokenizer.json", |path| {
            let fault = |cause| error!(Model, "{} is not a tokenizer: {cause}", path.display());
            let mut inner: tokenizers::Tokenizer =
                crate::text::read(path, crate::ErrorKind::Model)?.parse().map_err(fault)?;
            // Files keep the settings of their last use, which would cut or pad in silence.
            inner.with_padding(None).with_truncation(None).map_err(fault)?;
            Ok(inner)
        })?;

        let mut end = None;
        if let Some(inner) = &inner {
            for file in ["tokenizer_config.json", "special_tokens_map.json"] {
                let Some(settings) = checkpoint.source.json(file)? else { continue };
                let Some(token) = settings.get::<Value>("eos_token")? else { continue };
                let text = token.get("content").unwrap_or(&token).as_str().unwrap_or_default();
                end = Some(inner.token_to_id(text).ok_or_else(|| {
                    settings.error(format!("`eos_token` {token} is not in tokenizer.json"))
                })?);
                break;
            }
        }
        let config = &checkpoint.config;
        Ok(Self {
            model: checkpoint.name.clone(),
            inner: inner.ok_or_else(|| {
                checkpoint.lacks(
                    "tokenizer.json",
                    "text needs one, which loading and saving the tokenizer in transformers writes",
                )
            }),
            start: token_ids(config, "bos_token_id")?.first().copied(),
            end: end.or(token_ids(config, "eos_token_id")?.first().copied()),
            max_length: checkpoint.context_length()?.unwrap_or(usize::MAX).min(DEFAULT_MAX_LENGTH),
        })
    }

    /// How many tokens of an example [`Dataset::tokenize`](crate::data::Dataset::tokenize) keeps,
    /// and how long the windows of plain text are. The default is 1,024 or the model's context,
    /// whichever is less.
    #[must_use]
    pub fn max_length(mut self, tokens: usize) -> Self {
        self.max_length = tokens;
        self
    }

    /// The ids of `text`, after any token that the model expects in front. No end-of-text token
    /// is added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self
            .inner()?
            .encode_fast(text, true)
            .map_err(|cause| error!(Data, "cannot tokenize the text: {cause}"))?;
        let mut ids = encoding.get_ids().to_vec();
        // The mask marks what the tokenizer added around the text, not special tokens within it.
        let added = encoding.get_special_tokens_mask();
        if added.last() == Some(&1)
            && ids.last().copied() == self.end
            && (ids.len() > 1 || self.start != self.end)
        {
            ids.pop();
        }
        Ok(ids)
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner()?
            .decode(ids, true)
            .map_err(|cause| error!(Data, "cannot decode the tokens: {cause}"))
    }

    pub(crate) fn start_token(&self) -> Option<u32> {
        self.start
    }

    /// The id of the end-of-text token, with which examples end.
    pub fn end_token(&self) -> Result<u32> {
        self.end.ok_or_else(|| {
            error!(
                Model,
                "{} names no end-of-text token; set `eos_token` in its tokenizer_config.json",
                self.model
            )
        })
    }

    fn inner(&self) -> Result<&tokenizers::Tokenizer> {
        self.inner.as_ref().map_err(|reason| error!(Model, "{reason}"))
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer")
            .field("model", &self.model)
            .field("max_length", &self.max_length)
            .finish_non_exhaustive()
    }
}
