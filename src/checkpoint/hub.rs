//! Downloads through `hf-hub`, adding what it lacks: offline mode, a timeout, and a check of what
//! arrived.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, SystemTime};

use hf_hub::progress::{DownloadEvent, FileStatus, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFClientSync, HFError, HFRepositorySync, RepoType};

use super::{Download, HubOptions, cache, environment};
use crate::error::{Error, ErrorKind, Result, error};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Model,
    DataSet,
}

/// A model or a data set on the hub.
pub(crate) struct Repo {
    kind: Kind,
    id: String,
    revision: String,
    client: HFClientSync,
    cache: PathBuf,
    pub offline: bool,
    options: HubOptions,
}

enum Message {
    Progress(DownloadEvent),
    Done(Result<PathBuf, HFError>),
}

struct Forward(mpsc::Sender<Message>);

impl ProgressHandler for Forward {
    fn on_progress(&self, event: &ProgressEvent) {
        if let ProgressEvent::Download(event) = event {
            let _ = self.0.send(Message::Progress(event.clone())); // nobody listens after a timeout
        }
    }
}

/// The outcome of one request.
enum Fetched {
    File(PathBuf),
    Absent,
    Damaged(String),
}

impl Repo {
    fn new(kind: Kind, id: &str, options: HubOptions) -> Result<Self> {
        let cache = environment::cache_folder()?;
        let mut builder = HFClient::builder().cache_dir(&cache).retry_max_attempts(3);
        if let Some(token) = environment::token() {
            builder = builder.token(token);
        }
        let client = builder.build_sync().map_err(|cause| {
            error!(Hub, "cannot set up the hub client (is HF_ENDPOINT a URL?): {cause}")
        })?;
        let offline = environment::is_offline();
        let revision = options.revision.clone().unwrap_or_else(|| "main".into());
        Ok(Self { kind, id: id.into(), revision, client, cache, offline, options })
    }

    /// Where a data set's file lies in the cache.
    pub fn data_set_file(id: &str, name: &str, options: HubOptions) -> Result<PathBuf> {
        let repo = Self::new(Kind::DataSet, id, options)?;
        repo.read(name, |path| Ok(path.into()))?.ok_or_else(|| {
            let what = format!("{name} of the data set {id} at revision `{}`", repo.revision);
            if repo.offline {
                error!(Hub, "the cache has no {what}, and HF_HUB_OFFLINE is set")
            } else {
                error!(Hub, "the hub has no {what}")
            }
        })
    }

    /// A model or an adapter, pinned to the commit of its `config` so that its files belong together.
    pub fn open(id: &str, what: &str, config: &str, options: HubOptions) -> Result<Self> {
        let mut repo = Self::new(Kind::Model, id, options)?;
        let offline = repo.offline;
        // A cached file lies in a folder named after its commit.
        let commit = repo.read(config, |path| {
            Ok(path.parent().and_then(Path::file_name).map(|name| name.display().to_string()))
        })?;
        repo.revision = commit.flatten().ok_or_else(|| {
            let revision = &repo.revision;
            if offline {
                error!(Hub, "there is no folder `{id}`, the cache has no such {what} at revision `{revision}`, and HF_HUB_OFFLINE is set")
            } else {
                error!(Hub, "there is no folder `{id}`, and the hub has no such {what} with a file {config} at revision `{revision}`")
            }
        })?;
        Ok(repo)
    }

    /// What `parse` makes of the file. A damaged copy is removed and fetched once more.
    pub fn read<T>(&self, name: &str, parse: impl Fn(&Path) -> Result<T>) -> Result<Option<T>> {
        let mut damage = String::new();
        for _ in 0..2 {
            damage = match self.fetch(name)? {
                Fetched::Absent => return Ok(None),
                Fetched::Damaged(damage) => damage,
                Fetched::File(path) => match parse(&path) {
                    Ok(parsed) => return Ok(Some(parsed)),
                    Err(fault) if self.offline || fault.kind() == ErrorKind::Io => {
                        return Err(fault);
                    }
                    Err(fault) if cache::matches_hash(&path)? == Some(true) => return Err(fault),
                    Err(fault) => cache::remove(&path).map(|()| fault.to_string())?,
                },
            };
        }
        Err(error!(Hub, "{name} of {} arrived damaged twice and was not kept: {damage}", self.id))
    }

    fn fetch(&self, name: &str) -> Result<Fetched> {
        let cached = request(&self.client, self.kind, &self.id, &self.revision, name, None);
        let pinned =
            self.revision.len() == 40 && self.revision.bytes().all(|b| b.is_ascii_hexdigit());
        match cached {
            Ok(path) if pinned || self.offline => Ok(Fetched::File(path)),
            Err(HFError::EntryNotFound { .. }) if pinned => Ok(Fetched::Absent),
            Err(_) if self.offline => Ok(Fetched::Absent),
            cached => self.download(name, cached.ok()),
        }
    }

    /// Asks the hub. As in Python, `cached` serves if the hub does not answer or refuses.
    fn download(&self, name: &str, cached: Option<PathBuf>) -> Result<Fetched> {
        let started = SystemTime::now();
        let (sender, messages) = mpsc::channel();
        let (client, id, revision, file) =
            (self.client.clone(), self.id.clone(), self.revision.clone(), name.to_owned());
        let kind = self.kind;
        std::thread::spawn(move || {
            let result =
                request(&client, kind, &id, &revision, &file, Some(Forward(sender.clone())));
            sender.send(Message::Done(result)).ok()
        });

        let patience = environment::patience();
        let (mut size, mut arriving, mut reported) = (None, false, None);
        let result = loop {
            let done = match messages.recv_timeout(Duration::from_secs(patience)) {
                Ok(Message::Done(result)) => break result,
                Ok(Message::Progress(DownloadEvent::Start { total_bytes, .. })) => {
                    size = Some(total_bytes);
                    continue;
                }
                // A file that turns out to be cached is complete without having been under way.
                Ok(Message::Progress(DownloadEvent::Progress { files })) => {
                    arriving |= files.iter().any(|file| file.status != FileStatus::Complete);
                    files.iter().map(|file| file.bytes_completed).sum()
                }
                Ok(Message::Progress(DownloadEvent::AggregateProgress {
                    bytes_completed, ..
                })) => {
                    arriving = true;
                    bytes_completed
                }
                Ok(Message::Progress(DownloadEvent::Complete)) => continue,
                Err(RecvTimeoutError::Disconnected) => {
                    break Err(HFError::Other("the download stopped".into()));
                }
                Err(RecvTimeoutError::Timeout) => {
                    let silent = || {
                        self.unreachable(
                            name,
                            &format!("no answer for {patience} seconds (HF_HUB_DOWNLOAD_TIMEOUT)"),
                        )
                    };
                    return cached.map(Fetched::File).ok_or_else(silent);
                }
            };
            if let Some((report, total)) = self.options.on_progress.as_ref().zip(size)
                && arriving
                && reported.replace(done) != Some(done)
            {
                report(Download { file: name, done, total });
            }
        };

        match (result, size) {
            (Ok(path), None) => Ok(Fetched::File(path)),
            (Ok(path), Some(size)) => match cache::damage(&path, size)? {
                Some(damage) => cache::remove(&path).map(|()| Fetched::Damaged(damage)),
                None => Ok(Fetched::File(path)),
            },
            (Err(HFError::EntryNotFound { .. }), _) => Ok(Fetched::Absent),
            // Another process is downloading it, such as another rank, and hf-hub waits only briefly.
            (Err(HFError::CacheLockTimeout { path }), _) => {
                std::fs::File::open(&path)
                    .and_then(|lock| lock.lock())
                    .map_err(Error::io("lock", &path))?;
                self.download(name, cached)
            }
            (Err(cause @ HFError::Request { .. }), Some(_)) => {
                let kind = if self.kind == Kind::Model { "models" } else { "datasets" };
                cache::remove_partial(&self.cache, &format!("{kind}/{}", self.id), started);
                Ok(Fetched::Damaged(format!("the transfer broke off: {}", root_cause(&cause))))
            }
            (Err(cause), _) => cached.map(Fetched::File).ok_or_else(|| self.explain(name, &cause)),
        }
    }

    fn explain(&self, name: &str, cause: &HFError) -> Error {
        let id = &self.id;
        match cause {
            HFError::AuthRequired { context } | HFError::Forbidden { context } => {
                let said = context
                    .server_message
                    .as_deref()
                    .map_or(String::new(), |message| format!(": {message}"));
                let refused = match self.kind {
                    Kind::Model => format!(
                        "there is no folder `{id}`, and the hub refused {name} of that repository"
                    ),
                    Kind::DataSet => format!("the hub refused {name} of the data set {id}"),
                };
                error!(
                    Hub,
                    "{refused} ({}{said}). It is gated, private or \
                     does not exist: check the name, accept its terms on its page, and set HF_TOKEN to a token that can read it",
                    context.status
                )
            }
            HFError::Request { .. } => self.unreachable(name, &root_cause(cause)),
            _ => {
                error!(Hub, "cannot download {name} of {id} into {}: {cause}", self.cache.display())
            }
        }
    }

    fn unreachable(&self, name: &str, reason: &str) -> Error {
        error!(
            Hub,
            "cannot reach the hub for {name} of {}: {reason}. Set HF_HUB_OFFLINE=1 to use only what is cached",
            self.id
        )
    }
}

/// The cached file, after a download if there is a `progress` to report to.
fn request(
    client: &HFClientSync,
    kind: Kind,
    id: &str,
    revision: &str,
    name: &str,
    progress: Option<Forward>,
) -> Result<PathBuf, HFError> {
    fn of<T: RepoType>(
        repo: HFRepositorySync<T>,
        revision: &str,
        name: &str,
        progress: Option<Forward>,
    ) -> Result<PathBuf, HFError> {
        repo.download_file()
            .filename(name)
            .revision(revision)
            .local_files_only(progress.is_none())
            .maybe_progress(progress)
            .send()
    }
    let (owner, repo) = hf_hub::split_id(id);
    match kind {
        Kind::Model => of(client.model(owner, repo), revision, name, progress),
        Kind::DataSet => of(client.dataset(owner, repo), revision, name, progress),
    }
}

fn root_cause(error: &HFError) -> String {
    let chain =
        std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    chain.last().unwrap_or(error).to_string()
}

// The client is left out because it holds the token.
impl fmt::Debug for Repo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.id, self.revision)
    }
}
