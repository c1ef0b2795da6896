//! Writes a tokenizer's files so that transformers gives the same ids from them as we do.

use serde_json::{Value, json};

use super::class::Class;
use super::files::{DECODER, Origin, SETTINGS, TEMPLATE, TOKENIZER, TokenizerFiles};
use super::{Tokenizer, added};
use crate::arch;
use crate::error::{Result, error};
use crate::json::Json;

impl Tokenizer {
    /// They need no config of a model beside them.
    pub(crate) fn files(&self) -> Result<TokenizerFiles> {
        files(self.inner()?, self.class, &self.settings, &self.origin)
    }

    /// The same, unless there is no tokenizer, or it would harm an adapter's folder: PEFT would give
    /// the model random rows for tokens beyond its vocabulary, and fail on a class of the model's own.
    pub(crate) fn copy(&self) -> Result<Option<TokenizerFiles>> {
        let rows = self.origin.checkpoint.text_config.get_or("vocab_size", usize::MAX)?;
        let fits = self.inner.as_ref().is_ok_and(|inner| inner.get_vocab_size(true) <= rows);
        let needs_code = self.class == Class::Other && self.settings.is_set("auto_map");
        (fits && !needs_code).then(|| self.files()).transpose()
    }
}

pub(super) fn files(
    inner: &tokenizers::Tokenizer,
    class: Class,
    settings: &Json,
    origin: &Origin,
) -> Result<TokenizerFiles> {
    let text = inner
        .to_string(false)
        .map_err(|cause| error!(Model, "cannot write the tokenizer: {cause}"))?;
    let mut settings = settings.fields.clone();
    settings.insert(DECODER.into(), added::describe(inner));
    // transformers takes an object for a token only with this mark.
    for value in settings.values_mut() {
        match value {
            Value::Array(values) => values.iter_mut().for_each(mark_token),
            value => mark_token(value),
        }
    }
    // Only the generic class takes tokenizer.json as it is. It must be told what the others know.
    if class != Class::Other {
        settings.insert("tokenizer_class".into(), "PreTrainedTokenizerFast".into());
        settings.shift_remove("auto_map");
        let inputs = match arch::has_token_types(&origin.checkpoint.config) {
            true => json!(["input_ids", "token_type_ids", "attention_mask"]),
            false => json!(["input_ids", "attention_mask"]),
        };
        settings.entry("model_input_names").or_insert(inputs);
    }
    if matches!(class, Class::Llama | Class::CodeLlama) {
        settings.entry("padding_side").or_insert("left".into());
    }
    let mut files = vec![(TOKENIZER, text), (SETTINGS, format!("{:#}\n", Value::Object(settings)))];
    files.extend(origin.read(TEMPLATE, |_, text| Ok((TEMPLATE, text.to_owned())))?);
    Ok(TokenizerFiles(files))
}

fn mark_token(value: &mut Value) {
    if value["content"].is_string() {
        value["__type"] = "AddedToken".into();
    }
}
