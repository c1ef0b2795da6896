//! What differs between the tasks, for the work that takes them all.

use std::borrow::Cow;
use std::path::Path;

use super::samples::{self, Sample};
use super::settings::Settings;
use super::values::Task;
use crate::data::{Dataset, Example, Examples, Feedback, Labels, ReadOptions, TextExample};
use crate::generate::GenerateConfig;
use crate::models::{part_tokens, rows_of};
use crate::nn::ModuleTree;
use crate::objective::{Dpo, Grpo, GrpoConfig, Kto};
use crate::prompt::PromptFormat;
use crate::score::Breakdown;
use crate::train::Model;
use crate::{Backend, CausalLm, Checkpoint, LoadOptions, Result, Tokenizer};

pub(super) type Data<T> = Examples<<T as Model>::Example>;

/// `$work`, with `$T` for the [`Learner`] of a task.
macro_rules! for_task {
    ($task:expr, $T:ident => $work:expr) => {
        for_task!($task, $T => $work, CausalLm: crate::CausalLm, Classify: crate::Classifier,
            Embed: crate::objective::Contrastive, Tag: crate::Tagger,
            Dpo: crate::objective::Dpo, Kto: crate::objective::Kto, Grpo: crate::objective::Grpo)
    };
    ($task:expr, $T:ident => $work:expr, $($name:ident: $learner:ty),+) => {
        match $task {$(
            Task::$name => {
                type $T = $learner;
                $work
            }
        )+}
    };
}

pub(super) use for_task;

/// What a checkpoint is loaded as.
pub(super) trait Base: ModuleTree + Sized {
    const HAS_LABELS: bool = false;
    const LOAD: fn(&Checkpoint, LoadOptions, &Backend) -> Result<Self>;

    /// Its labels, and whether its head is trained.
    fn head(&self) -> Option<(&Labels, bool)> {
        None
    }
}

impl Base for CausalLm {
    const LOAD: fn(&Checkpoint, LoadOptions, &Backend) -> Result<Self> = Self::load_on;
}

/// A model under a task's loss.
pub(super) trait Learner: Model<Example: Clone> + Sized {
    const TASK: Task;
    type Base: Base;

    /// Any reference is `base` as it is now.
    fn of(base: Self::Base, settings: &Settings, tokenizer: &Tokenizer) -> Result<Self>;

    fn read(path: &Path, options: ReadOptions, tokenizer: &Tokenizer) -> Result<Data<Self>>;

    /// The length of each sequence in an example.
    fn lengths(example: &Self::Example) -> impl Iterator<Item = usize>;

    /// The rows that an example needs in the model at once.
    fn rows(&self, example: &Self::Example, _: &Settings) -> usize {
        Self::lengths(example).sum()
    }

    /// The bytes for sampling, if the data has such examples.
    fn cache_bytes(&self, _: &[Self::Example], _: &Settings) -> usize {
        0
    }

    /// Those that a new head for this data gets on this `base`, if the task has labels.
    fn labels(_: &[Data<Self>], _: &Settings, _base: &Checkpoint) -> Option<Result<Labels>> {
        None
    }

    /// Readies the model for a run, before a new adapter is put on it. `is_new` says that no step is taken yet.
    fn ready(&mut self, _: &[Self::Example], _: &Settings, _is_new: bool) -> Result<()> {
        Ok(())
    }

    /// Its answers in detail, from the outcomes of an evaluation.
    fn breakdown(&self, _: &[Self::Example], _: &[Vec<f32>]) -> Result<Option<Breakdown>> {
        Ok(None)
    }

    /// What the model makes of an example's question.
    fn sample(&self, _: &Self::Example, _: &Tokenizer, _: &PromptFormat) -> Result<Sample>;

    /// A language model's sequences in the examples.
    fn sequences(_: &[Self::Example]) -> Option<Cow<'_, [Example]>> {
        None
    }

    /// The examples, if their replies are what the model should answer.
    fn tokenized(_: &Data<Self>) -> Option<&Examples> {
        None
    }

    /// The examples, if it is their labels that are learned.
    fn texts(_: &[Self::Example]) -> &[TextExample] {
        &[]
    }

    /// The examples, if they are marked good or bad.
    fn feedback(_: &[Self::Example]) -> &[Feedback] {
        &[]
    }

    fn language_model(&self) -> Option<&CausalLm> {
        None
    }
}

impl Learner for CausalLm {
    const TASK: Task = Task::CausalLm;
    type Base = Self;

    fn of(base: Self, _: &Settings, _: &Tokenizer) -> Result<Self> {
        Ok(base)
    }

    fn read(path: &Path, options: ReadOptions, tokenizer: &Tokenizer) -> Result<Data<Self>> {
        Dataset::from_file_with(path, options)?.tokenize(tokenizer)
    }

    fn lengths(example: &Example) -> impl Iterator<Item = usize> {
        [example.ids().len()].into_iter()
    }

    fn sample(
        &self,
        example: &Example,
        tokenizer: &Tokenizer,
        format: &PromptFormat,
    ) -> Result<Sample> {
        samples::answer(self, example, tokenizer, format)
    }

    fn sequences(examples: &[Example]) -> Option<Cow<'_, [Example]>> {
        Some(examples.into())
    }

    fn tokenized(examples: &Examples) -> Option<&Examples> {
        Some(examples)
    }

    fn language_model(&self) -> Option<&CausalLm> {
        Some(self)
    }
}

impl Learner for Dpo {
    const TASK: Task = Task::Dpo;
    type Base = CausalLm;

    fn of(base: CausalLm, settings: &Settings, _: &Tokenizer) -> Result<Self> {
        Self::new(base, settings.dpo_config())
    }

    fn read(path: &Path, options: ReadOptions, tokenizer: &Tokenizer) -> Result<Data<Self>> {
        Dataset::from_file_with(path, options)?.preferences(tokenizer)
    }

    fn lengths(pair: &Self::Example) -> impl Iterator<Item = usize> {
        pair.0.iter().map(|side| side.ids().len())
    }

    fn rows(&self, pair: &Self::Example, _: &Settings) -> usize {
        rows_of(&pair.0)
    }

    fn sample(
        &self,
        pair: &Self::Example,
        tokenizer: &Tokenizer,
        format: &PromptFormat,
    ) -> Result<Sample> {
        self.model.sample(pair.chosen(), tokenizer, format)
    }

    fn sequences(pairs: &[Self::Example]) -> Option<Cow<'_, [Example]>> {
        Some(pairs.iter().flat_map(|pair| pair.0.clone()).collect())
    }

    fn language_model(&self) -> Option<&CausalLm> {
        Some(&self.model)
    }
}

impl Learner for Kto {
    const TASK: Task = Task::Kto;
    type Base = CausalLm;

    fn of(base: CausalLm, settings: &Settings, _: &Tokenizer) -> Result<Self> {
        Self::new(base, settings.kto_config())
    }

    fn read(path: &Path, options: ReadOptions, tokenizer: &Tokenizer) -> Result<Data<Self>> {
        Dataset::from_file_with(path, options)?.feedback(tokenizer)
    }

    fn lengths(feedback: &Feedback) -> impl Iterator<Item = usize> {
        CausalLm::lengths(&feedback.example)
    }

    fn sample(
        &self,
        feedback: &Feedback,
        tokenizer: &Tokenizer,
        format: &PromptFormat,
    ) -> Result<Sample> {
        let mut sample = self.model.sample(&feedback.example, tokenizer, format)?;
        sample.expected.insert_str(0, if feedback.is_desirable { "(good) " } else { "(bad) " });
        Ok(sample)
    }

    fn sequences(all: &[Feedback]) -> Option<Cow<'_, [Example]>> {
        Some(all.iter().map(|feedback| feedback.example.clone()).collect())
    }

    fn feedback(all: &[Feedback]) -> &[Feedback] {
        all
    }

    fn language_model(&self) -> Option<&CausalLm> {
        Some(&self.model)
    }
}

impl Learner for Grpo {
    const TASK: Task = Task::Grpo;
    type Base = CausalLm;

    fn of(base: CausalLm, settings: &Settings, tokenizer: &Tokenizer) -> Result<Self> {
        Self::new(base, tokenizer, settings.grpo_config()?)
    }

    fn read(path: &Path, options: ReadOptions, tokenizer: &Tokenizer) -> Result<Data<Self>> {
        Dataset::from_file_with(path, options)?.problems(tokenizer)
    }

    fn lengths(problem: &Self::Example) -> impl Iterator<Item = usize> {
        [problem.prompt().ids().len()].into_iter()
    }

    /// If every completion runs to its limit.
    fn rows(&self, problem: &Self::Example, settings: &Settings) -> usize {
        let (prompt, config) = (problem.prompt().ids().len(), &self.config);
        let longest = config.max_tokens.min(self.model.max_len().unwrap_or(1 << 20));
        let most = part_tokens(settings.micro_batch_tokens, self.model.backend());
        prompt + GrpoConfig::room(prompt, most).clamp(longest, config.generations * longest)
    }

    fn cache_bytes(&self, problems: &[Self::Example], settings: &Settings) -> usize {
        let longest = problems.iter().flat_map(Self::lengths).max().unwrap_or(0);
        let count = settings.batch_size.saturating_mul(self.config.generations);
        GenerateConfig::new().max_tokens(self.config.max_tokens).cache_bytes(
            &self.model,
            count,
            longest,
        )
    }

    fn sample(
        &self,
        problem: &Self::Example,
        tokenizer: &Tokenizer,
        _: &PromptFormat,
    ) -> Result<Sample> {
        samples::solution(&self.model, problem, tokenizer, self.config.max_tokens)
    }

    fn sequences(problems: &[Self::Example]) -> Option<Cow<'_, [Example]>> {
        Some(problems.iter().map(|problem| problem.example.clone()).collect())
    }

    fn language_model(&self) -> Option<&CausalLm> {
        Some(&self.model)
    }
}
