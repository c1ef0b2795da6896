//! What an adapter folder says about itself.

use std::fmt;
use std::path::Path;

use super::read_config;
use super::record::Record;
use super::{Report, folder};
use crate::arch::Purpose;
use crate::data::{Columns, Labels, ProblemType};
use crate::error::{Error, Result};
use crate::nn::Settings;
use crate::prompt::PromptFormat;
use crate::quant::QuantConfig;
use crate::{Checkpoint, LoadOptions, Pooling, Tokenizer};

/// What [`inspect`] finds. It prints as a summary, and with `{:#}` tensor by tensor too.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Info {
    /// The base model's hub id or folder.
    pub base_model: Option<String>,
    /// Its revision, if one was asked for.
    pub revision: Option<String>,
    /// How it was quantized, if by one method. PEFT's adapters do not record this.
    pub quantization: Option<QuantConfig>,
    /// Whether it is for a [`Classifier`](crate::Classifier).
    pub is_classifier: bool,
    /// Whether it is for an [`Embedder`](crate::Embedder).
    pub is_embedder: bool,
    /// Whether it is for a [`Tagger`](crate::Tagger).
    pub is_tagger: bool,
    /// The names of a classifier's or a tagger's labels. PEFT's adapters do not record these.
    pub labels: Option<Labels>,
    /// Whether [`load`](super::load) can tell its base from other weights, as it can for all that
    /// this crate saves.
    pub has_fingerprint: bool,
    /// How the prompts were worded in training, if that was recorded.
    pub prompt_format: Option<PromptFormat>,
    /// Its tensors, as [`save`](super::save) reports them.
    pub contents: Report,
    pub(crate) columns: Columns,
    pub(crate) purpose: Purpose,
    /// As they are in its file, unless we cannot load it.
    pub(crate) settings: Option<Settings>,
    /// How an embedder or a pooled classifier reads a text, as named facts.
    reading: Vec<(&'static str, String)>,
}

impl Info {
    /// The options that load the base model as it was in training.
    pub fn load_options(&self) -> LoadOptions {
        let options = self.labels.iter().cloned().fold(LoadOptions::new(), LoadOptions::labels);
        let options = options.pooling(self.pooling());
        self.quantization.iter().cloned().fold(options, LoadOptions::quantize)
    }

    pub(crate) fn pooling(&self) -> Pooling {
        if self.purpose == Purpose::PooledClassifier { Pooling::Sentence } else { Pooling::Stock }
    }
}

impl fmt::Display for Info {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let problem = self.labels.as_ref().map(Labels::problem_type).unwrap_or_default();
        let kind = match self.purpose {
            Purpose::LanguageModel => None,
            _ if problem == ProblemType::MultiLabel => Some("classify, with several labels"),
            _ if problem == ProblemType::Regression => Some("classify, as a number"),
            _ if problem == ProblemType::Ranking => Some("classify, as a reranker"),
            Purpose::Classifier | Purpose::PooledClassifier => Some("classify"),
            Purpose::Embedder => Some("embed"),
            Purpose::Tagger => Some("tag"),
        };
        let facts = [
            ("base model", self.base_model.clone()),
            ("revision", self.revision.clone()),
            ("base quantized in", self.quantization.as_ref().map(ToString::to_string)),
            ("task", kind.map(String::from)),
            ("labels", self.labels.as_deref().map(|labels| format!("{labels:?}"))),
        ];
        let facts = facts.into_iter().filter_map(|(name, fact)| Some((name, fact?)));
        for (name, fact) in facts.chain(self.reading.iter().cloned()) {
            writeln!(f, "{name}: {}", fact.replace(char::is_control, " "))?;
        }
        self.contents.fmt(f)
    }
}

/// Reads what an adapter was trained on, and what it holds. It reads no values and needs no model,
/// and it takes PEFT's adapters of any method.
pub fn inspect(id_or_folder: impl AsRef<Path>) -> Result<Info> {
    let folder = &super::locate(id_or_folder.as_ref())?;
    let (json, mut file) = (folder::open_config(folder)?, folder::open_weights(folder)?);
    let record = Record::read(&file)?;
    let purpose = record.purpose(&json)?;
    folder::join_head(folder, &mut file, purpose)?;
    let tensors = record.tensors(&json, &file)?;
    let size = std::fs::metadata(file.path()).map_err(Error::io("read", file.path()))?.len();
    let methods = &record.quantization;
    // Modules that we cannot run are refused on loading, and need not stop a look at the tensors.
    let modules = folder::modules(folder, &record, purpose).ok().flatten();
    let config = read_config::lora_config(&json).ok();
    Ok(Info {
        base_model: read_config::base_model(&json)?,
        revision: json.get::<String>("revision")?.filter(|text| !text.is_empty()),
        quantization: methods.first().filter(|_| methods.len() == 1).cloned(),
        is_classifier: purpose.classifies(),
        is_embedder: purpose == Purpose::Embedder,
        is_tagger: purpose == Purpose::Tagger,
        purpose,
        settings: config.map(|config| Settings { origin: record.origin, ..config.settings }),
        reading: modules.map(|modules| modules.facts()).unwrap_or_default(),
        has_fingerprint: record.fingerprint.is_some(),
        contents: Report::new(tensors, Some(size), record.origin),
        labels: record.labels,
        prompt_format: record.prompt_format,
        columns: record.columns,
    })
}

/// The tokenizer to use with an adapter: its own if it has one, as it does for new
/// tokens, and otherwise the base model's. An adapter of release 0.1 gets `tokenizer.json` as it
/// is, because it was trained so. An embedder's has the length and the prompts of its training.
pub fn tokenizer(base: &Checkpoint, id_or_folder: impl AsRef<Path>) -> Result<Tokenizer> {
    let folder = &*super::locate(id_or_folder.as_ref())?;
    let json = folder::open_config(folder)?;
    let record = Record::read(&folder::open_weights(folder)?)?;
    let modules = folder::modules(folder, &record, record.purpose(&json)?)?;
    let own = folder::tokenizer_files(folder, &record)?;
    let files = folder::tokenizer_from_training(folder, &record, own, base)?;
    let tokenizer = Tokenizer::load(base, files.map(|files| (folder, files)))?;
    Ok(modules.into_iter().fold(tokenizer, Tokenizer::with_modules))
}
