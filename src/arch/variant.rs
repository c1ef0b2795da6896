//! How a family with Llama's layout differs from Llama, and which kind each of its blocks is.

use super::reader::Reader;
use super::rope::{self, FULL, SLIDING};
use super::spec::*;
use crate::engine::kernels::attention::AttnMask;
use crate::error::Result;

pub(super) struct Variant {
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub qk_norm: Option<QkNorm>,
    /// From the config's epsilon.
    pub norm: fn(f64) -> NormSpec,
    pub epsilon_key: &'static str,
    /// An empty one stands for SiLU.
    pub activation_key: &'static str,
    /// The tokens in a sliding window, and the first block that has one.
    pub window: Option<(usize, usize)>,
    /// For a config without `layer_types`, in place of that first block.
    pub layer_types: Option<Vec<&'static str>>,
    /// What the blocks of another type than attention are called, and what they have.
    pub other_mixer: Option<(&'static str, MixerSpec)>,
    /// For full attention, and for a window if that has other settings.
    pub rope: Option<Vec<rope::Settings>>,
}

impl Variant {
    pub const PLAIN: Self = Self {
        qkv_bias: false,
        output_bias: false,
        mlp_bias: false,
        qk_norm: None,
        norm: |epsilon| NormSpec::Rms { epsilon },
        epsilon_key: "rms_norm_eps",
        activation_key: "hidden_act",
        window: None,
        layer_types: None,
        other_mixer: None,
        rope: None,
    };

    pub fn with_attention_bias(config: &Reader<'_>) -> Result<Self> {
        let bias = config.json.get_or("attention_bias", false)?;
        Ok(Self { qkv_bias: bias, output_bias: bias, ..Self::PLAIN })
    }

    pub fn with_biases(config: &Reader<'_>) -> Result<Self> {
        Ok(Self {
            mlp_bias: config.json.get_or("mlp_bias", false)?,
            ..Self::with_attention_bias(config)?
        })
    }

    /// Each block's, by `layer_types`. Without that, all from the window's first block on have it.
    pub fn mixers(
        &self,
        config: &mut Reader<'_>,
        attention: impl Fn(AttnMask) -> AttentionSpec,
    ) -> Result<Vec<MixerSpec>> {
        let count = block_count(config)?;
        let refuse =
            |what: String| config.refuse(config.json.error(what)).map(|()| AttnMask::Causal);
        let given = config.json.get::<Vec<String>>("layer_types")?;
        let kinds = given.as_ref().map(|kinds| kinds.iter().map(String::as_str).collect());
        let kinds = kinds.or(self.layer_types.clone());
        if let Some(kinds) = kinds.as_ref().filter(|kinds| kinds.len() != count) {
            refuse(format!("`layer_types` has {} entries for {count} layers", kinds.len()))?;
        }
        // The record names each run of blocks with one window once.
        let (mut mixers, mut runs, mut last) = (Vec::new(), Vec::new(), AttnMask::Causal);
        for index in 0..count {
            let kind = kinds.as_ref().and_then(|kinds| kinds.get(index).copied());
            if let Some((_, mixer)) =
                self.other_mixer.as_ref().filter(|other| Some(other.0) == kind)
            {
                mixers.push(mixer.clone());
                continue;
            }
            let attn_mask = match (kind, self.window) {
                (None, Some((size, first))) if index >= first => AttnMask::Sliding(size),
                (None | Some(FULL), _) => AttnMask::Causal,
                (Some(SLIDING), Some((size, _))) => AttnMask::Sliding(size),
                (Some(SLIDING), None) => refuse(
                    "`layer_types` has `sliding_attention`, but the model has no window".into(),
                )?,
                (Some(other), _) => refuse(format!("`{other}` in `layer_types` is not supported"))?,
            };
            match attn_mask {
                _ if attn_mask == last => {}
                AttnMask::Sliding(size) => runs.push(format!("{size} from layer {index}")),
                _ => runs.push(format!("none from layer {index}")),
            }
            mixers.push(MixerSpec::Attention(attention(attn_mask)));
            last = attn_mask;
        }
        config.maths.set_all("sliding_window", runs);
        Ok(mixers)
    }
}

pub(super) fn block_count(config: &mut Reader<'_>) -> Result<usize> {
    config.blocks("num_hidden_layers", 32)
}

/// The layer types where every `period`-th block has full attention, and the rest are `others`.
pub(super) fn full_every(
    config: &mut Reader<'_>,
    period: usize,
    others: &'static str,
) -> Result<Option<Vec<&'static str>>> {
    let kind = |number: usize| if number.is_multiple_of(period) { FULL } else { others };
    Ok(Some((1..=block_count(config)?).map(kind).collect()))
}
