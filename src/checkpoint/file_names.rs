//! The files of a model's folder that a GGUF file can stand in for.

pub(super) const CONFIG: &str = "config.json";
pub(crate) const GENERATION: &str = "generation_config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const SETTINGS: &str = "tokenizer_config.json";
pub(crate) const TEMPLATE: &str = "chat_template.jinja";

/// The folder of the chat templates that have a name.
pub(crate) const NAMED_TEMPLATES: &str = "additional_chat_templates";
