//! The settings of the loss.

use crate::error::{Result, ensure};

/// Each size has a metric of its own.
const MOST_SIZES: usize = 6;

/// The settings of [`Contrastive`](super::Contrastive).
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct ContrastiveConfig {
    pub(super) scale: f64,
    matryoshka: Vec<usize>,
}

impl Default for ContrastiveConfig {
    fn default() -> Self {
        Self { scale: 20.0, matryoshka: Vec::new() }
    }
}

impl ContrastiveConfig {
    /// The defaults of sentence-transformers.
    pub fn new() -> Self {
        Self::default()
    }

    /// The factor on each cosine, which is one over the temperature; 20.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale, ..self }
    }

    /// Adds the loss of the vectors' first so many values, for each of these sizes, so that the
    /// vectors can be cut to them. The loss of the whole vectors always counts.
    pub fn matryoshka(self, sizes: impl IntoIterator<Item = usize>) -> Self {
        Self { matryoshka: sizes.into_iter().collect(), ..self }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let scale = self.scale;
        ensure!(
            scale > 0.0 && scale.is_finite(),
            Config,
            "`.scale(..)` must be above 0, not {scale}"
        );
        ensure!(
            self.matryoshka.len() <= MOST_SIZES,
            Config,
            "`.matryoshka(..)` takes up to {MOST_SIZES} sizes"
        );
        Ok(())
    }

    /// All that have a loss, from the `whole` down.
    pub(super) fn sizes(&self, whole: usize) -> Result<Vec<usize>> {
        let mut sizes = [&self.matryoshka[..], &[whole]].concat();
        for size in &sizes {
            ensure!(
                (1..=whole).contains(size),
                Config,
                "a vector has {whole} values, so `.matryoshka(..)` cannot have the size {size}"
            );
        }
        sizes.sort_unstable_by_key(|&size| std::cmp::Reverse(size));
        sizes.dedup();
        Ok(sizes)
    }
}
