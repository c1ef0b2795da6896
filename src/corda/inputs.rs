//! Finds out which layers read the same input, and sums each input's covariance.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use candle_core::{DType, Result, Tensor};
use parking_lot::Mutex;

use crate::engine::kernels::covariance::Covariances;
use crate::engine::kernels::{Buffer, Matrix, vector};
use crate::engine::{Backend, Sum, Term};
use crate::lora::Target;
use crate::ops::{Probe, RowOwners};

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
    fn input(&self, weights: &[&Arc<Matrix>], _: &Buffer, rows: &RowOwners) {
        let call = (weights.iter().copied().cloned().collect(), matches!(rows, RowOwners::Table));
        self.0.lock().push(call);
    }
}

impl Calls {
    /// In the order in which a pass is done with them.
    pub fn inputs(&self, targets: &[Target]) -> Vec<Input> {
        let calls = self.0.lock();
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
    /// The sums on a device, until they are [fetched](Self::fetch).
    placed: Mutex<Vec<Option<Tensor>>>,
}

impl Sums {
    pub fn new(inputs: Vec<Input>) -> Self {
        Self {
            covariances: Covariances::new(inputs.iter().map(Input::width)),
            tokens: inputs.iter().map(|_| AtomicUsize::new(0)).collect(),
            calls: AtomicUsize::new(0),
            placed: Mutex::new(vec![None; inputs.len()]),
            inputs,
        }
    }

    /// Counts a call, and gives the inputs that it is for.
    fn read_by(&self, weights: &[&Arc<Matrix>], rows: &RowOwners, count: usize) -> Vec<usize> {
        self.calls.fetch_add(1, Relaxed);
        let is_read = |&index: &usize| {
            let Input { layers, is_table, .. } = &self.inputs[index];
            weights.iter().any(|weight| Arc::ptr_eq(weight, &layers[0].base))
                && *is_table == matches!(rows, RowOwners::Table)
        };
        let read = Vec::from_iter((0..self.inputs.len()).filter(is_read));
        read.iter().for_each(|&index| _ = self.tokens[index].fetch_add(count, Relaxed));
        read
    }

    /// Moves what a device has summed into `covariances`.
    pub fn fetch(&self) -> Result<()> {
        let mut placed = self.placed.lock();
        for (index, sum) in placed.iter_mut().enumerate() {
            if let Some(sum) = sum.take() {
                self.covariances.add_sum(index, &sum.flatten_all()?.to_vec1()?);
            }
        }
        Ok(())
    }
}

impl Probe for Sums {
    fn input(&self, weights: &[&Arc<Matrix>], x: &Buffer, rows: &RowOwners) {
        for index in self.read_by(weights, rows, x.rows()) {
            let divisors = rows.examples(x.rows()).into_iter().flat_map(|rows| {
                let values = &x[rows.start * x.cols()..rows.end * x.cols()];
                std::iter::repeat_n(divisor(values), rows.len())
            });
            self.covariances.add(index, x, &divisors.collect::<Vec<_>>());
        }
    }

    fn placed_input(
        &self,
        weights: &[&Arc<Matrix>],
        x: &Tensor,
        rows: &RowOwners,
        backend: &Backend,
    ) -> Result<()> {
        for index in self.read_by(weights, rows, x.dim(0)?) {
            let examples = rows
                .examples(x.dim(0)?)
                .into_iter()
                .map(|rows| divided(&x.narrow(0, rows.start, rows.len())?));
            let x = Tensor::cat(&examples.collect::<Result<Vec<_>>>()?, 0)?;
            let sum = &mut self.placed.lock()[index];
            let more = Sum { start: sum.take(), terms: vec![Term::new(&x.t()?, x.clone())] };
            *sum = Some(backend.primitives().products(&[more], DType::F32)?);
        }
        Ok(())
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

/// One example's inputs over their [`divisor`], on their device.
fn divided(x: &Tensor) -> Result<Tensor> {
    let x = x.to_dtype(DType::F32)?;
    let floor = (x.abs()?.max_all()? * 1e-3)?.maximum(f32::MIN_POSITIVE)?;
    x.broadcast_div(&x.max_all()?.abs()?.maximum(&floor)?)
}
