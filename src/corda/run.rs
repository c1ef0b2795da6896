//! Works through the layers in groups that fit the memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rayon::prelude::*;

use super::inputs::{Calls, Input, Sums};
use super::{Calibration, LayerReport, Progress};
use crate::engine::kernels::covariance::Covariances;
use crate::engine::kernels::{heap, spectrum};
use crate::error::{Result, ensure, error};
use crate::lora::{LoraConfig, Started, Target};
use crate::nn::Pass;
use crate::train::Model;

/// The share of a covariance's mean diagonal that is added to its diagonal: the first of these
/// that makes it positive definite. The first is PEFT's.
const DAMPINGS: [f64; 5] = [0.01, 0.02, 0.04, 0.08, 0.16];

pub(super) struct Found {
    pub starts: Vec<Started>,
    pub layers: Vec<LayerReport>,
    pub passes: usize,
}

pub(super) fn all<M: Model>(
    model: &M,
    examples: &[&M::Example],
    targets: &[Target],
    config: &LoraConfig,
    calibration: &Calibration,
) -> Result<Found> {
    let calls = Arc::new(Calls::default());
    model.outputs(&examples[..1], &Pass::eval().with_probe(calls.clone()))?;
    let (groups, workers) = schedule(calls.inputs(targets), calibration.memory);

    let (passes, mut read, decomposed) = (groups.len(), 0, AtomicUsize::new(0));
    let on_layer = || {
        let done = decomposed.fetch_add(1, Relaxed) + 1;
        calibration.report(Progress::Decomposing { done, total: targets.len() });
    };
    let mut found = Vec::new();
    for group in groups {
        let sums = Arc::new(Sums::new(group));
        let pass = Pass::eval().with_probe(sums.clone());
        for batch in examples.chunks(calibration.batch_size) {
            sums.calls.store(0, Relaxed);
            model.outputs(batch, &pass).map_err(|fault| fault.at("the calibration data"))?;
            read += batch.len();
            calibration.report(Progress::Reading { done: read, total: passes * examples.len() });
        }
        drop(pass);
        sums.fetch()?;
        heap::release();
        let next = AtomicUsize::new(0);
        let work = |_| {
            let indices = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
            let indices = indices.take_while(|&index| index < sums.inputs.len());
            indices
                .map(|index| (index, decompose(&sums, index, config, &on_layer)))
                .inspect(|_| heap::release())
                .collect::<Vec<_>>()
        };
        let mut results: Vec<_> = (0..workers).into_par_iter().flat_map_iter(work).collect();
        results.sort_by_key(|(index, _)| *index);
        for (_, layers) in results {
            found.extend(layers?);
        }
    }
    found.sort_by_cached_key(|((path, _), _)| {
        targets.iter().position(|target| target.layer.path == *path)
    });
    let (starts, layers) = found.into_iter().unzip();
    Ok(Found { starts, layers, passes })
}

/// The inputs of each pass, and how many are decomposed at once. That gets up to half the memory.
fn schedule(inputs: Vec<Input>, memory: usize) -> (Vec<Vec<Input>>, usize) {
    let workspace = |input: &Input| {
        size_of::<f64>() * input.width().pow(2)
            + input.layers.iter().map(Target::workspace).max().unwrap_or(0)
    };
    let workspace = inputs.iter().map(workspace).max().unwrap_or(1);
    let workers = (memory / 2 / workspace).clamp(1, rayon::current_num_threads());
    let room = memory.saturating_sub(workers * workspace).max(memory / 2);
    let (mut groups, mut used) = (Vec::<Vec<Input>>::new(), 0);
    for input in inputs {
        let bytes = Covariances::bytes(input.width());
        match groups.last_mut().filter(|_| used + bytes <= room) {
            Some(group) => group.push(input),
            None => {
                groups.push(vec![input]);
                used = 0;
            }
        }
        used += bytes;
    }
    (groups, workers)
}

fn decompose(
    sums: &Sums,
    index: usize,
    config: &LoraConfig,
    on_layer: &impl Fn(),
) -> Result<Vec<(Started, LayerReport)>> {
    let (layers, tokens) = (&sums.inputs[index].layers, sums.tokens[index].load(Relaxed));
    let path = &layers[0].layer.path;
    ensure!(
        tokens > 0,
        Data,
        "no calibration data reached `{path}`, so CorDA cannot start it. It sees only layers of this crate that the model calls, and none of a hosted model"
    );
    let damped = |damping| sums.covariances.damped(index, damping);
    let found = DAMPINGS
        .into_iter()
        .find_map(|damping| Some((damping, spectrum::condition(damped(damping))?)));
    let (damping, condition) = found.ok_or_else(|| match damped(0.0) {
        sum if !sum.is_all_finite() => {
            error!(NonFinite, "the inputs of `{path}` on the calibration data are not finite")
        }
        sum if sum.norm_max() == 0.0 => {
            error!(Data, "the inputs of `{path}` are zero on all the calibration data")
        }
        _ => error!(
            NonFinite,
            "the covariance of the inputs of `{path}` stays singular however it is damped"
        ),
    })?;
    let covariance = damped(damping);
    let start = |target: &Target| {
        let started = target.under(covariance.as_ref(), config)?;
        on_layer();
        let (path, inputs) = (target.layer.path.clone(), target.layer.inputs);
        Ok((started, LayerReport { path, inputs, tokens, damping, condition }))
    };
    layers.iter().map(start).collect()
}
