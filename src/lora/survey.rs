//! Describes a model as it is.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::{Parameter, Plan, Training};
use crate::error::{Result, ensure};
use crate::nn::{ModuleTree, Part, for_each_part};

/// The plan that leaves the base model as it is.
pub(crate) fn bare(model: &impl ModuleTree) -> Result<Plan> {
    let (mut parameters, mut ties) = (Vec::<Parameter>::new(), HashMap::new());
    for_each_part(model, |path, name, part| {
        let index = parameters.len();
        let parameter = match part {
            Part::Matrix(weight) => {
                let tie = *ties.entry(Arc::as_ptr(&weight.base)).or_insert(index);
                let frozen =
                    Parameter::frozen(path, name, Some(weight.kind), weight.stored_shape(), tie);
                Parameter { precision: weight.base.precision(), is_new: weight.is_new, ..frozen }
            }
            Part::Vector(vector) => {
                let is_new =
                    parameters.last().is_some_and(|weight| weight.path == path && weight.is_new);
                let frozen = Parameter::frozen(path, name, None, vector.base.dims().into(), index);
                Parameter { is_new, ..frozen }
            }
        };
        parameters.push(parameter);
        Ok(())
    })?;
    let mut seen = HashSet::new();
    for Parameter { path, part, .. } in &parameters {
        ensure!(
            seen.insert((path, part)),
            Model,
            "the model has two layers at `{path}`; give each a name of its own in `module_tree!`"
        );
    }
    Ok(Plan::bare(parameters, model.info()))
}

/// The plan of the adapter that the model has, whether it is on, off or merged.
pub(crate) fn current(model: &impl ModuleTree) -> Result<Plan> {
    let mut plan = bare(model)?;
    let (mut owners, mut replacements, mut index) = (HashMap::new(), HashMap::new(), 0);
    for_each_part(model, |_, _, part| {
        let parameter = &mut plan.parameters[index];
        if let Some(values) = part.trained() {
            let indices =
                part.adapter().and_then(|adapter| adapter.trained.as_ref()?.indices.clone());
            parameter.training =
                Some(Training { owner: *owners.entry(values.id()).or_insert(index), indices });
            if parameter.is_whole() {
                parameter.shape = values.dims().into();
            }
        }
        if let (Part::Matrix(weight), Some(adapter)) = (part, part.adapter()) {
            if let Some(matrix) = &adapter.replacement {
                parameter.replaced =
                    Some(*replacements.entry(Arc::as_ptr(matrix)).or_insert(index));
                parameter.precision = matrix.precision();
            }
            let rows = weight.without_factors().shape().0;
            if rows != weight.base.rows() {
                parameter.shape[0] = rows;
            }
            if let Some(lora) = &adapter.lora {
                if plan.layers.is_empty() {
                    plan.settings = lora.settings;
                }
                plan.layers.extend(parameter.layer(lora.rank(), lora.alpha));
            }
            plan.vocabulary = adapter.vocabulary.clone();
        }
        index += 1;
        Ok(())
    })?;
    Ok(plan)
}
