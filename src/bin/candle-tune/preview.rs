//! `candle-tune preview`

use std::path::PathBuf;

use candle_tune::data::{Example, TextExample};
use candle_tune::{CausalLm, Classifier, Error, ErrorKind, Result, Tokenizer};
use serde_json::{Value, json};

use crate::args::{LabelArgs, SourceArgs, Sources, name};
use crate::console::printable;
use crate::data::{Counts, TrainingData};
use crate::data_args::{DataArgs, MixArgs};
use crate::settings::Settings;
use crate::task::{Task, TaskName};
use crate::train_args::extended;
use crate::{Console, Report};

#[derive(clap::Args)]
pub struct Args {
    /// A settings file for `train`; flags take precedence
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// How many examples to show, from all over the data
    #[arg(long, value_name = "N", default_value_t = 3)]
    show: usize,
    /// What the model learns [default: what the adapter or the model is for]
    #[arg(long)]
    task: Option<TaskName>,
    #[command(flatten)]
    model: SourceArgs,
    #[command(flatten)]
    labels: LabelArgs,
    #[command(flatten)]
    data: DataArgs,
    #[command(flatten)]
    mix: MixArgs,
    /// Tokens to add to the vocabulary
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = name, allow_hyphen_values = true)]
    add_tokens: Vec<String>,
    /// Seed of --eval-split and --weights
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

/// One example, for people and for programs.
pub struct Shown {
    line: Option<usize>,
    text: String,
    json: Value,
}

pub fn run(args: &Args, settings: &Settings, console: &Console) -> Result<Report> {
    let base = args.model.open(console)?;
    let report = match base.task(args.task) {
        TaskName::CausalLm => preview::<CausalLm>(args, &base, settings, console),
        TaskName::Classify => preview::<Classifier>(args, &base, settings, console),
    };
    // A preview needs only the tokenizer. If it fails, the architecture is the likely cause.
    report.map_err(|fault| match base.checkpoint.check_architecture() {
        Err(first) if fault.kind() == ErrorKind::Model => first,
        Err(first) => Error::new(fault.kind(), format!("{first}\nbesides, {fault}")),
        Ok(()) => fault,
    })
}

fn preview<T: Task>(
    args: &Args,
    base: &Sources,
    settings: &Settings,
    console: &Console,
) -> Result<Report> {
    let tokenizer = extended(base.tokenizer()?, &args.add_tokens)?;
    let reader = args.data.columns.reader(
        &base.checkpoint,
        tokenizer,
        base.prompt_format(),
        None,
        console,
    )?;
    let given = args.labels.labels()?;
    let reader = reader.for_training(base, args.task).labelled(base, given.clone()).under(settings);
    let TrainingData::<T> { examples, labels, .. } =
        reader.read_mixed(&args.data.data, &args.mix, args.seed, console)?;
    // As `train` would, it refuses labels that are likely none.
    labels
        .filter(|_| given.is_none() && base.adapter.is_none() && T::has_classes(&examples))
        .transpose()?;
    let (counts, mut text, mut shown) = (Counts::of::<T>(&examples), String::new(), Vec::new());
    for (index, example) in spread(&examples, args.show) {
        let Shown { line, text: own, mut json } = T::show(example, &reader.tokenizer);
        let place = line.map_or(String::new(), |line| format!(", line {line}"));
        text += &format!(
            "--- example {}{place}, {} tokens\n{}\n\n",
            index + 1,
            T::ids(example).len(),
            printable(&own)
        );
        json["line"] = line.into();
        shown.push(json);
    }
    if T::NAME == TaskName::CausalLm && !shown.is_empty() {
        text += "The model learns what is between ⟦ and ⟧.\n";
    }
    let mut json = counts.json();
    (json["form"], json["shown"]) = (examples.form().into(), shown.into());
    Ok(Report { text: format!("{text}{counts}"), json })
}

/// Up to `count` of `items` at even distances, with their indices.
pub fn spread<E>(items: &[E], count: usize) -> impl Iterator<Item = (usize, &E)> {
    let count = count.min(items.len());
    (0..count).map(move |at| at * items.len() / count).map(|index| (index, &items[index]))
}

/// The text of `ids[start..]`, or without a tokenizer the ids. Some tokenizers drop a leading
/// space, so the text is taken from that of all.
pub fn spelled(ids: &[u32], start: usize, tokenizer: &Tokenizer) -> String {
    let spell = || -> Result<String> {
        let (before, whole) = (tokenizer.spell(&ids[..start])?, tokenizer.spell(ids)?);
        whole
            .strip_prefix(&before)
            .map_or_else(|| tokenizer.spell(&ids[start..]), |own| Ok(own.into()))
    };
    spell().unwrap_or_else(|_| format!("{:?}", &ids[start..]))
}

pub fn sequence(example: &Example, tokenizer: &Tokenizer) -> Shown {
    let ids = example.ids();
    let mut labels = vec![Example::UNSUPERVISED; ids.len()];
    example.targets().for_each(|(at, label)| labels[at + 1] = label.into());
    let (mut text, mut supervised, mut start) = (String::new(), Vec::new(), 0);
    for run in labels.chunk_by(|a, b| (*a < 0) == (*b < 0)) {
        let piece = spelled(&ids[..start + run.len()], start, tokenizer);
        start += run.len();
        if run[0] < 0 {
            text += &piece;
        } else {
            text += &format!("⟦{piece}⟧");
            supervised.push(piece);
        }
    }
    let json = json!({ "text": spelled(ids, 0, tokenizer), "supervised": supervised, "input_ids": ids, "labels": labels });
    Shown { line: example.line(), text, json }
}

pub fn labelled(example: &TextExample, tokenizer: &Tokenizer) -> Shown {
    let text = spelled(example.ids(), 0, tokenizer);
    let json = json!({ "text": text, "label": example.label(), "input_ids": example.ids() });
    Shown {
        line: example.line(),
        text: format!("{text}\nlabel: {}", example.label().unwrap_or("none")),
        json,
    }
}
