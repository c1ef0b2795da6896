//! Reads the data files, splits and mixes them, and says what came of it.

use std::fmt;
use std::path::{Path, PathBuf};

use candle_tune::data::{Examples, Labels, ReadOptions};
use candle_tune::prompt::PromptFormat;
use candle_tune::{Error, Result, Tokenizer};
use serde_json::{Value, json};

use crate::args::usage;
use crate::console::{Console, counted};
use crate::data_args::MixArgs;
use crate::task::Task;

#[derive(Clone)]
pub struct Reader {
    pub options: ReadOptions,
    /// The same without any columns named.
    pub usual: ReadOptions,
    /// The format that the adapter was trained with.
    pub earlier: Option<PromptFormat>,
    pub tokenizer: Tokenizer,
    pub context: Option<usize>,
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
    pub fn read<T: Task>(&self, path: &Path, console: &Console) -> Result<Examples<T::Example>> {
        let (examples, name) = (T::read(path, &self.options, &self.tokenizer)?, path.display());
        console.note(format_args!("{name}: {}\n  {}", examples.form(), Counts::of::<T>(&examples)));
        let (detail, mut warnings) = T::review(&examples);
        detail.into_iter().for_each(|detail| console.note(format_args!("  {detail}")));

        let is_too_long = |example: &&T::Example| {
            self.context.is_some_and(|context| T::ids(example).len() > context)
        };
        let counts = [
            (examples.truncated(), "example", "cut to --max-length"),
            (
                examples.dropped(),
                "row",
                "dropped as empty or without a supervised token within --max-length",
            ),
            (
                examples.iter().filter(is_too_long).count(),
                "example",
                "longer than the context in the model's config",
            ),
            (examples.skipped(), "bad row", "skipped"),
        ];
        let counts = counts.into_iter().filter(|&(count, ..)| count > 0);
        warnings
            .extend(counts.map(|(count, noun, what)| format!("{} {what}", counted(count, noun))));
        warnings.extend_from_slice(examples.warnings());
        if let Some((then, now)) = self
            .earlier
            .as_ref()
            .zip(examples.prompt_format())
            .filter(|(then, now)| differ(then, now))
        {
            warnings.push(format!("its prompts are worded otherwise ({now}) than those that the adapter was trained on ({then})"));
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

        let held_out = mix.eval_split.map(|split| hold_out(&mut parts, split, seed)).transpose()?;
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

/// Whether a request would come out differently.
fn differ(one: &PromptFormat, other: &PromptFormat) -> bool {
    one.to_string() != other.to_string() || one.chat_template() != other.chat_template()
}

fn joined<E: Clone>(parts: Vec<Examples<E>>) -> Result<Examples<E>> {
    let weights: Vec<_> = parts.iter().map(|part| part.len() as f64).collect();
    Examples::mix(parts.into_iter().zip(weights), 0)
}

/// Each part gives in proportion to its length.
fn hold_out<E: Clone>(parts: &mut [Examples<E>], split: Split, seed: u64) -> Result<Examples<E>> {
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
        part.hold_out(own, seed)
    };
    joined(parts.iter_mut().map(take).collect::<Result<_>>()?)
}

pub struct Counts {
    examples: usize,
    tokens: usize,
    /// None for a classifier.
    supervised: Option<usize>,
    truncated: usize,
    dropped: usize,
    skipped: usize,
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
            "truncated": self.truncated, "dropped": self.dropped, "skipped": self.skipped,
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
