//! Whether a run fits in the memory of the machine or the GPU, and what to change if it does not.

use std::fmt;

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::builder::{note, with};
use super::settings::Settings;
use crate::error::{Result, error};
use crate::lora::Plan;
use crate::models::part_tokens;
use crate::quant::{QuantConfig, Quantization};
use crate::train::{Memory, TrainConfig};
use crate::wording::size_text as shown;
use crate::{Backend, Checkpoint, LoadOptions};

pub(super) const GIB: f64 = (1 << 30) as f64;

/// A GPU is not kept busy by smaller micro-batches, so gradient checkpointing is tried instead.
const FEWEST_TOKENS: usize = 512;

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
    /// Whether an embedding or the head is quantized.
    has_packed_end: bool,
}

impl Weights {
    pub fn of(
        checkpoint: &Checkpoint,
        quantization: Option<QuantConfig>,
        backend: &Backend,
    ) -> Result<Self> {
        let bytes = |config| {
            with(LoadOptions::new(), config, LoadOptions::quantize)
                .weight_bytes_on(checkpoint, backend)
        };
        let (chosen, smallest) =
            (bytes(quantization.clone())?, bytes(Some(Quantization::Nf4.into()))?);
        // The report reads a block densely again, and later a quantized head, beside its logits.
        let (mut ends, mut passing) = (0, 0);
        if let Some(config) = quantization {
            ends = bytes(Some(config.method().into()))?.saturating_sub(chosen);
            let block = (bytes(None)? / 4).min(128 << 20);
            passing = block.max(ends + block / 2);
        }
        Ok(Self { chosen, smallest: smallest.min(chosen), passing, has_packed_end: ends > 0 })
    }

    /// Refuses weights that would exhaust the memory while they are read.
    pub fn check(self, settings: &Settings, backend: &Backend) -> Result<Self> {
        let Room { limit, whose, .. } = Room::of(settings, backend, 1);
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

/// The memory that a backend computes in, in bytes.
struct Room {
    /// What is taken already.
    held: usize,
    limit: usize,
    /// Who sets the limit.
    whose: String,
}

impl Room {
    /// For one of the machine's `ranks`.
    fn of(settings: &Settings, backend: &Backend, ranks: usize) -> Self {
        let (held, limit, whose) = if let Some((held, most)) = backend.memory() {
            // cuBLAS and the gaps between tensors take some too.
            let limit = most - most / 20;
            (held, limit, format!("the GPU has room for {}", shown(limit)))
        } else {
            let (held, total) = resident_and_total();
            let sharing = if ranks > 1 { format!(" for {ranks} ranks") } else { String::new() };
            let limit = if total == 0 { usize::MAX } else { total / ranks };
            (held, limit, format!("the machine has {}{sharing}", shown(total)))
        };
        match settings.max_memory.map(|size| (size * GIB) as usize) {
            Some(limit) => {
                Self { held, limit, whose: format!("`.max_memory(..)` allows {}", shown(limit)) }
            }
            None => {
                Self { held, limit, whose: format!("{whose} (`.max_memory(..)` overrides that)") }
            }
        }
    }
}

/// A run, as far as its memory goes.
pub(super) struct Needs<'a> {
    pub settings: &'a Settings,
    pub backend: &'a Backend,
    pub is_resumed: bool,
    pub weights: Weights,
    pub plan: &'a Plan,
    /// Of the examples to train on, and of those held out.
    pub lengths: [Vec<usize>; 2],
    /// What sampling takes beside that.
    pub cache_bytes: usize,
}

/// What a run is estimated to take, in bytes. It prints as a sentence.
#[derive(Clone, Copy)]
pub(super) struct Estimate {
    is_gpu: bool,
    /// The model's, and on the CPU the data's.
    held: usize,
    adapter: usize,
    activations: usize,
}

impl Estimate {
    pub fn peak(self) -> usize {
        self.held + self.adapter + self.activations
    }

    /// What is free again after training: the activations, the gradients and the optimizer's state.
    pub fn passing(self) -> usize {
        self.activations + self.adapter / 2
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [all, model, adapter, activations] =
            [self.peak(), self.held, self.adapter, self.activations].map(shown);
        let (memory, data) =
            if self.is_gpu { ("GPU memory", "") } else { ("memory", " and the data") };
        write!(
            f,
            "training needs about {all} of {memory}: {model} for the model{data}, \
             {adapter} for the adapter and its optimizer, {activations} for activations"
        )
    }
}

impl Needs<'_> {
    /// Makes the `config` of a run whose model and data are read fit into memory, as far as that
    /// costs only time. Some backends have no estimate.
    pub fn fit(&self, config: &mut TrainConfig) -> Result<Option<Estimate>> {
        let Self { settings, backend, .. } = *self;
        let (job, is_gpu) = (&settings.job, backend.device().is_cuda());
        let Room { held, limit, whose } = Room::of(settings, backend, job.cluster.local_size());
        // The model holds a loaded adapter's values already.
        let loaded = usize::from(settings.adapter.is_some()) * 4 * self.plan.count().trainable;
        let held = held.max(self.weights.chosen).saturating_sub(loaded);
        let own = |config: &TrainConfig| {
            config.clone().batch_size(settings.batch_size.div_ceil(job.cluster.size()))
        };
        let estimate = |config: &TrainConfig| {
            let (adapter, activations) = self.needs(&own(config), usize::MAX);
            Estimate { is_gpu, held, adapter, activations }
        };
        let has_estimate = is_gpu || backend.is_fused();
        let mut choices = self.choices(config);
        let first = choices.iter().position(|one| !has_estimate || estimate(one).peak() <= limit);
        // All ranks choose alike, since only one of them stores the choice.
        let firsts = job.cluster.exchange("fitting the run into memory", first)?;
        if !has_estimate {
            return Ok(None);
        }
        let asked = estimate(config);
        let Some(last) = firsts.into_iter().flatten().max().filter(|_| first.is_some()) else {
            let advice = self.advice(own(config), held, limit);
            return Err(error!(Config, "{asked}. But {whose}. {advice}"));
        };
        let chosen = choices.swap_remove(last.min(choices.len() - 1));
        let changes = changes(config, &chosen).join(" ");
        if !changes.is_empty() {
            let needed = shown(asked.peak());
            note!(job, "the run would need about {needed}, but {whose}, so it takes {changes}");
        }
        *config = chosen;
        Ok(Some(estimate(config)))
    }

    /// `config`, and then its slower and leaner forms: on a GPU with smaller micro-batches, and the
    /// same again with gradient checkpointing, unless the job has turned that off.
    fn choices(&self, config: &TrainConfig) -> Vec<TrainConfig> {
        let mut all = vec![config.clone()];
        let mut tokens = part_tokens(config.micro_batch_tokens, self.backend) / 2;
        while self.backend.device().is_cuda() && tokens >= FEWEST_TOKENS {
            all.push(config.clone().micro_batch_tokens(tokens));
            tokens /= 2;
        }
        if self.settings.job.given.contains_key("gradient_checkpointing") {
            return all;
        }
        let checkpointed = all.iter().map(|one| one.clone().gradient_checkpointing(true));
        let checkpointed = Vec::from_iter(checkpointed);
        if self.is_resumed {
            // Checkpointing gives the same bits as before, which smaller micro-batches do not.
            return all.into_iter().zip(checkpointed).flat_map(<[_; 2]>::from).collect();
        }
        [all, checkpointed].concat()
    }

    /// For the adapter and for activations, if examples are cut to `length`.
    fn needs(&self, config: &TrainConfig, length: usize) -> (usize, usize) {
        let cut = |lengths: &Vec<usize>| Vec::from_iter(lengths.iter().map(|&len| len.min(length)));
        let [lengths, held_out] = self.lengths.each_ref().map(cut);
        let Memory { adapter, activations, .. } =
            config.memory_on(self.backend, self.plan, &lengths, &held_out);
        // The reduction has the gradients twice more.
        let is_shared = self.settings.job.cluster.size() > 1;
        let adapter = adapter + usize::from(is_shared) * 8 * self.plan.count().trainable;
        // A GPU decodes a quantized head whole.
        let head =
            self.plan.head().filter(|_| self.weights.has_packed_end && !self.backend.is_fused());
        let head = head.map_or(0, |head| self.plan.parameters[head].shape.iter().product());
        let activations = activations.saturating_add(head * self.backend.dtype().size_in_bytes());
        let activations = activations.saturating_add(self.cache_bytes);
        (adapter, activations.max(self.weights.passing.saturating_sub(adapter)))
    }

    /// The changes that make it fit, from those that cost only time to those that change the result.
    fn advice(&self, asked: TrainConfig, mut held: usize, limit: usize) -> String {
        let longest = self.lengths.iter().flatten().copied().max().unwrap_or(0);
        let needs = |config: &TrainConfig, length: usize| {
            let (adapter, activations) = self.needs(config, length);
            adapter + activations
        };
        let (mut config, mut length, ranks) =
            (asked.clone(), longest, self.settings.job.cluster.size());
        let size = self.settings.step_size().div_ceil(ranks);
        let steps: [&dyn Fn(TrainConfig) -> TrainConfig; 3] = [
            &|config| config.micro_batch_tokens(FEWEST_TOKENS),
            &|config| config.gradient_checkpointing(true),
            &|config| config.batch_size(1).grad_accum(size),
        ];
        for change in steps {
            let (before, other) = (needs(&config, length), change(config.clone()));
            if held + before > limit && needs(&other, length) < before {
                config = other;
            }
        }
        let mut changes = changes(&asked, &config);
        if config.batch_size != asked.batch_size {
            changes.push(format!("`.batch_size({ranks})` `.grad_accum({size})`"));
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

/// The options that make `chosen` of `asked`, among those that cost only time.
fn changes(asked: &TrainConfig, chosen: &TrainConfig) -> Vec<String> {
    let tokens = chosen.micro_batch_tokens.filter(|&own| Some(own) != asked.micro_batch_tokens);
    let mut all = Vec::from_iter(tokens.map(|tokens| format!("`.micro_batch_tokens({tokens})`")));
    if chosen.gradient_checkpointing != asked.gradient_checkpointing {
        all.push("`.gradient_checkpointing(true)`".into());
    }
    all
}
