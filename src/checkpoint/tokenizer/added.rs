//! The tokens that are matched whole, before any rule: those listed with an id, and the special ones.

use std::collections::{BTreeMap, HashSet};

use serde_json::{Value, json};
use tokenizers::{AddedToken, AddedVocabulary, Tokenizer};

use super::class::Class;
use super::files::{ADDED, DECODER, Origin, content, guarded};
use crate::error::{Result, ensure};
use crate::json::Json;

/// In the order in which new ones get their ids.
const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// Adds the tokens that `added_tokens_decoder` or `added_tokens.json` lists.
pub(super) fn add_listed(
    tokenizer: &mut Tokenizer,
    class: Class,
    settings: &Json,
    origin: &Origin,
) -> Result<()> {
    let in_file = BTreeMap::from_iter(tokenizer.get_added_tokens_decoder());
    let named = named(settings)?;
    let extra = extra(settings)?;
    let mut listed = BTreeMap::<u32, AddedToken>::new();
    if let Some(described) = settings.object(DECODER)? {
        for (id, value) in &described.fields {
            let id =
                id.parse().map_err(|_| described.error(format!("`{id}` is not a token id")))?;
            listed.insert(id, token(value, false, &described)?);
        }
    }
    // An adapter may add to the vocabulary of its base with this file alone.
    let extends_base = origin.extends_base();
    if (listed.is_empty() || extends_base)
        && let Some(added) = origin.json(ADDED)?
    {
        for text in added.fields.keys() {
            let id = added.require(text)?;
            let is_special = named.iter().chain(&extra).any(|token| token.content == *text);
            let token = match in_file.get(&id) {
                Some(token) if !extends_base || token.content == *text => token.clone(),
                _ => AddedToken::from(text, is_special),
            };
            listed.entry(id).or_insert(token);
        }
    }
    let stated = listed.clone();
    if !matches!(class, Class::Generic | Class::Other) {
        // A class builds the list anew, so the settings can rename one of the file's tokens.
        tokenizer.with_added_vocabulary(AddedVocabulary::new());
        listed = in_file.into_iter().chain(listed).collect();
    }
    let tokens = listed.into_values().map(|token| {
        let is_special = token.special || named.iter().any(|other| other.content == token.content);
        token.special(is_special)
    });
    add(tokenizer, tokens, settings)?;

    for (id, AddedToken { content, .. }) in stated {
        ensure!(
            !extends_base || tokenizer.token_to_id(&content) == Some(id),
            Model,
            "the added token `{content}` cannot have the id {id} in the vocabulary of {}",
            origin.checkpoint.name
        );
    }
    Ok(())
}

/// Writes the class's special tokens into `settings` where these name none, and adds every special
/// token that is still missing. `rows` is the size of the model's vocabulary.
pub(super) fn add_special(
    tokenizer: &mut Tokenizer,
    class: Class,
    settings: &mut Json,
    rows: usize,
) -> Result<()> {
    let has_spare_rows = tokenizer.get_vocab_size(true) < rows;
    for (role, text) in class.special_tokens() {
        if has_spare_rows || tokenizer.token_to_id(text).is_some() {
            settings.fields.entry(format!("{role}_token")).or_insert(text.into());
        }
    }
    let mut tokens = [named(settings)?, extra(settings)?].concat();
    if class == Class::Qwen2 {
        tokens = tokens.into_iter().map(|token| AddedToken::from(token.content, true)).collect();
    } else {
        let known = tokenizer.get_added_vocabulary().get_vocab();
        let mut seen = HashSet::new();
        tokens.retain(|token| {
            !known.contains_key(&token.content) && seen.insert(token.content.clone())
        });
    }
    add(tokenizer, tokens, settings)
}

/// All added tokens, as `added_tokens_decoder` lists them.
pub(super) fn describe(tokenizer: &Tokenizer) -> Value {
    json!(BTreeMap::from_iter(tokenizer.get_added_tokens_decoder()))
}

fn add(
    tokenizer: &mut Tokenizer,
    tokens: impl IntoIterator<Item = AddedToken>,
    settings: &Json,
) -> Result<()> {
    match guarded(|| tokenizer.add_tokens(tokens)) {
        Ok(_) => Ok(()),
        Err(cause) => Err(settings.error(format!("cannot add its tokens: {cause}"))),
    }
}

/// The tokens with a role, such as `eos_token` or a model's own `image_token`.
fn named(settings: &Json) -> Result<Vec<AddedToken>> {
    let fields = &settings.fields;
    let usual = ROLES.iter().filter_map(|role| fields.get(*role));
    let own = fields.iter().filter(|(key, _)| key.ends_with("_token") && !ROLES.contains(&&***key));
    let more = fields.get("extra_special_tokens").and_then(Value::as_object);
    usual
        .chain(own.chain(more.into_iter().flatten()).map(|(_, value)| value))
        .filter(|value| value.is_string() || value.is_object())
        .map(|value| token(value, true, settings))
        .collect()
}

/// The special tokens without a role.
fn extra(settings: &Json) -> Result<Vec<AddedToken>> {
    let lists = ["extra_special_tokens", "additional_special_tokens"]
        .into_iter()
        .filter_map(|key| settings.fields.get(key)?.as_array());
    lists.flatten().map(|value| token(value, true, settings)).collect()
}

/// A token that is written as text or as an object.
fn token(value: &Value, is_special: bool, place: &Json) -> Result<AddedToken> {
    let text = content(value).ok_or_else(|| place.error(format!("{value} is not a token")))?;
    let flag = |key: &str, default| value[key].as_bool().unwrap_or(default);
    let is_special = is_special || flag("special", false);
    Ok(AddedToken::from(text, is_special)
        .single_word(flag("single_word", false))
        .lstrip(flag("lstrip", false))
        .rstrip(flag("rstrip", false))
        .normalized(flag("normalized", !is_special)))
}
