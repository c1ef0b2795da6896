//! The job that both examples run: train, compare, save, reload.

use std::error::Error;

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::data::Dataset;
use candle_tune::generate::{self, GenerateConfig};
use candle_tune::lora::{self, LoraConfig};
use candle_tune::quant::{self, Quantization};
use candle_tune::train::{Event, FitOptions, TrainConfig, Trainer};
use candle_tune::{CausalLm, Checkpoint, HubOptions, LoadOptions};

/// Made-up café orders, each with the JSON that a till would want.
const ORDERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/data/orders.jsonl");

const USAGE: &str = "the arguments are [MODEL] [DATA] [--quantize none|int8|nf4], where MODEL is a \
    hub id or a folder, and DATA an existing file";

/// Takes `--quantize METHOD` out of the arguments.
fn load_options(args: &mut Vec<String>) -> Result<LoadOptions, Box<dyn Error>> {
    let Some(at) = args.iter().position(|arg| arg.starts_with("--quantize")) else {
        return Ok(LoadOptions::new());
    };
    let mut flag = args.remove(at);
    if !flag.contains('=') && at < args.len() {
        flag = format!("{flag}={}", args.remove(at));
    }
    match flag.strip_prefix("--quantize=").ok_or(USAGE)? {
        "none" => Ok(LoadOptions::new()),
        method => Ok(LoadOptions::new().quantize(method.parse::<Quantization>()?)),
    }
}

/// Takes its arguments from the command line, in any order.
pub fn run(
    default_model: &str,
    lora: &LoraConfig,
    training: TrainConfig,
) -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args().skip(1).collect();
    let options = load_options(&mut args)?;
    let (files, models): (Vec<_>, Vec<_>) =
        args.into_iter().partition(|arg| std::path::Path::new(arg).is_file());
    if files.len() > 1 || models.len() > 1 || models.iter().any(|arg| arg.starts_with('-')) {
        return Err(USAGE.into());
    }
    let hub = HubOptions::new().on_progress(|download| {
        let end = if download.done == download.total { "\n" } else { "" };
        eprint!(
            "\r{}: {} of {} kB{end}",
            download.file,
            download.done / 1000,
            download.total / 1000
        );
    });
    let base = Checkpoint::open_with(models.first().map_or(default_model, String::as_str), hub)?;
    let tokenizer = base.tokenizer()?.with_max_length(256);
    let examples =
        Dataset::from_file(files.first().map_or(ORDERS, String::as_str))?.tokenize(&tokenizer)?;
    let (data, held_out) = examples.split_at(examples.len() - examples.len().div_ceil(10).min(16));

    // The last example's prompt or, if it is running text, its first few tokens.
    let last = &held_out[held_out.len() - 1];
    let prompt_len = last
        .targets()
        .next()
        .filter(|&(at, _)| at > 0)
        .map_or(last.ids().len().min(16) / 2, |(at, _)| at + 1);
    let prompt = tokenizer.decode(&last.ids()[..prompt_len])?;
    let answer = |model: &CausalLm| {
        generate::text(model, &tokenizer, &prompt, &GenerateConfig::new().max_tokens(40))
            .map(|answer| answer.text)
    };

    let mut model = CausalLm::load(&base, options.clone())?;
    if quant::config_of(&model).is_some() {
        let report = model.quantization_report(held_out)?;
        println!("{report}");
        report.warning().iter().for_each(|warning| eprintln!("warning: {warning}"));
    }
    let before = answer(&model)?;
    println!("{}", lora::inject(&mut model, lora)?.count());
    Trainer::new(training).fit_with(
        &mut model,
        data,
        FitOptions::new().eval_data(held_out).on_event(|event, _| {
            match event {
                Event::Stepped(step) if step.step % 5 == 0 => {
                    println!("step {:2}: loss {:.3}", step.step, step.loss)
                }
                Event::Evaluated { evaluation, .. } => {
                    println!("held-out loss {:.3}", evaluation.loss)
                }
                _ => {}
            }
            Ok(())
        }),
    )?;
    let after = answer(&model)?;

    let folder = tempfile::Builder::new().prefix("candle-tune-example-").tempdir()?.keep();
    adapter::save(&model, &folder, SaveOptions::new())?;
    drop(model);
    let mut reloaded = CausalLm::load(&base, options)?;
    adapter::load(&mut reloaded, &folder)?;
    let again = answer(&reloaded)?;

    println!("\nheld-out prompt: {}", prompt.trim_end());
    for (when, text) in
        [("before training:", &before), ("after training:", &after), ("after reloading:", &again)]
    {
        println!("{when:16} {}", text.replace('\n', "\\n"));
    }
    println!("\nThe adapter is in {}", folder.display());
    if again == after { Ok(()) } else { Err("the reloaded adapter gave another answer".into()) }
}
