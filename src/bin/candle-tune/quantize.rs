//! `candle-tune quantize`, and the check that `train` makes of a quantized model.

use std::path::PathBuf;

use candle_tune::data::Example;
use candle_tune::train::Model;
use candle_tune::{CausalLm, LoadOptions, Result, quant};
use serde_json::{Value, json};

use crate::args::{self, ColumnArgs, usage};
use crate::quant_args::QuantArgs;
use crate::{Console, Report};

/// The loss is measured on this many tokens, at most a quarter of them from one example.
const SAMPLE_TOKENS: usize = 512;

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
    columns: ColumnArgs,
}

pub fn run(args: &Args, console: &Console) -> Result<Report> {
    let config = args.quantization.config(None)?;
    if let Some(out) = &args.out
        && out.read_dir().is_ok_and(|mut entries| entries.next().is_some())
    {
        return Err(usage(format!("{} is not empty; choose another --out", out.display())));
    }
    let checkpoint = args::open(&args.model, args.revision.clone(), console)?;
    if config.is_none() && !checkpoint.is_quantized() {
        return Err(usage("choose a method with --quantize int8 or --quantize nf4"));
    }
    let read = |path: &PathBuf| args.columns.reader(&checkpoint)?.read(path, console);
    let data = args.data.as_ref().map(read).transpose()?;
    let model =
        CausalLm::load(&checkpoint, args::with(LoadOptions::new(), config, LoadOptions::quantize))?;
    let report = measure(&model, data.as_deref().unwrap_or_default(), console)?;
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
        model.save(out)?;
        text += &format!("\nthe model is in {}", out.display());
        json["out"] = out.display().to_string().into();
    }
    Ok(Report { text, json })
}

/// The report on a sample from all over `data`. Prompts count too, since a few supervised tokens
/// would leave the loss to chance.
pub fn measure(model: &CausalLm, data: &[Example], console: &Console) -> Result<quant::Report> {
    let len = |example: &Example| example.ids().len().min(SAMPLE_TOKENS / 4);
    let step = (data.iter().map(len).sum::<usize>() / SAMPLE_TOKENS).max(1);
    let (mut sample, mut tokens) = (Vec::new(), 0);
    for example in data.iter().step_by(step) {
        if tokens < SAMPLE_TOKENS {
            model.check(example)?;
            sample.push(Example::new(example.ids()[..len(example)].into()));
            tokens += len(example);
        }
    }
    console.note("measuring the effect of quantization");
    model.quantization_report(&sample)
}

pub fn warn(report: &quant::Report, console: &Console) {
    if let Some(warning) = report.warning() {
        console
            .warn(format_args!("{warning}. Leave them out with --quantize-skip, or use more bits"));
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
