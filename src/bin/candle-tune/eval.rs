//! `candle-tune eval`

use candle_tune::train::{Evaluation, Event, TrainConfig, Trainer};
use candle_tune::{LoadOptions, Result};
use serde_json::json;

use crate::args::{DataArgs, ModelArgs, with};
use crate::console::counted;
use crate::{Console, Report};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    data: DataArgs,
    /// Examples that go through the model at once [default: 8]
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
}

pub fn run(args: &Args, console: &Console) -> Result<Report> {
    let checkpoint = args.model.open(console)?;
    let data = args.data.columns.reader(&checkpoint)?.read(&args.data.data, console)?;
    let model = args.model.load(&checkpoint, LoadOptions::new(), console)?;
    let trainer = Trainer::new(with(TrainConfig::new(), args.batch_size, TrainConfig::batch_size));
    let evaluation = trainer.evaluate_with(&model, &data, |event| {
        if let Event::Evaluating { done, examples, .. } = event {
            console.evaluating(done, examples);
        }
        Ok(())
    })?;
    let Evaluation { loss, accuracy, tokens, examples, .. } = evaluation;
    Ok(Report {
        text: format!(
            "{} over {} in {}",
            describe(&evaluation),
            counted(tokens, "token"),
            counted(examples, "example")
        ),
        json: json!({
            "loss": loss, "perplexity": evaluation.perplexity(), "accuracy": accuracy, "tokens": tokens, "examples": examples,
        }),
    })
}

pub fn describe(evaluation: &Evaluation) -> String {
    let accuracy = evaluation
        .accuracy
        .map_or(String::new(), |share| format!(", token accuracy {:.1}%", 100.0 * share));
    format!("loss {:.4}, perplexity {:.2}{accuracy}", evaluation.loss, evaluation.perplexity())
}
