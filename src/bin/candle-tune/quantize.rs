//! `candle-tune quantize`, and the check that `train` makes of a quantized model.

use std::path::PathBuf;

use candle_tune::data::Example;
use candle_tune::train::Model;
use candle_tune::{CausalLm, LoadOptions, Result, quant};
use serde_json::{Value, json};

use crate::args::{self, usage};
use crate::data_args::{ColumnArgs, PromptArgs, TextArgs};
use crate::quant_args::QuantArgs;
use crate::{Console, Report};

/// A sample has about this many tokens, and takes from one example a quarter as many to score.
const SAMPLE_TOKENS: usize = 512;
const PER_EXAMPLE: usize = SAMPLE_TOKENS / 4;

#[derive(clap::Args)]
#[command(mut_arg("quantize", |arg| arg.help("The method; required unless the model is stored quantized")))]
pub struct Args {
    /// A hub id or a folder
    #[arg(long, value_name = "ID|DIR")]
    model: PathBuf,
    /// The model's branch, tag or commit on the hub
    #[arg(long)]
    revision: Option<String>,
    #[command(flatten)]
    quantization: QuantArgs,
    /// A new folder for the quantized model; without it there is only the report
    #[arg(long, value_name = "DIR", help_heading = "Output")]
    out: Option<PathBuf>,
    /// A file as for `train`; the loss and the layers' outputs are compared on a sample of it
    #[arg(long, value_name = "FILE", help_heading = "Data")]
    data: Option<PathBuf>,
    #[command(flatten)]
    texts: TextArgs,
    #[command(flatten)]
    prompts: PromptArgs,
}

pub fn run(args: &Args, console: &Console) -> Result<Report> {
    let config = args.quantization.config(None)?;
    args.out.iter().try_for_each(|out| args::check_empty(out))?;
    let checkpoint = args::open(&args.model, args.revision.clone(), console)?;
    checkpoint.check_architecture()?;
    if checkpoint.is_for_classification() {
        return Err(usage(format!(
            "{} is for classification, and this command is for language models; give --quantize to train, eval or predict instead",
            args.model.display()
        )));
    }
    if config.is_none() && !checkpoint.is_quantized() {
        return Err(usage("choose a method with --quantize int8 or --quantize nf4"));
    }
    let columns = ColumnArgs {
        text: args.texts.clone(),
        prompts: args.prompts.clone(),
        ..Default::default()
    };
    let format = checkpoint.prompt_format()?;
    let read = |path: &PathBuf| {
        columns
            .reader(&checkpoint, checkpoint.tokenizer()?, format.as_ref(), None, console)?
            .read::<CausalLm>(path, console)
    };
    let data = args.data.as_ref().map(read).transpose()?;
    let model: CausalLm = args.quantization.load(&checkpoint, LoadOptions::new(), None, console)?;
    let sample = sample(&model, data.as_deref().unwrap_or_default())?;
    args.out.iter().try_for_each(|out| model.save(out))?;
    let report = measure(&model, &sample, console)?;
    warn(&report, console);

    let (mut text, mut json) = (format!("{report:#}"), summary(&report));
    let layers = report.layers.iter().map(|layer| {
        json!({
            "path": layer.path, "bytes_before": layer.bytes_before, "bytes_after": layer.bytes_after,
            "weight_error": layer.weight_error, "output_error": layer.output_error,
        })
    });
    json["layers"] = layers.collect();
    if let Some(out) = &args.out {
        text += &format!("\nthe model is in {}", out.display());
        json["out"] = out.display().to_string().into();
    }
    Ok(Report { text, json })
}

/// Examples from all over `data`, cut short. Their prompts count too if the supervised tokens are
/// so few that they would leave the loss to chance.
pub fn sample(model: &CausalLm, data: &[Example]) -> Result<Vec<Example>> {
    let len =
        |example: &Example| example.targets().take(PER_EXAMPLE).last().map_or(0, |(at, _)| at + 2);
    let step = (data.iter().map(len).sum::<usize>() / SAMPLE_TOKENS).max(1);
    let (mut sample, mut tokens) = (Vec::new(), 0);
    for example in data.iter().step_by(step) {
        if tokens < SAMPLE_TOKENS {
            model.check(example)?;
            let mut labels = vec![Example::UNSUPERVISED; len(example)];
            example
                .targets()
                .take(PER_EXAMPLE)
                .for_each(|(at, label)| labels[at + 1] = label.into());
            sample.push(Example::with_labels(example.ids()[..labels.len()].into(), &labels)?);
            tokens += labels.len();
        }
    }
    if sample.iter().flat_map(Example::targets).count() < PER_EXAMPLE {
        sample = sample.iter().map(|example| Example::new(example.ids().into())).collect();
    }
    Ok(sample)
}

pub fn measure(model: &CausalLm, sample: &[Example], console: &Console) -> Result<quant::Report> {
    console.note("measuring the effect of quantization");
    model.quantization_report(sample)
}

pub fn warn(report: &quant::Report, console: &Console) {
    if let Some(warning) = report.warning() {
        console.warn(format_args!("{warning}; see --quantize-skip"));
    }
}

pub fn summary(report: &quant::Report) -> Value {
    json!({
        "method": report.layers.first().map(|layer| layer.method.to_string()),
        "bytes_before": report.bytes_before, "bytes_after": report.bytes_after,
        "loss_before": report.loss_before, "loss_after": report.loss_after,
        "perplexity_ratio": report.perplexity_ratio(), "tokens": report.tokens,
    })
}
