//! What differs for classifiers, embedders and taggers.

use std::path::Path;

use super::builder::{note, warning};
use super::samples::{self, Sample};
use super::settings::Settings;
use super::task::{Base, Data, Learner};
use super::values::Task;
use crate::data::{Labels, ProblemType, ReadOptions, TaggedText, TaggedTexts, TextExample};
use crate::data::{TextPair, TextPairs, Texts, number_in};
use crate::error::{Result, ensure, error};
use crate::objective::Contrastive;
use crate::prompt::PromptFormat;
use crate::score::Breakdown;
use crate::wording::{counted, some_of};
use crate::{Backend, Checkpoint, Classifier, Embedder, LoadOptions, Tagger, Tokenizer};

type Load<T> = fn(&Checkpoint, LoadOptions, &Backend) -> Result<T>;

impl Base for Classifier {
    const HAS_LABELS: bool = true;
    const LOAD: Load<Self> = Self::load_on;

    fn head(&self) -> Option<(&Labels, bool)> {
        Some((self.labels(), self.has_trained_head()))
    }
}

impl Base for Tagger {
    const HAS_LABELS: bool = true;
    const LOAD: Load<Self> = Self::load_on;

    fn head(&self) -> Option<(&Labels, bool)> {
        Some((self.labels(), self.has_trained_head()))
    }
}

impl Base for Embedder {
    const LOAD: Load<Self> = Self::load_on;
}

/// What a head with one output does with numbers for labels. It is kept for these.
fn of_one_output(texts: &[&TextExample], base: &Checkpoint) -> Result<Option<ProblemType>> {
    let numbers: Option<Vec<_>> = texts.iter().filter_map(|it| it.label()).map(number_in).collect();
    let Some(numbers) = numbers.filter(|_| base.label_names().len() == 1) else { return Ok(None) };
    let own = ProblemType::in_config(base.config(), 1)?;
    if own == ProblemType::Ranking {
        check_relevance(&numbers)?;
    }
    let are_shares = numbers.iter().all(|number| (0.0..=1.0).contains(number));
    Ok(Some(if are_shares { own } else { ProblemType::Regression }))
}

/// Refuses a reranker's labels if they teach nothing, or if a likely slip would change the loss.
fn check_relevance(labels: &[f32]) -> Result<()> {
    if let [first, _, ..] = labels {
        ensure!(
            labels.iter().any(|label| label != first),
            Data,
            "every label is {first}, but a reranker needs both pairs that match and pairs that do not; \
             for matching pairs alone, train an embedder (`.task(Task::Embed)`)"
        );
    }
    let others = Vec::from_iter(labels.iter().filter(|&&label| label != 0.0 && label != 1.0));
    if let Some(first) = others.iter().find(|label| !(0.0..=1.0).contains(**label)) {
        ensure!(
            100 * others.len() > labels.len() && others.iter().any(|&&label| label != -1.0),
            Data,
            "the labels are 0 or 1 except in {}, where the first is {first}; correct that, \
             or learn all as numbers with `.problem_type(ProblemType::Regression)`",
            counted(others.len(), "row")
        );
    }
    Ok(())
}

/// One for each label.
fn class_weights(given: &[String], labels: &Labels, texts: &[TextExample]) -> Result<Vec<f32>> {
    let mut weights = vec![1.0; labels.len()];
    if given == ["balanced"] {
        let mut counts = vec![0_usize; labels.len()];
        for text in texts {
            text.target(labels)?.classes().for_each(|class| counts[class] += 1);
        }
        let weight = |count: usize| match labels.problem_type() {
            ProblemType::MultiLabel => (texts.len() - count).max(1) as f32 / count.max(1) as f32,
            _ => texts.len() as f32 / (labels.len() * count.max(1)) as f32,
        };
        return Ok(counts.into_iter().map(weight).collect());
    }
    for word in given {
        let pair =
            word.rsplit_once('=').and_then(|(name, it)| Some((name, it.trim().parse().ok()?)));
        let (name, weight) = pair.ok_or_else(|| {
            error!(Config, "`.class_weights(..)` takes `balanced` alone, or labels with weights such as spam=5, not `{word}`")
        })?;
        let index = labels.find(name.trim()).ok_or_else(|| {
            let known = some_of(labels, ", ");
            error!(Config, "`.class_weights(..)` names `{name}`, but the labels are {known}")
        })?;
        weights[index] = weight;
    }
    Ok(weights)
}

impl Learner for Classifier {
    const TASK: Task = Task::Classify;
    type Base = Self;

    fn of(base: Self, _: &Settings, _: &Tokenizer) -> Result<Self> {
        Ok(base)
    }

    fn read(path: &Path, options: ReadOptions, tokenizer: &Tokenizer) -> Result<Data<Self>> {
        Texts::from_file_with(path, options)?.tokenize(tokenizer)
    }

    fn lengths(example: &TextExample) -> impl Iterator<Item = usize> {
        [example.ids().len()].into_iter()
    }

    fn labels(
        parts: &[Data<Self>],
        settings: &Settings,
        base: &Checkpoint,
    ) -> Option<Result<Labels>> {
        let texts = Vec::from_iter(parts.iter().flatten());
        let find = || {
            let (named, mut problem) = (settings.labels()?, settings.problem_type);
            if problem.is_none() && named.is_none() && !settings.job.has_fixed_defaults {
                problem = of_one_output(&texts, base)?;
            }
            let suggested = || ProblemType::of(texts.iter().copied());
            match named {
                Some(named)
                    if problem.is_none() && suggested().ok() == Some(ProblemType::MultiLabel) =>
                {
                    Labels::for_problem(&named, ProblemType::MultiLabel)
                }
                Some(named) => Ok(named),
                None => {
                    Labels::of_problem(texts.iter().copied(), problem.map_or_else(suggested, Ok)?)
                }
            }
        };
        Some(find())
    }

    fn ready(&mut self, texts: &[TextExample], settings: &Settings, is_new: bool) -> Result<()> {
        let job = &settings.job;
        // A resumed run's adapter may have them already.
        let added =
            settings.add_labels.iter().filter(|name| is_new || !self.labels().contains(name));
        let added = Vec::from_iter(added);
        if !added.is_empty() {
            self.add_labels(added, texts)?;
        }
        let labels = self.labels().clone();
        if !settings.class_weights.is_empty() {
            ensure!(
                !labels.problem_type().is_numeric(),
                Config,
                "the model gives a number, so it has no classes to weigh"
            );
            self.set_class_weights(class_weights(&settings.class_weights, &labels, texts)?)?;
        }
        match labels.problem_type() {
            ProblemType::SingleLabel => {}
            ProblemType::MultiLabel => {
                note!(job, "a text may have any number of the {} labels", labels.len())
            }
            ProblemType::Regression => note!(job, "the labels are numbers to predict (regression)"),
            ProblemType::Ranking => note!(job, "the labels are scores to rank by"),
        }
        if settings.adapter.is_some() && labels.problem_type() == ProblemType::SingleLabel {
            let shown = texts.iter().filter_map(|text| labels.find(text.label()?));
            if let unseen @ 1.. =
                labels.len() - std::collections::HashSet::<_>::from_iter(shown).len()
            {
                warning!(
                    job,
                    "the data has no row for {unseen} of the adapter's labels, which it will begin to forget"
                );
            }
        }
        // The frozen model cannot read new tokens.
        let is_fitted = !job.has_fixed_defaults && settings.add_tokens.is_empty();
        if is_new && !self.has_trained_head() && is_fitted {
            note!(job, "fitting the new head to the frozen model");
            self.fit_head(texts)?;
        }
        self.limit_length(settings.max_length)
    }

    fn breakdown(&self, texts: &[TextExample], outcomes: &[Vec<f32>]) -> Result<Option<Breakdown>> {
        self.breakdown(texts, outcomes)
    }

    fn sample(
        &self,
        text: &TextExample,
        tokenizer: &Tokenizer,
        _: &PromptFormat,
    ) -> Result<Sample> {
        samples::guess(self, text, tokenizer)
    }

    fn texts(examples: &[TextExample]) -> &[TextExample] {
        examples
    }
}

impl Learner for Tagger {
    const TASK: Task = Task::Tag;
    type Base = Self;

    fn of(base: Self, _: &Settings, _: &Tokenizer) -> Result<Self> {
        Ok(base)
    }

    fn read(path: &Path, options: ReadOptions, tokenizer: &Tokenizer) -> Result<Data<Self>> {
        TaggedTexts::from_file_with(path, options)?.tokenize(tokenizer)
    }

    fn lengths(text: &TaggedText) -> impl Iterator<Item = usize> {
        text.windows().iter().map(Vec::len)
    }

    fn rows(&self, text: &TaggedText, settings: &Settings) -> usize {
        let part = crate::models::part_tokens(settings.micro_batch_tokens, self.backend());
        Self::lengths(text).sum::<usize>().min(Self::lengths(text).fold(part, usize::max))
    }

    fn labels(parts: &[Data<Self>], settings: &Settings, _: &Checkpoint) -> Option<Result<Labels>> {
        Some(
            settings
                .labels()
                .transpose()
                .unwrap_or_else(|| Labels::of_tags(parts.iter().flatten())),
        )
    }

    fn ready(&mut self, texts: &[TaggedText], settings: &Settings, is_new: bool) -> Result<()> {
        note!(settings.job, "the tags are {}", some_of(self.labels(), ", "));
        if is_new && !self.has_trained_head() && !settings.job.has_fixed_defaults {
            note!(settings.job, "fitting the new head to the frozen model");
            self.fit_head(texts)?;
        }
        Ok(())
    }

    fn breakdown(&self, texts: &[TaggedText], outcomes: &[Vec<f32>]) -> Result<Option<Breakdown>> {
        Ok(Some(self.breakdown(texts, outcomes)))
    }

    fn sample(&self, text: &TaggedText, _: &Tokenizer, _: &PromptFormat) -> Result<Sample> {
        samples::entities(self, text)
    }
}

impl Learner for Contrastive {
    const TASK: Task = Task::Embed;
    type Base = Embedder;

    fn of(base: Embedder, settings: &Settings, _: &Tokenizer) -> Result<Self> {
        Self::new(base, settings.contrastive_config())
    }

    fn read(path: &Path, options: ReadOptions, tokenizer: &Tokenizer) -> Result<Data<Self>> {
        TextPairs::from_file_with(path, options)?.tokenize(tokenizer)
    }

    fn lengths(pair: &TextPair) -> impl Iterator<Item = usize> {
        pair.sentences().iter().map(|text| text.ids().len())
    }

    fn sample(&self, pair: &TextPair, tokenizer: &Tokenizer, _: &PromptFormat) -> Result<Sample> {
        samples::cosine(&self.model, pair, tokenizer)
    }
}
