//! This crate's own entry in a safetensors file's metadata: a JSON object with a `version`. Other
//! programs pass it over.

use serde_json::Value;

use super::TensorFile;
use crate::error::Result;
use crate::json::Json;

const KEY: &str = "candle_tune";

/// The entry for [`write_tensors`](super::write_tensors).
pub(crate) fn stamp(contents: &Value) -> (&'static str, String) {
    (KEY, contents.to_string())
}

impl TensorFile {
    /// The entry, if the file has one. A version after `newest` is an error.
    pub fn stamp(&self, newest: u64) -> Result<Option<Json>> {
        let Some(text) = self.metadata(KEY) else { return Ok(None) };
        let place = format!("{}, in `{KEY}`", self.path().display());
        let stamp = Json::parse(text.as_bytes(), place, self.kind)?;
        stamp.require::<u64>("version")?;
        stamp.check_version(newest).map(|()| Some(stamp))
    }
}
