//! Model families as data. Each family's file turns a `config.json` into a [`Spec`], which loading,
//! merging and exporting read. No other folder looks at `model_type`.

mod architecture;
mod bert;
mod deberta;
mod dialect;
mod facts;
mod family;
mod gemma;
mod gemma4;
mod gguf;
mod gpt2;
mod granite;
mod lfm2;
mod llama;
mod maths;
mod mistral;
mod multimodal;
mod names;
mod olmo;
mod phi3;
mod qwen;
mod qwen3_5;
mod reader;
mod rope;
mod smollm3;
mod spec;
mod variant;

pub use architecture::ModelType;
pub(crate) use architecture::{Architecture, family_of, model_type, text_config};
pub(crate) use facts::{
    can_untie, classifier_has_pooler, context_length, has_token_types, tokenizer_class,
    untiable_types,
};
pub(crate) use gguf::{
    Contents, GgufBase, GgufModel, GgufWeight, Order, Role, gguf_json, not_exportable,
};
pub(crate) use maths::Maths;
pub(crate) use multimodal::{TEXT_MODEL, in_whole_model, is_multimodal, set_tied, set_vocab_size};
pub(crate) use names::{
    DELTA_BIASES, DELTA_CONV, DELTA_RATES, HEAD, LAYER_SCALAR, LinearSpec, Names, SHORT_CONV,
};
pub(crate) use reader::{positive, token_ids};
pub(crate) use rope::{RopeSpec, rope_frequencies};
pub(crate) use spec::{
    AttentionSpec, BlockSpec, BranchSpec, DeltaSpec, EmbeddingSpec, Gemma4Spec, HeadSpec,
    KeyValues, MixerSpec, NormSpec, RelativeSpec, Spec,
};
