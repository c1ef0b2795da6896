//! BPE from SentencePiece, as Llama 2, Phi-3 and Gemma have it. llama.cpp joins any two neighbours that
//! make a token, the one with the highest score first.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};
use tokenizers::{AddedToken, Tokenizer};

use super::refusal::{Refusal, require};
use crate::checkpoint::tokenizer::Located;
use crate::checkpoint::tokenizer::rules::steps;

/// Whether it is written like `<0x0A>`.
pub(super) fn is_byte(token: &str) -> bool {
    let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    digits.is_some_and(|digits| digits.len() == 2 && u8::from_str_radix(digits, 16).is_ok())
}

/// Whether there is a token for each byte. Gemma 2 has the tab itself in place of `<0x09>`.
pub(super) fn has_all_bytes(tokens: &HashSet<String>) -> bool {
    (0..=u8::MAX).all(|byte| {
        tokens.contains(&format!("<0x{byte:02X}>"))
            || (byte.is_ascii() && tokens.contains(&char::from(byte).to_string()))
    })
}

/// Whether an added token is a run of spaces, as Gemma has them. A text has no `▁` to match, so only
/// merges make it. llama.cpp would print it as it is written unless it is a normal token.
pub(super) fn is_spaces(token: &AddedToken) -> bool {
    !token.special && !token.normalized && token.content.chars().all(|c| c == '▁')
}

/// Whether llama.cpp's `gemma4` can follow these merges. It cuts a text around runs of line breaks.
pub(super) fn keep_lines_apart(merges: &[(String, String)]) -> bool {
    merges.iter().all(|(left, right)| left.ends_with('\n') == right.starts_with('\n'))
}

/// Scores that put the tokens in the order of their merges. Each token comes with whether it is a
/// normal one.
pub(super) fn scores<'a>(
    tokens: impl Iterator<Item = (&'a str, bool)> + Clone,
    merges: &[(String, String)],
) -> Result<Vec<f32>, Refusal> {
    let normal: HashSet<_> = tokens.clone().filter(|token| token.1).map(|token| token.0).collect();
    let ranks: HashMap<_, _> = merges.iter().map(|(a, b)| (&**a, &**b)).zip(0_usize..).collect();
    let score = |(token, is_normal): (&str, bool)| {
        let halves = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        let mut first = None;
        for pair in halves.filter(|(a, b)| is_normal && normal.contains(a) && normal.contains(b)) {
            let fault =
                || Refusal(format!("llama.cpp would join {pair:?}, which is no merge of it"));
            let rank = *ranks.get(&pair).ok_or_else(fault)?;
            first = Some(rank.min(first.unwrap_or(rank)));
        }
        Ok(-(first.unwrap_or(merges.len()) as f32))
    };
    tokens.map(score).collect()
}

/// Added tokens cut a text into parts. This says which of them get a space in front. llama.cpp
/// gives one to all, or to none.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Prefix {
    All,
    /// Those that do not begin with one.
    Always,
    /// Likewise, but only at the start of the text.
    First,
    Never,
}

impl Prefix {
    pub fn of(tokenizer: &Tokenizer) -> Result<Self, Refusal> {
        let (cleans, splits) =
            (steps(tokenizer.get_normalizer()), steps(tokenizer.get_pre_tokenizer()));
        let prepends = json!({ "type": "Prepend", "prepend": "▁" });
        let marks = json!({ "type": "Replace", "pattern": { "String": " " }, "content": "▁" });
        // Gemma's cuts at spaces, of which the normalizer has left none.
        let is_idle = |step: &Value| {
            step["type"] == "Split" && step["pattern"]["String"] == " " && step["invert"] == false
        };
        let prefix = match (&cleans[..], &splits[..]) {
            ([first, second], []) if *first == prepends && *second == marks => Self::All,
            ([only], []) if *only == marks => Self::Never,
            ([only], [split]) if *only == marks && is_idle(split) => Self::Never,
            ([], [only]) if only["replacement"] == "▁" && only["split"] == false => {
                match only["prepend_scheme"].as_str() {
                    Some("first") => Self::First,
                    Some("never") => Self::Never,
                    _ => Self::Always,
                }
            }
            ([_, ..], []) => return Err(Refusal::rules("normalizer", &cleans)),
            _ => return Err(Refusal::rules("pre-tokenizer", &splits)),
        };
        for token in tokenizer.get_added_vocabulary().get_added_tokens_decoder().values() {
            let fault = format!("its token {:?} is matched only after a space", token.content);
            require(prefix != Self::All || !token.normalized, &fault)?;
        }
        Ok(prefix)
    }

    /// Whether llama.cpp should add spaces, so that it splits `example` as we do; and whether the
    /// chat template has to write the first one instead.
    pub fn settle(
        self,
        tokenizer: &Tokenizer,
        example: &str,
        (ids, offsets): &Located,
        is_chat: bool,
    ) -> Result<(bool, bool), Refusal> {
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let markers = ids.iter().zip(offsets).filter(|(id, _)| added.contains_key(id));
        let (mut start, mut gains, mut bare) = (0, Vec::new(), None);
        for &(end, next) in markers.map(|marker| marker.1).chain([&(example.len(), 0)]) {
            let part = example.get(start..end).unwrap_or_default();
            let has_gain = match self {
                Self::All | Self::Never => self == Self::All,
                Self::Always | Self::First if part.starts_with(' ') => false,
                Self::Always | Self::First => self == Self::Always || start == 0,
            };
            if has_gain && !part.is_empty() {
                gains.push(start);
            } else if !part.is_empty() {
                bare.get_or_insert(part);
            }
            start = next;
        }
        match (&gains[..], bare) {
            ([], _) => Ok((false, false)),
            ([0], _) if is_chat && self == Self::First => Ok((false, true)),
            (_, None) => Ok((true, false)),
            (_, Some(part)) => Err(Refusal(format!(
                "in {example:?} it puts a space before some parts and none before {part:?}, but llama.cpp treats all parts between added tokens alike"
            ))),
        }
    }

    /// The texts that llama.cpp splits otherwise, with that choice.
    pub fn exception(self, adds_spaces: bool) -> Option<&'static str> {
        match self {
            Self::All | Self::Never => None,
            _ if adds_spaces => {
                Some("a prompt that begins with a space or spells out a special token")
            }
            _ => Some("a prompt that has not been through the chat template"),
        }
    }
}
