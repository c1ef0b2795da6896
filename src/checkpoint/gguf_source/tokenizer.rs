//! From a GGUF file's keys to the files that transformers would have for the tokenizer.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use crate::checkpoint::file_names::{NAMED_TEMPLATES, SETTINGS, TEMPLATE, TOKENIZER};
use crate::checkpoint::gguf_rules::{self, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED};
use crate::error::Result;
use crate::json::Json;

const TOKENS: &str = "tokenizer.ggml.tokens";

/// The text of the file with that name, if the tokenizer would have one.
pub(super) fn file(keys: &Json, name: &str) -> Result<Option<String>> {
    let named = name
        .strip_prefix(NAMED_TEMPLATES)
        .and_then(|it| it.strip_prefix('/')?.strip_suffix(".jinja"));
    match name {
        _ if !keys.is_set(TOKENS) => Ok(None),
        TOKENIZER => Ok(Some(tokenizer(keys)?.to_string())),
        SETTINGS => Ok(Some(format!("{:#}\n", settings(keys)?))),
        TEMPLATE => keys.get("tokenizer.chat_template"),
        _ => named.map_or(Ok(None), |name| keys.get(&format!("tokenizer.chat_template.{name}"))),
    }
}

/// The tokens that llama.cpp stops at for their text alone, whatever the file's keys say.
pub(super) fn turn_ends(keys: &Json) -> impl Iterator<Item = u32> {
    const ENDS: &str =
        "<|eot_id|> <|eom_id|> <|im_end|> <|end|> <end_of_turn> <turn|> <|tool_response>";
    let tokens = keys.fields.get(TOKENS).and_then(Value::as_array).into_iter().flatten();
    let is_end = |token: &Value| ENDS.split(' ').any(|end| token == end);
    (0..).zip(tokens).filter_map(move |(id, token)| is_end(token).then_some(id))
}

/// The id and the text of the token with a role such as `bos`.
fn special<'a>(keys: &'a Json, role: &str) -> Result<Option<(usize, &'a str)>> {
    let id = keys.get::<usize>(&format!("tokenizer.ggml.{role}_token_id"))?;
    Ok(id.and_then(|id| Some((id, keys.fields[TOKENS].get(id)?.as_str()?))))
}

fn settings(keys: &Json) -> Result<Value> {
    let mut settings = json!({ "tokenizer_class": "PreTrainedTokenizerFast" });
    for (key, role) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
        if let Some((_, text)) = special(keys, role)? {
            settings[format!("{key}_token")] = text.into();
        }
    }
    Ok(settings)
}

fn tokenizer(keys: &Json) -> Result<Value> {
    let mut tokens: Vec<String> = keys.require(TOKENS)?;
    let types = keys.get_or("tokenizer.ggml.token_type", vec![NORMAL; tokens.len()])?;
    if types.len() != tokens.len() {
        return Err(keys.error("`tokenizer.ggml.token_type` does not list each token"));
    }
    // These only stand for the embedding's spare rows.
    let is_filler = |id: usize| types[id] == UNUSED && tokens[id] == format!("[PAD{id}]");
    let count = (0..tokens.len()).rfind(|&id| !is_filler(id)).map_or(0, |last| last + 1);
    tokens.truncate(count);

    let kind: String = keys.require("tokenizer.ggml.model")?;
    let (mut tokenizer, starts) = match &*kind {
        "gpt2" => of_bytes(keys)?,
        "llama" => (of_pieces(keys, merges_by_score(keys, &tokens, &types)?, true)?, true),
        "gemma4" => (of_pieces(keys, listed_merges(keys)?, false)?, true),
        _ => {
            return Err(keys.error(format!(
                "its tokenizer is of the kind `{kind}`; only gpt2, llama and gemma4 can be read"
            )));
        }
    };
    let ids = tokens.iter().enumerate().map(|(id, text)| (text.clone(), json!(id)));
    let vocabulary = Map::from_iter(ids);
    if vocabulary.len() != tokens.len() {
        let twice = tokens.iter().enumerate().find(|(id, text)| vocabulary[*text] != *id);
        return Err(keys.error(format!("it has the token {:?} twice", twice.expect("one is").1)));
    }
    tokenizer["model"]["type"] = "BPE".into();
    tokenizer["model"]["vocab"] = vocabulary.into();

    let name = keys.get_or("general.name", String::new())?;
    let added = tokens.iter().zip(&types).enumerate();
    let added = added.filter(|(_, (_, kind))| [CONTROL, USER_DEFINED, UNKNOWN].contains(kind));
    let described = |(id, (text, &kind)): (usize, (&String, &i32))| {
        json!({
            "id": id, "content": text, "special": kind != USER_DEFINED, "normalized": false,
            "single_word": false, "lstrip": false, "rstrip": gguf_rules::strips_after(&name, text),
        })
    };
    tokenizer["added_tokens"] = added.map(described).collect();

    if keys.get_or("tokenizer.ggml.add_eos_token", false)? {
        return Err(keys
            .error("`tokenizer.ggml.add_eos_token` is set, and candle-tune does not support it"));
    }
    let starts = keys.get_or("tokenizer.ggml.add_bos_token", starts)? || kind == "gemma4";
    if let Some((id, text)) = special(keys, "bos")?.filter(|_| starts) {
        let part = |name: &str, type_id: u32| {
            [
                json!({ "SpecialToken": { "id": text, "type_id": type_id } }),
                json!({ "Sequence": { "id": name, "type_id": type_id } }),
            ]
        };
        let pair = [part("A", 0), part("B", 1)].concat();
        tokenizer["post_processor"] = json!({
            "type": "TemplateProcessing", "single": part("A", 0), "pair": pair,
            "special_tokens": { text: { "id": text, "ids": [id], "tokens": [text] } },
        });
    }
    Ok(tokenizer)
}

/// The rules and the merges, and whether a start token is usual with them.
fn of_bytes(keys: &Json) -> Result<(Value, bool)> {
    let name = keys.get_or("tokenizer.ggml.pre", String::from("default"))?;
    let (name, patterns, ignores_merges) = gguf_rules::named(&name).ok_or_else(|| {
        keys.error(format!("its rules for splitting text (`tokenizer.ggml.pre`) are `{name}`, which candle-tune does not know"))
    })?;
    let to_bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false });
    let split = |pattern| json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
    let steps = Vec::from_iter(patterns.iter().map(split).chain([to_bytes.clone()]));
    let rules = json!({
        "version": "1.0",
        "normalizer": name.starts_with("qwen").then(|| json!({ "type": "NFC" })),
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
        "decoder": to_bytes,
        "model": { "merges": listed_merges(keys)?, "ignore_merges": ignores_merges },
    });
    Ok((rules, ["llama-bpe", "tekken"].contains(&name)))
}

fn of_pieces(keys: &Json, merges: Vec<[String; 2]>, is_usually_prefixed: bool) -> Result<Value> {
    let replace = |old: &str, new: &str| json!({ "type": "Replace", "pattern": { "String": old }, "content": new });
    let mut cleans = vec![replace(" ", "▁")];
    let mut decodes =
        vec![replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
    if keys.get_or("tokenizer.ggml.add_space_prefix", is_usually_prefixed)? {
        cleans.insert(0, json!({ "type": "Prepend", "prepend": "▁" }));
        decodes.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    }
    let unknown = special(keys, "unknown")?.map(|token| token.1);
    Ok(json!({
        "version": "1.0",
        "normalizer": { "type": "Sequence", "normalizers": cleans },
        "decoder": { "type": "Sequence", "decoders": decodes },
        "model": { "merges": merges, "byte_fallback": true, "fuse_unk": true, "unk_token": unknown },
    }))
}

fn listed_merges(keys: &Json) -> Result<Vec<[String; 2]>> {
    let halves = |text: String| {
        let space = text.char_indices().skip(1).find(|letter| letter.1 == ' ');
        let (at, _) =
            space.ok_or_else(|| keys.error(format!("the merge {text:?} has no two halves")))?;
        Ok([text[..at].into(), text[at + 1..].into()])
    };
    keys.require::<Vec<String>>("tokenizer.ggml.merges")?.into_iter().map(halves).collect()
}

/// Each way to make a token of two others, the tokens with the highest scores first.
fn merges_by_score(keys: &Json, tokens: &[String], types: &[i32]) -> Result<Vec<[String; 2]>> {
    let scores: Vec<f32> = keys.require("tokenizer.ggml.scores")?;
    let normal = tokens.iter().zip(scores).zip(types).filter(|(_, kind)| **kind == NORMAL);
    let mut normal = Vec::from_iter(normal.map(|((text, score), _)| (&**text, score)));
    // Among equals, as runs of spaces are, a longer one has to grow before a new one starts.
    normal.sort_by(|a, b| b.1.total_cmp(&a.1).then(b.0.len().cmp(&a.0.len())));
    let known = HashSet::<&str>::from_iter(normal.iter().map(|token| token.0));
    let cuts = normal
        .iter()
        .flat_map(|(text, _)| text.char_indices().rev().map(|(at, _)| text.split_at(at)));
    let pairs = cuts.filter(|(left, right)| known.contains(left) && known.contains(right));
    Ok(pairs.map(|(left, right)| [left.into(), right.into()]).collect())
}
