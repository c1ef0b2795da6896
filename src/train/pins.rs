//! What a run must keep to when it is resumed.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Model, Schedule, TrainConfig};
use crate::adapter::Fingerprint;
use crate::engine::kernels::random::{derive, key_of};
use crate::error::{Result, ensure, error};
use crate::nn::{ModuleTree, backend_of};
use crate::wording::{option, some_of};
use crate::{lora, quant};

const TRAINING_DATA: &str = "the training data";
const EVALUATION_DATA: &str = "the evaluation data";

/// Values as text, under the names that an error gives them. Both are part of the stored format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Pins(pub(super) BTreeMap<String, String>);

impl Pins {
    /// For a run that is resumed.
    pub(super) fn check(&self, now: &Self) -> Result<()> {
        let words =
            |name: &str, then: &str, now: &str| format!("{name} was {then}, and is now {now}");
        self.compare(now, words).map_err(|fault| {
            let differs = |name: &&str| self.0.get(*name) != now.0.get(*name);
            let cause = if [TRAINING_DATA, EVALUATION_DATA].iter().any(differs) {
                "If the data and its options are the same, an earlier release began the run, and this one has corrected \
                 its tokens (see CHANGELOG.md). Undo any change"
            } else {
                "Undo that"
            };
            error!(Config, "{fault}. {cause}, or train the run's adapter further in a new run (`.adapter(..)`), in another folder")
        })
    }

    /// With what ranks must share beyond that. A resumed run leaves the weights to its adapter's
    /// fingerprint, and may change its device.
    pub fn for_ranks(mut self, model: &impl ModuleTree) -> Result<Self> {
        let backend = backend_of(model)?;
        let device = if backend.device().is_cpu() { "the CPU" } else { "a GPU" };
        let rounds = backend.for_call(true).takes_integers();
        let products = if rounds { " with 16-bit products" } else { "" };
        let more = [
            (
                "the checksum of the base weights",
                format!("{:016x}", key_of(&format!("{:?}", Fingerprint::of(model)?))),
            ),
            ("the device", format!("{device} in {}{products}", backend.dtype().as_str())),
        ];
        self.0.extend(more.map(|(name, value)| (name.into(), value)));
        Ok(self)
    }

    /// For those of rank 0.
    pub fn check_rank(&self, other: &Self, rank: usize) -> Result<()> {
        self.compare(other, |name, own, other| {
            format!("{name} is {own} on rank 0, but {other} on rank {rank}")
        })
    }

    /// A name that only one side has is passed over, so that a later release can pin more.
    fn compare(&self, other: &Self, words: impl Fn(&str, &str, &str) -> String) -> Result<()> {
        let changed = |(name, own): (&String, &String)| {
            // A job's settings are stored under the names of their flags.
            let shown = name.strip_prefix("--").map_or(name.clone(), option);
            other.0.get(name).filter(|other| *other != own).map(|other| words(&shown, own, other))
        };
        let changes: Vec<_> = self.0.iter().filter_map(changed).collect();
        ensure!(changes.is_empty(), Config, "{}", some_of(changes, "; "));
        Ok(())
    }
}

/// All that the trainer can see of what decides the result.
pub(super) fn of<M: Model>(
    config: &TrainConfig,
    model: &M,
    data: &[M::Example],
    eval_data: Option<&[M::Example]>,
) -> Result<Pins> {
    let TrainConfig {
        lr,
        lr_ratio,
        schedule,
        warmup,
        epochs,
        steps,
        batch_size,
        grad_accum,
        weight_decay,
        betas: (beta1, beta2),
        epsilon,
        max_grad_norm,
        gradient_checkpointing: _,
        micro_batch_tokens: _,
        eval_every,
        keep_best,
        early_stopping,
        shuffle,
        seed,
        freeze_tokens: _,
    } = config;
    let or_none = |value: Option<String>| value.unwrap_or("none".into());
    let count = |count: &Option<usize>| or_none(count.map(|count| count.to_string()));
    let examples = |data: &[M::Example]| {
        let sum = data.iter().fold(0, |sum, example| derive(sum, model.checksum(example)));
        format!("{} examples with the checksum {sum:016x}", data.len())
    };
    let schedule = match schedule {
        Schedule::Constant => "constant".into(),
        Schedule::Linear => "linear".into(),
        Schedule::Cosine => "cosine".into(),
        Schedule::Polynomial(power) => format!("polynomial {power}"),
    };
    let methods = quant::of_base(model)?.into_iter().map(|config| config.method().to_string());
    let mut pins = vec![
        ("the learning rate", lr.to_string()),
        ("the ratio of B's learning rate", lr_ratio.to_string()),
        ("the schedule", schedule),
        ("the warm-up", warmup.to_string()),
        ("the number of epochs", epochs.to_string()),
        ("the number of steps", count(steps)),
        ("the batch size", batch_size.to_string()),
        ("the number of batches to accumulate", grad_accum.to_string()),
        ("the weight decay", weight_decay.to_string()),
        ("AdamW's pair of betas", format!("{beta1}, {beta2}")),
        ("AdamW's epsilon", epsilon.to_string()),
        ("the maximum gradient norm", max_grad_norm.to_string()),
        ("the number of steps between evaluations", count(eval_every)),
        ("keeping the best", keep_best.to_string()),
        ("early stopping", count(early_stopping)),
        ("shuffling", shuffle.to_string()),
        ("the seed", seed.to_string()),
        (TRAINING_DATA, examples(data)),
        (EVALUATION_DATA, or_none(eval_data.map(examples))),
        ("the quantization", or_none(methods.reduce(|a, b| a + ", " + &b))),
    ];

    pins.extend(model.settings());

    let (plan, parameters) = (lora::current(model)?, lora::parameters(model)?);
    if let Some(checkpoint) = &plan.info.checkpoint {
        // These say who saved it and how, which the weights' fingerprint does not mind either.
        let matters = |(key, _): &(&String, _)| {
            !["_name_or_path", "transformers_version", "dtype", "torch_dtype"]
                .contains(&key.as_str())
        };
        let fields = checkpoint.config().fields.iter().filter(matters);
        let sum = fields.fold(0, |sum, (key, value)| sum ^ key_of(&format!("{key}={value}")));
        pins.push(("the checksum of the model's config.json", format!("{sum:016x}")));
        let dropout = plan.info.dropout.map(|probability| probability.to_string());
        pins.push(("the model's dropout", dropout.unwrap_or("that of its config".into())));
    }
    if !parameters.is_empty() {
        let names = parameters.iter().fold(0, |sum, (name, _)| derive(sum, key_of(name)));
        let distinct = |value: fn(&lora::PlannedLayer) -> f32| {
            let values = plan.layers().iter().map(|layer| value(layer).to_string());
            some_of(BTreeSet::from_iter(values), ", ")
        };
        pins.extend([
            (
                "the set of trained tensors",
                format!("{} with the checksum {names:016x}", parameters.len()),
            ),
            ("the rank", distinct(|layer| layer.rank as f32)),
            ("alpha", distinct(|layer| layer.alpha as f32)),
            ("rsLoRA", plan.settings.rslora.to_string()),
            ("the adapter's dropout", plan.settings.dropout.to_string()),
        ]);
    }
    Ok(Pins(pins.into_iter().map(|(name, value)| (name.into(), value)).collect()))
}
