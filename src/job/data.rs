//! Reads a job's data files, splits and mixes them, and says what came of it.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};

use super::builder::{note, warning, with};
use super::settings::Settings;
use super::sources::Sources;
use super::task::{Data, Learner};
use super::values::{Split, Task};
use crate::Tokenizer;
use crate::data::{Examples, Labels, ProblemType, ReadOptions, TextExample, read_tools};
use crate::error::{Result, ensure, error};
use crate::prompt::conversation::message;
use crate::prompt::{ChatTemplate, PromptFormat, Request};
use crate::wording::counted;

#[derive(Clone)]
pub(super) struct Reader<'a> {
    sources: &'a Sources,
    pub options: ReadOptions,
    /// The same without any columns named.
    usual: ReadOptions,
    /// Whether the data may depart from the adapter's format, as where settings say how to word it.
    may_reword: bool,
    pub tokenizer: &'a Tokenizer,
}

pub(super) struct TrainingData<T: Learner> {
    pub examples: Data<T>,
    pub held_out: Option<Data<T>>,
    /// What was asked or chosen to be held out.
    pub split: Option<Split>,
    /// Those that occur in any part, or why a classifier cannot be made from them.
    pub labels: Option<Result<Labels>>,
}

impl Settings {
    pub fn chat_template(&self) -> Result<Option<ChatTemplate>> {
        let Some(name) = &self.chat_template else { return Ok(None) };
        match name.to_string_lossy().as_ref() {
            "chatml" => Ok(Some(ChatTemplate::chatml())),
            "plain" => Ok(Some(ChatTemplate::plain())),
            _ if name.exists() => ChatTemplate::from_file(name).map(Some),
            name => Err(error!(
                Config,
                "there is no chat template {name}; give a Jinja file, `chatml` or `plain`"
            )),
        }
    }

    pub fn tools(&self) -> Result<Option<Vec<serde_json::Value>>> {
        let read = |path: &Path| if path == "none" { Ok(Vec::new()) } else { read_tools(path) };
        self.tools.as_deref().map(read).transpose()
    }
}

impl<'a> Reader<'a> {
    /// `date` is the day of a run that is resumed.
    pub fn new(sources: &'a Sources, tokenizer: &'a Tokenizer, date: Option<&str>) -> Result<Self> {
        let (settings, earlier) = (&sources.settings, sources.prompt_format.as_ref());
        let (job, is_version_1) = (&settings.job, settings.job.is_version_1);
        let mut template = settings.chat_template()?;
        if let Some(date) = settings.template_date.as_deref().or(date) {
            template = template.or_else(|| earlier?.chat_template().cloned());
            template = if template.is_some() { template } else { ChatTemplate::of(tokenizer)? };
            template = template.map(|template| template.with_date(date)).transpose()?;
        }
        // A tagger's own order says nothing of how a file numbers its tags.
        let recorded = sources.info.as_ref().filter(|info| !info.is_tagger);
        let labels = settings.labels()?.or_else(|| recorded?.labels.clone());
        let mut usual = ReadOptions::new().skip_bad_rows(settings.skip_bad_rows).hub(job.hub());
        usual = usual.ignore_columns(&settings.ignore_columns).join_pairs(is_version_1);
        usual = usual.allow_unused_columns(is_version_1).allow_empty_replies(is_version_1);
        usual = with(usual, settings.encoding.as_ref(), ReadOptions::encoding);
        usual = with(usual, template, ReadOptions::chat_template);
        usual = with(usual, labels, ReadOptions::labels);
        usual = with(usual, settings.problem_type, ReadOptions::problem_type);

        let chat = settings.chat || settings.chat_template.is_some();
        let mut options = with(usual.clone(), earlier.cloned(), ReadOptions::prompt_format);
        options = with(options, (chat || settings.no_chat).then_some(chat), ReadOptions::chat);
        options = with(options, settings.tools()?, ReadOptions::tools);
        options = with(options, settings.text_column.as_ref(), ReadOptions::text_column);
        options = with(options, settings.prompt_column.as_ref(), ReadOptions::prompt_column);
        options = with(options, settings.prompt_template.as_ref(), ReadOptions::prompt_template);
        options =
            with(options, settings.completion_column.as_ref(), ReadOptions::completion_column);
        options = with(options, settings.messages_column.as_ref(), ReadOptions::messages_column);
        options = with(options, settings.text_pair_column.as_ref(), ReadOptions::text_pair_column);
        options = with(options, settings.label_column.as_ref(), ReadOptions::label_column);
        let columns = sources.info.as_ref().map(|info| info.columns.clone());
        options = with(options, columns, ReadOptions::remembering);
        let wording =
            ["no_chat", "prompt_column", "prompt_template", "messages_column", "template_date"];
        let may_reword = is_version_1 || chat || wording.iter().any(|name| job.has(name));
        Ok(Self { sources, options, usual, may_reword, tokenizer })
    }

    /// For data to train on, whose task is a guess unless the job or an adapter says it.
    pub fn for_training(self) -> Self {
        let job = &self.sources.settings.job;
        let is_a_guess = !job.has("task") && !job.has("adapter") && !job.is_version_1;
        Self { options: self.options.refuse_other_tasks(is_a_guess), ..self }
    }

    pub fn read<T: Learner>(&self, path: &Path) -> Result<Data<T>> {
        self.announce::<T>(T::read(path, self.options.clone(), self.tokenizer)?, path.display())
    }

    /// Says what came of reading the file of this `name`.
    pub fn announce<T: Learner>(
        &self,
        examples: Data<T>,
        name: impl fmt::Display,
    ) -> Result<Data<T>> {
        let job = &self.sources.settings.job;
        note!(job, "{name}: {}\n  {}", examples.form(), Counts::of::<T>(&examples));
        let labels = label_counts(T::texts(&examples));
        let problem = self.sources.settings.problem_type;
        let problem = problem.or_else(|| ProblemType::of(T::texts(&examples)).ok());
        if !labels.is_empty() && problem == Some(ProblemType::SingleLabel) {
            let mut shown =
                Vec::from_iter(labels.iter().take(8).map(|(label, n)| format!("{label:?} {n}")));
            shown.extend((labels.len() > shown.len()).then(|| "...".into()));
            note!(job, "  {} ({})", counted(labels.len(), "label"), shown.join(", "));
            let is_known = |part: &str| labels.iter().any(|it| it.0 == part.trim());
            let marks = crate::data::LABEL_MARKS;
            let joined =
                labels.iter().find(|it| it.0.contains(marks) && it.0.split(marks).any(is_known));
            if let Some((label, _)) = joined.filter(|_| !job.has("problem_type")) {
                warning!(
                    job,
                    "{name}: {label:?} counts as one label; for several, give `.problem_type(ProblemType::MultiLabel)`"
                );
            }
        }
        if let all @ [_, ..] = T::feedback(&examples) {
            let good = all.iter().filter(|feedback| feedback.is_desirable).count();
            note!(job, "  {good} marked good, {} bad", all.len() - good);
            if good == 0 || good == all.len() {
                warning!(
                    job,
                    "{name}: all its replies have the same label, and KTO needs both to learn well"
                );
            }
        }
        if let unused @ [_, ..] = examples.unused_columns() {
            let mut shown = Vec::from_iter(unused.iter().take(20).map(|name| format!("`{name}`")));
            shown.extend((unused.len() > 20).then(|| format!("and {} more", unused.len() - 20)));
            note!(job, "  unused columns: {}", shown.join(", "));
        }

        let context = self.sources.checkpoint.context_length()?.unwrap_or(usize::MAX);
        let too_long = examples.iter().filter(|it| T::lengths(it).any(|len| len > context)).count();
        let counts = [
            (examples.truncated(), "example", "cut to `.max_length(..)`"),
            (too_long, "example", "longer than the context in the model's config"),
            (examples.skipped(), "bad row", "skipped"),
        ];
        let counts = counts.into_iter().filter(|&(count, ..)| count > 0);
        let mut warnings: Vec<_> =
            counts.map(|(count, noun, what)| format!("{} {what}", counted(count, noun))).collect();
        warnings.extend_from_slice(examples.warnings());
        let formats = self.sources.prompt_format.as_ref().zip(examples.prompt_format());
        if let Some((then, now)) = formats.filter(|(then, now)| differ(then, now, self.tokenizer)) {
            let difference = format!(
                "its prompts are worded otherwise ({now}) than those that the model was tuned on ({then})"
            );
            let ways = "`.prompt_template(..)` with this file's columns, `.prompt_column(..)`, `.chat(true)` or `.chat(false)`";
            ensure!(self.may_reword, Config, "{name}: {difference}. Say how to word them: {ways}");
            warnings.push(difference);
        }
        for warning in warnings {
            warning!(job, "{name}: {warning}");
        }
        Ok(examples)
    }

    /// A file that need not have the columns that were named for the training data.
    pub fn read_other<T: Learner>(&self, path: &Path) -> Result<Data<T>> {
        let usual = || Self { options: self.usual.clone(), may_reword: true, ..self.clone() };
        self.read::<T>(path).or_else(|fault| usual().read::<T>(path).or(Err(fault)))
    }

    /// One file after another.
    pub fn read_all<T: Learner>(&self, paths: &[PathBuf]) -> Result<Data<T>> {
        joined(paths.iter().map(|path| self.read::<T>(path)).collect::<Result<_>>()?)
    }

    /// Each file is split before any repeats, so that no example is on both sides.
    /// `unasked` says what to hold out of the files if the settings do not.
    pub fn read_mixed<T: Learner>(
        &self,
        unasked: impl FnOnce(&[Data<T>]) -> Option<Split>,
    ) -> Result<TrainingData<T>> {
        let Settings { job, data: paths, weights, eval_split, seed, .. } = &self.sources.settings;
        ensure!(!paths.is_empty(), Config, "there is no data; give `.data(..)`");
        let (numbers, files) = (counted(weights.len(), "number"), counted(paths.len(), "file"));
        let fits = weights.is_empty() || weights.len() == paths.len();
        ensure!(fits, Config, "`.weights(..)` has {numbers} for {files}");
        let mut parts =
            paths.iter().map(|path| self.read::<T>(path)).collect::<Result<Vec<_>>>()?;
        let names = Vec::from_iter(paths.iter().map(|path| path.to_string_lossy())).join(", ");
        let labels = T::labels(&parts, &self.sources.settings, &self.sources.checkpoint);
        let labels = labels.map(|labels| labels.map_err(|fault| fault.at(names)));
        let mut formats = parts.iter().filter_map(Examples::prompt_format);
        if let Some(first) =
            formats.next().filter(|first| formats.any(|it| differ(first, it, self.tokenizer)))
        {
            warning!(
                job,
                "the files word their prompts differently; `generate` will follow the first ({first})"
            );
        }

        let split = eval_split.or_else(|| unasked(&parts)).filter(|&it| it != Split::Count(0));
        let hold_out = |split| hold_out(&mut parts, split, *seed, job.is_version_1);
        let held_out = split.map(hold_out).transpose()?;
        let examples = match weights.as_slice() {
            [] => joined(parts)?,
            weights => Examples::mix(parts.into_iter().zip(weights.iter().copied()), *seed)?,
        };
        if paths.len() > 1 || held_out.is_some() {
            note!(job, "to train on: {}", Counts::of::<T>(&examples));
        }
        if let Some(shared) = examples.prompt_format().and_then(PromptFormat::remembered) {
            note!(
                job,
                "all rows share {shared}, which the adapter stores and is asked with by default"
            );
        }
        if let Some(held_out) = &held_out {
            let way_out =
                if eval_split.is_none() { " (`.eval_split(0)` trains on all)" } else { "" };
            note!(job, "held out: {}{way_out}", counted(held_out.len(), "example"));
        }
        Ok(TrainingData { examples, held_out, split, labels })
    }
}

/// The most frequent first.
pub(super) fn label_counts(examples: &[TextExample]) -> Vec<(&str, usize)> {
    let mut counts = HashMap::<_, usize>::new();
    for label in examples.iter().filter_map(TextExample::label) {
        *counts.entry(label).or_default() += 1;
    }
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(label, count)| (std::cmp::Reverse(count), label));
    counts
}

/// Whether a request would come out differently. Two chat templates may word a conversation alike.
fn differ(one: &PromptFormat, other: &PromptFormat, tokenizer: &Tokenizer) -> bool {
    let turns = ["user", "assistant", "user"].map(|role| message(role, "Hello"));
    let is_alike = |request: Request| {
        let ids = |format: &PromptFormat| {
            Some(format.bare().after(tokenizer, &request, &turns).ok()?.ids)
        };
        ids(one).is_some_and(|own| Some(own) == ids(other))
    };
    one.to_string() != other.to_string()
        || (one.chat_template() != other.chat_template()
            && ![Request::new(), Request::new().system("Be brief.")].into_iter().all(is_alike))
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
    let fault = format!("would hold out {count} of {}", counted(total, "example"));
    ensure!(count <= spare, Config, "`.eval_split(..)` {fault}, and leave a file none to train on");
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

/// The size of a data set, and what was left out of it.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Counts {
    /// The examples.
    pub examples: usize,
    /// Their tokens.
    pub tokens: usize,
    /// The tokens that a language model learns.
    pub supervised_tokens: Option<usize>,
    /// Their share of all tokens.
    pub supervised_share: Option<f64>,
    /// The examples that were cut.
    pub truncated: usize,
    /// The rows with nothing to learn.
    pub dropped: usize,
    /// The bad rows.
    pub skipped: usize,
    /// The columns that were not read.
    pub unused_columns: Vec<String>,
}

impl Counts {
    pub(super) fn of<T: Learner>(examples: &Data<T>) -> Self {
        let tokens = examples.iter().flat_map(T::lengths).sum();
        let replies = T::sequences(examples).filter(|_| T::TASK != Task::Grpo);
        let learned = replies.map(|all| all.iter().flat_map(|it| it.targets()).count());
        Self {
            examples: examples.len(),
            tokens,
            supervised_tokens: learned,
            supervised_share: learned.map(|learned| learned as f64 / tokens as f64),
            truncated: examples.truncated(),
            dropped: examples.dropped(),
            skipped: examples.skipped(),
            unused_columns: examples.unused_columns().into(),
        }
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", counted(self.examples, "example"), counted(self.tokens, "token"))?;
        if let Some((supervised, share)) = self.supervised_tokens.zip(self.supervised_share) {
            write!(f, ", {supervised} supervised ({:.1}%)", 100.0 * share)?;
        }
        write!(f, ", {} truncated, {} dropped", self.truncated, self.dropped)?;
        if self.skipped > 0 { write!(f, ", {} skipped", self.skipped) } else { Ok(()) }
    }
}
