//! The figures that an objective reports beside its loss, under names of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use parking_lot::Mutex;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::error::{Result, ensure};

/// [`Step`](super::Step) and [`Evaluation`](super::Evaluation) are `Copy`, so there is a limit.
const CAPACITY: usize = 16;

/// The keys that the log has for the trainer's own figures.
const TAKEN: [&str; 9] = [
    "step",
    "time",
    "seconds",
    "tokens",
    "loss",
    "grad_norm",
    "learning_rate",
    "accuracy",
    "macro_f1",
];

/// The mean of each metric that the model gave with [`Loss::with_metric`](super::Loss::with_metric).
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Metrics {
    values: [(&'static str, f64); CAPACITY],
    len: usize,
}

impl Metrics {
    /// The mean of the metric, if the model gave it.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.iter().find_map(|(own, value)| (own == name).then_some(value))
    }

    /// The names and means, in alphabetical order.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, f64)> + use<> {
        self.values.into_iter().take(self.len)
    }

    /// Whether the model gave none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn new(means: BTreeMap<String, f64>) -> Result<Self> {
        let mut metrics = Self { len: means.len(), ..Self::default() };
        ensure!(
            metrics.len <= CAPACITY,
            Config,
            "a loss may have at most {CAPACITY} metrics, not {}",
            metrics.len
        );
        for (place, (name, mean)) in metrics.values.iter_mut().zip(means) {
            ensure!(
                !name.is_empty() && !name.starts_with("eval_") && !TAKEN.contains(&&*name),
                Config,
                "a metric cannot be called `{name}`; the log uses {}, and names that start with eval_",
                TAKEN.join(", ")
            );
            *place = (interned(name), mean);
        }
        Ok(metrics)
    }
}

/// The process keeps one copy of each name, whether it came from a model, a rank or a checkpoint.
fn interned(name: String) -> &'static str {
    static NAMES: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock();
    let name = names.get(&*name).copied().unwrap_or_else(|| name.leak());
    names.insert(name);
    name
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl Serialize for Metrics {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Metrics {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(Deserialize::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

/// Each metric's sum and count so far. A sum is kept as its bits, since JSON has no NaN.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct MetricSums(BTreeMap<String, (u64, usize)>);

impl MetricSums {
    pub fn add(&mut self, name: &str, sum: f64, count: usize) {
        let (bits, total) = self.0.entry(name.into()).or_default();
        (*bits, *total) = ((f64::from_bits(*bits) + sum).to_bits(), *total + count);
    }

    pub fn add_all(&mut self, other: &Self) {
        for (name, &(bits, count)) in &other.0 {
            self.add(name, f64::from_bits(bits), count);
        }
    }

    /// Over all `parts`. A metric that counted nothing, or is not finite, is left out.
    pub fn means<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Result<Metrics> {
        let mut all = Self::default();
        parts.into_iter().for_each(|part| all.add_all(part));
        let mean = |(name, (bits, count))| (name, f64::from_bits(bits) / count as f64);
        Metrics::new(all.0.into_iter().map(mean).filter(|(_, mean)| mean.is_finite()).collect())
    }
}
