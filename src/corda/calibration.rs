//! The settings of a calibration.

use std::fmt;
use std::sync::Arc;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use crate::engine::kernels::random::{derive, key_of};
use crate::error::{Result, ensure};

/// How much data [`inject`](super::inject) takes, and in how much memory.
#[derive(Clone)]
#[must_use]
pub struct Calibration {
    tokens: Option<usize>,
    pub(super) batch_size: usize,
    pub(super) memory: usize,
    on_progress: Arc<dyn Fn(Progress) + Send + Sync>,
}

/// How far a calibration is.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Progress {
    /// The model is reading the data.
    #[non_exhaustive]
    Reading {
        /// The examples so far, over all passes.
        done: usize,
        /// The examples, times the passes.
        total: usize,
    },
    /// The layers of one pass are being decomposed.
    #[non_exhaustive]
    Decomposing {
        /// The layers so far, over all passes.
        done: usize,
        /// All layers.
        total: usize,
    },
}

impl Default for Calibration {
    fn default() -> Self {
        Self { tokens: None, batch_size: 8, memory: 1 << 30, on_progress: Arc::new(|_| {}) }
    }
}

impl Calibration {
    /// The defaults, which each setter names.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes examples in a seeded order until they hold this many tokens; `usize::MAX` takes all.
    /// By default it is four for each input of the widest target.
    pub fn tokens(self, tokens: usize) -> Self {
        Self { tokens: Some(tokens), ..self }
    }

    /// The examples that go through the model at once; 8. It changes the result only by rounding.
    pub fn batch_size(self, examples: usize) -> Self {
        Self { batch_size: examples, ..self }
    }

    /// The bytes for covariances and for decomposing; 1 GiB. Layers that do not fit together take
    /// another pass over the data, with the same result. One layer gets what it needs regardless.
    pub fn memory(self, bytes: usize) -> Self {
        Self { memory: bytes, ..self }
    }

    /// Is called as the work goes on, from any thread.
    pub fn on_progress(self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { on_progress: Arc::new(report), ..self }
    }

    pub(super) fn report(&self, progress: Progress) {
        (self.on_progress)(progress);
    }

    pub(super) fn validate(&self) -> Result<()> {
        ensure!(self.batch_size > 0, Config, "the calibration's batch size must be at least 1");
        ensure!(self.tokens != Some(0), Config, "the calibration needs at least 1 token");
        Ok(())
    }

    /// As many tokens as inputs only just reach full rank. With four times as many, the spread
    /// that sampling adds to the eigenvalues falls to a factor of nine (Marchenko and Pastur).
    pub(super) fn needed_tokens(width: usize) -> usize {
        4 * width
    }

    /// A sample of `data`, since a file's first examples are often all of one kind.
    pub(super) fn choose<'a, E>(
        &self,
        data: &'a [E],
        widest: usize,
        seed: u64,
        tokens: impl Fn(&E) -> usize,
    ) -> Vec<&'a E> {
        let mut chosen: Vec<_> = data.iter().collect();
        chosen.shuffle(&mut ChaCha8Rng::seed_from_u64(derive(seed, key_of("calibration"))));
        let mut missing = self.tokens.unwrap_or(Self::needed_tokens(widest));
        let last = chosen.iter().position(|example| {
            missing = missing.saturating_sub(tokens(example));
            missing == 0
        });
        chosen.truncate(last.map_or(usize::MAX, |last| last + 1));
        chosen
    }
}

impl fmt::Debug for Calibration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Calibration")
            .field("tokens", &self.tokens)
            .field("batch_size", &self.batch_size)
            .field("memory", &self.memory)
            .finish_non_exhaustive()
    }
}
