//! Giving each word a tag, by the cross-entropy at its first token.

use std::collections::BTreeMap;

use candle_core::Tensor;

use super::checksum::checksum;
use crate::Tagger;
use crate::data::{ProblemType, TaggedText, Target, chunks};
use crate::engine::kernels::random::{derive, key_of};
use crate::engine::kernels::vector;
use crate::error::{Result, ensure};
use crate::nn::Pass;
use crate::score::{Breakdown, Decision};
use crate::train::{Loss, Model};

impl Tagger {
    /// By entities, of which one is right if its words and its kind are. `outcomes` have each unit's
    /// output and probability.
    pub(crate) fn breakdown(&self, data: &[TaggedText], outcomes: &[Vec<f32>]) -> Breakdown {
        let labels = self.labels();
        let mut kinds =
            Vec::from_iter(labels.iter().flat_map(|tag| chunks([&**tag])).map(|it| it.0));
        kinds.sort_unstable();
        kinds.dedup();
        let (class, mut decisions) = (|kind| kinds.binary_search(&kind).ok(), Vec::new());
        for (text, outcome) in data.iter().zip(outcomes) {
            let (guesses, mut own) = (outcome.as_chunks::<2>().0, BTreeMap::new());
            for (kind, words) in chunks(text.tags().map(|(_, tag)| tag)) {
                own.insert((words.start, words.end), Decision { truth: class(kind), guess: None });
            }
            let tags = guesses
                .iter()
                .map(|[output, _]| labels.get(*output as usize).map_or("O", |tag| tag));
            for (kind, words) in chunks(tags) {
                let chance =
                    guesses[words.clone()].iter().map(|it| it[1]).sum::<f32>() / words.len() as f32;
                let decision = own
                    .entry((words.start, words.end))
                    .or_insert(Decision { truth: None, guess: None });
                decision.guess = class(kind).map(|class| (class, chance));
            }
            decisions.extend(own.into_values());
        }
        Breakdown::new(&kinds, &decisions, 0.0)
    }
}

impl Model for Tagger {
    type Example = TaggedText;

    fn loss(&self, batch: &[&TaggedText], pass: &Pass) -> Result<Loss> {
        let classes =
            batch.iter().map(|text| text.classes(self.labels())).collect::<Result<Vec<_>>>()?;
        let count = classes.iter().flatten().flatten().count();
        if pass.is_training() && count > 0 {
            return Ok(Loss::new(self.cross_entropy(batch, &classes, pass)?, count));
        }
        let (mut sum, mut correct, mut outcomes) = (0.0, 0, Vec::new());
        for ((text, classes), logits) in
            batch.iter().zip(classes).zip(self.word_logits(batch, pass)?)
        {
            // A unit without a token gets no output.
            let guesses = text
                .guesses(&logits)
                .into_iter()
                .map(|it| it.unwrap_or((self.labels().len(), 0.0)));
            outcomes.push(guesses.flat_map(|(output, chance)| [output as f32, chance]).collect());
            for (class, mut row) in
                classes.into_iter().zip(logits).filter_map(|(it, row)| Some((it?, row)))
            {
                correct += usize::from(vector::argmax(&row) == class);
                sum += ProblemType::SingleLabel.loss(&mut row, &Target::Class(class), &[]);
            }
        }
        let sum = Tensor::new(sum as f32, self.backend().device())?;
        Ok(Loss::new(sum, count).with_correct(correct).with_outcomes(outcomes))
    }

    fn summarize(&self, data: &[TaggedText], outcomes: &[Vec<f32>]) -> Result<Vec<(String, f64)>> {
        let all = self.breakdown(data, outcomes).overall;
        let named = [("f1", all.f1), ("precision", all.precision), ("recall", all.recall)];
        Ok(named.map(|(name, value)| (name.into(), value)).into())
    }

    fn check(&self, text: &TaggedText) -> Result<()> {
        ensure!(!text.words.is_empty(), Data, "the text has no words");
        self.check_text(text).and_then(|()| text.classes(self.labels()).map(drop))
    }

    fn checksum(&self, text: &TaggedText) -> u64 {
        let key = text.tags().fold(0, |key, (_, tag)| derive(key, key_of(tag)));
        text.windows().iter().fold(key, |key, ids| checksum(key, ids))
    }

    fn tokens(&self, text: &TaggedText) -> usize {
        text.windows().iter().map(Vec::len).sum()
    }

    fn outputs(&self, batch: &[&TaggedText], pass: &Pass) -> Result<Tensor> {
        self.logits(batch, pass)
    }
}
