//! Ctrl-C, SIGTERM and a closed terminal during training: the first asks the run to save and stop, and another ends
//! the process at once.

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::console::Console;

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

pub fn catch(console: &Console) {
    let hangup = hangup();
    for signal in [SIGINT, SIGTERM].into_iter().chain(hangup) {
        // As shells report a process that a signal ended.
        let code = 128 + signal;
        // A terminal that closes may say so twice.
        let is_urgent = if hangup == Some(signal) { Arc::default() } else { stop_flag() };
        let caught = flag::register_conditional_shutdown(signal, code, is_urgent)
            .and_then(|_| flag::register_usize(signal, CODE.clone(), code as usize))
            .and_then(|_| flag::register(signal, stop_flag()));
        if let Err(cause) = caught {
            console.warn(format_args!("signal {signal} will end the run unsaved: {cause}"));
        }
    }
}

/// Lets the next signal end the process.
pub fn release() {
    STOP.store(true, Ordering::SeqCst);
}

pub fn exit_code() -> ExitCode {
    ExitCode::from(CODE.load(Ordering::SeqCst) as u8)
}
