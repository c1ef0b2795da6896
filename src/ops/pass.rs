//! What travels with one forward call.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use candle_core::{Tensor, TensorId, Var};
use parking_lot::Mutex;

use super::Collector;
use super::probe::{Probe, Probing, RowOwners};
use crate::engine::kernels::Pool;
use crate::engine::kernels::random::{derive, key_of};
use crate::engine::{Lengths, Mask};

/// The mode and the random stream of one forward call. Models keep neither, so they cannot be
/// left in the wrong mode.
#[derive(Clone, Default)]
pub struct Pass {
    /// The key of the training step; none in evaluation.
    key: Option<u64>,
    /// The optimizer steps before this one.
    step: usize,
    is_without_dropout: bool,
    /// The key of the training pass that an [untracked](Self::untracked) one was made from.
    dormant_key: Option<u64>,
    /// Whether it has dropout, but no gradients.
    is_rehearsal: bool,
    /// Whether the step is one batch on one rank.
    is_whole_step: bool,
    /// What the model has [surveyed](crate::train::Model::survey) of the whole step.
    survey: Option<Arc<[f64]>>,
    /// The place of the batch's first example within its optimizer step.
    first_example: usize,
    /// A number for each sequence of the batch, where an example has several.
    sequences: Option<Arc<[u64]>>,
    /// A key per token, from its example and position, once the lengths are known.
    token_keys: Option<Arc<[u64]>>,
    checkpointing: bool,
    /// The most tokens that a language model is to take at once, if not its default.
    part_tokens: Option<usize>,
    pub(super) pool: Pool,
    pub(super) collector: Option<Collector>,
    probe: Option<Probing>,
    /// What was computed from trainable tensors, if these cannot change while the pass is in use.
    constants: Option<Arc<Mutex<HashMap<TensorId, Lengths>>>>,
}

impl Pass {
    /// No dropout, and no graph for gradients.
    pub fn eval() -> Self {
        Self::default()
    }

    /// Dropout and gradients. The same `seed` and `step` draw the same dropout masks.
    pub fn train(seed: u64, step: usize) -> Self {
        Self { key: Some(derive(seed, step as u64)), step, ..Self::eval() }
    }

    /// Whether this is a training pass.
    pub fn is_training(&self) -> bool {
        self.key.is_some() && !self.is_rehearsal
    }

    /// Whether it is a training pass, or was made from one.
    pub(crate) fn is_in_step(&self) -> bool {
        self.key.or(self.dormant_key).is_some()
    }

    /// The sums over all ranks of the model's [survey](crate::train::Model::survey), if the trainer
    /// has made one.
    pub fn survey(&self) -> Option<&[f64]> {
        self.survey.as_deref()
    }

    pub(crate) fn with_survey(self, sums: Vec<f64>) -> Self {
        Self { survey: Some(sums.into()), ..self }
    }

    /// In training: the step's key, the steps before it, and the batch's place within it.
    pub(crate) fn place(&self) -> Option<(u64, usize, usize)> {
        Some((self.key?, self.step, self.first_example))
    }

    pub(crate) fn without_dropout(&self) -> Self {
        Self { is_without_dropout: true, ..self.clone() }
    }

    /// An evaluation pass that works in the same memory.
    pub(crate) fn untracked(&self) -> Self {
        let dormant_key = self.key.or(self.dormant_key);
        Self { key: None, dormant_key, collector: None, ..self.clone() }
    }

    /// A pass without gradients, which draws the masks of the training pass that this is or came from.
    pub(crate) fn rehearsal(&self) -> Self {
        Self { key: self.key.or(self.dormant_key), is_rehearsal: true, ..self.untracked() }
    }

    pub(crate) fn for_whole_step(self, is_whole_step: bool) -> Self {
        Self { is_whole_step, ..self }
    }

    pub(crate) fn is_whole_step(&self) -> bool {
        self.is_whole_step
    }

    /// The place of the batch's first example within its step or its evaluation.
    pub(crate) fn first_example(&self) -> usize {
        self.first_example
    }

    pub(crate) fn starting_at(&self, first_example: usize) -> Self {
        Self { first_example, ..self.clone() }
    }

    /// The pass for sequences with these places: of their example in the batch, and within that example.
    pub(crate) fn for_sequences(&self, places: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let number =
            |(example, index)| (self.first_example + example) as u64 + ((index as u64) << 32);
        Self { sequences: Some(places.into_iter().map(number).collect()), ..self.clone() }
    }

    /// Says that the rows of the layers' inputs are the tokens of examples of these lengths, one
    /// after another; otherwise each row counts as an example. Dropout then draws the same masks
    /// for an example however its batch is split.
    pub fn with_lengths(&self, lengths: impl IntoIterator<Item = usize>) -> Self {
        let lengths = Vec::from_iter(lengths);
        let token_keys = self.key.map(|key| {
            let number = |at: usize| {
                self.sequences.as_ref().map_or((self.first_example + at) as u64, |all| all[at])
            };
            let examples = lengths.iter().copied().zip((0..).map(number));
            examples
                .flat_map(|(len, example)| {
                    (0..len as u64).map(move |at| derive(derive(key, example), at))
                })
                .collect()
        });
        let owners =
            lengths.iter().zip(0..).flat_map(|(&len, example)| std::iter::repeat_n(example, len));
        self.over(token_keys, |_| RowOwners::Tokens(owners.collect()))
    }

    fn over(
        &self,
        token_keys: Option<Arc<[u64]>>,
        rows: impl FnOnce(RowOwners) -> RowOwners,
    ) -> Self {
        let probe = self.probe.clone().map(|own| Probing { rows: rows(own.rows), ..own });
        Self { token_keys, probe, ..self.clone() }
    }

    /// The pass for some of the tokens given to [`with_lengths`](Self::with_lengths).
    pub(crate) fn with_rows(&self, rows: &[u32]) -> Self {
        fn pick<T: Copy, C: FromIterator<T>>(all: &[T], rows: &[u32]) -> C {
            rows.iter().map(|&row| all[row as usize]).collect()
        }
        self.over(self.token_keys.as_ref().map(|keys| pick(keys, rows)), |owners| match owners {
            RowOwners::Tokens(all) => RowOwners::Tokens(pick(&all, rows)),
            other => other,
        })
    }

    /// The pass for these rows of a table that all examples of the step share.
    pub(crate) fn for_table(&self, rows: &[u32]) -> Self {
        let keys = |key| {
            rows.iter().map(|&row| derive(derive(key, key_of("table")), row.into())).collect()
        };
        self.over(self.key.map(keys), |_| RowOwners::Table)
    }

    /// The pass for one part of an optimizer step's examples.
    pub(crate) fn for_part(self, first_example: usize, checkpointing: bool, pool: &Pool) -> Self {
        Self { first_example, checkpointing, pool: pool.clone(), ..self }
    }

    /// The passes for parts of this batch that start at these examples, within one call.
    pub(crate) fn split(&self, starts: impl Iterator<Item = usize>) -> impl Iterator<Item = Self> {
        let whole =
            Self { constants: Some(self.constants.clone().unwrap_or_default()), ..self.clone() };
        starts
            .map(move |start| Self { first_example: whole.first_example + start, ..whole.clone() })
    }

    pub(crate) fn with_probe(&self, probe: Arc<dyn Probe>) -> Self {
        Self { probe: Some(Probing { probe, rows: RowOwners::Rows }), ..self.clone() }
    }

    pub(crate) fn probe(&self) -> Option<&Arc<dyn Probe>> {
        Some(&self.probe.as_ref()?.probe)
    }

    pub(crate) fn probing(&self) -> Option<Probing> {
        self.probe.clone()
    }

    /// An evaluation pass for many calls, between which nothing is trained.
    pub(crate) fn frozen() -> Self {
        Self { constants: Some(Arc::default()), ..Self::eval() }
    }

    /// The same pass with gradients.
    pub(crate) fn tracking(&self) -> Self {
        Self { key: Some(0), ..self.clone() }
    }

    /// What `compute` derives for `owner`: once if the pass is [frozen](Self::frozen).
    pub(crate) fn derived(&self, owner: &Var, compute: impl FnOnce() -> Lengths) -> Lengths {
        let Some(constants) = &self.constants else { return compute() };
        constants.lock().entry(owner.id()).or_insert_with(compute).clone()
    }

    pub(crate) fn checkpointing(&self) -> bool {
        self.checkpointing
    }

    pub(crate) fn in_parts_of(self, part_tokens: Option<usize>) -> Self {
        Self { part_tokens, ..self }
    }

    pub(crate) fn part_tokens(&self) -> Option<usize> {
        self.part_tokens
    }

    /// The same pass, whose variables leave their gradients with `collector` and not with candle.
    pub(crate) fn collected_by(self, collector: &Collector) -> Self {
        Self { collector: Some(collector.clone()), ..self }
    }

    /// A trainable tensor as this pass should use it: tracked only in training.
    pub(crate) fn tensor(&self, var: &Var) -> Tensor {
        if self.is_training() { var.as_tensor().clone() } else { var.as_detached_tensor() }
    }

    /// The dropout mask for `rows` rows at the named place in the model, if anything is dropped.
    pub(crate) fn mask(&self, place: &str, probability: f64, rows: usize) -> Option<Mask> {
        let key = self.key.filter(|_| probability > 0.0 && !self.is_without_dropout)?;
        let row_keys = match &self.token_keys {
            Some(keys) if keys.len() == rows => keys.clone(),
            _ => (0..rows).map(|row| derive(key, (self.first_example + row) as u64)).collect(),
        };
        Some(Mask { row_keys, layer_key: key_of(place), probability: probability as f32 })
    }
}

impl fmt::Debug for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pass").field("training", &self.is_training()).finish_non_exhaustive()
    }
}
