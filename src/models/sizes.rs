//! The sizes of a decoder, from its config alone.

use super::config;
use super::family::{FAMILIES, Family};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::json::Json;

pub(crate) struct Sizes {
    pub vocabulary: usize,
    pub hidden: usize,
    /// The width inside the MLP.
    pub inner: usize,
    pub layers: usize,
    /// The heads for queries, and those for keys and values.
    pub queries: usize,
    pub shared: usize,
    /// Of one head.
    pub size: usize,
    /// Whether the head is the embedding.
    pub tied: bool,
}

impl Sizes {
    /// `None` if it is no built-in decoder.
    pub fn of(checkpoint: &Checkpoint) -> Result<Option<Self>> {
        let json = checkpoint.config();
        match checkpoint.model_type() {
            "gpt2" => Self::of_gpt2(json).map(Some),
            name if FAMILIES.contains(&name) => {
                Self::of_family(json, &Family::read(name, json)?).map(Some)
            }
            _ => Ok(None),
        }
    }

    pub(super) fn of_gpt2(json: &Json) -> Result<Self> {
        // transformers also accepts the names that other architectures use, and prefers them.
        let size =
            |key, alias, default| config::size(json, alias, config::size(json, key, default)?);
        let hidden = size("n_embd", "hidden_size", 768)?;
        let heads = size("n_head", "num_attention_heads", 12)?;
        if !hidden.is_multiple_of(heads) {
            return Err(
                json.error(format!("`n_embd` ({hidden}) is no multiple of `n_head` ({heads})"))
            );
        }
        Ok(Self {
            vocabulary: config::size(json, "vocab_size", 50_257)?,
            hidden,
            inner: config::size(json, "n_inner", 4 * hidden)?,
            layers: size("n_layer", "num_hidden_layers", 12)?,
            queries: heads,
            shared: heads,
            size: hidden / heads,
            tied: json.get_or("tie_word_embeddings", true)?,
        })
    }

    pub(super) fn of_family(json: &Json, Family { defaults, .. }: &Family) -> Result<Self> {
        let hidden = config::size(json, "hidden_size", 4096)?;
        let queries = config::size(json, "num_attention_heads", 32)?;
        let shared = defaults.shared_heads.filter(|_| !json.is_null("num_key_value_heads"));
        let shared = config::size(json, "num_key_value_heads", shared.unwrap_or(queries))?;
        if !queries.is_multiple_of(shared) {
            return Err(json.error(format!(
                "`num_attention_heads` ({queries}) is no multiple of `num_key_value_heads` ({shared})"
            )));
        }
        Ok(Self {
            vocabulary: config::size(json, "vocab_size", defaults.vocabulary)?,
            hidden,
            inner: config::size(json, "intermediate_size", defaults.inner)?,
            layers: config::size(json, "num_hidden_layers", 32)?,
            queries,
            shared,
            size: config::size(json, "head_dim", defaults.head_size.unwrap_or(hidden / queries))?,
            tied: json.get_or("tie_word_embeddings", false)?,
        })
    }
}
