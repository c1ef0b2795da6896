//! Ctrl-C, SIGTERM and a closed terminal during training: the first asks the run to save and stop, and another ends
//! the process at once.

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use candle_tune::{Error, ErrorKind, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

static STOP: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static CODE: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

pub fn stop_flag() -> Arc<AtomicBool> {
    STOP.clone()
}

/// SIGHUP, where Linux says that it is not being ignored, as it is under `nohup`.
fn hangup() -> Option<i32> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
    (u128::from_str_radix(ignored.trim(), 16).ok()? & 1 == 0).then_some(1)
}

pub fn catch() -> Result<()> {
    let hangup = hangup();
    for signal in [SIGINT, SIGTERM].into_iter().chain(hangup) {
        // As shells report a process that a signal ended.
        let code = 128 + signal;
        // A terminal that closes may say so twice.
        let is_urgent = if hangup == Some(signal) { Arc::default() } else { stop_flag() };
        flag::register_conditional_shutdown(signal, code, is_urgent)
            .and_then(|_| flag::register_usize(signal, CODE.clone(), code as usize))
            .and_then(|_| flag::register(signal, stop_flag()))
            .map_err(|cause| Error::new(ErrorKind::Io, format!("cannot catch signals: {cause}")))?;
    }
    Ok(())
}

/// Lets the next signal end the process, and returns whether there has been one.
pub fn release() -> bool {
    STOP.swap(true, Ordering::SeqCst)
}

pub fn exit_code() -> ExitCode {
    ExitCode::from(CODE.load(Ordering::SeqCst) as u8)
}
