//! Parts of a spec in the terms of llama.cpp's keys.

use candle_core::quantized::gguf_file::Value;

use crate::arch::spec::{AttentionSpec, BlockSpec, Spec};
use crate::engine::kernels::attention::AttnMask;

/// Without the architecture's name in front.
pub(in crate::arch) type Settings = Vec<(&'static str, Value)>;

pub(in crate::arch) fn size(size: usize) -> Value {
    Value::U32(size as u32)
}

pub(in crate::arch) fn list(sizes: impl IntoIterator<Item = usize>) -> Value {
    Value::Array(sizes.into_iter().map(|size| Value::I32(size as i32)).collect())
}

pub(in crate::arch) fn is_sliding(attention: &AttentionSpec) -> bool {
    matches!(attention.heads.attn_mask, AttnMask::Sliding(_))
}

pub(in crate::arch) fn window(spec: &Spec) -> Option<usize> {
    spec.attentions().find_map(|attention| match attention.heads.attn_mask {
        AttnMask::Sliding(size) => Some(size),
        _ => None,
    })
}

/// The n for which `holds` is true of every n-th block, and of no other.
pub(in crate::arch) fn period(spec: &Spec, holds: impl Fn(&BlockSpec) -> bool) -> Option<usize> {
    let period = 1 + spec.blocks.iter().position(&holds).unwrap_or(spec.blocks.len());
    let mut numbered = spec.blocks.iter().zip(1_usize..);
    numbered.all(|(block, at)| holds(block) == at.is_multiple_of(period)).then_some(period)
}

/// How many of RoPE's frequencies follow time, height and width. For text all three are the
/// position. llama.cpp deals the frequencies out in turn, and would leave some unturned unless the
/// shares are even.
pub(in crate::arch) fn sections(spec: &Spec) -> (&'static str, Value) {
    let count = spec.attentions().find_map(|it| Some(it.rope.as_ref()?.frequencies.len()));
    let shares = [2, 1, 0].map(|extra| (count.unwrap_or(0) + extra) / 3);
    ("rope.dimension_sections", list(shares.into_iter().chain([0])))
}
