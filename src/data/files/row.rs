//! One row of a table, and its cells as text or as lists.

use std::borrow::Cow;
use std::cell::OnceCell;

use serde_json::Value;

use super::json;
use crate::error::{Result, ensure, error};
use crate::wording::some_of;

/// Whether two names mean the same column.
pub(in crate::data) fn same(a: &str, b: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        let alike = |c: char| if c.is_whitespace() { '_' } else { c };
        name.trim().chars().map(alike).flat_map(char::to_lowercase)
    }
    a == b || letters(a).eq(letters(b))
}

/// One row's cells, under their column names.
pub(in crate::data) struct Row<'a> {
    pub names: &'a [&'a str],
    cells: &'a [Value],
    /// The JSON that it was parsed from.
    source: Option<&'a str>,
    typed: OnceCell<Vec<Value>>,
}

impl<'a> Row<'a> {
    pub fn new(names: &'a [&'a str], cells: &'a [Value], source: Option<&'a str>) -> Self {
        Self { names, cells, source, typed: OnceCell::new() }
    }

    fn find<'v>(&self, cells: &'v [Value], wanted: &str) -> Result<&'v Value> {
        let mut found = self.names.iter().zip(cells).filter(|(name, _)| same(name, wanted));
        let cell = found.next().map_or(&Value::Null, |(_, cell)| cell);
        ensure!(found.next().is_none(), Data, "two columns are named `{wanted}`");
        Ok(cell)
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

    pub fn cell(&self, name: &str) -> Result<&Value> {
        self.find(self.cells, name)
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

    /// A list or an object, which a cell of text holds as JSON.
    pub fn nested(&self, name: &str) -> Result<Cow<'_, Value>> {
        match self.cell(name)? {
            Value::String(text) if text.trim().is_empty() => Ok(Cow::Owned(Value::Null)),
            Value::String(text) if text.starts_with("[{'") => Err(error!(
                Data,
                "`{name}` is a list as Python prints it, not JSON; save the table as JSON Lines or Parquet"
            )),
            Value::String(text) => serde_json::from_str(text)
                .map(Cow::Owned)
                .map_err(|cause| error!(Data, "`{name}` is text, and not JSON: {cause}")),
            cell => Ok(Cow::Borrowed(cell)),
        }
    }

    /// A list of integers. In a CSV cell it is written as in JSON.
    pub fn integers(&self, name: &str) -> Result<Option<Vec<i64>>> {
        let list = match self.cell(name)? {
            Value::Null => return Ok(None),
            Value::String(text) => serde_json::from_str(text),
            other => serde::Deserialize::deserialize(other),
        };
        list.map(Some).map_err(|cause| error!(Data, "`{name}` is not a list of integers: {cause}"))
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
