//! The settings that a language model's run chooses from its model and its data, where the user
//! has left them open. `benches/sweep.py` checks them, and `docs/defaults.md` has the reasons.
//!
//! A resumed run chooses again, so a choice depends on nothing that resuming lets change. A change
//! to any rule needs a new version of the settings file.

use std::collections::{HashMap, HashSet};

use super::builder::{Job, note, settle};
use super::encoder_defaults;
use super::file::shown;
use super::samples::spread;
use super::settings::Settings;
use super::sources::Sources;
use super::task::{Data, Learner};
use super::values::{Split, Task};
use crate::adapter::Info;
use crate::arch::{Architecture, EXPERTS};
use crate::data::{Example, Feedback, Labels};
use crate::error::Result;
use crate::lora::{self, Init, LoraConfig, Parameter, Plan, Targets, Unmatched};
use crate::nn::{Kind, ModelInfo, WEIGHT};

/// With fewer distinct rows, each is needed for training.
const ROWS_TO_HOLD_OUT: usize = 100;
/// And likewise with fewer for each label of a classifier.
const ROWS_PER_LABEL: usize = 20;
const MOST_HELD_OUT: usize = 200;
/// For trained values that are not new factors, which higher rates can ruin.
const CAREFUL_RATE: f64 = 2e-4;
/// Replies with a lower [`novelty`] follow a pattern, which bears hard training.
const PATTERNED: f64 = 0.05;
/// Of those with a higher one, the model would soon learn each by heart.
const FREE: f64 = 0.5;

impl Job {
    pub(super) fn chooses(&self, task: Task) -> bool {
        !(matches!(task, Task::CausalLm | Task::Classify) && self.has_fixed_defaults)
    }
}

/// How many examples of these files a run holds out unasked. An adapter that is trained further
/// may have learned any of them, so then a supervised run holds out none.
pub(super) fn split<T: Learner>(settings: &Settings, parts: &[Data<T>]) -> Option<Split> {
    let job = &settings.job;
    let goes_on = job.has("adapter") && (T::TASK == Task::CausalLm || !T::TASK.writes_text());
    let is_given = goes_on || job.has("eval_split") || job.has("eval_data");
    let can_be_split = parts.iter().all(|part| part.len() == 1 || part.rows(2) == 2);
    // Counting copies too could hold out every row that has none.
    let rows: usize = parts.iter().map(|part| part.rows(10 * MOST_HELD_OUT)).sum();
    let spare = parts.iter().map(|part| part.len() - 1).sum::<usize>() + 1;
    let count = (rows.min(spare) / 10).min(MOST_HELD_OUT);
    let texts = Vec::from_iter(parts.iter().flat_map(|part| T::texts(part)));
    let labels = Labels::of(texts.iter().copied()).map_or(0, |labels| labels.len());
    let is_enough = rows >= ROWS_TO_HOLD_OUT && count > 0 && texts.len() >= ROWS_PER_LABEL * labels;
    (job.chooses(T::TASK) && !is_given && can_be_split && is_enough).then_some(Split::Count(count))
}

/// What the choices depend on.
struct Sizes {
    task: Task,
    /// The hidden size.
    width: usize,
    /// The least width of any linear layer.
    narrowest: usize,
    blocks: usize,
    examples: usize,
    tokens: usize,
    supervised_tokens: usize,
    novelty: f64,
    /// 0 without evaluation data.
    eval_tokens: usize,
}

/// The settings with a value for each that was open. It says what it has chosen.
pub(super) fn choose<T: Learner>(
    sources: &Sources,
    examples: &Data<T>,
    held_out: Option<&Data<T>>,
    split: Option<Split>,
) -> Result<Settings> {
    let (given, mut job) = (&sources.settings.job, sources.settings.job.clone());
    if let Some(sequences) = T::sequences(examples).filter(|_| job.chooses(T::TASK)) {
        let model = Architecture::to_run(sources.checkpoint.config(), None)?;
        let Architecture { spec, names, .. } = &model;
        let layers = spec.blocks.iter().flat_map(|block| names.linears(block, spec.hidden_size));
        let widths = layers.flat_map(|(inputs, _)| inputs).map(|layer| layer.outputs);
        let tokens = |data: &Data<T>| data.iter().flat_map(T::lengths).sum();
        let sizes = Sizes {
            task: T::TASK,
            width: spec.hidden_size,
            narrowest: widths.fold(spec.hidden_size, usize::min),
            blocks: spec.blocks.len(),
            examples: examples.len(),
            tokens: tokens(examples),
            supervised_tokens: sequences.iter().map(|it| it.targets().count()).sum(),
            novelty: novelty(&sample(&sequences)),
            eval_tokens: held_out.map_or(0, tokens),
        };
        settle(&mut job, "eval_split", split);
        sizes.fill(&mut job, &model, sources.info.as_ref())?;
        balance(&mut job, T::feedback(examples));
    } else if job.chooses(T::TASK) {
        settle(&mut job, "eval_split", split);
        encoder_defaults::fill::<T>(&mut job, sources, examples)?;
    }
    let chosen = job.stored().filter(|(it, _)| job.has(it.name) && !given.has(it.name));
    let chosen = chosen.filter_map(|(setting, value)| match value? {
        toml::Value::Boolean(_) => Some(setting.key()),
        value => Some(format!("{} {}", setting.key(), shown(&value))),
    });
    if let Some(chosen) = chosen.reduce(|all, next| all + ", " + &next) {
        note!(job, "chosen for this model and data: {chosen}");
    }
    job.settle_objective(T::TASK);
    job.check_needs().and_then(|()| job.parsed())
}

/// Weighs the rarer of KTO's labels up, if the other is over twice as frequent.
fn balance(job: &mut Job, all: &[Feedback]) {
    let good = all.iter().filter(|feedback| feedback.is_desirable).count();
    let mut sides = [(good, "desirable_weight"), (all.len() - good, "undesirable_weight")];
    sides.sort_unstable();
    let [(few, name), (many, other)] = sides;
    if few > 0 && many > 2 * few && !job.has(other) {
        settle(job, name, Some((10.0 * many as f64 / few as f64).round() / 10.0));
    }
}

/// Distinct examples with about the same number of supervised tokens for any data, since
/// [`novelty`] falls with that number.
fn sample(examples: &[Example]) -> Vec<&Example> {
    let mut seen = HashSet::new();
    // One long reply to several wordings of a question is no pattern.
    let distinct = spread(examples, 2048).map(|(_, example)| example).filter(|example| {
        let reply = Vec::from_iter(example.targets().map(|(_, id)| id));
        seen.insert(if reply.len() < 16 { example.ids().to_vec() } else { reply })
    });
    let distinct = Vec::from_iter(distinct);
    let tokens: usize = distinct.iter().map(|example| example.targets().count()).sum();
    let count = (4096 * distinct.len() / tokens.max(1)).clamp(8, 128);
    spread(&distinct, count).map(|(_, &example)| example).collect()
}

/// The share of the supervised tokens that follow the token before them nowhere else: neither
/// earlier in their example, nor in another.
fn novelty(sample: &[&Example]) -> f64 {
    // For each pair of tokens, its example and its first place there, unless several have it.
    let mut firsts = HashMap::new();
    for (index, example) in sample.iter().enumerate() {
        for (at, pair) in example.ids().windows(2).enumerate() {
            let first = firsts.entry(pair).or_insert(Some((index, at)));
            first.take_if(|first| first.0 != index);
        }
    }
    let (mut new, mut all) = (0_u32, 0_u32);
    for (index, example) in sample.iter().enumerate() {
        for (at, _) in example.targets() {
            new += u32::from(firsts[&example.ids()[at..at + 2]] == Some((index, at)));
            all += 1;
        }
    }
    f64::from(new) / f64::from(all.max(1))
}

/// How many experts a token goes through in a block, if the config gives any of them factors.
fn adapted_experts(model: &Architecture, config: &LoraConfig) -> Result<Option<usize>> {
    let Some(routing) = model.spec.experts().map(|it| it.routing) else { return Ok(None) };
    let blocks = model.spec.blocks.iter().enumerate().filter(|(_, it)| it.mlp.experts.is_some());
    let paths = blocks
        .flat_map(|(at, _)| EXPERTS.map(|end| format!("{}.{end}", model.names.block_path(at))));
    // Only their paths matter here.
    let layers =
        paths.map(|path| Parameter::frozen(&path, WEIGHT, Some(Kind::Experts(1)), vec![1; 3], 0));
    let info = ModelInfo::new().default_targets(model.family.default_targets.iter().copied());
    let chosen = lora::select(&Plan::bare(layers.collect(), info), config, &[], Unmatched::Ignore)?;
    Ok((!chosen.is_empty()).then_some(routing.per_token))
}

impl Sizes {
    /// Each choice follows from those before it, whoever made them.
    fn fill(&self, job: &mut Job, model: &Architecture, trained: Option<&Info>) -> Result<()> {
        let is_length_open = !job.has("epochs") && !job.has("steps");
        if !job.has("adapter") {
            settle(job, "targets", Some(Targets::AllLinear));
            let rank = self.rank(&job.parsed()?.init);
            settle(job, "rank", Some(rank));
            // A token's experts together get the rank of one MLP.
            let settings = job.parsed()?;
            let count = adapted_experts(model, &settings.lora_config()?)?;
            let share = count.map(|count| ("experts.*".to_owned(), settings.rank.div_ceil(count)));
            settle(job, "rank_pattern", share);
        }
        settle(job, "batch_size", Some(self.batch_size()));
        let settings = job.parsed()?;
        settle(job, "lr", Some(self.rate(&settings, settings.rate_factor(trained)?)));

        let per_epoch = self.examples.div_ceil(settings.step_size());
        settle(job, "epochs", is_length_open.then(|| self.epochs(per_epoch)));
        let epochs = job.parsed()?.epochs;
        let per_epoch = per_epoch.saturating_mul(settings.iterations.unwrap_or(1));
        let steps = settings.steps.unwrap_or(per_epoch.saturating_mul(epochs));
        settle(job, "warmup", Some((steps.saturating_add(10) / 20).min(100)));

        if self.eval_tokens > 0 {
            // Repeating the data was not the user's idea, so it must not cost them the result.
            let guards = is_length_open && epochs > 1 && !job.given.contains_key("keep_best");
            settle(job, "keep_best", guards.then_some(true));
            let is_needed = job.has("keep_best") || job.has("early_stopping");
            let count = self.evaluations(steps as f64 / per_epoch as f64);
            let count = count.max(if is_needed { 2 } else { 1 });
            settle(job, "eval_every", (count > 1).then(|| steps.div_ceil(count)));
        }
        Ok(())
    }

    /// Enough for a trained value to each supervised token. The linear layers of a block have about
    /// 18 times its width in inputs and outputs.
    fn rank(&self, init: &Init) -> usize {
        let wanted = self.supervised_tokens.div_ceil((18 * self.width * self.blocks).max(1));
        // A preference or a reward says far less than a token does.
        let wanted = if self.task == Task::CausalLm { wanted } else { 0 };
        let rank = wanted.clamp(16, 64).next_power_of_two();
        // A weight has no more components to start from than that.
        if matches!(init, Init::Default | Init::Gaussian) { rank } else { rank.min(self.narrowest) }
    }

    fn batch_size(&self) -> usize {
        match (self.task, self.examples) {
            (Task::CausalLm, ..1_000) | (Task::Grpo, _) => 4,
            (_, ..10_000) => 8,
            _ => 16,
        }
    }

    fn epochs(&self, steps_per_epoch: usize) -> usize {
        if self.task != Task::CausalLm {
            let steps: usize = if self.task == Task::Grpo { 100 } else { 24 };
            return steps.div_ceil(steps_per_epoch).clamp(1, 10);
        }
        let enough = match self.novelty {
            ..PATTERNED => 100 / steps_per_epoch.max(1),
            _ => 24_usize.div_ceil(steps_per_epoch),
        };
        if self.examples < 10_000 { enough.clamp(2, 10) } else { 1 }
    }

    /// To two digits.
    fn rate(&self, settings: &Settings, factor: f64) -> f64 {
        let of_size =
            (2.4e-3 * (9216.0 / (self.width * self.blocks) as f64).powf(0.85)).clamp(1e-4, 2e-3);
        // Large models are given far lower rates for preferences than for supervised training.
        let of_preferences = (of_size * of_size / 3.1e-3).min(7e-4);
        let of_data = match self.novelty {
            _ if self.task == Task::Kto => of_preferences / 3.0,
            _ if self.task != Task::CausalLm => of_preferences,
            ..PATTERNED => 1.5 * of_size,
            FREE.. => (0.5 * of_size).max(of_size.min(CAREFUL_RATE)),
            _ => of_size,
        };
        let mut rate = of_data * factor;
        let goes_on = settings.adapter.is_some() && self.task == Task::CausalLm;
        if goes_on || !settings.train_fully.is_empty() {
            rate = rate.min(CAREFUL_RATE);
        }
        format!("{rate:.1e}").parse().unwrap_or(rate)
    }

    /// Up to ten, as far as they add no more than a fifth to a run of so many `epochs`. A token
    /// takes about a third as long to evaluate as to train on.
    fn evaluations(&self, epochs: f64) -> usize {
        // GRPO trains on several completions of a prompt, and evaluates one.
        let epochs = if self.task == Task::Grpo { 4.0 * epochs } else { epochs };
        ((0.6 * epochs * self.tokens as f64 / self.eval_tokens as f64) as usize).min(10)
    }
}
