//! Uploads an adapter or a model to the hub.

use std::path::Path;

use super::builder::{Job, note, warning};
use super::report::{card_for_hub, public_name};
use crate::checkpoint::{Shared, Weights, files_among, is_hub_id, is_model_file};
use crate::error::{ErrorKind, Result, ensure, error};
use crate::prompt::PromptFormat;
use crate::{Checkpoint, adapter, models, text};

const CARD: &str = "README.md";

/// What [`Job::push`] may show to others.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct PushOptions {
    public: bool,
    system_prompt: bool,
    dry_run: bool,
}

impl PushOptions {
    /// To a private repository, and without the system prompt from training.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes a new repository public, and allows one that is public already.
    pub fn public(self, on: bool) -> Self {
        Self { public: on, ..self }
    }

    /// Keeps the [system prompt](PromptFormat::system) and the tools that all training rows had.
    pub fn with_system_prompt(self, on: bool) -> Self {
        Self { system_prompt: on, ..self }
    }

    /// Only lists the files, and does not contact the hub.
    pub fn dry_run(self, on: bool) -> Self {
        Self { dry_run: on, ..self }
    }
}

/// What [`Job::push`] has uploaded.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Pushed {
    /// The repository's page, unless it was a dry run.
    pub url: Option<String>,
    /// The hash of the new commit.
    pub commit: Option<String>,
    /// Whether the repository is private.
    pub is_private: bool,
    /// Each file's path there, and its size.
    pub files: Vec<(String, u64)>,
    /// The files of an earlier upload that these replace.
    pub removed: Vec<String>,
}

type Files = Vec<(String, Shared)>;

impl Job {
    /// Uploads the [adapter](Self::adapter), or else the [model](Self::model)'s folder, to the
    /// repository `owner/name` as one commit. Beside an adapter, the model is the hub id to name as
    /// its base. Only weights, configs, tokenizer and card are sent, without local paths.
    pub fn push(&self, repository: &str, options: PushOptions) -> Result<Pushed> {
        ensure!(
            repository.contains('/') && is_hub_id(repository),
            Config,
            "`{repository}` is no repository on the hub; write it as `owner/name`"
        );
        let settings = self.settings()?;
        let mut files = match (&settings.adapter, &settings.model) {
            (Some(folder), base) => {
                self.adapter_files(folder, base.as_deref(), repository, &options)?
            }
            (None, Some(folder)) => self.model_files(folder, &options)?,
            (None, None) => return Err(error!(Config, "give `.adapter(..)` or `.model(..)`")),
        };
        files.sort_by(|one, other| one.0.cmp(&other.0));
        let sizes = files.iter().map(|(name, file)| Ok((name.clone(), file.size()?)));
        let pushed = Pushed {
            url: None,
            commit: None,
            is_private: !options.public,
            files: sizes.collect::<Result<_>>()?,
            removed: Vec::new(),
        };
        if options.dry_run {
            return Ok(pushed);
        }
        #[cfg(feature = "hub")]
        return self.upload(repository, files, settings.adapter.is_some(), pushed);
        #[cfg(not(feature = "hub"))]
        Err(error!(Hub, "pushing needs candle-tune's `hub` feature"))
    }

    /// `pushed` says what is intended.
    #[cfg(feature = "hub")]
    fn upload(
        &self,
        repository: &str,
        files: Files,
        is_adapter: bool,
        mut pushed: Pushed,
    ) -> Result<Pushed> {
        use super::builder::Event;
        use crate::checkpoint::{Destination, Existing};

        let destination = Destination::new(repository)?;
        if let Some(Existing { is_private, files: earlier }) = destination.existing()? {
            ensure!(
                is_private || !pushed.is_private,
                Config,
                "{repository} is public, so nothing was uploaded; give --public if everyone may see this"
            );
            if is_private && !pushed.is_private {
                warning!(
                    self,
                    "{repository} is private and stays so; its settings on the hub can change that"
                );
            }
            let (is_own, other, what): (fn(&str) -> bool, _, _) = match is_adapter {
                true => (adapter::is_adapter_file, "config.json", "a whole model"),
                false => (is_model_file, "adapter_config.json", "an adapter"),
            };
            ensure!(
                !earlier.iter().any(|name| name == other),
                Config,
                "{repository} holds {what}, whose files would get mixed with these; name another repository"
            );
            // A shard or a tokenizer that is left over would be read as part of the new upload.
            let is_stale =
                |name: &String| is_own(name) && !files.iter().any(|file| file.0 == *name);
            (pushed.is_private, pushed.removed) =
                (is_private, earlier.into_iter().filter(is_stale).collect());
        } else {
            destination.create(pushed.is_private)?;
        }
        let job = self.clone();
        let progress = move |done, total| job.send(Event::Uploading { done, total });
        let commit = destination.commit(files, &pushed.removed, progress)?;
        Ok(Pushed { url: Some(destination.url()), commit, ..pushed })
    }

    fn adapter_files(
        &self,
        folder: &Path,
        given_base: Option<&Path>,
        repository: &str,
        options: &PushOptions,
    ) -> Result<Files> {
        ensure!(folder.is_dir(), Config, "there is no adapter folder {}", folder.display());
        let info = adapter::inspect(folder)?;
        let is_on_hub = |name: &&str| is_hub_id(name) && !Path::new(name).exists();
        let base = match given_base {
            Some(given) => Some(given.to_str().filter(is_on_hub).ok_or_else(|| {
                let given = given.display();
                error!(Config, "{given} is no hub id, and others could not find that base model")
            })?),
            None => info.base_model.as_deref().filter(is_on_hub),
        };
        if let Some(base) = base {
            note!(self, "the upload names {base} as its base model");
        } else {
            warning!(
                self,
                "the upload names no base model, since the adapter knows none on the hub; give its id as `.model(..)`"
            );
        }
        let format = self.shared_format(info.prompt_format, options);
        let mut files = adapter::shared_files(folder, base, format.as_ref())?;
        let local = info.base_model.as_deref().filter(|name| !is_on_hub(name));
        files.extend(card(folder, |text| {
            let text = card_for_hub(text, repository, base);
            // PEFT's card names the base as its config does.
            let Some(path) = local.filter(|path| path.contains(['/', '\\'])) else { return text };
            text.replace(path, &base.map_or_else(|| public_name(path), Into::into))
        })?);
        Ok(files)
    }

    fn model_files(&self, folder: &Path, options: &PushOptions) -> Result<Files> {
        let shown = folder.display();
        ensure!(folder.is_dir(), Config, "{shown} is no folder of a model, such as `merge` writes");
        let format = self.shared_format(self.checkpoint(folder, None)?.prompt_format()?, options);
        let names = files_among(folder, is_model_file);
        let has_weights = names.iter().any(|name| name.ends_with(".safetensors"));
        ensure!(has_weights, Model, "{shown} has no model.safetensors");
        // It fails if a shard is lost.
        Weights::open(&Checkpoint::open(folder)?, "")?.list()?;
        let mut files = Vec::new();
        for name in names {
            let file = Shared::edited(&name, folder.join(&name), ErrorKind::Model, |config| {
                if name == "config.json" {
                    models::record_format(config, format.as_ref());
                }
            });
            files.push((name, file?));
        }
        files.extend(card(folder, |text| text)?);
        Ok(files)
    }

    fn shared_format(
        &self,
        format: Option<PromptFormat>,
        options: &PushOptions,
    ) -> Option<PromptFormat> {
        let mut format = format?;
        if let Some(what) = format.remembered().filter(|_| !options.system_prompt) {
            note!(
                self,
                "the upload leaves out {what} from training, which its users then have to give; --with-system-prompt includes that"
            );
            format.preamble = Default::default();
        }
        Some(format)
    }
}

/// The folder's card after `edit`, if it has one.
fn card(folder: &Path, edit: impl FnOnce(String) -> String) -> Result<Option<(String, Shared)>> {
    let path = folder.join(CARD);
    if !path.exists() {
        return Ok(None);
    }
    let text = edit(text::read(&path, ErrorKind::Config)?);
    let places = [std::path::absolute(folder).ok(), std::env::home_dir()].into_iter().flatten();
    for place in places.filter(|place| place.parent().is_some()) {
        let place = place.display().to_string();
        let is_part = |c: char| c.is_alphanumeric() || "._-".contains(c);
        let is_whole = |(at, _): (usize, _)| {
            !text[..at].ends_with(is_part)
                && !text[at + place.len()..].starts_with(char::is_alphanumeric)
        };
        ensure!(
            !text.match_indices(&place).any(is_whole),
            Config,
            "{} shows the local path {place}, so nothing was uploaded; take that out",
            path.display()
        );
    }
    Ok(Some((CARD.into(), Shared::Bytes(text.into_bytes()))))
}
