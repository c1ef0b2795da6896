//! `candle-tune quantize`

use std::path::PathBuf;

use candle_tune::job::Job;
use candle_tune::{Result, quant};
use serde_json::{Value, json};

use crate::console::Report;
use crate::flags::{self, PROMPTS, QUANTIZE, TEXTS};

#[derive(clap::Args)]
#[command(args = flags::of(&["model revision", QUANTIZE]))]
#[command(args = flags::of(&[TEXTS, PROMPTS]).map(|arg| arg.requires("data")))]
#[command(mut_arg("model", |arg| arg.required(true).help("A hub id, a folder or a GGUF file")))]
#[command(mut_arg("quantize", |arg| arg.help("The method; required unless the model is stored quantized")))]
pub struct Args {
    /// A new folder for the quantized model; without it there is only the report
    #[arg(long, value_name = "DIR", help_heading = "Output")]
    out: Option<PathBuf>,
    /// A file as for `train`; the loss and the layers' outputs are compared on a sample of it
    #[arg(long, value_name = "FILE", help_heading = "Data")]
    data: Option<PathBuf>,
}

pub fn run(args: &Args, job: Job) -> Result<Report> {
    let report = job.data(&args.data).quantize_model(args.out.as_deref())?;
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

pub fn summary(report: &quant::Report) -> Value {
    json!({
        "method": report.layers.first().map(|layer| layer.method.to_string()),
        "bytes_before": report.bytes_before, "bytes_after": report.bytes_after,
        "loss_before": report.loss_before, "loss_after": report.loss_after,
        "perplexity_ratio": report.perplexity_ratio(), "tokens": report.tokens,
    })
}
