//! Compares a quantized model with its dense original, which is read one block at a time.

use std::sync::Arc;

use candle_core::{IndexOp, Tensor};
use parking_lot::Mutex;

use super::CausalLm;
use super::tokens::run;
use crate::arch::HEAD;
use crate::checkpoint::Weights;
use crate::data::Example;
use crate::engine::Array;
use crate::engine::kernels::{Buffer, Matrix};
use crate::error::{Result, ensure};
use crate::nn::matching::block_index;
use crate::nn::{Kind, Pass, for_each_weight};
use crate::ops::{self, Probe, RowOwners};
use crate::quant::{self, OutputError, Report, TiedMatrix};

/// Examples that go through a block at once.
const BATCH: usize = 8;

impl CausalLm {
    /// Measures what quantization did to the base model, without any adapter: the bytes, the error
    /// of each layer and, if there are `examples`, the loss on them before and after.
    ///
    /// The dense weights are read from the checkpoint again, a block at a time. It costs about two
    /// evaluations of the examples, of which a few hundred tokens are enough. A merged adapter is an error.
    pub fn quantization_report(&self, examples: &[Example]) -> Result<Report> {
        for_each_weight(self, |path, weight| {
            ensure!(
                !weight.is_merged(),
                Config,
                "`{path}` has a merged adapter, so the checkpoint is not its original; unmerge it, or use the report of `quant::quantize`"
            );
            Ok(())
        })?;
        let examples: Vec<_> = examples.iter().filter(|example| example.is_supervised()).collect();
        let batches: Vec<_> = examples.chunks(BATCH).collect();
        let tokens = examples.iter().map(|example| example.targets().count()).sum();
        let mean = |scores: Vec<Tensor>| {
            let sums =
                scores.iter().map(|score| Ok(f64::from(score.i((0, 0))?.to_scalar::<f32>()?)));
            sums.sum::<Result<f64>>().map(|sum| (tokens > 0).then(|| sum / tokens as f64))
        };
        let pass = Pass::eval().with_probe(Arc::new(Originals::default()));
        let after =
            batches.iter().map(|batch| run(self.loss_stages(batch, &pass)?, &pass, self.backend()));
        let mut report =
            Report { tokens, loss_after: mean(after.collect::<Result<_>>()?)?, ..Report::new() };

        let mut weights = Weights::open(&self.checkpoint, &format!("{}.", self.body.0))?;
        let all = quant::matrices(self, |weight| &weight.base)?;
        let (quantized, dense): (Vec<_>, Vec<_>) =
            all.iter().partition(|shared| shared.matrix.format().is_some());
        for TiedMatrix { paths, matrix, .. } in dense {
            report.add(&paths[0], Some(matrix), matrix);
        }
        if weights.is_quantized() {
            quantized.iter().for_each(|shared| report.add(&shared.paths[0], None, &shared.matrix));
            return Ok(report);
        }

        // The embeddings, each block, and the head. A tied matrix is in the first and the last.
        let last = self.body.blocks.len() + 1;
        let stage_of = |path: &str| match block_index(path, &[]) {
            Ok(Some(block)) => block + 1,
            _ if path == HEAD => last,
            _ => 0,
        };
        let mut activations = vec![ops::nothing(self.backend())?; batches.len()];
        for stage in 0..=last {
            let mut originals = Originals::default();
            for shared in &quantized {
                if shared.paths.iter().any(|path| stage_of(path) == stage) {
                    let dense = Arc::new(read_dense(&mut weights, shared)?);
                    let (path, base) = (shared.paths[0].clone(), shared.matrix.clone());
                    let quantized = base.on_host()?;
                    if stage_of(&path) == stage {
                        report.add(&path, Some(&dense), &quantized);
                    }
                    let error = OutputError::new(stage == last).into();
                    originals.0.push(Original { path, base, dense, quantized, error });
                }
            }
            let originals = Arc::new(originals);
            let pass = pass.with_probe(originals.clone());
            for (x, batch) in activations.iter_mut().zip(&batches) {
                let op = self.loss_stages(batch, &pass)?.swap_remove(stage);
                *x = ops::apply(op, x, &pass, self.backend())?;
            }
            for Original { path, error, .. } in &originals.0 {
                let error = error.lock().value();
                let layer = report.layers.iter_mut().find(|layer| layer.path == *path);
                if let Some(layer) = layer {
                    layer.output_error = error;
                }
            }
        }
        let place = |path: &str| quantized.iter().position(|shared| shared.paths[0] == path);
        report.layers.sort_by_cached_key(|layer| place(&layer.path));
        report.loss_before = mean(activations)?;
        Ok(report)
    }
}

fn read_dense(
    weights: &mut Weights,
    TiedMatrix { matrix, paths, kind, .. }: &TiedMatrix,
) -> Result<Matrix> {
    let stored = paths.iter().find(|path| weights.has_matrix(path)).unwrap_or(&paths[0]);
    weights.matrix(stored, [matrix.rows(), matrix.cols()], *kind == Kind::Conv1D)
}

/// The dense matrices that stand in for some of a model's quantized ones.
#[derive(Default)]
struct Originals(Vec<Original>);

struct Original {
    path: String,
    /// The model's own matrix.
    base: Arc<Matrix>,
    dense: Arc<Matrix>,
    /// The same as `base`, with its values on the host.
    quantized: Arc<Matrix>,
    error: Mutex<OutputError>,
}

impl Probe for Originals {
    fn weight(&self, base: &Arc<Matrix>) -> Arc<Matrix> {
        let original = self.0.iter().find(|original| Arc::ptr_eq(&original.base, base));
        original.map_or(base, |original| &original.dense).clone()
    }

    fn input(&self, weights: &[&Arc<Matrix>], x: &Buffer, _: &RowOwners) {
        let is_read = |original: &&Original| {
            weights.iter().any(|weight| Arc::ptr_eq(&original.dense, weight))
        };
        for original in self.0.iter().filter(is_read) {
            let mut error = original.error.lock();
            error.add(&original.dense, &original.quantized, x);
        }
    }

    fn expert_input(&self, weight: &Arc<Matrix>, x: &Array) -> candle_core::Result<()> {
        for Original { dense, quantized, error, .. } in &self.0 {
            if let Some(at) = dense.parts().iter().position(|part| Arc::ptr_eq(part, weight)) {
                error.lock().add(weight, &quantized.parts()[at], &*x.on_host()?);
            }
        }
        Ok(())
    }
}
