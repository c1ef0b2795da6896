//! Finds and reads a model's files, in a folder or on the Hugging Face hub, and writes them.

pub(crate) mod bitsandbytes;
#[cfg(feature = "hub")]
mod cache;
#[cfg(feature = "hub")]
mod environment;
#[cfg(feature = "hub")]
mod hub;
mod save;
mod tensor_file;
mod tensor_writer;
mod tokenizer;
mod weights;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use save::{Contents, sync_folder, write_synced};
pub(crate) use tensor_file::TensorFile;
pub(crate) use tensor_writer::{Entry, dtype_of, precision_of, write_tensors};
pub use tokenizer::Tokenizer;
pub(crate) use tokenizer::{TEMPLATE, TOKENIZER_FILES, TokenizerFiles};
pub(crate) use weights::{Listed, Weights, holds_model};

use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::json::Json;

const CONFIG: &str = "config.json";
pub(crate) const GENERATION: &str = "generation_config.json";
const WEIGHTS: &str = "model.safetensors";

/// A model in the layout of transformers: `config.json`, weights and a tokenizer.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    name: String,
    revision: Option<String>,
    source: Source,
    config: Json,
}

/// Where files come from.
#[derive(Clone, Debug)]
pub(crate) enum Source {
    Folder(PathBuf),
    #[cfg(feature = "hub")]
    Hub(Arc<hub::Repo>),
}

impl Checkpoint {
    /// Opens a folder, or else a model on the hub such as `openai-community/gpt2`.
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
        let revision = options.revision.clone();
        let (name, source) = if path.is_dir() {
            ensure!(
                revision.is_none(),
                Config,
                "{} is a folder, so it has no revisions",
                path.display()
            );
            // An adapter records this name, and may be used from another working folder.
            let folder = std::path::absolute(path).map_err(Error::io("find", path))?;
            (folder.display().to_string(), Source::Folder(folder))
        } else {
            ensure!(
                !path.exists(),
                Model,
                "{} is a file; give the folder that holds the model's {CONFIG}",
                path.display()
            );
            let id = path.to_str().filter(|id| is_hub_id(id));
            let id = id.ok_or_else(|| {
                error!(
                    Model,
                    "`{}` is neither a folder nor a hub id such as `owner/name`",
                    path.display()
                )
            })?;
            (id.to_owned(), Source::hub(id, "model", CONFIG, options)?)
        };
        let config = source
            .json(CONFIG)?
            .ok_or_else(|| error!(Model, "{name} has no {CONFIG}, so it is not a model"))?;
        Ok(Self { name, revision, source, config })
    }

    /// The model's tokenizer. A model without one can still train on token ids, so a missing
    /// `tokenizer.json` is an error only once there is text to encode.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::load(self, None)
    }

    /// The longest sequence that the model was made for, if its config says.
    pub fn context_length(&self) -> Result<Option<usize>> {
        let positions: Option<usize> =
            self.config.get("n_positions")?.or(self.config.get("max_position_embeddings")?);
        // RoBERTa counts positions from after its padding token's id.
        let unused = if self.model_type().ends_with("roberta") {
            self.config.get_or("pad_token_id", 1_usize)?.saturating_add(1)
        } else {
            0
        };
        Ok(positions.map(|positions| positions.saturating_sub(unused)))
    }

    /// Whether its config describes a classifier, or an encoder, which can serve as nothing else here.
    pub fn is_for_classification(&self) -> bool {
        ["bert", "roberta", "xlm-roberta", "deberta-v2"].contains(&self.model_type())
            || self.has_classifier() == Some(true)
    }

    /// What the config of a classifier calls its outputs, in their order. It is empty for other models.
    pub fn label_names(&self) -> Vec<String> {
        let names =
            self.config.fields.get("id2label").filter(|_| self.has_classifier() == Some(true));
        let name = |index: usize| Some(label_name(index, names?.get(index.to_string())?));
        (0..).map_while(name).collect()
    }

    /// Whether it was saved from a sequence classifier, if its config says.
    pub(crate) fn has_classifier(&self) -> Option<bool> {
        let classes = self
            .config
            .list::<String>("architectures")
            .ok()
            .filter(|classes| !classes.is_empty())?;
        Some(classes.iter().any(|class| class.ends_with("SequenceClassification")))
    }

    pub(crate) fn model_type(&self) -> &str {
        self.config.fields.get("model_type").and_then(|name| name.as_str()).unwrap_or_default()
    }

    /// Whether its config says that the weights are stored quantized.
    pub fn is_quantized(&self) -> bool {
        self.config.is_set(bitsandbytes::CONFIG_KEY)
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn revision(&self) -> Option<&str> {
        self.revision.as_deref()
    }

    pub(crate) fn config(&self) -> &Json {
        &self.config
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
        for config in generation.iter().chain([&self.config]) {
            tokens.extend(token_ids(config, "eos_token_id")?);
        }
        Ok(tokens)
    }

    pub(crate) fn generation_config(&self) -> Result<Option<Json>> {
        self.source.json(GENERATION)
    }
}

/// The ids under a key such as `eos_token_id`. Some configs write -1 for "none".
pub(crate) fn token_ids(config: &Json, key: &str) -> Result<Vec<u32>> {
    Ok(config.list::<i64>(key)?.into_iter().filter_map(|id| id.try_into().ok()).collect())
}

/// Fetches `datasets/OWNER/NAME[@REVISION]/FILE`.
pub(crate) fn data_set_file(address: &str, options: &HubOptions) -> Result<PathBuf> {
    let misspelt = || {
        error!(
            Data,
            "hf://{address} should be written hf://datasets/OWNER/NAME/FILE, or with NAME@REVISION"
        )
    };
    let ["datasets", owner, name, file] = address.splitn(4, '/').collect::<Vec<_>>()[..] else {
        return Err(misspelt());
    };
    let found = repository(&format!("{owner}/{name}"), options.clone());
    #[cfg_attr(not(feature = "hub"), expect(unused_variables))]
    let (id, options) = found.filter(|_| stays_inside(file)).ok_or_else(misspelt)?;
    #[cfg(feature = "hub")]
    return hub::Repo::data_set_file(&id, file, options);
    #[cfg(not(feature = "hub"))]
    Err(error!(Hub, "{file} of the data set {id} needs candle-tune's `hub` feature"))
}

/// The id in `OWNER/NAME[@REVISION]`, and the options with that revision.
pub(crate) fn repository(address: &str, mut options: HubOptions) -> Option<(String, HubOptions)> {
    let (id, revision) = address.split_once('@').map_or((address, None), |(id, at)| (id, Some(at)));
    options.revision = revision.map(|at| at.replace("%2F", "/")).or(options.revision);
    let is_valid =
        id.contains('/') && is_hub_id(id) && options.revision.as_deref().is_none_or(stays_inside);
    is_valid.then(|| (id.into(), options))
}

fn stays_inside(path: &str) -> bool {
    path.split(['/', '\\']).all(|part| !["", ".", ".."].contains(&part))
}

fn is_hub_id(id: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    id.splitn(2, '/').all(is_name)
}

impl Source {
    #[cfg(feature = "hub")]
    pub fn hub(id: &str, what: &str, config: &str, options: HubOptions) -> Result<Self> {
        Ok(Self::Hub(Arc::new(hub::Repo::open(id, what, config, options)?)))
    }

    #[cfg(not(feature = "hub"))]
    pub fn hub(id: &str, _: &str, _: &str, _: HubOptions) -> Result<Self> {
        Err(error!(Hub, "there is no folder `{id}`, and hub ids need candle-tune's `hub` feature"))
    }

    /// What `parse` makes of the named file, or `None` if the model has no such file.
    pub fn read<T>(&self, name: &str, parse: impl Fn(&Path) -> Result<T>) -> Result<Option<T>> {
        match self {
            Self::Folder(folder) => {
                let path = folder.join(name);
                path.exists().then(|| parse(&path)).transpose()
            }
            #[cfg(feature = "hub")]
            Self::Hub(repo) => repo.read(name, parse),
        }
    }

    fn json(&self, name: &str) -> Result<Option<Json>> {
        self.read(name, |path| Json::read(path, ErrorKind::Model))
    }
}

type OnProgress = Arc<dyn Fn(Download<'_>) + Send + Sync>;

/// How [`Checkpoint::open_with`] or [`adapter::fetch`](crate::adapter::fetch) uses the hub.
#[derive(Clone, Default)]
#[must_use]
pub struct HubOptions {
    revision: Option<String>,
    on_progress: Option<OnProgress>,
}

impl HubOptions {
    /// The `main` branch, without progress reports.
    pub fn new() -> Self {
        Self::default()
    }

    /// A branch, tag or commit.
    pub fn revision(mut self, revision: impl Into<String>) -> Self {
        self.revision = Some(revision.into());
        self
    }

    /// Is called as files arrive.
    pub fn on_progress(mut self, report: impl Fn(Download<'_>) + Send + Sync + 'static) -> Self {
        self.on_progress = Some(Arc::new(report));
        self
    }
}

impl fmt::Debug for HubOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HubOptions").field("revision", &self.revision).finish_non_exhaustive()
    }
}

/// How far a file has been downloaded.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Download<'a> {
    /// The file's name within the model or the data set.
    pub file: &'a str,
    /// The bytes so far.
    pub done: u64,
    /// The file's size, or 0 if the server did not say.
    pub total: u64,
}

/// An entry of `id2label`. Those that transformers made up, like `LABEL_0`, are numbers here.
pub(crate) fn label_name(index: usize, name: &serde_json::Value) -> String {
    let name = name.as_str().map_or_else(|| name.to_string(), Into::into);
    if name == format!("LABEL_{index}") { index.to_string() } else { name }
}
