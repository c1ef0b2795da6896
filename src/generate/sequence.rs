//! One prompt while it is answered.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::answer::{Answer, Generated, Stop};
use super::{GenerateConfig, sample};
use crate::error::{Result, ensure};
use crate::models::Past;
use crate::prompt::Prompt;
use crate::{CausalLm, Tokenizer};

/// The tokens that the model reads of a prompt. It is an error if it cannot.
pub(super) fn opening(
    model: &CausalLm,
    tokenizer: &Tokenizer,
    prompt: &Prompt,
) -> Result<Vec<u32>> {
    let mut ids = prompt.ids.clone();
    if ids.is_empty() {
        ids.extend(tokenizer.start_token());
    }
    ensure!(!ids.is_empty(), Data, "it is empty, and the model has no start token to begin with");
    model.check_ids(&ids).map(|()| ids)
}

pub(super) struct Sequence<'a> {
    /// The prompt's place among all, which chooses its random numbers.
    pub index: usize,
    pub past: Past,
    pub answer: Answer<'a>,
    /// The prompt's tokens, and from `start` on the answer's.
    ids: Vec<u32>,
    start: usize,
    end_tokens: Vec<u32>,
    /// The one of them that has come.
    end: Option<u32>,
    rng: ChaCha8Rng,
}

impl<'a> Sequence<'a> {
    pub fn new(
        model: &CausalLm,
        tokenizer: &'a Tokenizer,
        (index, prompt): (usize, &'a Prompt),
        config: &'a GenerateConfig,
        past: Past,
    ) -> Result<Self> {
        let ids = opening(model, tokenizer, prompt)?;
        let answer = Answer::new(tokenizer, &ids, prompt, &config.stop_strings)?;
        let end_tokens = [model.stop_tokens(), &prompt.end_tokens(tokenizer)?].concat();
        let mut rng = ChaCha8Rng::seed_from_u64(config.seed);
        rng.set_stream(config.first_stream + index as u64);
        Ok(Self { index, past, answer, start: ids.len(), ids, end_tokens, end: None, rng })
    }

    /// Its cache, and the tokens that are not in it yet.
    pub fn unread(&mut self) -> (&mut Past, &[u32]) {
        let first = if self.ids.len() == self.start { 0 } else { self.ids.len() - 1 };
        (&mut self.past, &self.ids[first..])
    }

    /// Chooses the next token, and says if the answer ends there.
    pub fn advance(&mut self, logits: Vec<f32>, config: &GenerateConfig) -> Result<Option<Stop>> {
        let id = sample::next(logits, &self.ids, config, &mut self.rng)?;
        if self.end_tokens.contains(&id) {
            self.end = Some(id);
            return Ok(Some(Stop::EndOfText));
        }
        self.ids.push(id);
        let is_long_enough = self.ids.len() - self.start == config.limit();
        Ok(self.answer.push(id)?.or(is_long_enough.then_some(Stop::MaxTokens)))
    }

    pub fn finish(mut self, stop: Stop) -> Result<Generated> {
        self.answer.finish((self.ids.split_off(self.start), self.end), stop)
    }
}
