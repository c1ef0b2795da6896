//! `candle-tune predict`

use std::path::PathBuf;

use candle_tune::data::{Labels, ProblemType, Texts};
use candle_tune::job::{Job, Task, Tuned};
use candle_tune::{Entity, Prediction, Result};
use serde_json::{Value, json};

use crate::console::Console;
use crate::flags::{self, CLASSES, DEVICE, QUANTIZE, SOURCES, TEXTS};
use crate::rows::{self, Answer, Format, Printer, number, object};

#[derive(clap::Args)]
#[command(args = flags::of(&[SOURCES, QUANTIZE, DEVICE, "labels problem-type"]))]
#[command(args = flags::of(&[TEXTS, CLASSES]).map(|arg| {
    if arg.get_id() == "max-length" { arg } else { arg.conflicts_with("text") }
}))]
pub struct Args {
    /// The text to classify or to tag
    #[arg(long, allow_hyphen_values = true)]
    text: Option<String>,
    /// The second text of a pair
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, requires = "text")]
    text_pair: Option<String>,
    /// A table of texts or pairs, or a text file with one on each line; any labels in it are ignored [default: standard input]
    #[arg(long, value_name = "FILE", conflicts_with_all = ["text", "text_pair"])]
    data: Option<PathBuf>,
    /// Give the so many best labels
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), help_heading = "Output")]
    top_k: Option<u32>,
    /// Give no label or entity that is less probable than this [default: 0.5 with several labels to a text]
    #[arg(long, value_name = "P", value_parser = probability, help_heading = "Output")]
    threshold: Option<f32>,
    /// Print CSV: each row's own columns, and then the answer
    #[arg(long, conflicts_with = "json", help_heading = "Output")]
    csv: bool,
}

fn probability(text: &str) -> Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|it| (0.0..=1.0).contains(it))
        .ok_or("expected a probability from 0 to 1, such as 0.8")
}

fn on_one_line(text: &str) -> String {
    text.replace(['\n', '\r', '\t'], " ")
}

/// Prints an answer for each row as it goes, and an empty one where the row is blank or bad.
pub fn run(args: &Args, job: Job, as_json: bool, console: &Console) -> Result<()> {
    let (source, tuned) =
        (rows::source(args.text.as_ref(), args.data.as_ref())?, job.open_lazily()?);
    let text = args.text.as_deref().unwrap_or_default();
    let rows = match (&source, &args.text_pair) {
        (Some(path), _) => tuned.read_rows(path)?,
        (None, Some(second)) => Texts::from_pairs([(text, second)]),
        (None, None) => Texts::from_texts([text]),
    };
    let format = if as_json {
        Format::Json
    } else if args.csv {
        Format::Csv
    } else {
        Format::Text
    };
    if tuned.sources.task() == Task::Tag {
        return tag(args, &tuned, &rows, (console, format));
    }
    let examples = source.map(|_| tuned.examples_of(&rows)).transpose()?;
    let model = tuned.classifier()?;
    let labels = model.labels();
    if labels.problem_type().is_numeric() && (args.top_k.is_some() || args.threshold.is_some()) {
        return Err(flags::usage(
            "the model gives a number, so --top-k and --threshold do not apply",
        ));
    }
    if labels.problem_type() == ProblemType::Ranking && rows.rows().any(|row| row.text.is_some()) {
        console.warn(
            "a reranker scores pairs; give --text-pair, or a table with `query` and `passage`",
        );
    }
    let (header, blank) = (args.header(labels), args.answer(labels, None));
    Printer { console, format, header, blank }.print(&rows, "predicting", |range| {
        let predictions = match &examples {
            Some(examples) => model.predict(&examples[range])?,
            None => vec![tuned.predict(text, args.text_pair.as_deref())?],
        };
        Ok(predictions.iter().map(|it| args.answer(labels, Some(it))).collect())
    })
}

impl Args {
    /// How many labels have cells of their own.
    fn columns(&self, labels: &Labels) -> usize {
        labels.len().min(self.top_k.unwrap_or(1) as usize)
    }

    fn header(&self, labels: &Labels) -> Vec<String> {
        let numbered = |at: usize| if at == 1 { String::new() } else { format!("_{at}") };
        match labels.problem_type() {
            ProblemType::SingleLabel => (1..=self.columns(labels))
                .flat_map(|at| ["label", "score"].map(|name| name.to_owned() + &numbered(at)))
                .collect(),
            ProblemType::MultiLabel => vec!["labels".into(), "scores".into()],
            _ => labels.to_vec(),
        }
    }

    fn answer(&self, labels: &Labels, prediction: Option<&Prediction>) -> Answer {
        let (problem, scores) =
            (labels.problem_type(), prediction.map_or(&[][..], |it| &it.scores));
        let by_label =
            prediction.map(|_| Value::from_iter(labels.iter().zip(scores.iter().copied())));
        if problem.is_numeric() {
            let cells = Vec::from_iter(scores.iter().map(f32::to_string));
            let json = json!({ "score": scores.first().filter(|_| scores.len() == 1).copied().map(number), "scores": by_label });
            return Answer {
                text: cells.join("\t"),
                json: object(json),
                cells: Vec::from_iter(prediction.map(|_| cells)),
            };
        }
        let is_single = problem == ProblemType::SingleLabel;
        let least =
            self.threshold.unwrap_or(if is_single || self.top_k.is_some() { 0.0 } else { 0.5 });
        let mut best = prediction.map(Prediction::ranking).unwrap_or_default();
        best.truncate(if is_single || self.top_k.is_some() {
            self.columns(labels)
        } else {
            usize::MAX
        });
        // A label below the threshold is left out, but its score stays in its place.
        let name = |at: usize| (scores[at] >= least).then_some(&*labels[at]);
        let given = Vec::from_iter(best.iter().filter_map(|&at| Some((name(at)?, scores[at]))));
        let names = Vec::from_iter(given.iter().map(|it| it.0));

        let mut json = match is_single {
            true => json!({ "label": names.first(), "scores": by_label }),
            false => json!({ "labels": prediction.map(|_| &names), "scores": by_label }),
        };
        if self.top_k.is_some() {
            json["top"] = given
                .iter()
                .map(|&(label, score)| json!({ "label": label, "score": score }))
                .collect();
        }
        best.retain(|&at| is_single || name(at).is_some());
        let pairs = best
            .iter()
            .map(|&at| [name(at).unwrap_or_default().into(), format!("{:.4}", scores[at])]);
        let mut pairs: Vec<String> = pairs.flatten().collect();
        let cells = match is_single {
            true => pairs.clone(),
            false => vec![
                names.join(";"),
                Vec::from_iter(pairs.iter().skip(1).step_by(2).cloned()).join(";"),
            ],
        };
        pairs.resize(pairs.len().max(2), String::new());
        let text = Vec::from_iter(pairs.iter().map(|cell| on_one_line(cell))).join("\t");
        Answer { text, json: object(json), cells: Vec::from_iter(prediction.map(|_| cells)) }
    }
}

fn tag(
    args: &Args,
    tuned: &Tuned,
    rows: &Texts,
    (console, format): (&Console, Format),
) -> Result<()> {
    if args.top_k.is_some() || args.text_pair.is_some() {
        return Err(flags::usage("the model is a tagger, so --top-k and --text-pair do not apply"));
    }
    let (texts, model) = (tuned.texts_of(rows)?, tuned.tagger()?);
    let answer = |mut entities: Vec<Entity>| {
        entities.retain(|entity| entity.score >= args.threshold.unwrap_or(0.0));
        let shown = entities
            .iter()
            .map(|it| on_one_line(&format!("{} ({} {:.2})", it.text, it.label, it.score)));
        let cells = entities.iter().map(|Entity { label, start, end, text, score, .. }| {
            vec![
                text.clone(),
                label.clone(),
                start.to_string(),
                end.to_string(),
                format!("{score:.4}"),
            ]
        });
        Answer {
            text: Vec::from_iter(shown).join("\t"),
            json: object(json!({ "entities": entities })),
            cells: cells.collect(),
        }
    };
    let header = ["entity", "label", "start", "end", "score"].map(String::from).into();
    let blank = Answer { json: object(json!({ "entities": null })), ..Answer::default() };
    Printer { console, format, header, blank }.print(rows, "tagging", |range| {
        Ok(model.predict(&tuned.tokenizer, &texts[range])?.into_iter().map(answer).collect())
    })
}
