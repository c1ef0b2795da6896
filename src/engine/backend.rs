//! Where a model computes, and with which engine.

use std::fmt;
use std::sync::Arc;

use candle_core::{DType, Device, DeviceLocation, Tensor};

use super::cpu::Cpu;
#[cfg(any(feature = "cuda", all(test, target_os = "linux")))]
use super::cuda;
use super::primitives::Primitives;
use super::reference::{Tensors, pick};
use super::{Engine, Operand};
use crate::engine::kernels::{Matrix, Pool, parallel};
use crate::error::{Result, ensure};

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
    /// The engine, unless it is the CPU's fused kernels. It has the device and the type either way.
    pub(crate) tensors: Tensors,
    is_fused: bool,
    /// When the fused kernels multiply dense frozen weights in 16-bit integers.
    integers: When,
}

#[derive(Clone, Copy, PartialEq)]
enum When {
    Never,
    InTraining,
    Always,
}

impl Backend {
    /// The CPU's fused kernels, in `f32`. Every model starts out here.
    pub fn cpu() -> Self {
        Self { tensors: Tensors::new(), is_fused: true, integers: When::Never }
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
        let mut backend = Self::cpu().portable();
        (backend.tensors.device, backend.tensors.formulas.chunk) = (device.clone(), 1 << 24);
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = device {
            let kernels = cuda::Kernels(cuda::driver::Gpu::new(device)?);
            backend.tensors.kernels = Some(Arc::new(kernels));
        }
        if dtype == DType::BF16 && backend.has_bf16() {
            backend.tensors.dtype = dtype;
        }
        Ok(backend)
    }

    fn has_bf16(&self) -> bool {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = self.device() {
            return cuda::driver::has_bf16(device);
        }
        true
    }

    /// The same with activations and dense weights in `f32` or `bf16`.
    ///
    /// The CPU's fused kernels always keep activations in `f32`. For `bf16` they multiply frozen
    /// weights in 16-bit integers, which is more exact, and on x86 up to twice as fast as `f32`.
    pub fn with_dtype(mut self, dtype: DType) -> Result<Self> {
        ensure!(
            matches!(dtype, DType::F32 | DType::BF16),
            Config,
            "activations can be f32 or bf16, not {}",
            dtype.as_str()
        );
        let is_wide = dtype == DType::F32;
        ensure!(is_wide || self.has_bf16(), Config, "{self} has no bf16; use f32");
        self.integers = if is_wide { When::Never } else { When::Always };
        self.tensors.dtype = dtype;
        Ok(self)
    }

    /// The same with [16-bit integers](Self::with_dtype) in the steps of training, and `f32` for
    /// evaluating and generating. It is what a [`Job`](crate::job::Job) trains on by default. It
    /// changes only the CPU's fused kernels.
    #[must_use]
    pub fn training_in_integers(self) -> Self {
        Self { integers: When::InTraining, ..self }
    }

    /// The backend for one call, which belongs to a training step or not.
    pub(crate) fn for_call(&self, is_in_step: bool) -> Self {
        let starts = is_in_step && self.integers == When::InTraining;
        Self { integers: if starts { When::Always } else { self.integers }, ..self.clone() }
    }

    /// Whether dense frozen weights are multiplied in integers.
    pub(crate) fn takes_integers(&self) -> bool {
        self.is_fused && self.integers == When::Always
    }

    /// The same on nothing but candle's tensor operations, as Metal always is. Elsewhere that is
    /// slower, and serves to check the kernels.
    #[must_use]
    pub fn portable(mut self) -> Self {
        (self.is_fused, self.tensors.kernels) = (false, None);
        self
    }

    /// Where the inputs of its layers have to be.
    pub fn device(&self) -> &Device {
        &self.tensors.device
    }

    /// The precision of activations.
    pub fn dtype(&self) -> DType {
        if self.is_fused { DType::F32 } else { self.tensors.dtype }
    }

    /// Whether it is the [CPU's fused kernels](Self::cpu).
    pub fn is_fused(&self) -> bool {
        self.is_fused
    }

    /// The most that tensors have held on a CUDA device, in bytes.
    pub fn peak_memory(&self) -> Option<usize> {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = self.device() {
            return cuda::driver::peak_memory(device);
        }
        None
    }

    /// The bytes that tensors hold on a CUDA device, and the most that they could beside other programs.
    pub(crate) fn memory(&self) -> Option<(usize, usize)> {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = self.device() {
            return cuda::driver::memory(device);
        }
        None
    }

    /// An engine for one call. It keeps what it uploads, such as indices, for as long as it lives.
    pub(crate) fn new_engine(&self, pool: &Pool) -> Arc<dyn Engine> {
        match self.is_fused {
            true => Arc::new(Cpu(pool.clone(), self.takes_integers())),
            false => Arc::new(self.tensors.afresh()),
        }
    }

    /// Runs `work` on the thread where its engine's calls start soonest.
    pub(crate) fn run<R: Send>(&self, work: impl FnOnce() -> R + Send) -> R {
        if self.is_fused { parallel::in_pool(work) } else { work() }
    }

    pub(crate) fn primitives(&self) -> &dyn Primitives {
        self.tensors.primitives()
    }

    /// The same in blocks so small that a small check has several.
    pub(crate) fn in_small_chunks(&self) -> Self {
        let mut backend = self.clone();
        backend.tensors.formulas.chunk = 1 << 12;
        backend
    }

    /// All of a weight in `f32`, within candle's graph.
    pub(crate) fn in_graph(&self, weight: &Operand) -> candle_core::Result<Tensor> {
        let widened = |base: &Arc<Matrix>| {
            if self.is_fused {
                return Tensor::from_vec(base.to_f32(), (base.rows(), base.cols()), self.device());
            }
            let all = Vec::from_iter(0..base.rows() as u32);
            self.tensors.primitives().rows(&*self.tensors.upload(base)?, &all, DType::F32)
        };
        match weight {
            Operand::Frozen(base) => widened(base),
            Operand::Whole { values, transposed } => Operand::flat(values, *transposed),
            Operand::Patched { base, values, .. } => {
                pick(&Tensor::cat(&[&widened(base)?, values], 0)?, &weight.order(base))
            }
        }
    }

    /// The CUDA kernels, compiled for the host.
    #[cfg(all(test, target_os = "linux"))]
    pub(crate) fn emulated() -> Self {
        let mut backend = Self::cpu().portable();
        backend.tensors.kernels = Some(Arc::new(cuda::Kernels(cuda::host::Host)));
        backend
    }
}

/// A device as the command line names it.
pub(crate) fn device_name(device: &Device) -> String {
    match device.location() {
        DeviceLocation::Cpu => "cpu".into(),
        DeviceLocation::Cuda { gpu_id } => format!("cuda:{gpu_id}"),
        DeviceLocation::Metal { .. } => "metal".into(),
    }
}

/// Such as `cuda:0 (NVIDIA H100), bf16, CUDA kernels`.
impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&device_name(self.device()))?;
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = self.device() {
            write!(f, " ({})", cuda::driver::describe(device))?;
        }
        let kernels = match &self.tensors.kernels {
            Some(_) => "CUDA kernels",
            None if self.is_fused => "fused kernels",
            None => "portable forms",
        };
        let integers = match self.integers {
            When::Always if self.is_fused => " with 16-bit products",
            When::InTraining if self.is_fused => " with 16-bit products in training",
            _ => "",
        };
        write!(f, ", {}{integers}, {kernels}", self.dtype().as_str())
    }
}

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Backend({self})")
    }
}
