//! `candle-tune preview`

use candle_tune::Result;
use candle_tune::job::Job;

use crate::console::{Report, printable};
use crate::flags::{self, CLASSES, PROMPTS, TEXTS};

#[derive(clap::Args)]
#[command(args = flags::of(&["config model revision adapter task labels data", TEXTS, PROMPTS, CLASSES]))]
#[command(args = flags::of(&["weights eval-split add-tokens seed"]).map(|arg| arg.help_heading("Data")))]
#[command(mut_arg("add-tokens", |arg| arg.help("Tokens to add to the vocabulary")))]
#[command(mut_arg("seed", |arg| arg.help("Seed of --eval-split and --weights")))]
pub struct Args {
    /// How many examples to show, from all over the data
    #[arg(long, value_name = "N", default_value_t = 3)]
    show: usize,
}

pub fn run(args: &Args, job: Job) -> Result<Report> {
    let preview = job.preview(args.show)?;
    Ok(Report { text: printable(&preview.text), json: serde_json::json!(preview) })
}
