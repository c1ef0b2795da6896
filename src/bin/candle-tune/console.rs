//! Results go to standard output; progress and warnings go to standard error.

use std::fmt::Display;
use std::io::{self, Write};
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
}

struct Task {
    name: String,
    bar: ProgressBar,
    last_line: Instant,
}

impl Console {
    pub fn new() -> Self {
        Self { task: Arc::default(), is_silent: Arc::default() }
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
            let _ = writeln!(io::stderr(), "{line}");
        }
    }

    /// Every rank reports its own.
    pub fn bug(&self, panic: &str) {
        self.clear();
        let _ = writeln!(io::stderr(), "error: this is a bug in candle-tune. It {panic}");
    }

    pub fn warn(&self, line: impl Display) {
        self.note(format_args!("warning: {line}"));
    }

    pub fn result(&self, text: &str) -> Result<()> {
        self.print(&format!("{text}\n"))
    }

    /// A part of the result, at once.
    pub fn print(&self, text: &str) -> Result<()> {
        if self.is_silent() {
            return Ok(());
        }
        self.clear();
        match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
            Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
                Err(Error::new(ErrorKind::Io, format!("cannot print the result: {cause}")))
            }
            _ => Ok(()),
        }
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
                .with_prefix(name.to_owned())
                .with_position(done);
            bar.reset_eta();
            Task { name: name.into(), bar, last_line: Instant::now() }
        });
        if task.bar.is_hidden() && (done == total || task.last_line.elapsed() >= LINE_INTERVAL) {
            task.last_line = Instant::now();
            let _ = writeln!(io::stderr(), "{name}: {detail}");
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

/// "1 step", "2 steps"
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
