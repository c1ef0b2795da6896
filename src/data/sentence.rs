//! A text as an embedder reads it: after its prompt, and cut to the model's length.

use super::examples::row_key;
use crate::Tokenizer;
use crate::checkpoint::Modules;
use crate::error::{Result, ensure, error};
use crate::wording::some_of;

pub(super) const QUERY: &str = "query";
pub(super) const DOCUMENT: &str = "document";

/// The token ids of one text for an [`Embedder`](crate::Embedder).
#[derive(Clone, Debug, PartialEq)]
pub struct Sentence {
    ids: Box<[u32]>,
    /// The ids up to the end of its prompt, if it has one.
    pub(crate) prompt_len: usize,
    /// What copies of the text share, whatever their prompts.
    pub(crate) key: u64,
    pub(crate) is_cut: bool,
}

impl Sentence {
    /// Ids that already hold the model's special tokens.
    pub fn new(ids: Vec<u32>) -> Self {
        Self { key: row_key([&ids[..]]), ids: ids.into(), prompt_len: 0, is_cut: false }
    }

    /// The token ids.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }
}

pub(crate) struct SentenceEncoder<'a> {
    tokenizer: &'a Tokenizer,
    max_length: usize,
    lowercases: bool,
    prompt: String,
    prompt_len: usize,
}

impl<'a> SentenceEncoder<'a> {
    pub fn with_prompt(tokenizer: &'a Tokenizer, prompt: &str) -> Result<Self> {
        let Modules { max_length, lowercases, .. } = *tokenizer.modules()?;
        let max_length = max_length.unwrap_or(tokenizer.max_length());
        let mut encoder =
            Self { tokenizer, max_length, lowercases, prompt: prompt.into(), prompt_len: 0 };
        if !prompt.is_empty() {
            let (ids, is_cut) = encoder.ids(prompt)?;
            ensure!(
                !is_cut && ids.len() < max_length,
                Config,
                "the prompt leaves no room for a text within {max_length} tokens"
            );
            let last = &ids[ids.len().saturating_sub(1)..];
            let is_special = tokenizer.decode(last)? != tokenizer.spell(last)?;
            encoder.prompt_len = ids.len() - usize::from(is_special);
        }
        Ok(encoder)
    }

    /// With the model's prompt of this name, or else its default one.
    pub fn named(tokenizer: &'a Tokenizer, name: Option<&str>) -> Result<Self> {
        let modules = tokenizer.modules()?;
        let prompt = match name.or(modules.default_prompt.as_deref()) {
            Some(name) if modules.prompts.contains_key(name) => &modules.prompts[name],
            // Every model of sentence-transformers has these.
            None | Some(QUERY | DOCUMENT) => "",
            Some(name) => {
                let own = modules.prompts.keys().map(String::as_str).chain([QUERY, DOCUMENT]);
                let own = some_of(std::collections::BTreeSet::from_iter(own), ", ");
                return Err(error!(Config, "the model has no prompt `{name}`; it has {own}"));
            }
        };
        Self::with_prompt(tokenizer, prompt)
    }

    fn ids(&self, text: &str) -> Result<(Vec<u32>, bool)> {
        let lower = self.lowercases.then(|| text.to_lowercase());
        let (ids, _, is_cut) =
            self.tokenizer.frame(lower.as_deref().unwrap_or(text), None, self.max_length)?;
        Ok((ids, is_cut))
    }

    pub fn encode(&self, text: &str) -> Result<Sentence> {
        let (ids, is_cut) = self.ids(text)?;
        let plain = Sentence { is_cut, ..Sentence::new(ids) };
        if self.prompt.is_empty() {
            return Ok(plain);
        }
        let (ids, is_cut) = self.ids(&format!("{}{text}", self.prompt))?;
        Ok(Sentence { ids: ids.into(), prompt_len: self.prompt_len, is_cut, ..plain })
    }
}
