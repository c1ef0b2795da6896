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

mod attach;
mod combine;
mod config;
mod decompose;
mod frozen;
mod init;
mod plan;
mod resolve;
mod survey;
mod targets;
mod tokens;
mod untrained;

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::{DType, Device, Tensor, Var};

pub use attach::remove;
pub(crate) use attach::{Start, adapters, attach, or_remove};
pub use combine::Combination;
pub(crate) use combine::combine;
pub use config::{Bias, Choice, Init, LoraConfig, Targets};
pub(crate) use decompose::{Started, Target, targets};
pub(crate) use frozen::frozen;
pub(crate) use plan::{Parameter, Training};
pub use plan::{ParameterCount, Plan, PlannedLayer};
pub use resolve::plan;
pub(crate) use resolve::train_biases;
pub(crate) use survey::{bare, current};
pub(crate) use targets::{Unmatched, select};
pub(crate) use tokens::set_prompt_format;
pub use tokens::train_tokens;
pub(crate) use untrained::provenances;

use crate::engine::kernels::heap;
use crate::error::{Result, ensure};
use crate::nn::{
    Lora, ModuleTree, Origin, Part, Weight, for_each_adapter_mut, for_each_part, for_each_part_mut,
    for_each_weight, for_each_weight_mut, settle,
};

/// Puts a fresh adapter on the layers that `config` selects, and returns the [`plan`] it followed.
/// Except with [`Init::Loftq`], the model's outputs do not change until it is trained. On an error
/// the model is as it was.
pub fn inject(model: &mut impl ModuleTree, config: &LoraConfig) -> Result<Plan> {
    ensure!(!config.init.needs_data(), Config, "CorDA needs calibration data; use `corda::inject`");
    let plan = attach_unstarted(model, config)?;
    if plan.settings.origin != Origin::Plain {
        or_remove(model, |model| {
            restart(model, decompose::starts(targets(model, &plan)?, &plan, config)?)
        })?;
        heap::release();
    }
    Ok(plan)
}

/// Gives layers other factors to start from, and DoRA's magnitudes the values that change nothing.
pub(crate) fn restart(model: &mut impl ModuleTree, starts: Vec<Started>) -> Result<()> {
    let starts = HashMap::<_, _>::from_iter(starts);
    for_each_adapter_mut(model, |adapter| {
        if let Some(lora) = &mut adapter.lora {
            let is_kept = lora.settings.origin == Origin::Decomposition;
            lora.initial = starts.get(&lora.path).filter(|_| is_kept).cloned();
        }
    })?;
    settle(model)?;
    for_each_weight(model, |path, weight| {
        let Some(lora) = weight.lora() else { return Ok(()) };
        if let Some([a, b]) = starts.get(path) {
            lora.a.set(&a.to_device(lora.a.device())?)?;
            lora.b.set(&b.to_device(lora.b.device())?)?;
        }
        if let Some(magnitude) = &lora.magnitude {
            magnitude.set(&weight.lengths(lora)?)?;
        }
        Ok(())
    })
}

/// Puts on an adapter whose update is zero, whatever start the config asks for.
pub(crate) fn attach_unstarted(model: &mut impl ModuleTree, config: &LoraConfig) -> Result<Plan> {
    let plan = plan(model, config)?;
    let (ends, mut starts) = (plan.ends(), Vec::new());
    for_each_part(model, |_, _, part| {
        let (index, parameter) = (starts.len(), &plan.parameters[starts.len()]);
        let mut start = Start::default();
        if plan.owns(index) {
            let tokenizer = config.tokenizer.as_ref().filter(|_| ends.contains(&index));
            let new_tokens = tokenizer.map_or(&[][..], |tokenizer| tokenizer.new_tokens());
            start.trained = Some(init::trained(parameter, part, new_tokens, config.seed)?);
        }
        if let Some(layer) = parameter.kind.and(plan.layer_at(&parameter.path)) {
            start.factors = Some(init::factors(layer, config)?);
            if plan.settings.dora {
                start.magnitude = Some(Tensor::ones(layer.outputs, DType::F32, &Device::Cpu)?);
            }
        }
        starts.push(start);
        Ok(())
    })?;
    attach(model, &plan, starts)?;
    or_remove(model, |model| restart(model, Vec::new()))?;
    Ok(plan)
}

/// Switches the adapter off or on, merged or not. While it is off, the model is the base model.
pub fn set_enabled(model: &mut impl ModuleTree, enabled: bool) -> Result<()> {
    require_adapter(model)?;
    for_each_part_mut(model, |part| match part {
        Part::Matrix(weight) => {
            if let Some(adapter) = &mut weight.adapter {
                adapter.enabled = enabled;
            }
        }
        Part::Vector(vector) => vector.enabled = enabled,
    })
}

/// Multiplies the update of the adapter's factors by `scale`, in place of any earlier scale; 1 is
/// the adapter as it was trained. As in PEFT, fully trained tensors and DoRA's magnitudes stay as
/// they are. Merging and saving keep the scale.
pub fn set_scale(model: &mut impl ModuleTree, scale: f64) -> Result<()> {
    require_adapter(model)?;
    ensure!((scale as f32).is_finite(), Config, "an adapter's scale cannot be {scale}");
    for_each_weight(model, |_, weight| {
        let is_merged = weight.adapter.as_ref().is_some_and(|adapter| adapter.merged.is_some());
        ensure!(!is_merged, Config, "the adapter is merged; unmerge it before scaling it");
        Ok(())
    })?;
    for_each_adapter_mut(model, |adapter| {
        if let Some(lora) = &mut adapter.lora {
            lora.strength = scale;
        }
    })
}

/// Adds the adapter into the weights, so that a forward pass does no extra work.
///
/// The merged weights are dense `f32` copies, of a quantized base too, and the base stays in memory
/// for [`unmerge`]. Tied layers come apart where one of them has factors, so the outputs stay those
/// of the unmerged model. [`quant::quantize`](crate::quant::quantize) rounds the merged weights
/// again, if you want that.
pub fn merge(model: &mut impl ModuleTree) -> Result<()> {
    require_adapter(model)?;
    let sources =
        |weight: &Weight| Some((Arc::as_ptr(&weight.base), weight.adapter.as_ref()?.sources()));
    let mut merged = HashMap::new();
    for_each_weight(model, |_, weight| {
        if let Some(sources) = sources(weight).filter(|sources| !merged.contains_key(sources)) {
            merged.insert(sources, Arc::new(weight.merged()?));
        }
        Ok(())
    })?;
    for_each_weight_mut(model, |weight| {
        let own = sources(weight).map(|sources| merged[&sources].clone());
        if let Some(adapter) = &mut weight.adapter {
            adapter.merged = own;
        }
    })
}

/// Undoes [`merge`], bit for bit.
pub fn unmerge(model: &mut impl ModuleTree) -> Result<()> {
    require_adapter(model)?;
    for_each_adapter_mut(model, |adapter| adapter.merged = None)
}

fn require_adapter(model: &impl ModuleTree) -> Result<()> {
    ensure!(
        !current(model)?.layers.is_empty(),
        Config,
        "the model has no adapter; inject or load one first"
    );
    Ok(())
}

/// Counts the model's parameters.
pub fn count(model: &impl ModuleTree) -> Result<ParameterCount> {
    Ok(current(model)?.count())
}

/// The adapter's trained tensors under PEFT's names, such as
/// `model.layers.0.mlp.up_proj.lora_A.weight`. One that tied layers share is listed once. The B of
/// experts is `[experts · out, rank]` here, and has PEFT's layout only in a file.
pub fn parameters(model: &impl ModuleTree) -> Result<Vec<(String, Var)>> {
    let plan = current(model)?;
    let (mut found, mut index) = (Vec::new(), 0);
    for_each_part(model, |_, _, part| {
        let parameter = &plan.parameters[index];
        if let Some(var) = part.trained().filter(|_| plan.owns(index)) {
            found.push((parameter.trained().0, var.clone()));
        }
        if let Some(Lora { a, b, magnitude, .. }) = part.adapter().and_then(|own| own.lora.as_ref())
            && let Some(layer) = plan.layer_at(&parameter.path)
        {
            let names = plan.tensors_of(layer).into_iter().map(|(name, _)| name);
            found.extend(names.zip([a, b].into_iter().chain(magnitude).cloned()));
        }
        index += 1;
        Ok(())
    })?;
    Ok(found)
}
