//! A text's tokens for a tagger: where each lies, which begin a word, and windows that cover all.

use std::ops::Range;

use tokenizers::{Encoding, ModelWrapper, Token};

use super::Tokenizer;
use crate::error::Result;

/// One of a text's tokens.
pub(crate) struct TextPiece {
    pub bytes: Range<usize>,
    /// Whether transformers' pipeline would begin a word with it.
    pub begins_word: bool,
    /// The window in which it has the most around it, and its place there.
    pub place: (usize, usize),
}

/// Token ids between their special tokens.
pub(crate) type Window = Vec<u32>;

impl Tokenizer {
    /// Windows have the maximum length, and overlap by a quarter.
    pub(crate) fn pieces(&self, text: &str) -> Result<(Vec<TextPiece>, Vec<Window>)> {
        let encoding = self.attempt("tokenize the text", |inner| inner.encode(text, false))?;
        let (ids, [before, after]) = (encoding.get_ids(), self.special_tokens()?);
        let size = self.room(false, self.max_length())?.min(ids.len().max(1));
        let (step, margin) = (size - size / 4, size / 8);
        let count = ids.len().saturating_sub(size).div_ceil(step) + 1;
        let start = |window: usize| (window * step).min(ids.len().saturating_sub(size));
        let window =
            |at| [&before, &ids[start(at)..ids.len().min(start(at) + size)], &after].concat();

        let (marks_pieces, unknown) = match self.inner()?.get_model() {
            ModelWrapper::WordPiece(model) => (true, Some(&model.unk_token)),
            _ => (false, None),
        };
        let piece = |(at, (token, &(from, to))): (usize, (&String, _))| {
            let bytes = text.floor_char_boundary(from)..text.ceil_char_boundary(to);
            let begins_word = match marks_pieces {
                true => {
                    Some(token) == unknown
                        || token.chars().count() == text[bytes.clone()].chars().count()
                }
                false => {
                    text[..bytes.start].chars().next_back().is_none_or(char::is_whitespace)
                        || text[bytes.start..].starts_with(char::is_whitespace)
                }
            };
            let owner = (at.saturating_sub(margin) / step).min(count - 1);
            let place = (owner, before.len() + at - start(owner));
            TextPiece { bytes, begins_word: begins_word || at == 0, place }
        };
        let tokens = encoding.get_tokens().iter().zip(encoding.get_offsets());
        let windows = (0..count).filter(|_| !ids.is_empty()).map(window);
        Ok((tokens.enumerate().map(piece).collect(), windows.collect()))
    }

    /// Those before a text, and after it.
    fn special_tokens(&self) -> Result<[Vec<u32>; 2]> {
        let text = Encoding::from_tokens(vec![Token::new(u32::MAX, "a".into(), (0, 1))], 0);
        let framed =
            self.attempt("tokenize the text", |inner| inner.post_process(text, None, true))?;
        let mut sides = framed.get_ids().split(|&id| id == u32::MAX).map(Vec::from);
        Ok([(); 2].map(|()| sides.next().unwrap_or_default()))
    }
}
