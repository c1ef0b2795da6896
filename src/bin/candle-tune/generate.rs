//! `candle-tune generate`

use candle_tune::generate::{self, GenerateConfig, Stop};
use candle_tune::{CausalLm, LoadOptions, Result};
use serde_json::json;

use crate::args::{LabelArgs, ModelArgs, usage, with};
use crate::{Console, Report};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// The text to continue, exactly as given
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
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

pub fn run(args: &Args, console: &Console) -> Result<Report> {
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
    let model: CausalLm = base.load_trained(&LabelArgs::default(), LoadOptions::new(), console)?;
    let (tokenizer, checkpoint) = (base.tokenizer()?, &base.checkpoint);
    let generated = generate::text(&model, &tokenizer, &args.prompt, &config)?;
    let read = tokenizer.encode(&args.prompt)?.len() + generated.ids.len().saturating_sub(1);
    if let Some(context) = checkpoint.context_length()?.filter(|&context| read > context) {
        console
            .warn(format_args!("the text is longer than the model's context of {context} tokens"));
    }
    let stop = match generated.stop {
        Stop::MaxTokens => "max_tokens",
        Stop::ContextFull => {
            console.warn("the text stops because the model's context is full");
            "context_full"
        }
        _ => "end_of_text",
    };
    Ok(Report {
        json: json!({ "text": generated.text, "tokens": generated.ids.len(), "stop": stop }),
        text: generated.text,
    })
}
