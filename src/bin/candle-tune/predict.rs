//! `candle-tune predict`

use std::path::PathBuf;

use candle_tune::job::Job;
use candle_tune::{Prediction, Result};
use serde_json::{Value, json};

use crate::console::Console;
use crate::flags::{self, CLASSES, DEVICE, QUANTIZE, SOURCES, TEXTS};

/// Examples between two lines of progress.
const CHUNK: usize = 64;

#[derive(clap::Args)]
#[command(args = flags::of(&[SOURCES, QUANTIZE, DEVICE, "labels"]))]
#[command(args = flags::of(&[TEXTS, CLASSES]).map(|arg| arg.requires("data")))]
pub struct Args {
    /// The text to classify
    #[arg(long, allow_hyphen_values = true, required_unless_present = "data")]
    text: Option<String>,
    /// The second text of a pair
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, requires = "text")]
    text_pair: Option<String>,
    /// A file of texts or pairs; any labels in it are ignored
    #[arg(long, value_name = "FILE", conflicts_with_all = ["text", "text_pair"])]
    data: Option<PathBuf>,
}

/// Prints a line for each row as it goes, without a label where the row is blank or bad.
pub fn run(args: &Args, job: Job, as_json: bool, console: &Console) -> Result<()> {
    let tuned = job.open_lazily()?;
    let examples = args.data.as_ref().map(|path| tuned.read_texts(path)).transpose()?;
    let model = tuned.classifier()?;
    let line = |prediction: Option<&Prediction>, row: Option<usize>| match prediction {
        Some(Prediction { label, scores, .. }) if as_json => {
            let scores: Value = model.labels().iter().zip(scores.iter().copied()).collect();
            format!("{}\n", json!({ "label": label, "scores": scores, "line": row }))
        }
        Some(Prediction { label, scores, .. }) => {
            let score = scores.iter().copied().fold(0.0, f32::max);
            format!("{}\t{score:.4}\n", label.replace(['\n', '\t'], " "))
        }
        None if as_json => format!("{}\n", json!({ "label": null, "scores": null, "line": row })),
        None => "\t\n".into(),
    };
    let Some(examples) = examples else {
        let text = args.text.as_deref().unwrap_or_default();
        return console.print(&line(Some(&tuned.predict(text, args.text_pair.as_deref())?), None));
    };
    let (mut left_out, mut done) = (examples.rows_left_out().iter().peekable(), 0);
    for chunk in examples.chunks(CHUNK) {
        let mut text = String::new();
        for (prediction, example) in model.predict(chunk)?.iter().zip(chunk) {
            while let Some(&(_, row)) = left_out.next_if(|&&(before, _)| before <= done) {
                text += &line(None, Some(row));
            }
            text += &line(Some(prediction), example.line());
            done += 1;
        }
        console.print(&text)?;
        if done < examples.len() {
            console.count("predicting", done, examples.len(), "example");
        }
    }
    console.print(&left_out.map(|&(_, row)| line(None, Some(row))).collect::<String>())
}
