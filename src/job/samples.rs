//! The model's answers to a few examples, before and after training.

use serde::{Deserialize, Serialize};

use crate::data::{Example, Problem, TextExample};
use crate::generate::{self, GenerateConfig, Stop};
use crate::prompt::PromptFormat;
use crate::{CausalLm, Classifier, Result, Tokenizer};

/// The most tokens of an answer, and of the opening that stands for the prompt in running text.
const ANSWER_TOKENS: usize = 64;
const OPENING_TOKENS: usize = 32;

/// What a model makes of an example.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sample {
    /// What the model was given.
    pub prompt: String,
    /// What follows in the data.
    pub expected: String,
    /// What the model made of it.
    pub answer: String,
}

/// Continues an example from where its first reply begins.
pub(super) fn answer(
    model: &CausalLm,
    example: &Example,
    tokenizer: &Tokenizer,
    format: &PromptFormat,
) -> Result<Sample> {
    let (ids, learned) = (example.ids(), Vec::from_iter(example.targets().map(|(at, _)| at + 1)));
    let reply = learned.chunk_by(|a, b| a + 1 == *b).next().unwrap_or(&[1]);
    let end = reply[reply.len() - 1] + 1;
    let start = if reply[0] > 1 { reply[0] } else { end.div_ceil(2).min(OPENING_TOKENS) };
    let most = ANSWER_TOKENS.min(2 * (end - start) + 8);
    let prompt = format.tokenized(tokenizer, ids[..start].into())?;
    let config = GenerateConfig::new().max_tokens(most);
    let generated = generate::stream(model, tokenizer, &prompt, &config, |_| Ok(()))?;
    Ok(Sample {
        prompt: tokenizer.spell(&ids[..start])?,
        expected: spelled(&ids[..end.min(start + most)], start, tokenizer)
            + ellipsis(start + most < end),
        answer: generated.text + ellipsis(generated.stop != Stop::EndOfText),
    })
}

pub(super) fn solution(
    model: &CausalLm,
    problem: &Problem,
    tokenizer: &Tokenizer,
    max_tokens: usize,
) -> Result<Sample> {
    let config = GenerateConfig::new().max_tokens(max_tokens.min(ANSWER_TOKENS));
    let generated = generate::stream(model, tokenizer, problem.prompt(), &config, |_| Ok(()))?;
    Ok(Sample {
        prompt: tokenizer.spell(problem.prompt().ids())?,
        expected: problem.answer().unwrap_or_default().into(),
        answer: generated.text + ellipsis(generated.stop != Stop::EndOfText),
    })
}

fn ellipsis(is_cut: bool) -> &'static str {
    if is_cut { " …" } else { "" }
}

pub(super) fn guess(
    model: &Classifier,
    example: &TextExample,
    tokenizer: &Tokenizer,
) -> Result<Sample> {
    let prediction = model.predict(std::slice::from_ref(example))?.remove(0);
    let score = prediction.scores.iter().copied().fold(0.0, f32::max);
    Ok(Sample {
        prompt: tokenizer.decode(example.ids())?,
        expected: example.label().unwrap_or_default().into(),
        answer: format!("{} ({:.0}%)", prediction.label, 100.0 * score),
    })
}

/// Up to `count` of `items` at even distances, with their indices.
pub(super) fn spread<E>(items: &[E], count: usize) -> impl Iterator<Item = (usize, &E)> {
    let count = count.min(items.len());
    (0..count).map(move |at| at * items.len() / count).map(|index| (index, &items[index]))
}

/// The text of `ids[start..]`, or without a tokenizer the ids. Some tokenizers drop a leading
/// space, so the text is taken from that of all.
pub(super) fn spelled(ids: &[u32], start: usize, tokenizer: &Tokenizer) -> String {
    let spell = || -> Result<String> {
        let (before, whole) = (tokenizer.spell(&ids[..start])?, tokenizer.spell(ids)?);
        whole
            .strip_prefix(&before)
            .map_or_else(|| tokenizer.spell(&ids[start..]), |own| Ok(own.into()))
    };
    spell().unwrap_or_else(|_| format!("{:?}", &ids[start..]))
}
