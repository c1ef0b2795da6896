//! Gemma 4: Gemma 3's layout with plain norms, unscaled scores and wider heads for full attention.
//! Each block may get an input of its own, and the last blocks may use earlier keys and values.

use std::collections::BTreeMap;

use super::dialect;
use super::family::Family;
use super::gemma::{self, GEMMA3};
use super::names::Names;
use super::reader::Reader;
use super::rope::{self, FULL};
use super::spec::*;
use super::variant::Variant;
use crate::engine::kernels::attention::AttnMask;
use crate::error::Result;
use crate::json::Json;

pub(super) const GEMMA4: Family = Family {
    model_type: "gemma4_text",
    title: "Gemma 4 without its towers",
    computes_as: "gemma4_text",
    names: &Names { classifier: "", ..gemma::NAMES },
    gguf: Some(dialect::GEMMA4),
    defaults: r#"{"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "pad_token_id": 0,
        "max_position_embeddings": 131072, "tie_word_embeddings": true, "sliding_window": 512,
        "rope_parameters": {"full_attention":
            {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#,
    varies_by_layer: true,
    read,
    ..GEMMA3
};

fn read(config: &mut Reader<'_>) -> Result<Spec> {
    let json = config.json;
    config.refuse_keys(&["enable_moe_block", "rope_scaling"])?;
    if json.get::<String>("use_bidirectional_attention")?.is_some_and(|kind| kind != "vision") {
        config.refuse_keys(&["use_bidirectional_attention"])?;
    }
    let ropes = |config: &Reader<'_>| rope::Settings::by_layer_type(config, 10_000.0);
    let mut variant = gemma::variant(config, 6)?;
    variant.layer_types.iter_mut().flatten().next_back().into_iter().for_each(|last| *last = FULL);
    let variant =
        Variant { qk_norm: Some(QkNorm::PerHead), rope: Some(ropes(config)?.into()), ..variant };
    let mut spec = gemma::read(config, variant)?;
    let is_full =
        Vec::from_iter(spec.attentions().map(|it| it.heads.attn_mask == AttnMask::Causal));
    if is_full.last() == Some(&false) {
        config.refuse(json.error("the last of the `layer_types` must be `full_attention`"))?;
    }

    let keys_are_values = config.flag("attention_k_eq_v", false)?;
    let (head_dim, kv_heads) = full_heads(config, &is_full, keys_are_values)?;
    let full_rope = ropes(config)?[0].read(config, head_dim)?;
    let shared = json.get_or("num_kv_shared_layers", 0)?;
    config.maths.set("num_kv_shared_layers", shared);
    let (owners, is_wide) =
        (is_full.len().saturating_sub(shared), json.get_or("use_double_wide_mlp", false)?);
    for (index, block) in spec.blocks.iter_mut().enumerate() {
        block.mlp.intermediate_size *= 1 + usize::from(is_wide && index >= owners);
        let Some(attention) = block.attention_mut() else { continue };
        (attention.heads.scale, attention.v_norm) = (1.0, true);
        if is_full[index] {
            let heads = &mut attention.heads;
            (heads.head_dim, heads.num_kv_heads) =
                (head_dim, kv_heads.unwrap_or(heads.num_kv_heads));
            config.divide(
                ("num_attention_heads", heads.num_heads),
                ("num_global_key_value_heads", heads.num_kv_heads),
            )?;
            attention.rope = Some(full_rope.clone());
        }
        if index >= owners {
            let owner = is_full[..owners].iter().rposition(|&kind| kind == is_full[index]);
            let fault =
                format!("`num_kv_shared_layers` leaves layer {index} no earlier layer of its type");
            let owner = config.needed_to_run(owner.ok_or_else(|| json.error(fault)))?;
            attention.key_values = KeyValues::Shared(owner.unwrap_or(0));
        } else if is_full[index] && keys_are_values {
            attention.key_values = KeyValues::FromKeys;
        }
    }
    const SIZE: &str = "hidden_size_per_layer_input";
    spec.gemma4 = Some(match json.get(SIZE)? {
        Some(0) => Gemma4Spec { per_layer_size: 0, per_layer_vocab_size: 0 },
        _ => Gemma4Spec {
            per_layer_size: config.size(SIZE, 256)?,
            per_layer_vocab_size: config.size("vocab_size_per_layer_input", 262_144)?,
        },
    });
    Ok(spec)
}

/// The head size of the blocks with full attention, and their key/value heads if these differ.
/// transformers now writes both into `per_layer_config`, for each of those blocks.
fn full_heads(
    config: &Reader<'_>,
    is_full: &[bool],
    keys_are_values: bool,
) -> Result<(usize, Option<usize>)> {
    const KEY: &str = "per_layer_config";
    let read = |json: &Json, (dim_key, usual), heads_key| {
        let own = Reader { json, maths: config.maths.clone(), ..*config };
        let heads = json.is_set(heads_key).then(|| own.size(heads_key, 1)).transpose()?;
        Ok::<_, crate::Error>((own.size(dim_key, usual)?, heads))
    };
    if !config.json.fields.contains_key(KEY) {
        let (size, heads) =
            read(config.json, ("global_head_dim", 512), "num_global_key_value_heads")?;
        return Ok((size, heads.filter(|_| keys_are_values)));
    }
    let (usual, mut found) = (config.size("head_dim", 256)?, BTreeMap::new());
    let Some(all) = config.json.object(KEY)? else { return Ok((usual, None)) };
    for key in all.fields.keys() {
        let Some(own) = all.object(key)? else { continue };
        if let Some(other) =
            own.fields.keys().find(|key| !["head_dim", "num_key_value_heads"].contains(&&***key))
        {
            config.refuse(own.error(format!("`{other}` cannot vary by layer")))?;
        }
        found.insert(
            key.parse::<usize>().ok(),
            read(&own, ("head_dim", usual), "num_key_value_heads")?,
        );
    }
    let first = found.values().next().copied().unwrap_or((usual, None));
    let full = (0..is_full.len()).filter(|&index| is_full[index]).map(Some);
    if !found.is_empty()
        && (!found.keys().copied().eq(full) || found.values().any(|own| *own != first))
    {
        config.refuse(all.error(
            "it must give all layers with full attention the same heads, and name no others",
        ))?;
    }
    Ok(first)
}
