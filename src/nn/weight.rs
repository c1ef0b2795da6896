//! A frozen matrix and the adapter on it: what `Linear` and `Embedding` have in common.

use std::fmt;
use std::sync::Arc;

use candle_core::{DType, Tensor};

use super::update::Update;
use super::{Adapter, Kind, Lora, Trained};
use crate::engine::kernels::{Matrix, Values, even_spans};
use crate::engine::{Backend, Sum, Term};
use crate::error::{Result, ensure};
use crate::ops::{Factors, Magnitude, Operand, Pass};

#[derive(Clone)]
pub(crate) struct Weight {
    pub kind: Kind,
    /// Tied layers share this, and nothing ever writes to it.
    pub base: Arc<Matrix>,
    /// Whether the checkpoint lacks this layer, so that its base was drawn at random.
    pub is_new: bool,
    pub adapter: Option<Adapter>,
    /// Where it computes, and where its adapter's tensors are.
    pub backend: Backend,
}

impl Weight {
    pub fn new(kind: Kind, base: impl Into<Arc<Matrix>>) -> Self {
        Self { kind, base: base.into(), is_new: false, adapter: None, backend: Backend::cpu() }
    }

    /// Copies a matrix, in its own precision if that is 16 bits.
    pub fn from_tensor(kind: Kind, tensor: &Tensor) -> Result<Self> {
        let (rows, cols) = tensor.dims2()?;
        ensure!(
            rows * cols > 0,
            Tensor,
            "a weight cannot have the empty shape {:?}",
            tensor.dims()
        );
        let flat = tensor.flatten_all()?;
        let values = match tensor.dtype() {
            DType::BF16 => Values::Bf16(flat.to_vec1()?),
            DType::F16 => Values::F16(flat.to_vec1()?),
            _ => Values::F32(flat.to_dtype(DType::F32)?.to_vec1()?),
        };
        let backend = Backend::of(tensor.device(), tensor.dtype())?;
        Ok(Self { backend, ..Self::new(kind, Matrix::new(values, rows, cols)) })
    }

    /// The base's shape in a checkpoint.
    pub fn stored_shape(&self) -> Vec<usize> {
        let (rows, cols) = (self.base.rows(), self.base.cols());
        match self.kind {
            Kind::Linear | Kind::Embedding | Kind::Router => vec![rows, cols],
            Kind::Experts(count) => vec![count, rows / count, cols],
            Kind::Conv1D => vec![cols, rows],
            Kind::Convolution(kernel_size) => vec![rows, cols / kernel_size, kernel_size],
        }
    }

    /// One expert's layer, with a copy of its factors.
    pub fn expert(&self, index: usize) -> Result<Self> {
        let adapter = self.adapter.as_ref().map(|all| all.of_expert(index, self.kind.count()));
        let (base, adapter) = (self.base.parts()[index].clone(), adapter.transpose()?);
        Ok(Self { adapter, backend: self.backend.clone(), ..Self::new(Kind::Linear, base) })
    }

    /// The adapter, if there is one and it is on.
    pub fn active(&self) -> Option<&Adapter> {
        self.adapter.as_ref().filter(|adapter| adapter.enabled)
    }

    /// The rows that a forward pass has, which an adapter may change.
    pub fn rows(&self) -> usize {
        self.operand(self.active(), &Pass::eval()).shape().0
    }

    /// The matrix under `adapter`, without its factors.
    pub fn operand(&self, adapter: Option<&Adapter>, pass: &Pass) -> Operand {
        let base = adapter.and_then(|adapter| adapter.replacement.clone());
        let base = base.unwrap_or_else(|| {
            pass.probe().map_or(self.base.clone(), |probe| probe.weight(&self.base))
        });
        let Some(Trained { values, indices }) = adapter.and_then(|adapter| adapter.trained.clone())
        else {
            return Operand::Frozen(base);
        };
        let values = pass.tensor(&values);
        match indices {
            Some(indices) => Operand::Patched { base, indices, values },
            None => Operand::Whole { values, transposed: self.kind == Kind::Conv1D },
        }
    }

    /// The matrix under its own adapter, whether that is on, off or merged.
    pub fn without_factors(&self) -> Operand {
        self.operand(self.adapter.as_ref(), &Pass::eval())
    }

    /// The base, unless an adapter is merged and on.
    pub fn matrix(&self) -> &Arc<Matrix> {
        match &self.adapter {
            Some(Adapter { enabled: true, merged: Some(merged), .. }) => merged,
            _ => &self.base,
        }
    }

    pub fn is_merged(&self) -> bool {
        !Arc::ptr_eq(self.matrix(), &self.base)
    }

    pub fn matrix_mut(&mut self) -> &mut Arc<Matrix> {
        match &mut self.adapter {
            Some(Adapter { enabled: true, merged: Some(merged), .. }) => merged,
            _ => &mut self.base,
        }
    }

    /// The matrix and the factors that a forward pass over `rows` rows uses.
    pub(super) fn resolve(&self, pass: &Pass, rows: usize) -> (Operand, Option<Factors>) {
        if pass.probe().is_some() {
            // The base has no rows for new tokens, so these come from the adapter even here.
            let adapter = self.active().filter(|_| self.rows() > self.base.rows());
            return (self.operand(adapter, pass), None);
        } else if self.is_merged() {
            return (Operand::Frozen(self.matrix().clone()), None);
        }
        let factors = self.active().and_then(|adapter| adapter.lora.as_ref()).map(|lora| {
            let has_dropout = !matches!(self.kind, Kind::Embedding | Kind::Experts(_));
            let probability = if has_dropout { lora.settings.dropout } else { 0.0 };
            let dropout = pass.mask(&lora.path, probability, rows);
            Factors { dropout, magnitude: self.magnitude(lora, pass), ..lora.factors(pass) }
        });
        (self.operand(self.active(), pass), factors)
    }

    /// Its factors, whether or not they are in use.
    pub fn lora(&self) -> Option<&Lora> {
        self.adapter.as_ref()?.lora.as_ref()
    }

    /// The length of each output's weights, with `lora`, its own factors, added.
    pub fn lengths(&self, lora: &Lora) -> candle_core::Result<Tensor> {
        let operand = self.without_factors();
        if self.backend.is_fused() {
            return Ok(Update::new(lora, self.kind).lengths(&operand));
        }
        let (is_table, (rows, cols)) = (self.kind == Kind::Embedding, operand.shape());
        let ([left, right], mut parts) = (lora.factors(&Pass::eval()).sides(is_table)?, Vec::new());
        for rows in even_spans(rows, self.backend.tensors.chunk().div_ceil(cols)) {
            let terms = vec![Term::new(&left.narrow(0, rows.start, rows.len())?, right.clone())];
            let ids = Vec::from_iter(rows.map(|row| row as u32));
            let start = Some(self.backend.tensors.rows(&operand, &ids, DType::F32)?);
            let block = self.backend.primitives().products(&[Sum { start, terms }], DType::F32)?;
            parts.push(block.sqr()?.sum_keepdim(usize::from(!is_table))?);
        }
        let squares = Tensor::cat(&parts, 0)?.sum(usize::from(!is_table))?;
        (squares.eq(0.0)?.to_dtype(DType::F32)? + squares)?.sqrt()
    }

    fn magnitude(&self, lora: &Lora, pass: &Pass) -> Option<Magnitude> {
        let values = lora.magnitude.as_ref()?;
        Some(Magnitude {
            values: pass.tensor(values),
            lengths: pass.derived(values, || self.lengths(lora).map_err(Arc::new)),
        })
    }

    /// The matrix with all of its adapter, in `f32` because fewer bits would round much of that away.
    pub fn merged(&self) -> Result<Matrix> {
        if let Kind::Experts(count) = self.kind {
            let parts = (0..count).map(|index| Ok(Arc::new(self.expert(index)?.merged()?)));
            return parts.collect::<Result<_>>().map(Matrix::stack);
        }
        let (rows, cols) = self.without_factors().shape();
        let mut values = Vec::with_capacity(rows * cols);
        self.on_cpu()?.merged_rows(|_, block| values.extend_from_slice(block));
        Ok(Matrix::new(Values::F32(values), rows, cols))
    }

    /// Hands `take` the rows of [`merged`](Self::merged) a few at a time, after the first one's index.
    /// It must be [on the CPU](Self::on_cpu), and not that of several experts.
    pub fn merged_rows(&self, mut take: impl FnMut(usize, &[f32])) {
        const VALUES: usize = 1 << 20;
        let operand = self.without_factors();
        let (rows, cols) = operand.shape();
        let update = self.lora().map(|lora| Update::new(lora, self.kind));
        let magnitude = self.lora().and_then(|lora| self.magnitude(lora, &Pass::eval()));
        let gains = magnitude.map(|magnitude| magnitude.gains());
        for first in (0..rows).step_by(VALUES.div_ceil(cols)) {
            let mut block = operand.rows(first..rows.min(first + VALUES.div_ceil(cols)));
            if let Some(update) = &update {
                update.add_to(&mut block, first);
                if let Some(gains) = &gains {
                    update.rescale(&mut block, first, gains);
                }
            }
            take(first, &block);
        }
    }

    /// The matrix that a forward pass amounts to, formed within candle's graph.
    pub fn in_graph(&self, pass: &Pass) -> Result<Tensor> {
        let (operand, factors) = self.resolve(pass, 0);
        let matrix = self.backend.in_graph(&operand)?;
        let Some(factors) = factors else { return Ok(matrix) };
        let is_table = self.kind == Kind::Embedding;
        let [left, right] = factors.sides(is_table)?;
        let matrix = (matrix + left.matmul(&right)?)?;
        let Some(magnitude) = factors.magnitude else { return Ok(matrix) };
        let gains =
            (&magnitude.values / magnitude.lengths()?)?.unsqueeze(usize::from(!is_table))?;
        Ok(matrix.broadcast_mul(&gains)?)
    }
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Kind::Experts(count) = self.kind {
            write!(f, "{count} experts of ")?;
        }
        let (rows, cols) = (self.rows() / self.kind.count(), self.base.cols());
        let (inputs, outputs) =
            if self.kind == Kind::Embedding { (rows, cols) } else { (cols, rows) };
        write!(f, "{inputs} -> {outputs}")?;
        if let Some(format) = self.matrix().format() {
            write!(f, " in {}", format.method)?;
        }
        self.lora().map_or(Ok(()), |lora| write!(f, " with rank {}", lora.rank()))
    }
}
