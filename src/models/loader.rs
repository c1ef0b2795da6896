//! Makes layers from a checkpoint's tensors. Each matrix is quantized as it is read, so that no
//! more than one is ever dense without need. One that is for a device goes there at once, and the
//! host does not keep it.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

use super::LoadOptions;
use super::named::Named;
use crate::arch::{self, Architecture, HEAD, LinearRole, LinearSpec, Names, NormSpec};
use crate::checkpoint::{Checkpoint, Weights};
use crate::engine::Backend;
use crate::engine::kernels::random::{derive, key_of};
use crate::engine::kernels::{Matrix, Values};
use crate::error::{Result, ensure};
use crate::nn::matching::root;
use crate::nn::{Embedding, Kind, Linear, Norm, Vector, Weight};
use crate::ops::Filter;
use crate::quant::{QuantConfig, TiedMatrix};

pub(super) struct Loader<'a> {
    weights: Weights,
    pub checkpoint: &'a Checkpoint,
    names: Names,
    pub options: &'a LoadOptions,
    backend: &'a Backend,
    origin: Arc<Origin>,
}

/// All that it takes to read a matrix again. The files stay open, so they may be moved or deleted.
struct Origin {
    weights: Weights,
    quantize: Option<QuantConfig>,
    came_quantized: bool,
}

impl Origin {
    fn prepare(&self, matrix: Matrix, kind: Kind, paths: &[&str]) -> Result<Arc<Matrix>> {
        as_loaded(matrix, kind, paths, self.quantize.as_ref(), self.came_quantized)
    }
}

impl<'a> Loader<'a> {
    pub fn open(
        checkpoint: &'a Checkpoint,
        names: Names,
        options: &'a LoadOptions,
        backend: &'a Backend,
    ) -> Result<Self> {
        crate::simd()?;
        let weights = Weights::open(checkpoint, names.prefix)?;
        let came_quantized = weights.is_quantized();
        if let Some(config) = &options.quantize {
            // A mistyped name need not wait for a large model to load.
            let stored: Vec<_> = weights.matrix_paths().collect();
            let tokens = names.path(names.tokens);
            let unstored = [HEAD, &tokens, names.pooler, names.classifier];
            let unstored = unstored.into_iter().filter(|path| !path.is_empty());
            config.check_names(stored.iter().map(String::as_str)).or_else(|fault| {
                config
                    .check_names(stored.iter().map(String::as_str).chain(unstored))
                    .map_err(|_| fault)
            })?;
        }
        let origin =
            Origin { weights: weights.clone(), quantize: options.quantize.clone(), came_quantized };
        Ok(Self { weights, checkpoint, names, options, backend, origin: origin.into() })
    }

    /// The matrix of the layers at `paths`, as they are to hold it. It has been read from `stored`.
    fn place(
        &self,
        matrix: Matrix,
        kind: Kind,
        stored: &str,
        paths: &[&str],
    ) -> Result<Arc<Matrix>> {
        let (stored, shape) = (stored.to_owned(), [matrix.rows(), matrix.cols()]);
        self.place_from(matrix, kind, paths, move |weights| {
            weights.matrix(&stored, shape, kind == Kind::Conv1D)
        })
    }

    /// The same for a matrix that `read` gives again.
    fn place_from(
        &self,
        matrix: Matrix,
        kind: Kind,
        paths: &[&str],
        read: impl Fn(&mut Weights) -> Result<Matrix> + Send + Sync + 'static,
    ) -> Result<Arc<Matrix>> {
        let mut matrix = self.origin.prepare(matrix, kind, paths)?;
        if self.backend.is_fused() {
            return Ok(matrix);
        }
        self.backend.tensors.upload(&matrix)?;
        let (origin, paths) =
            (self.origin.clone(), Vec::from_iter(paths.iter().map(|&path| path.to_owned())));
        Arc::get_mut(&mut matrix).expect("it is new").release(move || {
            let matrix = read(&mut origin.weights.clone())?;
            origin.prepare(matrix, kind, &Vec::from_iter(paths.iter().map(String::as_str)))
        });
        Ok(matrix)
    }

    fn weight(&mut self, kind: Kind, path: &str, shape: [usize; 2]) -> Result<Weight> {
        let matrix = self.weights.matrix(path, shape, kind == Kind::Conv1D)?;
        Ok(Weight::new(kind, self.place(matrix, kind, path, &[path])?))
    }

    /// One layer of all experts, an expert at a time.
    fn experts(&mut self, path: &str, shape: [usize; 3]) -> Result<Weight> {
        let (stack, kind) = (self.weights.stack_shaped(path, shape)?, Kind::Experts(shape[0]));
        let mut parts = Vec::new();
        for expert in 0..shape[0] {
            let stored = path.to_owned();
            let read = move |weights: &mut Weights| stack.read(weights, &stored, expert);
            let matrix = read(&mut self.weights)?;
            parts.push(self.place_from(matrix, kind, &[path], read)?);
        }
        Ok(Weight::new(kind, Matrix::stack(parts)))
    }

    fn bias(&mut self, path: &str, len: usize) -> Result<Vector> {
        Vector::new(&self.weights.vector(&format!("{path}.bias"), len)?, len)
    }

    /// The norm `name` in the module whose path, with a dot, is `parent`. An empty name gives none.
    pub fn norm(
        &mut self,
        parent: &str,
        name: &'static str,
        width: usize,
        spec: NormSpec,
    ) -> Result<Option<Named<Norm>>> {
        if name.is_empty() {
            return Ok(None);
        }
        let mut vector = |part| self.weights.vector(&format!("{parent}{name}.{part}"), width);
        let norm = match spec {
            NormSpec::Layer { epsilon } => {
                Norm::layer(&vector("weight")?, Some(&vector("bias")?), epsilon)
            }
            NormSpec::Centered { epsilon } => Norm::layer(&vector("weight")?, None, epsilon),
            _ => Norm::rms(&vector("weight")?, spec.epsilon()),
        };
        let mut norm = norm?;
        norm.is_zero_centered = matches!(spec, NormSpec::ZeroCentered { .. });
        Ok(Some(Named(name, norm)))
    }

    /// A tensor that stays as it is, and belongs to no layer.
    pub fn numbers(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        Ok(self.weights.take(name, shape)?.to_f32())
    }

    /// A convolution of each channel by itself.
    pub fn filter(
        &mut self,
        path: &str,
        channels: usize,
        size: usize,
        bias: bool,
    ) -> Result<Arc<Filter>> {
        let weight = self.numbers(&format!("{path}.weight"), &[channels, 1, size])?;
        let taps =
            (0..size).map(|at| weight[at..].iter().step_by(size).copied().collect()).collect();
        let bias = bias.then(|| self.numbers(&format!("{path}.bias"), &[channels])).transpose()?;
        Ok(Filter { taps, bias: bias.unwrap_or_else(|| vec![0.0; channels]) }.into())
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
            bias: bias.then(|| self.bias(path, outputs)).transpose()?,
        })
    }

    /// A layer of the block whose path, with a dot, is `parent`.
    pub fn block_linear(&mut self, parent: &str, spec: LinearSpec) -> Result<Named<Linear>> {
        let LinearSpec { name, inputs, outputs, bias, role, .. } = spec;
        let kind = if self.names.is_conv1d { Kind::Conv1D } else { Kind::Linear };
        let path = format!("{parent}{name}");
        let weight = match role {
            LinearRole::Plain => self.weight(kind, &path, [outputs, inputs])?,
            LinearRole::Router => self.weight(Kind::Router, &path, [outputs, inputs])?,
            LinearRole::Experts(count) => self.experts(&path, [count, outputs, inputs])?,
        };
        let bias = bias.then(|| self.bias(&path, outputs)).transpose()?;
        Ok(Named(name, Linear { weight, bias }))
    }

    /// A convolution over `kernel_size` tokens, as a layer for [unfolded](crate::ops::Unfold) inputs.
    pub fn convolution(&mut self, path: &str, width: usize, kernel_size: usize) -> Result<Linear> {
        let values = self.weights.take(&format!("{path}.weight"), &[width, width, kernel_size])?;
        let kind = Kind::Convolution(kernel_size);
        let matrix =
            self.origin.prepare(Matrix::new(values, width, width * kernel_size), kind, &[path])?;
        Ok(Linear { weight: Weight::new(kind, matrix), bias: Some(self.bias(path, width)?) })
    }

    /// A square layer that a pretrained checkpoint may lack, such as a pooler. It is then drawn at random.
    pub fn linear_or_new(&mut self, path: &str, width: usize, bias: bool) -> Result<Linear> {
        if self.weights.has_matrix(path) {
            self.linear(path, width, width, bias)
        } else {
            self.new_linear(path, width, width, bias)
        }
    }

    /// The same for a layer norm, which then starts as in transformers.
    pub fn norm_or_new(
        &mut self,
        path: &'static str,
        width: usize,
        spec: NormSpec,
    ) -> Result<Option<Named<Norm>>> {
        if self.weights.has_matrix(path) {
            return self.norm("", path, width, spec);
        }
        let ones = Tensor::ones(width, DType::F32, &Device::Cpu)?;
        let bias = matches!(spec, NormSpec::Layer { .. }).then(|| ones.zeros_like()).transpose()?;
        Ok(Some(Named(path, Norm::layer(&ones, bias.as_ref(), spec.epsilon())?)))
    }

    /// The outputs of the layer at `path`, if the checkpoint has one.
    pub fn outputs(&self, path: &str) -> Option<usize> {
        self.weights.outputs(path)
    }

    /// Normal weights and a zero bias, as in transformers.
    pub fn new_linear(
        &self,
        path: &str,
        inputs: usize,
        outputs: usize,
        bias: bool,
    ) -> Result<Linear> {
        let deviation =
            arch::positive(self.checkpoint.config(), "initializer_range", Some(0.02))? as f32;
        let seed = derive(derive(self.options.seed, key_of("new layer")), key_of(path));
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let values =
            (0..inputs * outputs).map(|_| deviation * rng.sample::<f32, _>(StandardNormal));
        let matrix = Matrix::new(Values::F32(values.collect()), outputs, inputs);
        let zeros = Tensor::zeros(outputs, DType::F32, &Device::Cpu)?;
        Ok(Linear {
            weight: Weight { is_new: true, ..Weight::new(Kind::Linear, matrix) },
            bias: bias.then(|| Vector::new(&zeros, outputs)).transpose()?,
        })
    }

    pub fn embedding(&mut self, path: &str, rows: usize, dim: usize) -> Result<Embedding> {
        Ok(Embedding { weight: self.weight(Kind::Embedding, path, [rows, dim])?, padding: None })
    }

    /// The token embedding and the head. If they are tied, either stands in for the other; where a file
    /// holds both and they differ, they stay apart, as in transformers.
    pub fn embedding_and_head(&mut self, model: &Architecture) -> Result<(Embedding, Linear)> {
        let (embedding, tied) = (&*self.names.path(self.names.tokens), model.spec.is_tied());
        let shape = [model.spec.embeddings.vocab_size, model.spec.hidden_size];
        let paths = [embedding, HEAD];
        let [has_table, has_head] = paths.map(|path| self.weights.has_matrix(path));
        let mut read = |path| self.weights.matrix(path, shape, false);
        let stored = if tied && has_head && !has_table { HEAD } else { embedding };
        let table = read(stored)?;
        let head = (!tied || (has_table && has_head)).then(|| read(HEAD)).transpose()?;
        let [table, head] = match head.filter(|head| !tied || *head != table) {
            Some(head) => [
                self.place(table, Kind::Embedding, stored, &[embedding])?,
                self.place(head, Kind::Linear, HEAD, &[HEAD])?,
            ],
            None => {
                let table = self.place(table, Kind::Embedding, stored, &paths)?;
                [table.clone(), table]
            }
        };
        Ok((
            Embedding { weight: Weight::new(Kind::Embedding, table), padding: None },
            Linear { weight: Weight::new(Kind::Linear, head), bias: None },
        ))
    }

    /// Refuses tensors among the blocks that no layer took.
    pub fn finish(self, model: &Architecture) -> Result<()> {
        let is_spare = |name: &str| {
            self.names.buffers.iter().any(|end| name.ends_with(end)) || model.is_spare(name)
        };
        self.weights.finish(&(self.names.path(root(self.names.blocks)) + "."), is_spare)
    }
}

/// The matrix of the layers at `paths`, quantized if `config` says so. Where a checkpoint
/// `came_quantized`, its dense linear layers were skipped on purpose, and stay dense.
pub(crate) fn as_loaded(
    matrix: Matrix,
    kind: Kind,
    paths: &[&str],
    config: Option<&QuantConfig>,
    came_quantized: bool,
) -> Result<Arc<Matrix>> {
    let is_end = !kind.is_linear()
        || [HEAD, "score", "classifier", "pre_classifier", "head"].contains(&root(paths[0]));
    let (is_dense, matrix) = (matrix.format().is_none(), Arc::new(matrix));
    let Some(config) = config.filter(|_| !(came_quantized && is_dense && !is_end)) else {
        return Ok(matrix);
    };
    let shared =
        TiedMatrix { matrix, paths: paths.iter().map(|&path| path.into()).collect(), kind, is_end };
    ensure!(
        is_dense || !config.skips(&shared),
        Config,
        "`{}` cannot be skipped, because the checkpoint stores it quantized; start from the dense model",
        paths[0]
    );
    Ok(config.encode(&shared)?.map_or(shared.matrix, Arc::new))
}
