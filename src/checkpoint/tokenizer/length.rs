//! Limits on an example's length, and tokenizing no more of a text than they keep.

use tokenizers::{PostProcessor, TruncationDirection, TruncationParams};

use super::{Located, Tokenizer};
use crate::error::{Result, ensure};

/// A classifier reads this many bytes of a text for each token that it keeps, at most.
const BYTES_PER_TOKEN: usize = 512;

pub(crate) fn default_max_length(context: Option<usize>) -> usize {
    context.unwrap_or(usize::MAX).min(1024)
}

impl Tokenizer {
    /// Cuts every example to this many tokens, and makes the windows of plain text this long.
    ///
    /// Without it, no chat or completion is cut. Windows and a classifier's texts then have 1,024
    /// tokens or the model's context, whichever is less.
    #[must_use]
    pub fn with_max_length(self, tokens: usize) -> Self {
        Self { max_length: Some(tokens), ..self }
    }

    /// The [maximum length](Self::with_max_length), or else that of a window.
    pub fn max_length(&self) -> usize {
        self.max_length.unwrap_or(default_max_length(self.context))
    }

    /// Whether a maximum length was asked for.
    pub(crate) fn cuts(&self) -> bool {
        self.max_length.is_some()
    }

    /// The most tokens of a chat or a completion.
    pub(crate) fn limit(&self) -> usize {
        self.max_length.or(self.context).unwrap_or(usize::MAX)
    }

    /// The ids and types of a text or a pair between its special tokens, and whether it was cut.
    pub(crate) fn frame(
        &self,
        first: &str,
        second: Option<&str>,
        max_length: usize,
    ) -> Result<(Vec<u32>, Vec<u32>, bool)> {
        let limit = TruncationParams {
            max_length: self.room(second.is_some(), max_length)?,
            direction: self.cut_side,
            ..TruncationParams::default()
        };
        let most = max_length.max(512).saturating_mul(BYTES_PER_TOKEN);
        let is_shortened = first.len().max(second.map_or(0, str::len)) > most;
        self.attempt("tokenize the text", |inner| {
            let encode = |text: &str| {
                let kept = match self.cut_side {
                    TruncationDirection::Right => &text[..text.floor_char_boundary(most)],
                    TruncationDirection::Left => {
                        &text[text.ceil_char_boundary(text.len().saturating_sub(most))..]
                    }
                };
                inner.encode_fast(kept, false)
            };
            let (first, mut second) = (encode(first)?, second.map(encode).transpose()?);
            if let Some(second) = &mut second {
                second.set_type_ids(vec![1; second.len()]);
            }
            let cut =
                first.len() + second.as_ref().map_or(0, |second| second.len()) > limit.max_length;
            let (mut first, mut second) = tokenizers::truncate_encodings(first, second, &limit)?;
            // What was cut off would be framed too, in every combination.
            for text in [&mut first].into_iter().chain(&mut second) {
                text.take_overflowing();
            }
            let framed = inner.post_process(first, second, true)?;
            Ok((framed.get_ids().into(), framed.get_type_ids().into(), cut || is_shortened))
        })
    }

    /// The tokens that `max_length` leaves beside the special ones of a text or a pair.
    pub(super) fn room(&self, is_a_pair: bool, max_length: usize) -> Result<usize> {
        let special = self.inner()?.get_post_processor().map_or(0, |it| it.added_tokens(is_a_pair));
        ensure!(
            max_length > special,
            Config,
            "the maximum length must be more than the {special} special tokens, not {max_length}"
        );
        Ok(max_length - special)
    }

    /// Like [`encode`](Self::encode), but may stop well beyond the maximum length.
    pub(crate) fn encode_start(&self, text: &str) -> Result<Vec<u32>> {
        self.start_of(text, |text| self.encode(text), Vec::len)
    }

    /// The same for [`locate`](Self::locate).
    pub(crate) fn locate_start(&self, text: &str) -> Result<Located> {
        self.start_of(text, |text| self.locate(text), |(ids, _)| ids.len())
    }

    /// Tokenizing takes about a hundred bytes for each of the text's, so what would be cut is spared.
    fn start_of<T>(
        &self,
        text: &str,
        encode: impl Fn(&str) -> Result<T>,
        len: fn(&T) -> usize,
    ) -> Result<T> {
        let enough = self.limit().saturating_add(256);
        let mut bytes = enough.saturating_mul(16);
        loop {
            let encoded = encode(&text[..text.floor_char_boundary(bytes)])?;
            if bytes >= text.len() || len(&encoded) > enough {
                return Ok(encoded);
            }
            bytes *= 4;
        }
    }
}
