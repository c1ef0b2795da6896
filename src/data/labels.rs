//! The classes of a classifier.

use std::collections::HashSet;
use std::ops::Deref;
use std::sync::Arc;

use super::ProblemType;
use crate::error::{Result, ensure, error};
use crate::wording::some_of;

/// The names of a classifier's or a tagger's outputs, in their order, with what these mean. It dereferences to a slice.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Labels(Arc<[String]>, ProblemType);

/// The whole number that a label spells. Tables with gaps turn 1 into `1.0`.
pub(super) fn integer(label: &str) -> Option<i64> {
    let whole = |number: &f64| number.fract() == 0.0 && number.abs() < 1e9;
    // A code with leading zeros is a name.
    let is_code = label.len() > 1 && label.starts_with('0') && label.as_bytes()[1].is_ascii_digit();
    label.parse().ok().filter(|_| !is_code).filter(whole).map(|number| number as i64)
}

/// The finite number that a label spells, perhaps with a decimal comma, or as true or false.
pub(crate) fn number_in(label: &str) -> Option<f32> {
    let truth = label.to_lowercase().parse::<bool>().ok().map(f32::from);
    truth.or(label.replace(',', ".").parse().ok()).filter(|number| number.is_finite())
}

/// Whether it is what data sets, pandas or a spreadsheet write for a row without a label.
pub(super) fn is_missing(label: &str) -> bool {
    let is_spelled = ["nan", "<na>", "n/a", "#n/a", "null"].contains(&&*label.to_lowercase());
    is_spelled
        || ["NA", "NaT", "None", "\\N", "-", "?"].contains(&label)
        || matches!(integer(label), Some(-1 | -99 | -100 | -999 | -9999))
}

impl Labels {
    /// Two or more distinct names or numbers.
    pub fn new(names: impl IntoIterator<Item = impl ToString>) -> Result<Self> {
        Self::for_problem(names, ProblemType::SingleLabel)
    }

    /// The same for any problem. Ranking has one output, and regression usually has.
    pub fn for_problem(
        names: impl IntoIterator<Item = impl ToString>,
        problem: ProblemType,
    ) -> Result<Self> {
        let names: Vec<_> = names.into_iter().map(|name| name.to_string()).collect();
        let least = if problem.is_numeric() { 1 } else { 2 };
        ensure!(
            names.len() >= least,
            Data,
            "a classifier needs at least two labels, not {names:?}"
        );
        ensure!(
            problem != ProblemType::Ranking || names.len() == 1,
            Config,
            "a reranker has one output, not {}",
            names.len()
        );
        let mut seen = HashSet::new();
        match names.iter().find(|name| !seen.insert(*name)) {
            Some(name) => Err(error!(Data, "the label `{name}` is listed twice")),
            None => Ok(Self(names.into(), problem)),
        }
    }

    /// The one output of a model that gives a number.
    pub(crate) fn score(problem: ProblemType) -> Self {
        Self(["score".into()].into(), problem)
    }

    /// For a head with another number of outputs, which have no names.
    pub(crate) fn resized(&self, count: usize) -> Result<Self> {
        match (count, self.1) {
            (1, _) => Ok(Self::score(ProblemType::Regression)),
            (_, ProblemType::Ranking) => Self::new(0..count),
            (_, problem) => Self::for_problem(0..count, problem),
        }
    }

    /// What the outputs mean.
    pub fn problem_type(&self) -> ProblemType {
        self.1
    }

    /// Whether these are the same classes, in any order.
    pub(crate) fn has_the_classes_of(&self, other: &Self) -> bool {
        let outputs: HashSet<_> = other.iter().filter_map(|label| self.find(label)).collect();
        outputs.len() == self.len() && other.len() == self.len()
    }

    /// The output for a label, in any letter case. Where no name is a number, a number stands for the output itself,
    /// as in the data sets of transformers.
    pub(crate) fn find(&self, label: &str) -> Option<usize> {
        let by_number = || {
            let number = integer(label)?;
            if self.iter().any(|name| integer(name).is_some()) {
                self.iter().position(|name| integer(name) == Some(number))
            } else {
                usize::try_from(number).ok().filter(|&index| index < self.len())
            }
        };
        let in_any_case = || {
            let label = label.to_lowercase();
            let mut alike = (0..self.len()).filter(|&index| self[index].to_lowercase() == label);
            alike.next().filter(|_| alike.next().is_none())
        };
        self.iter().position(|name| name == label).or_else(in_any_case).or_else(by_number)
    }

    /// The same for a label in the data, which must be known.
    pub(crate) fn index(&self, label: &str) -> Result<usize> {
        self.find(label).ok_or_else(|| {
            let names = some_of(self.iter().map(|name| format!("`{name}`")), ", ");
            let remedy = if is_missing(label) {
                "; leave the rows without a label out (`.skip_bad_rows(true)`)"
            } else if label.starts_with('[') {
                "; several labels to a text need `.problem_type(ProblemType::MultiLabel)`"
            } else {
                "; a trained adapter takes new ones by `.add_labels(..)`"
            };
            error!(Data, "the label `{label}` is not one of the classifier's: {names}{remedy}")
        })
    }
}

impl Deref for Labels {
    type Target = [String];

    fn deref(&self) -> &[String] {
        &self.0
    }
}

impl<'a> IntoIterator for &'a Labels {
    type Item = &'a String;
    type IntoIter = std::slice::Iter<'a, String>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}
