//! Makes layers from a checkpoint's tensors. Each matrix is quantized as it is read, so that no
//! more than one is ever dense without need.

use std::sync::Arc;

use candle_core::Tensor;

use super::LoadOptions;
use super::decoder::HEAD;
use crate::checkpoint::{Checkpoint, Weights};
use crate::error::{Result, ensure};
use crate::kernels::Matrix;
use crate::nn::{Embedding, Kind, Linear, Weight};
use crate::quant::{QuantConfig, Shared};

pub(super) struct Loader<'a> {
    weights: Weights,
    quantize: Option<&'a QuantConfig>,
    /// Such a checkpoint's dense linear layers were skipped on purpose, and stay dense.
    came_quantized: bool,
}

impl<'a> Loader<'a> {
    /// `prefix` is the base model's place in the task model, such as `transformer.`.
    pub fn open(
        checkpoint: &Checkpoint,
        prefix: &'static str,
        options: &'a LoadOptions,
    ) -> Result<Self> {
        let weights = Weights::open(checkpoint, prefix)?;
        let came_quantized = weights.is_quantized();
        Ok(Self { weights, quantize: options.quantize.as_ref(), came_quantized })
    }

    /// The matrix of the layers at `paths`, as they are to hold it.
    fn prepare(&self, matrix: Matrix, kind: Kind, paths: &[&str]) -> Result<Arc<Matrix>> {
        let is_end = kind == Kind::Embedding || paths == [HEAD];
        let (is_dense, matrix) = (matrix.format().is_none(), Arc::new(matrix));
        let left_dense = self.came_quantized && is_dense && !is_end;
        let Some(config) = self.quantize.filter(|_| !left_dense) else { return Ok(matrix) };
        let shared =
            Shared { matrix, paths: paths.iter().map(|&path| path.into()).collect(), kind, is_end };
        ensure!(
            is_dense || !config.skips(&shared),
            Config,
            "`{}` cannot be skipped, because the checkpoint stores it quantized; start from the dense model",
            paths[0]
        );
        Ok(config.encode(&shared)?.map_or(shared.matrix, Arc::new))
    }

    fn weight(&mut self, kind: Kind, path: &str, shape: [usize; 2]) -> Result<Weight> {
        let matrix = self.weights.matrix(path, shape, kind == Kind::Conv1D)?;
        Ok(Weight::new(kind, self.prepare(matrix, kind, &[path])?))
    }

    pub fn vector(&mut self, name: &str, len: usize) -> Result<Tensor> {
        self.weights.vector(name, len)
    }

    pub fn linear(
        &mut self,
        path: &str,
        inputs: usize,
        outputs: usize,
        bias: bool,
    ) -> Result<Linear> {
        Ok(Linear {
            weight: self.weight(Kind::Linear, path, [outputs, inputs])?,
            bias: bias.then(|| self.vector(&format!("{path}.bias"), outputs)).transpose()?,
        })
    }

    /// GPT-2's layer, whose weight is stored as `[in, out]`.
    pub fn conv1d(&mut self, path: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        Ok(Linear {
            weight: self.weight(Kind::Conv1D, path, [outputs, inputs])?,
            bias: Some(self.vector(&format!("{path}.bias"), outputs)?),
        })
    }

    pub fn embedding(&mut self, path: &str, rows: usize, dim: usize) -> Result<Embedding> {
        Ok(Embedding { weight: self.weight(Kind::Embedding, path, [rows, dim])?, padding: None })
    }

    /// The token embedding and the head. If `tied`, either stands in for the other; where a file
    /// holds both and they differ, they stay apart, as in transformers.
    pub fn ends(
        &mut self,
        embedding: &str,
        tied: bool,
        vocabulary: usize,
        hidden: usize,
    ) -> Result<(Embedding, Linear)> {
        let paths = [embedding, HEAD];
        if let Some(config) = self.quantize {
            // These come first, so a mistyped name need not wait for a large model to load.
            let stored: Vec<_> = self.weights.matrix_paths().collect();
            config.check_names(stored.iter().map(String::as_str).chain(paths))?;
        }
        let [has_table, has_head] = paths.map(|path| self.weights.has_matrix(path));
        let mut read = |path| self.weights.matrix(path, [vocabulary, hidden], false);
        let table = read(if tied && has_head && !has_table { HEAD } else { embedding })?;
        let head = (!tied || (has_table && has_head)).then(|| read(HEAD)).transpose()?;
        let [table, head] = match head.filter(|head| !tied || *head != table) {
            Some(head) => [
                self.prepare(table, Kind::Embedding, &[embedding])?,
                self.prepare(head, Kind::Linear, &[HEAD])?,
            ],
            None => {
                let table = self.prepare(table, Kind::Embedding, &paths)?;
                [table.clone(), table]
            }
        };
        Ok((
            Embedding { weight: Weight::new(Kind::Embedding, table), padding: None },
            Linear { weight: Weight::new(Kind::Linear, head), bias: None },
        ))
    }

    /// See [`Weights::finish`].
    pub fn finish(self, layers: &str, buffers: &[&str]) -> Result<()> {
        self.weights.finish(layers, buffers)
    }
}
