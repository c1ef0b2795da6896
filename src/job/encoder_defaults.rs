//! The settings that the run of a classifier, an embedder or a tagger chooses, where the user has
//! left them open. `benches/encoders.py` checks them, and `docs/defaults.md` has the reasons.
//!
//! A change to any rule needs a new version of the settings file.

use super::builder::{Job, note, settle};
use super::sources::Sources;
use super::task::{Data, Learner};
use super::values::Task;
use crate::Pooling;
use crate::arch::Architecture;
use crate::error::Result;
use crate::lora::Targets;

const TAGGER_STEPS: usize = 1000;

/// Each choice follows from those before it, whoever made them.
pub(super) fn fill<T: Learner>(job: &mut Job, sources: &Sources, examples: &Data<T>) -> Result<()> {
    let spec = Architecture::to_run(sources.checkpoint.config(), Some(0.0))?.spec;
    if !job.has("adapter") {
        settle(job, "targets", Some(Targets::AllLinear));
        settle(job, "rank", Some(spec.hidden_size.min(16)));
        if T::TASK == Task::Classify && !job.has("pooling") {
            let has_pairs = T::texts(examples).iter().any(|text| text.query.is_some());
            settle(job, "pooling", Some(pooling(sources, has_pairs)));
        }
    }
    settle(job, "batch_size", Some(if T::TASK == Task::Embed { 32_usize } else { 16 }));
    let settings = job.parsed()?;

    let per_epoch = examples.len().div_ceil(settings.step_size());
    if !job.has("steps") {
        // A tagger's head starts small, so it needs some steps however few the rows are.
        let (least, enough) = if T::TASK == Task::Tag { (100, TAGGER_STEPS) } else { (1, 300) };
        let epochs = |steps: usize| steps.div_ceil(per_epoch);
        settle(job, "epochs", Some(epochs(enough).min(10).max(epochs(least))));
    }
    let steps = settings.steps.unwrap_or(per_epoch.saturating_mul(job.parsed()?.epochs));

    let values = (spec.hidden_size * spec.blocks.len()) as f64;
    let mut rate = (1e-3 * (2304.0 / values).sqrt()).clamp(1e-4, 1e-3);
    rate *= settings.rate_factor(sources.info.as_ref())?;
    // A model that does its task already needs only to be moved a little.
    let base = &sources.checkpoint;
    let is_trained = match T::TASK {
        Task::Embed => base.own_modules()?.is_some(),
        _ => !base.label_names().is_empty(),
    };
    // In a long run, a tagger would learn the names of its data by heart.
    let is_long = T::TASK == Task::Tag && steps >= TAGGER_STEPS;
    if is_trained || is_long || settings.adapter.is_some() || !settings.train_fully.is_empty() {
        rate /= 2.0;
    }
    settle(job, "lr", format!("{rate:.1e}").parse::<f64>().ok());

    settle(job, "warmup", Some((steps.saturating_add(10) / 20).min(100)));
    let is_needed = job.has("keep_best") || job.has("early_stopping");
    settle(job, "eval_every", is_needed.then(|| per_epoch.min(steps.div_ceil(4))));
    Ok(())
}

/// A base that was trained to embed single texts keeps its pooling for them.
fn pooling(Sources { checkpoint, settings, .. }: &Sources, has_pairs: bool) -> Pooling {
    let has_head = checkpoint.has_classifier() == Some(true);
    if checkpoint.has_pooled_head() {
        return Pooling::Sentence;
    } else if has_pairs || has_head || !settings.add_tokens.is_empty() {
        return Pooling::Stock;
    }
    match checkpoint.own_modules() {
        Ok(Some(_)) => return Pooling::Sentence,
        Ok(None) => {}
        Err(fault) => note!(settings.job, "the base's own pooling is not used: {fault}"),
    }
    Pooling::Stock
}
