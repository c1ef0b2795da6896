//! `candle-tune train`

use std::path::{Path, PathBuf};

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::train::{Event, Summary, TrainConfig, Trainer};
use candle_tune::{CausalLm, Error, ErrorKind, LoadOptions, Result, lora};
use serde_json::json;

use crate::args::{DataArgs, ModelArgs, usage, with};
use crate::console::counted;
use crate::train_args::{LoraArgs, RunArgs};
use crate::{Console, Report, eval, quantize};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// What the model learns
    #[arg(long, default_value = "causal-lm", value_parser = ["causal-lm"])]
    task: String,
    #[command(flatten)]
    data: DataArgs,
    /// A file like --data, to measure on before and after
    #[arg(long, value_name = "FILE")]
    eval_data: Option<PathBuf>,
    /// The adapter folder to write
    #[arg(long, value_name = "DIR", help_heading = "Output")]
    out: PathBuf,
    /// Replace an adapter that is already in --out
    #[arg(long, help_heading = "Output")]
    overwrite: bool,
    /// Also write the adapter after every so many steps
    #[arg(long, value_name = "STEPS", help_heading = "Output")]
    save_every: Option<usize>,
    /// Print every layer that gets an adapter
    #[arg(long, conflicts_with = "adapter", help_heading = "Output")]
    show_plan: bool,
    #[command(flatten)]
    lora: LoraArgs,
    #[command(flatten)]
    run: RunArgs,
}

pub fn run(args: &Args, console: &Console) -> Result<Report> {
    let mut holds_another_run = adapter::exists(&args.out);
    if holds_another_run && !args.overwrite {
        return Err(usage(format!(
            "{} already holds an adapter; choose another --out, or pass --overwrite",
            args.out.display()
        )));
    }
    if args.save_every == Some(0) {
        return Err(usage("--save-every must be at least 1"));
    }
    let mut trainer = Trainer::new(args.run.config()?);
    let checkpoint = args.model.open(console)?;
    let reader = args.data.columns.reader(&checkpoint)?;
    let data = reader.read(&args.data.data, console)?;
    let eval_data = args.eval_data.as_ref().map(|path| reader.read(path, console)).transpose()?;

    let mut model = args.model.load(
        &checkpoint,
        with(LoadOptions::new(), args.run.model_dropout, LoadOptions::model_dropout),
        console,
    )?;
    let plan = args
        .model
        .adapter
        .is_none()
        .then(|| lora::inject(&mut model, &args.lora.config(args.run.seed)))
        .transpose()?;
    let count = lora::count(&model)?;
    match plan.filter(|_| args.show_plan) {
        Some(plan) => console.note(plan),
        None => console.note(count),
    }

    let (mut total, mut quantization) = (0, None);
    let outcome = trainer.fit_with(&mut model, &data, eval_data.as_deref(), |event, model| {
        match event {
            Event::Started { steps, .. } => {
                ensure_writable(&args.out)?;
                if model.quantization().is_some() {
                    let sample = quantize::sample(model, &data)?;
                    let report = quantization.insert(quantize::measure(model, &sample, console)?);
                    console.note(&report);
                    quantize::warn(report, console);
                }
                total = steps;
                console.progress("training", 0, total as u64, format!("step 0/{total}"));
            }
            Event::Stepped(step) => {
                console.progress(
                    "training",
                    step.step as u64,
                    total as u64,
                    format!(
                        "step {}/{total}, loss {:.4}, grad norm {:.2}, lr {:.1e}",
                        step.step, step.loss, step.grad_norm, step.learning_rate
                    ),
                );
                let due = step.step < total
                    && args.save_every.is_some_and(|every| step.step % every == 0);
                // No step has tried these weights yet, and ruined ones must not replace good ones.
                if due && Trainer::new(TrainConfig::new()).evaluate(model, &data[..1]).is_ok() {
                    adapter::save(model, &args.out, SaveOptions::new())?;
                    holds_another_run = false;
                }
            }
            Event::Evaluating { done, examples, .. } => console.evaluating(done, examples),
            Event::Evaluated { step, evaluation, .. } => console
                .note(format_args!("step {step}: evaluation {}", eval::describe(&evaluation))),
            _ => {}
        }
        Ok(())
    });
    let summary = match outcome {
        Err(fault) if fault.kind() == ErrorKind::NonFinite => {
            return Err(rescue(&model, &args.out, holds_another_run, &fault));
        }
        outcome => outcome?,
    };
    adapter::save(&model, &args.out, SaveOptions::new())?;
    let mut report = report(&summary, &args.out, count.trainable);
    if let Some(quantization) = &quantization {
        report.json["quantization"] = quantize::summary(quantization);
    }
    Ok(report)
}

/// Finds out now, and not after hours of training, whether the adapter can be written.
fn ensure_writable(folder: &Path) -> Result<()> {
    let probe = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    probe.map(drop).map_err(|cause| {
        Error::new(ErrorKind::Io, format!("cannot write to {}: {cause}", folder.display()))
    })
}

/// Saves what a diverged run left. It does not take the place of an earlier run's adapter.
fn rescue(model: &CausalLm, out: &Path, holds_another_run: bool, fault: &Error) -> Error {
    let folder = if holds_another_run { out.join("last-good") } else { out.into() };
    let saved = match adapter::save(model, &folder, SaveOptions::new()) {
        Ok(()) => format!(
            "That adapter is saved in {}, so another try needs --overwrite",
            folder.display()
        ),
        Err(cause) => format!("Saving that adapter failed: {cause}"),
    };
    Error::new(fault.kind(), format!("training stopped on a non-finite number: {fault}. {saved}"))
}

fn report(summary: &Summary, out: &Path, trainable: usize) -> Report {
    let (steps, seconds, out) =
        (summary.steps, summary.duration.as_secs_f64(), out.display().to_string());
    let mut text = format!("Trained {} in {seconds:.1} s", counted(steps, "step"));
    let mut json = json!({ "steps": steps, "train_seconds": seconds, "train_loss": summary.loss, "trainable": trainable, "out": out });
    if let Some((before, after)) = summary.before.zip(summary.after) {
        text += &format!("; the evaluation loss went from {:.4} to {:.4}", before.loss, after.loss);
        json["eval_loss_before"] = before.loss.into();
        json["eval_loss_after"] = after.loss.into();
    }
    Report { text: format!("{text}. The adapter is in {out}"), json }
}
