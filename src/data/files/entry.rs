//! What the reader of each container is given, and what it gives.

use serde_json::Value;

use crate::error::Result;

/// What a task wants of a table.
pub(in crate::data) trait Schema: Sync {
    /// Which columns to read, and how.
    type Form: Sync;

    /// An error if columns with these names hold nothing for the task.
    fn form(&self, names: &[&str]) -> Result<Self::Form>;
}

/// A row before it is parsed.
pub(super) enum Raw {
    Json(String),
    Csv(Vec<Value>),
    /// With [`Row::has_padded_arguments`](super::Row::has_padded_arguments).
    #[cfg_attr(not(feature = "parquet"), expect(dead_code))]
    Parquet(Vec<Value>, bool),
    /// A row of CSV whose cells are all empty.
    Blank {
        is_an_empty_line: bool,
    },
}

pub(super) struct Entry {
    pub line: usize,
    /// An error here is this row's alone.
    pub raw: Result<Raw>,
}

/// An error among these ends the file.
pub(super) type Entries = Box<dyn Iterator<Item = Result<Entry>> + Send>;
