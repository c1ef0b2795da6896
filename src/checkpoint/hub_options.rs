//! What a caller may ask of a download, and what it is told.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

type OnProgress = Arc<dyn Fn(Download<'_>) + Send + Sync>;

/// How [`Checkpoint::open_with`](super::Checkpoint::open_with) or [`adapter::fetch`](crate::adapter::fetch) uses the hub.
#[derive(Clone, Default)]
#[must_use]
pub struct HubOptions {
    pub(super) revision: Option<String>,
    pub(super) is_offline: bool,
    #[cfg_attr(not(feature = "hub"), expect(dead_code))]
    pub(super) on_progress: Option<OnProgress>,
}

impl HubOptions {
    /// The `main` branch, without progress reports.
    pub fn new() -> Self {
        Self::default()
    }

    /// A branch, tag or commit.
    pub fn revision(self, revision: impl Into<String>) -> Self {
        Self { revision: Some(revision.into()), ..self }
    }

    /// Is called as files arrive, and before each pause after a failed request.
    pub fn on_progress(self, report: impl Fn(Download<'_>) + Send + Sync + 'static) -> Self {
        Self { on_progress: Some(Arc::new(report)), ..self }
    }
}

impl fmt::Debug for HubOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HubOptions")
            .field("revision", &self.revision)
            .field("is_offline", &self.is_offline)
            .finish_non_exhaustive()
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
    /// The pause that now begins, if a request failed and will be tried again.
    pub retry_in: Option<Duration>,
}

/// Whether a revision or a file's name stays within the folder that it is joined to.
pub(super) fn stays_inside(path: &str) -> bool {
    path.split(['/', '\\']).all(|part| !["", ".", ".."].contains(&part))
}
