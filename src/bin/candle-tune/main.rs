//! The `candle-tune` command. It uses only the library's public API.

mod args;
mod bench;
mod completions;
mod console;
mod data;
mod data_args;
mod device_args;
mod doctor;
mod eval;
mod export;
mod generate;
mod init_args;
mod inspect;
mod memory;
mod merge;
mod other_names;
mod output_args;
mod panics;
mod predict;
mod preview;
mod quant_args;
mod quantize;
mod ranks;
mod run_files;
mod settings;
mod signals;
mod task;
#[cfg(test)]
mod tests;
mod train;
mod train_args;

use std::process::ExitCode;

use candle_tune::ErrorKind;
use candle_tune::train::Cluster;
use clap::{CommandFactory, Parser, Subcommand};

use console::Console;
use settings::Settings;

/// LoRA and QLoRA fine-tuning of language models and classifiers, into adapters that Hugging Face PEFT loads.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON, on one line
    #[arg(long, global = true, help_heading = "Output")]
    json: bool,
    /// Threads to compute on [default: RAYON_NUM_THREADS, or the cores that the process may use]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
}

#[derive(Subcommand)]
enum Command {
    /// Fine-tune a model on a data file, and save the adapter
    Train(Box<train::Args>),
    /// Show examples as the model will see them, and count them
    Preview(preview::Args),
    /// Measure loss and accuracy on a data file
    Eval(eval::Args),
    /// Answer or continue a prompt
    Generate(generate::Args),
    /// Classify a text, or the texts in a file
    Predict(predict::Args),
    /// Say what an adapter holds, how large that is, and why
    Inspect(inspect::Args),
    /// Add an adapter into its base, and save a whole model for transformers and candle
    Merge(merge::Args),
    /// Write an adapter as a LoRA file for llama.cpp
    Export(export::Args),
    /// Quantize a model, report what that costs, and save it for candle-tune and transformers
    Quantize(quantize::Args),
    /// Time training steps on random tokens
    Bench(bench::Args),
    /// Check a device's kernels and a few training steps against the CPU, and time them
    Doctor(doctor::Args),
    /// Print a script with which a shell completes these commands and their flags
    Completions(completions::Args),
}

/// A command's result, for people and for programs.
struct Report {
    text: String,
    json: serde_json::Value,
}

fn main() -> ExitCode {
    let console = Console::new();
    // Dropping it waits for the other ranks, so none ends the job before rank 0 has said why.
    let mut cluster = Cluster::default();
    let outcome = settings::parse::<Cli>(&console).and_then(|(cli, settings)| {
        cluster = match &cli.command {
            Command::Train(args) => args.ranks.join()?,
            Command::Bench(args) => args.ranks.join()?,
            _ => Cluster::default(),
        };
        if cluster.rank() > 0 {
            console.silence();
        }
        panics::reported(&console, || cluster.together(|| run(&cli, settings, &cluster, &console)))
    });
    match outcome.map_err(device_args::with_advice) {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) if console.is_closed() => ExitCode::SUCCESS,
        Err(error) if error.kind() == ErrorKind::Interrupted => {
            console.note(error);
            signals::exit_code()
        }
        Err(error) => {
            console.note(format_args!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}

fn run(
    cli: &Cli,
    settings: Settings,
    cluster: &Cluster,
    console: &Console,
) -> candle_tune::Result<()> {
    if cfg!(debug_assertions) && matches!(cli.command, Command::Train(_) | Command::Bench(_)) {
        console.warn("this is a debug build, so training will be slow; build with --release");
    }
    if let Some(threads) = cli.threads.map(usize::from).or(ranks::threads(cluster)?) {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build_global();
        pool.map_err(|cause| args::usage(format!("cannot start {threads} threads: {cause}")))?;
    }
    let report = match &cli.command {
        Command::Train(args) => train::run(args, settings, cluster, console),
        Command::Preview(args) => preview::run(args, &settings, console),
        Command::Eval(args) => eval::run(args, console),
        Command::Generate(args) => return generate::run(args, cli.json, console),
        Command::Predict(args) => return predict::run(args, cli.json, console),
        Command::Inspect(args) => inspect::run(args, console),
        Command::Merge(args) => merge::run(args, console),
        Command::Export(args) => export::run(args, console),
        Command::Quantize(args) => quantize::run(args, console),
        Command::Bench(args) => bench::run(args, cluster, console),
        Command::Doctor(args) => doctor::run(args, cli.json, console),
        Command::Completions(args) => return completions::run(args, Cli::command(), console),
    }?;
    console.result(&if cli.json { report.json.to_string() } else { report.text })
}
