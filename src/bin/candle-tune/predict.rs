//! `candle-tune predict`

use std::path::PathBuf;

use candle_tune::data::{TextExample, Texts};
use candle_tune::{Classifier, LoadOptions, Prediction, Result};
use serde_json::{Value, json};

use crate::Console;
use crate::args::{LabelArgs, ModelArgs};
use crate::data_args::{ClassArgs, ColumnArgs, TextArgs};

/// Examples between two lines of progress.
const CHUNK: usize = 64;

#[derive(clap::Args)]
pub struct Args {
    /// The text to classify
    #[arg(
        long,
        allow_hyphen_values = true,
        required_unless_present = "data",
        conflicts_with = "data"
    )]
    text: Option<String>,
    /// The second text of a pair
    #[arg(
        long,
        value_name = "TEXT",
        allow_hyphen_values = true,
        requires = "text",
        conflicts_with = "data"
    )]
    text_pair: Option<String>,
    /// A file of texts or pairs; any labels in it are ignored
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    labels: LabelArgs,
    #[command(flatten)]
    texts: TextArgs,
    #[command(flatten)]
    classes: ClassArgs,
}

/// Prints a line for each row as it goes, without a label where the row is blank or bad.
pub fn run(args: &Args, as_json: bool, console: &Console) -> Result<()> {
    let base = args.model.open(console)?;
    let columns = ColumnArgs {
        text: args.texts.clone(),
        classes: args.classes.clone(),
        ..Default::default()
    };
    let reader = columns.reader(&base.checkpoint, base.tokenizer()?, None, None, console)?;
    let reader = reader.with(|options| options.unlabelled(true));
    let examples = match (&args.data, &args.text_pair) {
        (Some(path), _) => reader.read::<Classifier>(path, console)?,
        (None, None) => Texts::from_texts(&args.text).tokenize(&reader.tokenizer)?,
        (None, Some(second)) => {
            Texts::from_pairs(args.text.iter().zip([second])).tokenize(&reader.tokenizer)?
        }
    };
    if args.data.is_none() && examples.truncated() > 0 {
        console.warn("the text is cut to the maximum length");
    }
    let model: Classifier = base.load_trained(&args.labels, LoadOptions::new(), console)?;

    let line = |Prediction { label, scores, .. }: &Prediction, example: &TextExample| {
        if as_json {
            json!({ "label": label, "scores": model.labels().iter().zip(scores.iter().copied()).collect::<Value>(), "line": example.line() }).to_string()
        } else {
            format!(
                "{}\t{:.4}",
                label.replace(['\n', '\t'], " "),
                scores.iter().copied().fold(0.0, f32::max)
            )
        }
    };
    let without_label = |row: usize| {
        if as_json {
            json!({ "label": null, "scores": null, "line": row }).to_string() + "\n"
        } else {
            "\t\n".into()
        }
    };
    let mut left_out = examples.rows_left_out().iter().peekable();
    for (chunk, done) in examples.chunks(CHUNK).zip((CHUNK..).step_by(CHUNK)) {
        let mut text = String::new();
        for ((prediction, example), index) in
            model.predict(chunk)?.iter().zip(chunk).zip(done - CHUNK..)
        {
            while let Some(&(_, row)) = left_out.next_if(|&&(before, _)| before <= index) {
                text += &without_label(row);
            }
            text += &(line(prediction, example) + "\n");
        }
        console.print(&text)?;
        if done < examples.len() {
            console.progress(
                "predicting",
                done as u64,
                examples.len() as u64,
                format!("{done}/{} examples", examples.len()),
            );
        }
    }
    console.print(&left_out.map(|&(_, row)| without_label(row)).collect::<String>())
}
