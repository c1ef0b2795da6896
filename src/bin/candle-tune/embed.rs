//! `candle-tune embed`

use std::path::PathBuf;

use candle_tune::data::Texts;
use candle_tune::job::{Job, Task};
use candle_tune::{EmbedOptions, Result};
use serde_json::{Value, json};

use crate::console::Console;
use crate::flags::{self, DEVICE, QUANTIZE, SOURCES, TEXTS, with};
use crate::rows::{self, Answer, Format, Printer, number, object};

#[derive(clap::Args)]
#[command(args = flags::of(&[SOURCES, QUANTIZE, DEVICE, TEXTS]))]
pub struct Args {
    /// A text to embed; may be repeated
    #[arg(long, allow_hyphen_values = true)]
    text: Vec<String>,
    /// A table with a column `text`, or a text file with one on each line [default: standard input]
    #[arg(long, value_name = "FILE", conflicts_with = "text")]
    data: Option<PathBuf>,
    /// The model's prompt to put before each text, such as query or document [default: its default prompt, if it has one]
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,
    /// A prompt of your own instead
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "prompt_name")]
    prompt: Option<String>,
    /// Keep only the first so many values of each vector
    #[arg(long, value_name = "N")]
    truncate_dim: Option<usize>,
}

/// Prints a line for each row as it goes, without a vector where the row is blank or bad.
pub fn run(args: &Args, job: Job, as_json: bool, console: &Console) -> Result<()> {
    let (source, tuned) = (
        rows::source(args.text.first(), args.data.as_ref())?,
        job.task(Task::Embed).open_lazily()?,
    );
    let options = with(EmbedOptions::new(), args.prompt_name.as_ref(), EmbedOptions::prompt_name);
    let options = with(options, args.prompt.as_deref().map(flags::unescaped), EmbedOptions::prompt);
    let options = with(options, args.truncate_dim, EmbedOptions::truncate_dim);
    let rows =
        source.map_or_else(|| Ok(Texts::from_texts(&args.text)), |path| tuned.read_rows(path))?;
    let texts = tuned.texts_of(&rows)?;
    let answer = |vector: Vec<f32>| match as_json {
        true => Answer {
            json: object(json!({ "embedding": Value::from_iter(vector.into_iter().map(number)) })),
            ..Answer::default()
        },
        false => Answer {
            text: Vec::from_iter(vector.iter().map(f32::to_string)).join("\t"),
            ..Answer::default()
        },
    };
    let blank = Answer { json: object(json!({ "embedding": null })), ..Answer::default() };
    let format = if as_json { Format::Json } else { Format::Text };
    Printer { console, format, header: Vec::new(), blank }.print(&rows, "embedding", |range| {
        Ok(tuned.embed(&texts[range], &options)?.into_iter().map(answer).collect())
    })
}
