//! Changes an adapter to suit its data: trains the rows of single tokens, and notes the prompt format.

use std::collections::{BTreeSet, HashMap};

use candle_core::{Device, Tensor, Var};

use super::{Plan, current, require_adapter};
use crate::error::{Result, ensure};
use crate::nn::{
    Adapter, ModuleTree, Part, Trained, change_vocabulary, for_each_part_mut, settle,
    weights_by_index,
};
use crate::prompt::PromptFormat;

/// Makes the model's adapter also train the rows of these tokens, in the embedding and the head,
/// as PEFT's `trainable_token_indices` does. They start as they are. Returns the new plan.
pub fn train_tokens(model: &mut impl ModuleTree, ids: &[u32]) -> Result<Plan> {
    require_adapter(model)?;
    let plan = current(model)?;
    let ends = plan.ends();
    ensure!(
        !ends.is_empty() || ids.is_empty(),
        Config,
        "the model has no embedding to train tokens in"
    );
    // Tied layers share their values.
    let (mut shared, mut changes) = (HashMap::new(), HashMap::new());
    for (index, weight) in weights_by_index(model)? {
        let parameter = &plan.parameters[index];
        let (path, known) = (&parameter.path, parameter.trained_rows());
        let has_all = parameter.is_whole() || ids.iter().all(|id| known.contains(id));
        if has_all || !ends.contains(&index) {
            continue;
        }
        let rows = BTreeSet::from_iter(known.iter().chain(ids).copied());
        let matrix = weight.on_cpu()?.without_factors();
        let (count, width) = matrix.shape();
        ensure!(
            rows.last().is_some_and(|&id| (id as usize) < count),
            Config,
            "`{path}` has rows for only {count} tokens"
        );
        let values = rows.iter().flat_map(|&id| matrix.rows(id as usize..id as usize + 1));
        let values = Tensor::from_vec(values.collect(), (rows.len(), width), &Device::Cpu)?;
        let indices = Some(rows.into_iter().collect());
        let own = Trained { values: Var::from_tensor(&values)?, indices };
        let source = (parameter.tie, parameter.replaced, parameter.owner());
        changes.insert(index, shared.entry(source).or_insert(own).clone());
    }
    let mut index = 0;
    for_each_part_mut(model, |part| {
        if let (Part::Matrix(weight), Some(trained)) = (part, changes.remove(&index)) {
            weight.adapter.get_or_insert(Adapter::new(&plan.vocabulary)).trained = Some(trained);
        }
        index += 1;
    })?;
    settle(model)?;
    current(model)
}

/// Has the adapter saved with this format.
pub(crate) fn set_prompt_format(model: &mut impl ModuleTree, format: &PromptFormat) -> Result<()> {
    change_vocabulary(model, |vocabulary| vocabulary.prompt_format = Some(format.clone()))
}
