//! The model's answers to a few examples, before and after training.

use std::path::{Path, PathBuf};

use candle_tune::data::{Example, TextExample};
use candle_tune::generate::{self, GenerateConfig, Stop};
use candle_tune::prompt::PromptFormat;
use candle_tune::{CausalLm, Classifier, Result, Tokenizer};
use serde::{Deserialize, Serialize};

use crate::Console;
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

/// A run's samples. They quote the data, and `--out` gets shared, so they go there only on request.
pub struct Samples {
    count: usize,
    /// Where those from before training wait for the end of a run, which may be resumed.
    file: PathBuf,
    is_written: bool,
    before: Vec<Sample>,
}

impl Samples {
    pub fn new(count: usize, is_written: bool, out: &Path) -> Self {
        let file = out.join("checkpoints").join("samples.json");
        let kept = std::fs::read(&file).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        Self { count, file, is_written, before: kept.unwrap_or_default() }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// `before` is `None` for a run that is resumed.
    pub fn start(&mut self, before: Option<Vec<Sample>>) -> Result<()> {
        self.before = before.unwrap_or(std::mem::take(&mut self.before));
        self.before.truncate(self.count);
        if self.is_written {
            return super::write(&self.file, &serde_json::json!(self.before).to_string());
        }
        let _ = std::fs::remove_file(&self.file);
        Ok(())
    }

    /// Shows the answers, and returns the pairs that the report may quote.
    pub fn finish(self, after: Vec<Sample>, console: &Console) -> Vec<(Sample, Sample)> {
        let (mut earlier, mut pairs) = (self.before.into_iter(), Vec::new());
        for after in after {
            let before = earlier.next().filter(|before| before.prompt == after.prompt);
            let rows = [
                ("given", Some(&after.prompt)),
                ("in the data", Some(&after.expected)),
                ("before", before.as_ref().map(|before| &before.answer)),
                ("after", Some(&after.answer)),
            ];
            let lines = rows
                .into_iter()
                .filter_map(|(name, text)| Some(format!("\n  {name:<11}  {}", one_line(text?))));
            console.note(format_args!("sample{}", lines.collect::<String>()));
            pairs.extend(before.filter(|_| self.is_written).map(|before| (before, after)));
        }
        pairs
    }
}

/// A long text keeps its end, which is where a prompt asks its question.
fn one_line(text: &str) -> String {
    const SHOWN: usize = 400;
    let start = text.ceil_char_boundary(text.len().saturating_sub(SHOWN));
    format!("{}{}", if start > 0 { "… " } else { "" }, text[start..].replace('\n', "\\n"))
}
