//! Continues a prompt, one token at a time, with a cache of keys and values.

mod sample;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::checkpoint::TextStream;
use crate::error::{Result, ensure};
use crate::models::Session;
use crate::prompt::{Prompt, PromptFormat};
use crate::{CausalLm, Tokenizer};

/// How much to generate, and how to choose each token.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct GenerateConfig {
    max_tokens: usize,
    temperature: f64,
    top_k: usize,
    top_p: f64,
    seed: u64,
}

impl Default for GenerateConfig {
    fn default() -> Self {
        Self { max_tokens: 128, temperature: 0.0, top_k: 0, top_p: 1.0, seed: 0 }
    }
}

impl GenerateConfig {
    /// Up to 128 tokens, each the most likely one.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most tokens to add.
    pub fn max_tokens(mut self, tokens: usize) -> Self {
        self.max_tokens = tokens;
        self
    }

    /// Above 0, samples from the logits divided by this. 0 takes the most likely token.
    pub fn temperature(mut self, temperature: f64) -> Self {
        self.temperature = temperature;
        self
    }

    /// Samples only among this many most likely tokens. 0, the default, means all.
    pub fn top_k(mut self, tokens: usize) -> Self {
        self.top_k = tokens;
        self
    }

    /// Samples only among the fewest tokens that together have this probability, by default 1.
    pub fn top_p(mut self, probability: f64) -> Self {
        self.top_p = probability;
        self
    }

    /// Seeds the sampling, by default with 0.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    fn validate(&self) -> Result<()> {
        let Self { temperature, top_k, top_p, .. } = *self;
        ensure!(
            temperature >= 0.0 && temperature.is_finite(),
            Config,
            "the temperature must be 0 or more, not {temperature}"
        );
        ensure!(
            top_p > 0.0 && top_p <= 1.0,
            Config,
            "top-p must be above 0 and at most 1, not {top_p}"
        );
        ensure!(
            temperature > 0.0 || (top_k == 0 && top_p == 1.0),
            Config,
            "top-k and top-p shape sampling, so they need a temperature above 0"
        );
        Ok(())
    }
}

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
