//! `candle-tune inspect`

use std::path::{Path, PathBuf};

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::{CausalLm, Classifier, LoadOptions, Result, lora};
use serde_json::{Value, json};

use crate::args::{self, OtherBaseArgs};
use crate::task::{Task, TaskName};
use crate::{Console, Report};

#[derive(clap::Args)]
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
    #[command(flatten)]
    other_base: OtherBaseArgs,
}

pub fn run(args: &Args, console: &Console) -> Result<Report> {
    let folder = &adapter::fetch(&args.adapter, args::hub_options(console))?;
    let mut info = adapter::inspect(folder)?;
    let mut text = if args.all { format!("{info:#}") } else { info.to_string() };

    let mut json = summary(&info.contents);
    json["base_model"] = json!(info.base_model);
    json["quantization"] = json!(info.quantization.as_ref().map(ToString::to_string));
    json["labels"] = json!(info.labels.as_deref());
    let tensors = info.contents.tensors.iter().map(|tensor| {
        json!({ "name": tensor.name, "shape": tensor.shape, "dtype": tensor.dtype, "bytes": tensor.bytes, "reason": tensor.reason })
    });
    json["tensors"] = tensors.collect();

    if let Some(model) = &args.model {
        let checkpoint = args::open(model, None, console)?;
        info.quantization.take_if(|_| checkpoint.is_quantized());
        let options = info.load_options();
        let plan = match TaskName::of(&checkpoint, Some(&info)) {
            TaskName::CausalLm => plan::<CausalLm>(args, &checkpoint, options, folder, console),
            TaskName::Classify => plan::<Classifier>(args, &checkpoint, options, folder, console),
        };
        let needed = adapter::forecast(&plan?, &SaveOptions::new())?;
        text += &format!(
            "\n\nIt loads on {}, and this is what that model cannot give back:\n{needed}",
            model.display()
        );
        json["needed"] = summary(&needed);
    }
    Ok(Report { text, json })
}

fn plan<T: Task>(
    args: &Args,
    checkpoint: &candle_tune::Checkpoint,
    options: LoadOptions,
    folder: &Path,
    console: &Console,
) -> Result<lora::Plan> {
    args.other_base.load(&mut T::load(checkpoint, options)?, folder, console)
}

pub fn summary(report: &adapter::Report) -> Value {
    json!({ "values": report.values(), "bytes": report.bytes(), "file_bytes": report.file_bytes })
}
