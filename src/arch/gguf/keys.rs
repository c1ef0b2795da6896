//! Reads a GGUF file's settings, and remembers which have been understood.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::Result;
use crate::json::Json;

/// What a file says of itself.
pub(crate) struct Contents<'a> {
    pub keys: &'a Json,
    pub shapes: BTreeMap<String, Vec<usize>>,
    /// Reads a small tensor, if the file has it.
    pub vector: &'a dyn Fn(&str) -> Result<Option<Vec<f32>>>,
}

pub(super) struct Keys<'a> {
    pub all: &'a Json,
    pub architecture: &'a str,
    taken: Vec<String>,
}

impl<'a> Keys<'a> {
    pub fn new(all: &'a Json, architecture: &'a str) -> Self {
        Self { all, architecture, taken: Vec::new() }
    }

    /// The whole key, for one that follows the architecture's name.
    pub fn whole(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    fn mark(&mut self, key: &str) -> String {
        self.taken.push(self.whole(key));
        self.whole(key)
    }

    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        self.all.get(&self.mark(key))
    }

    pub fn require<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        self.all.require(&self.mark(key))
    }

    /// A number for each block, which a file may give once for all.
    pub fn per_block(&mut self, key: &str, count: usize) -> Result<Option<Vec<usize>>> {
        let key = self.mark(key);
        match self.all.list::<usize>(&key)? {
            none if none.is_empty() => Ok(None),
            one if one.len() == 1 => Ok(Some(vec![one[0]; count])),
            each if each.len() >= count => Ok(Some(each[..count].into())),
            _ => Err(self.all.error(format!("`{key}` has fewer entries than there are blocks"))),
        }
    }

    /// Those of the architecture that have not been taken.
    pub fn others(&self) -> impl Iterator<Item = (&String, &Value)> {
        let start = self.whole("");
        let is_other = move |key: &String| key.starts_with(&start) && !self.taken.contains(key);
        self.all.fields.iter().filter(move |(key, _)| is_other(key))
    }
}
