//! What differs between a language model and a classifier, for the commands that take both.

use std::collections::HashMap;
use std::path::Path;

use candle_tune::adapter::Info;
use candle_tune::data::{Dataset, Example, Examples, Labels, ReadOptions, TextExample, Texts};
use candle_tune::prompt::PromptFormat;
use candle_tune::quant;
use candle_tune::train::Model;
use candle_tune::{CausalLm, Checkpoint, Classifier, LoadOptions, Result, Tokenizer};

use crate::console::{Console, counted};
use crate::preview::{self, Shown};
use crate::quantize;
use crate::run_files::samples::{self, Sample};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum TaskName {
    /// Predict the next token
    CausalLm,
    /// Give a text or a pair of texts a label
    Classify,
}

impl TaskName {
    /// What a model and its adapter were made for.
    pub fn of(checkpoint: &Checkpoint, adapter: Option<&Info>) -> Self {
        let classifies =
            adapter.is_some_and(|info| info.is_classifier) || checkpoint.is_for_classification();
        if classifies { Self::Classify } else { Self::CausalLm }
    }
}

pub trait Task: Model<Example: Clone> + Sized {
    const NAME: TaskName;

    fn load(checkpoint: &Checkpoint, options: LoadOptions) -> Result<Self>;

    fn read(
        path: &Path,
        options: &ReadOptions,
        tokenizer: &Tokenizer,
    ) -> Result<Examples<Self::Example>>;

    fn ids(example: &Self::Example) -> &[u32];

    /// How many of its tokens are learned, where it is tokens that are.
    fn supervised(_: &Self::Example) -> Option<usize> {
        None
    }

    /// More to say of a file than its counts.
    fn review(_: &[Self::Example]) -> Option<String> {
        None
    }

    /// Whether the examples have more than one label among them.
    fn has_classes(_: &[Self::Example]) -> bool {
        false
    }

    fn labels_in(_: &[Examples<Self::Example>]) -> Option<Result<Labels>> {
        None
    }

    /// An example as `preview` shows it.
    fn show(example: &Self::Example, tokenizer: &Tokenizer) -> Shown;

    /// What the model makes of an example's question.
    fn sample(
        &self,
        example: &Self::Example,
        tokenizer: &Tokenizer,
        format: &PromptFormat,
    ) -> Result<Sample>;

    /// What quantization costs on this data, where that can be measured.
    fn measure(&self, _: &[Self::Example], _: &Console) -> Result<Option<quant::Report>> {
        Ok(None)
    }

    /// The tokens of the data's chat template whose rows have to be trained.
    fn untrained_tokens(&self, _: &[Self::Example]) -> Result<Vec<u32>> {
        Ok(Vec::new())
    }

    /// Whether it can do more than guess.
    fn is_trained(&self) -> bool {
        true
    }

    fn labels(&self) -> Option<&Labels> {
        None
    }
}

impl Task for CausalLm {
    const NAME: TaskName = TaskName::CausalLm;

    fn load(checkpoint: &Checkpoint, options: LoadOptions) -> Result<Self> {
        Self::load(checkpoint, options)
    }

    fn read(path: &Path, options: &ReadOptions, tokenizer: &Tokenizer) -> Result<Examples> {
        Dataset::from_file_with(path, options.clone())?.tokenize(tokenizer)
    }

    fn ids(example: &Example) -> &[u32] {
        example.ids()
    }

    fn supervised(example: &Example) -> Option<usize> {
        Some(example.targets().count())
    }

    fn show(example: &Example, tokenizer: &Tokenizer) -> Shown {
        preview::sequence(example, tokenizer)
    }

    fn sample(
        &self,
        example: &Example,
        tokenizer: &Tokenizer,
        format: &PromptFormat,
    ) -> Result<Sample> {
        samples::answer(self, example, tokenizer, format)
    }

    fn untrained_tokens(&self, data: &[Example]) -> Result<Vec<u32>> {
        Self::untrained_tokens(self, data)
    }

    fn measure(&self, data: &[Example], console: &Console) -> Result<Option<quant::Report>> {
        quant::config_of(self)
            .map(|_| quantize::measure(self, &quantize::sample(self, data)?, console))
            .transpose()
    }
}

impl Task for Classifier {
    const NAME: TaskName = TaskName::Classify;

    fn load(checkpoint: &Checkpoint, options: LoadOptions) -> Result<Self> {
        Self::load(checkpoint, options)
    }

    fn read(
        path: &Path,
        options: &ReadOptions,
        tokenizer: &Tokenizer,
    ) -> Result<Examples<TextExample>> {
        Texts::from_file_with(path, options.clone())?.tokenize(tokenizer)
    }

    fn ids(example: &TextExample) -> &[u32] {
        example.ids()
    }

    fn review(examples: &[TextExample]) -> Option<String> {
        const SHOWN: usize = 8;
        let mut counts = HashMap::<_, usize>::new();
        examples
            .iter()
            .filter_map(TextExample::label)
            .for_each(|label| *counts.entry(label).or_default() += 1);
        let mut counts = Vec::from_iter(counts);
        counts.sort_by_key(|&(label, count)| (std::cmp::Reverse(count), label));
        let mut shown: Vec<_> =
            counts.iter().take(SHOWN).map(|(label, count)| format!("{label:?} {count}")).collect();
        shown.extend((counts.len() > SHOWN).then(|| "...".into()));
        (!counts.is_empty())
            .then(|| format!("{} ({})", counted(counts.len(), "label"), shown.join(", ")))
    }

    fn has_classes(examples: &[TextExample]) -> bool {
        let mut labels = examples.iter().filter_map(TextExample::label);
        labels.next().is_some_and(|first| labels.any(|other| other != first))
    }

    fn labels_in(parts: &[Examples<TextExample>]) -> Option<Result<Labels>> {
        Some(Labels::of(parts.iter().flatten()))
    }

    fn show(example: &TextExample, tokenizer: &Tokenizer) -> Shown {
        preview::labelled(example, tokenizer)
    }

    fn sample(
        &self,
        example: &TextExample,
        tokenizer: &Tokenizer,
        _: &PromptFormat,
    ) -> Result<Sample> {
        samples::guess(self, example, tokenizer)
    }

    fn is_trained(&self) -> bool {
        self.has_trained_head()
    }

    fn labels(&self) -> Option<&Labels> {
        Some(self.labels())
    }
}
