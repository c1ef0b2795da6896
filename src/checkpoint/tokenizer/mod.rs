//! A model's tokenizer, with its end-of-text token and a limit on an example's length.

mod added;
mod build;
pub(super) mod chat;
mod class;
mod files;
mod gguf;
mod length;
mod rules;
mod save;
mod sentencepiece;
mod sentences;
mod stream;
mod verbatim;
mod vocabulary;
mod words;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tokenizers::{AddedToken, TruncationDirection};

use build::Built;
use class::Class;
use files::Origin;
pub(crate) use files::{
    ADDED, DECODER, SETTINGS, SPECIAL, TEMPLATE, TOKENIZER, TOKENIZER_FILES, TokenizerFiles,
};
pub(crate) use gguf::{GgufTokenizer, Usage};
pub(crate) use length::default_max_length;
pub(crate) use stream::TextStream;
pub(crate) use words::{TextPiece, Window};

use super::{Checkpoint, Modules, token_ids};
use crate::error::{Result, ensure, error, unless_it_panics};
use crate::json::Json;

type Located = (Vec<u32>, Vec<(usize, usize)>);

/// Turns text into token ids and back, as transformers 5 does with the model's files.
#[derive(Clone)]
pub struct Tokenizer {
    origin: Origin,
    /// Or why there is none.
    inner: Result<tokenizers::Tokenizer, String>,
    class: Class,
    settings: Json,
    start: Option<u32>,
    end: Option<u32>,
    /// The ids of the tokens that the settings add to `tokenizer.json`.
    listed: Vec<u32>,
    /// The ids from [`add_tokens`](Self::add_tokens), in rising order.
    new: Vec<u32>,
    /// The one that was asked for, if any.
    max_length: Option<usize>,
    context: Option<usize>,
    /// The end at which a classifier's text is cut.
    cut_side: TruncationDirection,
    /// For embeddings, if they are not the checkpoint's.
    modules: Option<Arc<Modules>>,
}

impl Checkpoint {
    /// The model's tokenizer. A model without one can still train on token ids, so missing
    /// files are an error only once there is text to encode.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let tokenizer = Tokenizer::load(self, None)?;
        Ok(if self.has_pooled_head() { tokenizer.with_modules(self.modules()?) } else { tokenizer })
    }
}

impl Tokenizer {
    /// `own` is an adapter's folder and files, which go before the checkpoint's.
    pub(crate) fn load(
        checkpoint: &Checkpoint,
        own: Option<(&Path, TokenizerFiles)>,
    ) -> Result<Self> {
        let origin = Origin::new(checkpoint, own);
        let Built { inner, class, settings, listed } = build::build(&origin)?;
        let config = &checkpoint.text_config;
        let end = match (&inner, files::token_text(&settings, "eos_token")?) {
            (Ok(inner), Some(text)) => inner.token_to_id(&text),
            _ => None,
        };
        let cut_side = match settings.get::<String>("truncation_side")?.as_deref() {
            None | Some("right") => TruncationDirection::Right,
            Some("left") => TruncationDirection::Left,
            Some(other) => {
                let what = format!("`truncation_side` must be left or right, not `{other}`");
                return Err(settings.error(what));
            }
        };
        Ok(Self {
            origin,
            cut_side,
            listed,
            new: Vec::new(),
            inner,
            class,
            settings,
            start: token_ids(config, "bos_token_id")?.first().copied(),
            end: end.or(token_ids(config, "eos_token_id")?.first().copied()),
            max_length: None,
            modules: None,
            context: checkpoint.context_length()?,
        })
    }

    /// Adds tokens to the vocabulary. Each is matched exactly as it is written, wherever it occurs.
    /// [`LoraConfig::added_tokens`](crate::lora::LoraConfig::added_tokens) gives a model rows for them.
    /// A token that the settings list but `tokenizer.json` lacks counts as new, and keeps its id.
    pub fn add_tokens(
        mut self,
        tokens: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self> {
        let mut inner = self.inner.map_err(|reason| error!(Model, "{reason}"))?;
        let texts: Vec<String> = tokens.into_iter().map(Into::into).collect();
        let mut seen = std::collections::HashSet::new();
        for text in &texts {
            ensure!(!text.trim().is_empty(), Config, "a new token cannot be blank");
            let is_free = |id| self.listed.contains(&id) && !self.new.contains(&id);
            let is_new = inner.token_to_id(text).is_none_or(is_free) && seen.insert(text);
            ensure!(is_new, Config, "`{text}` is a token already");
        }
        let tokens = texts.iter().map(|text| AddedToken::from(text, false).normalized(false));
        let added = files::guarded(|| inner.add_tokens(tokens));
        added.map_err(|cause| error!(Config, "cannot add the tokens: {cause}"))?;
        self.new.extend(texts.iter().filter_map(|text| inner.token_to_id(text)));
        // The model cannot grow past a token without giving it a row.
        let rows = self.origin.checkpoint.text_config.get_or("vocab_size", u32::MAX)?;
        let last = self.new.iter().max().copied().unwrap_or(0);
        self.new.extend(self.listed.iter().filter(|id| (rows..last).contains(id)));
        self.new.sort_unstable();
        self.new.dedup();
        Ok(Self { inner: Ok(inner), ..self })
    }

    pub(crate) fn new_tokens(&self) -> &[u32] {
        &self.new
    }

    /// Whether the id stands for a token.
    pub(crate) fn knows(&self, id: u32) -> bool {
        self.inner.as_ref().is_ok_and(|inner| inner.id_to_token(id).is_some())
    }

    /// The ids of `text`, after any token that the model expects in front and that the text does
    /// not spell out itself. No end-of-text token is added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.attempt("tokenize the text", |inner| inner.encode_fast(text, true))?;
        let mut ids = encoding.get_ids().to_vec();
        // The mask marks what the tokenizer added around the text, not special tokens within it.
        let added = encoding.get_special_tokens_mask();
        if added.last() == Some(&1)
            && ids.last().copied() == self.end
            && (ids.len() > 1 || self.start != self.end)
        {
            ids.pop();
        }
        if added.starts_with(&[1, 0]) && ids.get(1) == ids.first() {
            ids.remove(0);
        }
        Ok(ids)
    }

    /// The ids of `text` alone, and the bytes that each stands for.
    pub(crate) fn locate(&self, text: &str) -> Result<Located> {
        let encoding = self.attempt("tokenize the text", |inner| inner.encode(text, false))?;
        Ok((encoding.get_ids().into(), encoding.get_offsets().into()))
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.text_of(ids, true)
    }

    /// The text of `ids`, special tokens and all.
    pub fn spell(&self, ids: &[u32]) -> Result<String> {
        self.text_of(ids, false)
    }

    fn text_of(&self, ids: &[u32], skip_special: bool) -> Result<String> {
        self.attempt("decode the tokens", |inner| inner.decode(ids, skip_special))
    }

    fn attempt<T>(
        &self,
        action: &str,
        work: impl FnOnce(&tokenizers::Tokenizer) -> tokenizers::Result<T>,
    ) -> Result<T> {
        let (inner, model) = (self.inner()?, self.model_name());
        unless_it_panics(|| work(inner))
            .ok_or_else(|| {
                error!(
                    Model,
                    "cannot {action}: the tokenizer of {model} is damaged; fetch its files again"
                )
            })?
            .map_err(|cause| error!(Data, "cannot {action}: {cause}"))
    }

    pub(crate) fn model_name(&self) -> &str {
        &self.origin.checkpoint.name
    }

    pub(crate) fn start_token(&self) -> Option<u32> {
        self.start
    }

    /// The id of the end-of-text token, with which examples end.
    pub fn end_token(&self) -> Result<u32> {
        let checkpoint = &self.origin.checkpoint;
        self.end.ok_or_else(|| match checkpoint.is_encoder() {
            true => checkpoint.not_a_language_model(),
            false => error!(
                Model,
                "{} names no end-of-text token; set `eos_token` in its tokenizer_config.json",
                checkpoint.name
            ),
        })
    }

    fn inner(&self) -> Result<&tokenizers::Tokenizer> {
        self.inner.as_ref().map_err(|reason| error!(Model, "{reason}"))
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer")
            .field("model", &self.origin.checkpoint.name)
            .field("max_length", &self.max_length)
            .finish_non_exhaustive()
    }
}
