//! `candle-tune export`

use std::path::PathBuf;

use candle_tune::Result;
use candle_tune::adapter::{self, Exported};
use candle_tune::prompt::PromptFormat;
use indicatif::HumanBytes;
use serde_json::json;

use crate::args::AdapterArgs;
use crate::console::counted;
use crate::{Console, Report};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    sources: AdapterArgs,
    /// The file's format
    #[arg(long, default_value = "gguf", value_parser = ["gguf"], ignore_case = true, help_heading = "Output")]
    format: String,
    /// The file to write. Only an earlier GGUF adapter is replaced
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    out: PathBuf,
}

pub fn run(args: &Args, console: &Console) -> Result<Report> {
    let (sources, folder) = args.sources.open(console)?;
    let Exported { architecture, layers, bytes, .. } =
        args.sources.other_base.apply(console, |is_allowed| match is_allowed {
            true => adapter::export_gguf_on_other_base(&sources.checkpoint, &folder, &args.out),
            false => adapter::export_gguf(&sources.checkpoint, &folder, &args.out),
        })?;
    let asking = match sources.prompt_format().filter(|format| **format != PromptFormat::new()) {
        Some(format) if format.chat_template().is_some() => format!(
            "\nthe file cannot hold the prompt format ({format}), so also give --jinja --chat-template-file {}",
            folder.join("chat_template.jinja").display()
        ),
        Some(format) => {
            format!(
                "\nthe file cannot hold the prompt format, so word prompts as in training: {format}"
            )
        }
        None => String::new(),
    };
    if let Some(config) = sources.info.and_then(|info| info.quantization) {
        console.warn(format_args!(
            "the adapter was trained on a base in {config}, which llama.cpp does not have, so results will differ a little"
        ));
    }
    let out = args.out.display().to_string();
    let text = format!(
        "{out} has factors for {} ({}); give it to llama.cpp as --lora, beside a GGUF file of the base model{asking}",
        counted(layers, "layer"),
        HumanBytes(bytes as u64)
    );
    Ok(Report {
        text,
        json: json!({ "out": out, "architecture": architecture, "layers": layers, "bytes": bytes }),
    })
}
