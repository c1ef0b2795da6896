//! How a request fails, and when it is tried again.

use std::time::Duration;

use chrono::{DateTime, Utc};
use reqwest::{Response, StatusCode};

use crate::error::Error;

const RETRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// The hub counts requests in windows of five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(310);

pub(super) enum Failure {
    /// There is no such file or revision. `commit` is the one that lacks the file.
    Absent { commit: Option<String> },
    /// The repository is gated, private or unknown.
    Refused(String),
    /// The server is overloaded or limits our requests, and may say for how long.
    Busy { said: String, retry_after: Option<Duration> },
    /// The connection could not be made, or broke.
    Connection(String),
    /// Nothing arrived for so long.
    Silent(Duration),
    /// What arrived is not what the hub announced.
    Damaged(String),
    /// An answer that another try will not change.
    Unexpected(String),
    /// The cache cannot be read or written.
    Local(Error),
}

impl Failure {
    /// What a response with an error status means.
    pub fn of(response: &Response) -> Self {
        let status = response.status();
        let said = match header(response, "x-error-message") {
            Some(message) => format!("{status}: {message}"),
            None => status.to_string(),
        };
        match status {
            StatusCode::NOT_FOUND if header(response, "x-error-code") != Some("RepoNotFound") => {
                Self::Absent { commit: commit(response).map(Into::into) }
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND => {
                Self::Refused(said)
            }
            _ if matches!(status.as_u16(), 408 | 429 | 500..) => {
                Self::Busy { said, retry_after: retry_after(response) }
            }
            _ => Self::Unexpected(format!("the hub answered {said}")),
        }
    }

    /// The pause before the next try, after `retries` vain ones. `None` means giving up.
    pub fn pause(&self, retries: u32) -> Option<Duration> {
        if retries >= RETRIES {
            return None;
        }
        match self {
            Self::Busy { retry_after: Some(pause), .. } => {
                (*pause <= LONGEST_PAUSE).then_some(*pause)
            }
            Self::Busy { .. } | Self::Connection(_) => Some(FIRST_PAUSE * 2_u32.pow(retries)),
            // The timeout has been a long pause already.
            Self::Silent(_) => Some(FIRST_PAUSE),
            _ => None,
        }
    }
}

impl From<Error> for Failure {
    fn from(fault: Error) -> Self {
        Self::Local(fault)
    }
}

/// Only the root cause is kept, since the outer messages hold addresses with signatures.
impl From<reqwest::Error> for Failure {
    fn from(fault: reqwest::Error) -> Self {
        let mut cause: &dyn std::error::Error = &fault;
        while let Some(deeper) = cause.source() {
            cause = deeper;
        }
        if fault.is_builder() {
            Self::Unexpected(cause.to_string())
        } else {
            Self::Connection(cause.to_string())
        }
    }
}

pub(super) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub(super) fn commit(response: &Response) -> Option<&str> {
    header(response, "x-repo-commit").filter(|commit| is_commit(commit))
}

pub(super) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// From the hub's `RateLimit: "resolvers";r=0;t=55`, or else from `Retry-After`.
fn retry_after(response: &Response) -> Option<Duration> {
    let limit = header(response, "ratelimit").unwrap_or_default();
    let field = |name| limit.split(';').find_map(|field| field.trim().strip_prefix(name));
    let reset = field("t=").filter(|_| field("r=") == Some("0"));
    let when = reset.or(header(response, "retry-after"))?;
    match when.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => (DateTime::parse_from_rfc2822(when).ok()?.to_utc() - Utc::now()).to_std().ok(),
    }
}
