//! A GGUF file's tensor, as a checkpoint of transformers would hold it.

use std::fs::File;
use std::path::Path;

use candle_core::Device;
use candle_core::quantized::GgmlDType;
use candle_core::quantized::gguf_file::TensorInfo;

use super::location::Location;
use crate::arch::GgufWeight;
use crate::checkpoint::dtype_of;
use crate::engine::kernels::{Precision, Values};
use crate::error::{Error, Result};

pub(crate) struct Packed {
    pub weight: GgufWeight,
    pub dtype: GgmlDType,
    /// In the file.
    pub start: u64,
    /// Whether transformers has it as `[in, out]`.
    pub is_transposed: bool,
}

impl Packed {
    /// Quantized values are read as `f16`, which is at least eight times finer than they are.
    pub fn precision(&self) -> Precision {
        match self.dtype {
            _ if !self.weight.role.is_matrix() => Precision::F32,
            GgmlDType::F32 => Precision::F32,
            GgmlDType::BF16 => Precision::Bf16,
            _ => Precision::F16,
        }
    }

    /// The bytes of so many values.
    pub fn bytes(&self, count: usize) -> u64 {
        (count / self.dtype.block_size()) as u64 * self.dtype.type_size() as u64
    }

    pub(super) fn location(&self) -> Location {
        let mut shape = self.weight.source_shape();
        if self.is_transposed {
            shape.reverse();
        }
        let len = self.bytes(shape.iter().product()) as usize;
        Location { dtype: dtype_of(self.precision()), shape, start: self.start, len, strides: None }
    }

    pub(super) fn read(&self, path: &Path) -> Result<Values> {
        /// About so many values are in `f32` at a time.
        const CHUNK: usize = 1 << 18;
        let GgufWeight { shape, role, rows, columns, .. } = &self.weight;
        let (count, width) = (shape[0], shape[1..].iter().product::<usize>());
        let step = if role.is_matrix() { CHUNK.div_ceil(width) } else { count };
        let mut file = File::open(path).map_err(Error::io("read", path))?;
        let (mut values, columns) = (
            Values::zeros(count * width, self.precision()),
            columns.as_ref().map(|it| it.inverse()),
        );
        for first in (0..count).step_by(step) {
            let shape = (step.min(count - first) * width).into();
            let part =
                TensorInfo { ggml_dtype: self.dtype, shape, offset: self.bytes(first * width) };
            let part = part.read(&mut file, self.start, &Device::Cpu)?;
            let mut part = part.dequantize(&Device::Cpu)?.to_vec1::<f32>()?;
            if let Some(order) = &columns {
                part = order.columns(&part);
            }
            part.iter_mut().for_each(|value| *value = role.revert(*value));
            for (row, own) in (first..).zip(part.chunks(width)) {
                values.set(rows.as_ref().map_or(row, |order| order.source(row)) * width, own);
            }
        }
        Ok(if self.is_transposed { values.transposed(width) } else { values })
    }
}
