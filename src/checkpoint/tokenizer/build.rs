//! Puts a tokenizer together from its files, in the order in which transformers 5 does.

use tokenizers::Model;

use super::class::Class;
use super::files::{Origin, guarded, token_text};
use super::{added, rules, vocabulary};
use crate::checkpoint::token_ids;
use crate::error::{Result, error};
use crate::json::Json;

pub(super) struct Built {
    /// Or why there is none.
    pub inner: Result<tokenizers::Tokenizer, String>,
    pub class: Class,
    /// With the class's special tokens where the files name none.
    pub settings: Json,
    /// The ids of the tokens that the settings add to `tokenizer.json`.
    pub listed: Vec<u32>,
}

pub(super) fn build(origin: &Origin) -> Result<Built> {
    let (checkpoint, mut settings) = (&origin.checkpoint, origin.settings()?);
    let mut class = Class::of(checkpoint, &settings)?;
    let in_file = vocabulary::from_file(origin)?;
    let has_file = in_file.is_some();
    let found = match in_file {
        Some(inner) => Some(inner),
        None => vocabulary::from_older_files(origin, class, &settings)?,
    };
    let Some(mut inner) = found else {
        let files = match vocabulary::older_files(class) {
            Some(older) => format!("tokenizer.json, nor {older}"),
            None => "tokenizer.json".into(),
        };
        let advice =
            "text needs one, which loading and saving the tokenizer in transformers writes";
        let inner = Err(checkpoint.lacks(&files, advice));
        return Ok(Built { inner, class, settings, listed: Vec::new() });
    };
    // An adapter's folder has no config that could overrule the class in its settings.
    let is_verbatim = origin.has_own_vocabulary()
        && settings.get::<String>("tokenizer_class")?.as_deref() == Some("PreTrainedTokenizerFast");
    if is_verbatim || (has_file && !rules::fits(&inner, class)) {
        class = Class::Generic;
    }

    let fault = |cause| error!(Model, "cannot build the tokenizer of {}: {cause}", checkpoint.name);
    let added_in_file = inner.get_added_vocabulary().get_vocab().clone();
    rules::adjust_model(&mut inner, class);
    guarded(|| rules::rebuild(&mut inner, class, &settings)).map_err(fault)?;
    added::add_listed(&mut inner, class, &settings, origin)?;

    let rows = checkpoint.text_config.get_or("vocab_size", 0)?;
    let named_end = token_text(&settings, "eos_token")?;
    let new_end = named_end.as_ref().filter(|text| inner.token_to_id(text).is_none());
    added::add_special(&mut inner, class, &mut settings, rows)?;
    if let Some(text) = new_end
        && inner.token_to_id(text).is_none_or(|id| id as usize >= rows)
    {
        return Err(
            settings.error(format!("`eos_token` {text:?} is not in the model's vocabulary"))
        );
    }
    guarded(|| rules::set_frame(&mut inner, class, &settings, has_file)).map_err(fault)?;
    // The config knows better than a class's default how the model ends a text.
    if named_end.is_none()
        && let Some(id) = token_ids(&checkpoint.text_config, "eos_token_id")?.first()
    {
        // To name a token is to make it special, which only an added one can be without new ids.
        match inner.get_added_tokens_decoder().remove(id) {
            Some(token) => settings.fields.insert("eos_token".into(), token.content.into()),
            None => settings.fields.shift_remove("eos_token"),
        };
    }
    inner.set_encode_special_tokens(settings.get_or("split_special_tokens", false)?);
    let is_in_file = |text: &str| {
        added_in_file.contains_key(text) || inner.get_model().token_to_id(text).is_some()
    };
    let added = inner.get_added_vocabulary().get_vocab().iter();
    let listed =
        added.filter(|(text, _)| has_file && !is_in_file(text)).map(|(_, &id)| id).collect();
    Ok(Built { inner: Ok(inner), class, settings, listed })
}
