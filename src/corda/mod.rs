//! CorDA (Yang et al. 2024): starts an adapter from each weight's decomposition under the
//! covariance of its inputs.
//!
//! # Start from the task's data
//!
//! ```no_run
//! use candle_tune::corda::{self, Calibration};
//! use candle_tune::data::Dataset;
//! use candle_tune::lora::{Init, LoraConfig, Targets};
//! use candle_tune::{CausalLm, Checkpoint, LoadOptions};
//!
//! let base = Checkpoint::open("HuggingFaceTB/SmolLM2-135M")?;
//! let mut model = CausalLm::load(&base, LoadOptions::new())?;
//! let data = Dataset::from_file("train.jsonl")?.tokenize(&base.tokenizer()?)?;
//! let config = LoraConfig::new(16).targets(Targets::AllLinear).init(Init::CordaIpm);
//! println!("{}", corda::inject(&mut model, &config, &data, Calibration::new())?);
//! # Ok::<(), candle_tune::Error>(())
//! ```
//!
//! The adapter is then trained and saved like any other.

mod calibration;
mod inputs;
mod report;
mod run;

use candle_core::{DType, Device};

pub use calibration::{Calibration, Progress};
pub use report::{LayerReport, Report};

use crate::engine::kernels::heap;
use crate::error::{Result, ensure};
use crate::lora::{self, LoraConfig, Plan};
use crate::nn::Pass;
use crate::train::Model;

/// The outputs may move by this share of the largest.
const MAX_DRIFT: f64 = 1e-4;

/// Like [`lora::inject`], for a config with [`Init::CordaIpm`](lora::Init::CordaIpm) or
/// [`Init::CordaKpm`](lora::Init::CordaKpm). It runs the model on examples from `data`, all of whose
/// tokens count, supervised or not. Nothing but the factors stays in memory.
///
/// Too little data is no error; see [`Report::warning`].
///
/// # Errors
///
/// A target whose inputs are missing, all zero or not finite is named. So is a change in the
/// model's outputs. The model is then as it was.
pub fn inject<M: Model>(
    model: &mut M,
    config: &LoraConfig,
    data: &[M::Example],
    calibration: Calibration,
) -> Result<Report> {
    ensure!(
        config.init.needs_data(),
        Config,
        "only CorDA takes calibration data; set the config's `init` to one of its modes"
    );
    calibration.validate()?;
    ensure!(!data.is_empty(), Data, "the calibration data has no examples");
    // New tokens have no rows until the adapter is on.
    let plan = lora::attach_unstarted(model, config)?;
    let report = lora::or_remove(model, |model| start(model, plan, config, data, &calibration));
    heap::release();
    report
}

fn start<M: Model>(
    model: &mut M,
    plan: Plan,
    config: &LoraConfig,
    data: &[M::Example],
    calibration: &Calibration,
) -> Result<Report> {
    let targets = lora::targets(model, &plan)?;
    let widest = targets.iter().map(|target| target.layer.inputs).max().unwrap_or(0);
    let examples = calibration.choose(data, widest, config.seed, |example| model.tokens(example));
    let sample = &examples[..calibration.batch_size.min(examples.len())];
    let outputs = |model: &M| -> Result<Vec<f64>> {
        let outputs = model.outputs(sample, &Pass::eval());
        let outputs = outputs.map_err(|fault| fault.at("the calibration data"))?;
        Ok(outputs.flatten_all()?.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.to_vec1()?)
    };
    let before = outputs(model)?;
    ensure!(
        before.iter().all(|value| value.is_finite()),
        NonFinite,
        "the model's outputs on the calibration data are not finite"
    );

    let found = run::all(model, &examples, &targets, config, calibration)?;
    lora::restart(model, found.starts)?;

    let largest = before.iter().fold(f64::MIN_POSITIVE, |largest, value| value.abs().max(largest));
    let gaps =
        outputs(model)?.into_iter().zip(before).map(|(after, before)| (after - before).abs());
    let drift = gaps.max_by(f64::total_cmp).unwrap_or(0.0) / largest;
    ensure!(
        drift <= MAX_DRIFT,
        Model,
        "CorDA's start made the model's outputs drift by {drift:.1e} of the largest, so it was taken back"
    );
    Ok(Report {
        plan,
        examples: examples.len(),
        tokens: examples.iter().map(|example| model.tokens(example)).sum(),
        needed_tokens: Calibration::needed_tokens(widest),
        passes: found.passes,
        drift,
        layers: found.layers,
    })
}
