//! The type of each tensor in a GGUF file, as llama.cpp's `llama-quantize` chooses it.

use std::fmt;
use std::str::FromStr;

use candle_core::quantized::GgmlDType;

use crate::arch::{GgufModel, GgufWeight, Role};
use crate::error::{Error, Result, error};

/// How a GGUF file stores its matrices. Norms and biases are always `f32`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[expect(non_camel_case_types, reason = "these are llama.cpp's names")]
pub enum GgufType {
    /// Without any rounding.
    F32,
    /// In 16 bits.
    #[default]
    F16,
    /// In 8.5 bits.
    Q8_0,
    /// Most in 4.5 bits, and the most sensitive in 6.6.
    Q4_K_M,
}

/// Each with its name, and llama.cpp's number for it.
const ALL: [(GgufType, &str, u32); 4] = [
    (GgufType::F32, "f32", 0),
    (GgufType::F16, "f16", 1),
    (GgufType::Q8_0, "q8_0", 7),
    (GgufType::Q4_K_M, "q4_k_m", 15),
];

impl GgufType {
    pub(super) fn number(self) -> u32 {
        ALL[self as usize].2
    }

    /// The type that is meant for a tensor, and the one that its rows allow. `is_head` also holds
    /// for the token tables of a tied model.
    pub(super) fn of(
        self,
        weight: &GgufWeight,
        model: &GgufModel,
        is_head: bool,
    ) -> [GgmlDType; 2] {
        let wanted = match self {
            _ if !weight.role.is_matrix() || weight.layer == "position_embd" => GgmlDType::F32,
            _ if weight.role == Role::Router => GgmlDType::F32,
            Self::F32 => GgmlDType::F32,
            Self::F16 => GgmlDType::F16,
            _ if weight.layer == "per_layer_model_proj" => GgmlDType::F16,
            Self::Q8_0 => GgmlDType::Q8_0,
            Self::Q4_K_M if is_head => GgmlDType::Q6K,
            Self::Q4_K_M => in_medium_mix(weight, model),
        };
        let in_short_blocks = match wanted {
            GgmlDType::Q4K => GgmlDType::Q5_0,
            GgmlDType::Q5K => GgmlDType::Q5_1,
            _ => GgmlDType::Q8_0,
        };
        let fits = |dtype: &GgmlDType| {
            weight.shape[weight.shape.len() - 1].is_multiple_of(dtype.block_size())
        };
        [wanted, [wanted, in_short_blocks].into_iter().find(fits).unwrap_or(GgmlDType::F16)]
    }
}

fn in_medium_mix(weight: &GgufWeight, model: &GgufModel) -> GgmlDType {
    let count = model.spec.blocks.len();
    let shares_heads = model.spec.attentions().any(|it| it.heads.num_kv_heads < it.heads.num_heads);
    let is_value = |other: &&GgufWeight| {
        other.role.is_matrix() && ["attn_v", "attn_qkv"].contains(&other.layer)
    };
    let values = || model.weights.iter().filter(is_value);
    // The first and the last eighth of the layers of its kind, and every third between them.
    let is_sensitive = |at: usize, count: usize| {
        at < count / 8 || at >= 7 * count / 8 || (at - count / 8) % 3 == 2
    };
    let earlier = values().filter(|other| other.block < weight.block).count();
    // Beside eight experts, attention is so small a part that more bits cost little.
    let has_eight = model.spec.experts().is_some_and(|experts| experts.routing.experts == 8);
    match weight.layer {
        "attn_k" | "attn_v" | "attn_qkv" if has_eight => GgmlDType::Q8_0,
        "attn_output" if has_eight => GgmlDType::Q5K,
        "ffn_down" | "ffn_down_exps" | "ffn_down_shexp"
            if weight.block.is_some_and(|at| is_sensitive(at, count)) =>
        {
            GgmlDType::Q6K
        }
        "attn_v" | "attn_qkv" if is_sensitive(earlier, values().count()) => GgmlDType::Q6K,
        // In a 70B model many heads share these, so another bit costs little.
        "attn_v" if count == 80 && shares_heads => GgmlDType::Q5K,
        _ => GgmlDType::Q4K,
    }
}

impl fmt::Display for GgufType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(ALL[*self as usize].1)
    }
}

impl FromStr for GgufType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = ALL.iter().find(|known| known.1.eq_ignore_ascii_case(text));
        let names = ALL.map(|known| known.1).join(", ");
        found.map(|known| known.0).ok_or_else(|| error!(Config, "`{text}` is none of {names}"))
    }
}
