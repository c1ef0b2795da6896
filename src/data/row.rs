//! One row of a table, and its cells as text or as lists.

use serde_json::Value;

use crate::error::{Result, ensure, error};
use crate::wording::some_of;

/// Whether two names mean the same column.
pub(super) fn same(a: &str, b: &str) -> bool {
    a.trim().eq_ignore_ascii_case(b.trim())
}

/// One row's cells, under their column names.
pub(super) struct Row<'a> {
    pub names: &'a [&'a str],
    pub cells: Vec<Value>,
}

impl Row<'_> {
    pub fn cell(&self, wanted: &str) -> Result<&Value> {
        let mut found = self.names.iter().zip(&self.cells).filter(|(name, _)| same(name, wanted));
        let cell = found.next().map_or(&Value::Null, |(_, cell)| cell);
        ensure!(found.next().is_none(), Data, "two columns are named `{wanted}`");
        Ok(cell)
    }

    pub fn text(&self, name: &str) -> Result<String> {
        match self.cell(name)? {
            Value::String(text) => Ok(text.clone()),
            Value::Number(number) if !number.is_f64() => Ok(number.to_string()),
            Value::Null => Err(error!(Data, "`{name}` is missing or null")),
            Value::Array(_) | Value::Object(_) => {
                Err(error!(Data, "`{name}` is a list or an object, not text"))
            }
            other => Err(error!(Data, "`{name}` is {other}, not text; put it in quotes")),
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
pub(super) fn listed(names: &[&str]) -> String {
    some_of(
        names.iter().map(|name| format!("`{}`", name.chars().take(40).collect::<String>())),
        ", ",
    )
}
