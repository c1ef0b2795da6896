//! Byte-level BPE, as GPT-2 has it: finds llama.cpp's name for the way that text is cut into words.

use serde_json::Value;
use tokenizers::models::bpe::BPE;
use tokenizers::{Model, Tokenizer};

use super::refusal::Refusal;
use crate::checkpoint::gguf_rules::{DIGIT, GPT2_WORDS, KNOWN};
use crate::checkpoint::tokenizer::rules::steps;

pub(super) fn is_byte_level(tokenizer: &Tokenizer) -> bool {
    steps(tokenizer.get_pre_tokenizer()).iter().any(|step| step["type"] == "ByteLevel")
}

/// The name, and the texts that llama.cpp cuts otherwise all the same.
pub(super) fn splitting(
    tokenizer: &Tokenizer,
    bpe: &BPE,
) -> Result<(&'static str, Option<&'static str>), Refusal> {
    let splits = steps(tokenizer.get_pre_tokenizer());
    let unknown = || Refusal::rules("pre-tokenizer", &splits);
    let patterns = patterns(&splits).ok_or_else(unknown)?;
    let mut alike = KNOWN.iter().filter(|known| known.1 == patterns).peekable();
    let (first, ignores_merges) = (*alike.peek().ok_or_else(unknown)?, bpe.ignore_merges);
    let same = alike.find(|known| known.2 == ignores_merges);
    let (name, ..) =
        same.or_else(|| merges_reach_all(tokenizer, bpe).then_some(first)).ok_or_else(|| {
            Refusal(format!(
                "`ignore_merges` is {ignores_merges}, which is unusual for its pre-tokenizer"
            ))
        })?;
    let exception = match (*name, &steps(tokenizer.get_normalizer())[..]) {
        ("tekken" | "gpt-4o", []) => {
            Some("a word that has combining marks, or mixed case and letters beyond ASCII")
        }
        (_, []) => None,
        ("qwen2" | "qwen35", [only]) if only["type"] == "NFC" => {
            Some("a letter whose accent is a separate character (text that is not in NFC)")
        }
        (_, others) => return Err(Refusal::rules("normalizer", others)),
    };
    Ok((name, exception))
}

/// Whether merges make each token of its text, so that `ignore_merges` changes nothing.
fn merges_reach_all(tokenizer: &Tokenizer, bpe: &BPE) -> bool {
    let mut merging = bpe.clone();
    merging.ignore_merges = false;
    let added = tokenizer.get_added_vocabulary().get_vocab();
    let is_made = |text: &str| merging.tokenize(text).is_ok_and(|tokens| tokens.len() == 1);
    bpe.get_vocab().keys().all(|text| added.contains_key(text) || is_made(text))
}

/// `None` if a step does more than cut around the matches of a pattern.
fn patterns(splits: &[Value]) -> Option<Vec<&str>> {
    let (last, earlier) = splits.split_last()?;
    let mut patterns = Vec::new();
    for step in earlier {
        let regex = step["pattern"]["Regex"].as_str();
        patterns.push(match (step["type"].as_str()?, step["behavior"].as_str()) {
            ("Digits", _) if step["individual_digits"] == true => DIGIT,
            ("Split", Some("Isolated")) => regex?,
            // This drops what lies between matches, and a pattern for words leaves nothing there.
            ("Split", Some("Removed")) if step["invert"] == true && regex != Some(DIGIT) => regex?,
            _ => return None,
        });
    }
    patterns.extend((last["use_regex"] == true).then_some(GPT2_WORDS));
    (last["type"] == "ByteLevel" && last["add_prefix_space"] == false).then_some(patterns)
}
