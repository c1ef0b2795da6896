//! Adapter folders as PEFT reads and writes them: `adapter_config.json` and
//! `adapter_model.safetensors`.

mod folder;
mod info;
mod load;
mod read_config;
mod record;
mod write_config;

use std::path::Path;

pub use folder::exists;
pub use info::Info;
pub use load::load;

use crate::checkpoint::{Entry, write_tensors};
use crate::error::{Error, Result, ensure};
use crate::lora;
use crate::nn::ModuleTree;
use crate::ops::Floats;

/// What PEFT puts before a tensor's name in the file.
const PREFIX: &str = "base_model.model.";

/// How [`save`] writes an adapter.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SaveOptions {
    base_model: Option<String>,
}

impl SaveOptions {
    /// Records the base model under the name that it was opened with.
    pub fn new() -> Self {
        Self::default()
    }

    /// Records another name for the base model, such as the hub id of a local copy.
    pub fn base_model(mut self, name: impl Into<String>) -> Self {
        self.base_model = Some(name.into());
        self
    }
}

/// Writes the model's adapter into `folder`, which is created if need be, with a record of the base
/// model and its quantization that [`Info`] reads.
///
/// An adapter already there is replaced, and other files are left alone. If the write fails or is
/// interrupted, [`load`] finds the old adapter or the new one, never a mixture.
pub fn save(model: &impl ModuleTree, folder: impl AsRef<Path>, options: SaveOptions) -> Result<()> {
    let mut info = model.info();
    if options.base_model.is_some() {
        (info.name, info.revision) = (options.base_model, None);
    }
    let config = write_config::describe(model, &info)?;

    let parameters = lora::parameters(model)?;
    let values: Vec<_> = parameters.iter().map(|(_, var)| Floats::of(var)).collect();

    let tensors = parameters.iter().zip(&values).map(|((name, var), values)| {
        ensure!(
            values.iter().all(|value| value.is_finite()),
            NonFinite,
            "`{name}` holds NaN or infinity, so the adapter was not saved"
        );
        Ok(Entry::floats(format!("{PREFIX}{name}"), var.dims(), values))
    });
    let mut weights = Vec::new();
    write_tensors(&mut weights, tensors.collect::<Result<_>>()?, record::write(model)?)
        .map_err(Error::io("write the adapter to", folder.as_ref()))?;
    folder::write(folder.as_ref(), format!("{config:#}\n").as_bytes(), &weights)
}
