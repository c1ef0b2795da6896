//! SmolLM3: Llama with some blocks that have no RoPE, and perhaps a window in those.

use super::dialect::{Biases, Gguf};
use super::family::Family;
use super::llama::{self, LLAMA};
use super::reader::Reader;
use super::rope::{FULL, SLIDING};
use super::spec::Spec;
use super::variant::{Variant, block_count};
use crate::error::Result;

pub(super) const SMOLLM3: Family = Family {
    model_type: "smollm3",
    title: "SmolLM3",
    computes_as: "smollm3",
    gguf: Some(Gguf {
        interleaves_heads: true,
        biases: Biases::Qkv,
        has_head_size: true,
        lacks: |spec| {
            let mut numbered = spec.attentions().zip(1..);
            numbered
                .any(|(attention, number)| attention.rope.is_none() != (number % 4 == 0))
                .then_some("any `no_rope_layers` but every fourth")
        },
        ..Gguf::named("smollm3")
    }),
    defaults: r#"{"vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36,
        "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768,
        "pad_token_id": 128004, "rope_theta": 2e6, "sliding_window": null,
        "tie_word_embeddings": true}"#,
    read,
    ..LLAMA
};

fn read(config: &mut Reader<'_>) -> Result<Spec> {
    const KEY: &str = "no_rope_layers";
    let (count, period) = (block_count(config)?, config.size("no_rope_layer_interval", 4)?);
    // Whatever its name says, the list has a 1 for each block that has RoPE.
    let listed = config.json.get::<Vec<usize>>(KEY)?;
    let listed = listed.unwrap_or_else(|| (1..=count).map(|number| number % period).collect());
    if listed.len() < count {
        config.refuse(
            config.json.error(format!("`{KEY}` has {} entries for {count} layers", listed.len())),
        )?;
    }
    let lacks_rope = |index: usize| listed.get(index) == Some(&0);
    config.maths.set_all(KEY, (0..count).filter(|&index| lacks_rope(index)));

    let window = llama::sliding_window(config)?.map(|size| (size, 0));
    let slides = window.is_some() && config.json.get_or("use_sliding_window", false)?;
    let kinds = (0..count).map(|index| if slides && lacks_rope(index) { SLIDING } else { FULL });
    let variant =
        Variant { window, layer_types: Some(kinds.collect()), ..Variant::with_biases(config)? };
    let mut spec = llama::read_variant(config, variant)?;
    for (index, attention) in spec.attentions_mut().enumerate() {
        attention.rope.take_if(|_| lacks_rope(index));
    }
    Ok(spec)
}
