//! The settings of a merge.

use candle_core::DType;

use crate::adapter::Stored;
use crate::checkpoint::Checkpoint;
use crate::engine::kernels::Precision;
use crate::error::{Result, ensure, error};
use crate::quant::QuantConfig;

const TYPES: [(DType, Precision); 3] =
    [(DType::F32, Precision::F32), (DType::BF16, Precision::Bf16), (DType::F16, Precision::F16)];

pub(super) fn precision_of(dtype: DType) -> Option<Precision> {
    TYPES.into_iter().find(|pair| pair.0 == dtype).map(|pair| pair.1)
}

pub(super) fn dtype_of(precision: Precision) -> DType {
    TYPES.into_iter().find(|pair| pair.1 == precision).map_or(DType::F32, |pair| pair.0)
}

/// How an adapter is [merged](super::Merged).
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct MergeOptions {
    dtype: Option<DType>,
    pub(super) shard_bytes: usize,
    /// Unless it is the adapter's.
    quantization: Option<Option<QuantConfig>>,
    pub(super) other_base: bool,
}

impl Default for MergeOptions {
    fn default() -> Self {
        Self { dtype: None, shard_bytes: 5_000_000_000, quantization: None, other_base: false }
    }
}

impl MergeOptions {
    /// The model as it was trained, saved in shards of at most 5 GB and in a dtype that keeps the
    /// adapter: the base's if rounding to that changes no tensor's update by more than 1% of its
    /// norm, and otherwise `F32`.
    pub fn new() -> Self {
        Self::default()
    }

    /// The type of the saved weights: `F32`, `BF16` or `F16`. It is used whatever rounding loses,
    /// and the [report](super::Report) says how much that is.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// The most bytes of weights in one file, unless a single tensor has more.
    pub fn shard_size(self, bytes: usize) -> Self {
        Self { shard_bytes: bytes, ..self }
    }

    /// The quantization that the base goes through, and is decoded from, before the adapter is
    /// added. By default it is the one from training, so that the result is the model that was
    /// trained; `None` takes the checkpoint's weights as they are. The result is always dense.
    pub fn quantize(self, config: Option<QuantConfig>) -> Self {
        Self { quantization: Some(config), ..self }
    }

    /// Allows other weights or a config with other maths than in training, which otherwise are an
    /// [`OtherBase`](crate::ErrorKind::OtherBase) error.
    pub fn on_other_base(self, allowed: bool) -> Self {
        Self { other_base: allowed, ..self }
    }

    pub(super) fn precision(&self) -> Result<Option<Precision>> {
        ensure!(self.shard_bytes > 0, Config, "a shard's size cannot be 0");
        let fault =
            |dtype| error!(Config, "a model is saved in f32, bf16 or f16, not in {dtype:?}");
        self.dtype.map(|dtype| precision_of(dtype).ok_or_else(|| fault(dtype))).transpose()
    }

    pub(super) fn quantization_for(
        &self,
        stored: &Stored,
        base: &Checkpoint,
    ) -> Result<Option<QuantConfig>> {
        let recorded = &stored.record.quantization;
        ensure!(
            self.quantization.is_some() || recorded.len() <= 1,
            Config,
            "{stored} was trained on {} in several quantizations; choose one, or none",
            base.name()
        );
        Ok(self.quantization.clone().unwrap_or_else(|| recorded.first().cloned()))
    }
}
