//! What an adapter folder says about its base model.

use std::path::Path;

use super::record::Record;
use super::{CLASSIFY, folder, read_config};
use crate::data::Labels;
use crate::error::Result;
use crate::json::Json;
use crate::prompt::PromptFormat;
use crate::quant::QuantConfig;
use crate::{Checkpoint, Tokenizer};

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
    /// Whether it is for a [`Classifier`](crate::Classifier).
    pub is_classifier: bool,
    /// The names of a classifier's labels. PEFT's adapters do not record these.
    pub labels: Option<Labels>,
    /// Whether [`load`](super::load) can tell its base from other weights, as it can for all that
    /// this crate saves.
    pub has_fingerprint: bool,
    /// How the prompts were worded in training, if that was recorded.
    pub prompt_format: Option<PromptFormat>,
}

impl Info {
    /// Reads an adapter's config and the header of its weights.
    pub fn read(id_or_folder: impl AsRef<Path>) -> Result<Self> {
        let folder = super::locate(id_or_folder.as_ref())?;
        let json = read_config::open(&folder)?;
        Self::of(&json, &Record::read(&folder::open_weights(&folder)?)?)
    }

    pub(crate) fn of(json: &Json, record: &Record) -> Result<Self> {
        let text =
            |key| Ok::<_, crate::Error>(json.get::<String>(key)?.filter(|text| !text.is_empty()));
        let Record { quantization: methods, labels, fingerprint, prompt_format, .. } = record;
        let class = json
            .object("auto_mapping")?
            .map(|mapping| mapping.get::<String>("base_model_class"))
            .transpose()?;
        Ok(Self {
            base_model: text("base_model_name_or_path")?,
            revision: text("revision")?,
            quantization: methods.first().filter(|_| methods.len() == 1).cloned(),
            is_classifier: labels.is_some()
                || text("task_type")?.as_deref() == Some(CLASSIFY)
                || class.flatten().is_some_and(|class| class.ends_with("SequenceClassification")),
            labels: labels.clone(),
            prompt_format: prompt_format.clone(),
            has_fingerprint: fingerprint.is_some(),
        })
    }
}

/// The tokenizer to use with an adapter: its own if it has one, as it does for new
/// tokens, and otherwise the base model's.
pub fn tokenizer(base: &Checkpoint, id_or_folder: impl AsRef<Path>) -> Result<Tokenizer> {
    let folder = &*super::locate(id_or_folder.as_ref())?;
    read_config::open(folder)?;
    let record = Record::read(&folder::open_weights(folder)?)?;
    Tokenizer::load(base, folder::tokenizer_files(folder, &record)?.map(|files| (folder, files)))
}
