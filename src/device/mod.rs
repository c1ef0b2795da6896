//! Where a model computes: on the CPU's fused kernels, or by an [`Engine`] on one of candle's devices.

#[cfg(any(feature = "cuda", all(test, target_os = "linux")))]
mod cuda;
mod engine;
mod formulas;
mod packed;

use std::fmt;
use std::sync::Arc;

use candle_core::{DType, Device, DeviceLocation};

pub(crate) use engine::{Attending, Draw, Engine, Queries, Rhs, Softmax, Sum, Term};
use formulas::Formulas;
pub(crate) use formulas::{add_at, differentiate, normalized, pick, row_losses};
pub(crate) use packed::Packed;

use crate::error::{Result, ensure};
use crate::kernels::Matrix;

/// A device, the precision of activations there, and the kernels to use. Adapters, their gradients
/// and the optimizer's state are `f32` everywhere.
///
/// # Train on a GPU if there is one
///
/// ```no_run
/// use candle_tune::{Backend, CausalLm, Checkpoint, LoadOptions, nn};
///
/// let backend = if Backend::gpu_count() > 0 { Backend::gpu(0)? } else { Backend::cpu() };
/// let mut model = CausalLm::load(&Checkpoint::open("openai-community/gpt2")?, LoadOptions::new())?;
/// nn::move_to(&mut model, &backend)?;
/// # Ok::<(), candle_tune::Error>(())
/// ```
#[derive(Clone)]
pub struct Backend {
    device: Device,
    dtype: DType,
    is_fused: bool,
    /// What takes the place of the formulas.
    kernels: Option<Arc<dyn Engine>>,
    formulas: Formulas,
}

impl Backend {
    /// The CPU's fused kernels, in `f32`. Every model starts out here.
    pub fn cpu() -> Self {
        Self {
            device: Device::Cpu,
            dtype: DType::F32,
            is_fused: true,
            kernels: None,
            formulas: Formulas { chunk: 1 << 20 },
        }
    }

    /// How many GPUs can be used: none without the feature `cuda` or `metal`.
    pub fn gpu_count() -> usize {
        #[cfg(feature = "cuda")]
        return cuda::driver::count();
        #[cfg(not(feature = "cuda"))]
        usize::from(cfg!(feature = "metal"))
    }

    /// One of the [GPUs](Self::gpu_count), in `bf16` unless it is older than NVIDIA's Ampere. Open
    /// each once, and clone the result: candle takes two openings for two devices.
    pub fn gpu(index: usize) -> Result<Self> {
        ensure!(
            cfg!(any(feature = "cuda", feature = "metal")),
            Config,
            "this build has no support for GPUs; build with the feature `cuda` or `metal`"
        );
        #[cfg(feature = "cuda")]
        cuda::driver::check()?;
        let count = Self::gpu_count();
        ensure!(
            index < count,
            Config,
            "there is no GPU {index}: {count} can be used, counted from 0"
        );
        #[cfg(feature = "cuda")]
        let device = cuda::driver::open(index)?;
        #[cfg(not(feature = "cuda"))]
        let device = Device::new_metal(index)?;
        Self::of(&device, DType::BF16)
    }

    /// For a layer that is made of tensors of this device and type.
    pub(crate) fn of(device: &Device, dtype: DType) -> Result<Self> {
        if device.is_cpu() {
            return Ok(Self::cpu());
        }
        let formulas = Formulas { chunk: 1 << 24 };
        let mut backend = Self { device: device.clone(), formulas, ..Self::cpu().portable() };
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = device {
            backend.kernels = Some(Arc::new(cuda::Kernels(cuda::driver::Gpu::new(device)?)));
        }
        if dtype == DType::BF16 && backend.has_bf16() {
            backend.dtype = dtype;
        }
        Ok(backend)
    }

    fn has_bf16(&self) -> bool {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = &self.device {
            return cuda::driver::has_bf16(device);
        }
        true
    }

    /// The same with activations and dense weights in `f32` or `bf16`. On the CPU, `bf16` takes the
    /// [portable](Self::portable) forms.
    pub fn with_dtype(self, dtype: DType) -> Result<Self> {
        ensure!(
            matches!(dtype, DType::F32 | DType::BF16),
            Config,
            "activations can be f32 or bf16, not {}",
            dtype.as_str()
        );
        let is_wide = dtype == DType::F32;
        ensure!(is_wide || self.has_bf16(), Config, "{self} has no bf16; use f32");
        Ok(Self { dtype, is_fused: self.is_fused && is_wide, ..self })
    }

    /// The same on nothing but candle's tensor operations, as Metal always is. Elsewhere that is
    /// slower, and serves to check the kernels.
    #[must_use]
    pub fn portable(self) -> Self {
        Self { is_fused: false, kernels: None, ..self }
    }

    /// Where the inputs of its layers have to be.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The precision of activations.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Whether it is the [CPU's fused kernels](Self::cpu).
    pub fn is_fused(&self) -> bool {
        self.is_fused
    }

    /// The most that tensors have held on a CUDA device, in bytes.
    pub fn peak_memory(&self) -> Option<usize> {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = &self.device {
            return cuda::driver::peak_memory(device);
        }
        None
    }

    pub(crate) fn engine(&self) -> &dyn Engine {
        self.kernels.as_deref().unwrap_or(&self.formulas)
    }

    /// About the values in a block of attention's scores. Logits come in four times as many.
    pub(crate) fn chunk(&self) -> usize {
        self.formulas.chunk
    }

    /// The same in blocks so small that a small check has several.
    pub(crate) fn in_small_chunks(&self) -> Self {
        Self { formulas: Formulas { chunk: 1 << 12 }, ..self.clone() }
    }

    /// The matrix on the device. It is copied there once, and stays as long as the matrix.
    pub(crate) fn packed(&self, matrix: &Matrix) -> candle_core::Result<Arc<Packed>> {
        matrix.copies.get(
            |copy: &Packed| copy.dtype == self.dtype && copy.device.same_device(&self.device),
            || Packed::new(matrix, &self.device, self.dtype),
        )
    }

    /// The CUDA kernels, compiled for the host.
    #[cfg(all(test, target_os = "linux"))]
    pub(crate) fn emulated() -> Self {
        Self { kernels: Some(Arc::new(cuda::Kernels(cuda::host::Host))), ..Self::cpu().portable() }
    }
}

/// A device as the command line names it.
pub(crate) fn name(device: &Device) -> String {
    match device.location() {
        DeviceLocation::Cpu => "cpu".into(),
        DeviceLocation::Cuda { gpu_id } => format!("cuda:{gpu_id}"),
        DeviceLocation::Metal { .. } => "metal".into(),
    }
}

/// Such as `cuda:0 (NVIDIA H100), bf16, CUDA kernels`.
impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&name(&self.device))?;
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = &self.device {
            write!(f, " ({})", cuda::driver::describe(device))?;
        }
        let kernels = match &self.kernels {
            Some(_) => "CUDA kernels",
            None if self.is_fused => "fused kernels",
            None => "portable forms",
        };
        write!(f, ", {}, {kernels}", self.dtype.as_str())
    }
}

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Backend({self})")
    }
}
