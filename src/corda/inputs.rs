//! Finds out which layers read the same input, and sums each input's covariance.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use crate::kernels::covariance::Covariances;
use crate::kernels::{Buffer, Matrix, vector};
use crate::lora::Target;
use crate::ops::{Owners, Probe};

/// Layers that are always called together, on one input.
#[derive(Clone)]
pub(super) struct Input {
    pub layers: Vec<Target>,
    /// Whether they read a table of distances in place of tokens. Layers that read both go by the tokens.
    is_table: bool,
    /// The calls of linear layers in a pass, up to the last of theirs.
    reach: usize,
}

impl Input {
    pub fn width(&self) -> usize {
        self.layers[0].base.cols()
    }
}

/// The calls of linear layers in one pass: their weights, and whether they read a table.
#[derive(Default)]
pub(super) struct Calls(Mutex<Vec<(Vec<Arc<Matrix>>, bool)>>);

impl Probe for Calls {
    fn input(&self, weights: &[&Arc<Matrix>], _: &Buffer, rows: &Owners) {
        let call = (weights.iter().copied().cloned().collect(), matches!(rows, Owners::Table));
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(call);
    }
}

impl Calls {
    /// In the order in which a pass is done with them.
    pub fn inputs(&self, targets: &[Target]) -> Vec<Input> {
        let calls = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut inputs = Vec::<(Vec<usize>, Input)>::new();
        for target in targets {
            let has_target = |&call: &usize| {
                calls[call].0.iter().any(|weight| Arc::ptr_eq(weight, &target.base))
            };
            let mut own: Vec<_> = (0..calls.len()).filter(has_target).collect();
            let is_table = !own.is_empty() && own.iter().all(|&call| calls[call].1);
            own.retain(|&call| calls[call].1 == is_table);
            match inputs.iter_mut().find(|(other, _)| *other == own && !own.is_empty()) {
                Some((_, input)) => input.layers.push(target.clone()),
                None => {
                    let reach = own.last().map_or(usize::MAX, |last| last + 1);
                    inputs.push((own, Input { layers: vec![target.clone()], is_table, reach }));
                }
            }
        }
        inputs.sort_by_key(|(_, input)| input.reach);
        inputs.into_iter().map(|(_, input)| input).collect()
    }
}

/// The covariances of some inputs.
pub(super) struct Sums {
    pub inputs: Vec<Input>,
    pub covariances: Covariances,
    /// For each input, its rows so far.
    pub tokens: Vec<AtomicUsize>,
    /// The calls in this batch's pass so far.
    pub calls: AtomicUsize,
}

impl Sums {
    pub fn new(inputs: Vec<Input>) -> Self {
        Self {
            covariances: Covariances::new(inputs.iter().map(Input::width)),
            tokens: inputs.iter().map(|_| AtomicUsize::new(0)).collect(),
            calls: AtomicUsize::new(0),
            inputs,
        }
    }
}

impl Probe for Sums {
    fn input(&self, weights: &[&Arc<Matrix>], x: &Buffer, rows: &Owners) {
        self.calls.fetch_add(1, Relaxed);
        for (index, input) in self.inputs.iter().enumerate() {
            let is_read = weights.iter().any(|weight| Arc::ptr_eq(weight, &input.layers[0].base));
            if is_read && input.is_table == matches!(rows, Owners::Table) {
                let divisors = rows.examples(x.rows()).into_iter().flat_map(|rows| {
                    std::iter::repeat_n(
                        divisor(&x[rows.start * x.cols()..rows.end * x.cols()]),
                        rows.len(),
                    )
                });
                self.covariances.add(index, x, &divisors.collect::<Vec<_>>());
                self.tokens[index].fetch_add(x.rows(), Relaxed);
            }
        }
    }

    fn is_done(&self) -> bool {
        self.inputs.iter().all(|input| input.reach <= self.calls.load(Relaxed))
    }
}

/// What an example's inputs are divided by: as in PEFT, the size of the greatest of them. That can
/// be zero where all are negative, so it is kept within a factor of the largest magnitude.
fn divisor(values: &[f32]) -> f32 {
    vector::max(values).abs().max(1e-3 * vector::absmax(values)).max(f32::MIN_POSITIVE)
}
