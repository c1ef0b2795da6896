//! Where files come from: a folder, a GGUF file, or a repository on the hub.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::gguf_source::GgufSource;
#[cfg(feature = "hub")]
use super::hub;
use super::hub_options::{HubOptions, stays_inside};
use crate::error::{ErrorKind, Result, error};
use crate::json::Json;

#[derive(Clone, Debug)]
pub(crate) enum Source {
    Folder(PathBuf),
    Gguf(Arc<GgufSource>),
    #[cfg(feature = "hub")]
    Hub(Arc<hub::Repo>),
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

pub(crate) fn is_hub_id(id: &str) -> bool {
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
            Self::Gguf(_) => Ok(None),
            #[cfg(feature = "hub")]
            Self::Hub(repo) => repo.read(name, parse),
        }
    }

    /// The same for a file of text, which may also be made from a GGUF file's keys.
    pub(super) fn text<T>(
        &self,
        name: &str,
        parse: impl Fn(&Path, &str) -> Result<T>,
    ) -> Result<Option<T>> {
        match self {
            Self::Gguf(file) => file.text(name)?.map(|text| parse(&file.path, &text)).transpose(),
            _ => self.read(name, |path| parse(path, &crate::text::read(path, ErrorKind::Model)?)),
        }
    }

    pub(super) fn json(&self, name: &str) -> Result<Option<Json>> {
        self.text(name, |path, text| {
            Json::parse(text.as_bytes(), path.display().to_string(), ErrorKind::Model)
        })
    }
}
