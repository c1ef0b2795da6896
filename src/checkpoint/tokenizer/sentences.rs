//! The length and the prompts that texts get for an embedding.

use std::sync::Arc;

use super::Tokenizer;
use crate::checkpoint::Modules;
use crate::error::Result;

impl Tokenizer {
    /// For an [`Embedder`](crate::Embedder): the text before those that get the prompt of this name,
    /// such as `query` or `document`. An adapter is saved with the prompts of its training.
    pub fn with_prompt(mut self, name: impl Into<String>, text: impl Into<String>) -> Result<Self> {
        let mut modules = (*self.own_modules()?).clone();
        modules.prompts.insert(name.into(), text.into());
        self.modules = Some(modules.into());
        Ok(self)
    }

    /// With an adapter's modules in place of the base's. A classifier keeps to their length.
    pub(crate) fn with_modules(self, modules: Arc<Modules>) -> Self {
        let max_length = modules.head.as_ref().and(modules.max_length).or(self.max_length);
        Self { max_length, modules: Some(modules), ..self }
    }

    fn own_modules(&self) -> Result<Arc<Modules>> {
        self.modules.clone().map_or_else(|| self.origin.checkpoint.modules(), Ok)
    }

    /// The modules, with the length that holds for this tokenizer.
    pub(crate) fn modules(&self) -> Result<Arc<Modules>> {
        let own = self.own_modules()?;
        // The settings write 1e30 for "none".
        let declared = self.settings.get::<f64>("model_max_length")?.map(|length| length as usize);
        let usual = own.max_length.or(declared).into_iter().chain(self.context).min();
        let max_length = self.max_length.or(usual.filter(|&length| length < usize::MAX));
        Ok(Modules { max_length: max_length.or(Some(self.max_length())), ..(*own).clone() }.into())
    }
}
