//! `candle-tune generate`

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::Instant;

use candle_tune::Result;
use candle_tune::generate::{self, Batch, GenerateConfig, Generated, Stop};
use candle_tune::job::{Job, Tuned};
use candle_tune::prompt::{Prompt, Request};
use serde_json::json;

use crate::console::{Console, counted};
use crate::flags::{self, DEVICE, QUANTIZE, SOURCES, usage, with};
use crate::sampling::Sampling;
use crate::wording::Wording;

const COLUMNS: &str = "prompt-column prompt-template messages-column text-column ignore-columns encoding skip-bad-rows";

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
#[command(args = flags::of(&["chat no-chat chat-template tools"]).map(|arg| arg.help_heading(None)))]
#[command(args = flags::of(&[SOURCES, QUANTIZE, DEVICE]))]
#[command(args = flags::of(&[COLUMNS]).map(|arg| arg.requires("data")))]
#[command(mut_arg("text-column", |arg| arg.help("The column of texts to continue")))]
#[command(mut_arg("prompt-column", |arg| arg.help("The column of prompts")))]
#[command(mut_arg("chat", |arg| arg.help("Make the prompt a user's message in the model's chat template")))]
#[command(mut_arg("no-chat", |arg| arg.help("Use no chat template, even if the adapter was trained with one")))]
pub struct Args {
    /// What to answer or continue. It is worded as the adapter's training data was [default: standard input]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Answer each row of a data file, or each line of a .txt file; - is JSON Lines on standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "field"])]
    data: Option<PathBuf>,
    /// Prompts to answer at once [default: 24, or 64 on a GPU]
    #[arg(long, value_name = "N", requires = "data")]
    batch_size: Option<usize>,
    #[command(flatten)]
    wording: Wording,
    /// Continue the prompt exactly as given
    #[arg(long, conflicts_with_all = ["field", "system", "chat", "chat-template", "tools"])]
    raw: bool,
    #[command(flatten)]
    sampling: Sampling,
}

pub fn run(args: &Args, job: Job, as_json: bool, console: &Console) -> Result<()> {
    let config = with(args.sampling.config()?, args.batch_size, GenerateConfig::batch_size);
    let request = args.wording.request();
    if let Some(path) = &args.data {
        return answer_file(args, &job.open_lazily()?, (path, &request), &config, as_json, console);
    }
    let text = match args.prompt.as_deref() {
        Some("-") => Some(standard_input()?),
        None if args.wording.field.is_empty() && io::stdin().is_terminal() => {
            return Err(usage(NO_PROMPT));
        }
        None if args.wording.field.is_empty() => Some(standard_input()?),
        _ => args.prompt.clone(),
    };
    let tuned = job.open_lazily()?;
    let prompt = match text {
        Some(text) if args.raw => tuned.raw_prompt(&text)?,
        _ => tuned.prompt(&with(request, text, Request::text))?,
    };
    answer(&tuned, &prompt, &config, as_json, console)
}

const NO_PROMPT: &str = "there is no prompt; give --prompt or --data, or a text on standard input";

fn standard_input() -> Result<String> {
    match io::read_to_string(io::stdin()) {
        Ok(text) if text.is_empty() => Err(usage(NO_PROMPT)),
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n")),
        Err(cause) => Err(usage(format!("cannot read the prompt from standard input: {cause}"))),
    }
}

/// Prints the text as it comes, unless the result is to be JSON.
fn answer(
    tuned: &Tuned,
    prompt: &Prompt,
    config: &GenerateConfig,
    as_json: bool,
    console: &Console,
) -> Result<()> {
    let (model, started) = (tuned.language_model()?, Instant::now());
    let generated = generate::stream(model, &tuned.tokenizer, prompt, config, |text| {
        if as_json { Ok(()) } else { console.print(text) }
    })?;
    let seconds = started.elapsed().as_secs_f64();
    if !as_json {
        console.print("\n")?;
    }
    check_context(tuned, tokens_read(prompt, &generated), "the text", console)?;
    match generated.stop {
        Stop::MaxTokens => {
            let tokens = counted(generated.ids.len(), "token");
            console.warn(format_args!(
                "the answer is cut off after {tokens}; --max-tokens allows more"
            ));
        }
        Stop::ContextFull => console.warn("the text stops because the model's context is full"),
        _ => {}
    }
    if as_json { console.result(&figures(&generated, seconds).to_string()) } else { Ok(()) }
}

/// Prints a line for each row as it goes, without a text where the row is blank or bad.
fn answer_file(
    args: &Args,
    tuned: &Tuned,
    (path, request): (&Path, &Request),
    config: &GenerateConfig,
    as_json: bool,
    console: &Console,
) -> Result<()> {
    let read =
        if args.raw { tuned.read_raw_prompts(path)? } else { tuned.read_prompts(path, request)? };
    let (model, started, total) = (tuned.language_model()?, Instant::now(), read.prompts.len());
    let blank = |&(_, line): &(usize, usize)| match as_json {
        true => console.result(&json!({ "text": null, "line": line }).to_string()),
        false => console.result(""),
    };
    let mut left_out = read.rows_left_out.iter().peekable();
    let (mut tokens, mut cut, mut full, mut longest) = (0, 0, 0, 0);
    for (index, generated) in
        Batch::new(model, &tuned.tokenizer, &read.prompts, config)?.enumerate()
    {
        let generated = generated?;
        while let Some(row) = left_out.next_if(|&&(before, _)| before <= index) {
            blank(row)?;
        }
        if as_json {
            let mut json = figures(&generated, started.elapsed().as_secs_f64());
            json["line"] = read.lines[index].into();
            console.result(&json.to_string())?;
        } else {
            console.result(&generated.text.replace('\n', "\\n").replace('\r', "\\r"))?;
        }
        tokens += generated.ids.len();
        cut += usize::from(generated.stop == Stop::MaxTokens);
        full += usize::from(generated.stop == Stop::ContextFull);
        longest = longest.max(tokens_read(&read.prompts[index], &generated));
        if index + 1 < total {
            console.count("generating", index + 1, total, "prompt");
        }
    }
    left_out.try_for_each(blank)?;
    let (answers, seconds) = (counted(total, "answer"), started.elapsed().as_secs_f64());
    console.note(format_args!("{answers} with {} in {seconds:.1} s", counted(tokens, "token")));
    if cut > 0 {
        console.warn(format_args!("{cut} of {answers} cut off; --max-tokens allows more"));
    }
    if full > 0 {
        console
            .warn(format_args!("{full} of {answers} stopped because the model's context is full"));
    }
    check_context(tuned, longest, "a text", console)
}

fn tokens_read(prompt: &Prompt, generated: &Generated) -> usize {
    prompt.ids().len() + generated.ids.len().saturating_sub(1)
}

fn check_context(tuned: &Tuned, read: usize, text: &str, console: &Console) -> Result<()> {
    if let Some(context) = tuned.sources.checkpoint.context_length()?.filter(|&it| read > it) {
        console.warn(format_args!("{text} is longer than the model's context of {context} tokens"));
    }
    Ok(())
}

/// As `--json` gives it.
pub fn stop_name(stop: Stop) -> &'static str {
    match stop {
        Stop::MaxTokens => "max_tokens",
        Stop::ContextFull => "context_full",
        Stop::StopString => "stop_string",
        _ => "end_of_text",
    }
}

fn figures(generated: &Generated, seconds: f64) -> serde_json::Value {
    let stop = stop_name(generated.stop);
    json!({ "text": generated.text, "tokens": generated.ids.len(), "stop": stop, "seconds": seconds })
}
