//! `candle-tune generate`

use std::path::PathBuf;
use std::time::Instant;

use candle_tune::generate::{self, GenerateConfig, Stop};
use candle_tune::prompt::{ChatTemplate, PromptFormat, Request};
use candle_tune::{CausalLm, LoadOptions, Result, Tokenizer};
use serde_json::json;

use crate::Console;
use crate::args::{LabelArgs, ModelArgs, usage, with};
use crate::console::counted;
use crate::data_args::chat_template;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// What to answer or continue. It is worded as the adapter's training data was
    #[arg(
        long,
        value_name = "TEXT",
        allow_hyphen_values = true,
        required_unless_present = "field"
    )]
    prompt: Option<String>,
    /// A field of the adapter's prompt template, or Alpaca's `input`; may be repeated
    #[arg(long, value_name = "NAME=TEXT", value_parser = field)]
    field: Vec<(String, String)>,
    /// A chat's system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Make the prompt a user's message in the model's chat template
    #[arg(long)]
    chat: bool,
    /// Another chat template; it implies --chat
    #[arg(long, value_name = "FILE|chatml|plain")]
    chat_template: Option<PathBuf>,
    /// Continue the prompt exactly as given
    #[arg(long, conflicts_with_all = ["field", "system", "chat", "chat_template"])]
    raw: bool,
    /// The most tokens to add [default: 128]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// 0 takes the most likely token; above 0 samples
    #[arg(long, value_name = "T", default_value_t = 0.0)]
    temperature: f64,
    /// Sample only among this many most likely tokens
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Sample only among the fewest tokens that together have this probability
    #[arg(long, value_name = "P")]
    top_p: Option<f64>,
    /// Seed of the sampling
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    model: ModelArgs,
}

fn field(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) =
        text.split_once('=').ok_or("expected a name and a text, such as input=Paris")?;
    Ok((name.trim().into(), value.into()))
}

impl Args {
    fn format(
        &self,
        trained: Option<&PromptFormat>,
        tokenizer: &Tokenizer,
        console: &Console,
    ) -> Result<PromptFormat> {
        let format = trained.filter(|_| !self.raw).cloned().unwrap_or_default();
        if let Some(name) = &self.chat_template {
            return Ok(format.chat(chat_template(name)?));
        } else if format.chat_template().is_none()
            && (self.chat || (self.system.is_some() && trained.is_none()))
        {
            let missing =
                || usage("the model has no chat template; choose one with --chat-template");
            return Ok(format.chat(ChatTemplate::of(tokenizer)?.ok_or_else(missing)?));
        } else if format != PromptFormat::new() {
            console.note(format_args!("the prompt is worded as in training: {format}"));
        } else if !self.raw
            && trained.is_none()
            && matches!(ChatTemplate::of(tokenizer), Ok(Some(_)))
        {
            console.note("the prompt is continued as given; --chat would put it in the model's chat template");
        }
        Ok(format)
    }

    fn request(&self) -> Request {
        let request = with(
            with(Request::new(), self.prompt.as_ref(), Request::text),
            self.system.as_ref(),
            Request::system,
        );
        self.field.iter().fold(request, |request, (name, value)| request.field(name, value))
    }
}

/// Prints the text as it comes, unless the result is to be JSON.
pub fn run(args: &Args, as_json: bool, console: &Console) -> Result<()> {
    if args.temperature == 0.0 && (args.top_k.is_some() || args.top_p.is_some()) {
        return Err(usage(
            "--top-k and --top-p shape sampling, so they need a --temperature above 0",
        ));
    }
    let config = GenerateConfig::new().temperature(args.temperature).seed(args.seed);
    let config = with(config, args.max_tokens, GenerateConfig::max_tokens);
    let config =
        with(with(config, args.top_k, GenerateConfig::top_k), args.top_p, GenerateConfig::top_p);

    let base = args.model.open(console)?;
    let of_adapter = base.info.as_ref().map(|info| info.is_classifier);
    if of_adapter.unwrap_or_else(|| base.checkpoint.is_for_classification()) {
        return Err(usage("the model is for classification, and writes no text; use `predict`"));
    }
    let (tokenizer, checkpoint) = (base.tokenizer()?, &base.checkpoint);
    let prompt = args
        .format(base.prompt_format(), &tokenizer, console)?
        .prompt(&tokenizer, &args.request())?;
    let model: CausalLm = base.load_trained(&LabelArgs::default(), LoadOptions::new(), console)?;
    let started = Instant::now();
    let generated = generate::stream(&model, &tokenizer, &prompt, &config, |text| {
        if as_json { Ok(()) } else { console.print(text) }
    })?;
    let seconds = started.elapsed().as_secs_f64();
    if !as_json {
        console.print("\n")?;
    }
    let read = prompt.ids().len() + generated.ids.len().saturating_sub(1);
    if let Some(context) = checkpoint.context_length()?.filter(|&context| read > context) {
        console
            .warn(format_args!("the text is longer than the model's context of {context} tokens"));
    }
    let stop = match generated.stop {
        Stop::MaxTokens => {
            let tokens = counted(generated.ids.len(), "token");
            console.warn(format_args!(
                "the answer is cut off after {tokens}; --max-tokens allows more"
            ));
            "max_tokens"
        }
        Stop::ContextFull => {
            console.warn("the text stops because the model's context is full");
            "context_full"
        }
        _ => "end_of_text",
    };
    let json = json!({ "text": generated.text, "tokens": generated.ids.len(), "stop": stop, "seconds": seconds });
    if as_json { console.result(&json.to_string()) } else { Ok(()) }
}
