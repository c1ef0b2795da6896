//! `candle-tune train`

use std::fs;
use std::path::{Path, PathBuf};

use candle_tune::prompt::PromptFormat;
use candle_tune::train::{Cluster, Event, FitOptions, RunFolder, Summary, Trainer};
use candle_tune::{CausalLm, Classifier, ErrorKind, LoadOptions, Result, adapter, lora, quant};
use clap::ValueEnum;
use serde_json::{Value, json};

use crate::args::{Base, LabelArgs, ModelArgs, with};
use crate::console::counted;
use crate::data::{Counts, Reader, TrainingData};
use crate::data_args::{DataArgs, MixArgs};
use crate::init_args::InitArgs;
use crate::memory::{self, MemoryArgs};
use crate::output_args::{OutputArgs, cannot_resume, how_to_go_on, rescue};
use crate::ranks::RankArgs;
use crate::run_files::samples::{Sample, Samples};
use crate::run_files::{self, Outcome};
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
    #[command(flatten)]
    memory: MemoryArgs,
    #[command(flatten)]
    pub ranks: RankArgs,
}

pub fn run(
    args: &Args,
    settings: Settings,
    cluster: &Cluster,
    console: &Console,
) -> Result<Report> {
    args.lora.without_tokens().validate()?;
    // The job sees to untrained tokens itself, so that its plan shows them.
    let trainer = Trainer::new(args.run.config()?.freeze_tokens(true))
        .stop_on(signals::stop_flag())
        .across(cluster);
    let folder = cluster.folder(|| args.output.folder(console))?;
    let (ranks, step_size) = (cluster.size(), args.run.step_size());
    if step_size < ranks {
        console.warn(format_args!(
            "--batch-size is that of all {ranks} ranks together, so some will be idle"
        ));
    } else if ranks > 1 {
        console.note(format_args!("{ranks} ranks share each step of {step_size} examples"));
    }
    let base = args.model.open(console)?;
    match base.task(args.task) {
        TaskName::CausalLm => {
            Job::<CausalLm>::new(args, &base, &folder, settings, cluster, console)
                .and_then(|(job, model)| job.run(model, trainer, folder))
        }
        TaskName::Classify => {
            Job::<Classifier>::new(args, &base, &folder, settings, cluster, console)
                .and_then(|(job, model)| job.run(model, trainer, folder))
        }
    }
}

/// A run whose data is read. The trainer borrows the model, which therefore lies beside this.
struct Job<'a, T: Task> {
    args: &'a Args,
    console: &'a Console,
    settings: Settings,
    reader: Reader,
    data: TrainingData<T>,
    format: Option<PromptFormat>,
    /// Of the peak memory of the CPU's fused kernels, in bytes.
    estimate: Option<usize>,
    /// Whether this is the rank that writes files.
    is_first: bool,
    /// CorDA's figures.
    calibration: Option<Value>,
}

impl<'a, T: Task> Job<'a, T> {
    fn new(
        args: &'a Args,
        base: &Base<'_>,
        folder: &RunFolder,
        mut settings: Settings,
        cluster: &Cluster,
        console: &'a Console,
    ) -> Result<(Self, T)> {
        let (init, seed, is_resumed) = (args.start.init()?, args.run.seed, folder.step().is_some());
        if is_resumed {
            settings.resume(&args.output.out);
        }
        let date = settings::left_in(&args.output.out, "template-date").filter(|_| is_resumed);
        let tokenizer = args.lora.extend(base.tokenizer()?)?;
        let reader = args.data.columns.reader(
            &base.checkpoint,
            tokenizer,
            base.prompt_format(),
            date.as_ref().and_then(toml::Value::as_str),
            console,
        )?;
        let reader = reader
            .for_training(base, args.task)
            .labelled(base, args.labels.labels()?)
            .under(&settings);
        let read = || {
            let mut data = reader.read_mixed::<T>(&args.data.data, &args.mix, seed, console)?;
            if !args.eval_data.is_empty() {
                data.held_out = Some(reader.read_all::<T>(&args.eval_data, console)?);
            }
            Ok(data)
        };
        let is_of_an_earlier_release = is_resumed && settings.are_of_version_1();
        let mut data = read().map_err(|fault| {
            if is_of_an_earlier_release { cannot_resume(&fault, folder) } else { fault }
        })?;
        let calibration_data =
            if is_resumed { None } else { args.start.read::<T>(&reader, console)? };
        let format = data.examples.prompt_format().or(base.prompt_format()).cloned();

        let from_data = base.adapter.is_none() && args.labels.labels()?.is_none();
        let options =
            with(LoadOptions::new().seed(seed), args.run.model_dropout, LoadOptions::model_dropout);
        let saved = folder.saved().and_then(|saved| adapter::inspect(saved).ok()?.labels);
        let labels = saved.map(Ok).or(data.labels.take()).filter(|_| from_data).transpose()?;
        let options = with(options, labels, LoadOptions::labels);
        let weights = memory::Weights::of(&base.checkpoint, base.quantization()?)?;
        args.memory.check_weights(weights)?;
        let (mut model, loaded) = base.load::<T>(&args.labels, options, console)?;
        if let Some(labels) = model.labels().filter(|_| loaded.is_none()) {
            let is_settled = !from_data || is_resumed || settings.are_of_version_1();
            base.explain_head(labels, model.is_trained(), is_settled, console)?;
        }
        let config = args.lora.config(&reader.tokenizer).seed(seed).init(init);
        let mut plan = loaded.clone().map_or_else(|| lora::plan(&model, &config), Ok)?;
        adapter::forecast(&plan, &args.output.saving(None))?;
        let own_batch = args.run.batch_size.div_ceil(cluster.size());
        let run = memory::Run {
            weights,
            config: args.run.config()?.batch_size(own_batch),
            ranks: [cluster.size(), cluster.local_size()],
            step_size: args.run.step_size(),
            plan: &plan,
            lengths: [&*data.examples, data.held_out.as_deref().unwrap_or_default()]
                .map(|examples| examples.iter().map(|example| T::ids(example).len()).collect()),
            is_loaded: loaded.is_some(),
        };
        let (estimate, needs) =
            base.backend.is_fused().then(|| args.memory.check_run(&run)).transpose()?.unzip();
        let mut calibration = None;
        if loaded.is_none() && !is_resumed {
            let data = (calibration_data.as_deref().unwrap_or(&data.examples), args.run.batch_size);
            calibration =
                args.start.inject(&mut model, &config, data, args.output.show_plan, console)?;
        }
        if !args.run.freeze_tokens
            && !settings.are_of_version_1()
            && (loaded.is_some() || !is_resumed)
        {
            plan = train_tokens(&mut model, &data.examples, &reader, console)?.unwrap_or(plan);
            adapter::forecast(&plan, &args.output.saving(None))?;
        }
        console.note(if args.output.show_plan {
            plan.to_string()
        } else {
            plan.count().to_string()
        });
        needs.into_iter().for_each(|needs| console.note(needs));

        T::NAME
            .to_possible_value()
            .iter()
            .for_each(|task| settings.resolve("task", task.get_name()));
        if T::NAME == TaskName::Classify || settings.are_of_version_1() {
            settings
                .resolve("max-length", reader.tokenizer.max_length().min(i64::MAX as usize) as i64);
        }
        if let Some(date) = format.as_ref().and_then(|format| format.chat_template()?.date()) {
            settings.resolve("template-date", date);
        }
        if loaded.is_none() {
            settings.resolve("alpha", args.lora.alpha());
        }
        Ok((
            Self {
                args,
                console,
                settings,
                reader,
                data,
                format,
                estimate,
                is_first: cluster.rank() == 0,
                calibration,
            },
            model,
        ))
    }

    fn run(self, mut model: T, mut trainer: Trainer, folder: RunFolder) -> Result<Report> {
        let (console, out) = (self.console, &self.args.output.out);
        let saving = self.args.output.saving(self.format.clone());
        let pinned =
            self.settings.pins().fold(folder, |folder, (flag, value)| folder.pin(flag, value));
        let mut folder = pinned.save_options(saving.clone());
        let (data, held_out) = (&self.data.examples, self.data.held_out.as_deref());
        let (was_finished, resumed_at) = (folder.is_finished(), folder.step());
        let options = with(FitOptions::new().folder(&mut folder), held_out, FitOptions::eval_data);

        if !self.is_first {
            let on_event = |event, _: &T| {
                if matches!(event, Event::Started { .. }) { signals::catch() } else { Ok(()) }
            };
            let summary = trainer.fit_with(&mut model, data, options.on_event(on_event))?;
            return Ok(report(&summary, out, lora::count(&model)?.trainable));
        }
        let mut holds_another_run = adapter::exists(out) && resumed_at.unwrap_or(0) == 0;
        let (mut total, mut quantization) = (0, None);
        let is_wanted = self.settings.iter().any(|(key, _)| key == "samples");
        let mut samples = Samples::new(self.args.output.samples, is_wanted, out);
        let on_event = |event, model: &T| {
            match event {
                Event::Started { steps, .. } => {
                    (total, quantization) =
                        (steps, self.start(model, &mut samples, resumed_at, steps)?)
                }
                Event::Stepped(step) => console.stepped(&step, total),
                Event::Evaluating { done, total, .. } => console.evaluating(done, total),
                Event::Evaluated { step, evaluation, .. } => {
                    let figures = eval::describe(&evaluation);
                    console.note(format_args!("step {step}: evaluation {figures}"));
                }
                Event::Saved { step, .. } => holds_another_run &= step == 0,
                _ => {}
            }
            Ok(())
        };
        let outcome = trainer.fit_with(&mut model, data, options.on_event(on_event));
        let summary = outcome.map_err(|fault| match fault.kind() {
            ErrorKind::NonFinite => rescue(&model, out, holds_another_run, saving, &fault),
            ErrorKind::Interrupted => how_to_go_on(&fault, out),
            _ => fault,
        })?;

        let (saved, is_hurried) = (adapter::inspect(out)?.contents, signals::release());
        console.note(if was_finished {
            "the run had finished already".into()
        } else {
            saved.to_string()
        });
        if !out.join(run_files::PAGE).exists() {
            let after = self.sample(&model, if is_hurried { 0 } else { samples.count() });
            self.describe(&model, &folder, &summary, samples.finish(after, console))?;
        }
        if let Some((before, after)) =
            summary.losses().filter(|_| summary.got_worse() == Some(true))
        {
            let examples = if held_out.is_some() {
                "the evaluation data"
            } else {
                "its first step's examples"
            };
            console.warn(format_args!(
                "the run ended worse than it began: the loss on {examples} rose from {before:.4} to {after:.4}; try a lower --lr or fewer steps"
            ));
        }
        let mut report = report(&summary, out, lora::count(&model)?.trainable);
        report.json["estimated_peak_mib"] =
            self.estimate.map(|bytes| bytes as f64 / f64::from(1 << 20)).into();
        report.json["peak_rss_mib"] = memory::peak_rss_mib().into();
        report.json["saved"] = inspect::summary(&saved);
        report.json["data"] = Counts::of::<T>(data).json();
        if let Some(figures) = self.calibration {
            report.json["calibration"] = figures;
        }
        if let Some(figures) = &quantization {
            report.json["quantization"] = quantize::summary(figures);
        }
        Ok(report)
    }

    /// What is done once the run has passed its checks. Returns what quantization costs.
    fn start(
        &self,
        model: &T,
        samples: &mut Samples,
        resumed_at: Option<usize>,
        steps: usize,
    ) -> Result<Option<quant::Report>> {
        let (console, out) = (self.console, &self.args.output.out);
        run_files::write(&out.join(settings::RESOLVED), &self.settings.to_toml())?;
        let (before, quantization) = if let Some(done) = resumed_at {
            console.note(format_args!("resuming after step {done} of {steps}"));
            (None, None)
        } else {
            let _ = fs::remove_file(out.join(run_files::PAGE));
            (
                Some(self.sample(model, samples.count())),
                model.measure(&self.data.examples, console)?,
            )
        };
        samples.start(before)?;
        if let Some(report) = &quantization {
            console.note(report);
            quantize::warn(report, console);
        }
        signals::catch()?;
        let done = resumed_at.unwrap_or(0);
        console.progress("training", done as u64, steps as u64, format!("step {done}/{steps}"));
        Ok(quantization)
    }

    /// A model without a tokenizer, which trains on token ids, has no answers to show.
    fn sample(&self, model: &T, count: usize) -> Vec<Sample> {
        let data = self.data.held_out.as_ref().unwrap_or(&self.data.examples);
        let format = self.format.clone().unwrap_or_default();
        let answer = |(_, example)| model.sample(example, &self.reader.tokenizer, &format).ok();
        preview::spread(data, count).map_while(answer).collect()
    }

    /// Writes the model card and the report.
    fn describe(
        &self,
        model: &T,
        folder: &RunFolder,
        summary: &Summary,
        samples: Vec<(Sample, Sample)>,
    ) -> Result<()> {
        let out = &self.args.output.out;
        let outcome = Outcome {
            task: T::NAME,
            adapter: adapter::inspect(out)?,
            form: self.data.examples.form(),
            counts: &Counts::of::<T>(&self.data.examples),
            trainable: lora::count(model)?.trainable,
            settings: &self.settings,
            summary,
            samples,
            samples_are_held_out: self.data.held_out.is_some(),
        };
        outcome.write(out, folder, self.console)
    }
}

/// Makes the tokens of the chat template trainable that the model has never learned, if there are any.
fn train_tokens<T: Task>(
    model: &mut T,
    data: &[T::Example],
    reader: &Reader,
    console: &Console,
) -> Result<Option<lora::Plan>> {
    let ids = model.untrained_tokens(data)?;
    if ids.is_empty() {
        return Ok(None);
    }
    let names: Vec<_> =
        ids.iter().map(|&id| preview::spelled(&[id], 0, &reader.tokenizer)).collect();
    console.note(format_args!(
        "the model has not learned the chat template's {}, so their rows are trained too (--freeze-tokens leaves them)",
        names.join(", ")
    ));
    lora::train_tokens(model, &ids).map(Some)
}

fn report(summary: &Summary, out: &Path, trainable: usize) -> Report {
    let (steps, seconds, out) =
        (summary.steps, summary.duration.as_secs_f64(), out.display().to_string());
    let mut text = format!("Trained {} in {seconds:.1} s", counted(steps, "step"));
    let mut json = json!({ "steps": steps, "train_seconds": seconds, "train_loss": summary.loss, "trainable": trainable, "out": out });
    json["got_worse"] = summary.got_worse().into();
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
