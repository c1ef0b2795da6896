//! `candle-tune eval`

use candle_tune::train::{Evaluation, Event, TrainConfig, Trainer};
use candle_tune::{CausalLm, Classifier, LoadOptions, Result};
use serde_json::json;

use crate::args::{Base, LabelArgs, ModelArgs, with};
use crate::console::counted;
use crate::data::Counts;
use crate::data_args::DataArgs;
use crate::task::{Task, TaskName};
use crate::{Console, Report};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// What the model does [default: what the adapter or the model is for]
    #[arg(long)]
    task: Option<TaskName>,
    #[command(flatten)]
    labels: LabelArgs,
    #[command(flatten)]
    data: DataArgs,
    /// Examples that go through the model at once [default: 8]
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
}

pub fn run(args: &Args, console: &Console) -> Result<Report> {
    let base = args.model.open(console)?;
    match base.task(args.task) {
        TaskName::CausalLm => evaluate::<CausalLm>(args, &base, console),
        TaskName::Classify => evaluate::<Classifier>(args, &base, console),
    }
}

fn evaluate<T: Task>(args: &Args, base: &Base<'_>, console: &Console) -> Result<Report> {
    let reader = args.data.columns.reader(
        &base.checkpoint,
        base.tokenizer()?,
        base.prompt_format(),
        None,
        console,
    )?;
    let reader = reader.labelled(base, args.labels.labels()?);
    let data = reader.read_all::<T>(&args.data.data, console)?;
    let model: T = base.load_trained(&args.labels, LoadOptions::new(), console)?;
    let trainer = Trainer::new(with(TrainConfig::new(), args.batch_size, TrainConfig::batch_size));
    let evaluation = trainer.evaluate_with(&model, &data, |event| {
        if let Event::Evaluating { done, total, .. } = event {
            console.evaluating(done, total);
        }
        Ok(())
    })?;
    let Evaluation { loss, accuracy, macro_f1, examples, .. } = evaluation;
    let tokens = Counts::of::<T>(&data).scored();
    let mut json = json!({
        "loss": loss, "perplexity": evaluation.perplexity(), "accuracy": accuracy, "tokens": tokens, "examples": examples,
    });
    macro_f1.into_iter().for_each(|score| json["macro_f1"] = score.into());
    Ok(Report {
        text: format!(
            "{} over {} in {}",
            describe(&evaluation),
            counted(tokens, "token"),
            counted(examples, "example")
        ),
        json,
    })
}

pub fn describe(evaluation: &Evaluation) -> String {
    let (loss, accuracy) = (evaluation.loss, 100.0 * evaluation.accuracy.unwrap_or(f64::NAN));
    match evaluation.macro_f1 {
        Some(score) => format!("loss {loss:.4}, accuracy {accuracy:.1}%, macro F1 {score:.4}"),
        None => format!(
            "loss {loss:.4}, perplexity {:.2}, token accuracy {accuracy:.1}%",
            evaluation.perplexity()
        ),
    }
}
