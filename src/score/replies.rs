//! The replies in examples, each with the tokens that come before it.

use std::ops::Range;

use crate::data::Example;
use crate::error::Result;
use crate::generate::GenerateConfig;
use crate::prompt::{Prompt, PromptFormat, harmony};
use crate::{CausalLm, Tokenizer};

pub(super) struct Reply {
    pub text: String,
    pub line: Option<usize>,
    tokens: usize,
}

/// A conversation gives one for each learned reply, after the turns that the data has before it.
#[derive(Default)]
pub(crate) struct Replies {
    pub prompts: Vec<Prompt>,
    pub(super) replies: Vec<Reply>,
    /// Those that the maximum length has cut, and that no answer could therefore match.
    pub left_out: usize,
}

impl Replies {
    /// Running text has none.
    pub fn of<'a>(
        examples: impl IntoIterator<Item = &'a Example>,
        model: &CausalLm,
        tokenizer: &Tokenizer,
        format: &PromptFormat,
    ) -> Result<Self> {
        let (mut all, empty) = (Self::default(), format.tokenized(tokenizer, Vec::new())?);
        let end_tokens = [model.stop_tokens(), &empty.end_tokens(tokenizer)?].concat();
        for example in examples {
            let (ids, runs) = (example.ids(), learned(example));
            if runs.first().is_some_and(|run| run.start == 1)
                && example.provenance().is_none_or(|it| it.format.is_none())
            {
                continue;
            }
            let mut open = None;
            for (index, run) in runs.iter().enumerate() {
                // A part of a reply may be left unlearned, so only its end shows where it stops.
                let start = *open.get_or_insert(run.start);
                let end = run.clone().find(|&at| end_tokens.contains(&ids[at]));
                let (read, mut has_ended) = (&ids[..end.unwrap_or(run.end)], end.is_some());
                let text = if empty.has_channels {
                    let spelled = tokenizer.spell(&read[start..])?;
                    // The reply of an earlier turn ends as any message does.
                    has_ended |= spelled.ends_with(harmony::END);
                    harmony::shown(&spelled, true)
                } else {
                    text_after(read, start, tokenizer)?
                };
                let cut = empty.ends.iter().filter_map(|end| text.find(end)).min();
                has_ended |= cut.is_some();
                if !has_ended && index + 1 < runs.len() {
                    continue;
                } else if !has_ended && tokenizer.cuts() && ids.len() == tokenizer.limit() {
                    all.left_out += 1;
                } else {
                    let text = text[..cut.unwrap_or(text.len())].into();
                    all.replies.push(Reply { text, line: example.line(), tokens: run.end - start });
                    all.prompts.push(Prompt { ids: ids[..start].into(), ..empty.clone() });
                }
                open = None;
            }
        }
        Ok(all)
    }

    /// Keeps those at these places, in this order.
    pub fn pick(self, places: impl IntoIterator<Item = usize>) -> Self {
        let mut all = Vec::from_iter(self.prompts.into_iter().zip(self.replies).map(Some));
        let (prompts, replies) = places.into_iter().filter_map(|at| all[at].take()).unzip();
        Self { prompts, replies, left_out: self.left_out }
    }

    /// Unless `config` has a limit, an answer may be somewhat longer than the longest reply.
    pub fn limit(&self, config: &GenerateConfig) -> GenerateConfig {
        let longest = self.replies.iter().map(|reply| reply.tokens).max().unwrap_or(0);
        config.clone().or_max_tokens(longest + longest / 4 + 16)
    }
}

/// The places of the tokens that are learned.
fn learned(example: &Example) -> Vec<Range<usize>> {
    let places = Vec::from_iter(example.targets().map(|(at, _)| at + 1));
    places.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len()).collect()
}

/// Some tokenizers drop a leading space, so the text of `ids[start..]` is taken from that of all.
fn text_after(ids: &[u32], start: usize, tokenizer: &Tokenizer) -> Result<String> {
    let (before, whole) = (tokenizer.decode(&ids[..start])?, tokenizer.decode(ids)?);
    whole
        .strip_prefix(&before)
        .map_or_else(|| tokenizer.decode(&ids[start..]), |own| Ok(own.into()))
}
