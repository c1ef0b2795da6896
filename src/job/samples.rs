//! The model's answers to a few examples, before and after training.

use serde::{Deserialize, Serialize};

use crate::data::{Example, Problem, ProblemType, TaggedText, TextExample, TextPair, chunks};
use crate::engine::kernels::vector::dot;
use crate::generate::{self, GenerateConfig, Stop};
use crate::prompt::PromptFormat;
use crate::{CausalLm, Classifier, EmbedOptions, Embedder, Result, Tagger, Tokenizer};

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
    let (labels, scores) = (model.labels(), &prediction.scores);
    let mut best = prediction.ranking();
    match labels.problem_type() {
        ProblemType::MultiLabel => best.retain(|&at| scores[at] >= 0.5),
        _ => best.truncate(1),
    }
    let shown = best.into_iter().map(|at| match labels.problem_type().is_numeric() {
        true => format!("{:.3}", scores[at]),
        false => format!("{} ({:.0}%)", labels[at], 100.0 * scores[at]),
    });
    Ok(Sample {
        prompt: tokenizer.decode(example.ids())?,
        expected: example.label().unwrap_or_default().into(),
        answer: or_none(shown),
    })
}

fn or_none(items: impl Iterator<Item = String>) -> String {
    items.reduce(|all, next| all + ", " + &next).unwrap_or("none".into())
}

pub(super) fn entities(model: &Tagger, text: &TaggedText) -> Result<Sample> {
    let right = chunks(text.tags().map(|(_, tag)| tag)).into_iter().map(|(kind, words)| {
        let bytes = text.units[words.start].bytes.start..text.units[words.end - 1].bytes.end;
        format!("{} ({kind})", &text.text()[bytes])
    });
    let found = model
        .entities(&[text])?
        .remove(0)
        .into_iter()
        .map(|it| format!("{} ({})", it.text, it.label));
    Ok(Sample { prompt: text.text().into(), expected: or_none(right), answer: or_none(found) })
}

pub(super) fn cosine(model: &Embedder, pair: &TextPair, tokenizer: &Tokenizer) -> Result<Sample> {
    let texts = &pair.sentences()[..2];
    let [a, b] = &model.embed_sentences(texts, &EmbedOptions::new())?[..] else {
        unreachable!("one for each")
    };
    let cosine = dot(a, b) / (dot(a, a) * dot(b, b)).sqrt();
    Ok(Sample {
        prompt: format!(
            "{}\n{}",
            tokenizer.decode(texts[0].ids())?,
            tokenizer.decode(texts[1].ids())?
        ),
        expected: pair.score().map_or("they match".into(), |score| format!("a score of {score}")),
        answer: format!("a cosine of {cosine:.3}"),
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
