//! Which examples of a supervised batch go through the model together, so that a beginning that
//! they share, such as a system prompt, is computed once.

use std::ops::Range;

use super::causal_lm::{CausalLm, scored_len};
use crate::data::Example;
use crate::error::Result;
use crate::nn::{Pass, for_each_weight};

/// Attention holds a copy of a shared token for a moment, so so many count as one token. Sharing
/// fewer than one token in so many would not pay for these copies.
const SHARED_PER_TOKEN: usize = 16;

/// The length of the beginning that both have.
pub(super) fn common_len(one: &[u32], other: &[u32]) -> usize {
    one.iter().zip(other).take_while(|(a, b)| a == b).count()
}

/// Parts that each take the memory of at most `most` tokens, and how many tokens they save in all.
fn parts(batch: &[&Example], most: usize) -> (Vec<Range<usize>>, usize) {
    let (mut parts, mut tokens, mut saved) = (Vec::<Range<usize>>::new(), 0, 0);
    for (at, example) in batch.iter().enumerate() {
        // A supervised token goes through the head for each example, so it saves little.
        let context = &example.ids()[..example.targets().next().map_or(0, |(at, _)| at)];
        let common = |other: &&Example| common_len(context, &other.ids()[..scored_len(other)]);
        let earlier = &batch[parts.last().cloned().unwrap_or_default()];
        let (shared, len) = (earlier.iter().map(common).max().unwrap_or(0), scored_len(example));
        let own = len - shared + shared / SHARED_PER_TOKEN;
        match parts.last_mut().filter(|_| tokens + own <= most) {
            Some(part) => (part.end, tokens, saved) = (at + 1, tokens + own, saved + shared),
            None => {
                parts.push(at..at + 1);
                tokens = len;
            }
        }
    }
    (parts, saved)
}

impl CausalLm {
    /// The batch in parts of at most `most` rows, if sharing is possible and worth it.
    pub(super) fn shared_parts(
        &self,
        batch: &[&Example],
        most: usize,
        pass: &Pass,
    ) -> Result<Option<Vec<Range<usize>>>> {
        let (parts, saved) = parts(batch, most);
        let tokens: usize = batch.iter().map(|example| scored_len(example)).sum();
        if SHARED_PER_TOKEN * saved <= tokens || pass.probe().is_some() || !self.turns_alike(batch)
        {
            return Ok(None);
        }
        Ok((!pass.is_in_step() || !self.has_dropout()?).then_some(parts))
    }

    /// RoPE that depends on a sequence's length turns the same beginning in several ways.
    pub(super) fn turns_alike(&self, examples: &[&Example]) -> bool {
        let longest = examples.iter().map(|example| example.ids().len()).max().unwrap_or(0);
        let mut ropes = self.body.blocks.iter().filter_map(|it| it.spec.attention()?.rope.as_ref());
        ropes.all(|rope| rope.stretched(longest).is_none())
    }

    /// Each example then draws its own masks for the shared tokens.
    fn has_dropout(&self) -> Result<bool> {
        let mut largest = self.body.embeddings.spec.dropout;
        for spec in self.body.blocks.iter().map(|block| &block.spec) {
            let own = spec.attention().map(|it| it.dropout.max(it.output_dropout.unwrap_or(0.0)));
            largest = largest.max(spec.branches.dropout).max(own.unwrap_or(0.0));
        }
        for_each_weight(self, |_, weight| {
            let lora = weight.active().and_then(|adapter| adapter.lora.as_ref());
            largest = largest.max(lora.map_or(0.0, |lora| lora.settings.dropout));
            Ok(())
        })?;
        Ok(largest > 0.0)
    }
}

#[test]
fn a_part_takes_as_many_examples_as_their_own_tokens_allow() {
    let example = |prompt: u32, own: u32| {
        let ids = Vec::from_iter([prompt; 320].into_iter().chain([own; 41]));
        let labels = Vec::from_iter((0..361).map(|at| if at > 320 { own.into() } else { -100 }));
        Example::with_labels(ids, &labels).unwrap()
    };
    // The first takes 360 rows, and each further one 40, and 20 for its shared tokens.
    let same = Vec::from_iter((1..=9).map(|own| example(0, own)));
    assert_eq!(parts(&Vec::from_iter(&same), 768), (vec![0..7, 7..9], 7 * 320));
    let mixed = Vec::from_iter((2..6).map(|own| example(own % 2, own)));
    assert_eq!(parts(&Vec::from_iter(&mixed), 780), (vec![0..3, 3..4], 320));
}
