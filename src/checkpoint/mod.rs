//! Finds and reads a model's files, in a folder or on the Hugging Face hub, and writes them.

pub(crate) mod bitsandbytes;
mod companions;
mod experts;
mod file_names;
mod fp8;
mod gguf_file;
mod gguf_rules;
mod gguf_source;
#[cfg(feature = "hub")]
mod hub;
mod hub_options;
mod matrices;
mod modules;
mod mxfp4;
mod own_modules;
mod save;
mod shared;
mod signature;
mod source;
mod stack;
mod stage;
mod stamp;
mod tensor_file;
mod tensor_writer;
mod tokenizer;
mod weights;

use std::path::Path;
use std::sync::{Arc, OnceLock};

pub(crate) use companions::{files_among, is_companion};
use file_names::CONFIG;
pub(crate) use file_names::{GENERATION, NAMED_TEMPLATES};
pub(crate) use gguf_file::{GgufTensor, check_gguf_place, write_gguf};
pub(crate) use gguf_source::{NO_CHAT, OWN_CONFIG};
#[cfg(feature = "hub")]
pub(crate) use hub::{Destination, Existing};
pub use hub_options::{Download, HubOptions};
pub(crate) use matrices::Listed;
pub(crate) use modules::{
    AfterPooling, Dense, HEAD_WEIGHTS, IDENTITY, MODULE_FILES, Modules, PoolingMode,
    cross_encoder_files,
};
pub(crate) use save::{Contents, check_empty, is_model_file, set_dtype};
pub(crate) use shared::Shared;
pub(crate) use signature::Signature;
pub(crate) use source::{Source, data_set_file, is_hub_id, repository};
pub(crate) use stack::{Piece, Stack};
pub(crate) use stage::{Leftover, Stage, replace_file, sync_folder, write_synced};
pub(crate) use stamp::stamp;
pub(crate) use tensor_file::TensorFile;
pub(crate) use tensor_writer::{Entry, dtype_of, precision_of, write_tensors};
pub use tokenizer::Tokenizer;
pub(crate) use tokenizer::{
    GgufTokenizer, TEMPLATE, TOKENIZER_FILES, TextPiece, TextStream, TokenizerFiles, Usage, Window,
    default_max_length,
};
pub(crate) use weights::{Weights, holds_model};

use crate::arch::{self, Architecture, Maths, token_ids};
use crate::error::{Error, Result, ensure, error};
use crate::json::Json;

const WEIGHTS: &str = "model.safetensors";

/// A model in the layout of transformers: `config.json`, weights and a tokenizer.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    name: String,
    revision: Option<String>,
    source: Source,
    config: Json,
    /// The text model's part of it, with its family's defaults.
    text_config: Json,
    /// Those of sentence-transformers, once they have been looked for.
    modules: Arc<OnceLock<Option<Arc<Modules>>>>,
}

impl Checkpoint {
    /// Opens a folder or a GGUF file, or else a model on the hub such as `openai-community/gpt2`.
    ///
    /// Only the config is read now; weights and tokenizer are fetched when they are first needed.
    /// The cache is the one that Python's `huggingface_hub` uses, and `HF_TOKEN`, `HF_HOME`,
    /// `HF_ENDPOINT` and `HF_HUB_OFFLINE` apply.
    pub fn open(id_or_folder: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(id_or_folder, HubOptions::new())
    }

    /// Like [`open`](Self::open), at a chosen revision or with download progress.
    pub fn open_with(id_or_folder: impl AsRef<Path>, options: HubOptions) -> Result<Self> {
        let path = id_or_folder.as_ref();
        let (revision, shown) = (options.revision.clone(), path.display());
        let (name, source) = if path.is_dir() {
            ensure!(revision.is_none(), Config, "{shown} is a folder, so it has no revisions");
            // An adapter records this name, and may be used from another working folder.
            let folder = std::path::absolute(path).map_err(Error::io("find", path))?;
            (folder.display().to_string(), Source::Folder(folder))
        } else if path.exists() {
            ensure!(revision.is_none(), Config, "{shown} is a file, so it has no revisions");
            let file = std::path::absolute(path).map_err(Error::io("find", path))?;
            (file.display().to_string(), Source::Gguf(gguf_source::GgufSource::open(file)?.into()))
        } else if path.extension().is_some_and(|it| it == "gguf") {
            return Err(error!(Model, "there is no file {shown}; a GGUF file has to be on disk"));
        } else if let Some(id) = path.to_str().filter(|id| is_hub_id(id)) {
            (id.to_owned(), Source::hub(id, "model", CONFIG, options)?)
        } else {
            let neither = "neither a folder nor a hub id such as `owner/name`";
            return Err(error!(Model, "`{shown}` is {neither}"));
        };
        let config = source
            .json(CONFIG)?
            .ok_or_else(|| error!(Model, "{name} has no {CONFIG}, so it is not a model"))?;
        let (text_config, modules) = (arch::text_config(&config)?, Arc::default());
        Ok(Self { name, revision, source, config, text_config, modules })
    }

    /// What the hub's cache has of a model. Nothing is downloaded.
    pub(crate) fn cached(id: &str, revision: Option<String>) -> Option<Self> {
        Self::open_with(id, HubOptions { revision, is_offline: true, on_progress: None }).ok()
    }

    /// The longest sequence that the model was made for, if its config says.
    pub fn context_length(&self) -> Result<Option<usize>> {
        arch::context_length(&self.text_config)
    }

    /// Checks from the config alone that the architecture is built in. Loading a
    /// [`CausalLm`](crate::CausalLm) or a [`Classifier`](crate::Classifier) does so too; call this
    /// to know before you read any data. The tokenizer, [merging](crate::merge) and
    /// [hosting](crate::host) work for other architectures as well.
    pub fn check_architecture(&self) -> Result<()> {
        // Loading may replace the dropout, so that is not judged here.
        Architecture::to_run(&self.config, Some(0.0)).map(drop)
    }

    pub(crate) fn maths(&self) -> Result<Maths> {
        Architecture::maths(&self.config)
    }

    /// Whether its config describes a classifier, or an encoder, which writes no text.
    pub fn is_for_classification(&self) -> bool {
        self.is_encoder() || self.has_classifier() == Some(true) || self.has_pooled_head()
    }

    pub(crate) fn is_encoder(&self) -> bool {
        arch::family_of(&self.config).is_some_and(|family| family.is_encoder)
    }

    /// The error for an encoder that is asked to predict the next token.
    pub(crate) fn not_a_language_model(&self) -> Error {
        self.config.error(format!(
            "the architecture `{}` is not supported as a language model, only as a classifier (`.task(Task::Classify)`), for embeddings (`.task(Task::Embed)`) or as a tagger (`.task(Task::Tag)`)",
            arch::model_type(&self.config)
        ))
    }

    /// What the config of a classifier or a tagger calls its outputs, in their order. It is empty for other models.
    pub fn label_names(&self) -> Vec<String> {
        let has_head = [self.has_classifier(), self.has_tagger()].contains(&Some(true));
        let names = self.config.fields.get("id2label").filter(|_| has_head);
        let name = |index: usize| Some(label_name(index, names?.get(index.to_string())?));
        (0..).map_while(name).collect()
    }

    /// Whether it was saved from a sequence classifier, if its config says.
    pub(crate) fn has_classifier(&self) -> Option<bool> {
        self.has_class("SequenceClassification")
    }

    pub(crate) fn has_tagger(&self) -> Option<bool> {
        self.has_class("TokenClassification")
    }

    fn has_class(&self, end: &str) -> Option<bool> {
        let classes = self.config.list::<String>("architectures").ok()?;
        (!classes.is_empty()).then(|| classes.iter().any(|class| class.ends_with(end)))
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn revision(&self) -> Option<&str> {
        self.revision.as_deref()
    }

    pub(crate) fn is_gguf(&self) -> bool {
        matches!(self.source, Source::Gguf(_))
    }

    /// The one that its files come from, if they come from the hub.
    pub(crate) fn commit(&self) -> Option<&str> {
        match &self.source {
            Source::Folder(_) | Source::Gguf(_) => None,
            #[cfg(feature = "hub")]
            Source::Hub(repo) => Some(&repo.revision),
        }
    }

    pub(crate) fn config(&self) -> &Json {
        &self.config
    }

    pub(crate) fn text_config(&self) -> &Json {
        &self.text_config
    }

    /// The message for a file that the model does not have.
    fn lacks(&self, file: &str, advice: &str) -> String {
        #[cfg(feature = "hub")]
        if matches!(&self.source, Source::Hub(repo) if repo.offline) {
            return format!("the cache has no {file} for {}, and HF_HUB_OFFLINE is set", self.name);
        }
        format!("{} has no {file}; {advice}", self.name)
    }

    /// The tokens at which the model's authors stop generating.
    pub(crate) fn stop_tokens(&self) -> Result<Vec<u32>> {
        let generation = self.generation_config()?;
        let mut tokens = Vec::new();
        for config in generation.iter().chain([&self.text_config]) {
            tokens.extend(token_ids(config, "eos_token_id")?);
        }
        Ok(tokens)
    }

    pub(crate) fn generation_config(&self) -> Result<Option<Json>> {
        self.source.json(GENERATION)
    }
}

/// An entry of `id2label`. Those that transformers made up, like `LABEL_0`, are numbers here.
pub(crate) fn label_name(index: usize, name: &serde_json::Value) -> String {
    let name = name.as_str().map_or_else(|| name.to_string(), Into::into);
    if name == format!("LABEL_{index}") { index.to_string() } else { name }
}
