//! What a run will need in memory, before it starts.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::TrainConfig;
use crate::lora::Plan;
use crate::models::PART_TOKENS;
use crate::nn::Kind;
use crate::nn::matching::block_index;
use crate::ops::CrossEntropy;

/// The bytes that training needs at its peak, beside the base model and the data.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Memory {
    /// The adapter, its gradient and the optimizer's state.
    pub adapter: usize,
    /// What a batch keeps for its backward pass, and works in.
    pub activations: usize,
}

/// In values for each token.
#[derive(Default)]
struct Block {
    /// What it keeps for the backward pass.
    kept: usize,
    /// The narrowest input of its layers, which is the model's width.
    width: usize,
    is_trained: bool,
}

impl TrainConfig {
    /// Estimates the memory for training `plan` on examples of these `lengths` in tokens, and for
    /// evaluating it on those `held_out`. It knows the built-in architectures; for a model of your
    /// own, `activations` counts only layers of this crate in numbered blocks.
    pub fn memory(&self, plan: &Plan, lengths: &[usize], held_out: &[usize]) -> Memory {
        let [training, evaluating] = self.values_per_token(plan);
        let activations = self
            .activations(plan, lengths, training, self.gradient_checkpointing)
            .max(self.activations(plan, held_out, evaluating, false));

        // The values, their gradient, two moments, and the values before the last update.
        let copies = 5 + usize::from(self.keeps_best()) + usize::from(self.grad_accum > 1);
        // Initial factors stay, and saving joins them to the trained ones.
        let initial = plan.layers.iter().filter(|layer| plan.keeps_initial(layer));
        let initial: usize = initial.map(|layer| layer.rank * (layer.inputs + layer.outputs)).sum();
        let adapter = copies * plan.count().trainable + 2 * initial;
        Memory { adapter: 4 * adapter, activations: activations.saturating_mul(4) }
    }

    fn activations(
        &self,
        plan: &Plan,
        lengths: &[usize],
        per_token: usize,
        low_memory: bool,
    ) -> usize {
        let mut lengths = lengths.to_vec();
        lengths.sort_unstable_by_key(|&len| Reverse(len));
        let batch = large_batch(&lengths, self.batch_size);
        if plan.info.task != Some("CAUSAL_LM") {
            return batch.saturating_mul(per_token);
        }
        let tokens = batch.min(lengths.first().map_or(0, |&longest| longest.max(PART_TOKENS)));
        let logits = plan.head().map_or(0, |head| {
            let head = &plan.parameters[head];
            let is_adapted = plan.layer_at(&head.path).is_some();
            let (vocabulary, is_frozen) = (head.shape[0], !is_adapted && head.training.is_none());
            vocabulary * CrossEntropy::chunk_rows(vocabulary, low_memory && is_frozen).min(tokens)
        });
        tokens.saturating_mul(per_token).saturating_add(logits)
    }

    /// In training, and in evaluation.
    fn values_per_token(&self, plan: &Plan) -> [usize; 2] {
        let mut blocks = BTreeMap::<_, Block>::new();
        let mut has_trained_input = false;
        for parameter in &plan.parameters {
            let adapter = plan.layer_at(&parameter.path);
            let is_trained = adapter.is_some() || parameter.training.is_some();
            let Ok(Some(index)) = block_index(&parameter.path, &[]) else {
                has_trained_input |= is_trained && parameter.kind == Some(Kind::Embedding);
                continue;
            };
            let block = blocks.entry(index).or_default();
            block.is_trained |= is_trained;
            if let Some(layer) = parameter.layer(0, 0.0) {
                block.kept += layer.outputs + adapter.map_or(0, |adapter| adapter.rank);
                // So is the input of a norm on its heads, such as `q_norm` after `q_proj`.
                let norm = parameter.path.strip_suffix("_proj").map(|stem| format!("{stem}_norm"));
                if plan.parameters.iter().any(|other| Some(&other.path) == norm.as_ref()) {
                    block.kept += layer.outputs;
                }
                // DoRA keeps the output before its gains, and with dropout the dropped input.
                if adapter.is_some() && plan.settings.dora {
                    block.kept +=
                        layer.outputs + usize::from(plan.settings.dropout > 0.0) * layer.inputs;
                }
                block.width =
                    if block.width == 0 { layer.inputs } else { block.width.min(layer.inputs) };
            }
        }
        // Attention's output is kept too. One block's gradients and scratch come on top.
        let size = |block: &Block| block.kept + block.width;
        let largest = blocks.values().map(size).max().unwrap_or(0);
        let kept = blocks.values().skip_while(|block| !block.is_trained && !has_trained_input);
        let training = if self.gradient_checkpointing {
            kept.map(|block| block.width).sum::<usize>() + 2 * largest
        } else {
            kept.map(size).sum::<usize>() + largest
        };
        [training, largest + largest / 2]
    }
}

/// The tokens in a batch that holds the longest example, and others three deviations above the mean.
/// `lengths` are in falling order.
fn large_batch(lengths: &[usize], size: usize) -> usize {
    let Some(&longest) = lengths.first() else { return 0 };
    let mean = |f: &dyn Fn(f64) -> f64| {
        lengths.iter().map(|&len| f(len as f64)).sum::<f64>() / lengths.len() as f64
    };
    let (average, others) = (mean(&|len| len), size.saturating_sub(1) as f64);
    let spread = (others * mean(&|len| (len - average).powi(2))).sqrt();
    let likely = longest.saturating_add((others * average + 3.0 * spread) as usize);
    likely.min(lengths.iter().take(size).copied().fold(0, usize::saturating_add))
}
