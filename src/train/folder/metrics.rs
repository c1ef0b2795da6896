//! `metrics.jsonl`: a line for each step and each evaluation.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use super::tensorboard::SummaryWriter;
use crate::checkpoint::replace_file;
use crate::error::{Error, Result};
use crate::train::Event;
use crate::train::progress::Progress;

pub(super) const FILE: &str = "metrics.jsonl";

#[derive(Debug)]
pub(super) struct Metrics {
    folder: PathBuf,
    file: File,
    writer: SummaryWriter,
}

impl Metrics {
    /// Keeps what led up to `progress`, and drops what a killed run wrote after it.
    pub fn open(folder: &Path, progress: &Progress) -> Result<Self> {
        let is_past = |(step, line): &(usize, Value)| {
            *step < progress.step
                || (*step == progress.step && (line["loss"].is_number() || progress.is_evaluated()))
        };
        let open = || {
            let mut writer = SummaryWriter::create(&folder.join("tensorboard"), now())?;
            let mut past = lines(folder).filter(is_past);
            let copy = |out: &mut _| past.try_for_each(|(_, line)| write(out, &mut writer, &line));
            replace_file(&folder.join(FILE), copy)?;
            let file = File::options().append(true).open(folder.join(FILE))?;
            Ok(Self { folder: folder.into(), file, writer })
        };
        open().map_err(Error::io("write the metrics to", folder))
    }

    pub fn record(&mut self, event: &Event) -> Result<()> {
        let mut line = match event {
            Event::Stepped(step) => {
                let mut line = json!({
                    "step": step.step, "loss": step.loss, "grad_norm": step.grad_norm, "learning_rate": step.lr,
                    "tokens": step.tokens, "seconds": step.duration.as_secs_f64(),
                });
                for (name, mean) in step.metrics.iter() {
                    line[name] = mean.into();
                }
                line
            }
            Event::Evaluated { step, evaluation } => {
                let mut line = json!({ "step": step });
                for (name, value) in evaluation.figures() {
                    line[format!("eval_{name}")] = value.into();
                }
                line
            }
            _ => return Ok(()),
        };
        line["time"] = now().into();
        write(&mut self.file, &mut self.writer, &line)
            .map_err(Error::io("write the metrics to", &self.folder))
    }

    /// The event file needs no sync, since a resumed run writes it anew.
    pub fn sync(&self) -> Result<()> {
        self.file.sync_all().map_err(Error::io("write the metrics to", &self.folder))
    }
}

fn write(out: &mut impl Write, writer: &mut SummaryWriter, line: &Value) -> io::Result<()> {
    out.write_all(format!("{line}\n").as_bytes())?;
    // The tags are those that transformers uses.
    let tag = |key: &str| {
        key.strip_prefix("eval_").map_or(format!("train/{key}"), |name| format!("eval/{name}"))
    };
    let scalars = figures(line).map(|(key, value)| (tag(key), value));
    writer.add(line["time"].as_f64().unwrap_or(0.0), line["step"].as_i64().unwrap_or(0), scalars)
}

/// What a line says of the model, without its step, time and size.
pub(super) fn figures(line: &Value) -> impl Iterator<Item = (&str, f64)> {
    let fields = line.as_object().into_iter().flatten();
    let figures =
        fields.filter(|(key, _)| !["step", "time", "tokens", "seconds"].contains(&key.as_str()));
    figures.filter_map(|(key, value)| Some((key.as_str(), value.as_f64()?)))
}

/// The lines that are whole, each with its step.
pub(super) fn lines(folder: &Path) -> impl Iterator<Item = (usize, Value)> + use<> {
    let file = File::open(folder.join(FILE)).into_iter();
    let lines = file.flat_map(|file| BufReader::new(file).split(b'\n').map_while(Result::ok));
    lines.filter_map(|line| {
        let line: Value = serde_json::from_slice(&line).ok()?;
        Some((line["step"].as_u64()? as usize, line))
    })
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}
