//! Gives a vocabulary its class's rules for cleaning, splitting and framing text.
//!
//! transformers 5 throws away the rules in `tokenizer.json` and builds the class's from the
//! settings. We do the same, but keep a rule that the class knows nothing of, because the model was
//! trained with it. Rules are handled as the JSON that stands for them in that file.

use serde::Serialize;
use serde_json::{Value, json};
use tokenizers::{
    DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper,
    Result, Tokenizer,
};

use super::class::Class;
use super::files::token_text;
use crate::checkpoint::gguf_rules::{MISTRAL_WORDS, QWEN2_WORDS};
use crate::json::Json;

struct Rules {
    normalizers: Vec<Value>,
    pre_tokenizers: Vec<Value>,
    decoder: Value,
}

/// Sets all but the [frame](set_frame), which needs the ids of the special tokens.
pub(super) fn rebuild(tokenizer: &mut Tokenizer, class: Class, settings: &Json) -> Result<()> {
    let mut own = Rules::of(tokenizer);
    let rules = match Rules::of_class(class, settings, &own)? {
        Some(rules) if own.steps().all(|step| knows(class, step)) => rules,
        Some(rules) => own.with_options_of(rules),
        None => match own.pre_tokenizers.first_mut() {
            Some(first) if first["type"] == "Split" && settings.is_set("fix_mistral_regex") => {
                *first = split(MISTRAL_WORDS);
                own
            }
            _ => return Ok(()),
        },
    };
    let normalizer = sequence("normalizers", rules.normalizers);
    let pre_tokenizer = sequence("pretokenizers", rules.pre_tokenizers);
    tokenizer
        .with_normalizer(parse::<NormalizerWrapper>(normalizer)?)?
        .with_pre_tokenizer(parse::<PreTokenizerWrapper>(pre_tokenizer)?)
        .with_decoder(parse::<DecoderWrapper>(rules.decoder)?);
    Ok(())
}

/// Ends BPE's random dropout, and has Llama's classes spell an unknown character in bytes.
pub(super) fn adjust_model(tokenizer: &mut Tokenizer, class: Class) {
    let ModelWrapper::BPE(model) = tokenizer.get_model() else { return };
    let byte_fallback = model.byte_fallback || matches!(class, Class::Llama | Class::CodeLlama);
    if model.dropout.is_some() || model.byte_fallback != byte_fallback {
        let mut model = model.clone();
        (model.dropout, model.byte_fallback) = (None, byte_fallback);
        tokenizer.with_model(model);
    }
}

/// Whether a `tokenizer.json` holds the kind of vocabulary that the class is for.
pub(super) fn fits(tokenizer: &Tokenizer, class: Class) -> bool {
    let rules = Rules::of(tokenizer);
    let is_byte_level = rules.steps().any(|step| step["type"] == "ByteLevel");
    match (class, tokenizer.get_model()) {
        (Class::Gpt2 | Class::Qwen2 | Class::Roberta, ModelWrapper::BPE(_)) => is_byte_level,
        (Class::Llama | Class::CodeLlama, ModelWrapper::BPE(_))
        | (Class::XlmRoberta | Class::DebertaV2, ModelWrapper::Unigram(_)) => {
            !is_byte_level
                && rules.steps().any(|step| step["type"] == "Metaspace" || marks_spaces(step))
        }
        (Class::Bert | Class::MpNet, ModelWrapper::WordPiece(_)) | (Class::Other, _) => true,
        _ => false,
    }
}

impl Rules {
    fn of(tokenizer: &Tokenizer) -> Self {
        Self {
            normalizers: steps(tokenizer.get_normalizer()),
            pre_tokenizers: steps(tokenizer.get_pre_tokenizer()),
            decoder: json!(tokenizer.get_decoder()),
        }
    }

    fn steps(&self) -> impl Iterator<Item = &Value> {
        self.normalizers.iter().chain(&self.pre_tokenizers)
    }

    /// `None` if the class has no rules of its own. `own` are the vocabulary's.
    fn of_class(class: Class, settings: &Json, own: &Self) -> Result<Option<Self>> {
        let prefix_space = |default| settings.get_or("add_prefix_space", default);
        let characters = own.steps().find(|step| step["type"] == "Precompiled").cloned();
        let (normalizers, pre_tokenizers, decoder) = match class {
            Class::Generic | Class::Other => return Ok(None),
            Class::Gpt2 | Class::Roberta => {
                (vec![], vec![byte_level(prefix_space(false)?, true)], byte_level(true, true))
            }
            Class::Qwen2 => (
                vec![json!({ "type": "NFC" })],
                vec![split(QWEN2_WORDS), byte_level(prefix_space(false)?, false)],
                byte_level(true, true),
            ),
            Class::Llama | Class::CodeLlama => {
                let has_prefix = prefix_space(!own.omits_prefix_space())?;
                let scheme = match class == Class::Llama && settings.get_or("legacy", false)? {
                    _ if !has_prefix => "never",
                    true => "always",
                    false => "first",
                };
                let mut decoders = vec![
                    json!({ "type": "Replace", "pattern": { "String": "▁" }, "content": " " }),
                    json!({ "type": "ByteFallback" }),
                    json!({ "type": "Fuse" }),
                ];
                if has_prefix {
                    decoders
                        .push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
                }
                (vec![], vec![metaspace(scheme, false)], sequence("decoders", decoders))
            }
            Class::Bert | Class::MpNet => (
                vec![json!({
                    "type": "BertNormalizer",
                    "clean_text": true,
                    "handle_chinese_chars": settings.get_or("tokenize_chinese_chars", true)?,
                    "strip_accents": settings.get::<bool>("strip_accents")?,
                    "lowercase": settings.get_or("do_lower_case", true)?,
                })],
                vec![json!({ "type": "BertPreTokenizer" })],
                json!({ "type": "WordPiece", "prefix": "##", "cleanup": true }),
            ),
            Class::XlmRoberta => {
                let spaces = metaspace(if prefix_space(true)? { "always" } else { "never" }, true);
                let splits = vec![json!({ "type": "WhitespaceSplit" }), spaces.clone()];
                (Vec::from_iter(characters), splits, spaces)
            }
            Class::DebertaV2 => {
                let (mut normalizers, mut splits) = (Vec::new(), Vec::new());
                if settings.get_or("do_lower_case", false)? {
                    normalizers.push(json!({ "type": "Lowercase" }));
                }
                let trim = json!({ "type": "Strip", "strip_left": false, "strip_right": true });
                let to_space = |pattern: &str| json!({ "type": "Replace", "pattern": { "Regex": pattern }, "content": " " });
                normalizers.extend(match characters {
                    Some(characters) => [characters, trim, to_space(" {2,}")],
                    None => [to_space(r"\s{2,}|[\n\r\t]"), json!({ "type": "NFC" }), trim],
                });
                if settings.get_or("split_by_punct", false)? {
                    splits.push(json!({ "type": "Punctuation", "behavior": "Isolated" }));
                }
                let spaces = metaspace(if prefix_space(true)? { "always" } else { "first" }, true);
                splits.push(spaces.clone());
                (normalizers, splits, spaces)
            }
        };
        Ok(Some(Self { normalizers, pre_tokenizers, decoder }))
    }

    /// Whether these rules write spaces as `▁`, but put none in front of a text.
    fn omits_prefix_space(&self) -> bool {
        match self.steps().find(|step| step["type"] == "Metaspace") {
            Some(step) => step["prepend_scheme"] == "never",
            None => {
                matches!(&self.normalizers[..], [only] if only["type"] == "Replace" && marks_spaces(only))
            }
        }
    }

    /// These rules, with what the settings chose in the `class`'s.
    fn with_options_of(mut self, class: Self) -> Self {
        let counterpart = |kind: &Value| class.steps().find(|step| step["type"] == *kind);
        if let Some(spaces) = counterpart(&json!("Metaspace"))
            && self.normalizers.iter().any(marks_spaces)
        {
            self.normalizers.retain(|step| !marks_spaces(step));
            self.pre_tokenizers.insert(0, spaces.clone());
        }
        for step in self.normalizers.iter_mut().chain(&mut self.pre_tokenizers) {
            let Some(other) = counterpart(&step["type"]) else { continue };
            let options = [
                "add_prefix_space",
                "prepend_scheme",
                "lowercase",
                "strip_accents",
                "handle_chinese_chars",
            ];
            for option in options {
                if let Some(value) = other.get(option) {
                    step[option] = value.clone();
                }
            }
        }
        Self { decoder: class.decoder, ..self }
    }
}

/// Whether the class has this step, in this spelling or another, or an option that decides on it.
fn knows(class: Class, step: &Value) -> bool {
    let kind = step["type"].as_str().unwrap_or_default();
    let tidies_spaces = ["Precompiled", "Strip", "WhitespaceSplit", "Metaspace"].contains(&kind)
        || (kind == "Replace" && (step["content"] == " " || step["content"] == "▁"));
    match class {
        Class::Generic | Class::Other => false,
        Class::Gpt2 | Class::Roberta => kind == "ByteLevel" && step["use_regex"] == true,
        Class::Qwen2 => {
            kind == "NFC"
                || *step == split(QWEN2_WORDS)
                || (kind == "ByteLevel" && step["use_regex"] == false)
        }
        Class::Llama | Class::CodeLlama => kind == "Metaspace" || marks_spaces(step),
        Class::Bert | Class::MpNet => ["BertNormalizer", "BertPreTokenizer"].contains(&kind),
        Class::XlmRoberta => tidies_spaces,
        Class::DebertaV2 => tidies_spaces || ["Lowercase", "NFC", "Punctuation"].contains(&kind),
    }
}

/// Whether it is one of the two normalizers that older files have in place of `Metaspace`.
fn marks_spaces(step: &Value) -> bool {
    step["prepend"] == "▁" || (step["pattern"]["String"] == " " && step["content"] == "▁")
}

/// Sets the special tokens that go around a text or a pair. `settings` name them.
pub(super) fn set_frame(
    tokenizer: &mut Tokenizer,
    class: Class,
    settings: &Json,
    has_file: bool,
) -> Result<()> {
    // transformers believes a tokenizer.json more than these settings.
    let adds = |key| Ok::<_, crate::Error>(!has_file && settings.get_or(key, false)?);
    let inputs = settings.get::<Vec<String>>("model_input_names")?;
    let has_types = inputs.is_none_or(|names| names.iter().any(|name| name == "token_type_ids"));
    let (single, pair) = match class {
        Class::Bert | Class::DebertaV2 if !has_types => ("cls A sep", "cls A sep B sep"),
        Class::Bert | Class::DebertaV2 => ("cls A sep", "cls A sep B:1 sep:1"),
        Class::Roberta | Class::MpNet => ("cls A sep", "cls A sep sep B sep"),
        Class::XlmRoberta => ("bos A eos", "bos A eos eos B eos"),
        _ => match (adds("add_bos_token")? || class == Class::CodeLlama, adds("add_eos_token")?) {
            (true, true) => ("bos A eos", "bos A eos bos:1 B:1 eos:1"),
            (true, false) => ("bos A", "bos A bos:1 B:1"),
            (false, true) => ("A eos", "A eos B:1 eos:1"),
            (false, false) => return Ok(()),
        },
    };
    let mut frame = json!({ "type": "TemplateProcessing", "special_tokens": {} });
    for (key, pattern) in [("single", single), ("pair", pair)] {
        let mut pieces = Vec::new();
        for piece in pattern.split(' ') {
            let (role, type_id) = piece.strip_suffix(":1").map_or((piece, 0), |role| (role, 1));
            if ["A", "B"].contains(&role) {
                pieces.push(json!({ "Sequence": { "id": role, "type_id": type_id } }));
            } else if let Some(text) = token_text(settings, &format!("{role}_token"))?
                && let Some(id) = tokenizer.token_to_id(&text)
            {
                pieces.push(json!({ "SpecialToken": { "id": text, "type_id": type_id } }));
                frame["special_tokens"][&text] =
                    json!({ "id": text, "ids": [id], "tokens": [text] });
            }
        }
        frame[key] = pieces.into();
    }
    tokenizer.with_post_processor(parse::<PostProcessorWrapper>(frame)?);
    Ok(())
}

fn byte_level(add_prefix_space: bool, use_regex: bool) -> Value {
    json!({ "type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true, "use_regex": use_regex })
}

fn metaspace(prepend_scheme: &str, split: bool) -> Value {
    json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": split })
}

fn split(pattern: &str) -> Value {
    json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false })
}

/// A normalizer or a pre-tokenizer as a flat list.
pub(super) fn steps(part: impl Serialize) -> Vec<Value> {
    let part = json!(part);
    match part.get("normalizers").or(part.get("pretokenizers")) {
        Some(Value::Array(parts)) => parts.iter().flat_map(steps).collect(),
        _ if part.is_null() => Vec::new(),
        _ => vec![part],
    }
}

fn sequence(key: &str, mut steps: Vec<Value>) -> Value {
    match steps.len() {
        0 | 1 => steps.pop().unwrap_or_default(),
        _ => json!({ "type": "Sequence", key: steps }),
    }
}

fn parse<T: serde::de::DeserializeOwned>(part: Value) -> Result<Option<T>> {
    Ok(serde_json::from_value(part)?)
}
