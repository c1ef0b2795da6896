//! What a saved model keeps of how it is asked: its prompt format, its chat templates, and the
//! tokens that end its answers.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use crate::checkpoint::{Checkpoint, GENERATION, NAMED_TEMPLATES, TEMPLATE, Tokenizer};
use crate::error::Result;
use crate::prompt::PromptFormat;

/// This crate's entry in `config.json`. Other programs pass it over.
const KEY: &str = "candle_tune";
const VERSION: u64 = 1;

impl Checkpoint {
    /// How the prompts were worded in training, if this is a [merged](crate::merge) model whose
    /// adapter had recorded that.
    pub fn prompt_format(&self) -> Result<Option<PromptFormat>> {
        let Some(record) = self.config().object(KEY)? else { return Ok(None) };
        record.check_version(VERSION)?;
        record.get("prompt_format")
    }
}

/// Puts an adapter's format in a config, in place of any that its base had.
pub(crate) fn record_format(config: &mut Map<String, Value>, format: Option<&PromptFormat>) {
    match format {
        Some(format) => {
            config.insert(KEY.into(), json!({ "version": VERSION, "prompt_format": format }))
        }
        None => config.shift_remove(KEY),
    };
}

/// The files of a format's chat templates.
pub(crate) fn template_files(format: Option<&PromptFormat>) -> Vec<(String, String)> {
    let Some(chat) = format.and_then(PromptFormat::chat_template) else { return Vec::new() };
    let for_tools =
        chat.source_for_tools().map(|text| (format!("{NAMED_TEMPLATES}/tool_use.jinja"), text));
    let all = [(TEMPLATE.into(), chat.source())].into_iter().chain(for_tools);
    all.map(|(path, text)| (path, text.into())).collect()
}

/// The base's settings for generation, if an adapter has learned to end its answers with further
/// tokens.
pub(crate) fn generation_file(
    base: &Checkpoint,
    format: Option<&PromptFormat>,
    tokenizer: &Tokenizer,
) -> Result<Option<(String, String)>> {
    let learned = format
        .unwrap_or(&PromptFormat::new())
        .tokenized(tokenizer, Vec::new())?
        .end_tokens(tokenizer)?;
    let mut ends = BTreeSet::from_iter(base.stop_tokens()?);
    if learned.iter().all(|id| ends.contains(id)) {
        return Ok(None);
    }
    ends.extend(learned);
    let mut settings = base.generation_config()?.map(|json| json.fields).unwrap_or_else(|| {
        let mut config = base.config().fields.clone();
        config.retain(|key, _| key == "bos_token_id" || key == "pad_token_id");
        config
    });
    // With it, transformers would make the settings from the model's config again.
    settings.shift_remove("_from_model_config");
    settings.insert("eos_token_id".into(), ends.into_iter().collect());
    Ok(Some((GENERATION.into(), format!("{:#}\n", Value::Object(settings)))))
}
