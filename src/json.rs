//! Reads JSON settings, with errors that name the file and the key.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Error, ErrorKind, Result};

/// A JSON object. A key whose value is `null` counts as absent.
#[derive(Clone, Debug)]
pub(crate) struct Json {
    pub fields: Map<String, Value>,
    place: String,
    kind: ErrorKind,
}

impl Json {
    pub fn read(path: &Path, kind: ErrorKind) -> Result<Self> {
        Self::parse(crate::text::read(path, kind)?.as_bytes(), path.display().to_string(), kind)
    }

    /// `place` says where the text is from.
    pub fn parse(text: &[u8], place: String, kind: ErrorKind) -> Result<Self> {
        match serde_json::from_slice(text) {
            Ok(fields) => Ok(Self { fields, place, kind }),
            Err(cause) => Err(Error::new(kind, format!("{place} is not a JSON object: {cause}"))),
        }
    }

    /// Another object, whose errors name the same place.
    pub fn with_fields(&self, fields: Map<String, Value>) -> Self {
        Self { fields, place: self.place.clone(), kind: self.kind }
    }

    pub fn error(&self, message: impl Into<String>) -> Error {
        Error::new(self.kind, message).at(&self.place)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.fields.get(key).filter(|value| !value.is_null());
        value
            .map(T::deserialize)
            .transpose()
            .map_err(|cause| self.error(format!("`{key}`: {cause}")))
    }

    pub fn get_or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.error(format!("`{key}` is missing")))
    }

    /// Refuses a stored format of this crate's that a later release has written.
    pub fn check_version(&self, newest: u64) -> Result<()> {
        match self.get::<u64>("version") {
            Ok(Some(version)) if version > newest => Err(self.error(format!(
                "version {version} needs a newer candle-tune; this one reads up to {newest}"
            ))),
            _ => Ok(()),
        }
    }

    /// A value that may be written alone or as a list.
    pub fn list<T: DeserializeOwned>(&self, key: &str) -> Result<Vec<T>> {
        match self.fields.get(key) {
            Some(Value::Array(_)) => self.require(key),
            _ => Ok(self.get(key)?.into_iter().collect()),
        }
    }

    /// A nested object, unless it is absent or empty.
    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        let fields = self.get::<Map<_, _>>(key)?.filter(|fields| !fields.is_empty());
        Ok(fields.map(|fields| Self {
            fields,
            place: format!("{}, in `{key}`", self.place),
            kind: self.kind,
        }))
    }

    /// With those of the `defaults` whose keys it lacks.
    pub fn or(mut self, defaults: Map<String, Value>) -> Self {
        for (key, value) in defaults {
            self.fields.entry(key).or_insert(value);
        }
        self
    }

    /// Whether the key is there, and holds `null`.
    pub fn is_null(&self, key: &str) -> bool {
        self.fields.get(key).is_some_and(Value::is_null)
    }

    /// Whether the key holds anything but `null`, `false` or something empty.
    pub fn is_set(&self, key: &str) -> bool {
        match self.fields.get(key) {
            None | Some(Value::Null | Value::Bool(false)) => false,
            Some(Value::String(text)) => !text.is_empty(),
            Some(Value::Array(items)) => !items.is_empty(),
            Some(Value::Object(fields)) => !fields.is_empty(),
            Some(_) => true,
        }
    }
}
