//! `candle-tune train`

use std::path::{Path, PathBuf};

use candle_tune::adapter::{self, Embeddings, SaveOptions};
use candle_tune::train::{Event, Summary, TrainConfig, Trainer};
use candle_tune::{CausalLm, Classifier, Error, ErrorKind, LoadOptions, Result, lora};
use serde_json::json;

use crate::args::{Base, LabelArgs, ModelArgs, usage, with};
use crate::console::counted;
use crate::data_args::DataArgs;
use crate::init_args::InitArgs;
use crate::task::{Data, Task, TaskName};
use crate::train_args::{LoraArgs, RunArgs};
use crate::{Console, Report, eval, inspect, quantize};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// What the model learns [default: what the adapter or the model is for]
    #[arg(long)]
    task: Option<TaskName>,
    #[command(flatten)]
    labels: LabelArgs,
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
    /// When the adapter holds the token embedding and the head
    #[arg(long, value_name = "POLICY", default_value = "auto", help_heading = "Output")]
    save_embeddings: Policy,
    /// Print every layer that gets an adapter, and CorDA's figures for each
    #[arg(long, conflicts_with = "adapter", help_heading = "Output")]
    show_plan: bool,
    #[command(flatten)]
    lora: LoraArgs,
    #[command(flatten)]
    start: InitArgs,
    #[command(flatten)]
    run: RunArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Policy {
    /// Only what the base model cannot give back
    Auto,
    /// Also where PEFT would: when they are targeted, or resized
    Targeted,
    /// Both, whole
    Always,
    /// None of their values; an error if any are trained
    Never,
}

pub fn run(args: &Args, console: &Console) -> Result<Report> {
    if adapter::exists(&args.out) && !args.overwrite {
        return Err(usage(format!(
            "{} already holds an adapter; choose another --out, or pass --overwrite",
            args.out.display()
        )));
    }
    if args.save_every == Some(0) {
        return Err(usage("--save-every must be at least 1"));
    }
    let trainer = Trainer::new(args.run.config()?);
    let base = args.model.open(console)?;
    match base.task(args.task) {
        TaskName::CausalLm => train::<CausalLm>(args, &base, trainer, console),
        TaskName::Classify => train::<Classifier>(args, &base, trainer, console),
    }
}

fn train<T: Task>(
    args: &Args,
    base: &Base<'_>,
    mut trainer: Trainer,
    console: &Console,
) -> Result<Report> {
    let init = args.start.init()?;
    let reader =
        args.data.columns.reader(&base.checkpoint, args.lora.extend(base.tokenizer()?)?)?;
    let Data { examples: data, labels } = T::read(&reader, &args.data.data, console)?;
    let eval_data = args
        .eval_data
        .as_ref()
        .map(|path| T::read(&reader, path, console).map(|data| data.examples))
        .transpose()?;

    let calibration_data = args.start.read::<T>(&reader, console)?;

    let from_data = args.model.adapter.is_none() && args.labels.labels()?.is_none();
    let options = with(
        LoadOptions::new().seed(args.run.seed),
        args.run.model_dropout,
        LoadOptions::model_dropout,
    );
    let options = with(options, labels.filter(|_| from_data).transpose()?, LoadOptions::labels);
    let (mut model, loaded) = base.load::<T>(&args.labels, options, console)?;
    if let Some(labels) = model.labels().filter(|_| loaded.is_none()) {
        base.explain_head(labels, model.is_trained(), console);
    }
    let config = args.lora.config(&reader.tokenizer, args.run.seed).init(init);
    let plan = loaded.clone().map_or_else(|| lora::plan(&model, &config), Ok)?;
    let saving = SaveOptions::new().embeddings(match args.save_embeddings {
        Policy::Auto => Embeddings::Auto,
        Policy::Targeted => Embeddings::Targeted,
        Policy::Always => Embeddings::Always,
        Policy::Never => Embeddings::Never,
    });
    adapter::forecast(&plan, &saving)?;
    let mut calibration = None;
    if loaded.is_none() {
        let data = (calibration_data.as_deref().unwrap_or(&data), args.run.batch_size);
        calibration = args.start.inject(&mut model, &config, data, args.show_plan, console)?;
    }
    drop(calibration_data);
    console.note(if args.show_plan { plan.to_string() } else { plan.count().to_string() });

    let mut holds_another_run = adapter::exists(&args.out);
    let (mut total, mut quantization) = (0, None);
    let outcome = trainer.fit_with(&mut model, &data, eval_data.as_deref(), |event, model| {
        match event {
            Event::Started { steps, .. } => {
                adapter::prepare(&args.out)?;
                quantization = model.measure(&data, console)?;
                if let Some(report) = &quantization {
                    console.note(report);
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
                    adapter::save(model, &args.out, saving.clone())?;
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
            return Err(rescue(&model, &args.out, holds_another_run, saving, &fault));
        }
        outcome => outcome?,
    };
    let saved = adapter::save(&model, &args.out, saving)?;
    console.note(&saved);
    let mut report = report(&summary, &args.out, plan.count().trainable);
    report.json["saved"] = inspect::summary(&saved);
    calibration.into_iter().for_each(|figures| report.json["calibration"] = figures);
    if let Some(quantization) = &quantization {
        report.json["quantization"] = quantize::summary(quantization);
    }
    Ok(report)
}

/// Saves what a diverged run left. It does not take the place of an earlier run's adapter.
fn rescue(
    model: &impl Task,
    out: &Path,
    holds_another_run: bool,
    saving: SaveOptions,
    fault: &Error,
) -> Error {
    let folder = if holds_another_run { out.join("last-good") } else { out.into() };
    let saved = match adapter::save(model, &folder, saving) {
        Ok(_) => format!(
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
        if let Some((accuracy, score)) = after.accuracy.zip(after.macro_f1) {
            text += &format!(", and the accuracy is {:.1}%", 100.0 * accuracy);
            json["eval_accuracy"] = accuracy.into();
            json["eval_macro_f1"] = score.into();
        }
    }
    Report { text: format!("{text}. The adapter is in {out}"), json }
}
