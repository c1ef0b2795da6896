//! Mistral: Llama with a sliding window.

use super::family::{Family, TokenizerClass};
use super::llama::{self, LLAMA, Variant};
use super::reader::Reader;
use super::spec::Spec;
use crate::error::Result;

pub(super) const MISTRAL: Family = Family {
    model_type: "mistral",
    tokenizer: TokenizerClass::Always(TokenizerClass::GENERIC),
    read,
    ..LLAMA
};

fn read(config: &mut Reader<'_>) -> Result<Spec> {
    let window = llama::sliding_window(config)?.map(|size| (size, 0));
    let variant =
        Variant { intermediate_size: 14_336, num_kv_heads: Some(8), window, ..Variant::PLAIN };
    llama::read_variant(config, variant)
}
