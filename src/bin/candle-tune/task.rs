//! What differs between a language model and a classifier, for the commands that take both.

use std::collections::HashMap;
use std::path::Path;

use candle_tune::data::{Dataset, Examples, Labels, Texts};
use candle_tune::quant::{self, QuantConfig};
use candle_tune::train::Model;
use candle_tune::{CausalLm, Checkpoint, Classifier, LoadOptions, Result};

use crate::console::{Console, counted};
use crate::data_args::Reader;
use crate::quantize;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum TaskName {
    /// Predict the next token
    CausalLm,
    /// Give a text or a pair of texts a label
    Classify,
}

/// A data file as a task reads it.
pub struct Data<T: Task> {
    pub examples: Examples<T::Example>,
    /// Those that occur in it, or why a classifier cannot be made from them.
    pub labels: Option<Result<Labels>>,
}

pub trait Task: Model<Example: Clone> + Sized {
    const NAME: TaskName;

    fn load(checkpoint: &Checkpoint, options: LoadOptions) -> Result<Self>;

    fn quantization(&self) -> Option<QuantConfig>;

    /// Reads and tokenizes a file, and says what came of it.
    fn read(reader: &Reader, path: &Path, console: &Console) -> Result<Data<Self>>;

    /// The tokens that `eval` counts.
    fn counted_tokens(example: &Self::Example) -> usize;

    /// What quantization costs on this data, where that can be measured.
    fn measure(&self, _: &[Self::Example], _: &Console) -> Result<Option<quant::Report>> {
        Ok(None)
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

    fn quantization(&self) -> Option<QuantConfig> {
        self.quantization()
    }

    fn read(reader: &Reader, path: &Path, console: &Console) -> Result<Data<Self>> {
        let examples =
            Dataset::from_file_with(path, &reader.columns)?.tokenize(&reader.tokenizer)?;
        let supervised: usize = examples.iter().map(Self::counted_tokens).sum();
        reader.announce(
            path,
            &examples,
            |example| example.ids().len(),
            &format!(", {supervised} of them supervised"),
            console,
        );
        Ok(Data { examples, labels: None })
    }

    fn counted_tokens(example: &Self::Example) -> usize {
        example.targets().count()
    }

    fn measure(&self, data: &[Self::Example], console: &Console) -> Result<Option<quant::Report>> {
        self.quantization()
            .map(|_| quantize::measure(self, &quantize::sample(self, data)?, console))
            .transpose()
    }
}

impl Task for Classifier {
    const NAME: TaskName = TaskName::Classify;

    fn load(checkpoint: &Checkpoint, options: LoadOptions) -> Result<Self> {
        Self::load(checkpoint, options)
    }

    fn quantization(&self) -> Option<QuantConfig> {
        self.quantization()
    }

    fn read(reader: &Reader, path: &Path, console: &Console) -> Result<Data<Self>> {
        const SHOWN: usize = 8;
        let texts = Texts::from_file_with(path, &reader.columns)?;
        let (examples, labels) = (texts.tokenize(&reader.tokenizer)?, texts.labels());
        let mut counts = HashMap::<_, usize>::new();
        examples
            .iter()
            .filter_map(|example| example.label())
            .for_each(|label| *counts.entry(label).or_default() += 1);
        let mut counts = Vec::from_iter(counts);
        counts.sort_by_key(|&(label, count)| (std::cmp::Reverse(count), label));
        let mut shown: Vec<_> =
            counts.iter().take(SHOWN).map(|(label, count)| format!("{label:?} {count}")).collect();
        shown.extend((counts.len() > SHOWN).then(|| "...".into()));
        let mut detail = format!(", from the columns {:?}", texts.columns());
        if !counts.is_empty() {
            detail += &format!(", {} ({})", counted(counts.len(), "label"), shown.join(", "));
        }
        reader.announce(path, &examples, Self::counted_tokens, &detail, console);

        let (numbers, names): (Vec<_>, Vec<_>) = counts
            .iter()
            .map(|&(label, _)| label)
            .partition(|label| label.parse::<f64>().is_ok_and(f64::is_finite));
        if let Some(name) = names.first().filter(|_| numbers.len() > names.len()) {
            console.warn(format_args!(
                "{}: most labels are numbers, but {name:?} counts as one too",
                path.display()
            ));
        }
        let mut spellings = HashMap::new();
        if let Some((one, other)) = counts
            .iter()
            .find_map(|&(label, _)| Some((spellings.insert(label.to_lowercase(), label)?, label)))
        {
            console.warn(format_args!(
                "{}: {one:?} and {other:?} differ only in letter case, and count as two labels",
                path.display()
            ));
        }
        Ok(Data { examples, labels: Some(labels) })
    }

    fn counted_tokens(example: &Self::Example) -> usize {
        example.ids().len()
    }

    fn is_trained(&self) -> bool {
        self.has_trained_head()
    }

    fn labels(&self) -> Option<&Labels> {
        Some(self.labels())
    }
}
