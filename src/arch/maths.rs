//! The settings of a config that change a model's outputs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const TYPE: &str = "model_type";

/// Each setting has its default filled in, and one spelling. Adapters store these names and texts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Maths(BTreeMap<String, String>);

impl Maths {
    pub(super) fn new(model_type: &str) -> Self {
        Self([(TYPE.into(), model_type.into())].into())
    }

    pub(super) fn set(&mut self, key: &str, value: impl ToString) {
        self.0.insert(key.into(), value.to_string());
    }

    /// Sets the items joined by "and", or "none".
    pub(super) fn set_all(&mut self, key: &str, items: impl IntoIterator<Item = impl ToString>) {
        let texts = items.into_iter().map(|item| item.to_string());
        self.set(
            key,
            texts.reduce(|all, next| format!("{all} and {next}")).unwrap_or("none".into()),
        );
    }

    /// A phrase for each setting that is otherwise `now`. One that only one side has is passed
    /// over, so that a later release can record more.
    pub fn differences(&self, now: &Self) -> Vec<String> {
        let difference = |key: &str| {
            let (then, now) = self.0.get(key).zip(now.0.get(key)).filter(|(a, b)| a != b)?;
            let [key, then, now] = [key, then, now].map(str::escape_debug);
            Some(format!("`{key}` was {then}, and is now {now}"))
        };
        match difference(TYPE) {
            Some(architecture) => vec![architecture],
            None => self.0.keys().filter_map(|key| difference(key)).collect(),
        }
    }
}
