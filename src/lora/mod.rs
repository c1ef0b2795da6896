//! Puts an adapter on a model, and switches, merges and counts it.
//!
//! ```no_run
//! # use candle_tune::{CausalLm, Checkpoint, LoadOptions};
//! use candle_tune::lora::{self, LoraConfig, Targets};
//!
//! # let mut model = CausalLm::load(&Checkpoint::open("openai-community/gpt2")?, LoadOptions::new())?;
//! let config = LoraConfig::new(8).targets(Targets::AllLinear).layers(6..12).rank_pattern("c_attn", 16);
//! println!("{}", lora::plan(&model, &config)?); // changes nothing
//! lora::inject(&mut model, &config)?;
//! # Ok::<(), candle_tune::Error>(())
//! ```

mod config;
mod init;

mod plan;

use candle_core::{Tensor, Var};

pub use config::{Init, LoraConfig, Targets};
pub use plan::{ParameterCount, Plan, PlannedLayer, count, plan};
pub(crate) use plan::{Unmatched, resolve};

use crate::error::{Result, ensure};
use crate::nn::{Adapter, Kind, ModuleTree, for_each_weight, for_each_weight_mut};

/// Puts a fresh adapter on the layers that `config` selects, and returns the [`plan`] it followed.
/// The model's outputs do not change until it is trained. On an error the model is as it was.
pub fn inject(model: &mut impl ModuleTree, config: &LoraConfig) -> Result<Plan> {
    let plan = plan(model, config)?;
    let factors =
        plan.layers().iter().map(|layer| init::factors(layer, config)).collect::<Result<_>>()?;
    attach(model, &plan, factors)?;
    Ok(plan)
}

/// Carries out a plan, with `[A, B]` for each of its layers.
pub(crate) fn attach(
    model: &mut impl ModuleTree,
    plan: &Plan,
    factors: Vec<[Tensor; 2]>,
) -> Result<()> {
    for_each_weight(model, |path, weight| {
        ensure!(
            weight.adapter.is_none(),
            Config,
            "`{path}` already has an adapter; train that one, or call `lora::remove` first"
        );
        Ok(())
    })?;
    let adapters = plan.layers().iter().zip(factors).map(|(layer, [a, b])| {
        let (a, b) = (Var::from_tensor(&a)?, Var::from_tensor(&b)?);
        Ok(Adapter {
            path: layer.path.clone(),
            settings: plan.settings,
            alpha: layer.alpha,
            a,
            b,
            enabled: true,
            merged: None,
        })
    });
    let mut adapters = adapters.collect::<Result<Vec<_>>>()?.into_iter().peekable();
    for_each_weight_mut(model, |path, weight| {
        weight.adapter = adapters.next_if(|adapter| adapter.path == path);
        Ok(())
    })
}

/// Takes the adapter off, merged or not, and leaves the base model.
pub fn remove(model: &mut impl ModuleTree) -> Result<()> {
    for_each_weight_mut(model, |_, weight| {
        weight.adapter = None;
        Ok(())
    })
}

/// Switches the adapter off or on, merged or not. While it is off, the model is the base model.
pub fn set_enabled(model: &mut impl ModuleTree, enabled: bool) -> Result<()> {
    change(model, |weight| weight.adapter.iter_mut().for_each(|adapter| adapter.enabled = enabled))
}

/// Adds the adapter into the weights, so that a forward pass does no extra work.
///
/// The merged weights are dense `f32` copies, of a quantized base too, and the base stays in memory
/// for [`unmerge`]. Tied layers are merged apart, so the outputs stay those of the unmerged model.
/// [`quant::quantize`](crate::quant::quantize) rounds the merged weights again, if you want that.
pub fn merge(model: &mut impl ModuleTree) -> Result<()> {
    change(model, |weight| weight.merge())
}

/// Undoes [`merge`], bit for bit.
pub fn unmerge(model: &mut impl ModuleTree) -> Result<()> {
    change(model, |weight| weight.adapter.iter_mut().for_each(|adapter| adapter.merged = None))
}

fn change(model: &mut impl ModuleTree, change: impl Fn(&mut crate::nn::Weight)) -> Result<()> {
    let mut found = false;
    for_each_weight_mut(model, |_, weight| {
        found |= weight.adapter.is_some();
        change(weight);
        Ok(())
    })?;
    ensure!(found, Config, "the model has no adapter; inject or load one first");
    Ok(())
}

/// The adapter's tensors under PEFT's names, such as `model.layers.0.mlp.up_proj.lora_A.weight`.
pub fn parameters(model: &impl ModuleTree) -> Result<Vec<(String, Var)>> {
    let mut parameters = Vec::new();
    for_each_weight(model, |path, weight| {
        if let Some(Adapter { a, b, .. }) = &weight.adapter {
            parameters
                .extend(factor_names(path, weight.kind).into_iter().zip([a.clone(), b.clone()]));
        }
        Ok(())
    })?;
    Ok(parameters)
}

/// PEFT's names for A and B.
pub(crate) fn factor_names(path: &str, kind: Kind) -> [String; 2] {
    ["A", "B"].map(|factor| match kind {
        Kind::Embedding => format!("{path}.lora_embedding_{factor}"),
        Kind::Linear | Kind::Conv1D => format!("{path}.lora_{factor}.weight"),
    })
}
