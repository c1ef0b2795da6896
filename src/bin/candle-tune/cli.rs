//! The commands.

use clap::{Parser, Subcommand};

use crate::{
    bench, chat, completions, embed, eval, export, flags, generate, inspect, merge, predict,
    preview, push, quantize, report,
};

/// LoRA and QLoRA fine-tuning of language models and encoders, into adapters that Hugging Face PEFT loads.
#[derive(Parser)]
#[command(version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as JSON, on one line
    #[arg(long, global = true, help_heading = "Output")]
    pub json: bool,
    /// Threads to compute on [default: RAYON_NUM_THREADS, or the cores that the process may use]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Fine-tune a model on a data file, and save the adapter
    #[command(allow_negative_numbers = true, args = flags::all())]
    Train,
    /// Show examples as the model will see them, and count them
    Preview(preview::Args),
    /// Measure loss, accuracy or generated answers on a data file, for one model or several
    Eval(eval::Args),
    /// Write one page with the scores and curves of several runs
    Report(report::Args),
    /// Answer or continue a prompt, or the prompts in a file
    Generate(generate::Args),
    /// Talk to a model, turn by turn
    Chat(chat::Args),
    /// Classify, score or tag a text, or the texts in a file
    Predict(predict::Args),
    /// Give a text, or the texts in a file, their vectors
    Embed(embed::Args),
    /// Say what an adapter holds, how large that is, and why
    Inspect(inspect::Args),
    /// Add an adapter into its base, and save a whole model for transformers and candle
    Merge(merge::Args),
    /// Write a GGUF file for llama.cpp and Ollama: the adapter, or with --merged a whole model
    Export(export::Args),
    /// Upload an adapter or a merged model to the Hugging Face hub, privately by default
    Push(push::Args),
    /// Quantize a model, report what that costs, and save it for candle-tune and transformers
    Quantize(quantize::Args),
    /// List the kinds of model that load
    Models,
    /// Time training steps on random tokens
    Bench(bench::Args),
    /// Check a device's kernels and a few training steps against the CPU, and time them
    #[command(args = flags::of(&[flags::DEVICE]))]
    Doctor,
    /// Print a script with which a shell completes these commands and their flags
    Completions(completions::Args),
}
