//! What a job is given, and what it reports.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::samples::Sample;
use super::values::Word;
use crate::reward::Reward;
use crate::train::{self, Cluster};
use crate::{Download, HubOptions, corda};

/// The settings of a run, or of a model to open. Each flag of `candle-tune train` has a setter of
/// its name and default. Values are checked by the call that does the work, such as
/// [`train`](Self::train) or [`open`](Self::open).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Job {
    /// Values as they were spelled, since a stored run is pinned to that. A switch that is off has none.
    pub(super) given: BTreeMap<&'static str, Vec<OsString>>,
    /// The settings file, once it has been read.
    pub(super) file: Option<PathBuf>,
    /// Whether the defaults are those of the settings file's version 1.
    pub(super) is_version_1: bool,
    /// Whether they are those of version 1 or 2, under which a run chooses nothing.
    pub(super) has_fixed_defaults: bool,
    pub(super) rewards: Vec<Reward>,
    pub(super) cluster: Cluster,
    pub(super) stop: Arc<AtomicBool>,
    pub(super) handler: Option<Handler>,
}

#[derive(Clone)]
pub(super) struct Handler(Arc<dyn Fn(Event<'_>) + Send + Sync>);

impl std::fmt::Debug for Handler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a closure")
    }
}

/// What a job [reports](Job::on_event) while it works.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[expect(
    clippy::large_enum_variant,
    reason = "events are not stored, and a box could not be matched"
)]
pub enum Event<'a> {
    /// What the job has found or chosen, for people.
    Note(&'a str),
    /// Something that may spoil the result.
    Warning(&'a str),
    /// A file is arriving from the hub.
    Download(Download<'a>),
    /// Files are going to the hub.
    Uploading {
        /// The bytes so far.
        done: u64,
        /// All of them.
        total: u64,
    },
    /// CorDA is calibrating.
    Calibrating(corda::Progress),
    /// A GGUF model is being written.
    Exporting {
        /// The tensors so far.
        done: usize,
        /// All of them.
        total: usize,
    },
    /// The trainer's own event. Evaluation outside a run reports its progress here too.
    Training(train::Event),
    /// So many rows of the data have been answered, to be scored.
    #[non_exhaustive]
    Answering {
        /// Those answered so far.
        done: usize,
        /// All of them.
        total: usize,
    },
    /// The last step is taken. Only the scores, the samples and the report remain.
    Trained,
    /// An example's answer before training, if that is known, and after it.
    Sample(Option<&'a Sample>, &'a Sample),
}

impl Job {
    /// The defaults of the command line.
    pub fn new() -> Self {
        Self::default()
    }

    /// Is called with each event, from any thread. Without it, notes and warnings are dropped.
    pub fn on_event(self, handle: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        Self { handler: Some(Handler(Arc::new(handle))), ..self }
    }

    /// Adds a reward of your own for GRPO. No settings file holds it, so a resumed run needs it again.
    pub fn reward_with(mut self, reward: Reward) -> Self {
        self.rewards.push(reward);
        self
    }

    /// Trains as one of the ranks of `cluster`, which [`join`](Self::join) gives.
    pub fn across(self, cluster: &Cluster) -> Self {
        Self { cluster: cluster.clone(), ..self }
    }

    /// Once `flag` is set, training saves a checkpoint and ends with [`Interrupted`](crate::ErrorKind).
    pub fn stop_on(self, flag: Arc<AtomicBool>) -> Self {
        Self { stop: flag, ..self }
    }

    /// The words that a setting was given, by its [name](super::Setting::name).
    pub fn get(&self, name: &str) -> &[OsString] {
        self.given.get(name).map_or(&[], Vec::as_slice)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        !self.get(name).is_empty()
    }

    pub(super) fn put<T: Word>(&mut self, name: &'static str, values: impl IntoIterator<Item = T>) {
        let values = Vec::from_iter(values);
        if let Some((name, number)) = values.first().and_then(Word::parameter) {
            self.put(name, [number]);
        }
        self.given.insert(name, values.iter().filter_map(Word::word).collect());
    }

    pub(super) fn send(&self, event: Event<'_>) {
        if let Some(Handler(handle)) = &self.handler {
            handle(event);
        }
    }

    pub(super) fn hub(&self) -> HubOptions {
        let job = Self { handler: self.handler.clone(), ..Self::new() };
        HubOptions::new().on_progress(move |download| job.send(Event::Download(download)))
    }
}

/// `set(target, value)` if there is a value.
pub(super) fn with<T, V>(target: T, value: Option<V>, set: impl FnOnce(T, V) -> T) -> T {
    match value {
        Some(value) => set(target, value),
        None => target,
    }
}

/// Fills in a value that the settings left open.
pub(super) fn settle(job: &mut Job, name: &'static str, value: Option<impl Word>) {
    if !job.has(name) {
        job.put(name, value);
    }
}

macro_rules! note {
    ($job:expr, $($text:tt)+) => { $job.send($crate::job::Event::Note(&format!($($text)+))) };
}

macro_rules! warning {
    ($job:expr, $($text:tt)+) => { $job.send($crate::job::Event::Warning(&format!($($text)+))) };
}

pub(super) use {note, warning};
