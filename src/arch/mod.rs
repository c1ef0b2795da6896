//! Model families as data. Each family's file turns a `config.json` into a [`Spec`], which loading,
//! merging and exporting read. No other folder looks at `model_type`.

mod architecture;
mod bert;
mod deberta;
mod dialect;
mod distilbert;
mod experts;
mod facts;
mod family;
mod gemma;
mod gemma4;
mod gguf;
mod gpt2;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod maths;
mod mistral;
mod mixtral;
mod modernbert;
mod mpnet;
mod multimodal;
mod names;
mod olmo;
mod phi3;
mod purpose;
mod qwen;
mod qwen3_5;
mod qwen_moe;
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
pub(crate) use gguf::{Contents, GgufBase, GgufModel, GgufWeight, Role, gguf_json, not_exportable};
pub(crate) use maths::Maths;
pub(crate) use mpnet::{DISTANCE_BUCKETS, distance_buckets};
pub(crate) use multimodal::{TEXT_MODEL, in_whole_model, is_multimodal, set_tied, set_vocab_size};
pub(crate) use names::{
    DELTA_BIASES, DELTA_CONV, DELTA_RATES, DISTANCE_BIAS, EXPERT_BIASES, EXPERTS, HEAD,
    LAYER_SCALAR, LinearRole, LinearSpec, Names, SHARED_GATE, SHORT_CONV, SINKS,
};
pub(crate) use purpose::Purpose;
pub(crate) use reader::{positive, token_ids};
pub(crate) use rope::{RopeSpec, rope_frequencies};
pub(crate) use spec::{
    AttentionSpec, BlockSpec, BranchSpec, DeltaSpec, EmbeddingSpec, ExpertsSpec, Gemma4Spec,
    HeadSpec, KeyValues, MixerSpec, NormSpec, PoolerSpec, RelativeSpec, Spec,
};
