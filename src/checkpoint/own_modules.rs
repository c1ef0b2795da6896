//! Which modules of sentence-transformers a checkpoint has, or is taken to have.

use std::sync::Arc;

use super::{Checkpoint, Modules, PoolingMode};
use crate::arch::Architecture;
use crate::error::{ErrorKind, Result};

impl Checkpoint {
    /// Those of its files, if it is a model of sentence-transformers.
    pub(crate) fn own_modules(&self) -> Result<Option<Arc<Modules>>> {
        if let Some(known) = self.modules.get() {
            return Ok(known.clone());
        }
        let find = |name: &str| self.source.read(name, |path| Ok(path.into()));
        let modules = Modules::read(&find, ErrorKind::Model)?.map(Arc::new);
        Ok(self.modules.get_or_init(|| modules).clone())
    }

    /// Without its own, a language model is read at its last token, and any other by the mean.
    pub(crate) fn modules(&self) -> Result<Arc<Modules>> {
        if let Some(own) = self.own_modules()? {
            return Ok(own);
        }
        let spec = Architecture::to_run(&self.config, Some(0.0))?.spec;
        let classes = self.config.list::<String>("architectures")?;
        let is_last =
            spec.is_causal() && classes.first().is_some_and(|it| it.ends_with("ForCausalLM"));
        let mode = if is_last { PoolingMode::LastToken } else { PoolingMode::Mean };
        Ok(Modules::pooling_by(mode, spec.hidden_size).into())
    }

    /// Whether it is a merged classifier whose head is the last of its modules.
    pub(crate) fn has_pooled_head(&self) -> bool {
        // Only such a config is worth a request to the hub.
        self.config.is_set("problem_type")
            && self.own_modules().is_ok_and(|own| own.is_some_and(|own| own.head.is_some()))
    }
}
