//! What a run returns.

use std::time::Duration;

use crate::job::data::Counts;
use crate::score::Comparison;
use crate::train::Summary;
use crate::{adapter, corda, quant};

/// What [`Job::train`](crate::job::Job::train) has done.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The steps, and the losses before and after.
    pub summary: Summary,
    /// The number of values that were trained.
    pub trainable: usize,
    /// The size of the training data.
    pub data: Counts,
    /// What the adapter's file holds. Only rank 0 saves one.
    pub saved: Option<adapter::Report>,
    /// The bytes of memory that the run was estimated to need, on the CPU or on its CUDA device.
    pub estimated_peak: Option<usize>,
    /// The most bytes that tensors have held on a CUDA device.
    pub gpu_peak: Option<usize>,
    /// CorDA's figures and the time that it took, if this call calibrated.
    pub calibration: Option<(corda::Report, Duration)>,
    /// What quantization costs, if this call began a language model's run on a quantized base.
    pub quantization: Option<quant::Report>,
    /// How well the base and the adapter answer some held-out rows, if any were scored.
    pub scores: Option<Comparison>,
}
