//! Reads an adapter's values, for a plan that fits its file.

use std::sync::Arc;

use candle_core::{Device, Tensor};

use super::PREFIX;
use super::fit::Keys;
use crate::checkpoint::TensorFile;
use crate::engine::kernels::{Matrix, Values};
use crate::error::Result;
use crate::lora::{Parameter, Plan, Start};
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
    let mut reader = Reader { plan, keys, file, bases, starts: Vec::new() };
    keys.iter().try_for_each(|_| reader.read())?;
    Ok(reader.starts)
}

struct Reader<'a> {
    plan: &'a Plan,
    keys: &'a [Keys],
    file: &'a TensorFile,
    bases: Bases<'a>,
    starts: Vec<Start>,
}

impl Reader<'_> {
    fn tensor(&self, key: &str, shape: &[usize]) -> Result<Tensor> {
        Ok(Tensor::from_vec(self.file.read(key)?.to_f32(), shape, &Device::Cpu)?)
    }

    fn read(&mut self) -> Result<()> {
        let index = self.starts.len();
        let (parameter, Keys { whole, rows }) = (&self.plan.parameters[index], &self.keys[index]);
        let frozen = whole.as_ref().filter(|_| parameter.kind.is_some() && !parameter.is_whole());
        let frozen = frozen.map(|key| self.matrix(key, parameter)).transpose()?;

        let (indices, shape) =
            (parameter.indices().map_or(&[][..], |rows| rows), parameter.trained().1);
        let key = if parameter.is_whole() { whole } else { rows };
        let mut trained = key.as_ref().map(|key| self.tensor(key, &shape)).transpose()?;
        if let Some((training, own)) =
            parameter.training.as_ref().filter(|_| !self.plan.owns(index)).zip(key.as_ref())
        {
            let values = |tensor: &Option<Tensor>| {
                tensor.as_ref().map(|tensor| tensor.flatten_all()?.to_vec1::<f32>()).transpose()
            };
            if values(&trained.take())? != values(&self.starts[training.owner].trained)? {
                return Err(self.file.fault(own, "differs from the tensor that it is tied to"));
            }
        } else if let Some(matrix) =
            frozen.as_ref().filter(|_| self.plan.owns(index) && trained.is_none())
        {
            let mut values = vec![0.0; indices.len() * matrix.cols()];
            values
                .chunks_mut(matrix.cols())
                .zip(indices)
                .for_each(|(out, &row)| matrix.copy_row(row as usize, out));
            trained = Some(Tensor::from_vec(values, shape, &Device::Cpu)?);
        }

        let base = frozen.as_ref().map(|_| (self.bases)(index)).transpose()?;
        let replacement = frozen
            .zip(base)
            .filter(|(copy, base)| !adds_nothing(copy, base, indices))
            .map(|(copy, _)| {
                let earlier = self.starts[parameter.tie..]
                    .iter()
                    .take(1)
                    .flat_map(|start| &start.replacement);
                earlier
                    .into_iter()
                    .find(|earlier| ***earlier == copy)
                    .cloned()
                    .unwrap_or_else(|| Arc::new(copy))
            });
        let mut start = Start { replacement, trained, ..Start::default() };
        if let Some(layer) = parameter.kind.and(self.plan.layer_of(parameter)) {
            let tensors = self.plan.tensors_of(layer).into_iter();
            let tensors =
                tensors.map(|(name, shape)| self.tensor(&format!("{PREFIX}{name}"), &shape));
            let tensors = tensors.collect::<Result<Vec<_>>>()?;
            let (a, b, rank) = (&tensors[0], &tensors[1], layer.rank / 2);
            let half = |first| -> Result<_> {
                Ok([
                    a.narrow(0, first, rank)?.force_contiguous()?,
                    b.narrow(1, first, rank)?.force_contiguous()?,
                ])
            };
            (start.factors, start.magnitude) =
                (Some([a.clone(), b.clone()]), tensors.get(2).cloned());
            if self.plan.keeps_initial(layer) {
                let [a0, negated] = half(rank)?;
                (start.factors, start.initial) = (Some(half(0)?), Some([a0, negated.neg()?]));
            }
        }
        self.starts.push(start);
        Ok(())
    }

    fn matrix(&self, key: &str, Parameter { kind, shape, .. }: &Parameter) -> Result<Matrix> {
        let (values, first, rest) = (self.file.read(key)?, shape[0], shape[1..].iter().product());
        Ok(match kind {
            Some(Kind::Conv1D) => Matrix::new(values.transposed(rest), rest, first),
            _ => Matrix::new(values, first, rest),
        })
    }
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
