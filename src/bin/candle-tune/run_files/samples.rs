//! The model's answers to a few examples, before and after training.

use std::path::{Path, PathBuf};

use candle_tune::data::{Example, TextExample};
use candle_tune::generate::{self, GenerateConfig, Stop};
use candle_tune::prompt::PromptFormat;
use candle_tune::{CausalLm, Classifier, Result, Tokenizer};
use serde::{Deserialize, Serialize};

use crate::preview::spelled;

/// The most tokens of an answer, and of the opening that stands for the prompt in running text.
const ANSWER_TOKENS: usize = 64;
const OPENING_TOKENS: usize = 32;

#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub prompt: String,
    pub expected: String,
    pub answer: String,
}

/// Continues an example from where its first reply begins.
pub fn answer(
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
    let generated = generate::stream(
        model,
        tokenizer,
        &prompt,
        &GenerateConfig::new().max_tokens(most),
        |_| Ok(()),
    )?;
    let ellipsis = |is_cut| if is_cut { " …" } else { "" };
    Ok(Sample {
        prompt: tokenizer.spell(&ids[..start])?,
        expected: spelled(&ids[..end.min(start + most)], start, tokenizer)
            + ellipsis(start + most < end),
        answer: generated.text + ellipsis(generated.stop != Stop::EndOfText),
    })
}

pub fn guess(model: &Classifier, example: &TextExample, tokenizer: &Tokenizer) -> Result<Sample> {
    let prediction = model.predict(std::slice::from_ref(example))?.remove(0);
    let score = prediction.scores.iter().copied().fold(0.0, f32::max);
    Ok(Sample {
        prompt: tokenizer.decode(example.ids())?,
        expected: example.label().unwrap_or_default().into(),
        answer: format!("{} ({:.0}%)", prediction.label, 100.0 * score),
    })
}

/// Where those from before training wait for the end of a run, which may be resumed.
fn path(out: &Path) -> PathBuf {
    out.join("checkpoints").join("samples.json")
}

pub fn keep(samples: &[Sample], out: &Path) -> Result<()> {
    super::write(&path(out), &serde_json::json!(samples).to_string())
}

pub fn kept(out: &Path) -> Vec<Sample> {
    std::fs::read(path(out))
        .ok()
        .and_then(|bytes| serde_json::from_slice(&bytes).ok())
        .unwrap_or_default()
}
