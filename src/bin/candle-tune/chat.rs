//! `candle-tune chat`

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use candle_tune::generate::{GenerateConfig, Stop};
use candle_tune::job::{Chat, Job};
use candle_tune::{Error, ErrorKind, Result};
use serde_json::json;

use crate::console::Console;
use crate::flags::{self, DEVICE, QUANTIZE, SOURCES, in_place_of_options};
use crate::generate::stop_name;
use crate::lines::Lines;
use crate::sampling::Sampling;
use crate::wording::Wording;

const HELP: &str = "/clear forgets the conversation, /tool TEXT gives the result of a tool call, and /exit or Ctrl-D ends. \
    A line that ends in \\ goes on, and Ctrl-C stops a reply.";

#[derive(clap::Args)]
#[command(allow_negative_numbers = true, after_help = HELP)]
#[command(args = flags::of(&["chat no-chat chat-template tools"]).map(|arg| arg.help_heading(None)))]
#[command(args = flags::of(&[SOURCES, QUANTIZE, DEVICE]))]
#[command(mut_arg("chat", |arg| arg.help("Use the model's chat template, even if the adapter was trained without one")))]
#[command(mut_arg("no-chat", |arg| arg.help("Use no chat template, and answer each message on its own")))]
#[command(mut_arg("max_tokens", |arg| arg.help("The most tokens of a reply [default: 512]")))]
pub struct Args {
    #[command(flatten)]
    wording: Wording,
    #[command(flatten)]
    sampling: Sampling,
}

/// At a terminal, a message that fails ends only its own turn. Piped input ends at the first.
pub fn run(args: &Args, job: Job, as_json: bool, console: &Console) -> Result<()> {
    let config = args.sampling.config()?.max_tokens(args.sampling.max_tokens.unwrap_or(512));
    let tuned = job.open_lazily()?;
    let mut chat = tuned.chat(args.wording.request())?;
    tuned.language_model()?;

    let (is_typed, stop) = (io::stdin().is_terminal(), Arc::new(AtomicBool::new(false)));
    if is_typed {
        console.note(HELP);
        signal_hook::flag::register(signal_hook::consts::SIGINT, stop.clone())
            .map_err(|cause| Error::new(ErrorKind::Io, format!("cannot catch Ctrl-C: {cause}")))?;
    }
    let (mut lines, speaker) = (Lines::new()?, Speaker { as_json, console, stop });
    for turn in 0.. {
        let Some(text) = lines.message()? else { break };
        match text.trim() {
            "" => {}
            "/exit" | "/quit" | "/bye" => break,
            "/help" | "/?" => console.note(HELP),
            "/clear" => chat.clear(),
            _ => {
                let config = config.clone().seed(args.sampling.seed.wrapping_add(turn));
                match speaker.reply(&mut chat, &text, &config) {
                    Err(fault) if is_typed && !console.is_closed() => {
                        console.warn(in_place_of_options(&fault.to_string()))
                    }
                    outcome => outcome?,
                }
            }
        }
    }
    Ok(())
}

struct Speaker<'a> {
    as_json: bool,
    console: &'a Console,
    /// Set by Ctrl-C.
    stop: Arc<AtomicBool>,
}

impl Speaker<'_> {
    fn reply(&self, chat: &mut Chat<'_>, text: &str, config: &GenerateConfig) -> Result<()> {
        let Self { as_json, console, stop } = self;
        stop.store(false, SeqCst);
        let show = |piece: &str| {
            if stop.load(SeqCst) {
                console.print("\n")?;
                return Err(Error::new(ErrorKind::Interrupted, "stopped; this turn is forgotten"));
            }
            if *as_json { Ok(()) } else { console.print(piece) }
        };
        let generated = match text.strip_prefix("/tool ") {
            Some(results) => chat.answer_calls(results.split("\n/tool "), config, show),
            None => chat.ask(text, config, show),
        }?;
        let stop = stop_name(generated.stop);
        let warning = match generated.stop {
            Stop::MaxTokens => Some("--max-tokens allows more"),
            Stop::ContextFull => Some("the model's context is full"),
            _ => None,
        };
        let json = json!({ "text": generated.text, "tokens": generated.ids.len(), "stop": stop });
        console.result(&if *as_json { json.to_string() } else { String::new() })?;
        if let Some(warning) = warning {
            console.warn(format_args!("the reply is cut off; {warning}"));
        }
        Ok(())
    }
}
