//! Tokenized data: what came of reading it, splitting it, and mixing it.

use std::ops::Deref;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::Example;
use super::files::Remarks;
use crate::error::{Result, ensure};
use crate::kernels::random::{derive, key_of};
use crate::prompt::PromptFormat;

/// A mixture may repeat an example this often.
const MAX_REPEATS: f64 = 1000.0;

/// A tokenized [`Dataset`](super::Dataset), or tokenized [`Texts`](super::Texts). It dereferences
/// to a slice.
#[derive(Clone, Debug)]
pub struct Examples<E = Example> {
    pub(super) examples: Vec<E>,
    pub(super) form: String,
    pub(super) format: Option<PromptFormat>,
    pub(super) truncated: usize,
    pub(super) dropped: usize,
    pub(super) remarks: Remarks,
}

impl<E> Examples<E> {
    pub(super) fn new(examples: Vec<E>, form: String) -> Self {
        Self { examples, form, format: None, truncated: 0, dropped: 0, remarks: Remarks::default() }
    }

    /// The form that was recognized, in words.
    pub fn form(&self) -> &str {
        &self.form
    }

    /// How the prompts were worded, if there were any. [Save it](crate::adapter::SaveOptions::prompt_format)
    /// with the adapter, to word later prompts alike.
    pub fn prompt_format(&self) -> Option<&PromptFormat> {
        self.format.as_ref()
    }

    /// How many of the rows were cut to the [maximum length](crate::Tokenizer::with_max_length).
    pub fn truncated(&self) -> usize {
        self.truncated
    }

    /// How many rows were left out because they had no supervised token, at least after the cut.
    pub fn dropped(&self) -> usize {
        self.dropped
    }

    /// How many [bad rows](super::ReadOptions::skip_bad_rows) were left out.
    pub fn skipped(&self) -> usize {
        self.remarks.skipped
    }

    /// What was odd about the data without being an error. Show these to the user.
    pub fn warnings(&self) -> &[String] {
        &self.remarks.warnings
    }

    /// Takes out `count` examples, chosen by `seed`, to evaluate on. Both parts keep their order.
    pub fn hold_out(&mut self, count: usize, seed: u64) -> Result<Self> {
        ensure!(
            count < self.len(),
            Config,
            "holding out {count} of {} examples would leave none to train on",
            self.len()
        );
        let mut chosen = choose(self.len(), count, derive(seed, key_of("split"))).into_iter();
        let taken = self.examples.extract_if(.., |_| chosen.next() == Some(true)).collect();
        Ok(Self { format: self.format.clone(), ..Self::new(taken, self.form.clone()) })
    }

    /// Joins the parts so that each gives its weight's share of the examples. None is left out, so
    /// the parts that are small for their weights repeat, the last time as far as `seed` chooses.
    /// With their lengths for weights, each example appears once.
    pub fn mix(parts: impl IntoIterator<Item = (Self, f64)>, seed: u64) -> Result<Self>
    where
        E: Clone,
    {
        let parts: Vec<_> = parts.into_iter().filter(|(part, _)| !part.is_empty()).collect();
        ensure!(!parts.is_empty(), Data, "there are no examples to mix");
        for (_, weight) in &parts {
            ensure!(
                *weight > 0.0 && weight.is_finite(),
                Config,
                "a weight must be above 0, not {weight}"
            );
        }
        let scale =
            parts.iter().map(|(part, weight)| part.len() as f64 / weight).fold(0.0, f64::max);
        let mut mixed = Self::new(Vec::new(), String::new());
        for (index, (mut part, weight)) in (0..).zip(parts) {
            let (len, wanted) = (part.len(), (scale * weight).round());
            ensure!(
                wanted <= MAX_REPEATS * len as f64,
                Config,
                "these weights would repeat each example of part {} more than {MAX_REPEATS} times",
                index + 1
            );
            let wanted = len.max(wanted as usize);
            (1..wanted / len).for_each(|_| part.examples.extend_from_within(..len));
            let chosen = choose(len, wanted % len, derive(derive(seed, key_of("mix")), index));
            (0..len).filter(|&at| chosen[at]).for_each(|at| part.examples.push(part[at].clone()));
            if index == 0 {
                mixed = part;
                continue;
            }
            mixed.examples.append(&mut part.examples);
            if !mixed.form.contains(&part.form) {
                mixed.form += &format!("; {}", part.form);
            }
            mixed.format = mixed.format.or(part.format);
            mixed.truncated += part.truncated;
            mixed.dropped += part.dropped;
            mixed.remarks.skipped += part.remarks.skipped;
            mixed.remarks.warnings.extend(part.remarks.warnings);
        }
        Ok(mixed)
    }
}

/// Marks `count` of `len` places.
fn choose(len: usize, count: usize, key: u64) -> Vec<bool> {
    let mut chosen = vec![false; len];
    let indices = rand::seq::index::sample(&mut ChaCha8Rng::seed_from_u64(key), len, count);
    indices.into_iter().for_each(|at| chosen[at] = true);
    chosen
}

impl<E> Deref for Examples<E> {
    type Target = [E];

    fn deref(&self) -> &[E] {
        &self.examples
    }
}

impl<E> IntoIterator for Examples<E> {
    type Item = E;
    type IntoIter = std::vec::IntoIter<E>;

    fn into_iter(self) -> Self::IntoIter {
        self.examples.into_iter()
    }
}

impl<'a, E> IntoIterator for &'a Examples<E> {
    type Item = &'a E;
    type IntoIter = std::slice::Iter<'a, E>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}
