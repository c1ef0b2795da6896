//! The hub settings that `huggingface_hub` takes from the environment.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use crate::error::{Result, error};

/// The path in an environment variable, with a leading `~` expanded.
fn variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    let expanded =
        path.strip_prefix("~").ok().zip(env::home_dir()).map(|(rest, home)| home.join(rest));
    Some(expanded.unwrap_or(path))
}

/// The folders are found as `huggingface_hub` finds them, on Windows too.
fn home() -> Option<PathBuf> {
    let caches = || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    variable("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

/// The user's token, without the line end that files and scripts leave on it.
pub(super) fn token() -> Option<String> {
    let saved = || {
        fs::read_to_string(variable("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?).ok()
    };
    let token =
        env::var("HF_TOKEN").ok().filter(|token| !token.trim().is_empty()).or_else(saved)?;
    Some(token.trim().to_owned())
        .filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

fn is_on(variable: &str) -> bool {
    env::var(variable)
        .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

pub(super) fn cache_folder() -> Result<PathBuf> {
    variable("HF_HUB_CACHE")
        .or_else(|| variable("HUGGINGFACE_HUB_CACHE"))
        .or_else(|| Some(home()?.join("hub")))
        .ok_or_else(|| error!(Hub, "there is no home folder to keep downloads in; set HF_HOME"))
}

pub(super) fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE")
}

pub(super) fn allows_xet() -> bool {
    !is_on("HF_HUB_DISABLE_XET")
}

fn seconds(variable: &str) -> Option<Duration> {
    let seconds = env::var(variable).ok()?.parse().ok()?;
    (seconds > 0).then(|| Duration::from_secs(seconds))
}

/// The silence after which a request is given up.
pub(super) fn download_timeout() -> Duration {
    seconds("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or(Duration::from_secs(60))
}

/// The silence after which a cached file serves without the hub's word that it is current.
pub(super) fn etag_timeout() -> Duration {
    seconds("HF_HUB_ETAG_TIMEOUT").unwrap_or(download_timeout().min(Duration::from_secs(10)))
}
