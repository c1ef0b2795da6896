//! Makes one merged tensor in a GGUF type, and measures what that does to the adapter's update.

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Device, Tensor};

use crate::arch::{GgufWeight, Role};
use crate::engine::kernels::{Precision, parallel};
use crate::error::{Result, ensure};
use crate::merge::tensors::Tensors;

/// Products of the adapter's update and of the error that rounding adds to it.
#[derive(Clone, Copy, Default)]
pub(super) struct Loss {
    update: f64,
    error: f64,
    both: f64,
}

impl Loss {
    fn of(before: &[f32], exact: &[f32], stored: &[f32]) -> Self {
        let products = before.iter().zip(exact).zip(stored).map(|((before, exact), stored)| {
            let (update, error) = (f64::from(exact - before), f64::from(stored - exact));
            Self { update: update * update, error: error * error, both: update * error }
        });
        products.fold(Self::default(), Self::plus)
    }

    pub fn plus(self, other: Self) -> Self {
        let Self { update, error, both } = other;
        Self { update: self.update + update, error: self.error + error, both: self.both + both }
    }

    /// The error's norm over the update's.
    pub fn error_share(&self) -> f64 {
        if self.update > 0.0 { (self.error / self.update).sqrt() } else { 0.0 }
    }

    /// How far the stored weights have moved along the update, as a share of it.
    pub fn kept_share(&self) -> f64 {
        if self.update > 0.0 { 1.0 + self.both / self.update } else { 1.0 }
    }
}

/// The bytes of `weight`, from the slot with that index.
pub(super) fn encode(
    tensors: &Tensors,
    (weight, index): (&GgufWeight, usize),
    dtype: GgmlDType,
) -> Result<(Vec<u8>, Loss)> {
    let (bytes, loss) = if weight.role.is_matrix() {
        encode_matrix(tensors, (weight, index), dtype)?
    } else {
        let values = tensors.values((index, None), Precision::F32, None)?;
        let values = values.to_f32();
        let converted = values.iter().flat_map(|&value| weight.role.convert(value).to_le_bytes());
        (converted.collect(), Loss::default())
    };
    // Each row is rounded on its own, so the rows may change places afterwards.
    let order = weight.rows.as_ref().filter(|_| weight.role != Role::Experts);
    Ok((order.map(|order| order.rows(&bytes)).unwrap_or(bytes), loss))
}

fn encode_matrix(
    tensors: &Tensors,
    (weight, index): (&GgufWeight, usize),
    dtype: GgmlDType,
) -> Result<(Vec<u8>, Loss)> {
    /// The values that one thread takes at a time. It is a multiple of every type's block.
    const CHUNK: usize = 1 << 14;
    let slot = &tensors.inventory.slots[index];
    let size = weight.shape.iter().product::<usize>();
    let mut bytes = Vec::with_capacity(size / dtype.block_size() * dtype.type_size());
    let mut loss = Loss::default();
    // Experts come one at a time, and only some of their rows may be wanted.
    let rows = weight.rows.as_ref().filter(|_| weight.role == Role::Experts);
    let rows = rows.map(|order| order.per_part(weight.shape[0]));
    tensors.merged_rows(index, |before, exact| {
        let moved =
            weight.columns.as_ref().map(|order| [before, exact].map(|it| order.columns(it)));
        let moved = moved.or(rows.as_ref().map(|order| [before, exact].map(|it| order.rows(it))));
        let (before, exact) = moved.as_ref().map_or((before, exact), |[old, new]| (old, new));
        let chunk = |(at, exact): (usize, &[f32])| {
            let rounded = quantize(exact, dtype)?;
            let stored = rounded.dequantize(&Device::Cpu)?.flatten_all()?.to_vec1::<f32>()?;
            ensure!(
                stored.iter().all(|value| value.is_finite()),
                NonFinite,
                "`{}` has values beyond the range of f16, so only the type f32 can hold it",
                slot.name
            );
            let before = before.get(at * CHUNK..).unwrap_or_default();
            Ok((rounded.data()?.into_owned(), Loss::of(before, exact, &stored)))
        };
        for outcome in parallel::map(exact.chunks(CHUNK).enumerate(), chunk) {
            let (own, lost) = outcome?;
            bytes.extend(own);
            loss = loss.plus(lost);
        }
        Ok(())
    })?;
    // A matrix that only gains rows has no update to lose.
    Ok((bytes, if loss.update > 0.0 { loss } else { Loss::default() }))
}

fn quantize(values: &[f32], dtype: GgmlDType) -> candle_core::Result<QTensor> {
    const BLOCK: usize = 256;
    let values = Tensor::new(values, &Device::Cpu)?;
    match dtype.block_size() {
        // Only when it is given the inputs' importance does candle search for a block's best scale,
        // as llama.cpp always does.
        BLOCK => QTensor::quantize_imatrix(&values.reshape(((), BLOCK))?, &[1.0; BLOCK], dtype),
        _ => QTensor::quantize(&values, dtype),
    }
}
