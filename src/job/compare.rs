//! Several adapters and their base on the same files.

use std::path::PathBuf;

use super::builder::{Event, Job, note};
use super::scoring;
use super::task::{Data, Learner};
use super::tuned::Tuned;
use super::values::Task;
use crate::data::{Example, TextExample};
use crate::error::{Result, ensure, error};
use crate::generate::GenerateConfig;
use crate::nn::Pass;
use crate::score::{Comparison, Entry, Metric, Score};
use crate::train::{self, Evaluation, TrainConfig, Trainer};
use crate::{CausalLm, Classifier};

/// What [`Job::compare`] takes.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CompareOptions {
    base: Option<bool>,
    generate: Option<GenerateConfig>,
}

impl CompareOptions {
    /// The loss, and a classifier's accuracy.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the first adapter's base is measured too, with that adapter's prompt format and
    /// quantization. By default a language model's is.
    pub fn base(self, is_wanted: bool) -> Self {
        Self { base: Some(is_wanted), ..self }
    }

    /// Also scores generated answers, as [`Tuned::evaluate_answers`] does.
    pub fn generate(self, config: GenerateConfig) -> Self {
        Self { generate: Some(config), ..self }
    }
}

impl Job {
    /// Measures each adapter on the job's [data](Self::data), worded as that adapter was trained.
    /// One model is in memory at a time.
    pub fn compare(
        &self,
        adapters: impl IntoIterator<Item = impl Into<PathBuf>>,
        options: CompareOptions,
    ) -> Result<Comparison> {
        let adapters = Vec::from_iter(adapters.into_iter().map(Into::<PathBuf>::into));
        let open = |path: &PathBuf| {
            self.clone().adapter(path).open_lazily().map_err(|fault| fault.at(path.display()))
        };
        let named = adapters.iter().map(|path| Ok((path.display().to_string(), open(path)?)));
        let mut models = named.collect::<Result<Vec<_>>>()?;
        let first =
            models.first().ok_or_else(|| error!(Config, "there is no adapter to compare"))?;
        let task = first.1.sources.task();
        for (name, other) in &models {
            let is_alike = other.sources.task() == task;
            ensure!(is_alike, Config, "{name} and {} are adapters for different tasks", first.0);
        }
        if options.generate.is_some() {
            first.1.check_writes()?;
        }
        if options.base.unwrap_or(task == Task::CausalLm) {
            models.insert(0, ("base".into(), open(&adapters[0])?.without_adapter()?));
        }
        match task {
            Task::CausalLm => each::<CausalLm>(models, |name, tuned, data| {
                let (job, model) = (&tuned.sources.settings.job, tuned.language_model()?);
                let answer = |config| scoring::answer(job, (model, &tuned.tokenizer), data, config);
                let mut entry =
                    Entry::new(name, options.generate.as_ref().map(answer).transpose()?);
                let losses = in_batches(tuned, data, |batch| token_losses(model, batch))?;
                entry.scores.extend(Score::new(Metric::Loss, losses));
                Ok(entry)
            }),
            Task::Classify => each::<Classifier>(models, |name, tuned, data| {
                let (model, mut entry) = (tuned.classifier()?, Entry::new(name, None));
                let rows = in_batches(tuned, data, |batch| label_losses(model, batch))?;
                entry
                    .scores
                    .extend(Score::share(Metric::Accuracy, rows.iter().filter_map(|row| row.0)));
                let losses = rows.iter().map(|&(_, loss)| vec![loss, 1.0]);
                entry.scores.extend(Score::new(Metric::Loss, losses.collect()));
                Ok(entry)
            }),
            _ => Err(error!(Config, "for this task, measure one adapter at a time")),
        }
    }
}

/// All data is read before any weights, so that a fault in it shows at once.
fn each<T: Learner>(
    models: Vec<(String, Tuned)>,
    measure: impl Fn(&str, &Tuned, &Data<T>) -> Result<Entry>,
) -> Result<Comparison> {
    let read = |(name, tuned): &(String, Tuned)| {
        let files = &tuned.sources.settings.data;
        ensure!(!files.is_empty(), Config, "there is no data to evaluate on");
        tuned.reader()?.read_all::<T>(files).map_err(|fault| fault.at(name))
    };
    let data = models.iter().map(read).collect::<Result<Vec<_>>>()?;
    let entries = models.into_iter().zip(data).map(|((name, tuned), data)| {
        note!(tuned.sources.settings.job, "measuring {name}");
        measure(&name, &tuned, &data).map_err(|fault| fault.at(name))
    });
    Ok(Comparison::new(entries.collect::<Result<_>>()?))
}

/// A result for each example.
fn in_batches<E, R>(
    tuned: &Tuned,
    data: &[E],
    measure: impl Fn(&[&E]) -> Result<Vec<R>>,
) -> Result<Vec<R>> {
    let (settings, mut rows) = (&tuned.sources.settings, Vec::new());
    for batch in data.chunks(settings.batch_size) {
        rows.extend(measure(&Vec::from_iter(batch))?);
        let progress = train::Event::Evaluating { done: rows.len(), total: data.len() };
        settings.job.send(Event::Training(progress));
    }
    Ok(rows)
}

/// Each example's summed loss, and its supervised tokens.
fn token_losses(model: &CausalLm, batch: &[&Example]) -> Result<Vec<Vec<f64>>> {
    let mut all = model.log_probs(batch, &Pass::eval())?.to_vec1::<f32>()?.into_iter();
    let tally = |example: &&Example| {
        let count = example.targets().count();
        let sum = -all.by_ref().take(count).map(f64::from).sum::<f64>();
        ensure!(sum.is_finite(), NonFinite, "the evaluation loss is {sum}");
        Ok(vec![sum, count as f64])
    };
    batch.iter().map(tally).collect()
}

/// Whether each guess is right, and its loss.
fn label_losses(model: &Classifier, batch: &[&TextExample]) -> Result<Vec<(Option<bool>, f64)>> {
    let trainer = Trainer::new(TrainConfig::new());
    let row = |&example: &&TextExample| {
        let Evaluation { loss, accuracy, .. } =
            trainer.evaluate(model, std::slice::from_ref(example))?;
        Ok((accuracy.map(|share| share == 1.0), loss))
    };
    batch.iter().map(row).collect()
}
