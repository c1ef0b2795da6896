//! The keys that all architectures share, but for RoPE's.

use candle_core::quantized::gguf_file::Value;

use crate::arch::dialect::{Gguf, Settings, Windows, is_sliding, list, period, size, window};
use crate::arch::spec::{BlockSpec, ExpertsSpec, MixerSpec, NormSpec, Spec};

/// One number if all blocks have the same.
fn per_block(spec: &Spec, of: impl Fn(&BlockSpec) -> usize) -> Value {
    let sizes = Vec::from_iter(spec.blocks.iter().map(of));
    if sizes.iter().all(|&own| own == sizes[0]) { size(sizes[0]) } else { list(sizes) }
}

pub(super) fn sizes(spec: &Spec) -> Settings {
    let of_kind = |slides| spec.attentions().find(|it| is_sliding(it) == slides);
    let heads = of_kind(false).or(of_kind(true)).expect("it has attention").heads;
    let kv_heads = |block: &BlockSpec| match &block.mixer {
        MixerSpec::Attention(attention) => attention.heads.num_kv_heads,
        // That is how llama.cpp knows such a block.
        MixerSpec::ShortConv { .. } => 0,
        MixerSpec::DeltaNet(_) => heads.num_kv_heads,
    };
    let epsilon = match spec.norm {
        NormSpec::Layer { .. } => "attention.layer_norm_epsilon",
        _ => "attention.layer_norm_rms_epsilon",
    };
    let mut all = vec![
        ("vocab_size", size(spec.embeddings.vocab_size)),
        ("embedding_length", size(spec.hidden_size)),
        ("block_count", size(spec.blocks.len())),
        ("feed_forward_length", per_block(spec, |block| block.mlp.intermediate_size)),
        ("attention.head_count", size(heads.num_heads)),
        ("attention.head_count_kv", per_block(spec, kv_heads)),
        ("attention.key_length", size(heads.head_dim)),
        ("attention.value_length", size(heads.head_dim)),
        (epsilon, Value::F32(spec.norm.epsilon() as f32)),
    ];
    if let Some(ExpertsSpec { routing, shared_size, .. }) = spec.experts() {
        all.extend([
            ("expert_count", size(routing.experts)),
            ("expert_used_count", size(routing.per_token)),
            ("expert_feed_forward_length", size(spec.blocks[0].mlp.intermediate_size)),
        ]);
        all.extend(shared_size.map(|own| ("expert_shared_feed_forward_length", size(own))));
    }
    let mut mixers = spec.blocks.iter().map(|block| &block.mixer);
    match mixers.find(|mixer| !matches!(mixer, MixerSpec::Attention(_))) {
        Some(&MixerSpec::ShortConv { kernel_size, .. }) => {
            all.push(("shortconv.l_cache", size(kernel_size)));
        }
        Some(&MixerSpec::DeltaNet(delta)) => all.extend([
            ("ssm.conv_kernel", size(delta.kernel_size)),
            ("ssm.state_size", size(delta.key_dim)),
            ("ssm.group_count", size(delta.key_heads)),
            ("ssm.time_step_rank", size(delta.value_heads)),
            ("ssm.inner_size", size(delta.width())),
        ]),
        _ => {}
    }
    all
}

pub(super) fn windows(gguf: Gguf, spec: &Spec) -> Result<Settings, &'static str> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    let Some(window) = window(spec) else { return Ok(Vec::new()) };
    let mut all = vec![("attention.sliding_window", size(window))];
    match gguf.windows {
        Windows::None => all.clear(),
        _ if spec.attentions().all(is_sliding) => return Err("models without full attention"),
        Windows::Periodic(usual) => {
            let period = period(spec, |block| !block.attention().is_some_and(is_sliding))
                .ok_or("`layer_types` in which full attention does not come at even steps")?;
            all.extend((period != usual).then_some((PATTERN, size(period))));
        }
        Windows::Listed => {
            let slides = spec.attentions().map(|it| Value::Bool(is_sliding(it)));
            all.push((PATTERN, Value::Array(slides.collect())));
            let heads = spec.attentions().find(|it| is_sliding(it)).expect("it has one").heads;
            let keys = [
                "attention.key_length_swa",
                "attention.value_length_swa",
                "rope.dimension_count_swa",
            ];
            all.extend(keys.map(|key| (key, size(heads.head_dim))));
        }
    }
    Ok(all)
}
