//! `candle-tune inspect`

use std::path::PathBuf;

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::job::{Event, Job};
use candle_tune::{HubOptions, Result};
use serde_json::{Value, json};

use crate::console::{Console, Report};
use crate::flags;

#[derive(clap::Args)]
#[command(args = flags::of(&["allow-other-base"]))]
pub struct Args {
    /// An adapter from candle-tune or from PEFT: a folder, or OWNER/NAME[@REVISION] on the hub
    #[arg(value_name = "ID|DIR")]
    adapter: PathBuf,
    /// List every tensor
    #[arg(long)]
    all: bool,
    /// Also load the adapter on this model, to check it and to say how much of it is needed
    #[arg(long, value_name = "ID|DIR")]
    model: Option<PathBuf>,
}

pub fn run(args: &Args, job: Job, console: &Console) -> Result<Report> {
    let console = console.clone();
    let hub = HubOptions::new().on_progress(move |file| console.show(Event::Download(file)));
    let folder = &adapter::fetch(&args.adapter, hub)?;
    let info = adapter::inspect(folder)?;
    let mut text = if args.all { format!("{info:#}") } else { info.to_string() };

    let mut json = summary(&info.contents);
    json["base_model"] = json!(info.base_model);
    json["quantization"] = json!(info.quantization.as_ref().map(ToString::to_string));
    json["labels"] = json!(info.labels.as_deref());
    let tasks =
        [(info.is_classifier, "classify"), (info.is_embedder, "embed"), (info.is_tagger, "tag")];
    json["task"] = json!(tasks.iter().find(|task| task.0).map(|task| task.1));
    let tensors = info.contents.tensors.iter().map(|tensor| {
        json!({ "name": tensor.name, "shape": tensor.shape, "dtype": tensor.dtype, "bytes": tensor.bytes, "reason": tensor.reason })
    });
    json["tensors"] = tensors.collect();

    if let Some(model) = &args.model {
        let needed = adapter::forecast(&job.check_adapter(folder, model)?, &SaveOptions::new())?;
        text += &format!(
            "\n\nIt loads on {}, and this is what that model cannot give back:\n{needed}",
            model.display()
        );
        json["needed"] = summary(&needed);
    }
    Ok(Report { text, json })
}

pub fn summary(report: &adapter::Report) -> Value {
    json!({ "values": report.values(), "bytes": report.bytes(), "file_bytes": report.file_bytes })
}
