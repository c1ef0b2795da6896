//! Whether a run fits in the machine's memory, and what to change if it does not.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::builder::with;
use super::settings::Settings;
use crate::error::{Result, ensure, error};
use crate::lora::Plan;
use crate::quant::{QuantConfig, Quantization};
use crate::train::{Memory, TrainConfig};
use crate::wording::size_text as shown;
use crate::{Checkpoint, LoadOptions};

pub(super) const GIB: f64 = (1 << 30) as f64;

/// What this process holds now, and the most that it could. Zero stands for unknown.
fn resident_and_total() -> (usize, usize) {
    let (mut system, pid) = (System::new(), sysinfo::get_current_pid().ok());
    system.refresh_memory();
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(pid.as_slice()),
        false,
        ProcessRefreshKind::nothing().with_memory(),
    );
    let process = pid.and_then(|pid| system.process(pid));
    let groups = [system.cgroup_limits(), process.and_then(|process| process.cgroup_limits())];
    let limits = groups.into_iter().flatten().map(|limits| limits.total_memory);
    let total = limits.fold(system.total_memory(), u64::min);
    (process.map_or(0, |process| process.memory()) as usize, total as usize)
}

/// The bytes of a model's weights.
#[derive(Clone, Copy)]
pub(super) struct Weights {
    /// As they are to be loaded.
    chosen: usize,
    /// In NF4.
    smallest: usize,
    /// What loading and the report on quantization need for a while, beside the weights.
    passing: usize,
}

impl Weights {
    pub fn of(checkpoint: &Checkpoint, quantization: Option<QuantConfig>) -> Result<Self> {
        let bytes = |config| {
            with(LoadOptions::new(), config, LoadOptions::quantize).weight_bytes(checkpoint)
        };
        let (chosen, smallest) =
            (bytes(quantization.clone())?, bytes(Some(Quantization::Nf4.into()))?);
        // The report reads a block densely again, and later a quantized head, beside its logits.
        let passing = match quantization {
            Some(config) => {
                let ends = bytes(Some(config.method().into()))?.saturating_sub(chosen);
                let block = (bytes(None)? / 4).min(128 << 20);
                block.max(ends + block / 2)
            }
            None => 0,
        };
        Ok(Self { chosen, smallest: smallest.min(chosen), passing })
    }

    /// Refuses weights that would exhaust the memory while they are read.
    pub fn check(self, settings: &Settings) -> Result<Self> {
        let (limit, whose) = limit(settings, resident_and_total().1, 1);
        let advice = if self.chosen <= limit {
            return Ok(self);
        } else if self.smallest < limit {
            format!("With `.quantize(Quantization::Nf4)` they take {}", shown(self.smallest))
        } else {
            "Choose a smaller model".into()
        };
        let needed = shown(self.chosen);
        Err(error!(Config, "the model's weights alone take {needed}, but {whose}. {advice}"))
    }
}

/// The limit in bytes for one of the machine's `ranks`, and whose it is.
fn limit(settings: &Settings, total: usize, ranks: usize) -> (usize, String) {
    let sharing = if ranks > 1 { format!(" for {ranks} ranks") } else { String::new() };
    let whose = format!("the machine has {}{sharing}", shown(total));
    match settings.max_memory.map(|size| (size * GIB) as usize) {
        Some(limit) => (limit, format!("`.max_memory(..)` allows {}", shown(limit))),
        None if total == 0 => (usize::MAX, String::new()),
        None => (total / ranks, format!("{whose} (`.max_memory(..)` overrides that)")),
    }
}

/// A run, as far as its memory goes.
pub(super) struct Needs<'a> {
    pub settings: &'a Settings,
    pub weights: Weights,
    pub plan: &'a Plan,
    /// Of the examples to train on, and of those held out.
    pub lengths: [Vec<usize>; 2],
}

impl Needs<'_> {
    /// The estimated peak of a run whose model and data are read, in bytes and in words.
    pub fn check(&self) -> Result<(usize, String)> {
        let Self { settings, .. } = self;
        let (cluster, (resident, total)) = (&settings.job.cluster, resident_and_total());
        // The model holds a loaded adapter's values already.
        let loaded = usize::from(settings.adapter.is_some()) * 4 * self.plan.count().trainable;
        let held = resident.max(self.weights.chosen).saturating_sub(loaded);
        let config =
            settings.train_config()?.batch_size(settings.batch_size.div_ceil(cluster.size()));
        let (adapter, activations) = self.needs(&config, usize::MAX);
        let peak = held + adapter + activations;
        let (limit, whose) = limit(settings, total, cluster.local_size());
        let [all, model, adapter, activations] = [peak, held, adapter, activations].map(shown);
        let words = format!(
            "training needs about {all} of memory: {model} for the model and the data, \
             {adapter} for the adapter and its optimizer, {activations} for activations"
        );
        ensure!(
            peak <= limit,
            Config,
            "{words}. But {whose}. {}",
            self.advice(config, held, limit)
        );
        Ok((peak, words))
    }

    /// For the adapter and for activations, if examples are cut to `length`.
    fn needs(&self, config: &TrainConfig, length: usize) -> (usize, usize) {
        let cut = |lengths: &Vec<usize>| Vec::from_iter(lengths.iter().map(|&len| len.min(length)));
        let [lengths, held_out] = self.lengths.each_ref().map(cut);
        let Memory { adapter, activations, .. } = config.memory(self.plan, &lengths, &held_out);
        // The reduction has the gradients twice more.
        let is_shared = self.settings.job.cluster.size() > 1;
        let adapter = adapter + usize::from(is_shared) * 8 * self.plan.count().trainable;
        (adapter, activations.max(self.weights.passing.saturating_sub(adapter)))
    }

    /// The changes that make it fit, from those that cost only time to those that change the result.
    fn advice(&self, mut config: TrainConfig, mut held: usize, limit: usize) -> String {
        let longest = self.lengths.iter().flatten().copied().max().unwrap_or(0);
        let needs = |config: &TrainConfig, length: usize| {
            let (adapter, activations) = self.needs(config, length);
            adapter + activations
        };
        let (mut length, mut changes, ranks) =
            (longest, Vec::new(), self.settings.job.cluster.size());
        let size = self.settings.step_size().div_ceil(ranks);
        let steps: [(&dyn Fn(TrainConfig) -> TrainConfig, _); 2] = [
            (
                &|config| config.gradient_checkpointing(true),
                "`.gradient_checkpointing(true)`".into(),
            ),
            (
                &|config| config.batch_size(1).grad_accum(size),
                format!("`.batch_size({ranks})` `.grad_accum({size})`"),
            ),
        ];
        for (change, options) in steps {
            let (before, other) = (needs(&config, length), change(config.clone()));
            if held + before > limit && needs(&other, length) < before {
                config = other;
                changes.push(options);
            }
        }
        let saved = self.weights.chosen - self.weights.smallest;
        if held + needs(&config, length) > limit && saved > 0 {
            held = held.saturating_sub(saved);
            changes.push("`.quantize(Quantization::Nf4)`".into());
        }
        while held + needs(&config, length) > limit && length > 64 {
            length = length.next_power_of_two() / 2;
        }
        changes.extend((length < longest).then(|| format!("`.max_length({length})`")));
        match held + needs(&config, length) {
            peak if peak <= limit => {
                format!("With {} it needs about {}", changes.join(" "), shown(peak))
            }
            _ if held < limit => {
                "Train fewer values (`.rank(..)`, `.targets(..)`), or choose a smaller model".into()
            }
            _ => "Choose a smaller model, or less data".into(),
        }
    }
}
