//! What the labels of texts stand for: one class, several, or a number.

use std::collections::{BTreeSet, HashMap};

use serde_json::Value;

use super::files::listed_in;
use super::labels::{integer, is_missing, number_in};
use super::{Labels, ProblemType, Target, TextExample};
use crate::error::{Result, ensure, error};

/// What may stand between the labels of one text.
pub(crate) const LABEL_MARKS: [char; 3] = [',', ';', '|'];

/// The labels of a text that may have several: a list, or names between marks.
fn several(label: &str) -> Result<Vec<String>> {
    let name = |item: Value| match item {
        Value::String(name) => Ok(name.trim().to_owned()),
        Value::Number(number) => Ok(number.to_string()),
        other => Err(error!(Data, "a list of labels holds {other}, which is no name or number")),
    };
    let parts = || label.split(LABEL_MARKS).map(|part| Ok(part.trim().to_owned())).collect();
    let names: Result<Vec<String>> =
        listed_in(label).map_or_else(parts, |all| all.into_iter().map(name).collect());
    Ok(names?.into_iter().filter(|name| !name.is_empty()).collect())
}

impl TextExample {
    pub(crate) fn target(&self, labels: &Labels) -> Result<Target> {
        let read = || {
            let label = self.label().ok_or_else(|| {
                error!(Data, "the text has no label; leave such rows out (`.skip_bad_rows(true)`)")
            })?;
            let mut values = vec![0.0; labels.len()];
            match labels.problem_type() {
                ProblemType::SingleLabel => return labels.index(label).map(Target::Class),
                ProblemType::MultiLabel if labels.iter().any(|name| name == label) => {
                    values[labels.index(label)?] = 1.0
                }
                ProblemType::MultiLabel => {
                    for name in several(label)? {
                        values[labels.index(&name)?] = 1.0;
                    }
                }
                problem => values = numbers(label, labels.len(), problem)?,
            }
            Ok(Target::Values(values))
        };
        read().map_err(|fault| self.locate(fault))
    }
}

fn numbers(label: &str, count: usize, problem: ProblemType) -> Result<Vec<f32>> {
    let each = listed_in(label).map(|all| all.iter().map(Value::to_string).collect());
    let numbers: Option<Vec<_>> =
        each.unwrap_or(vec![label.to_owned()]).iter().map(|it| number_in(it)).collect();
    let numbers = numbers.filter(|numbers| numbers.len() == count).ok_or_else(|| {
        error!(
            Data,
            "the model gives {}, but the label is `{label}`",
            crate::wording::counted(count, "number")
        )
    })?;
    ensure!(
        problem != ProblemType::Ranking || (0.0..=1.0).contains(&numbers[0]),
        Data,
        "a reranker's scores lie between 0 and 1, but one is {label}; scale them, or start a new adapter with `.problem_type(ProblemType::Regression)`"
    );
    Ok(numbers)
}

impl ProblemType {
    /// Several labels if any text has a list, regression if all have numbers and some a fraction,
    /// and otherwise one label.
    pub fn of<'a>(examples: impl IntoIterator<Item = &'a TextExample>) -> Result<Self> {
        let labels = BTreeSet::from_iter(examples.into_iter().filter_map(TextExample::label));
        if labels.iter().any(|label| listed_in(label).is_some()) {
            return Ok(Self::MultiLabel);
        }
        let mut known = labels.iter().filter(|label| !is_missing(label));
        let numbers: Option<Vec<_>> = known.clone().map(|label| number_in(label)).collect();
        if !numbers.is_some_and(|numbers| numbers.iter().any(|number| number.fract() != 0.0)) {
            return Ok(Self::SingleLabel);
        }
        match known.find(|label| label.contains(',')) {
            Some(label) => Err(error!(
                Data,
                "the label `{label}` may be a number or two labels; give `.problem_type(ProblemType::Regression)` or `.problem_type(ProblemType::MultiLabel)`"
            )),
            None => Ok(Self::Regression),
        }
    }
}

impl Labels {
    /// The labels that occur, for the problem that [they suggest](ProblemType::of): in the order of
    /// their values if all are whole numbers, and otherwise in that of their characters.
    ///
    /// What is likely no class of its own is an error: a marker for a missing label such as -1 or
    /// `nan`, a word among numbers, or a second spelling in other letter case. To keep such a label,
    /// list it in [`new`](Self::new).
    pub fn of<'a>(examples: impl IntoIterator<Item = &'a TextExample>) -> Result<Self> {
        let examples = Vec::from_iter(examples);
        Self::of_problem(examples.iter().copied(), ProblemType::of(examples.iter().copied())?)
    }

    /// The same for a problem that you name.
    pub fn of_problem<'a>(
        examples: impl IntoIterator<Item = &'a TextExample>,
        problem: ProblemType,
    ) -> Result<Self> {
        let (mut names, mut spellings) = (BTreeSet::new(), HashMap::new());
        for (text, cell) in examples.into_iter().filter_map(|text| Some((text, text.label()?))) {
            if problem.is_numeric() {
                return Ok(Self::score(problem));
            }
            let own = if problem == ProblemType::MultiLabel {
                several(cell)
            } else {
                Ok(vec![cell.into()])
            };
            for label in own.map_err(|fault| text.locate(fault))? {
                if !names.contains(&label) {
                    check(&label, &mut spellings).map_err(|fault| text.locate(fault))?;
                    names.insert(label);
                }
            }
        }
        ensure!(
            !names.is_empty(),
            Data,
            "the texts have no labels; expected a column `label`, unless you name another; pairs that all match train an embedder (`.task(Task::Embed)`)"
        );
        let (numeric, words): (Vec<&String>, Vec<_>) =
            names.iter().partition(|name| name.parse::<f64>().is_ok_and(f64::is_finite));
        if let Some(word) = words.first().filter(|_| numeric.len() > words.len()) {
            return Err(error!(
                Data,
                "most labels are numbers, but one is `{word}`; correct it, or if it is a class, list all the classes (`.labels(..)`)"
            ));
        }
        match names.iter().map(|name| integer(name)).collect::<Option<BTreeSet<_>>>() {
            Some(numbers) => Self::for_problem(numbers, problem),
            None => Self::for_problem(names, problem),
        }
    }
}

/// Refuses a new label that is likely none.
fn check(label: &str, spellings: &mut HashMap<String, String>) -> Result<()> {
    let is_nested = super::files::decoded(label).is_ok_and(|it| it.is_array() || it.is_object());
    ensure!(
        !is_nested,
        Data,
        "the label is a list or an object, but this classifier gives a text just one"
    );
    ensure!(
        !is_missing(label),
        Data,
        "the label `{label}` usually means that a row has none; leave such rows out (`.skip_bad_rows(true)`), \
         or if it is a class, list all the classes (`.labels(..)`)"
    );
    match spellings.insert(label.to_lowercase(), label.into()) {
        Some(other) => Err(error!(
            Data,
            "the labels `{other}` and `{label}` differ only in letter case; list the classes, each in one spelling or in both (`.labels(..)`)"
        )),
        None => Ok(()),
    }
}
