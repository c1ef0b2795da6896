//! What `train` leaves beside the adapter, for people to read.

mod card;
mod chart;
mod page;
pub mod samples;

use std::fs;
use std::path::Path;

use candle_tune::train::{RunFolder, Summary};
use candle_tune::{Error, ErrorKind, Result, adapter};

use crate::console::counted;
use crate::data::Counts;
use crate::settings::{self, Settings};
use crate::task::TaskName;
use crate::{Console, eval};
use samples::Sample;

pub const PAGE: &str = "report.html";

/// A run that has ended.
pub struct Outcome<'a> {
    pub task: TaskName,
    pub adapter: adapter::Info,
    pub form: &'a str,
    pub counts: &'a Counts,
    pub trainable: usize,
    pub settings: &'a Settings,
    pub summary: &'a Summary,
    /// Each sample before and after.
    pub samples: Vec<(Sample, Sample)>,
    pub samples_are_held_out: bool,
}

impl Outcome<'_> {
    fn facts(&self) -> Vec<(String, String)> {
        let Summary { steps, duration, before, after, best_step, stopped_early, .. } =
            *self.summary;
        let ending = if stopped_early { ", stopped early" } else { "" };
        let facts = [
            ("Base model", self.adapter.base_model.as_deref().map(public_name)),
            ("Base quantized in", self.adapter.quantization.as_ref().map(ToString::to_string)),
            ("Data", Some(self.form.into())),
            ("Size of the data", Some(self.counts.to_string())),
            ("Trained values", Some(self.trainable.to_string())),
            (
                "Training",
                Some(format!(
                    "{} in {:.1} s{ending}",
                    counted(steps, "step"),
                    duration.as_secs_f64()
                )),
            ),
            (
                "Adapter",
                best_step
                    .map(|step| format!("that of step {step}, with the lowest evaluation loss")),
            ),
            ("Mean training loss", Some(format!("{:.4}", self.summary.loss))),
            ("Evaluation before", before.as_ref().map(eval::describe)),
            ("Evaluation after", after.as_ref().map(eval::describe)),
        ];
        facts.into_iter().filter_map(|(name, fact)| Some((name.into(), fact?))).collect()
    }

    /// These files get shared, so of a path they show only the last part.
    fn settings(&self) -> Vec<(String, String)> {
        const PATHS: [&str; 6] =
            ["model", "adapter", "data", "eval-data", "calibration-data", "chat-template"];
        let shown = |key, value: &toml::Value| {
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let names: Vec<_> =
                items.iter().filter_map(toml::Value::as_str).map(public_name).collect();
            if PATHS.contains(&key) { names.join(", ") } else { settings::shown(value) }
        };
        self.settings.iter().map(|(key, value)| (key.into(), shown(key, value))).collect()
    }

    /// The page comes last, so that it shows that all is written.
    pub fn write(&self, out: &Path, folder: &RunFolder, console: &Console) -> Result<()> {
        let path = out.join("README.md");
        if !path.exists() || fs::read_to_string(&path).is_ok_and(|text| card::is_untouched(&text)) {
            write(&path, &card::render(self))?;
        } else {
            console.note(format_args!(
                "{} is yours, so it stays, and no model card is written",
                path.display()
            ));
        }
        write(&out.join(PAGE), &page::render(self, folder))
    }
}

/// A hub id as it is, and of a local path the last part.
fn public_name(name: &str) -> String {
    let path = Path::new(name);
    let last = path.file_name().filter(|_| path.exists() || path.is_absolute());
    last.map_or(name.into(), |last| last.to_string_lossy().into())
}

/// Whole or not at all.
pub fn write(path: &Path, text: &str) -> Result<()> {
    let partial = path.with_added_extension("partial");
    let written = fs::write(&partial, text).and_then(|()| fs::rename(&partial, path));
    written.map_err(|cause| {
        Error::new(ErrorKind::Io, format!("cannot write {}: {cause}", path.display()))
    })
}
