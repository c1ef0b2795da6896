//! Tokenized data: what came of reading it, splitting it, and mixing it.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Deref;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::Example;
use super::files::Remarks;
use crate::engine::kernels::random::{derive, key_of};
use crate::error::{Result, ensure};
use crate::prompt::PromptFormat;

/// A mixture may repeat an example this often.
const MAX_REPEATS: f64 = 1000.0;

/// A tokenized [`Dataset`](super::Dataset), or tokenized [`Texts`](super::Texts). It dereferences
/// to a slice.
#[derive(Clone, Debug)]
pub struct Examples<E = Example> {
    pub(super) examples: Vec<E>,
    /// For each example, a [key](row_key) that the copies of its row share.
    pub(super) keys: Vec<u64>,
    pub(super) form: String,
    pub(super) format: Option<PromptFormat>,
    pub(super) truncated: usize,
    pub(super) dropped: usize,
    pub(super) remarks: Remarks,
}

impl<E> Examples<E> {
    pub(super) fn new(examples: Vec<E>, keys: Vec<u64>, form: String) -> Self {
        Self {
            examples,
            keys,
            form,
            format: None,
            truncated: 0,
            dropped: 0,
            remarks: Remarks::default(),
        }
    }

    /// With the examples that `make` gives for these. Those of one `prompt` count as copies of a row.
    pub(super) fn remade<T>(
        self,
        make: impl FnOnce(Vec<E>) -> Vec<T>,
        prompt: impl Fn(&T) -> &[u32],
    ) -> Examples<T> {
        let Self { examples, form, format, truncated, dropped, remarks, .. } = self;
        let examples = make(examples);
        let keys = examples.iter().map(|example| row_key([prompt(example)])).collect();
        Examples { examples, keys, form, format, truncated, dropped, remarks }
    }

    /// The form that was recognized, in words.
    pub fn form(&self) -> &str {
        &self.form
    }

    /// How the prompts were worded, if there were any. An adapter that is trained on these examples
    /// is saved with it, so that later prompts are worded alike.
    pub fn prompt_format(&self) -> Option<&PromptFormat> {
        self.format.as_ref()
    }

    /// How many of the rows were cut to the [maximum length](crate::Tokenizer::with_max_length).
    pub fn truncated(&self) -> usize {
        self.truncated
    }

    /// How many rows were left out because they had nothing to learn, were marked as not to be
    /// learned, or did not fit the model's context.
    pub fn dropped(&self) -> usize {
        self.dropped
    }

    /// How many [bad rows](super::ReadOptions::skip_bad_rows) were left out.
    pub fn skipped(&self) -> usize {
        self.remarks.skipped
    }

    /// The columns that were not read.
    pub fn unused_columns(&self) -> &[String] {
        &self.remarks.unused
    }

    /// For each of the file's rows that was blank or skipped: how many rows were read before it, and
    /// its line.
    pub fn rows_left_out(&self) -> &[(usize, usize)] {
        &self.remarks.left_out
    }

    /// What was odd about the data without being an error. Show these to the user.
    pub fn warnings(&self) -> &[String] {
        &self.remarks.warnings
    }

    /// The number of distinct rows, counted up to `most`.
    pub(crate) fn rows(&self, most: usize) -> usize {
        let mut seen = HashSet::new();
        self.keys.iter().filter(|&&key| seen.insert(key)).take(most).count()
    }

    /// Takes out `count` examples, chosen by `seed`, to evaluate on. Both parts keep their order.
    ///
    /// Copies of a row stay together, and so do the examples of one conversation. Where that leaves
    /// no way to take exactly `count`, the number is near it.
    pub fn hold_out(&mut self, count: usize, seed: u64) -> Result<Self> {
        ensure!(
            count < self.len(),
            Config,
            "holding out {count} of {} examples would leave none to train on",
            self.len()
        );
        let (key, mut sizes) = (derive(seed, key_of("split")), HashMap::<u64, usize>::new());
        self.keys.iter().for_each(|&row| *sizes.entry(row).or_default() += 1);
        if sizes.len() == self.len() {
            return Ok(self.take(choose(self.len(), count, key)));
        }
        ensure!(
            sizes.len() > 1 || count == 0,
            Config,
            "all the examples are copies of one row, so none can be held out"
        );
        let mut rows: Vec<_> = self.keys.iter().filter_map(|row| sizes.remove_entry(row)).collect();
        rows.shuffle(&mut ChaCha8Rng::seed_from_u64(key));
        let mut wanted = count;
        let fits = |(_, size): &&(u64, usize)| {
            wanted.checked_sub(*size).map(|rest| wanted = rest).is_some()
        };
        let mut chosen: HashSet<_> = rows.iter().filter(fits).map(|&(row, _)| row).collect();
        if chosen.is_empty() && count > 0 {
            chosen.extend(rows.iter().min_by_key(|(_, size)| size).map(|&(row, _)| row));
        }
        Ok(self.take(self.keys.iter().map(|row| chosen.contains(row)).collect()))
    }

    /// Makes [`hold_out`](Self::hold_out) take each example for a row of its own, as the runs of
    /// version 1 did.
    pub fn forget_copies(&mut self) {
        self.keys = (0..self.len() as u64).collect();
    }

    /// Takes out the copies of rows that `other` has, such as what was held out of another file.
    pub fn take_copies_of(&mut self, other: &Self) -> Self {
        let rows: HashSet<_> = other.keys.iter().collect();
        self.take(self.keys.iter().map(|row| rows.contains(row)).collect())
    }

    fn take(&mut self, chosen: Vec<bool>) -> Self {
        fn extract<T>(items: &mut Vec<T>, chosen: &[bool]) -> Vec<T> {
            let mut chosen = chosen.iter();
            items.extract_if(.., |_| chosen.next() == Some(&true)).collect()
        }
        let (examples, keys) =
            (extract(&mut self.examples, &chosen), extract(&mut self.keys, &chosen));
        Self { format: self.format.clone(), ..Self::new(examples, keys, self.form.clone()) }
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
        let mut mixed = Self::new(Vec::new(), Vec::new(), String::new());
        for (index, (mut part, weight)) in (0..).zip(parts) {
            let (len, wanted) = (part.len(), (scale * weight).round());
            ensure!(
                wanted <= MAX_REPEATS * len as f64,
                Config,
                "these weights would repeat each example of part {} more than {MAX_REPEATS} times",
                index + 1
            );
            let wanted = len.max(wanted as usize);
            let chosen = choose(len, wanted % len, derive(derive(seed, key_of("mix")), index));
            for at in
                (1..wanted / len).flat_map(|_| 0..len).chain((0..len).filter(|&at| chosen[at]))
            {
                part.examples.push(part[at].clone());
                part.keys.push(part.keys[at]);
            }
            if index == 0 {
                mixed = part;
                continue;
            }
            mixed.examples.append(&mut part.examples);
            mixed.keys.append(&mut part.keys);
            if !mixed.form.contains(&part.form) {
                mixed.form += &format!("; {}", part.form);
            }
            mixed.format = PromptFormat::shared(mixed.format.iter().chain(&part.format));
            mixed.truncated += part.truncated;
            mixed.dropped += part.dropped;
            mixed.remarks.skipped += part.remarks.skipped;
            mixed.remarks.warnings.extend(part.remarks.warnings);
            let known: HashSet<_> = mixed.remarks.unused.iter().cloned().collect();
            mixed
                .remarks
                .unused
                .extend(part.remarks.unused.into_iter().filter(|name| !known.contains(name)));
        }
        Ok(mixed)
    }
}

/// The same for rows whose examples have the same tokens.
pub(super) fn row_key<'a>(ids: impl IntoIterator<Item = &'a [u32]>) -> u64 {
    let mut hasher = DefaultHasher::new();
    ids.into_iter().for_each(|ids| ids.hash(&mut hasher));
    hasher.finish()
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
