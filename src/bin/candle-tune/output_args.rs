//! The flags of `train` that say what goes into `--out`, and what a run that ends early leaves there.

use std::path::{Path, PathBuf};

use candle_tune::adapter::{self, EmbeddingPolicy, SaveOptions};
use candle_tune::prompt::PromptFormat;
use candle_tune::train::RunFolder;
use candle_tune::{Error, Result};

use crate::args::{count, usage, with};
use crate::task::Task;
use crate::{Console, run_files, settings};

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// The folder for the adapter, its checkpoints and the report
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Go on from the newest checkpoint in --out, if there is one; unless --model and --data are given, with that run's settings
    #[arg(long, conflicts_with = "overwrite")]
    resume: bool,
    /// Replace an adapter or a run that is already in --out
    #[arg(long)]
    overwrite: bool,
    /// Write a checkpoint after every so many steps [default: every ten minutes]
    #[arg(long, value_name = "STEPS", value_parser = count)]
    save_every: Option<usize>,
    /// How many checkpoints to keep
    #[arg(long, value_name = "N", default_value = "2", value_parser = count)]
    keep_checkpoints: usize,
    /// When the adapter holds the token embedding and the head
    #[arg(long, value_name = "POLICY", default_value = "auto")]
    save_embeddings: Policy,
    /// Show the answers to so many examples, before and after; only if this is given are they also written into --out
    #[arg(long, value_name = "N", default_value_t = 2)]
    pub samples: usize,
    /// Print every layer that gets an adapter, and CorDA's figures for each
    #[arg(long, conflicts_with = "adapter")]
    pub show_plan: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Policy {
    /// Only what the base model cannot give back
    Auto,
    /// Also where PEFT would: when they are targeted, or resized
    Targeted,
    /// Both, whole
    Always,
    /// None of their values; an error if any are trained
    Never,
}

impl OutputArgs {
    pub fn folder(&self, console: &Console) -> Result<RunFolder> {
        let folder = match (self.resume, self.overwrite) {
            (true, _) => RunFolder::resume(&self.out),
            (_, true) => RunFolder::overwrite(&self.out),
            _ => RunFolder::create(&self.out),
        }?;
        let page = self.out.join(run_files::PAGE);
        if !self.overwrite && page.exists() && !self.out.join(settings::RESOLVED).exists() {
            return Err(usage(format!(
                "{} is not from a run here; move it, or replace it (--overwrite)",
                page.display()
            )));
        }
        folder.warnings().iter().for_each(|warning| console.warn(warning));
        if self.resume && folder.step().is_none() {
            console.note(format_args!(
                "{} has no whole checkpoint, so the run starts afresh",
                self.out.display()
            ));
        }
        let folder = with(folder, self.save_every, RunFolder::save_every);
        Ok(folder.keep_checkpoints(self.keep_checkpoints))
    }

    pub fn saving(&self, format: Option<PromptFormat>) -> SaveOptions {
        with(SaveOptions::new(), format, SaveOptions::prompt_format).embeddings(
            match self.save_embeddings {
                Policy::Auto => EmbeddingPolicy::Auto,
                Policy::Targeted => EmbeddingPolicy::Targeted,
                Policy::Always => EmbeddingPolicy::Always,
                Policy::Never => EmbeddingPolicy::Never,
            },
        )
    }
}

pub fn how_to_go_on(fault: &Error, out: &Path) -> Error {
    let out = out.display().to_string();
    let is_plain = out.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
    let out = if is_plain { out } else { format!("'{}'", out.replace('\'', "'\\''")) };
    Error::new(
        fault.kind(),
        format!("{fault}, and is saved. To go on: candle-tune train --resume --out {out}"),
    )
}

/// For data that the release which began a run took, and that this one refuses.
pub fn cannot_resume(fault: &Error, folder: &RunFolder) -> Error {
    let saved = folder.saved().unwrap_or_default();
    Error::new(
        fault.kind(),
        format!(
            "{fault}. An earlier release began this run, and read its data less strictly (see CHANGELOG.md). \
             If the mended data has other tokens, go on in a new run: --adapter {}, with another --out",
            saved.display()
        ),
    )
}

/// Saves what a diverged run left. It does not take the place of an earlier run's adapter.
pub fn rescue(
    model: &impl Task,
    out: &Path,
    holds_another_run: bool,
    saving: SaveOptions,
    fault: &Error,
) -> Error {
    let folder = if holds_another_run { out.join("last-good") } else { out.into() };
    let saved = match adapter::save(model, &folder, saving) {
        Ok(_) => format!(
            "That adapter is saved in {}, so another try needs --overwrite",
            folder.display()
        ),
        Err(cause) => format!("Saving that adapter failed: {cause}"),
    };
    Error::new(fault.kind(), format!("training stopped on a non-finite number: {fault}. {saved}"))
}
