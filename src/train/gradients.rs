//! The loss and the gradients of one step: over its batches, and over the ranks.

use candle_core::{DType, Tensor, Var};
use serde::{Deserialize, Serialize};

use super::cluster::{flattened, shaped};
use super::metrics::MetricSums;
use super::{Metrics, Model, TrainConfig, Trainer};
use crate::engine::kernels::parallel;
use crate::engine::{Backend, Floats};
use crate::error::{Result, ensure};
use crate::nn::Pass;
use crate::ops::Collector;
use crate::wording::some_of;

/// Sums over all supervised tokens of a step.
pub(super) struct Totals {
    pub loss: f64,
    pub count: usize,
    pub metrics: Metrics,
    pub gradients: Vec<Tensor>,
    /// The squared norm of each.
    pub squares: Vec<f64>,
}

/// What a rank tells the others of its share.
#[derive(Default, Serialize, Deserialize)]
struct Tally {
    /// As bits, since it may be NaN.
    loss: u64,
    count: usize,
    metrics: MetricSums,
    /// The parameters without a gradient, unless it had nothing to learn from.
    missing: Vec<usize>,
}

impl Trainer {
    /// It waits for the device once, at its end.
    pub(super) fn totals<M: Model>(
        &self,
        model: &M,
        examples: &[&M::Example],
        parameters: &[(String, Var)],
        backend: &Backend,
    ) -> Result<Totals> {
        let (collector, mut own) = (Collector::default(), Tally::default());
        let (mut loss, mut unread) = (0.0, Vec::new());
        let round = model.steps_per_sample();
        for (batch, pass) in self.batches(model, examples)? {
            if self.optimizer.updates().is_multiple_of(round.unwrap_or(1)) {
                self.check_stop()?;
            }
            let part = model.loss(batch, &pass.collected_by(&collector))?;
            own.metrics.add_all(&part.metrics);
            if part.count == 0 {
                continue;
            } else if part.sum.device().is_cpu() {
                loss += part.value()?;
            } else {
                unread.push(part.scalar()?.to_dtype(DType::F32)?);
            }
            own.count += part.count;
            collector.backward(&part.sum, parameters.iter().map(|(_, var)| var))?;
        }
        let mut gradients = Vec::new();
        for (index, (_, var)) in parameters.iter().enumerate() {
            let gradient = collector.take(var)?;
            let is_due = own.count > 0 && round.is_none();
            own.missing.extend((gradient.is_none() && is_due).then_some(index));
            gradients.push(gradient.map_or_else(|| var.zeros_like(), Ok)?);
        }

        let is_alone = self.cluster.size() == 1;
        let wanted = match (is_alone, backend.is_fused()) {
            (true, true) => Vec::new(),
            (true, false) => vec![backend.primitives().squares(&gradients)?],
            (false, true) => gradients.clone(),
            (false, false) => vec![backend.tensors.flattened(&gradients)?],
        };
        let mut read = flattened(&[wanted, unread.clone()].concat())?;
        loss += read.drain(read.len() - unread.len()..).map(f64::from).sum::<f64>();
        let tallies =
            self.cluster.exchange("taking a step", Tally { loss: loss.to_bits(), ..own })?;
        check(&tallies, parameters)?;

        let squares = if !is_alone {
            self.cluster.sum(&mut read);
            let mut rest = &read[..];
            let parts = Vec::from_iter(
                gradients.iter().filter_map(|one| rest.split_off(..one.elem_count())),
            );
            let squares = parallel::map(parts, squares);
            gradients = shaped(read, &gradients)?;
            squares
        } else if backend.is_fused() {
            parallel::map(&gradients, |gradient| squares(&Floats::of(gradient)))
        } else {
            read.chunks(read.len() / gradients.len())
                .map(|parts| parts.iter().copied().map(f64::from).sum())
                .collect()
        };
        let loss = tallies.iter().map(|tally| f64::from_bits(tally.loss)).sum();
        Ok(Totals {
            loss,
            count: tallies.iter().map(|tally| tally.count).sum(),
            metrics: MetricSums::means(tallies.iter().map(|tally| &tally.metrics))?,
            gradients,
            squares,
        })
    }

    /// This rank's. An example's dropout goes by its place in the whole step.
    fn batches<'a, 'e, M: Model>(
        &self,
        model: &M,
        examples: &'a [&'e M::Example],
    ) -> Result<impl Iterator<Item = (&'a [&'e M::Example], Pass)>> {
        let TrainConfig { seed, batch_size, gradient_checkpointing, .. } = self.config;
        let own = self.cluster.share(examples.iter().map(|example| model.tokens(example)));
        let size = match self.cluster.size() {
            1 => batch_size,
            _ => own.len().div_ceil(examples.len().div_ceil(batch_size).max(1)).max(1),
        };
        let pass =
            Pass::train(seed, self.optimizer.updates()).in_parts_of(self.config.micro_batch_tokens);
        let is_whole = self.cluster.size() == 1 && examples.len() <= batch_size;
        let pass = pass.for_part(0, gradient_checkpointing, &self.pool).for_whole_step(is_whole);
        let pass = self.surveyed(model, examples, own.clone(), pass)?;
        Ok(examples[own.clone()].chunks(size).zip(own.step_by(size)).map(move |(batch, first)| {
            (batch, pass.clone().for_part(first, gradient_checkpointing, &self.pool))
        }))
    }
}

fn check(tallies: &[Tally], parameters: &[(String, Var)]) -> Result<()> {
    let learners = Vec::from_iter(tallies.iter().filter(|tally| tally.count > 0));
    ensure!(
        !learners.is_empty(),
        Data,
        "the step's examples have no supervised token to learn from"
    );
    let missing = learners[0]
        .missing
        .iter()
        .filter(|index| learners.iter().all(|tally| tally.missing.contains(index)));
    let missing = Vec::from_iter(missing.map(|&index| &parameters[index].0));
    ensure!(
        missing.is_empty(),
        Model,
        "no gradient reached {}. Either the loss does not use these layers, or an op after them cuts the graph, as `detach` \
         and candle's fused norms, softmax and RoPE do",
        some_of(missing, ", ")
    );
    Ok(())
}

/// The sum of the squares, in parts that the compiler can take side by side.
fn squares(values: &[f32]) -> f64 {
    let mut parts = [0.0; 8];
    for chunk in values.chunks(parts.len()) {
        parts.iter_mut().zip(chunk).for_each(|(part, &value)| *part += f64::from(value).powi(2));
    }
    parts.iter().sum()
}
