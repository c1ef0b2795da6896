//! One sequence of token ids, and which of them are learned.

use std::fmt;
use std::sync::{Arc, OnceLock};

use crate::error::{Error, Result, ensure, error};
use crate::prompt::PromptFormat;

/// Token ids with their labels. The model reads the tokens before a position and learns to
/// predict that position's label, so the first label is never used.
///
/// A clone shares the tokens.
#[derive(Clone)]
pub struct Example {
    /// Holds many examples, since an allocation for each would outweigh short ones.
    store: Arc<Store>,
    start: u32,
    len: u32,
    /// How many values follow the ids: the positions at which learning the ids themselves starts
    /// and stops in turn, or else [`NO_LABEL`] and a label for each later id.
    extra: u32,
    /// The line of the file that it came from, or 0.
    line: u32,
}

struct Store {
    values: Vec<u32>,
    /// It is set once the whole file has been read.
    provenance: Option<Arc<OnceLock<Provenance>>>,
}

/// How examples were worded, which the adapter that learns them has to know.
#[derive(Debug, Default)]
pub(crate) struct Provenance {
    pub format: Option<PromptFormat>,
    /// The special tokens that a chat template may have put into them.
    pub template_tokens: Vec<u32>,
    /// Those of them that the model's own files show to be new to it.
    pub foreign_tokens: Vec<u32>,
}

const NO_LABEL: u32 = u32::MAX;

impl Example {
    /// The label of a position that is left out of the loss, as in transformers.
    pub const UNSUPERVISED: i64 = -100;

    /// An example in which every token is learned.
    pub fn new(ids: Vec<u32>) -> Self {
        Self::learning(ids, |_| true)
    }

    /// An example with one label per id, not shifted: a token id, or [`UNSUPERVISED`](Self::UNSUPERVISED).
    pub fn with_labels(ids: Vec<u32>, labels: &[i64]) -> Result<Self> {
        ensure!(
            ids.len() == labels.len(),
            Data,
            "there are {} `input_ids` but {} `labels`",
            ids.len(),
            labels.len()
        );
        let labels = labels.iter().map(|&label| match u32::try_from(label) {
            Ok(id) if id != NO_LABEL => Ok(id),
            _ if label == Self::UNSUPERVISED => Ok(NO_LABEL),
            _ => Err(error!(Data, "{label} in `labels` is neither a token id nor -100")),
        });
        let labels: Vec<_> = labels.collect::<Result<_>>()?;
        Ok(Self::labelled(ids, |_, at| Some(labels[at]).filter(|&label| label != NO_LABEL)))
    }

    /// An example in which the `completion` is learned, and the `prompt` only read.
    pub fn completion(prompt: &[u32], completion: &[u32]) -> Self {
        Self::learning([prompt, completion].concat(), |at| at >= prompt.len())
    }

    /// The tokens before the first that is learned.
    pub(crate) fn prompt(&self) -> &[u32] {
        &self.ids()[..self.targets().next().map_or(self.len as usize, |(at, _)| at + 1)]
    }

    /// What follows its prompt, after another `prompt`, and within `limit` tokens.
    pub(crate) fn after(&self, prompt: &[u32], limit: usize) -> Self {
        let own = self.prompt().len();
        let mut ids = [prompt, &self.ids()[own..]].concat();
        ids.truncate(limit);
        Self::labelled(ids, |_, at| self.label(own + at.checked_sub(prompt.len())?))
    }

    /// It also learns all that follows its last learned token.
    pub(super) fn to_the_end(&self) -> Self {
        let last = self.targets().last().map_or(usize::MAX, |(at, _)| at + 1);
        Self::labelled(self.ids().into(), |id, at| self.label(at).or((at > last).then_some(id)))
    }

    /// Learns the ids at the positions that `is_learned` picks.
    pub(super) fn learning(ids: Vec<u32>, is_learned: impl Fn(usize) -> bool) -> Self {
        Self::labelled(ids, |id, at| is_learned(at).then_some(id))
    }

    fn labelled(mut values: Vec<u32>, label: impl Fn(u32, usize) -> Option<u32>) -> Self {
        let len = values.len();
        let label = |at: usize| label(values[at], at).filter(|_| at > 0);
        let extra: Vec<_> = if (1..len).all(|at| label(at).is_none_or(|id| id == values[at])) {
            let switches = (1..len).filter(|&at| label(at).is_some() != label(at - 1).is_some());
            switches.map(|at| at as u32).collect()
        } else {
            (0..len).map(|at| label(at).unwrap_or(NO_LABEL)).collect()
        };
        values.extend(&extra);
        let store = Arc::new(Store { values, provenance: None });
        Self { store, start: 0, len: len as u32, extra: extra.len() as u32, line: 0 }
    }

    /// The same examples in one allocation.
    pub(super) fn packed(
        examples: Vec<Self>,
        provenance: Option<Arc<OnceLock<Provenance>>>,
    ) -> impl Iterator<Item = Self> {
        let values = examples.iter().map(Self::values).collect::<Vec<_>>().concat();
        let store = Arc::new(Store { values, provenance });
        examples.into_iter().scan(0, move |end, example| {
            let start = std::mem::replace(end, *end + example.len + example.extra);
            Some(Self { store: store.clone(), start, ..example })
        })
    }

    /// The ids and what is learned of them, in one form for equal examples.
    pub(crate) fn values(&self) -> &[u32] {
        &self.store.values[self.start as usize..][..self.len as usize + self.extra as usize]
    }

    pub(crate) fn provenance(&self) -> Option<&Provenance> {
        self.store.provenance.as_ref()?.get()
    }

    /// The token ids.
    pub fn ids(&self) -> &[u32] {
        &self.values()[..self.len as usize]
    }

    /// The line of the file that it came from.
    pub fn line(&self) -> Option<usize> {
        (self.line > 0).then_some(self.line as usize)
    }

    fn label(&self, at: usize) -> Option<u32> {
        let (ids, extra) = self.values().split_at(self.len as usize);
        match extra {
            [NO_LABEL, ..] => Some(extra[at]).filter(|&label| label != NO_LABEL),
            switches => (switches.partition_point(|&switch| switch as usize <= at) % 2 == 1)
                .then(|| ids[at]),
        }
    }

    /// What is learned: each position whose output is scored, with the token that should follow.
    pub fn targets(&self) -> impl Iterator<Item = (usize, u32)> {
        (1..self.len as usize).filter_map(|at| Some((at - 1, self.label(at)?)))
    }

    /// Whether there is anything to learn from it.
    pub(crate) fn is_supervised(&self) -> bool {
        self.extra > 0
    }

    /// Keeps the first `len` tokens, and notes where the example came from.
    pub(super) fn cut(self, len: usize, line: usize) -> Self {
        let cut = match self.ids().get(..len) {
            Some(ids) => Self::labelled(ids.into(), |_, at| self.label(at)),
            None => self,
        };
        Self { line: line.try_into().unwrap_or(0), ..cut }
    }

    /// Adds the example's line to an error about it.
    pub(crate) fn locate(&self, fault: Error) -> Error {
        if self.line == 0 { fault } else { fault.at(format_args!("line {}", self.line)) }
    }
}

impl PartialEq for Example {
    fn eq(&self, other: &Self) -> bool {
        (self.len, self.line, self.values()) == (other.len, other.line, other.values())
    }
}

impl fmt::Debug for Example {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let targets: Vec<_> = self.targets().collect();
        f.debug_struct("Example").field("ids", &self.ids()).field("targets", &targets).finish()
    }
}
