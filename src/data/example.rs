//! One sequence of token ids, and which of them are learned.

use crate::error::{Error, Result, ensure, error};

/// Token ids with their labels. The model reads the tokens before a position and learns to
/// predict that position's label, so the first label is never used.
#[derive(Clone, Debug, PartialEq)]
pub struct Example {
    ids: Box<[u32]>,
    labels: Labels,
    /// The line of the file that it came from, or 0.
    line: u32,
}

#[derive(Clone, Debug, PartialEq)]
enum Labels {
    /// The ids themselves, from this position on.
    From(usize),
    /// One per id, with [`NO_LABEL`] where there is none.
    Given(Box<[u32]>),
}

const NO_LABEL: u32 = u32::MAX;

impl Example {
    /// The label of a position that is left out of the loss, as in transformers.
    pub const UNSUPERVISED: i64 = -100;

    /// An example in which every token is learned.
    pub fn new(ids: Vec<u32>) -> Self {
        Self::from_position(ids, 0)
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
        Ok(Self { ids: ids.into(), labels: Labels::Given(labels.collect::<Result<_>>()?), line: 0 })
    }

    pub(super) fn from_position(ids: Vec<u32>, first_learned: usize) -> Self {
        Self { ids: ids.into(), labels: Labels::From(first_learned), line: 0 }
    }

    /// The token ids.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// What is learned: each position whose output is scored, with the token that should follow.
    pub fn targets(&self) -> impl Iterator<Item = (usize, u32)> {
        let (labels, first) = match &self.labels {
            Labels::From(first) => (&self.ids, *first),
            Labels::Given(labels) => (labels, 0),
        };
        let labels = labels.iter().copied().enumerate().skip(first.max(1));
        labels.filter(|&(_, label)| label != NO_LABEL).map(|(at, label)| (at - 1, label))
    }

    /// Whether there is anything to learn from it.
    pub(crate) fn is_supervised(&self) -> bool {
        self.targets().next().is_some()
    }

    /// Keeps the first `len` tokens, and notes where the example came from.
    pub(super) fn cut(self, len: usize, line: usize) -> Self {
        let cut =
            |values: Box<[u32]>| if values.len() > len { values[..len].into() } else { values };
        let labels = match self.labels {
            Labels::Given(labels) => Labels::Given(cut(labels)),
            from => from,
        };
        Self { ids: cut(self.ids), labels, line: line.try_into().unwrap_or(0) }
    }

    /// Adds the example's line to an error about it.
    pub(crate) fn locate(&self, fault: Error) -> Error {
        if self.line == 0 { fault } else { fault.at(format_args!("line {}", self.line)) }
    }
}
