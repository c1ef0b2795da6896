//! An activation, in the memory of the engine that made it.

use std::sync::Arc;

use candle_core::{CpuStorage, DType, Device, Result, Shape, Storage, Tensor};

use crate::engine::kernels::{Buffer, Pool, View};

/// A matrix that no graph tracks, contiguous unless it is one that an engine has saved for itself.
/// A clone shares the values.
#[derive(Clone)]
pub(crate) enum Array {
    Buffer(Arc<Buffer>),
    Tensor(Tensor),
}

/// Gives an activation back during the backward pass, perhaps by computing it again.
pub(crate) type Kept = Arc<dyn Fn() -> Result<Array> + Send + Sync>;

const FOREIGN: &str = "an engine is given only its own arrays";

impl Array {
    pub fn shape(&self) -> [usize; 2] {
        match self {
            Self::Buffer(buffer) => [buffer.rows(), buffer.cols()],
            Self::Tensor(tensor) => [tensor.dims()[0], tensor.dims()[1]],
        }
    }

    pub fn into_tensor(self) -> Result<Tensor> {
        match &self {
            Self::Buffer(buffer) => Tensor::from_slice(buffer, &self.shape(), &Device::Cpu),
            Self::Tensor(tensor) => Ok(tensor.clone()),
        }
    }

    /// In `f32`. It waits for a device.
    pub fn on_host(&self) -> Result<Arc<Buffer>> {
        let (tensor, [rows, cols]) = match self {
            Self::Buffer(buffer) => return Ok(buffer.clone()),
            Self::Tensor(tensor) => (tensor, self.shape()),
        };
        let values = tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
        Ok(Pool::default().copy(View::new(&values, rows, cols)).into())
    }

    /// A copy in `f32`, as the output of a custom op.
    pub fn to_storage(&self) -> Result<(Storage, Shape)> {
        let values = match self {
            Self::Buffer(buffer) => CpuStorage::F32(buffer.to_vec()),
            Self::Tensor(tensor) => return storage_of(&tensor.to_dtype(DType::F32)?),
        };
        Ok((Storage::Cpu(values), Shape::from_dims(&self.shape())))
    }

    pub(super) fn buffer(&self) -> &Buffer {
        if let Self::Buffer(buffer) = self { buffer } else { unreachable!("{FOREIGN}") }
    }

    /// For work in place. It costs a copy only if the values are shared.
    pub(super) fn into_buffer(self) -> Buffer {
        let Self::Buffer(buffer) = self else { unreachable!("{FOREIGN}") };
        Arc::unwrap_or_clone(buffer)
    }

    pub(super) fn tensor(&self) -> &Tensor {
        if let Self::Tensor(tensor) = self { tensor } else { unreachable!("{FOREIGN}") }
    }
}

impl From<Buffer> for Array {
    fn from(buffer: Buffer) -> Self {
        Self::Buffer(Arc::new(buffer))
    }
}

impl From<Tensor> for Array {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

/// A copy of the tensor, as the output of a custom op.
pub(crate) fn storage_of(tensor: &Tensor) -> Result<(Storage, Shape)> {
    // The copy is of the whole storage, so the tensor has to start where that does.
    let is_whole = tensor.layout().contiguous_offsets().is_some_and(|(start, _)| start == 0);
    let tensor = if is_whole { tensor.clone() } else { tensor.force_contiguous()? };
    let (storage, layout) = tensor.storage_and_layout();
    Ok((storage.try_clone(layout)?, layout.shape().clone()))
}
