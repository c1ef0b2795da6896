//! The merged model's tokenizer, chat templates and settings for generation.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use crate::adapter::Stored;
use crate::checkpoint::{Checkpoint, GENERATION, TEMPLATE};
use crate::error::Result;
use crate::prompt::PromptFormat;

/// What takes the place of the base's files, beside the adapter's tokenizer.
pub(super) fn of(
    base: &Checkpoint,
    stored: &Stored,
    generates: bool,
) -> Result<Vec<(String, String)>> {
    let mut texts = stored.other_templates()?;
    texts.extend(stored.chat_template()?.map(|text| (TEMPLATE.into(), text)));
    if generates {
        texts.extend(
            generation(base, stored)?.map(|json| (GENERATION.into(), format!("{json:#}\n"))),
        );
    }
    Ok(texts)
}

/// The base's settings, if the adapter has learned to end its answers with further tokens.
fn generation(base: &Checkpoint, stored: &Stored) -> Result<Option<Value>> {
    let format =
        stored.record.prompt_format.as_ref().filter(|format| format.chat_template().is_some());
    if format.is_none() && stored.tokenizer.is_none() {
        return Ok(None);
    }
    let tokenizer = stored.load_tokenizer(base)?;
    let learned = format
        .unwrap_or(&PromptFormat::new())
        .tokenized(&tokenizer, Vec::new())?
        .end_tokens(&tokenizer)?;
    let mut ends = BTreeSet::from_iter(base.stop_tokens()?);
    if learned.iter().all(|id| ends.contains(id)) {
        return Ok(None);
    }
    ends.extend(learned);
    let mut settings = base.generation_config()?.map_or_else(
        || {
            let tokens = base
                .config()
                .fields
                .iter()
                .filter(|(key, _)| ["bos_token_id", "pad_token_id"].contains(&&***key));
            Map::from_iter(tokens.map(|(key, id)| (key.clone(), id.clone())))
        },
        |json| json.fields,
    );
    // With it, transformers would make the settings from the model's config again.
    settings.shift_remove("_from_model_config");
    settings.insert("eos_token_id".into(), ends.into_iter().collect());
    Ok(Some(settings.into()))
}
