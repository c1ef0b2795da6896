//! Carries out a plan, given its values.

use std::sync::Arc;

use candle_core::{Tensor, Var};

use super::Plan;
use crate::engine::kernels::Matrix;
use crate::error::{Result, ensure};
use crate::nn::{
    Adapter, Lora, ModuleTree, Part, Trained, for_each_part_mut, for_each_weight, settle,
};

/// The values for one parameter of a plan.
#[derive(Default)]
pub(crate) struct Start {
    pub replacement: Option<Arc<Matrix>>,
    /// For the owner alone.
    pub trained: Option<Tensor>,
    /// `[A, B]`
    pub factors: Option<[Tensor; 2]>,
    /// `[A₀, B₀]`
    pub initial: Option<[Tensor; 2]>,
    pub magnitude: Option<Tensor>,
}

pub(crate) fn attach(model: &mut impl ModuleTree, plan: &Plan, starts: Vec<Start>) -> Result<()> {
    for_each_weight(model, |path, weight| {
        ensure!(
            weight.adapter.is_none(),
            Config,
            "`{path}` already has an adapter; train that one, or call `lora::remove` first"
        );
        Ok(())
    })?;
    let mut adapters = adapters(plan, starts)?.into_iter();
    for_each_part_mut(model, |part| match (part, adapters.next().flatten()) {
        (Part::Matrix(weight), adapter) => weight.adapter = adapter,
        (Part::Vector(vector), adapter) => {
            vector.trained = adapter.and_then(|adapter| Some(adapter.trained?.values));
            vector.enabled = true;
        }
    })?;
    or_remove(model, settle)
}

/// What the plan does to each of its parameters, if anything.
pub(crate) fn adapters(plan: &Plan, starts: Vec<Start>) -> Result<Vec<Option<Adapter>>> {
    let mut adapters = Vec::<Adapter>::new();
    for (parameter, start) in plan.parameters.iter().zip(starts) {
        let mut adapter = Adapter::new(&plan.vocabulary);
        adapter.replacement = start.replacement;
        if let Some(values) = &start.trained {
            let indices = parameter.indices().cloned();
            adapter.trained = Some(Trained { values: Var::from_tensor(values)?, indices });
        } else if let Some(owner) = parameter.owner() {
            adapter.trained = adapters[owner].trained.clone();
        }
        if let Some(([a, b], layer)) = start.factors.zip(plan.layer_at(&parameter.path)) {
            adapter.lora = Some(Lora {
                path: layer.path.clone(),
                settings: plan.settings,
                alpha: layer.alpha,
                strength: 1.0,
                a: Var::from_tensor(&a)?,
                b: Var::from_tensor(&b)?,
                initial: start.initial,
                magnitude: start.magnitude.as_ref().map(Var::from_tensor).transpose()?,
            });
        }
        adapters.push(adapter);
    }
    let has_effect = |adapter: &Adapter| {
        adapter.replacement.is_some() || adapter.trained.is_some() || adapter.lora.is_some()
    };
    Ok(adapters.into_iter().map(|adapter| Some(adapter).filter(has_effect)).collect())
}

/// Takes the adapter off, merged or not, and leaves the base model.
pub fn remove(model: &mut impl ModuleTree) -> Result<()> {
    for_each_part_mut(model, |part| match part {
        Part::Matrix(weight) => weight.adapter = None,
        Part::Vector(vector) => vector.trained = None,
    })
}

/// Takes the adapter off again if `work` fails.
pub(crate) fn or_remove<M: ModuleTree, T>(
    model: &mut M,
    work: impl FnOnce(&mut M) -> Result<T>,
) -> Result<T> {
    work(model).or_else(|fault| remove(model).and(Err(fault)))
}
