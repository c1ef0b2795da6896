//! `candle-tune train`

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use candle_tune::adapter::{self, Embeddings, SaveOptions};
use candle_tune::prompt::PromptFormat;
use candle_tune::train::{Event, RunFolder, Step, Summary, Trainer};
use candle_tune::{CausalLm, Classifier, Error, ErrorKind, LoadOptions, Result, lora};
use clap::ValueEnum;
use serde_json::{Value, json};

use crate::args::{Base, LabelArgs, ModelArgs, with};
use crate::console::counted;
use crate::data::{Counts, Reader, TrainingData};
use crate::data_args::{DataArgs, MixArgs};
use crate::init_args::InitArgs;
use crate::run_files::{self, Outcome, samples};
use crate::settings::{self, Settings};
use crate::task::{Task, TaskName};
use crate::train_args::{LoraArgs, RunArgs};
use crate::{Console, Report, eval, inspect, preview, quantize, signals};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
#[command(group = clap::ArgGroup::new("evaluation").args(["eval_data", "eval_split"]))]
pub struct Args {
    /// A TOML file with flags for keys, such as `rank = 16`; flags take precedence
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
    /// What the model learns [default: what the adapter or the model is for]
    #[arg(long)]
    task: Option<TaskName>,
    #[command(flatten)]
    labels: LabelArgs,
    #[command(flatten)]
    data: DataArgs,
    #[command(flatten)]
    mix: MixArgs,
    /// Files like --data, to measure on before and after
    #[arg(long, value_name = "FILE", num_args = 1..)]
    eval_data: Vec<PathBuf>,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    lora: LoraArgs,
    #[command(flatten)]
    start: InitArgs,
    #[command(flatten)]
    run: RunArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
struct OutputArgs {
    /// The folder for the adapter, its checkpoints and the report
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Go on from the newest checkpoint in --out, if there is one; without --data, with that run's settings
    #[arg(long, conflicts_with = "overwrite")]
    resume: bool,
    /// Replace an adapter or a run that is already in --out
    #[arg(long)]
    overwrite: bool,
    /// Write a checkpoint after every so many steps [default: every ten minutes]
    #[arg(long, value_name = "STEPS")]
    save_every: Option<NonZeroUsize>,
    /// How many checkpoints to keep
    #[arg(long, value_name = "N", default_value = "2")]
    keep_checkpoints: NonZeroUsize,
    /// When the adapter holds the token embedding and the head
    #[arg(long, value_name = "POLICY", default_value = "auto")]
    save_embeddings: Policy,
    /// How many examples report.html shows the answers to, before and after
    #[arg(long, value_name = "N", default_value_t = 2)]
    samples: usize,
    /// Print every layer that gets an adapter, and CorDA's figures for each
    #[arg(long, conflicts_with = "adapter")]
    show_plan: bool,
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

impl OutputArgs {
    fn folder(&self, console: &Console) -> Result<RunFolder> {
        let folder = match (self.resume, self.overwrite) {
            (true, _) => RunFolder::resume(&self.out),
            (_, true) => RunFolder::overwrite(&self.out),
            _ => RunFolder::create(&self.out),
        }?;
        folder.warnings().iter().for_each(|warning| console.warn(warning));
        if self.resume && folder.step().is_none() {
            console.note(format_args!(
                "{} has no checkpoint, so the run starts afresh",
                self.out.display()
            ));
        }
        Ok(with(folder, self.save_every, RunFolder::save_every).keep(self.keep_checkpoints))
    }

    fn saving(&self, format: Option<PromptFormat>) -> SaveOptions {
        with(SaveOptions::new(), format, SaveOptions::prompt_format).embeddings(
            match self.save_embeddings {
                Policy::Auto => Embeddings::Auto,
                Policy::Targeted => Embeddings::Targeted,
                Policy::Always => Embeddings::Always,
                Policy::Never => Embeddings::Never,
            },
        )
    }
}

pub fn run(args: &Args, settings: Settings, console: &Console) -> Result<Report> {
    let trainer = Trainer::new(args.run.config()?).stop_on(signals::stop_flag());
    let folder = args.output.folder(console)?;
    let base = args.model.open(console)?;
    match base.task(args.task) {
        TaskName::CausalLm => {
            Job::<CausalLm>::new(args, &base, &folder, settings, console)?.run(trainer, folder)
        }
        TaskName::Classify => {
            Job::<Classifier>::new(args, &base, &folder, settings, console)?.run(trainer, folder)
        }
    }
}

/// A run whose data is read and whose model is loaded.
struct Job<'a, T: Task> {
    args: &'a Args,
    console: &'a Console,
    settings: Settings,
    reader: Reader,
    data: TrainingData<T>,
    format: Option<PromptFormat>,
    model: T,
    trainable: usize,
    /// CorDA's figures.
    calibration: Option<Value>,
}

impl<'a, T: Task> Job<'a, T> {
    fn new(
        args: &'a Args,
        base: &Base<'_>,
        folder: &RunFolder,
        mut settings: Settings,
        console: &'a Console,
    ) -> Result<Self> {
        let (init, seed, is_resumed) = (args.start.init()?, args.run.seed, folder.step().is_some());
        let date =
            is_resumed.then(|| settings::left_in(&args.output.out, "template-date")).flatten();
        let tokenizer = args.lora.extend(base.tokenizer()?)?;
        let reader = args.data.columns.reader(
            &base.checkpoint,
            tokenizer,
            base.prompt_format(),
            date.as_deref(),
            console,
        )?;
        let mut data = reader.read_mixed::<T>(&args.data.data, &args.mix, seed, console)?;
        if !args.eval_data.is_empty() {
            data.held_out = Some(reader.read_all::<T>(&args.eval_data, console)?);
        }
        let calibration_data =
            if is_resumed { None } else { args.start.read::<T>(&reader, console)? };
        let format = data.examples.prompt_format().or(base.prompt_format()).cloned();

        let from_data = args.model.adapter.is_none() && args.labels.labels()?.is_none();
        let options =
            with(LoadOptions::new().seed(seed), args.run.model_dropout, LoadOptions::model_dropout);
        let options = with(
            options,
            data.labels.take().filter(|_| from_data).transpose()?,
            LoadOptions::labels,
        );
        let (mut model, loaded) = base.load::<T>(&args.labels, options, console)?;
        if let Some(labels) = model.labels().filter(|_| loaded.is_none()) {
            base.explain_head(labels, model.is_trained(), console);
        }
        let config = args.lora.config(&reader.tokenizer, seed).init(init);
        let plan = loaded.clone().map_or_else(|| lora::plan(&model, &config), Ok)?;
        adapter::forecast(&plan, &args.output.saving(None))?;
        let mut calibration = None;
        if loaded.is_none() && !is_resumed {
            let data = (calibration_data.as_deref().unwrap_or(&data.examples), args.run.batch_size);
            calibration =
                args.start.inject(&mut model, &config, data, args.output.show_plan, console)?;
        }
        console.note(if args.output.show_plan {
            plan.to_string()
        } else {
            plan.count().to_string()
        });

        T::NAME
            .to_possible_value()
            .iter()
            .for_each(|task| settings.resolve("task", task.get_name()));
        settings
            .resolve("max-length", reader.tokenizer.length_limit().min(i64::MAX as usize) as i64);
        if let Some(date) = format.as_ref().and_then(|format| format.chat_template()?.date()) {
            settings.resolve("template-date", date);
        }
        if loaded.is_none() {
            settings.resolve("alpha", args.lora.alpha());
        }
        Ok(Self {
            args,
            console,
            settings,
            reader,
            data,
            format,
            model,
            trainable: plan.count().trainable,
            calibration,
        })
    }

    fn run(mut self, mut trainer: Trainer, folder: RunFolder) -> Result<Report> {
        let Self { args, console, .. } = self;
        let (out, saving) = (&args.output.out, args.output.saving(self.format.clone()));
        let mut folder = self
            .settings
            .pins()
            .fold(folder, |folder, (flag, value)| folder.pin(flag, value))
            .saving(saving.clone());
        let (data, held_out) = (&self.data.examples, self.data.held_out.as_deref());
        let (was_finished, is_resumed, format) =
            (folder.is_finished(), folder.step().is_some(), self.format.unwrap_or_default());
        // A model without a tokenizer, which trains on token ids, has no answers to show.
        let sample = |model: &T, count| -> Vec<_> {
            let examples = preview::spread(held_out.unwrap_or(data), count);
            examples
                .map_while(|(_, example)| {
                    model.sample(example, &self.reader.tokenizer, &format).ok()
                })
                .collect()
        };

        let mut holds_another_run = adapter::exists(out) && folder.step().unwrap_or(0) == 0;
        let (mut total, mut quantization) = (0, None);
        let outcome = trainer.fit_in(&mut folder, &mut self.model, data, held_out, |event, model| {
            match event {
                Event::Started { steps, done, .. } => {
                    run_files::write(&out.join(settings::RESOLVED), &self.settings.to_toml())?;
                    if is_resumed {
                        console.note(format_args!("resuming after step {done} of {steps}"));
                    } else {
                        let _ = fs::remove_file(out.join(run_files::PAGE));
                        quantization = model.measure(data, console)?;
                        samples::keep(&sample(model, args.output.samples), out)?;
                    }
                    if let Some(report) = &quantization {
                        console.note(report);
                        quantize::warn(report, console);
                    }
                    total = steps;
                    signals::catch()?;
                    console.progress("training", done as u64, steps as u64, format!("step {done}/{steps}"));
                }
                Event::Stepped(Step { step, loss, grad_norm, learning_rate, .. }) => {
                    let detail = format!("step {step}/{total}, loss {loss:.4}, grad norm {grad_norm:.2}, lr {learning_rate:.1e}");
                    console.progress("training", step as u64, total as u64, detail);
                }
                Event::Evaluating { done, examples, .. } => console.evaluating(done, examples),
                Event::Evaluated { step, evaluation, .. } => {
                    console.note(format_args!("step {step}: evaluation {}", eval::describe(&evaluation)))
                }
                Event::Saved { step, .. } => holds_another_run &= step == 0,
                _ => {}
            }
            Ok(())
        });
        let summary = outcome.map_err(|fault| match fault.kind() {
            ErrorKind::NonFinite => rescue(&self.model, out, holds_another_run, saving, &fault),
            ErrorKind::Interrupted => Error::new(
                fault.kind(),
                format!(
                    "{fault}, and is saved. To go on: candle-tune train --resume --out {}",
                    out.display()
                ),
            ),
            _ => fault,
        })?;

        let (saved, counts, is_hurried) =
            (adapter::inspect(out)?, Counts::of::<T>(data), signals::release());
        console.note(if was_finished {
            "the run had finished already".into()
        } else {
            saved.to_string()
        });
        if !out.join(run_files::PAGE).exists() {
            let before = samples::kept(out);
            let after = sample(&self.model, if is_hurried { 0 } else { before.len() });
            let outcome = Outcome {
                task: T::NAME,
                base_model: adapter::Info::read(out)?.base_model,
                labels: self.model.labels().map(|labels| labels.len()),
                form: data.form(),
                counts: &counts,
                trainable: self.trainable,
                settings: &self.settings,
                summary: &summary,
                samples: before.into_iter().zip(after).collect(),
                samples_are_held_out: held_out.is_some(),
            };
            outcome.write(out, &folder, console)?;
        }
        let mut report = report(&summary, out, self.trainable);
        (report.json["saved"], report.json["data"]) = (inspect::summary(&saved), counts.json());
        self.calibration.into_iter().for_each(|figures| report.json["calibration"] = figures);
        quantization
            .iter()
            .for_each(|figures| report.json["quantization"] = quantize::summary(figures));
        Ok(report)
    }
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
    if let Some(best) = summary.best_step {
        text += &format!(
            "{} and kept step {best}",
            if summary.stopped_early { ", stopped early," } else { "" }
        );
        (json["best_step"], json["stopped_early"]) = (best.into(), summary.stopped_early.into());
    }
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
    Report { text: format!("{text}. The adapter and {} are in {out}", run_files::PAGE), json }
}
