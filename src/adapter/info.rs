//! What an adapter folder says about its base model.

use std::path::Path;

use super::folder::WEIGHTS;
use super::{read_config, record};
use crate::checkpoint::TensorFile;
use crate::error::{ErrorKind, Result};
use crate::quant::QuantConfig;

/// What an adapter folder says about the model that it was trained on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Info {
    /// The base model's hub id or folder.
    pub base_model: Option<String>,
    /// Its revision, if one was asked for.
    pub revision: Option<String>,
    /// How it was quantized, if by one method. Give it to
    /// [`LoadOptions::quantize`](crate::LoadOptions::quantize) for the same base again. PEFT's
    /// adapters do not record this.
    pub quantization: Option<QuantConfig>,
}

impl Info {
    /// Reads the folder's config and the header of its weights.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        let json = read_config::open(folder.as_ref())?;
        let text =
            |key| Ok::<_, crate::Error>(json.get::<String>(key)?.filter(|text| !text.is_empty()));
        let weights = folder.as_ref().join(WEIGHTS);
        let mut methods = Vec::new();
        if weights.exists() {
            methods = record::read(&TensorFile::open(&weights, ErrorKind::Adapter)?)?;
        }
        Ok(Self {
            base_model: text("base_model_name_or_path")?,
            revision: text("revision")?,
            quantization: methods.pop().filter(|_| methods.is_empty()),
        })
    }
}
