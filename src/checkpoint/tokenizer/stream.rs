//! The text of tokens that come one at a time.

use super::Tokenizer;
use crate::error::Result;

/// The state of [`tokenizers::step_decode_stream`], which holds a part of a character back until
/// the rest has come.
pub(crate) struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    skips_special: bool,
    ids: Vec<u32>,
    /// The text of the first `settled` of them, which has been given out.
    prefix: String,
    settled: usize,
}

impl<'a> TextStream<'a> {
    /// Some tokenizers drop a leading space, so new tokens are decoded after the `earlier` ones.
    pub fn after(tokenizer: &'a Tokenizer, earlier: &[u32], skips_special: bool) -> Result<Self> {
        let prefix = tokenizer.text_of(earlier, skips_special)?;
        Ok(Self { tokenizer, skips_special, ids: earlier.into(), prefix, settled: earlier.len() })
    }

    /// The text that `id` completes.
    pub fn push(&mut self, id: u32) -> Result<String> {
        let Self { tokenizer, skips_special, ids, prefix, settled } = self;
        let step = tokenizer.attempt("decode the tokens", |inner| {
            Ok(tokenizers::step_decode_stream(
                inner,
                vec![id],
                *skips_special,
                ids,
                prefix,
                settled,
            ))
        });
        match step? {
            Ok(text) => Ok(text.unwrap_or_default()),
            // Byte tokens that make no character change the text of the bytes before them.
            Err(_) => self.flush(),
        }
    }

    /// The text that was held back.
    pub fn flush(&mut self) -> Result<String> {
        let text = self.tokenizer.text_of(&self.ids, self.skips_special)?;
        let rest = match text.strip_prefix(&self.prefix) {
            Some(rest) => rest.into(),
            None => self.tokenizer.text_of(&self.ids[self.settled..], self.skips_special)?,
        };
        (self.prefix, self.settled) = (text, self.ids.len());
        Ok(rest)
    }
}
