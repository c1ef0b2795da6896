//! A tokenizer as llama.cpp's files hold it. They have no rules for splitting text, only the name
//! of one of llama.cpp's own, so a tokenizer with other rules is refused.

mod bytes;
mod pieces;
mod refusal;
mod stripping;

use std::collections::HashSet;

use candle_core::quantized::gguf_file::Value;
use tokenizers::{Model, ModelWrapper};

use super::Tokenizer;
use crate::checkpoint::gguf_rules::{BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED};
use crate::error::Result;
use refusal::{Refusal, require};

/// Gemma 4 marks thoughts and tool calls with these. llama-server sees them only if they are printed.
const PRINTED: [&str; 7] = [
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

/// How a model is asked, as far as its tokenizer's settings depend on that.
pub(crate) struct Usage<'a> {
    /// A prompt, which llama.cpp has to split exactly as we do.
    pub example: &'a str,
    /// Whether that is from a chat template, so that no token is put in front of it.
    pub is_chat: bool,
    /// The tokens that end an answer. The first becomes the end-of-text token.
    pub ends: &'a [u32],
    /// Whether the model is one for which llama.cpp has a kind of tokenizer of its own.
    pub is_gemma4: bool,
}

pub(crate) struct GgufTokenizer {
    /// The keys under `tokenizer.ggml`.
    pub settings: Vec<(&'static str, Value)>,
    /// What the model has to be called, for llama.cpp to choose the right rules.
    pub name: Option<&'static str>,
    /// The token that llama.cpp puts in front of every prompt.
    pub start: Option<String>,
    /// Whether the chat template has to write the space that we put in front of its text.
    pub lacks_first_space: bool,
    /// The texts that llama.cpp splits otherwise with any file for this tokenizer.
    pub exceptions: Vec<String>,
}

impl Tokenizer {
    /// `rows` is the size of the model's vocabulary.
    pub(crate) fn gguf(&self, rows: usize, usage: &Usage<'_>) -> Result<GgufTokenizer> {
        let (plain, framed) = (self.locate("a")?.0, self.encode("a")?);
        let example = self.locate(usage.example)?;
        let (inner, named) = (self.inner()?, self.named_tokens()?);
        let is_usual = framed.ends_with(&plain) && framed.len() <= plain.len() + 1;
        let id = |role: &str| inner.token_to_id(named.get(role)?);
        let first = framed.first().copied().filter(|_| framed.len() > plain.len());
        // llama.cpp would add it to a chat too, whether or not the template has it.
        let opens_chat = |id: &u32| usage.is_chat && example.0.starts_with(&[*id]);
        let added = first.filter(|id| !usage.is_chat || opens_chat(id));
        // Its `gemma4` always adds one.
        let added = added.or(id("bos_token").filter(|id| usage.is_gemma4 && opens_chat(id)));
        let as_gemma4 = usage.is_gemma4 && added.is_some();
        let mut gguf = require(is_usual, "it puts more than a start token around a text")
            .and_then(|()| vocabulary(inner, rows, usage, &example, as_gemma4))
            .map_err(|refusal| refusal.of(self.model_name()))?;

        gguf.start = added.and_then(|id| inner.id_to_token(id));
        let end = |at: usize| usage.ends.get(at).copied();
        for (key, id) in [
            ("bos_token_id", first.or(id("bos_token"))),
            ("eos_token_id", end(0)),
            ("eot_token_id", end(1)),
            ("eom_token_id", end(2)),
            ("unknown_token_id", id("unk_token")),
            ("padding_token_id", id("pad_token")),
        ] {
            gguf.settings
                .extend(id.filter(|&id| (id as usize) < rows).map(|id| (key, Value::U32(id))));
        }
        gguf.settings.push(("add_bos_token", Value::Bool(added.is_some())));
        gguf.settings.push(("add_eos_token", Value::Bool(false)));
        Ok(gguf)
    }
}

fn vocabulary(
    inner: &tokenizers::Tokenizer,
    rows: usize,
    usage: &Usage<'_>,
    example: &super::Located,
    as_gemma4: bool,
) -> Result<GgufTokenizer, Refusal> {
    let ModelWrapper::BPE(bpe) = inner.get_model() else {
        let kind = &serde_json::json!(inner.get_model())["type"];
        return Err(Refusal(format!("its model is {kind}, and not BPE")));
    };
    let has_affix = [&bpe.continuing_subword_prefix, &bpe.end_of_word_suffix]
        .into_iter()
        .any(|affix| affix.as_ref().is_some_and(|text| !text.is_empty()));
    require(!has_affix, "it marks the parts of a word with a prefix or a suffix")?;
    require(!inner.get_encode_special_tokens(), "it has `split_special_tokens`")?;
    require(bpe.get_vocab_size() <= rows, "it has more tokens than the model has rows")?;

    let (name, beside_tokens) = stripping::settle(inner, usage.example)?;

    let added = inner.get_added_tokens_decoder();
    let is_byte_level = bytes::is_byte_level(inner);
    let (mut tokens, mut types, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    for id in 0..rows as u32 {
        let (text, kind) = match (added.get(&id), bpe.id_to_token(id)) {
            (Some(token), Some(text)) if !is_byte_level && pieces::is_spaces(token) => {
                (text, NORMAL)
            }
            (Some(token), _) => {
                let text = token.content.clone();
                let is_printed = usage.is_gemma4 && PRINTED.contains(&&*text);
                let is_control = (token.special && !is_printed) || usage.ends.contains(&id);
                (text, if is_control { CONTROL } else { USER_DEFINED })
            }
            (None, Some(text)) if !is_byte_level && pieces::is_byte(&text) => (text, BYTE),
            (None, Some(text)) => (text, NORMAL),
            (None, None) => (format!("[PAD{id}]"), UNUSED),
        };
        require(seen.insert(text.clone()), &format!("it has the token {text:?} twice"))?;
        let is_unknown = !is_byte_level && bpe.unk_token.as_ref() == Some(&text);
        types.push(if is_unknown { UNKNOWN } else { kind });
        tokens.push(text);
    }

    let merges = serde_json::json!(bpe)["merges"].take();
    let merges: Vec<(String, String)> = serde_json::from_value(merges).expect("pairs of texts");
    let listed = || {
        let texts = merges.iter().map(|(left, right)| Value::String(format!("{left} {right}")));
        ("merges", Value::Array(texts.collect()))
    };
    let (mut settings, lacks_first_space, exception);
    if is_byte_level {
        let rules;
        (rules, exception) = bytes::splitting(inner, bpe)?;
        settings = vec![
            ("model", Value::String("gpt2".into())),
            ("pre", Value::String(rules.into())),
            listed(),
        ];
        lacks_first_space = false;
    } else {
        let prefix = pieces::Prefix::of(inner)?;
        let spells = bpe.byte_fallback && pieces::has_all_bytes(&seen);
        require(spells, "it cannot spell a character in bytes")?;
        require(!bpe.ignore_merges, "it has `ignore_merges`")?;
        let adds_space;
        (adds_space, lacks_first_space) =
            prefix.settle(inner, usage.example, example, usage.is_chat)?;
        exception = prefix.exception(adds_space);
        settings = vec![("add_space_prefix", Value::Bool(adds_space))];
        if as_gemma4 && prefix == pieces::Prefix::Never && pieces::keep_lines_apart(&merges) {
            settings.extend([("model", Value::String("gemma4".into())), listed()]);
        } else {
            let normal = tokens.iter().zip(&types).map(|(text, &kind)| (&**text, kind == NORMAL));
            let scores = pieces::scores(normal, &merges)?;
            settings.extend([
                ("model", Value::String("llama".into())),
                ("pre", Value::String("default".into())),
                ("scores", Value::Array(scores.into_iter().map(Value::F32).collect())),
            ]);
        }
    }
    settings.push(("tokens", Value::Array(tokens.into_iter().map(Value::String).collect())));
    settings.push(("token_type", Value::Array(types.into_iter().map(Value::I32).collect())));
    let exceptions = exception.map(String::from).into_iter().chain(beside_tokens).collect();
    Ok(GgufTokenizer { settings, name, start: None, lacks_first_space, exceptions })
}
