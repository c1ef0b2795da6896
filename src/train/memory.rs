//! What a run will need in memory, before it starts.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::TrainConfig;
use crate::arch::{Architecture, BlockSpec, ExpertsSpec, HeadSpec, MixerSpec, Purpose, Spec};
use crate::engine::Backend;
use crate::engine::kernels::attention::Heads;
use crate::lora::Plan;
use crate::models::{embedding_part_tokens, part_tokens};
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
    /// What it keeps for the backward pass beside its input, and what its adapters keep.
    outputs: usize,
    adapters: usize,
    /// The narrowest input of its layers, which is the model's width.
    width: usize,
    /// The widest output of its layers.
    widest: usize,
    is_trained: bool,
}

/// Values for each token.
struct PerToken {
    /// Those that wait for the backward pass.
    kept: usize,
    /// Those that the block at hand works in.
    working: usize,
}

impl TrainConfig {
    /// Estimates the memory for training `plan` on examples of these `lengths` in tokens, and for
    /// evaluating it on those `held_out`. It knows the built-in architectures; for a model of your
    /// own, `activations` counts only layers of this crate in numbered blocks.
    pub fn memory(&self, plan: &Plan, lengths: &[usize], held_out: &[usize]) -> Memory {
        self.memory_on(&Backend::cpu(), plan, lengths, held_out)
    }

    /// The same in the memory of a `backend`: the CPU's fused kernels, or a CUDA device.
    pub fn memory_on(
        &self,
        backend: &Backend,
        plan: &Plan,
        lengths: &[usize],
        held_out: &[usize],
    ) -> Memory {
        let [training, evaluating] = self.values_per_token(plan, backend);
        let activations = self
            .activations((plan, backend), lengths, training, self.gradient_checkpointing)
            .max(self.activations((plan, backend), held_out, evaluating, false));

        // The values, their gradient, two moments, and the values before the last update.
        let copies = 5 + usize::from(self.keeps_best()) + usize::from(self.grad_accum > 1);
        // Initial factors stay, and saving joins them to the trained ones.
        let initial = plan.layers.iter().filter(|layer| plan.keeps_initial(layer));
        let initial: usize = initial.map(|layer| layer.rank * (layer.inputs + layer.outputs)).sum();
        let trainable = plan.count().trainable;
        let adapter = 4 * (copies * trainable + 2 * initial);
        if backend.is_fused() {
            return Memory { adapter, activations };
        }
        // Stacked factors are about half as large again, and so is their gradient. That is there twice
        // once the activations are gone, while the micro-batches' sum is added to the step's.
        let stacked = trainable * 3 / 2;
        let more = stacked * backend.dtype().size_in_bytes() + 4 * (stacked - trainable);
        Memory { adapter: adapter + more, activations: activations.max(4 * stacked) }
    }

    /// In bytes.
    fn activations(
        &self,
        (plan, backend): (&Plan, &Backend),
        lengths: &[usize],
        PerToken { kept, working }: PerToken,
        low_memory: bool,
    ) -> usize {
        let mut lengths = lengths.to_vec();
        lengths.sort_unstable_by_key(|&len| Reverse(len));
        let Some(&longest) = lengths.first() else { return 0 };
        let is_language_model = plan.info.purpose == Some(Purpose::LanguageModel);
        let part = match plan.info.purpose {
            Some(Purpose::LanguageModel | Purpose::Tagger) => {
                part_tokens(self.micro_batch_tokens, backend)
            }
            Some(Purpose::Embedder) => {
                let values =
                    model_of(plan).map_or(0, |it| it.spec.hidden_size * it.spec.blocks.len());
                embedding_part_tokens(self.micro_batch_tokens, backend, values)
            }
            _ => usize::MAX,
        };
        let tokens = large_batch(&lengths, self.batch_size).min(longest.max(part));
        let size = backend.dtype().size_in_bytes();
        let logits = plan.head().filter(|_| is_language_model).map_or(0, |head| {
            let head = &plan.parameters[head];
            let is_adapted = plan.layer_at(&head.path).is_some();
            let (vocabulary, is_frozen) = (head.shape[0], !is_adapted && head.training.is_none());
            match backend.is_fused() {
                true => {
                    4 * vocabulary
                        * CrossEntropy::chunk_rows(vocabulary, low_memory && is_frozen).min(tokens)
                }
                // Their gradient lies beside them.
                false => {
                    (4 + size)
                        * backend.tensors.logits_chunk().min(vocabulary.saturating_mul(tokens))
                }
            }
        });
        // A cap on the logits keeps its input.
        let is_capped =
            |spec: Spec| matches!(spec.head, HeadSpec::LanguageModel { softcap: Some(_), .. });
        let logits = logits
            * (1 + usize::from(model_of(plan).map(|model| model.spec).is_some_and(is_capped)));
        let [kept, working] = [kept, working].map(|values| tokens.saturating_mul(values * size));
        // The CPU's arena holds on to both.
        kept.saturating_add(match backend.is_fused() {
            true => working.saturating_add(logits),
            false => logits.max(working.saturating_add(block_scratch(
                plan,
                backend,
                tokens.saturating_mul(longest),
            ))),
        })
    }

    /// In training, and in evaluation.
    fn values_per_token(&self, plan: &Plan, backend: &Backend) -> [PerToken; 2] {
        let mut blocks = BTreeMap::<_, Block>::new();
        let mut has_trained_input = false;
        let experts = model_of(plan).and_then(|model| model.spec.experts());
        let per_token = experts.map_or(1, |experts| experts.routing.per_token);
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
                block.outputs += layer.outputs;
                let uses = if layer.kind.is_experts() { per_token } else { 1 };
                block.adapters += adapter.map_or(0, |adapter| uses * adapter.rank);
                // DoRA keeps the output before its gains, and with dropout the dropped input.
                if adapter.is_some() && plan.settings.dora {
                    block.adapters +=
                        layer.outputs + usize::from(plan.settings.dropout > 0.0) * layer.inputs;
                }
                block.widest = block.widest.max(layer.outputs);
                block.width =
                    if block.width == 0 { layer.inputs } else { block.width.min(layer.inputs) };
            }
        }
        let decoder =
            model_of(plan).filter(|it| matches!(it.spec.head, HeadSpec::LanguageModel { .. }));
        for (block, kept) in blocks.values_mut().zip(decoder.iter().flat_map(kept_per_token)) {
            (block.width, block.outputs) =
                (decoder.as_ref().map_or(0, |it| it.spec.hidden_size), kept);
        }
        // One block's gradients and scratch come on top.
        let size = |block: &Block| block.outputs + block.adapters + block.width;
        let largest = blocks.values().map(size).max().unwrap_or(0);
        let kept = blocks.values().skip_while(|block| !block.is_trained && !has_trained_input);
        // Only the CPU's kernels work in place. Elsewhere a gated activation's way back holds the
        // gradient of both halves of its input, its output, and that one's gradient.
        let spread = blocks.values().map(|block| 4 * block.widest + block.width).max();
        let mut working = spread.filter(|_| !backend.is_fused()).unwrap_or(largest);
        // All experts' outputs wait to be added up, and on a device are copied side by side for that.
        let width = blocks.values().map(|block| block.width).max().filter(|_| experts.is_some());
        let outputs = per_token * width.unwrap_or(0) * if backend.is_fused() { 1 } else { 2 };
        working += outputs;
        let training = if self.gradient_checkpointing {
            PerToken { kept: kept.map(|block| block.width).sum(), working: largest + working }
        } else {
            PerToken { kept: kept.map(size).sum(), working }
        };
        [training, PerToken { kept: 0, working: largest + largest / 2 + outputs }]
    }
}

fn model_of(plan: &Plan) -> Option<Architecture> {
    Architecture::describe(plan.info.checkpoint.as_ref()?.config()).ok()?
}

/// For each block of a decoder, the values that it keeps beside its input.
fn kept_per_token(Architecture { spec, names, .. }: &Architecture) -> impl Iterator<Item = usize> {
    let hidden = spec.hidden_size;
    let norms = names.output_norms.iter().filter(|name| !name.is_empty()).count() * hidden;
    let own_input = spec
        .gemma4
        .filter(|it| it.per_layer_size > 0)
        .map_or(0, |it| 2 * (hidden + it.per_layer_size));
    spec.blocks.iter().map(move |BlockSpec { mixer, mlp, .. }| {
        let mixer = match mixer {
            MixerSpec::Attention(attention) => {
                let (q, kv) = (attention.heads.width(), attention.heads.kv_width());
                let normed: usize = [q, kv][..attention.norm_widths().len()].iter().sum();
                2 * (q + kv)
                    + normed
                    + usize::from(attention.v_norm) * kv
                    + usize::from(attention.has_gate) * q
            }
            MixerSpec::ShortConv { .. } => 4 * hidden,
            MixerSpec::DeltaNet(delta) => {
                2 * (delta.channels() + delta.value_heads) + 3 * delta.width()
            }
        };
        let inner = (1 + usize::from(mlp.gated)) * mlp.intermediate_size;
        let mlp = mlp.experts.map_or(inner, |ExpertsSpec { routing, shared_size, .. }| {
            routing.per_token * inner
                + routing.experts
                + shared_size.map_or(0, |it| 2 * it + hidden)
        });
        mixer + hidden + mlp + norms + own_input
    })
}

/// The bytes that a block works in on a device, beside its activations. The largest two matrices
/// may be decoded or stacked, or attention may store the scores of some of the `pairs` of tokens.
fn block_scratch(plan: &Plan, backend: &Backend, pairs: usize) -> usize {
    let in_blocks =
        plan.parameters.iter().filter(|one| matches!(block_index(&one.path, &[]), Ok(Some(_))));
    let layers = Vec::from_iter(in_blocks.filter_map(|parameter| parameter.layer(0, 0.0)));
    let matrix = layers.iter().map(|layer| layer.inputs * layer.outputs).max().unwrap_or(0);
    let size = backend.dtype().size_in_bytes();
    let spec = model_of(plan).map(|model| model.spec);
    let heads = spec.iter().flat_map(|spec| {
        let stores_scores = |heads: &Heads| {
            let flash = backend.primitives().flash_attention(heads.head_dim, backend.dtype());
            let has_sinks = spec.attentions().any(|attention| attention.has_sinks);
            flash.is_none()
                || heads.softcap.is_some()
                || spec.deberta.relative.is_some()
                || has_sinks
                || spec.attentions().any(|attention| attention.has_distance_bias)
        };
        spec.attentions().map(|attention| attention.heads).filter(stores_scores)
    });
    let heads = heads.map(|heads| heads.num_heads).max().unwrap_or(0);
    let scores = pairs.saturating_mul(heads).min(backend.tensors.chunk());
    // The scores and the weights, each with its gradient.
    (2 * matrix * size).max(scores * 2 * (4 + size))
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
