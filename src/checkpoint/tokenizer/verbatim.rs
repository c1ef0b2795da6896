//! The tokens of adapters from release 0.1, which took `tokenizer.json` as it is.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};
use tokenizers::{Encoding, ModelWrapper, Token, TruncationDirection};

use super::class::Class;
use super::files::{
    DECODER, Origin, SETTINGS, SPECIAL, TokenizerFiles, content, guarded, token_text,
};
use super::{Tokenizer, added, rules, vocabulary};
use crate::checkpoint::{Checkpoint, token_ids};
use crate::error::Result;
use crate::json::Json;

impl Tokenizer {
    /// Files that give the tokens of `tokenizer.json` as it is, or `None` if [`load`](Self::load)
    /// gives these already.
    pub(crate) fn verbatim_files(
        checkpoint: &Checkpoint,
        own: Option<(&Path, TokenizerFiles)>,
    ) -> Result<Option<TokenizerFiles>> {
        let origin = Origin::new(checkpoint, own.clone());
        let Some(mut inner) = vocabulary::from_file(&origin)? else { return Ok(None) };
        let mut settings = origin.settings()?;
        // The newer file goes first here.
        for file in [SPECIAL, SETTINGS] {
            let fields = origin.json(file)?.into_iter().flat_map(|json| json.fields);
            settings
                .fields
                .extend(fields.filter(|(key, value)| key != "eos_token" || !value.is_null()));
        }
        if origin.extends_base() {
            added::add_listed(&mut inner, Class::Generic, &settings, &origin)?;
        }
        let named = token_text(&settings, "eos_token")?.and_then(|text| inner.token_to_id(&text));
        let in_config = token_ids(&checkpoint.text_config, "eos_token_id")?.first().copied();
        let end = named.or(in_config);
        let is_same = Self::load(checkpoint, own).is_ok_and(|rebuilt| {
            (rebuilt.end, rebuilt.cut_side) == (end, TruncationDirection::Right)
                && rebuilt.inner.is_ok_and(|rebuilt| behaviour(&rebuilt) == behaviour(&inner))
        });
        if is_same {
            return Ok(None);
        }
        disarm(&mut settings, &inner, end != in_config);
        super::save::files(&inner, Class::Generic, &settings, &origin).map(Some)
    }
}

/// Takes out the settings that would change `inner`. With `names_end`, only they know its end token.
fn disarm(settings: &mut Json, inner: &tokenizers::Tokenizer, names_end: bool) {
    let added = inner.get_added_vocabulary().get_vocab();
    // To name any other token is to add it.
    let is_harmless = |token: &Value| {
        content(token).is_none_or(|text| text.is_empty() || added.contains_key(text))
    };
    settings.fields.retain(|key, value| match (key.as_str(), value) {
        (DECODER | "split_special_tokens" | "truncation_side" | "fix_mistral_regex", _) => false,
        ("eos_token", _) if names_end => true,
        (key, Value::Array(tokens)) if key.ends_with("_special_tokens") => {
            tokens.retain(is_harmless);
            true
        }
        ("extra_special_tokens", Value::Object(tokens)) => {
            tokens.retain(|_, token| is_harmless(token));
            true
        }
        (key, token) => !key.ends_with("_token") || is_harmless(token),
    });
    // Beside a `qwen2` config this applies whatever the class is.
    let splits = rules::steps(inner.get_pre_tokenizer());
    if let Some(space) = splits.iter().find_map(|step| step.get("add_prefix_space")) {
        settings.fields.insert("add_prefix_space".into(), space.clone());
    }
}

/// What decides on the ids, beside the vocabulary.
fn behaviour(tokenizer: &tokenizers::Tokenizer) -> Value {
    let cleans = rules::steps(tokenizer.get_normalizer());
    let mut splits = rules::steps(tokenizer.get_pre_tokenizer());
    for step in splits.iter_mut().filter_map(Value::as_object_mut) {
        step.shift_remove("trim_offsets");
    }
    let added = tokenizer.get_added_tokens_decoder().into_iter().map(|(id, token)| {
        let is_cleaned = token.normalized && !cleans.is_empty();
        (id, (token.content, token.single_word, token.lstrip, token.rstrip, is_cleaned))
    });
    let text = |kind| Encoding::from_tokens(vec![Token::new(u32::MAX, "a".into(), (0, 1))], kind);
    let frames = [None, Some(text(1))].map(|second| {
        let framed = guarded(|| tokenizer.post_process(text(0), second, true)).ok()?;
        Some(json!([framed.get_ids(), framed.get_type_ids()]))
    });
    let spells_bytes = matches!(tokenizer.get_model(), ModelWrapper::BPE(bpe) if bpe.byte_fallback);
    let splits_special = tokenizer.get_encode_special_tokens();
    json!([cleans, splits, BTreeMap::from_iter(added), frames, spells_bytes, splits_special])
}
