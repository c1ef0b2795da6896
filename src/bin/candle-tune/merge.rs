//! `candle-tune merge`

use std::path::PathBuf;

use candle_tune::Result;
use candle_tune::candle_core::DType;
use candle_tune::job::Job;
use candle_tune::merge::MergeOptions;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use serde_json::json;

use crate::console::{Console, Report, peak_rss_mib};
use crate::flags::{self, QUANTIZE, with};

#[derive(clap::Args)]
#[command(args = flags::of_an_adapter(), args = flags::of(&[QUANTIZE]))]
#[command(mut_arg("quantize", |arg| arg.help(
    "Round the base like this before adding the adapter; the result is dense [default: as in training]"
)))]
pub struct Args {
    /// A new or empty folder for the merged model
    #[arg(long, value_name = "DIR", help_heading = "Output")]
    out: PathBuf,
    /// The type of its weights [default: the base's if that keeps the adapter, or else f32]
    #[arg(long, value_parser = dtypes(), ignore_case = true, help_heading = "Output")]
    dtype: Option<DType>,
    /// The most weights in one file [default: 5000]
    #[arg(long, value_name = "MB", value_parser = megabytes, help_heading = "Output")]
    shard_size: Option<usize>,
}

fn dtypes() -> impl TypedValueParser<Value = DType> {
    let names = [("f32", "float32"), ("bf16", "bfloat16"), ("f16", "float16")];
    PossibleValuesParser::new(names.map(|(name, alias)| PossibleValue::new(name).alias(alias)))
        .try_map(|name| name.to_lowercase().replace("float", "f").parse())
}

fn megabytes(text: &str) -> Result<usize, &'static str> {
    let bytes = text.parse().ok().map(|size: f64| (size * 1e6) as usize);
    bytes.filter(|&bytes| bytes > 0).ok_or("expected a number of megabytes above 0, such as 500")
}

pub fn run(args: &Args, job: Job, console: &Console) -> Result<Report> {
    let options = with(MergeOptions::new(), args.dtype, MergeOptions::dtype);
    let report = job.merge(&args.out, with(options, args.shard_size, MergeOptions::shard_size))?;
    if let Some(warning) = report.warning() {
        console.warn(format_args!("{warning}; --dtype f32 keeps them"));
    }
    let avoided = report.avoided.as_ref().map(|avoided| {
        json!({
            "dtype": avoided.dtype.as_str(), "tensor": avoided.tensor,
            "rounding_error": avoided.rounding_error, "erased": avoided.erased,
        })
    });
    let json = json!({
        "out": args.out.display().to_string(), "dtype": report.dtype.as_str(), "bytes": report.bytes,
        "shards": report.shards, "untied": report.untied,
        "rounding_error": report.rounding_error, "erased": report.erased, "avoided": avoided,
        "peak_rss_mib": peak_rss_mib(),
    });
    Ok(Report { text: format!("{report}\nthe model is in {}", args.out.display()), json })
}
