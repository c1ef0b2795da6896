//! Whether a run fits in the machine's memory, and what to change if it does not.

use candle_tune::lora::Plan;
use candle_tune::quant::{QuantConfig, Quantization};
use candle_tune::train::{Memory, TrainConfig};
use candle_tune::{Checkpoint, LoadOptions, Result};
use indicatif::HumanBytes;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::args::{usage, with};

pub const GIB: f64 = (1 << 30) as f64;

#[derive(clap::Args)]
pub struct MemoryArgs {
    /// Refuse a run that is estimated to need more [default: the machine's memory, or its container's]
    #[arg(long, value_name = "GIB", value_parser = gibibytes, help_heading = "Training")]
    max_memory: Option<f64>,
}

pub fn gibibytes(text: &str) -> Result<f64, &'static str> {
    let size = text.parse().ok().filter(|&size: &f64| size > 0.0);
    size.ok_or("expected a number of GiB above 0, such as 7.5")
}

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

fn shown(bytes: usize) -> HumanBytes {
    HumanBytes(bytes as u64)
}

/// The bytes of a model's weights.
#[derive(Clone, Copy)]
pub struct Weights {
    /// As they are to be loaded.
    chosen: usize,
    /// With `--quantize nf4`.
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
}

/// A run, as far as its memory goes.
pub struct Run<'a> {
    pub weights: Weights,
    pub config: TrainConfig,
    /// The ranks of the job, and those that share this machine's memory.
    pub ranks: [usize; 2],
    /// The examples in a step.
    pub step_size: usize,
    pub plan: &'a Plan,
    /// Of the examples to train on, and of those held out.
    pub lengths: [Vec<usize>; 2],
    /// Whether the model holds the adapter's values already.
    pub is_loaded: bool,
}

impl MemoryArgs {
    /// The limit in bytes for one of the machine's `ranks`, and whose it is.
    fn limit(&self, total: usize, ranks: usize) -> (usize, String) {
        match self.max_memory.map(|size| (size * GIB) as usize) {
            Some(limit) => (limit, format!("--max-memory allows {}", shown(limit))),
            None if total == 0 => (usize::MAX, String::new()),
            None => {
                let sharing = if ranks > 1 { format!(" for {ranks} ranks") } else { String::new() };
                (
                    total / ranks,
                    format!(
                        "the machine has {}{sharing} (--max-memory overrides that)",
                        shown(total)
                    ),
                )
            }
        }
    }

    /// Refuses weights that would exhaust the memory while they are read.
    pub fn check_weights(&self, Weights { chosen: needed, smallest, .. }: Weights) -> Result<()> {
        let (limit, whose) = self.limit(resident_and_total().1, 1);
        if needed <= limit {
            return Ok(());
        }
        let advice = if smallest < needed.min(limit) {
            format!("With --quantize nf4 they take {}", shown(smallest))
        } else {
            "Choose a smaller model".into()
        };
        Err(usage(format!(
            "the model's weights alone take {}, but {whose}. {advice}",
            shown(needed)
        )))
    }

    /// The estimated peak of a run whose model and data are read, in bytes and in words.
    pub fn check_run(&self, run: &Run<'_>) -> Result<(usize, String)> {
        let (resident, total) = resident_and_total();
        let held = resident.max(run.weights.chosen);
        let held = held.saturating_sub(usize::from(run.is_loaded) * 4 * run.plan.count().trainable);
        let (adapter, activations) = run.needs(&run.config, usize::MAX);
        let (peak, (limit, whose)) =
            (held + adapter + activations, self.limit(total, run.ranks[1]));
        let words = format!(
            "about {} of memory: {} for the model and the data, {} for the adapter and its optimizer, {} for activations",
            shown(peak),
            shown(held),
            shown(adapter),
            shown(activations)
        );
        if peak <= limit {
            return Ok((peak, format!("training needs {words}")));
        }
        let advice = run.advice(held, limit);
        Err(usage(format!("training needs {words}. But {whose}. {advice}")))
    }
}

impl Run<'_> {
    /// For the adapter and for activations, if examples are cut to `length`.
    fn needs(&self, config: &TrainConfig, length: usize) -> (usize, usize) {
        let cut = |lengths: &Vec<usize>| Vec::from_iter(lengths.iter().map(|&len| len.min(length)));
        let [lengths, held_out] = self.lengths.each_ref().map(cut);
        let Memory { adapter, activations, .. } = config.memory(self.plan, &lengths, &held_out);
        // The reduction has the gradients twice more.
        let adapter = adapter + usize::from(self.ranks[0] > 1) * 8 * self.plan.count().trainable;
        (adapter, activations.max(self.weights.passing.saturating_sub(adapter)))
    }

    /// The changes that make it fit, from those that cost only time to those that change the result.
    fn advice(&self, mut held: usize, limit: usize) -> String {
        let longest = self.lengths.iter().flatten().copied().max().unwrap_or(0);
        let needs = |config: &TrainConfig, length: usize| {
            let (adapter, activations) = self.needs(config, length);
            adapter + activations
        };
        let (mut config, mut length, mut changes) = (self.config.clone(), longest, Vec::new());
        let size = self.step_size.div_ceil(self.ranks[0]);
        let steps: [(&dyn Fn(TrainConfig) -> TrainConfig, _); 2] = [
            (&|config| config.gradient_checkpointing(true), "--gradient-checkpointing".into()),
            (
                &|config| config.batch_size(1).grad_accum(size),
                format!("--batch-size {} --grad-accum {size}", self.ranks[0]),
            ),
        ];
        for (change, flags) in steps {
            let (before, other) = (needs(&config, length), change(config.clone()));
            if held + before > limit && needs(&other, length) < before {
                config = other;
                changes.push(flags);
            }
        }
        let saved = self.weights.chosen - self.weights.smallest;
        if held + needs(&config, length) > limit && saved > 0 {
            held = held.saturating_sub(saved);
            changes.push("--quantize nf4".into());
        }
        while held + needs(&config, length) > limit && length > 64 {
            length = length.next_power_of_two() / 2;
        }
        changes.extend((length < longest).then(|| format!("--max-length {length}")));
        match held + needs(&config, length) {
            peak if peak <= limit => {
                format!("With {} it needs about {}", changes.join(" "), shown(peak))
            }
            _ if held < limit => {
                "Train fewer values (--rank, --targets), or choose a smaller model".into()
            }
            _ => "Choose a smaller model, or less data".into(),
        }
    }
}

/// The most that this process has held, on Linux only. `ru_maxrss` would not do, because a process inherits it from its parent.
pub fn peak_rss_mib() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?;
    Some(kib.parse::<f64>().ok()? / 1024.0)
}
