//! The `candle-tune` command. It uses only the library's public API.

mod args;
mod bench;
mod console;
mod data_args;
mod eval;
mod generate;
mod init_args;
mod inspect;
mod predict;
mod quant_args;
mod quantize;
mod task;
mod train;
mod train_args;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use console::Console;

/// LoRA and QLoRA fine-tuning of language models and classifiers, into adapters that Hugging Face PEFT loads.
#[derive(Parser)]
#[command(version, after_help = "RAYON_NUM_THREADS sets the number of threads.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON, on one line
    #[arg(long, global = true, help_heading = "Output")]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Fine-tune a model on a data file, and save the adapter
    Train(Box<train::Args>),
    /// Measure loss and accuracy on a data file
    Eval(eval::Args),
    /// Continue a prompt
    Generate(generate::Args),
    /// Classify a text, or the texts in a file
    Predict(predict::Args),
    /// Say what an adapter holds, how large that is, and why
    Inspect(inspect::Args),
    /// Quantize a model, report what that costs, and save it for candle-tune and transformers
    Quantize(quantize::Args),
    /// Time training steps on random tokens
    Bench(bench::Args),
}

/// A command's result, for people and for programs.
struct Report {
    text: String,
    json: serde_json::Value,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let console = Console::new();
    if cfg!(debug_assertions) && matches!(cli.command, Command::Train(_) | Command::Bench(_)) {
        console.warn("this is a debug build, so training will be slow; build with --release");
    }
    match run(&cli, &console) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            console.note(format_args!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}

fn run(cli: &Cli, console: &Console) -> candle_tune::Result<()> {
    let report = match &cli.command {
        Command::Train(args) => train::run(args, console),
        Command::Eval(args) => eval::run(args, console),
        Command::Generate(args) => generate::run(args, console),
        Command::Predict(args) => return predict::run(args, cli.json, console),
        Command::Inspect(args) => inspect::run(args, console),
        Command::Quantize(args) => quantize::run(args, console),
        Command::Bench(args) => bench::run(args, console),
    }?;
    console.result(&if cli.json { report.json.to_string() } else { report.text })
}
