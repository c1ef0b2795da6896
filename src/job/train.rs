//! A run from its settings to its files: data, model, memory check, adapter, training, report.

use std::fmt::Display;
use std::fs;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::builder::{Event, Job, note, warning, with};
use super::convert;
use super::data::{Counts, Reader, TrainingData};
use super::defaults::{self, settle};
use super::file::{RESOLVED, left_in};
use super::memory::{Estimate, GIB, Needs, Weights};
use super::objectives::Spread;
use super::report::{self, PAGE, Report, SCORES};
use super::samples::{Sample, spelled, spread};
use super::scoring;
use super::settings::Settings;
use super::sources::Sources;
use super::task::{Base, Learner, for_task};
use super::values::Task;
use crate::adapter::{self, SaveOptions};
use crate::corda::{self, Calibration};
use crate::data::ReadOptions;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::lora::{self, Init, LoraConfig, Plan};
use crate::prompt::PromptFormat;
use crate::score::Comparison;
use crate::train::{self, FitOptions, RunFolder, Summary, TrainConfig, Trainer};
use crate::{Backend, LoadOptions, Tokenizer, quant};

/// Where the answers from before training wait for the end of a run, which may be resumed.
const SAMPLES: &str = "checkpoints/samples.json";
/// The training prompts on which GRPO is evaluated, if none are held out.
const WATCHED: usize = 64;

/// What [`Job::train`] has done.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The steps, and the losses before and after.
    pub summary: Summary,
    /// The number of values that were trained.
    pub trainable: usize,
    /// The size of the training data.
    pub data: Counts,
    /// What the adapter's file holds. Only rank 0 saves one.
    pub saved: Option<adapter::Report>,
    /// The bytes of memory that the run was estimated to need, on the CPU or on its CUDA device.
    pub estimated_peak: Option<usize>,
    /// The most bytes that tensors have held on a CUDA device.
    pub gpu_peak: Option<usize>,
    /// CorDA's figures and the time that it took, if this call calibrated.
    pub calibration: Option<(corda::Report, Duration)>,
    /// What quantization costs, if this call began a language model's run on a quantized base.
    pub quantization: Option<quant::Report>,
    /// How well the base and the adapter answer some held-out rows, if any were scored.
    pub scores: Option<Comparison>,
}

impl Job {
    /// Does all that `candle-tune train` does, and leaves the same files in [`out`](Self::out).
    pub fn train(&self) -> Result<Outcome> {
        self.cluster.together(|| {
            let settings = self.settings()?;
            let out =
                settings.out.as_ref().ok_or_else(|| error!(Config, "a run needs `.out(..)`"))?;
            settings.check_configs()?;
            let folder = self.cluster.folder(|| folder(&settings, out))?;
            let mut job = settings.job.clone();
            // A resumed run keeps the defaults that it began with, however its settings are given.
            let version = left_in(out, "version").and_then(|version| version.as_integer());
            if let Some(version) = version.filter(|_| folder.step().is_some()) {
                job.take_defaults_of(version);
            }
            let (backend, sources) = (job.backend()?, &job.sources()?);
            sources.checkpoint.check_architecture()?;
            sources.settings.check_objective(sources.task())?;
            let tokenizer = &sources.tokenizer()?;
            for_task!(sources.task(), T => {
                Run::<T>::new(sources, tokenizer, out, &folder)?.run(&backend, folder)
            })
        })
    }
}

fn folder(settings: &Settings, out: &Path) -> Result<RunFolder> {
    let folder = match (settings.resume, settings.overwrite) {
        (true, _) => RunFolder::resume(out),
        (_, true) => RunFolder::overwrite(out),
        _ => RunFolder::create(out),
    }?;
    let (job, is_ours) = (&settings.job, settings.overwrite || out.join(RESOLVED).exists());
    for path in [PAGE, SCORES].map(|name| out.join(name)) {
        let advice = "move it, or replace it (`.overwrite(..)`)";
        ensure!(
            is_ours || !path.exists(),
            Config,
            "{} is not from a run here; {advice}",
            path.display()
        );
    }
    for warning in folder.warnings() {
        warning!(job, "{warning}");
    }
    if settings.resume && folder.step().is_none() {
        note!(job, "{} has no whole checkpoint, so the run starts afresh", out.display());
    }
    let folder = with(folder, settings.save_every, RunFolder::save_every);
    Ok(folder.keep_checkpoints(settings.keep_checkpoints))
}

/// A run whose data is read. The trainer borrows the model, which therefore lies beside this.
struct Run<'a, T: Learner> {
    sources: &'a Sources,
    /// With what the run has chosen.
    settings: Settings,
    /// With the values that the model and the data have settled.
    job: Job,
    out: &'a Path,
    resumed_at: Option<usize>,
    reader: Reader<'a>,
    data: TrainingData<T>,
    format: Option<PromptFormat>,
    estimate: Option<Estimate>,
    calibration: Option<(corda::Report, Duration)>,
}

impl<'a, T: Learner> Run<'a, T> {
    fn new(
        sources: &'a Sources,
        tokenizer: &'a Tokenizer,
        out: &'a Path,
        folder: &RunFolder,
    ) -> Result<Self> {
        let (settings, resumed_at) = (&sources.settings, folder.step());
        let date = left_in(out, "template-date").filter(|_| resumed_at.is_some());
        let reader = Reader::new(sources, tokenizer, date.as_ref().and_then(toml::Value::as_str))?
            .for_training();
        let data = reader.read_mixed::<T>(|parts| defaults::split::<T>(settings, parts));
        let data = data.and_then(|mut data| {
            if !settings.eval_data.is_empty() {
                // These rows get the training rows' system message and tools, as in a later `eval`.
                let format =
                    data.examples.prompt_format().filter(|_| settings.job.chooses(T::TASK));
                let format = format.filter(|format| format.remembered().is_some()).cloned();
                let mut reader = reader.clone();
                reader.options = with(reader.options, format, ReadOptions::prompt_format);
                data.held_out = Some(reader.read_all::<T>(&settings.eval_data)?);
            }
            Ok(data)
        });
        let data = data.map_err(|fault| match folder.saved().filter(|_| settings.job.is_version_1) {
            Some(saved) => fault.followed_by(format_args!(
                ". An earlier release began this run, and read its data less strictly (see CHANGELOG.md). \
                 If the mended data has other tokens, go on in a new run: `.adapter(\"{}\")`, with another `.out(..)`",
                saved.display()
            )),
            None => fault,
        })?;
        let format = data.examples.prompt_format().or(sources.prompt_format.as_ref()).cloned();

        let held_out = data.held_out.as_ref();
        let settings = defaults::choose::<T>(sources, &data.examples, held_out, data.split)?;
        let mut job = settings.job.clone().task(T::TASK);
        let (ranks, step_size) = (job.cluster.size(), settings.step_size());
        if step_size < ranks {
            warning!(
                job,
                "`.batch_size(..)` is that of all {ranks} ranks together, so some will be idle"
            );
        } else if ranks > 1 {
            note!(job, "{ranks} ranks share each step of {step_size} examples");
        }
        if T::TASK == Task::Classify || job.is_version_1 {
            settle(&mut job, "max_length", Some(tokenizer.max_length().min(i64::MAX as usize)));
        }
        let date = format.as_ref().and_then(|format| format.chat_template()?.date());
        settle(&mut job, "template_date", date.map(|date| date.to_string()));
        settle(&mut job, "alpha", sources.adapter.is_none().then_some(2.0 * settings.rank as f64));
        Ok(Self {
            sources,
            settings,
            job,
            out,
            resumed_at,
            reader,
            data,
            format,
            estimate: None,
            calibration: None,
        })
    }

    /// The model with its adapter. A resumed run gets the adapter from its folder later. `training`
    /// is changed if it would not fit into memory.
    fn model(
        &mut self,
        backend: &Backend,
        folder: &RunFolder,
        training: &mut TrainConfig,
    ) -> Result<T> {
        let (sources, settings, job) = (self.sources, &self.settings, &self.settings.job);
        let is_resumed = self.resumed_at.is_some();
        let own_data = settings.calibration_data.as_ref().filter(|_| !is_resumed);
        let own_data = own_data.map(|path| self.reader.read_other::<T>(path)).transpose()?;
        if settings.init == Init::CordaKpm && own_data.is_none() && !is_resumed {
            warning!(
                job,
                "corda-kpm protects what the model does on its calibration data, which is now the training data; give `.calibration_data(..)`"
            );
        }
        let from_data = sources.adapter.is_none() && settings.labels.is_empty();
        let saved = folder.saved().and_then(|saved| adapter::inspect(saved).ok()?.labels);
        let labels = saved.map(Ok).or(self.data.labels.take()).filter(|_| from_data).transpose()?;
        let options = with(LoadOptions::new().seed(settings.seed), labels, LoadOptions::labels);
        let weights = Weights::of(&sources.checkpoint, sources.quantization()?, backend)?
            .check(settings, backend)?;
        let (model, loaded) = sources.load::<T::Base>(options, backend)?;
        let is_new = loaded.is_none();
        if let Some(classifier) = model.classifier().filter(|_| is_new) {
            sources.explain_head(classifier, !from_data || is_resumed || job.is_version_1)?;
        }
        // Before a new adapter, so that a resumed run has the same reference.
        let mut model = T::of(model, settings, self.reader.tokenizer)?;

        let extended = (!settings.add_tokens.is_empty()).then_some(self.reader.tokenizer);
        let config = with(settings.lora_config()?, extended, LoraConfig::added_tokens);
        let mut plan = loaded.map_or_else(|| lora::plan(&model, &config), Ok)?;
        let saving = SaveOptions::new().embeddings(settings.save_embeddings);
        adapter::forecast(&plan, &saving)?;
        let TrainingData { examples, held_out, .. } = &self.data;
        let lengths = [&**examples, held_out.as_deref().unwrap_or_default()]
            .map(|examples| examples.iter().map(|example| model.rows(example, settings)).collect());
        // The size of micro-batches decides the rounding, so a resumed run keeps to it if it can.
        let earlier = left_in(self.out, "micro-batch-tokens").filter(|_| is_resumed);
        let earlier: Option<usize> = earlier.and_then(|tokens| tokens.try_into().ok());
        let earlier = job.cluster.exchange("resuming", earlier)?[0];
        training.micro_batch_tokens = training.micro_batch_tokens.or(earlier);
        let cache_bytes = model.cache_bytes(examples, settings);
        let needs =
            Needs { settings, backend, is_resumed, weights, plan: &plan, lengths, cache_bytes };
        self.estimate = needs.fit(training)?;
        self.job.put("micro_batch_tokens", training.micro_batch_tokens);
        if is_new && !is_resumed {
            self.calibration =
                self.inject(&mut model, &config, own_data.as_ref().unwrap_or(examples))?;
        }
        if !settings.freeze_tokens && !job.is_version_1 && (!is_new || !is_resumed) {
            plan = self.train_tokens(&mut model)?.unwrap_or(plan);
            adapter::forecast(&plan, &saving)?;
        }
        let shown = if settings.show_plan { plan.to_string() } else { plan.count().to_string() };
        note!(job, "{shown}");
        if let Some(estimate) = self.estimate {
            note!(job, "{estimate}");
        }
        Ok(model)
    }

    /// Gives the model its new adapter. Returns CorDA's figures.
    fn inject(
        &self,
        model: &mut T,
        config: &LoraConfig,
        data: &[T::Example],
    ) -> Result<Option<(corda::Report, Duration)>> {
        let (settings, job, started) = (&self.settings, self.job.clone(), Instant::now());
        if !settings.init.needs_data() {
            if !matches!(settings.init, Init::Default | Init::Gaussian) {
                note!(job, "decomposing the weights");
            }
            return lora::inject(model, config).map(|_| None);
        }
        let memory = settings.calibration_memory.map(|size| (size * GIB) as usize);
        let mut calibration = Calibration::new().batch_size(settings.batch_size);
        calibration =
            calibration.on_progress(move |progress| job.send(Event::Calibrating(progress)));
        calibration = with(calibration, settings.calibration_tokens, Calibration::tokens);
        let report =
            corda::inject(model, config, data, with(calibration, memory, Calibration::memory))?;
        let shown = if settings.show_plan { format!("{report:#}") } else { report.to_string() };
        note!(self.job, "{shown}");
        Ok(Some((report, started.elapsed())))
    }

    /// Makes the tokens of the chat template trainable that the model has never learned, if there are any.
    fn train_tokens(&self, model: &mut T) -> Result<Option<Plan>> {
        let ids = match model.language_model().zip(T::sequences(&self.data.examples)) {
            Some((model, data)) => model.untrained_tokens(&*data)?,
            None => Vec::new(),
        };
        if ids.is_empty() {
            return Ok(None);
        }
        let names = Vec::from_iter(ids.iter().map(|&id| spelled(&[id], 0, self.reader.tokenizer)))
            .join(", ");
        note!(
            self.job,
            "the model has not learned the chat template's {names}, so their rows are trained too (`.freeze_tokens(true)` leaves them)"
        );
        lora::train_tokens(model, &ids).map(Some)
    }

    fn run(mut self, backend: &Backend, mut folder: RunFolder) -> Result<Outcome> {
        // The job sees to untrained tokens itself, so that its plan shows them.
        let trainer = Trainer::new(self.settings.train_config()?.freeze_tokens(true));
        let mut trainer = trainer.stop_on(self.job.stop.clone()).across(&self.job.cluster);
        let mut model = self.model(backend, &folder, &mut trainer.config)?;
        let (job, out, is_first) = (&self.job, self.out, self.job.cluster.rank() == 0);
        let saving = SaveOptions::new().embeddings(self.settings.save_embeddings);
        let saving = with(saving, self.format.clone(), SaveOptions::prompt_format);
        let saving = saving.with_tokenizer(true).columns(self.reader.options.columns());
        folder = job.pins().fold(folder, |folder, (name, value)| folder.pin(name, value));
        folder = folder.save_options(saving.clone());
        let (was_finished, held_out) = (folder.is_finished(), self.data.held_out.as_deref());
        // GRPO's own loss says nothing of its progress.
        let watched = spread(&self.data.examples, WATCHED).map(|(_, example)| example.clone());
        let watched =
            (T::TASK == Task::Grpo && held_out.is_none()).then(|| Vec::from_iter(watched));
        if let Some(watched) = &watched {
            note!(
                job,
                "nothing is held out, so the reward is measured on {} of the training prompts",
                watched.len()
            );
        }
        let (held_out, mut spread, mut length) =
            (held_out.or(watched.as_deref()), Spread::default(), 0);
        let mut holds_another_run = adapter::exists(out) && self.resumed_at.unwrap_or(0) == 0;
        let kept = fs::read(out.join(SAMPLES)).ok().and_then(|it| serde_json::from_slice(&it).ok());
        let (mut before, mut quantization) = (kept.unwrap_or_default(), None);
        let on_event = |event: train::Event, model: &T| {
            match &event {
                train::Event::Started { steps, .. } if is_first => {
                    (quantization, length) = (self.start(model, *steps, &mut before)?, *steps)
                }
                train::Event::Stepped(step) if is_first => spread.watch(job, step, length),
                train::Event::Evaluated { step, evaluation, .. } => {
                    note!(job, "step {step}: evaluation {}", report::describe(evaluation))
                }
                train::Event::Saved { step, .. } => holds_another_run &= *step == 0,
                _ => {}
            }
            job.send(Event::Training(event));
            Ok(())
        };
        let options = with(FitOptions::new().folder(&mut folder), held_out, FitOptions::eval_data);
        let summary = trainer.fit_with(&mut model, &self.data.examples, options.on_event(on_event));
        let summary = summary.map_err(|fault| match fault.kind() {
            ErrorKind::NonFinite if is_first => {
                rescue(&model, out, holds_another_run, saving, fault)
            }
            _ => fault,
        })?;

        let mut outcome = Outcome {
            summary,
            trainable: lora::count(&model)?.trainable,
            data: Counts::of::<T>(&self.data.examples),
            saved: None,
            estimated_peak: self.estimate.map(Estimate::peak),
            gpu_peak: backend.peak_memory(),
            calibration: self.calibration.take(),
            quantization,
            scores: None,
        };
        if is_first {
            outcome.saved =
                Some(self.finish(&model, &folder, &mut outcome, before, was_finished)?);
        }
        Ok(outcome)
    }

    /// What is done once the run has passed its checks. Returns what quantization costs.
    fn start(
        &self,
        model: &T,
        steps: usize,
        samples: &mut Vec<Sample>,
    ) -> Result<Option<quant::Report>> {
        let (job, out, mut quantization) = (&self.job, self.out, None);
        report::write(&out.join(RESOLVED), &job.to_toml())?;
        if let Some(done) = self.resumed_at {
            note!(job, "resuming after step {done} of {steps}");
            samples.truncate(self.settings.samples);
        } else {
            report::remove(out);
            *samples = self.samples(model, self.settings.samples);
            let quantized =
                model.language_model().filter(|&model| quant::config_of(model).is_some());
            let replies = T::sequences(&self.data.examples).filter(|_| T::TASK != Task::Grpo);
            if let Some((model, data)) = quantized.zip(replies) {
                quantization = Some(job.measure(model, &convert::sample(model, &data)?, true)?);
            }
        }
        // Samples quote the data, and the folder gets shared, so they go there only on request.
        if job.has("samples") {
            report::write(&out.join(SAMPLES), &serde_json::json!(samples).to_string())?;
        } else {
            let _ = fs::remove_file(out.join(SAMPLES));
        }
        Ok(quantization)
    }

    /// Shows the samples, and writes the model card and the report. Returns what is saved.
    fn finish(
        &self,
        model: &T,
        folder: &RunFolder,
        outcome: &mut Outcome,
        before: Vec<Sample>,
        was_finished: bool,
    ) -> Result<adapter::Report> {
        let (job, adapter) = (&self.job, adapter::inspect(self.out)?);
        let (saved, is_hurried) = (adapter.contents.clone(), job.stop.load(SeqCst));
        job.send(Event::Trained);
        let shown: &dyn Display =
            if was_finished { &"the run had finished already" } else { &saved };
        note!(job, "{shown}");
        let Outcome { summary, trainable, data: counts, scores, .. } = outcome;
        let samples_are_held_out = self.data.held_out.is_some();
        if !self.out.join(PAGE).exists() {
            let (mut earlier, mut samples) = (before.into_iter(), Vec::new());
            for after in self.samples(model, if is_hurried { 0 } else { self.settings.samples }) {
                let before = earlier.next().filter(|before| before.prompt == after.prompt);
                job.send(Event::Sample(before.as_ref(), &after));
                samples.extend(before.filter(|_| job.has("samples")).map(|before| (before, after)));
            }
            *scores = if is_hurried { None } else { self.scores(model) };
            let report = Report {
                job,
                task: T::TASK,
                base: &self.sources.checkpoint,
                adapter,
                tokenizer: self.reader.tokenizer,
                form: self.data.examples.form(),
                counts,
                trainable: *trainable,
                summary,
                samples,
                samples_are_held_out,
                scores: scores.as_ref(),
            };
            report.write(self.out, folder)?;
        } else {
            *scores = report::stored_scores(self.out)?;
        }
        if let (Some((before, after)), Some(true)) = (summary.losses(), summary.got_worse()) {
            let examples = if samples_are_held_out {
                "the evaluation data"
            } else {
                "its first step's examples"
            };
            let change = match T::TASK {
                Task::Grpo => format!("the reward fell from {:.4} to {:.4}", -before, -after),
                _ => format!("the loss on {examples} rose from {before:.4} to {after:.4}"),
            };
            warning!(
                job,
                "the run ended worse than it began: {change}; try a lower `.lr(..)` or fewer steps"
            );
        }
        Ok(saved)
    }

    fn scores(&self, model: &T) -> Option<Comparison> {
        let held_out = T::tokenized(self.data.held_out.as_ref()?)?;
        let (model, format) = (model.language_model()?, self.format.clone().unwrap_or_default());
        let room = self.estimate.map_or(usize::MAX, Estimate::passing);
        scoring::after_training(
            &self.settings,
            (model, self.reader.tokenizer),
            held_out,
            &format,
            room,
        )
    }

    /// A model without a tokenizer, which trains on token ids, has no answers to show.
    fn samples(&self, model: &T, count: usize) -> Vec<Sample> {
        let data = self.data.held_out.as_ref().unwrap_or(&self.data.examples);
        let format = self.format.clone().unwrap_or_default();
        let answer = |(_, example)| model.sample(example, self.reader.tokenizer, &format).ok();
        spread(data, count).map_while(answer).collect()
    }
}

/// Saves what a diverged run left. It does not take the place of an earlier run's adapter.
fn rescue(
    model: &impl Learner,
    out: &Path,
    is_taken: bool,
    saving: SaveOptions,
    fault: Error,
) -> Error {
    let folder = if is_taken { out.join("last-good") } else { out.into() };
    let (fault, name) = (fault.at("training stopped on a non-finite number"), folder.display());
    fault.followed_by(match adapter::save(model, &folder, saving) {
        Ok(_) => {
            format!(". That adapter is saved in {name}, so another try needs `.overwrite(..)`")
        }
        Err(cause) => format!(". Saving that adapter failed: {cause}"),
    })
}
