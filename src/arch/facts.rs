//! What tokenizing and merging need to know, also of families that are not built in.

use super::architecture::{family_of, model_type, model_types};
use super::family::TokenizerClass;
use super::rope;
use crate::error::Result;
use crate::json::Json;

/// Like the built-in decoders, these call their head `lm_head`, and use the embedding nowhere else.
const CAN_UNTIE: [&str; 7] = ["gemma", "phi", "starcoder2", "opt", "bloom", "falcon", "mamba"];

/// Whether a tied head can be given a matrix of its own.
pub(crate) fn can_untie(json: &Json) -> bool {
    family_of(json).map_or(CAN_UNTIE.contains(&model_type(json)), |family| !family.is_encoder)
}

/// A list of the families that can, for messages.
pub(crate) fn untiable_types() -> String {
    format!("{}, {}", model_types(|one| one.generates), CAN_UNTIE.join(", "))
}

/// Whether its sequence classifier has a module called `pooler`.
pub(crate) fn classifier_has_pooler(json: &Json) -> bool {
    let is_built_so = |pooler: &str| pooler.split('.').any(|part| part == "pooler");
    family_of(json).map_or(model_type(json) == "deberta", |family| is_built_so(family.names.pooler))
}

/// Whether transformers' tokenizer gives the model `token_type_ids`.
pub(crate) fn has_token_types(json: &Json) -> bool {
    ["bert", "electra", "deberta-v2"].contains(&model_type(json))
}

/// The class that `AutoTokenizer` takes, if the model's files have `declared` one or none.
pub(crate) fn tokenizer_class<'a>(json: &Json, declared: Option<&'a str>) -> &'a str {
    let class = match family_of(json) {
        Some(family) => family.tokenizer,
        // transformers does not believe the many families that claim Llama's class.
        None if declared.is_some_and(|name| name.trim_end_matches("Fast") == "LlamaTokenizer") => {
            TokenizerClass::Always(TokenizerClass::GENERIC)
        }
        None if model_type(json) == "electra" => TokenizerClass::Default("BertTokenizer"),
        None => TokenizerClass::Default(TokenizerClass::GENERIC),
    };
    match class {
        TokenizerClass::Default(usual) => declared.unwrap_or(usual),
        TokenizerClass::Always(name) => name,
    }
}

/// The longest sequence that the model was made for, if its [text config](super::text_config) says.
pub(crate) fn context_length(json: &Json) -> Result<Option<usize>> {
    let positions: Option<usize> =
        json.get("max_position_embeddings")?.or(json.get("n_positions")?);
    let positions = positions.map(|positions| rope::extended_context(json, positions));
    // These count positions from after their padding token's id.
    let unused = match model_type(json) {
        name if name.ends_with("roberta") => {
            json.get_or("pad_token_id", 1_usize)?.saturating_add(1)
        }
        "mpnet" => 2,
        _ => 0,
    };
    Ok(positions.map(|positions| positions.saturating_sub(unused)))
}
