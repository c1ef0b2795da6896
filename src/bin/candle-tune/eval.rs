//! `candle-tune eval`

use candle_tune::Result;
use candle_tune::job::Job;
use candle_tune::train::Evaluation;

use crate::console::Report;
use crate::flags::{self, CLASSES, DEVICE, PROMPTS, QUANTIZE, SOURCES, TEXTS, with};

#[derive(clap::Args)]
#[command(args = flags::of(&[SOURCES, QUANTIZE, DEVICE, "task labels data", TEXTS, PROMPTS, CLASSES]))]
pub struct Args {
    /// Examples that go through the model at once [default: 8]
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
}

pub fn run(args: &Args, job: Job) -> Result<Report> {
    let job = with(job, args.batch_size, Job::batch_size);
    let scores = job.open_lazily()?.evaluate(job.get("data"))?;
    let Evaluation { loss, accuracy, macro_f1, examples, .. } = scores.evaluation;
    let mut json = serde_json::json!({
        "loss": loss, "perplexity": scores.evaluation.perplexity(), "accuracy": accuracy, "tokens": scores.tokens, "examples": examples,
    });
    if let Some(score) = macro_f1 {
        json["macro_f1"] = score.into();
    }
    Ok(Report { text: scores.to_string(), json })
}
