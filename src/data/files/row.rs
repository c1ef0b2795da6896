//! One row of a table, and its cells as text or as lists.

use std::borrow::Cow;
use std::cell::{Cell, OnceCell};

use serde_json::Value;

use super::{json, python};
use crate::data::names::{is_among, same};
use crate::error::{Result, ensure, error};
use crate::wording::some_of;

/// The value that a text spells, in JSON or as Python prints it, however often it was encoded.
pub(in crate::data) fn decoded(text: &str) -> Result<Value> {
    let value = serde_json::from_str(text).or_else(|cause| python::parse(text).ok_or(cause));
    match value.map_err(|cause| error!(Data, "neither JSON nor a Python literal: {cause}"))? {
        Value::String(inner) if inner.trim_start().starts_with(['{', '[', '"']) => decoded(&inner),
        value => Ok(value),
    }
}

/// The items of a label that is a list. A table's cell holds one as JSON or as Python prints it.
pub(in crate::data) fn listed_in(label: &str) -> Option<Vec<Value>> {
    match label.starts_with('[').then(|| decoded(label).ok()).flatten()? {
        Value::Array(items) => Some(items),
        _ => None,
    }
}

/// Replaces a text that spells a list or an object with that.
pub(in crate::data) fn decode(value: &mut Value) {
    let inner = value.as_str().and_then(|text| decoded(text).ok());
    if let Some(inner) = inner.filter(|inner| inner.is_array() || inner.is_object()) {
        *value = inner;
    }
}

/// Whether a cell is null, blank, or a list or an object of such.
pub(in crate::data) fn is_empty(cell: &Value) -> bool {
    match cell {
        Value::Null => true,
        Value::String(text) => ["", "[]", "{}"].contains(&text.trim()),
        Value::Array(items) => items.iter().all(is_empty),
        Value::Object(fields) => fields.values().all(is_empty),
        _ => false,
    }
}

/// One row's cells, under their column names. It notes which of them have been read.
#[derive(Default)]
pub(in crate::data) struct Row<'a> {
    pub names: &'a [&'a str],
    cells: &'a [Value],
    /// The JSON that it was parsed from.
    source: Option<&'a str>,
    typed: OnceCell<Vec<Value>>,
    /// Columns, and keys of messages, that count as absent.
    ignored: &'a [String],
    used: Vec<Cell<bool>>,
    /// Whether a call's arguments are a struct of Parquet, where a missing field reads as null.
    pub has_padded_arguments: bool,
    /// Whether it is from CSV, where an empty text cannot be told from a missing one.
    pub lacks_nulls: bool,
}

impl<'a> Row<'a> {
    pub fn new(
        names: &'a [&'a str],
        cells: &'a [Value],
        source: Option<&'a str>,
        ignored: &'a [String],
    ) -> Self {
        let used = vec![Cell::new(false); names.len()];
        Self { names, cells, source, ignored, used, ..Self::default() }
    }

    pub fn ignores(&self, name: &str) -> bool {
        is_among(name, self.ignored)
    }

    fn position(&self, wanted: &str) -> Result<Option<usize>> {
        let mut found = (0..self.names.len()).filter(|&at| same(self.names[at], wanted));
        let first = found.next().filter(|_| !self.ignores(wanted));
        ensure!(
            first.is_none() || found.next().is_none(),
            Data,
            "two columns are named `{wanted}`"
        );
        Ok(first)
    }

    fn find<'v>(&self, cells: &'v [Value], wanted: &str) -> Result<&'v Value> {
        Ok(self.position(wanted)?.and_then(|at| cells.get(at)).unwrap_or(&Value::Null))
    }

    /// Looks at a cell without counting it as read.
    pub fn peek(&self, name: &str) -> Result<&'a Value> {
        self.find(self.cells, name)
    }

    pub fn cell(&self, name: &str) -> Result<&'a Value> {
        if let Some(at) = self.position(name)? {
            self.used[at].set(true);
        }
        self.peek(name)
    }

    /// The cells that have not been read, and that are not to be ignored.
    pub fn unread(&self) -> impl Iterator<Item = (&'a str, &'a Value)> {
        let cells = self.names.iter().zip(self.cells).zip(&self.used);
        let unread = cells.filter(|((name, _), used)| !used.get() && !self.ignores(name));
        unread.map(|((name, cell), _)| (*name, cell))
    }

    /// All cells that are not to be ignored.
    pub fn columns(&self) -> impl Iterator<Item = (&'a str, &'a Value)> {
        self.names.iter().copied().zip(self.cells).filter(|(name, _)| !self.ignores(name))
    }

    /// Reads the row in two ways, of which neither sees what the other has read.
    pub fn twice<W, T>(
        &self,
        [one, other]: [W; 2],
        read: impl Fn(W) -> Result<T>,
    ) -> Result<[T; 2]> {
        let apart = self.used.clone();
        let first = read(one)?;
        self.used.iter().zip(&apart).for_each(|(used, apart)| used.swap(apart));
        let second = read(other)?;
        self.used.iter().zip(apart).for_each(|(used, apart)| used.set(used.get() || apart.get()));
        Ok([first, second])
    }

    /// The first of these columns that has something in it and has not been read.
    pub fn unread_of(&self, names: &[&str]) -> Option<(&'a str, &'a Value)> {
        self.unread().find(|(name, cell)| is_among(name, names) && !is_empty(cell))
    }

    /// The names of the columns that have not been read.
    pub(super) fn unused(&self) -> impl Iterator<Item = &'a str> {
        let unused = self.names.iter().zip(&self.used).filter(|(_, used)| !used.get());
        unused.map(|(name, _)| *name).filter(|name| !name.trim().is_empty())
    }

    /// Advice, if this row of JSON is rather a whole table.
    pub(super) fn as_a_table(&self) -> Option<String> {
        let has_rows = |cell: &Value| {
            cell.as_array().is_some_and(|items| items.first().is_some_and(Value::is_object))
        };
        if !self.cells.is_empty() && self.cells.iter().all(|cell| cell.get("0").is_some()) {
            return Some(
                "it holds columns, not rows; in pandas, save it with orient=\"records\"".into(),
            );
        }
        let (name, _) = self
            .names
            .iter()
            .zip(self.cells)
            .find(|(name, cell)| ["data", "rows", "train"].contains(name) && has_rows(cell))?;
        Some(format!("the rows seem to be within `{name}`; save that list alone"))
    }

    /// The cell with its numbers spelled as in the file, so that `1.50` does not become `1.5`.
    pub fn typed(&self, name: &str) -> Result<&Value> {
        let typed = self.source.map(|source| &**self.typed.get_or_init(|| json::as_typed(source)));
        self.find(typed.unwrap_or(self.cells), name)
    }

    pub fn text(&self, name: &str) -> Result<String> {
        let cell = self.cell(name)?;
        match if cell.is_f64() { self.typed(name)? } else { cell } {
            Value::String(text) => Ok(text.clone()),
            Value::Null => Err(error!(Data, "`{name}` is missing or null")),
            Value::Array(_) | Value::Object(_) => {
                Err(error!(Data, "`{name}` is a list or an object, not text"))
            }
            other => Ok(other.to_string()),
        }
    }

    /// Empty if the row does not have it.
    pub fn optional_text(&self, name: &str) -> Result<String> {
        if self.cell(name)?.is_null() { Ok(String::new()) } else { self.text(name) }
    }

    /// A list or an object, which a cell of text [spells](decoded).
    pub fn nested(&self, name: &str) -> Result<Cow<'a, Value>> {
        match self.cell(name)? {
            Value::String(text) if text.trim().is_empty() => Ok(Cow::Owned(Value::Null)),
            Value::String(text) => decoded(text).map(Cow::Owned).map_err(|fault| {
                if text.contains(" ... ") || text.contains("\n ...\n") {
                    error!(Data, "`{name}` is a list that NumPy has shortened with `...`; save the table as JSON Lines or Parquet")
                } else {
                    error!(Data, "`{name}` is text, and {fault}")
                }
            }),
            cell => Ok(Cow::Borrowed(cell)),
        }
    }

    /// A list of texts, among which numbers stand as they are written.
    pub fn texts(&self, name: &str) -> Result<Vec<String>> {
        let text = |item: &Value| match item {
            Value::String(text) => Ok(text.clone()),
            Value::Number(number) => Ok(number.to_string()),
            other => {
                Err(error!(Data, "`{name}` is not a list of texts: it holds {}", brief(other)))
            }
        };
        match &*self.nested(name)? {
            Value::Array(items) => items.iter().map(text).collect(),
            other => Err(error!(Data, "`{name}` is not a list, but {}", brief(other))),
        }
    }

    /// A list of integers. A mask may have booleans, and pandas may have made floats of them.
    pub fn integers(&self, name: &str) -> Result<Option<Vec<i64>>> {
        let integer = |item: &Value| {
            let whole = || item.as_f64().filter(|number| number.fract() == 0.0).map(|n| n as i64);
            item.as_i64().or(item.as_bool().map(Into::into)).or_else(whole).ok_or_else(|| {
                error!(Data, "`{name}` is not a list of integers: it holds {}", brief(item))
            })
        };
        match &*self.nested(name)? {
            Value::Null => Ok(None),
            Value::Array(items) => items.iter().map(integer).collect::<Result<_>>().map(Some),
            other => Err(error!(Data, "`{name}` is not a list of integers, but {}", brief(other))),
        }
    }

    pub fn ids(&self) -> Result<Vec<i64>> {
        self.integers("input_ids")?.ok_or_else(|| error!(Data, "`input_ids` is missing or null"))
    }

    /// A list with a value for each of `count` ids.
    pub fn beside_ids(&self, name: &str, count: usize) -> Result<Option<Vec<i64>>> {
        let values = self.integers(name)?;
        let len = values.as_ref().map_or(count, Vec::len);
        ensure!(len == count, Data, "there are {count} `input_ids` but {len} `{name}`");
        Ok(values)
    }

    /// The places among `count` ids that `attention_mask` does not leave out.
    pub fn attended(&self, count: usize) -> Result<Vec<usize>> {
        let mask = self.beside_ids("attention_mask", count)?;
        Ok((0..count).filter(|&at| mask.as_ref().is_none_or(|mask| mask[at] != 0)).collect())
    }
}

/// The start of a value, for an error.
pub(in crate::data) fn brief(value: &Value) -> String {
    value.to_string().chars().take(40).collect()
}

/// Columns' names, for an error.
pub(in crate::data) fn listed(names: &[impl AsRef<str>]) -> String {
    some_of(
        names
            .iter()
            .map(|name| format!("`{}`", name.as_ref().chars().take(40).collect::<String>())),
        ", ",
    )
}
