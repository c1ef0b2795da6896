//! A text's tokens, aligned with the tags of its words.

use std::collections::BTreeSet;
use std::ops::Range;

use super::Labels;
use super::tags::{continued, parsed};
use crate::Tokenizer;
use crate::checkpoint::{TextPiece, Window};
use crate::engine::kernels::vector;
use crate::error::{Error, Result, ensure, error};
use crate::wording::some_of;

/// A text for a [`Tagger`](crate::Tagger), in windows of token ids, with a tag for each word.
#[derive(Clone, Debug, PartialEq)]
pub struct TaggedText {
    text: Box<str>,
    pub(crate) windows: Vec<Window>,
    /// What gets a tag and is scored: the words of a list, or else those of the tokenizer.
    pub(crate) units: Vec<Unit>,
    pub(crate) words: Vec<Word>,
    /// The line of the file that it came from, or 0.
    pub(super) line: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Unit {
    pub bytes: Range<usize>,
    pub tag: Box<str>,
}

/// A token that the model is asked about. It is the first of a unit, or begins another word within
/// that, as `S` does in `U.S.`. A raw text has a tag predicted there, so one is learned there too.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Word {
    /// Its window, and its place there.
    pub place: (usize, usize),
    unit: usize,
    is_first: bool,
}

/// Without the white space at its ends.
fn trimmed(text: &str, bytes: Range<usize>) -> Range<usize> {
    let own = &text[bytes.clone()];
    let start = bytes.start + own.len() - own.trim_start().len();
    start..start + own.trim().len()
}

impl TaggedText {
    /// Words with one tag each, such as `B-PER`. They are read as a text with spaces between them.
    pub fn from_words(
        words: &[impl AsRef<str>],
        tags: &[impl AsRef<str>],
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        ensure!(
            words.len() == tags.len(),
            Data,
            "there are {} words but {} tags",
            words.len(),
            tags.len()
        );
        let (mut text, mut units) = (String::new(), Vec::new());
        for (word, tag) in words.iter().zip(tags) {
            let (word, tag) = (word.as_ref().trim(), tag.as_ref().trim());
            ensure!(!tag.is_empty(), Data, "the word `{word}` has an empty tag");
            text += if units.is_empty() { "" } else { " " };
            units.push(Unit { bytes: text.len()..text.len() + word.len(), tag: tag.into() });
            text += word;
        }
        let ((pieces, windows), mut words) = (tokenizer.pieces(&text)?, Vec::<Word>::new());
        for TextPiece { bytes, begins_word, place } in pieces {
            // A token that is only a space belongs to the word after it.
            let unit =
                units.partition_point(|unit| unit.bytes.end < bytes.end.max(bytes.start + 1));
            let is_first = words.last().is_none_or(|last| last.unit != unit);
            // The `O` of `@ada` does not say that `ada` alone is no name.
            let is_known =
                || &*units[unit].tag != "O" || !text[bytes].contains(char::is_alphabetic);
            if unit < units.len() && (is_first || begins_word && is_known()) {
                words.push(Word { place, unit, is_first });
            }
        }
        Ok(Self { text: text.into(), windows, units, words, line: 0 })
    }

    /// A text with its entities, each a range of characters and a kind such as `PER`. A word that
    /// lies partly within an entity belongs to it.
    pub fn from_spans<'a>(
        text: &str,
        spans: impl IntoIterator<Item = (Range<usize>, &'a str)>,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        Ok(Self::with_spans(text, spans.into_iter().collect(), tokenizer)?.0)
    }

    /// Also says whether each entity begins and ends where words do.
    pub(super) fn with_spans(
        text: &str,
        mut spans: Vec<(Range<usize>, &str)>,
        tokenizer: &Tokenizer,
    ) -> Result<(Self, bool)> {
        let (mut own, mut end, mut is_aligned) = (Self::untagged(text, tokenizer)?, 0, true);
        let places = Vec::from_iter(text.char_indices().map(|(at, _)| at).chain([text.len()]));
        spans.sort_by_key(|(span, _)| (span.start, span.end));
        spans.dedup();
        for (span, kind) in spans {
            let count = places.len() - 1;
            ensure!(
                span.start < span.end && span.end <= count,
                Data,
                "the entity at {span:?} does not lie within the text's {count} characters"
            );
            ensure!(
                span.start >= end,
                Data,
                "the entity at {span:?} overlaps another, but a word has only one tag"
            );
            ensure!(!kind.trim().is_empty(), Data, "the entity at {span:?} has an empty label");
            ensure!(
                !kind.starts_with("B-") && !kind.starts_with("I-"),
                Data,
                "the entity at {span:?} has the tag `{kind}` as its label; give each whole entity one span, with a label such as `{}`",
                &kind[2..]
            );
            let bytes = trimmed(text, places[span.start]..places[span.end]);
            let first = own.units.partition_point(|unit| unit.bytes.end <= bytes.start);
            let last = own.units.partition_point(|unit| unit.bytes.start < bytes.end).max(first);
            let units = &mut own.units[first..last];
            is_aligned &= units
                .first()
                .zip(units.last())
                .is_some_and(|(a, b)| (a.bytes.start..b.bytes.end) == bytes);
            for (at, unit) in units.iter_mut().filter(|unit| &*unit.tag == "O").enumerate() {
                unit.tag = format!("{}-{}", if at == 0 { 'B' } else { 'I' }, kind.trim()).into();
            }
            end = span.end;
        }
        Ok((own, is_aligned))
    }

    /// With the tokenizer's words, each of which has the tag `O`.
    pub(crate) fn untagged(text: &str, tokenizer: &Tokenizer) -> Result<Self> {
        let ((pieces, windows), mut units, mut words) =
            (tokenizer.pieces(text)?, Vec::new(), Vec::new());
        for own in pieces.chunk_by(|_, next| !next.begins_word) {
            let bytes = trimmed(
                text,
                own[0].bytes.start..own[own.len() - 1].bytes.end.max(own[0].bytes.start),
            );
            // Tokens for the bytes of one character all have its place.
            let is_new = units.last().is_none_or(|last: &Unit| last.bytes.start < bytes.start);
            match units.last_mut() {
                _ if bytes.is_empty() => {}
                Some(last) if !is_new => last.bytes.end = last.bytes.end.max(bytes.end),
                _ => {
                    words.push(Word { place: own[0].place, unit: units.len(), is_first: true });
                    units.push(Unit { bytes, tag: "O".into() });
                }
            }
        }
        Ok(Self { text: text.into(), windows, units, words, line: 0 })
    }

    /// The whole text.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Each word with its tag.
    pub fn tags(&self) -> impl Iterator<Item = (&str, &str)> {
        self.units.iter().map(|unit| (&self.text[unit.bytes.clone()], &*unit.tag))
    }

    /// The token ids of each window.
    pub fn windows(&self) -> &[Vec<u32>] {
        &self.windows
    }

    /// The line of the file that it came from.
    pub fn line(&self) -> Option<usize> {
        (self.line > 0).then_some(self.line)
    }

    pub(crate) fn locate(&self, fault: Error) -> Error {
        if self.line == 0 { fault } else { fault.at(format_args!("line {}", self.line)) }
    }

    /// The output that is right for each of the [`words`](Self::words), if one is.
    pub(crate) fn classes(&self, labels: &Labels) -> Result<Vec<Option<usize>>> {
        let place = |tag: &str| labels.iter().position(|own| own == tag);
        let class = |word: &Word| {
            let tag = &*self.units[word.unit].tag;
            if !word.is_first {
                return Ok(continued(tag).and_then(|tag| place(&tag)));
            }
            let known = || some_of(labels, ", ");
            let unknown =
                || error!(Data, "the tag `{tag}` is not one of the tagger's: {}", known());
            place(tag).map(Some).ok_or_else(|| self.locate(unknown()))
        };
        self.words.iter().map(class).collect()
    }

    /// From the words' logits: the best output of each unit that has a token, with its probability.
    pub(crate) fn guesses(&self, logits: &[Vec<f32>]) -> Vec<Option<(usize, f32)>> {
        let mut guesses = vec![None; self.units.len()];
        for (word, logits) in self.words.iter().zip(logits).filter(|(word, _)| word.is_first) {
            let (class, mut scores) = (vector::argmax(logits), logits.clone());
            vector::softmax(&mut scores, 1.0);
            guesses[word.unit] = Some((class, scores[class]));
        }
        guesses
    }
}

/// Refuses what is likely a slip, and would become a kind of entity.
fn check_spelling(tags: &BTreeSet<&str>) -> Result<()> {
    let has_prefix = |tag: &str| parsed(tag).is_some_and(|(_, kind)| kind != tag);
    let is_odd = |tag: &str| {
        let is_bare = tag != "O" && !has_prefix(tag) && tags.iter().any(|other| has_prefix(other));
        is_bare || tag == "o" || tag.starts_with("B_") || tag.starts_with("b-")
    };
    let advice = "correct it, or if it is meant, list all the tags (`.labels(..)`)";
    if let Some(tag) = tags.iter().find(|tag| is_odd(tag)) {
        return Err(error!(
            Data,
            "the tag `{tag}` is not written like `O`, `B-PER` or `I-PER`; {advice}"
        ));
    }
    let mut spellings = std::collections::HashMap::new();
    for tag in tags {
        if let Some(other) = spellings.insert(tag.to_lowercase(), tag) {
            return Err(error!(
                Data,
                "the tags `{other}` and `{tag}` differ only in letter case; {advice}"
            ));
        }
    }
    Ok(())
}

impl Labels {
    /// The tags that occur: `O` first, and then each kind's. In BIO's scheme, a kind gets both of
    /// its tags even if the data shows only one.
    pub fn of_tags<'a>(texts: impl IntoIterator<Item = &'a TaggedText>) -> Result<Self> {
        let tags = texts.into_iter().flat_map(|text| &text.units).map(|unit| &*unit.tag);
        let tags = BTreeSet::from_iter(tags);
        check_spelling(&tags)?;
        let is_bio = !tags.iter().any(|tag| matches!(parsed(tag), Some(('E' | 'S', _))));
        let kinds = tags.iter().filter_map(|tag| tag.strip_prefix("B-").or(tag.strip_prefix("I-")));
        let both =
            kinds.filter(|_| is_bio).flat_map(|kind| [format!("B-{kind}"), format!("I-{kind}")]);
        let mut all =
            Vec::from_iter(BTreeSet::from_iter(both.chain(tags.iter().map(|&tag| tag.into()))));
        all.sort_by_cached_key(|tag| parsed(tag).map(|(_, kind)| kind.to_owned()));
        ensure!(all.len() > 1, Data, "all words have the same tag, so there is nothing to learn");
        Self::new(all)
    }
}
