//! Reads one expert's matrix.

use safetensors::Dtype;

use super::stack::{Form, Stack, part_name};
use super::{Weights, mxfp4};
use crate::engine::kernels::{Matrix, Values};
use crate::error::Result;

impl Stack {
    /// One expert's matrix, if it is the layer at `path`.
    pub fn read(&self, weights: &mut Weights, path: &str, expert: usize) -> Result<Matrix> {
        let [_, rows, cols] = self.shape;
        let values = match self.form {
            Form::Mxfp4 => return self.read_packed(weights, path, expert),
            Form::Apart(parts) => {
                let shape = [rows / parts.len(), cols];
                let read = |part: &&str| weights.take(&part_name(path, expert, part), &shape);
                Values::joined(parts.iter().map(read).collect::<Result<_>>()?)
            }
            Form::Whole | Form::Transposed => {
                let (file, name) = weights.claim(path)?;
                let values = file.read_slice(&name, Some(expert))?;
                if let Form::Whole = self.form { values } else { values.transposed(rows) }
            }
        };
        Ok(Matrix::new(values, rows, cols))
    }

    fn read_packed(&self, weights: &mut Weights, path: &str, expert: usize) -> Result<Matrix> {
        let mut bytes = |end: &str, shape: &[usize], highest: u8| {
            let (file, name) = weights.claim_shaped(&format!("{path}{end}"), shape)?;
            if ![Some(Dtype::U8), Some(Dtype::F8_E8M0)].contains(&file.dtype(&name)) {
                return Err(file.fault(&name, "is part of an MXFP4 weight, but is not U8"));
            }
            let bytes = file.read_slice_bytes(&name, expert)?;
            let is_finite = bytes.iter().copied().max().is_none_or(|largest| largest <= highest);
            if is_finite { Ok(bytes) } else { Err(file.fault(&name, "holds NaN or infinity")) }
        };
        let [count, rows, cols] = self.shape;
        let shape = [count, rows, cols / mxfp4::BLOCK, mxfp4::BLOCK / 2];
        let codes = bytes(mxfp4::BLOCKS, &shape, u8::MAX)?;
        let exponents = bytes(mxfp4::SCALES, &shape[..3], mxfp4::HIGHEST)?;
        Ok(Matrix::packed(mxfp4::codes(codes, exponents), rows, cols))
    }
}
