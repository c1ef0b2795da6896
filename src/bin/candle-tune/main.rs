//! The `candle-tune` command: flags in, text out, over the library's public API.

mod bench;
mod chat;
mod cli;
mod completions;
mod console;
mod doctor;
mod embed;
mod eval;
mod export;
mod flags;
mod generate;
mod inspect;
mod lines;
mod merge;
mod models;
mod panics;
mod parse;
mod predict;
mod preview;
mod push;
mod quantize;
mod report;
mod rows;
mod sampling;
mod scores;
mod signals;
#[cfg(test)]
mod tests;
mod train;
mod wording;

use std::process::ExitCode;

use candle_tune::job::Job;
use candle_tune::train::Cluster;
use candle_tune::{ErrorKind, Result};
use clap::CommandFactory;

use cli::{Cli, Command};
use console::Console;

fn main() -> ExitCode {
    let console = Console::default();
    // Dropping it waits for the other ranks, so none ends the job before rank 0 has said why.
    let mut cluster = Cluster::default();
    let outcome = parse::parse(&console).and_then(|(cli, job)| {
        if matches!(cli.command, Command::Train | Command::Bench(_)) {
            cluster = job.join()?;
            console.silence(cluster.rank() > 0);
            if cfg!(debug_assertions) {
                console
                    .warn("this is a debug build, so training will be slow; build with --release");
            }
        }
        let work = || run(&cli, job.across(&cluster), &cluster, &console);
        panics::reported(&console, || cluster.together(work))
    });
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    let text = flags::in_place_of_options(&error.to_string());
    if console.is_closed() {
        return ExitCode::SUCCESS;
    } else if error.kind() == ErrorKind::Interrupted {
        console.note(text);
        return signals::exit_code();
    } else if error.kind() == ErrorKind::OutOfMemory {
        console.note(format_args!(
            "error: {text}\nThe GPU's memory has run out. These need less: --quantize nf4, \
             --gradient-checkpointing, a lower --micro-batch-tokens or --max-length, a smaller \
             --batch-size with --grad-accum"
        ));
    } else {
        console.note(format_args!("error: {text}"));
    }
    ExitCode::FAILURE
}

fn run(cli: &Cli, job: Job, cluster: &Cluster, console: &Console) -> Result<()> {
    // Ranks on one machine share its cores, unless the user has chosen.
    let is_open = cluster.local_size() > 1 && std::env::var_os("RAYON_NUM_THREADS").is_none();
    let share = Some(cluster.threads()?).filter(|_| is_open);
    if let Some(threads) = cli.threads.map(usize::from).or(share) {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build_global();
        pool.map_err(|cause| flags::usage(format!("cannot start {threads} threads: {cause}")))?;
    }
    let report = match &cli.command {
        Command::Train => train::run(job, console),
        Command::Preview(args) => preview::run(args, job),
        Command::Eval(args) => eval::run(args, job, console),
        Command::Report(args) => report::run(args),
        Command::Generate(args) => return generate::run(args, job, cli.json, console),
        Command::Chat(args) => return chat::run(args, job, cli.json, console),
        Command::Predict(args) => return predict::run(args, job, cli.json, console),
        Command::Embed(args) => return embed::run(args, job, cli.json, console),
        Command::Inspect(args) => inspect::run(args, job, console),
        Command::Merge(args) => merge::run(args, job, console),
        Command::Export(args) => export::run(args, job),
        Command::Push(args) => push::run(args, job),
        Command::Quantize(args) => quantize::run(args, job),
        Command::Bench(args) => bench::run(args, job, cluster, console),
        Command::Models => Ok(models::run()),
        Command::Doctor => doctor::run(job, cli.json, console),
        Command::Completions(args) => return completions::run(args, Cli::command(), console),
    }?;
    console.result(&if cli.json { report.json.to_string() } else { report.text })
}
