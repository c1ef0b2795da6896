//! What a run shows and writes before its first step and after its last.

use std::fmt::Display;
use std::fs;
use std::sync::atomic::Ordering::SeqCst;

use super::outcome::Outcome;
use super::run::{Run, SAMPLES};
use crate::error::Result;
use crate::job::builder::{Event, note, warning};
use crate::job::file::RESOLVED;
use crate::job::memory::Estimate;
use crate::job::report::{self, PAGE, Report};
use crate::job::samples::{Sample, spread};
use crate::job::task::{Base, Learner};
use crate::job::values::Task;
use crate::job::{convert, scoring};
use crate::score::{Breakdown, Comparison};
use crate::train::{RunFolder, TrainConfig, Trainer};
use crate::{adapter, quant};

impl<T: Learner> Run<'_, T> {
    /// What is done once the run has passed its checks. Returns what quantization costs.
    pub(super) fn start(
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
    pub(super) fn finish(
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
            let breakdown = if is_hurried { None } else { self.breakdown(model)? };
            let report = Report {
                breakdown,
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

    /// Of the held-out rows, for a model with labels.
    fn breakdown(&self, model: &T) -> Result<Option<Breakdown>> {
        let Some(data) = self.data.held_out.as_ref().filter(|_| T::Base::HAS_LABELS) else {
            return Ok(None);
        };
        let trainer = Trainer::new(TrainConfig::new().batch_size(self.settings.batch_size));
        model.breakdown(data, &trainer.evaluate_each(model, data, |_| Ok(()))?.1)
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
