//! Results go to standard output; progress and warnings go to standard error.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use candle_tune::corda::Progress;
use candle_tune::job::{Event, Sample};
use candle_tune::train::{self, Step};
use candle_tune::{Download, Error, ErrorKind, Result};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use parking_lot::Mutex;

use crate::flags::in_place_of_options;

/// Without a terminal, progress is a line at most this often.
const LINE_INTERVAL: Duration = Duration::from_secs(10);

/// A command's result, for people and for programs.
pub struct Report {
    pub text: String,
    pub json: serde_json::Value,
}

#[derive(Clone, Default)]
pub struct Console {
    task: Arc<Mutex<Option<Task>>>,
    is_silent: Arc<AtomicBool>,
    is_closed: Arc<AtomicBool>,
    /// The length of the run.
    steps: Arc<AtomicUsize>,
}

struct Task {
    name: String,
    bar: ProgressBar,
    last_line: Instant,
}

impl Console {
    /// For the ranks after the first, which speaks for all.
    pub fn silence(&self, is_silent: bool) {
        self.is_silent.store(is_silent, Relaxed);
    }

    fn is_silent(&self) -> bool {
        self.is_silent.load(Relaxed)
    }

    fn clear(&self) {
        if let Some(task) = self.task.lock().take() {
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
    pub fn progress(&self, name: &str, done: usize, total: usize, detail: String) {
        if self.is_silent() {
            return;
        } else if self.task.lock().as_ref().is_some_and(|task| task.name != name) {
            self.clear();
        }
        let mut task = self.task.lock();
        let task = task.get_or_insert_with(|| {
            let style = ProgressStyle::with_template("{prefix} [{bar:24}] {msg}, {eta} left")
                .expect("a valid template");
            let bar = ProgressBar::new(total as u64)
                .with_style(style.progress_chars("=> "))
                .with_prefix(printable(name))
                .with_position(done as u64);
            bar.reset_eta();
            Task { name: name.into(), bar, last_line: Instant::now() }
        });
        if task.bar.is_hidden() && (done == total || task.last_line.elapsed() >= LINE_INTERVAL) {
            task.last_line = Instant::now();
            let _ = writeln!(io::stderr(), "{}: {detail}", printable(name));
        }
        task.bar.set_message(detail);
        task.bar.set_position(done as u64);
    }

    /// The same for work that is counted in `noun`s.
    pub fn count(&self, name: &str, done: usize, total: usize, noun: &str) {
        self.progress(name, done, total, format!("{done}/{total} {noun}s"));
    }

    pub fn show(&self, event: Event<'_>) {
        match event {
            Event::Note(text) => self.note(in_place_of_options(text)),
            Event::Warning(text) => self.warn(in_place_of_options(text)),
            Event::Download(Download { file, retry_in: Some(pause), .. }) => {
                self.note(format_args!("{file} did not arrive; trying again in {pause:.1?}"))
            }
            Event::Download(Download { file, done, total, .. }) => {
                let bytes = format!("{} of {}", HumanBytes(done), HumanBytes(total));
                self.progress(&format!("downloading {file}"), done as usize, total as usize, bytes)
            }
            Event::Uploading { done, total } => {
                let bytes = format!("{} of {}", HumanBytes(done), HumanBytes(total));
                self.progress("uploading", done as usize, total as usize, bytes)
            }
            Event::Calibrating(Progress::Reading { done, total, .. }) => {
                self.count("calibrating", done, total, "example")
            }
            Event::Calibrating(Progress::Decomposing { done, total, .. }) => {
                self.count("decomposing", done, total, "layer")
            }
            Event::Exporting { done, total } => self.count("exporting", done, total, "tensor"),
            Event::Training(train::Event::Evaluating { done, total, .. }) => {
                self.count("evaluating", done, total, "example")
            }
            Event::Answering { done, total, .. } => self.count("answering", done, total, "row"),
            Event::Training(train::Event::Started { steps, done, .. }) => {
                self.steps.store(steps, Relaxed);
                self.progress("training", done, steps, format!("step {done}/{steps}"))
            }
            Event::Training(train::Event::Stepped(Step {
                step,
                loss,
                grad_norm,
                lr,
                metrics,
                ..
            })) => {
                let steps = self.steps.load(Relaxed);
                let (name, value) =
                    metrics.get("reward").map_or(("loss", loss), |it| ("reward", it));
                let figures = format!("{name} {value:.4}, grad norm {grad_norm:.2}, lr {lr:.1e}");
                self.progress("training", step, steps, format!("step {step}/{steps}, {figures}"))
            }
            Event::Sample(before, Sample { prompt, expected, answer, .. }) => {
                let before = before.map_or(String::new(), |before| row("before", &before.answer));
                let (given, expected) = (row("given", prompt), row("in the data", expected));
                self.note(format_args!("sample{given}{expected}{before}{}", row("after", answer)))
            }
            _ => {}
        }
    }
}

/// A line of a sample. A long text keeps its end, which is where a prompt asks its question.
pub fn row(name: &str, text: &str) -> String {
    let start = text.ceil_char_boundary(text.len().saturating_sub(400));
    let ellipsis = if start > 0 { "… " } else { "" };
    format!("\n  {name:<11}  {ellipsis}{}", text[start..].replace('\n', "\\n"))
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

/// The most that this process has held, on Linux only. `ru_maxrss` would not do, because a process inherits it from its parent.
pub fn peak_rss_mib() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?;
    Some(kib.parse::<f64>().ok()? / 1024.0)
}
