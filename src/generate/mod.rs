//! Continues a prompt, one token at a time, with a cache of keys and values.

mod config;
mod sample;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

pub use config::GenerateConfig;

use crate::checkpoint::TextStream;
use crate::error::{Result, ensure};
use crate::models::Session;
use crate::prompt::{Prompt, PromptFormat};
use crate::{CausalLm, Tokenizer};

/// Why generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Stop {
    /// The model ended its text, or its turn in a chat.
    EndOfText,
    /// [`GenerateConfig::max_tokens`] was reached.
    MaxTokens,
    /// The model's context has no room for more.
    ContextFull,
}

/// What the model added to a prompt.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Generated {
    /// The new text, without the prompt.
    pub text: String,
    /// The new tokens, without the end-of-text token.
    pub ids: Vec<u32>,
    /// Why there is no more.
    pub stop: Stop,
}

/// Continues `prompt`, which is used exactly as given.
pub fn text(
    model: &CausalLm,
    tokenizer: &Tokenizer,
    prompt: &str,
    config: &GenerateConfig,
) -> Result<Generated> {
    let prompt = PromptFormat::new().tokenized(tokenizer, tokenizer.encode(prompt)?)?;
    stream(model, tokenizer, &prompt, config, |_| Ok(()))
}

/// Answers a [worded](PromptFormat::prompt) prompt, and hands `on_text` the answer piece by piece.
/// An error from it ends the generation.
pub fn stream(
    model: &CausalLm,
    tokenizer: &Tokenizer,
    whole @ Prompt { ids: prompt, lead, ends: end_texts }: &Prompt,
    config: &GenerateConfig,
    mut on_text: impl FnMut(&str) -> Result<()>,
) -> Result<Generated> {
    config.validate()?;
    model.check_tokenizer(tokenizer)?;
    let mut prompt = prompt.clone();
    if prompt.is_empty() {
        prompt.extend(tokenizer.start_token());
    }
    ensure!(
        !prompt.is_empty(),
        Data,
        "the prompt is empty, and the model has no start token to begin with"
    );
    let ends = [model.stop_tokens(), &whole.end_tokens(tokenizer)?].concat();

    let mut rng = ChaCha8Rng::seed_from_u64(config.seed);
    let mut session = Session::new(model);
    let mut decoder = TextStream::after(tokenizer, &prompt)?;
    let (mut ids, mut text, mut shown) = (Vec::new(), String::new(), 0);
    let mut show = |settled: &str| match settled.get(shown..) {
        None | Some("") => Ok(()),
        Some(piece) => {
            shown = settled.len();
            on_text(piece)
        }
    };
    let stop = loop {
        if ids.len() == config.max_tokens {
            break Stop::MaxTokens;
        } else if session.is_full() {
            break Stop::ContextFull;
        }
        let logits = session
            .feed(ids.last().map_or(&prompt, std::slice::from_ref))
            .map_err(|fault| fault.at("the prompt"))?;
        let id = sample::next(logits, config, &mut rng)?;
        if ends.contains(&id) {
            break Stop::EndOfText;
        }
        ids.push(id);
        text += &decoder.push(id)?;
        match answer(&text, lead, end_texts) {
            (_, true) => break Stop::EndOfText,
            (so_far, false) => show(settled(so_far, end_texts))?,
        }
    };
    text += &decoder.flush()?;
    let (text, has_ended) = answer(&text, lead, end_texts);
    show(text)?;
    Ok(Generated { text: text.into(), ids, stop: if has_ended { Stop::EndOfText } else { stop } })
}

/// The text after `lead` and before the first of `ends`, and whether there is such an end.
fn answer<'a>(text: &'a str, lead: &str, ends: &[String]) -> (&'a str, bool) {
    let text = if lead.starts_with(text) { "" } else { text.strip_prefix(lead).unwrap_or(text) };
    match ends.iter().filter_map(|end| text.find(end)).min() {
        Some(end) => (&text[..end], true),
        None => (text, false),
    }
}

/// Without what later tokens may make into one of `ends`.
fn settled<'a>(text: &'a str, ends: &[String]) -> &'a str {
    let may_end = |&at: &usize| ends.iter().any(|end| end.starts_with(&text[at..]));
    &text[..text.char_indices().map(|(at, _)| at).find(may_end).unwrap_or(text.len())]
}
