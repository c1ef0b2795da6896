//! Results go to standard output; progress and warnings go to standard error.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use candle_tune::train::Step;
use candle_tune::{Download, Error, ErrorKind, Result};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

/// Without a terminal, progress is a line at most this often.
const LINE_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Console {
    task: Arc<Mutex<Option<Task>>>,
    is_silent: Arc<AtomicBool>,
    is_closed: Arc<AtomicBool>,
}

struct Task {
    name: String,
    bar: ProgressBar,
    last_line: Instant,
}

impl Console {
    pub fn new() -> Self {
        Self { task: Arc::default(), is_silent: Arc::default(), is_closed: Arc::default() }
    }

    /// For the ranks after the first, which speaks for all.
    pub fn silence(&self) {
        self.is_silent.store(true, Relaxed);
    }

    fn is_silent(&self) -> bool {
        self.is_silent.load(Relaxed)
    }

    fn task(&self) -> MutexGuard<'_, Option<Task>> {
        self.task.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn clear(&self) {
        if let Some(task) = self.task().take() {
            task.bar.finish_and_clear();
        }
    }

    /// A closed standard error must not end a run, so failures to write are ignored.
    pub fn note(&self, line: impl Display) {
        self.clear();
        if !self.is_silent() {
            let _ = writeln!(io::stderr(), "{}", printable(&line.to_string()));
        }
    }

    /// Every rank reports its own.
    pub fn bug(&self, panic: &str) {
        self.clear();
        let _ =
            writeln!(io::stderr(), "error: this is a bug in candle-tune. It {}", printable(panic));
    }

    pub fn warn(&self, line: impl Display) {
        self.note(format_args!("warning: {line}"));
    }

    pub fn result(&self, text: &str) -> Result<()> {
        self.print(&format!("{text}\n"))
    }

    /// A part of the result, at once. It is an error if nobody reads on, so that the work ends.
    pub fn print(&self, text: &str) -> Result<()> {
        if self.is_silent() {
            return Ok(());
        }
        self.clear();
        let mut out = io::stdout();
        let text = if out.is_terminal() { &printable(text) } else { text };
        out.write_all(text.as_bytes()).and_then(|()| out.flush()).map_err(|cause| {
            self.is_closed.store(cause.kind() == io::ErrorKind::BrokenPipe, Relaxed);
            Error::new(ErrorKind::Io, format!("cannot print the result: {cause}"))
        })
    }

    /// Whether the reader of standard output has had enough, as `head` does.
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    /// Shows how far the named task is: as a bar on a terminal, and otherwise as a line now and then.
    pub fn progress(&self, name: &str, done: u64, total: u64, detail: String) {
        if self.is_silent() {
            return;
        } else if self.task().as_ref().is_some_and(|task| task.name != name) {
            self.clear();
        }
        let mut task = self.task();
        let task = task.get_or_insert_with(|| {
            let style = ProgressStyle::with_template("{prefix} [{bar:24}] {msg}, {eta} left")
                .expect("a valid template");
            let bar = ProgressBar::new(total)
                .with_style(style.progress_chars("=> "))
                .with_prefix(printable(name))
                .with_position(done);
            bar.reset_eta();
            Task { name: name.into(), bar, last_line: Instant::now() }
        });
        if task.bar.is_hidden() && (done == total || task.last_line.elapsed() >= LINE_INTERVAL) {
            task.last_line = Instant::now();
            let _ = writeln!(io::stderr(), "{}: {detail}", printable(name));
        }
        task.bar.set_message(detail);
        task.bar.set_position(done);
    }

    pub fn download(&self, Download { file, done, total, retry_in, .. }: Download<'_>) {
        if let Some(pause) = retry_in {
            return self.note(format_args!("{file} did not arrive; trying again in {pause:.1?}"));
        }
        self.progress(
            &format!("downloading {file}"),
            done,
            total,
            format!("{} of {}", HumanBytes(done), HumanBytes(total)),
        );
    }

    pub fn stepped(&self, Step { step, loss, grad_norm, lr, .. }: &Step, total: usize) {
        let figures = format!("loss {loss:.4}, grad norm {grad_norm:.2}, lr {lr:.1e}");
        self.progress(
            "training",
            *step as u64,
            total as u64,
            format!("step {step}/{total}, {figures}"),
        );
    }

    pub fn evaluating(&self, done: usize, examples: usize) {
        self.progress(
            "evaluating",
            done as u64,
            examples as u64,
            format!("{done}/{examples} examples"),
        );
    }
}

/// Control characters would act on a terminal, or vanish from a page, rather than show.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() && !"\n\t".contains(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// "1 step", "2 steps"
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
