//! Changes an adapter to suit its data: trains the rows of single tokens, and notes the prompt format.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use candle_core::{Device, Tensor, Var};

use super::{Plan, current, require_adapter};
use crate::error::{Result, ensure};
use crate::nn::{
    Adapter, ModuleTree, Part, Pass, Trained, Vocabulary, for_each_part, for_each_part_mut,
    for_each_weight_mut, settle,
};
use crate::prompt::PromptFormat;

/// Makes the model's adapter also train the rows of these tokens, in the embedding and the head,
/// as PEFT's `trainable_token_indices` does. They start as they are. Returns the new plan.
pub fn train_tokens(model: &mut impl ModuleTree, ids: &[u32]) -> Result<Plan> {
    require_adapter(model)?;
    let plan = current(model)?;
    let (ends, mut index) = (plan.ends(), 0);
    ensure!(
        !ends.is_empty() || ids.is_empty(),
        Config,
        "the model has no embedding to train tokens in"
    );
    // Tied layers share their values.
    let (mut shared, mut changes) = (HashMap::new(), HashMap::new());
    for_each_part(model, |path, _, part| {
        let parameter = &plan.parameters[index];
        let known = parameter.indices().map_or(&[][..], |rows| rows);
        let is_needed = ends.contains(&index)
            && !parameter.is_whole()
            && ids.iter().any(|id| !known.contains(id));
        if let (Part::Matrix(weight), true) = (part, is_needed) {
            let rows = BTreeSet::from_iter(known.iter().chain(ids).copied());
            let weight = weight.on_cpu()?;
            let matrix = weight.operand(weight.adapter.as_ref(), &Pass::eval());
            let (count, width) = matrix.shape();
            ensure!(
                rows.last().is_some_and(|&id| (id as usize) < count),
                Config,
                "`{path}` has rows for only {count} tokens"
            );
            let values =
                rows.iter().flat_map(|&id| matrix.rows(id as usize..id as usize + 1).to_vec());
            let values = Tensor::from_vec(values.collect(), (rows.len(), width), &Device::Cpu)?;
            let own = Trained {
                values: Var::from_tensor(&values)?,
                indices: Some(rows.into_iter().collect()),
            };
            let owner = parameter.training.as_ref().map(|training| training.owner);
            changes.insert(
                index,
                shared.entry((parameter.tie, parameter.replaced, owner)).or_insert(own).clone(),
            );
        }
        index += 1;
        Ok(())
    })?;
    let mut indices = 0..;
    for_each_part_mut(model, |part| {
        if let (Part::Matrix(weight), Some(trained)) =
            (part, indices.next().and_then(|index| changes.remove(&index)))
        {
            let vocabulary = plan.vocabulary.clone();
            let unchanged = Adapter {
                replacement: None,
                trained: None,
                lora: None,
                vocabulary,
                enabled: true,
                merged: None,
            };
            weight.adapter.get_or_insert(unchanged).trained = Some(trained);
        }
    })?;
    settle(model)?;
    current(model)
}

/// Has the adapter saved with this format.
pub(crate) fn set_prompt_format(model: &mut impl ModuleTree, format: &PromptFormat) -> Result<()> {
    let earlier = current(model)?.vocabulary;
    let vocabulary =
        Arc::new(Vocabulary { prompt_format: Some(format.clone()), ..(*earlier).clone() });
    for_each_weight_mut(model, |weight| {
        if let Some(adapter) = &mut weight.adapter {
            adapter.vocabulary = vocabulary.clone();
        }
    })
}
