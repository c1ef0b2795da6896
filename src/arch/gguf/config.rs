//! From a GGUF file's settings to the config that transformers would have for the model.

use serde_json::{Map, Value, json};

use super::keys::{Contents, Keys};
use super::rope::STILL;
use crate::arch::dialect::{Gguf, Windows, blocks_of_27b};
use crate::arch::rope::{FULL, ORIGINAL, SLIDING};
use crate::error::Result;

const WINDOW: &str = "sliding_window";
const FINAL_CAP: &str = "final_logit_softcapping";
const MAX_BLOCKS: usize = 1 << 12;

/// The keys that only have another name in a config.
const RENAMED: [(&str, &str); 17] = [
    ("context_length", "max_position_embeddings"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.layer_norm_epsilon", "layer_norm_epsilon"),
    ("embedding_scale", "embedding_multiplier"),
    ("attention.scale", "attention_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    (FINAL_CAP, FINAL_CAP),
    ("attention.shared_kv_layers", "num_kv_shared_layers"),
    ("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
    ("shortconv.l_cache", "conv_L_cache"),
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ("ssm.state_size", "linear_key_head_dim"),
    ("ssm.state_size", "linear_value_head_dim"),
    ("ssm.group_count", "linear_num_key_heads"),
    ("ssm.time_step_rank", "linear_num_value_heads"),
];

/// Far above any model's. A damaged header must not make us allocate for what it claims.
const MAX_WIDTH: usize = 1 << 20;

/// Where a file is silent, it has what llama.cpp takes.
#[derive(Default)]
pub(super) struct Config(pub Map<String, Value>);

impl Config {
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.0.insert(key.into(), value.into());
    }

    fn rename(&mut self, old: &str, new: &str) {
        let value = self.0.shift_remove(old);
        self.0.extend(value.map(|value| (new.into(), value)));
    }

    pub fn read(gguf: Gguf, keys: &mut Keys<'_>, file: &Contents<'_>) -> Result<Self> {
        let (mut config, architecture) = (Self::default(), gguf.architecture);
        // Blocks for predicting further tokens come last, and are left out.
        let further = keys.take("nextn_predict_layers")?.unwrap_or(0);
        let count = keys.require::<usize>("block_count")?.saturating_sub(further);
        let (hidden, heads): (usize, usize) =
            (keys.require("embedding_length")?, keys.require("attention.head_count")?);
        if !(1..=MAX_BLOCKS).contains(&count) || heads == 0 {
            return Err(keys.all.error(format!("it cannot have {count} blocks of {heads} heads")));
        }
        let head_dim = keys.take("attention.key_length")?.unwrap_or(hidden / heads);
        if head_dim.saturating_mul(heads).max(hidden) > MAX_WIDTH {
            let sizes = format!("{heads} heads of {head_dim} and a width of {hidden}");
            return Err(keys.all.error(format!("it cannot have {sizes}")));
        }
        let kv_heads =
            keys.per_block("attention.head_count_kv", count)?.unwrap_or(vec![heads; count]);
        let widths = keys.per_block("feed_forward_length", count)?.unwrap_or(vec![0]);
        let vocabulary = file.shapes.get("token_embd.weight").and_then(|it| it.first()).copied();
        for (key, size) in [
            ("vocab_size", vocabulary.unwrap_or(1)),
            ("hidden_size", hidden),
            ("intermediate_size", widths[0]),
            ("num_hidden_layers", count),
            ("num_attention_heads", heads),
            ("num_key_value_heads", kv_heads.iter().copied().find(|&it| it > 0).unwrap_or(heads)),
            ("head_dim", head_dim),
        ] {
            config.set(key, size);
        }
        for (key, own) in RENAMED {
            config.0.extend(keys.take::<Value>(key)?.map(|value| (own.into(), value)));
        }
        config.set("tie_word_embeddings", !file.shapes.contains_key("output.weight"));
        for (tensor, key) in [("attn_q.bias", "attention_bias"), ("ffn_down.bias", "mlp_bias")] {
            if file.shapes.contains_key(&format!("blk.0.{tensor}")) {
                config.set(key, true);
            }
        }
        if file.shapes.contains_key("blk.0.ffn_gate_inp.weight") {
            config.experts(architecture, keys)?;
        }
        let rope = rope(gguf, keys, file, head_dim)?;
        let slides = config.windows(gguf, keys, count)?;
        config.set("rope_parameters", rope.0.clone());
        if gguf.windows != Windows::None && architecture != "gemma2" && slides.contains(&true) {
            let usual =
                if architecture == "olmo2" { rope.0["rope_theta"].clone() } else { json!(1e4) };
            let theta = keys.take("rope.freq_base_swa")?.unwrap_or(usual);
            let sliding = json!({ "rope_type": "default", "rope_theta": theta });
            config.set("rope_parameters", json!({ FULL: rope.0, SLIDING: sliding }));
        } else if architecture == "gemma3" {
            config.set("rope_parameters", json!({ FULL: rope.0 }));
        }

        match architecture {
            "gpt2" => {
                config.rename("hidden_size", "n_embd");
                config.rename("intermediate_size", "n_inner");
                config.rename("num_hidden_layers", "n_layer");
                config.rename("num_attention_heads", "n_head");
                config.rename("max_position_embeddings", "n_positions");
                let unknown = ["num_key_value_heads", "head_dim", "mlp_bias", "rope_parameters"];
                config.0.retain(|key, _| !unknown.contains(&&**key));
            }
            "phi3" => {
                // Its class would put a default of its own in place of the one within RoPE's settings.
                config.0.extend(rope.0.get(ORIGINAL).map(|size| (ORIGINAL.into(), size.clone())));
            }
            "gemma2" | "gemma3" => {
                let is_largest = count == blocks_of_27b(architecture);
                config.set(
                    "query_pre_attn_scalar",
                    if is_largest { hidden / heads } else { head_dim },
                );
            }
            "gemma4" => {
                let full = slides.iter().position(|slides| !slides).unwrap_or(0);
                config.set("global_head_dim", head_dim);
                config.set("head_dim", keys.require::<usize>("attention.key_length_swa")?);
                if !file.shapes.contains_key(&format!("blk.{full}.attn_v.weight")) {
                    config.set("attention_k_eq_v", true);
                    config.set("num_global_key_value_heads", kv_heads[full]);
                }
                let sliding = slides.iter().position(|&slides| slides).unwrap_or(0);
                config.set("num_key_value_heads", kv_heads[sliding]);
                config.set("use_double_wide_mlp", widths.last() != widths.first());
                config.set("vocab_size_per_layer_input", vocabulary);
                config.0.entry(FINAL_CAP).or_insert(json!(30.0));
            }
            "lfm2" => {
                config.rename("rms_norm_eps", "norm_eps");
                config.set("block_auto_adjust_ff_dim", false);
                let kinds = kv_heads.iter().map(|&heads| if heads == 0 { "conv" } else { FULL });
                config.set("layer_types", Vec::from_iter(kinds));
            }
            "qwen35" | "qwen35moe" => {
                let period = keys.take("full_attention_interval")?.unwrap_or(4);
                let listed = keys.take::<Vec<bool>>("attention.recurrent_layers")?;
                let periodic = || (1..=count).map(|at| !at.is_multiple_of(period)).collect();
                let recurs = listed.unwrap_or_else(periodic).into_iter().take(count);
                let kinds = recurs.map(|recurs| if recurs { "linear_attention" } else { FULL });
                config.set("layer_types", Vec::from_iter(kinds));
            }
            _ => {}
        }
        config.0.retain(|key, value| key != FINAL_CAP || value.as_f64() != Some(0.0));
        Ok(config)
    }

    fn experts(&mut self, architecture: &str, keys: &mut Keys<'_>) -> Result<()> {
        let count = if architecture == "llama" { "num_local_experts" } else { "num_experts" };
        for (key, own) in [
            ("expert_count", count),
            ("expert_used_count", "num_experts_per_tok"),
            ("expert_feed_forward_length", "moe_intermediate_size"),
            ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
        ] {
            self.0.extend(keys.take::<Value>(key)?.map(|value| (own.into(), value)));
        }
        match architecture {
            "qwen3moe" => self.set("norm_topk_prob", true),
            "qwen35moe" => _ = self.0.shift_remove("intermediate_size"),
            _ => _ = self.0.shift_remove("moe_intermediate_size"),
        }
        Ok(())
    }

    /// Returns whether each block has a window.
    fn windows(&mut self, gguf: Gguf, keys: &mut Keys<'_>, count: usize) -> Result<Vec<bool>> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let (usual, mut slides) =
            ((gguf.architecture == "gemma2").then_some(4096), vec![false; count]);
        if gguf.windows == Windows::None && gguf.architecture != "phi3" {
            return Ok(slides);
        }
        let window = keys.take::<usize>("attention.sliding_window")?.or(usual).filter(|&it| it > 0);
        let periodic = |period| (1..=count).map(|at| !at.is_multiple_of(period)).collect();
        let period = keys.take::<Value>(PATTERN)?.map(|given| given.as_u64());
        match (gguf.windows, period) {
            _ if window.is_none() => {}
            (Windows::None, _) => {}
            (Windows::Periodic(usual), None) => slides = periodic(usual),
            (_, Some(Some(period))) => slides = periodic(period as usize),
            _ => slides = keys.require(PATTERN)?,
        }
        slides.truncate(count);
        if gguf.architecture != "olmo2" || window.is_some() {
            self.set(WINDOW, window);
        }
        if gguf.windows != Windows::None && self.0.contains_key(WINDOW) {
            let kinds = slides.iter().map(|&slides| if slides { SLIDING } else { FULL });
            self.set("layer_types", Vec::from_iter(kinds));
        }
        Ok(slides)
    }
}

/// That of the blocks with full attention.
fn rope(gguf: Gguf, keys: &mut Keys<'_>, file: &Contents<'_>, head_dim: usize) -> Result<Config> {
    const PARTIAL: &str = "partial_rotary_factor";
    let mut rope = Config::default();
    rope.set("rope_type", "default");
    rope.set("rope_theta", keys.take("rope.freq_base")?.unwrap_or(1e4));
    // This one is not taken, so it is compared with what the config makes of it.
    let turned = keys.all.get_or(&keys.whole("rope.dimension_count"), head_dim)?;
    if turned != head_dim || gguf.architecture.starts_with("qwen35") {
        rope.set(PARTIAL, turned as f64 / head_dim as f64);
    }
    if let Some(sections) = keys.take::<Vec<usize>>("rope.dimension_sections")? {
        rope.set("mrope_section", Vec::from_iter(sections.into_iter().take(3)));
    }
    let kind = keys.take("rope.scaling.type")?.unwrap_or(String::from("linear"));
    let factor = keys.take::<f64>("rope.scaling.factor")?.filter(|&it| it != 0.0).unwrap_or(1.0);
    let original = keys.take::<usize>("rope.scaling.original_context_length")?;
    let original = original.or(keys.take("context_length")?);
    if gguf.architecture == "mistral3" {
        rope.set("llama_4_scaling_beta", keys.take("attention.temperature_scale")?.unwrap_or(0.0));
        rope.set(ORIGINAL, original);
    }

    if let Some(long) = (file.vector)("rope_factors_long.weight")? {
        rope.set("rope_type", "longrope");
        rope.set("long_factor", long);
        rope.set("short_factor", (file.vector)("rope_factors_short.weight")?);
        rope.set("attention_factor", keys.take("rope.scaling.attn_factor")?.unwrap_or(1.0));
        rope.set(ORIGINAL, original);
    } else if let Some(factors) = (file.vector)("rope_freqs.weight")? {
        let turning = factors.iter().filter(|&&factor| factor < STILL).count();
        if turning < factors.len() || gguf.architecture == "gemma4" {
            rope.set("rope_type", "proportional");
            rope.set(PARTIAL, turning as f64 / factors.len() as f64);
        } else {
            // No file has these settings. They are those of each published Llama 3.
            rope.set("rope_type", "llama3");
            rope.set("factor", factors.into_iter().fold(1.0, f32::max));
            rope.set("low_freq_factor", 1.0);
            rope.set("high_freq_factor", 4.0);
            rope.set(ORIGINAL, 8192);
        }
    } else if kind == "yarn" {
        rope.set("rope_type", "yarn");
        rope.set("factor", factor);
        rope.set(ORIGINAL, original);
        for beta in ["beta_fast", "beta_slow"] {
            let given = keys.take::<Value>(&format!("rope.scaling.yarn_{beta}"))?;
            rope.0.extend(given.map(|value| (beta.into(), value)));
        }
        let gain = |by: f64| 1.0 + 0.1 * by * factor.max(1.0).ln();
        let all_dim = keys.take("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0);
        let rest = keys.take("rope.scaling.attn_factor")?.unwrap_or(1.0);
        let given = keys.take("rope.scaling.yarn_attn_factor")?;
        rope.set("attention_factor", given.unwrap_or(rest * gain(1.0) / gain(all_dim)));
        return Ok(rope);
    }
    if factor != 1.0 && kind != "none" {
        if rope.0["rope_type"] != "default" || kind != "linear" {
            return Err(keys
                .all
                .error(format!("its `{kind}` scaling of RoPE has no like in transformers")));
        }
        rope.set("rope_type", "linear");
        rope.set("factor", factor);
    }
    Ok(rope)
}
