//! The settings of generation.

use crate::CausalLm;
use crate::error::{Result, ensure};
use crate::models::Session;

/// How much to generate, and how to choose each token.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct GenerateConfig {
    max_tokens: Option<usize>,
    pub(super) temperature: f64,
    pub(super) top_k: usize,
    pub(super) top_p: f64,
    pub(super) min_p: f64,
    pub(super) repetition_penalty: f64,
    pub(super) stop_strings: Vec<String>,
    pub(super) seed: u64,
    /// The first prompt's stream of random numbers. The others take those after it.
    pub(super) first_stream: u64,
    pub(super) batch_size: Option<usize>,
    /// Unless a batch size is given, no prompt joins if the caches would then take more than this.
    pub(super) cache_bytes: usize,
}

impl Default for GenerateConfig {
    fn default() -> Self {
        Self {
            max_tokens: None,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            stop_strings: Vec::new(),
            seed: 0,
            first_stream: 0,
            batch_size: None,
            cache_bytes: 2 << 30,
        }
    }
}

impl GenerateConfig {
    /// Up to 128 tokens, each the most likely one.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most tokens to add.
    pub fn max_tokens(self, tokens: usize) -> Self {
        Self { max_tokens: Some(tokens), ..self }
    }

    /// The same, unless a limit has been given.
    pub(crate) fn or_max_tokens(self, tokens: usize) -> Self {
        Self { max_tokens: self.max_tokens.or(Some(tokens)), ..self }
    }

    pub(crate) fn limit(&self) -> usize {
        self.max_tokens.unwrap_or(128)
    }

    /// Above 0, samples from the logits divided by this. 0 takes the most likely token.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
    }

    /// Samples only among this many most likely tokens. 0, the default, means all.
    pub fn top_k(self, tokens: usize) -> Self {
        Self { top_k: tokens, ..self }
    }

    /// Samples only among the fewest tokens that together have this probability, by default 1.
    pub fn top_p(self, probability: f64) -> Self {
        Self { top_p: probability, ..self }
    }

    /// Samples only among the tokens that have at least this share of the largest probability, by
    /// default 0.
    pub fn min_p(self, share: f64) -> Self {
        Self { min_p: share, ..self }
    }

    /// Above 1, the default, makes the tokens of the prompt and of the answer so far less likely. As
    /// in transformers, a positive logit is divided by it and a negative one multiplied.
    pub fn repetition_penalty(self, penalty: f64) -> Self {
        Self { repetition_penalty: penalty, ..self }
    }

    /// Ends an answer before the first of these texts that it holds.
    pub fn stop_strings(self, texts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { stop_strings: texts.into_iter().map(Into::into).collect(), ..self }
    }

    /// How many prompts a [`Batch`](super::Batch) answers at once. By default that is 24 on the CPU
    /// and 64 on a GPU, or as many as keep their caches within 2 GiB.
    pub fn batch_size(self, prompts: usize) -> Self {
        Self { batch_size: Some(prompts), ..self }
    }

    /// Answers fewer prompts at once, if their caches would take more than this.
    pub(crate) fn within(self, bytes: usize) -> Self {
        Self { cache_bytes: self.cache_bytes.min(bytes), ..self }
    }

    /// Seeds the sampling, by default with 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// For prompts that come after so many others, which are answered elsewhere.
    pub(crate) fn after(self, prompts: usize) -> Self {
        Self { first_stream: prompts as u64, ..self }
    }

    /// The most that the caches take, for prompts of up to `longest` tokens.
    pub(crate) fn cache_bytes(&self, model: &CausalLm, prompts: usize, longest: usize) -> usize {
        let session = Session::new(model);
        let tokens = longest.saturating_add(self.limit()).min(model.max_len().unwrap_or(1 << 20));
        let one = session.bytes(tokens);
        (one * prompts.min(session.batch_size())).min(self.cache_bytes).max(one)
    }

    /// Refuses values that make no sense. Generation does that too, but needs a model first.
    pub fn validate(&self) -> Result<()> {
        let Self { temperature, top_k, top_p, min_p, repetition_penalty: penalty, .. } = *self;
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
        ensure!((0.0..=1.0).contains(&min_p), Config, "min-p must be from 0 to 1, not {min_p}");
        ensure!(
            temperature > 0.0 || (top_k == 0 && top_p == 1.0 && min_p == 0.0),
            Config,
            "top-k, top-p and min-p shape sampling, so they need a temperature above 0"
        );
        ensure!(
            (1e-6..=1e6).contains(&penalty),
            Config,
            "the repetition penalty must be a number such as 1.1, from 1e-6 to 1e6, not {penalty}"
        );
        ensure!(!self.stop_strings.iter().any(String::is_empty), Config, "a stop string is empty");
        ensure!(self.batch_size != Some(0), Config, "the batch size must be at least 1");
        Ok(())
    }
}
