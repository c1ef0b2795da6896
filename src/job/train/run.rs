//! Reads a run's data, and takes it through the trainer.

use std::fs;
use std::path::Path;
use std::time::Duration;

use super::outcome::Outcome;
use crate::adapter::{self, SaveOptions};
use crate::data::ReadOptions;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::job::builder::{Event, Job, note, settle, warning, with};
use crate::job::data::{Counts, Reader, TrainingData};
use crate::job::defaults;
use crate::job::file::{RESOLVED, left_in};
use crate::job::memory::Estimate;
use crate::job::objectives::Spread;
use crate::job::report::{self, PAGE, SCORES};
use crate::job::samples::spread;
use crate::job::settings::Settings;
use crate::job::sources::Sources;
use crate::job::task::{Learner, for_task};
use crate::job::values::Task;
use crate::prompt::PromptFormat;
use crate::train::{self, FitOptions, RunFolder, Trainer};
use crate::{Backend, Tokenizer, corda, lora};

/// Where the answers from before training wait for the end of a run, which may be resumed.
pub(super) const SAMPLES: &str = "checkpoints/samples.json";
/// The training prompts on which GRPO is evaluated, if none are held out.
const WATCHED: usize = 64;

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
pub(super) struct Run<'a, T: Learner> {
    pub sources: &'a Sources,
    /// With what the run has chosen.
    pub settings: Settings,
    /// With the values that the model and the data have settled.
    pub job: Job,
    pub out: &'a Path,
    pub resumed_at: Option<usize>,
    pub reader: Reader<'a>,
    pub data: TrainingData<T>,
    pub format: Option<PromptFormat>,
    pub estimate: Option<Estimate>,
    pub calibration: Option<(corda::Report, Duration)>,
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
        if matches!(T::TASK, Task::Classify | Task::Tag) || job.is_version_1 {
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
