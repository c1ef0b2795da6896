//! The classes of a classifier.

use std::collections::HashSet;
use std::ops::Deref;
use std::sync::Arc;

use crate::error::{Result, ensure, error};
use crate::wording::some_of;

/// The names of a classifier's classes, in the order of its outputs. It dereferences to a slice.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Labels(Arc<[String]>);

/// The whole number that a label spells. Tables with gaps turn 1 into `1.0`.
pub(super) fn integer(label: &str) -> Option<i64> {
    let whole = |number: &f64| number.fract() == 0.0 && number.abs() < 1e9;
    // A code with leading zeros is a name.
    let is_code = label.len() > 1 && label.starts_with('0') && label.as_bytes()[1].is_ascii_digit();
    label.parse().ok().filter(|_| !is_code).filter(whole).map(|number| number as i64)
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
        let names: Vec<_> = names.into_iter().map(|name| name.to_string()).collect();
        ensure!(names.len() >= 2, Data, "a classifier needs at least two labels, not {names:?}");
        let mut seen = HashSet::new();
        match names.iter().find(|name| !seen.insert(*name)) {
            Some(name) => Err(error!(Data, "the label `{name}` is listed twice")),
            None => Ok(Self(names.into())),
        }
    }

    /// Whether these are the same classes, in any order.
    pub(crate) fn has_the_classes_of(&self, other: &Self) -> bool {
        let outputs: HashSet<_> = other.iter().flat_map(|label| self.index(label)).collect();
        outputs.len() == self.len() && other.len() == self.len()
    }

    /// The output for a label, in any letter case. Where no name is a number, a number stands for the output itself,
    /// as in the data sets of transformers.
    pub(crate) fn index(&self, label: &str) -> Result<usize> {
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
        self.iter()
            .position(|name| name == label)
            .or_else(in_any_case)
            .or_else(by_number)
            .ok_or_else(|| {
                let names = some_of(self.iter().map(|name| format!("`{name}`")), ", ");
                let remedy = if is_missing(label) {
                    "; leave the rows without a label out (`.skip_bad_rows(true)`)"
                } else {
                    ""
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
