//! What is known of a family before its config is read.

use serde_json::{Map, Value};

use super::dialect::Gguf;
use super::names::Names;
use super::reader::Reader;
use super::spec::Spec;
use crate::error::Result;

pub(crate) struct Family {
    pub model_type: &'static str,
    /// The models that have it. It is empty if they exist only within multimodal ones.
    pub title: &'static str,
    /// Families with one name here differ only in what their [`Maths`](super::Maths) record, so an
    /// adapter may move between them.
    pub(super) computes_as: &'static str,
    /// Whether attention sees the whole text, and not only earlier tokens.
    pub is_encoder: bool,
    pub names: &'static Names,
    /// The layers that PEFT adapts unless it is told others.
    pub default_targets: &'static [&'static str],
    pub(super) tokenizer: TokenizerClass,
    /// `None` if its adapters cannot be exported.
    pub gguf: Option<Gguf>,
    /// A JSON object of what transformers takes for keys that a config leaves out, where `read` would
    /// take something else.
    pub(super) defaults: &'static str,
    /// Whether `read` sees to `per_layer_config`.
    pub(super) varies_by_layer: bool,
    pub(super) read: fn(&mut Reader<'_>) -> Result<Spec>,
    /// Adds to a config that we write what other programs need of it.
    pub complete_config: fn(&mut Map<String, Value>),
}

/// The class that transformers' `AutoTokenizer` takes.
#[derive(Clone, Copy)]
pub(super) enum TokenizerClass {
    /// Unless the model's files name another.
    Default(&'static str),
    /// Whatever they name.
    Always(&'static str),
}

impl TokenizerClass {
    /// The class that takes `tokenizer.json` as it is.
    pub const GENERIC: &str = "TokenizersBackend";
}
