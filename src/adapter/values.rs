//! Reads an adapter's values, for a plan that fits its file.

use std::sync::Arc;

use candle_core::{Device, Tensor};

use super::PREFIX;
use super::fit::Keys;
use crate::checkpoint::TensorFile;
use crate::engine::kernels::{Matrix, Values};
use crate::error::Result;
use crate::lora::{Parameter, Plan, PlannedLayer, Start};
use crate::nn::Kind;

/// Gives the base of the matrix with this index. It is asked only where the file has a copy.
pub(crate) type Bases<'a> = &'a dyn Fn(usize) -> Result<Arc<Matrix>>;

/// One per parameter.
pub(super) fn read(
    plan: &Plan,
    keys: &[Keys],
    file: &TensorFile,
    bases: Bases<'_>,
) -> Result<Vec<Start>> {
    let mut starts = Vec::<Start>::new();
    for (index, (parameter, Keys { whole, rows })) in plan.parameters.iter().zip(keys).enumerate() {
        let frozen = whole.as_ref().filter(|_| parameter.kind.is_some() && !parameter.is_whole());
        let frozen = frozen.map(|key| matrix(file, key, parameter)).transpose()?;
        let (indices, shape) = (parameter.trained_rows(), parameter.trained().1);
        let key = if parameter.is_whole() { whole } else { rows };

        let mut start = Start::default();
        if let Some(key) = key {
            let own = tensor(file, key, &shape)?;
            match parameter.owner().filter(|&owner| owner != index) {
                Some(owner) => check_tied(file, key, &own, &starts[owner])?,
                None => start.trained = Some(own),
            }
        } else if let Some(matrix) = frozen.as_ref().filter(|_| plan.owns(index)) {
            let mut values = vec![0.0; indices.len() * matrix.cols()];
            for (out, &row) in values.chunks_mut(matrix.cols()).zip(indices) {
                matrix.copy_row(row as usize, out);
            }
            start.trained = Some(Tensor::from_vec(values, shape, &Device::Cpu)?);
        }
        if let Some(copy) = frozen
            && !adds_nothing(&copy, &*bases(index)?, indices)
        {
            let tied = starts.get(parameter.tie).and_then(|first| first.replacement.clone());
            start.replacement = tied.filter(|tied| **tied == copy).or(Some(Arc::new(copy)));
        }
        if let Some(layer) = parameter.kind.and(plan.layer_at(&parameter.path)) {
            read_factors(file, plan, layer, &mut start)?;
        }
        starts.push(start);
    }
    Ok(starts)
}

fn check_tied(file: &TensorFile, key: &str, own: &Tensor, owner: &Start) -> Result<()> {
    let values = |tensor: &Tensor| tensor.flatten_all()?.to_vec1::<f32>();
    if Some(values(own)?) != owner.trained.as_ref().map(values).transpose()? {
        return Err(file.fault(key, "differs from the tensor that it is tied to"));
    }
    Ok(())
}

fn read_factors(
    file: &TensorFile,
    plan: &Plan,
    layer: &PlannedLayer,
    start: &mut Start,
) -> Result<()> {
    let read = |(name, shape): (String, Vec<_>)| tensor(file, &format!("{PREFIX}{name}"), &shape);
    let tensors = plan.tensors_of(layer).into_iter().map(read).collect::<Result<Vec<_>>>()?;
    let (a, b, rank) = (&tensors[0], &tensors[1], layer.rank / 2);
    let half = |first| -> Result<_> {
        let (a, b) = (a.narrow(0, first, rank)?, b.narrow(1, first, rank)?);
        Ok([a.force_contiguous()?, b.force_contiguous()?])
    };
    (start.factors, start.magnitude) = (Some([a.clone(), b.clone()]), tensors.get(2).cloned());
    if let Kind::Experts(count) = layer.kind {
        // PEFT's B is `[out, rank, experts]`.
        let by_expert = b.reshape((layer.outputs, layer.rank, count))?.permute((2, 0, 1))?;
        start.factors =
            Some([a.clone(), by_expert.force_contiguous()?.reshape(&layer.shapes()[1])?]);
    } else if plan.keeps_initial(layer) {
        let [a0, negated] = half(rank)?;
        (start.factors, start.initial) = (Some(half(0)?), Some([a0, negated.neg()?]));
    }
    Ok(())
}

fn tensor(file: &TensorFile, key: &str, shape: &[usize]) -> Result<Tensor> {
    Ok(Tensor::from_vec(file.read(key)?.to_f32(), shape, &Device::Cpu)?)
}

fn matrix(
    file: &TensorFile,
    key: &str,
    Parameter { kind, shape, .. }: &Parameter,
) -> Result<Matrix> {
    let (values, first, rest) = (file.read(key)?, shape[0], shape[1..].iter().product());
    Ok(match kind {
        Some(Kind::Conv1D) => Matrix::new(values.transposed(rest), rest, first),
        _ => Matrix::new(values, first, rest),
    })
}

/// Whether `copy` equals `base` in all rows but the `trained` ones, as it is or once it is quantized
/// alike. PEFT stores such copies beside an adapted embedding or head.
fn adds_nothing(copy: &Matrix, base: &Matrix, trained: &[u32]) -> bool {
    let mut is_trained = vec![false; copy.rows()];
    trained.iter().for_each(|&row| is_trained[row as usize] = true);
    let equals = |copy: &Matrix| {
        let [mut ours, mut theirs] = [(); 2].map(|()| vec![0.0; base.cols()]);
        (0..base.rows()).filter(|&row| !is_trained[row]).all(|row| {
            base.copy_row(row, &mut ours);
            copy.copy_row(row, &mut theirs);
            ours == theirs
        })
    };
    let quantized = || {
        let format = base.format()?;
        let mut values = copy.to_f32();
        values.truncate(base.rows() * base.cols());
        Matrix::new(Values::F32(values), base.rows(), base.cols()).quantized(format)
    };
    is_trained.get(base.rows()..).is_some_and(|added| added.iter().all(|&is_trained| is_trained))
        && (equals(copy) || quantized().is_some_and(|copy| equals(&copy)))
}
