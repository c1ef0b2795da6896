//! Reports a panic only if it gets this far. The library turns those of other crates' readers, on
//! damaged files, into errors of the usual kind.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::panic::{self, AssertUnwindSafe};

use parking_lot::Mutex;

use crate::console::Console;

static LATEST: Mutex<String> = Mutex::new(String::new());

/// What `work` returns. A panic in it is reported before it goes on.
pub fn reported<T>(console: &Console, work: impl FnOnce() -> T) -> T {
    panic::set_hook(Box::new(move |panic| {
        let trace =
            Some(Backtrace::capture()).filter(|trace| trace.status() == BacktraceStatus::Captured);
        *LATEST.lock() =
            format!("{panic}{}", trace.map_or(String::new(), |trace| format!("\n{trace}")));
    }));
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|cause| {
        console.bug(&LATEST.lock());
        panic::resume_unwind(cause)
    })
}
