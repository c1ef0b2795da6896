//! What the model card and the page say of a run.

use std::path::Path;

use crate::adapter;
use crate::job::builder::Job;
use crate::job::data::Counts;
use crate::job::file::shown;
use crate::job::samples::Sample;
use crate::job::values::Task;
use crate::score::{Breakdown, Comparison, Metric};
use crate::train::{Evaluation, Summary};
use crate::wording::counted;

/// A run that has ended.
pub struct Report<'a> {
    pub job: &'a Job,
    pub task: Task,
    pub base: &'a crate::Checkpoint,
    pub adapter: adapter::Info,
    pub tokenizer: &'a crate::Tokenizer,
    pub form: &'a str,
    pub counts: &'a Counts,
    pub trainable: usize,
    pub summary: &'a Summary,
    /// Each sample before and after.
    pub samples: Vec<(Sample, Sample)>,
    pub samples_are_held_out: bool,
    /// Of the base, if it could be asked, and last of the adapter.
    pub scores: Option<&'a Comparison>,
    /// Of the held-out rows.
    pub breakdown: Option<Breakdown>,
}

impl Report<'_> {
    /// The scores of the answers, and then the [rest](Self::run).
    pub(super) fn facts(&self) -> Vec<(String, String)> {
        let entries = self.scores.map_or(&[][..], |scores| &scores.entries);
        let fact = |metric: Metric| {
            let (own, (first, rest)) = (entries.last()?.score(metric)?, metric.name().split_at(1));
            let mut text = format!("{own} on {}", counted(own.rows, "held-out row"));
            if let [base, _] = entries {
                text += &format!("; the base model has {}", base.score(metric)?);
            }
            let first = if metric == Metric::Chrf { first.into() } else { first.to_uppercase() };
            Some((first + rest, text))
        };
        self.scores
            .iter()
            .flat_map(|scores| scores.metrics())
            .filter_map(fact)
            .chain(self.run())
            .collect()
    }

    pub(super) fn run(&self) -> Vec<(String, String)> {
        let Summary { steps, duration, before, after, best_step, stopped_early, .. } = self.summary;
        let (steps, seconds) = (counted(*steps, "step"), duration.as_secs_f64());
        let ending = if *stopped_early { ", stopped early" } else { "" };
        let best = |step| format!("that of step {step}, with the lowest evaluation loss");
        let facts = [
            ("Base model", self.adapter.base_model.as_deref().map(public_name)),
            ("Base quantized in", self.adapter.quantization.as_ref().map(ToString::to_string)),
            ("Data", Some(self.form.into())),
            ("Size of the data", Some(self.counts.to_string())),
            ("Trained values", Some(self.trainable.to_string())),
            ("Training", Some(format!("{steps} in {seconds:.1} s{ending}"))),
            ("Adapter", best_step.map(best)),
            ("Mean training loss", Some(format!("{:.4}", self.summary.loss))),
            ("Evaluation before", before.as_ref().map(describe)),
            ("Evaluation after", after.as_ref().map(describe)),
        ];
        facts.into_iter().filter_map(|(name, fact)| Some((name.into(), fact?))).collect()
    }

    pub(super) fn settings(&self) -> Vec<(String, String)> {
        shown_settings(self.job)
    }
}

/// The settings that name files.
pub(super) const PATHS: [&str; 7] =
    ["model", "adapter", "data", "eval_data", "calibration_data", "chat_template", "tools"];

/// These files get shared, so of a path they show only the last part, and of a command nothing.
pub(super) fn shown_settings(job: &Job) -> Vec<(String, String)> {
    let rows = job.stored().filter_map(|(setting, value)| {
        if setting.name == "reward_command" {
            return value.map(|_| (setting.key(), "(not shown)".into()));
        }
        let names = job.get(setting.name).iter().map(|it| public_name(&it.to_string_lossy()));
        let (value, is_path) = (value?, PATHS.contains(&setting.name));
        Some((
            setting.key(),
            if is_path { Vec::from_iter(names).join(", ") } else { shown(&value) },
        ))
    });
    rows.collect()
}

/// A hub id as it is, and of a local path the last part.
pub fn public_name(name: &str) -> String {
    let path = Path::new(name);
    let last = path.file_name().filter(|_| path.exists() || path.is_absolute());
    last.map_or(name.into(), |last| last.to_string_lossy().into())
}

pub fn describe(evaluation: &Evaluation) -> String {
    if !evaluation.metrics.is_empty() {
        // Beside a reward, the loss only repeats that.
        let lead = if evaluation.metrics.get("reward").is_some() { "reward" } else { "loss" };
        let (first, rest): (Vec<_>, Vec<_>) = evaluation.figures().partition(|it| it.0 == lead);
        let all = first.into_iter().chain(rest.into_iter().filter(|it| it.0 != "loss"));
        let shown = all.map(|(name, value)| match name {
            "accuracy" | "unfinished" => format!("{name} {:.1}%", 100.0 * value),
            "completion_tokens" => format!("{value:.1} tokens a completion"),
            "f1" => format!("F1 {value:.4}"),
            "macro_f1" => format!("macro F1 {value:.4}"),
            _ => format!("{} {value:.4}", name.replace('_', " ").replace("mrr", "MRR")),
        });
        return Vec::from_iter(shown).join(", ");
    }
    let (loss, perplexity) = (evaluation.loss, evaluation.perplexity());
    let accuracy = 100.0 * evaluation.accuracy.unwrap_or(f64::NAN);
    match evaluation.macro_f1 {
        _ if evaluation.accuracy.is_none() => format!("loss {loss:.4}"),
        Some(score) => format!("loss {loss:.4}, accuracy {accuracy:.1}%, macro F1 {score:.4}"),
        None => {
            format!("loss {loss:.4}, perplexity {perplexity:.2}, token accuracy {accuracy:.1}%")
        }
    }
}
