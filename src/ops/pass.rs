//! What travels with one forward call.

use std::fmt;
use std::sync::Arc;

use candle_core::{Tensor, Var};

use super::Mask;
use crate::kernels::random::{derive, key_of};
use crate::kernels::{Buffer, Matrix, Pool};

/// Looks into a pass over the base model. No adapter takes part in such a pass.
pub(crate) trait Probe: Send + Sync {
    /// The matrix that a layer uses in place of its `base`.
    fn weight(&self, base: &Arc<Matrix>) -> Arc<Matrix>;

    /// Sees what a linear layer is about to multiply by such a `weight`.
    fn input(&self, weight: &Arc<Matrix>, x: &Buffer);
}

/// The mode and the random stream of one forward call. Models keep neither, so they cannot be
/// left in the wrong mode.
#[derive(Clone)]
pub struct Pass {
    /// The key of the training step; none in evaluation.
    key: Option<u64>,
    /// The place of the batch's first example within its optimizer step.
    first_example: usize,
    /// A key per token, from its example and position, once the lengths are known.
    token_keys: Option<Arc<[u64]>>,
    checkpointing: bool,
    pool: Pool,
    probe: Option<Arc<dyn Probe>>,
}

impl Pass {
    /// No dropout, and no graph for gradients.
    pub fn eval() -> Self {
        Self {
            key: None,
            first_example: 0,
            token_keys: None,
            checkpointing: false,
            pool: Pool::default(),
            probe: None,
        }
    }

    /// Dropout and gradients. The same `seed` and `step` draw the same dropout masks.
    pub fn train(seed: u64, step: usize) -> Self {
        Self { key: Some(derive(seed, step as u64)), ..Self::eval() }
    }

    /// Whether this is a training pass.
    pub fn is_training(&self) -> bool {
        self.key.is_some()
    }

    /// Says that the rows of the layers' inputs are the tokens of examples of these lengths, one
    /// after another; otherwise each row counts as an example. Dropout then draws the same masks
    /// for an example however its batch is split.
    pub fn with_lengths(&self, lengths: impl IntoIterator<Item = usize>) -> Self {
        let token_keys = self.key.map(|key| {
            let examples = lengths.into_iter().zip(self.first_example as u64..);
            examples
                .flat_map(|(len, example)| {
                    (0..len as u64).map(move |at| derive(derive(key, example), at))
                })
                .collect()
        });
        Self { token_keys, ..self.clone() }
    }

    /// The pass for some of the tokens given to [`with_lengths`](Self::with_lengths).
    pub(crate) fn with_rows(&self, rows: &[u32]) -> Self {
        let token_keys = self
            .token_keys
            .as_ref()
            .map(|keys| rows.iter().map(|&row| keys[row as usize]).collect());
        Self { token_keys, ..self.clone() }
    }

    /// The pass for these rows of a table that all examples of the step share.
    pub(crate) fn for_table(&self, rows: &[u32]) -> Self {
        let keys = |key| {
            rows.iter().map(|&row| derive(derive(key, key_of("table")), row.into())).collect()
        };
        Self { token_keys: self.key.map(keys), ..self.clone() }
    }

    /// The pass for one part of an optimizer step's examples.
    pub(crate) fn for_part(self, first_example: usize, checkpointing: bool, pool: &Pool) -> Self {
        Self { first_example, checkpointing, pool: pool.clone(), ..self }
    }

    pub(crate) fn with_probe(&self, probe: Arc<dyn Probe>) -> Self {
        Self { probe: Some(probe), ..self.clone() }
    }

    pub(crate) fn probe(&self) -> Option<&Arc<dyn Probe>> {
        self.probe.as_ref()
    }

    pub(crate) fn checkpointing(&self) -> bool {
        self.checkpointing
    }

    pub(super) fn pool(&self) -> &Pool {
        &self.pool
    }

    /// A trainable tensor as this pass should use it: tracked only in training.
    pub(crate) fn tensor(&self, var: &Var) -> Tensor {
        if self.is_training() { var.as_tensor().clone() } else { var.as_detached_tensor() }
    }

    /// The dropout mask for `rows` rows at the named place in the model, if anything is dropped.
    pub(crate) fn mask(&self, place: &str, probability: f64, rows: usize) -> Option<Mask> {
        let key = self.key.filter(|_| probability > 0.0)?;
        let keys = match &self.token_keys {
            Some(keys) if keys.len() == rows => keys.clone(),
            _ => (0..rows).map(|row| derive(key, (self.first_example + row) as u64)).collect(),
        };
        Some(Mask::new(keys, key_of(place), probability as f32))
    }
}

impl fmt::Debug for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pass").field("training", &self.is_training()).finish_non_exhaustive()
    }
}
