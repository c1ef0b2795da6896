//! Turns records into examples.

use std::ops::Deref;

use rayon::prelude::*;

use super::{Dataset, Example, Record};
use crate::Tokenizer;
use crate::error::{Result, ensure};

/// A tokenized [`Dataset`], or tokenized [`Texts`](super::Texts). It dereferences to a slice.
#[derive(Clone, Debug)]
pub struct Examples<E = Example> {
    pub(super) examples: Vec<E>,
    pub(super) truncated: usize,
    pub(super) dropped: usize,
}

impl<E> Examples<E> {
    /// How many of the examples were cut to the [maximum length](Tokenizer::max_length).
    pub fn truncated(&self) -> usize {
        self.truncated
    }

    /// How many rows were left out because they had no supervised token, at least after the cut.
    pub fn dropped(&self) -> usize {
        self.dropped
    }
}

impl<E> Deref for Examples<E> {
    type Target = [E];

    fn deref(&self) -> &[E] {
        &self.examples
    }
}

impl Dataset {
    /// Tokenizes on all cores. It is an error if no supervised token remains.
    pub fn tokenize(&self, tokenizer: &Tokenizer) -> Result<Examples> {
        let max_length = tokenizer.max_length;
        ensure!(
            max_length >= 2,
            Config,
            "the maximum length must be at least 2 tokens, not {max_length}"
        );
        let encoded: Vec<_> =
            self.records.par_iter().map(|(_, record)| record.encode(tokenizer)).collect();

        let mut result = Examples { examples: Vec::new(), truncated: 0, dropped: 0 };
        let mut lost_to_the_cut = false;
        for (examples, &(line, _)) in encoded.into_iter().zip(&self.records) {
            for example in examples? {
                let (too_long, was_supervised) =
                    (example.ids().len() > max_length, example.is_supervised());
                let example = example.cut(max_length, line);
                if example.is_supervised() {
                    result.truncated += usize::from(too_long);
                    result.examples.push(example);
                } else {
                    result.dropped += 1;
                    lost_to_the_cut |= was_supervised;
                }
            }
        }
        let reason = if lost_to_the_cut {
            format!("no example has a supervised token within the maximum length of {max_length}")
        } else {
            "no example has a supervised token (the text is empty, or all labels after the first are -100)".into()
        };
        ensure!(!result.is_empty(), Data, "{} has nothing to learn from: {reason}", self.name);

        let only_empty_completions = self.records.iter().all(|(_, record)| matches!(record, Record::Pair { completion, .. } if completion.trim().is_empty()));
        ensure!(
            !only_empty_completions,
            Data,
            "{} has nothing to learn from: every completion is empty",
            self.name
        );
        Ok(result)
    }
}

impl Record {
    fn encode(&self, tokenizer: &Tokenizer) -> Result<Vec<Example>> {
        let example = match self {
            Self::Tokens(example) => example.clone(),
            Self::Text(text) if text.trim().is_empty() => Example::new(Vec::new()),
            Self::Text(text) => Example::new(with_end(text, tokenizer)?),
            Self::Pair { prompt, completion } => {
                // A token that spans the seam holds part of the completion, so it is learned.
                let ids = with_end(&format!("{prompt}{completion}"), tokenizer)?;
                let shared =
                    tokenizer.encode(prompt)?.iter().zip(&ids).take_while(|(a, b)| a == b).count();
                Example::from_position(ids, shared)
            }
            Self::Document(text) => {
                let ids = tokenizer.encode(text)?;
                let windows = ids.chunks(tokenizer.max_length).filter(|window| window.len() > 1);
                return Ok(windows.map(|window| Example::new(window.to_vec())).collect());
            }
        };
        Ok(vec![example])
    }
}

/// The ids of `text` and one end-of-text token, whether or not the text spells it out.
fn with_end(text: &str, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let mut ids = tokenizer.encode(text)?;
    let end = tokenizer.end_token()?;
    if ids.last() != Some(&end) {
        ids.push(end);
    }
    Ok(ids)
}
