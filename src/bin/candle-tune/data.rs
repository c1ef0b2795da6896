//! Reads the data files, splits and mixes them, and says what came of it.

use std::fmt;
use std::path::{Path, PathBuf};

use candle_tune::data::{Examples, Labels, ReadOptions};
use candle_tune::prompt::PromptFormat;
use candle_tune::{Error, Result, Tokenizer};
use serde_json::{Value, json};

use crate::args::{Sources, usage, with};
use crate::console::{Console, counted};
use crate::data_args::MixArgs;
use crate::settings::Settings;
use crate::task::{Task, TaskName};

#[derive(Clone)]
pub struct Reader {
    pub options: ReadOptions,
    /// The same without any columns named.
    pub usual: ReadOptions,
    /// The format that the adapter was trained with.
    pub earlier: Option<PromptFormat>,
    /// Whether the data may depart from that, as where flags say how to word it.
    pub may_reword: bool,
    pub tokenizer: Tokenizer,
    pub context: Option<usize>,
    /// Whether `--eval-split` may put copies of a row on both sides.
    pub splits_copies: bool,
}

#[derive(Clone, Copy)]
pub enum Split {
    Share(f64),
    Count(usize),
}

pub struct TrainingData<T: Task> {
    pub examples: Examples<T::Example>,
    pub held_out: Option<Examples<T::Example>>,
    /// Those that occur in any part, or why a classifier cannot be made from them.
    pub labels: Option<Result<Labels>>,
}

impl Reader {
    /// Changes how all files are read.
    pub fn with(self, change: impl Fn(ReadOptions) -> ReadOptions) -> Self {
        Self { options: change(self.options), usual: change(self.usual), ..self }
    }

    /// With the defaults of the version that the settings are of.
    pub fn under(mut self, settings: &Settings) -> Self {
        if !settings.are_of_version_1() {
            return self;
        }
        let max_length = self.tokenizer.max_length();
        (self.splits_copies, self.may_reword) = (true, true);
        self.tokenizer = self.tokenizer.with_max_length(max_length);
        self.with(|options| {
            options
                .join_pairs(true)
                .allow_unused_columns(true)
                .allow_empty_replies(true)
                .refuse_other_tasks(false)
        })
    }

    /// For data to train on, whose task is a guess unless `--task` or an adapter says it.
    pub fn for_training(self, sources: &Sources, task: Option<TaskName>) -> Self {
        let is_a_guess = task.is_none() && sources.adapter.is_none();
        Self { options: self.options.refuse_other_tasks(is_a_guess), ..self }
    }

    /// With the labels that were given, or else the adapter's.
    pub fn labelled(self, sources: &Sources, labels: Option<Labels>) -> Self {
        let labels = labels.or_else(|| sources.info.as_ref()?.labels.clone());
        self.with(|options| with(options, labels.clone(), ReadOptions::labels))
    }

    pub fn read<T: Task>(&self, path: &Path, console: &Console) -> Result<Examples<T::Example>> {
        let (examples, name) = (T::read(path, &self.options, &self.tokenizer)?, path.display());
        console.note(format_args!("{name}: {}\n  {}", examples.form(), Counts::of::<T>(&examples)));
        if let Some(detail) = T::review(&examples) {
            console.note(format_args!("  {detail}"));
        }
        if !examples.unused_columns().is_empty() {
            console.note(format_args!("  unused columns: {}", listed(examples.unused_columns())));
        }

        let is_too_long = |example: &&T::Example| {
            self.context.is_some_and(|context| T::ids(example).len() > context)
        };
        let counts = [
            (examples.truncated(), "example", "cut to --max-length"),
            (
                examples.iter().filter(is_too_long).count(),
                "example",
                "longer than the context in the model's config",
            ),
            (examples.skipped(), "bad row", "skipped"),
        ];
        let counts = counts.into_iter().filter(|&(count, ..)| count > 0);
        let mut warnings: Vec<_> =
            counts.map(|(count, noun, what)| format!("{} {what}", counted(count, noun))).collect();
        warnings.extend_from_slice(examples.warnings());
        if let Some((then, now)) = self
            .earlier
            .as_ref()
            .zip(examples.prompt_format())
            .filter(|(then, now)| differ(then, now))
        {
            let difference = format!(
                "its prompts are worded otherwise ({now}) than those that the model was tuned on ({then})"
            );
            if !self.may_reword {
                return Err(usage(format!(
                    "{name}: {difference}. Say how to word them: --prompt-template with this file's columns, --prompt-column, --chat or --no-chat"
                )));
            }
            warnings.push(difference);
        }
        warnings.iter().for_each(|warning| console.warn(format_args!("{name}: {warning}")));
        Ok(examples)
    }

    fn read_each<T: Task>(
        &self,
        paths: &[PathBuf],
        console: &Console,
    ) -> Result<Vec<Examples<T::Example>>> {
        paths.iter().map(|path| self.read::<T>(path, console)).collect()
    }

    /// One file after another.
    pub fn read_all<T: Task>(
        &self,
        paths: &[PathBuf],
        console: &Console,
    ) -> Result<Examples<T::Example>> {
        joined(self.read_each::<T>(paths, console)?)
    }

    /// Each file is split before any repeats, so that no example is on both sides.
    pub fn read_mixed<T: Task>(
        &self,
        paths: &[PathBuf],
        mix: &MixArgs,
        seed: u64,
        console: &Console,
    ) -> Result<TrainingData<T>> {
        if !mix.weights.is_empty() && mix.weights.len() != paths.len() {
            return Err(usage(format!(
                "--weights has {} for {}",
                counted(mix.weights.len(), "number"),
                counted(paths.len(), "file")
            )));
        }
        let mut parts = self.read_each::<T>(paths, console)?;
        let names: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
        let located =
            |fault: Error| Error::new(fault.kind(), format!("{}: {fault}", names.join(", ")));
        let labels = T::labels_in(&parts).map(|labels| labels.map_err(located));
        let mut formats = parts.iter().filter_map(Examples::prompt_format);
        if let Some(first) =
            formats.next().filter(|first| formats.any(|other| differ(first, other)))
        {
            console.warn(format_args!("the files word their prompts differently; `generate` will follow the first ({first})"));
        }

        let held_out = mix
            .eval_split
            .map(|split| hold_out(&mut parts, split, seed, self.splits_copies))
            .transpose()?;
        let examples = match mix.weights.as_slice() {
            [] => joined(parts)?,
            weights => Examples::mix(parts.into_iter().zip(weights.iter().copied()), seed)?,
        };
        if paths.len() > 1 || held_out.is_some() {
            console.note(format_args!("to train on: {}", Counts::of::<T>(&examples)));
        }
        held_out.iter().for_each(|held_out| {
            console.note(format_args!("held out: {}", counted(held_out.len(), "example")))
        });
        Ok(TrainingData { examples, held_out, labels })
    }
}

/// The first names, and a count of the rest.
fn listed(names: &[String]) -> String {
    const SHOWN: usize = 20;
    let mut shown: Vec<_> = names.iter().take(SHOWN).map(|name| format!("`{name}`")).collect();
    shown.extend((names.len() > SHOWN).then(|| format!("and {} more", names.len() - SHOWN)));
    shown.join(", ")
}

/// Whether a request would come out differently.
fn differ(one: &PromptFormat, other: &PromptFormat) -> bool {
    one.to_string() != other.to_string() || one.chat_template() != other.chat_template()
}

fn joined<E: Clone>(parts: Vec<Examples<E>>) -> Result<Examples<E>> {
    let weights: Vec<_> = parts.iter().map(|part| part.len() as f64).collect();
    Examples::mix(parts.into_iter().zip(weights), 0)
}

/// Each part gives in proportion to its length, and then any copies of what the others gave.
fn hold_out<E: Clone>(
    parts: &mut [Examples<E>],
    split: Split,
    seed: u64,
    splits_copies: bool,
) -> Result<Examples<E>> {
    let total: usize = parts.iter().map(|part| part.len()).sum();
    let count = match split {
        Split::Count(count) => count,
        Split::Share(share) => ((share * total as f64).round() as usize).max(1),
    };
    let (mut wanted, mut spare) = (count, total - parts.len());
    if count > spare {
        return Err(usage(format!(
            "--eval-split would hold out {count} of {}, and leave a file none to train on",
            counted(total, "example")
        )));
    }
    let take = |part: &mut Examples<E>| {
        let own = (wanted * (part.len() - 1)).checked_div(spare).unwrap_or(0);
        (wanted, spare) = (wanted - own, spare - (part.len() - 1));
        if splits_copies {
            part.forget_copies();
        }
        part.hold_out(own, seed)
    };
    let chosen = joined(parts.iter_mut().map(take).collect::<Result<_>>()?)?;
    if splits_copies {
        return Ok(chosen);
    }
    let copies: Vec<_> = parts.iter_mut().map(|part| part.take_copies_of(&chosen)).collect();
    joined([chosen].into_iter().chain(copies).collect())
}

pub struct Counts {
    examples: usize,
    tokens: usize,
    /// None for a classifier.
    supervised: Option<usize>,
    truncated: usize,
    dropped: usize,
    skipped: usize,
    unused_columns: Vec<String>,
}

impl Counts {
    pub fn of<T: Task>(examples: &Examples<T::Example>) -> Self {
        Self {
            examples: examples.len(),
            tokens: examples.iter().map(|example| T::ids(example).len()).sum(),
            supervised: examples.iter().map(T::supervised).sum(),
            truncated: examples.truncated(),
            dropped: examples.dropped(),
            skipped: examples.skipped(),
            unused_columns: examples.unused_columns().into(),
        }
    }

    /// The tokens that a loss is over, or that a classifier reads.
    pub fn scored(&self) -> usize {
        self.supervised.unwrap_or(self.tokens)
    }

    fn share(&self) -> Option<f64> {
        self.supervised.map(|supervised| supervised as f64 / self.tokens as f64)
    }

    pub fn json(&self) -> Value {
        json!({
            "examples": self.examples, "tokens": self.tokens, "supervised_tokens": self.supervised, "supervised_share": self.share(),
            "truncated": self.truncated, "dropped": self.dropped, "skipped": self.skipped, "unused_columns": self.unused_columns,
        })
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", counted(self.examples, "example"), counted(self.tokens, "token"))?;
        if let Some((supervised, share)) = self.supervised.zip(self.share()) {
            write!(f, ", {supervised} supervised ({:.1}%)", 100.0 * share)?;
        }
        write!(f, ", {} truncated, {} dropped", self.truncated, self.dropped)?;
        if self.skipped > 0 { write!(f, ", {} skipped", self.skipped) } else { Ok(()) }
    }
}
