//! A language model under any loss of its tokens' log-probabilities. Examples that begin alike, as
//! the replies to one prompt do, share the rows of that beginning, forward and backward.

use std::sync::Arc;

use candle_core::Tensor;
use parking_lot::Mutex;

use super::causal_lm::{CausalLm, apart, scored_len, supervised};
use super::prefixes::common_len;
use super::tokens::{self, Tokens};
use crate::data::Example;
use crate::engine::kernels::gemm::FEW_ROWS;
use crate::error::Result;
use crate::nn::Pass;
use crate::ops::{AnyOp, Criterion, LogProbs, chain};

/// The log-probabilities of each example's supervised tokens.
type PerExample = Vec<Vec<f32>>;

/// The CPU's kernels round otherwise for fewer rows, so a part is filled up to so many. A token's
/// log-probability then has the same bits in any batch, except in a mixture of experts.
const LEAST_ROWS: usize = FEW_ROWS + 1;

/// At most so many rows go through the model for these examples together.
pub(crate) fn rows_of(examples: &[Example]) -> usize {
    let mut before: &[u32] = &[];
    let own = examples.iter().map(|example| {
        let ids = &example.ids()[..scored_len(example)];
        ids.len() - common_len(std::mem::replace(&mut before, ids), ids)
    });
    own.sum()
}

impl CausalLm {
    /// The sum of the losses of `units`, without dropout, and the log-probabilities that they were
    /// made of. A unit's examples go through the model together. `loss` gets the place of its first
    /// example among all, and its log-probabilities, and returns the loss and its slope in each.
    pub(crate) fn loss_of(
        &self,
        units: &[&[Example]],
        pass: &Pass,
        loss: impl Fn(usize, &[Vec<f32>]) -> (f64, Vec<f32>) + Send + Sync + 'static,
    ) -> Result<(Tensor, PerExample)> {
        if units.is_empty() {
            return Ok((Tensor::new(0f32, self.backend().device())?, Vec::new()));
        }
        let count = units.iter().map(|unit| unit.len()).sum();
        let (loss, found) = (Arc::new(loss), Arc::new(Mutex::new(vec![Vec::new(); count])));
        let most = tokens::part_tokens(pass.part_tokens(), self.backend());
        let parts = tokens::parts(units.iter().map(|unit| rows_of(unit)), most);
        let (mut total, mut first, pass) = (Vec::new(), 0, &pass.without_dropout());
        for (part, pass) in parts.iter().zip(pass.split(parts.iter().map(|part| part.start))) {
            let units = &units[part.clone()];
            let examples = Vec::from_iter(units.iter().copied().flatten());
            let sizes = Vec::from_iter(units.iter().map(|unit| unit.len()));
            let counts = Vec::from_iter(examples.iter().map(|example| example.targets().count()));
            let (loss, found) = (loss.clone(), found.clone());
            let of_part = move |values: Vec<f32>| {
                let (rows, mut values, mut found) =
                    (values.len(), values.into_iter(), found.lock());
                for (own, &count) in found[first..].iter_mut().zip(&counts) {
                    *own = values.by_ref().take(count).collect();
                }
                let (mut sum, mut slopes, mut at) = (0.0, Vec::new(), first);
                for size in &sizes {
                    let (own, own_slopes) = loss(at, &found[at..at + size]);
                    (sum, at) = (sum + own, at + size);
                    slopes.extend(own_slopes);
                }
                slopes.resize(rows, 0.0);
                (sum, slopes)
            };
            total.push(self.part(&examples, &pass, of_part)?);
            first += examples.len();
        }
        let sum = tokens::total(total, pass, self.backend())?;
        let log_probs = found.lock().clone();
        Ok((sum, log_probs))
    }

    /// Those log-probabilities alone, without gradients.
    pub(crate) fn log_probs_of(&self, units: &[&[Example]], pass: &Pass) -> Result<PerExample> {
        Ok(self.loss_of(units, &pass.untracked(), |_, _| (0.0, Vec::new()))?.1)
    }

    fn part(
        &self,
        examples: &[&Example],
        pass: &Pass,
        loss: impl Fn(Vec<f32>) -> (f64, Vec<f32>) + Send + Sync + 'static,
    ) -> Result<AnyOp> {
        examples.iter().try_for_each(|example| self.check_example(example))?;
        let (tokens, own_rows) = self.tokens_of(examples, pass);
        let (mut rows, mut targets) = supervised(examples, &own_rows);
        for list in [&mut rows, &mut targets] {
            list.resize(list.len().max(LEAST_ROWS), 0);
        }
        let head = |pass: &Pass| -> AnyOp {
            Arc::new(Criterion { op: Arc::new(LogProbs(self.scores(targets, pass))), loss })
        };
        Ok(chain(self.stages(&tokens, &rows, head)))
    }

    /// With the rows of each example.
    fn tokens_of(&self, examples: &[&Example], pass: &Pass) -> (Tokens<'_>, Vec<Vec<u32>>) {
        let mut sequences = Vec::from_iter(examples.iter().map(|it| &it.ids()[..scored_len(it)]));
        if !self.turns_alike(examples) {
            return apart(examples, pass);
        }
        let shared = Tokens::sharing(&sequences, pass);
        if shared.0.len() >= LEAST_ROWS {
            return shared;
        }
        let filling = Vec::from_iter(0..LEAST_ROWS.min(self.vocab_size()) as u32);
        sequences.extend(filling.chunks(1));
        Tokens::sharing(&sequences, pass)
    }
}
