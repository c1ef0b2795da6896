//! Starts that come from the weights.
//!
//! Each picks `rank` orthonormal directions `U` among a layer's outputs, and starts at the part of
//! a matrix that lies along them: `s·B·A = U·Uᵀ·W`. For CorDA that equals the paper's
//! `Uᵣ·Σᵣ·Vᵣᵀ·C⁻¹`, so no covariance is ever inverted.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Device, Tensor};
use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatRef, Par};
use rayon::prelude::*;

use super::{Init, LoraConfig, Plan, PlannedLayer, init};
use crate::checkpoint::Weights;
use crate::engine::kernels::random::{derive, key_of};
use crate::engine::kernels::spectrum::{self, End};
use crate::engine::kernels::{Matrix, even_spans, heap};
use crate::error::{Result, ensure, error};
use crate::nn::matching::root;
use crate::nn::{Kind, ModuleTree, for_each_weight};

/// Rows that are widened to `f64` at once.
const BLOCK: usize = 256;
/// The memory for layers that are decomposed side by side.
const WORKSPACE: usize = 1 << 30;

/// A linear layer that gets factors.
#[derive(Clone)]
pub(crate) struct Target {
    pub layer: PlannedLayer,
    pub base: Arc<Matrix>,
}

/// A layer's path and its `[A, B]`.
pub(crate) type Started = (String, [Tensor; 2]);

/// Embeddings and experts keep their usual start.
pub(crate) fn targets(model: &impl ModuleTree, plan: &Plan) -> Result<Vec<Target>> {
    let mut targets = Vec::new();
    for_each_weight(model, |path, weight| {
        if let Some(layer) = plan.layer_at(path).filter(|layer| layer.kind.is_decomposable()) {
            targets.push(Target { layer: layer.clone(), base: weight.base.clone() });
        }
        Ok(())
    })?;
    Ok(targets)
}

/// The starts of PiSSA, OLoRA and LoftQ.
pub(super) fn starts(
    mut targets: Vec<Target>,
    plan: &Plan,
    config: &LoraConfig,
) -> Result<Vec<Started>> {
    let mut originals = None;
    if config.init == Init::Loftq {
        targets.retain(|target| target.base.format().is_some());
        originals = Some(open_originals(&targets, plan)?);
    }
    let largest = targets.iter().map(Target::workspace).max().unwrap_or(1);
    let mut starts = Vec::new();
    for group in targets.chunks((WORKSPACE / largest).clamp(1, 4 * rayon::current_num_threads())) {
        let dense = group.iter().map(|target| {
            originals.as_mut().map(|weights| target.original(weights, plan)).transpose()
        });
        let dense = dense.collect::<Result<Vec<_>>>()?;
        let start = |(target, dense): (&Target, Option<Matrix>)| {
            let base = target.base.on_host()?;
            let source = Source {
                matrix: dense.as_ref().unwrap_or(&base),
                less: dense.as_ref().map(|_| &*base),
            };
            let (rank, (rows, cols)) = (target.layer.rank, source.shape());
            let directions = match config.init {
                Init::Olora => Some(spectrum::orthonormal(source.block(0..rows, 0..rank))),
                Init::PissaRandomized(iterations) => {
                    let key =
                        derive(derive(config.seed, key_of("sketch")), key_of(&target.layer.path));
                    let whole = source.block(0..rows, 0..cols);
                    spectrum::sketched_left_vectors(whole.as_ref(), rank, iterations, key)
                }
                _ => source.directions(None, rank, End::Largest),
            };
            target.along(directions, &source, config)
        };
        starts.extend(group.par_iter().zip(dense).with_max_len(1).map(start).collect::<Vec<_>>());
    }
    starts.into_iter().collect()
}

fn open_originals(quantized: &[Target], plan: &Plan) -> Result<Weights> {
    ensure!(
        !quantized.is_empty(),
        Config,
        "LoftQ makes up for quantization, but none of the targets is quantized"
    );
    let is_known = quantized.iter().all(|target| target.base.checksum().is_some());
    let checkpoint = plan.info.checkpoint.as_ref().filter(|_| is_known).ok_or_else(|| {
        error!(
            Config,
            "LoftQ needs the dense weights; quantize a dense checkpoint while loading it"
        )
    })?;
    Weights::open(checkpoint, &format!("{}.", root(&plan.parameters[0].path)))
}

impl Target {
    /// The memory that decomposing it takes.
    pub fn workspace(&self) -> usize {
        let (rows, cols) = (self.base.rows(), self.base.cols());
        size_of::<f64>() * (rows * cols + rows.min(cols).pow(2) + BLOCK * cols)
    }

    /// The dense matrix that its base was quantized from.
    fn original(&self, weights: &mut Weights, plan: &Plan) -> Result<Matrix> {
        let PlannedLayer { path, kind, .. } = &self.layer;
        let own = plan.parameters.iter().find(|parameter| parameter.path == *path);
        let tied =
            own.map(|own| &plan.parameters[own.tie].path).filter(|_| !weights.has_matrix(path));
        let shape = [self.base.rows(), self.base.cols()];
        let dense = weights.matrix(tied.unwrap_or(path), shape, *kind == Kind::Conv1D)?;
        ensure!(
            dense.checksum() == self.base.checksum(),
            Model,
            "`{path}` has changed in the checkpoint since the model was loaded"
        );
        Ok(dense)
    }

    /// CorDA's start under the damped covariance of its inputs.
    pub fn under(&self, covariance: MatRef<'_, f64>, config: &LoraConfig) -> Result<Started> {
        let source = Source { matrix: &*self.base.on_host()?, less: None };
        let end = if config.init == Init::CordaKpm { End::Smallest } else { End::Largest };
        self.along(source.directions(Some(covariance), self.layer.rank, end), &source, config)
    }

    /// Factors for the part of `source` along `directions`. Each column of B is as long as its row
    /// of A, except in OLoRA, which is defined by a B of unit columns.
    fn along(
        &self,
        directions: Option<Mat<f64>>,
        source: &Source<'_>,
        config: &LoraConfig,
    ) -> Result<Started> {
        let (layer, (rows, cols)) = (&self.layer, source.shape());
        let fault = || {
            error!(
                NonFinite,
                "`{}` cannot be decomposed: its weights are not finite, or too large", layer.path
            )
        };
        let directions = directions.ok_or_else(fault)?;
        let (mut parts, mut size) = (Mat::zeros(layer.rank, cols), 0.0_f64);
        for span in even_spans(rows, BLOCK) {
            let block = source.block(span.clone(), 0..cols);
            let part = directions.subrows(span.start, span.len());
            matmul(&mut parts, Accum::Add, part.transpose(), &block, 1.0, Par::Seq);
            size = size.hypot(block.norm_l2());
        }

        let scale = config.settings.scale(layer.alpha, layer.rank);
        let [a, b] = init::factors(layer, config)?;
        let (mut a, mut b) = (a.to_vec2::<f32>()?, b.to_vec2::<f32>()?);
        for (k, a) in a.iter_mut().enumerate() {
            // With nothing along a direction both factors would be zero, and never get a gradient.
            let length = parts.row(k).norm_l2();
            if length <= f64::from(f32::EPSILON) * size {
                continue;
            }
            let [for_a, for_b] = match config.init {
                Init::Olora => [1.0, 1.0],
                _ => [(length * scale).sqrt().recip(), (length / scale).sqrt()],
            };
            a.iter_mut().zip(parts.row(k).iter()).for_each(|(a, part)| *a = (part * for_a) as f32);
            b.iter_mut().zip(directions.col(k).iter()).for_each(|(b, u)| b[k] = (u * for_b) as f32);
        }
        if !a.iter().chain(&b).flatten().all(|value| value.is_finite()) {
            return Err(fault());
        }
        Ok((layer.path.clone(), [Tensor::new(a, &Device::Cpu)?, Tensor::new(b, &Device::Cpu)?]))
    }
}

/// A matrix, or the difference of two.
struct Source<'a> {
    matrix: &'a Matrix,
    less: Option<&'a Matrix>,
}

impl Source<'_> {
    fn shape(&self) -> (usize, usize) {
        (self.matrix.rows(), self.matrix.cols())
    }

    fn block(&self, rows: Range<usize>, cols: Range<usize>) -> Mat<f64> {
        let (mut block, mut scratch) = (heap::zeros(rows.len(), cols.len()), vec![0.0; cols.len()]);
        for (matrix, sign) in
            [(self.matrix, 1.0)].into_iter().chain(self.less.map(|less| (less, -1.0)))
        {
            for (out, row) in block.row_iter_mut().zip(rows.clone()) {
                let values = matrix.read(row, cols.clone(), &mut scratch);
                out.iter_mut()
                    .zip(values)
                    .for_each(|(out, &value)| *out += sign * f64::from(value));
            }
        }
        block
    }

    /// Left singular vectors of itself times `covariance`.
    fn directions(
        &self,
        covariance: Option<MatRef<'_, f64>>,
        count: usize,
        end: End,
    ) -> Option<Mat<f64>> {
        let (rows, cols) = self.shape();
        let mut tall = heap::zeros(rows.max(cols), rows.min(cols));
        let mut product = if cols > rows { tall.as_mut().transpose_mut() } else { tall.as_mut() };
        for span in even_spans(rows, BLOCK) {
            let block = self.block(span.clone(), 0..cols);
            let mut out = product.as_mut().subrows_mut(span.start, span.len());
            match covariance {
                Some(covariance) => matmul(out, Accum::Replace, &block, covariance, 1.0, Par::Seq),
                None => out.copy_from(&block),
            }
        }
        spectrum::left_vectors(tall, cols > rows, count, end)
    }
}
