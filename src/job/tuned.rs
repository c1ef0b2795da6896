//! A model with its adapter, tokenizer and prompt format, ready to be asked.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::builder::{Event, Job, note, warning};
use super::data::{Counts, Reader};
use super::report::describe;
use super::scoring;
use super::sources::{Sources, task_of};
use super::task::{Data, Learner};
use super::values::Task;
use crate::arch::Purpose;
use crate::data::Prompts;
use crate::error::{Result, ensure, error};
use crate::generate::{self, GenerateConfig, Generated};
use crate::objective::{Contrastive, Dpo, Grpo, Kto};
use crate::prompt::{Asker, ChatTemplate, Prompt, PromptFormat, Request};
use crate::score::{Answers, Breakdown};
use crate::train::{Evaluation, TrainConfig, Trainer};
use crate::wording::counted;
use crate::{Backend, CausalLm, Classifier, Embedder, Tagger, Tokenizer, lora};

/// What [`Job::open`] gives: a model with its adapter, tokenizer and prompt format.
#[derive(Debug)]
pub struct Tuned {
    /// Where it is from.
    pub sources: Sources,
    /// The base's tokenizer, with any tokens that the adapter added.
    pub tokenizer: Tokenizer,
    backend: Backend,
    language_model: OnceLock<CausalLm>,
    classifier: OnceLock<Classifier>,
    embedder: OnceLock<Embedder>,
    tagger: OnceLock<Tagger>,
}

/// What [`Tuned::evaluate`] measures. It prints as one line, and then its details.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Scores {
    /// The loss and the accuracy.
    pub evaluation: Evaluation,
    /// The tokens that the loss is over, or that a classifier reads.
    pub tokens: usize,
    /// From [`Tuned::evaluate_answers`].
    pub answers: Option<Answers>,
    /// For labels and tags.
    pub breakdown: Option<Breakdown>,
}

impl Job {
    /// Loads the [adapter](Self::adapter) on its base, which is quantized if it was in training.
    /// A [model](Self::model) may also be opened alone.
    pub fn open(&self) -> Result<Tuned> {
        let tuned = self.open_lazily()?;
        match tuned.sources.task() {
            Task::Classify => tuned.classifier().map(drop)?,
            Task::Embed => tuned.embedder().map(drop)?,
            Task::Tag => tuned.tagger().map(drop)?,
            _ => tuned.language_model().map(drop)?,
        }
        Ok(tuned)
    }

    /// The same, but the weights are read when first needed, so bad data or a bad prompt fails sooner.
    pub fn open_lazily(&self) -> Result<Tuned> {
        let job = self.clone().read_file()?;
        let (backend, sources) = (job.backend()?, job.sources()?);
        sources.checkpoint.check_architecture()?;
        let (tokenizer, (language_model, classifier, embedder, tagger)) =
            (sources.tokenizer()?, Default::default());
        Ok(Tuned { sources, tokenizer, backend, language_model, classifier, embedder, tagger })
    }
}

fn loaded<T>(cell: &OnceLock<T>, load: impl FnOnce() -> Result<T>) -> Result<&T> {
    cell.get().map_or_else(|| load().map(|model| cell.get_or_init(|| model)), Ok)
}

impl Tuned {
    /// The model itself, if it is a language model.
    pub fn language_model(&self) -> Result<&CausalLm> {
        loaded(&self.language_model, || self.sources.language_model(&self.backend))
    }

    /// The model itself, if it is a classifier.
    pub fn classifier(&self) -> Result<&Classifier> {
        loaded(&self.classifier, || self.sources.classifier(&self.backend))
    }

    /// The model itself, as one that embeds.
    pub fn embedder(&self) -> Result<&Embedder> {
        loaded(&self.embedder, || {
            let Sources { info, checkpoint, settings, .. } = &self.sources;
            let model = self.sources.trained(&self.backend)?;
            if matches!(task_of(info.as_ref(), checkpoint), Task::Classify | Task::Tag) {
                warning!(
                    settings.job,
                    "the model was trained for `predict`, not to embed, so its vectors may say little"
                );
            }
            Ok(model)
        })
    }

    /// The model itself, if it is a tagger.
    pub fn tagger(&self) -> Result<&Tagger> {
        loaded(&self.tagger, || self.sources.trained(&self.backend))
    }

    /// The base alone, which is still quantized and asked as the adapter's is. No weights may be read yet.
    pub(super) fn without_adapter(mut self) -> Result<Self> {
        self.sources.adapter = None;
        Ok(Self { tokenizer: self.sources.tokenizer()?, ..self })
    }

    /// Answers `text`, worded as the training data was.
    pub fn generate(&self, text: &str, config: &GenerateConfig) -> Result<Generated> {
        let prompt = self.prompt(&Request::new().text(text))?;
        generate::stream(self.language_model()?, &self.tokenizer, &prompt, config, |_| Ok(()))
    }

    /// Words a request for [`generate::stream`]: as in training, unless the job chooses a
    /// [chat](Job::chat) or its [template](Job::chat_template).
    pub fn prompt(&self, request: &Request) -> Result<Prompt> {
        self.format(request, false)?.prompt(&self.tokenizer, request)
    }

    /// The format for a request, of which it says what is not obvious. `is_a_chat` asks for the
    /// model's chat template where the format has none.
    pub(super) fn format(&self, request: &Request, is_a_chat: bool) -> Result<PromptFormat> {
        self.check_writes()?;
        let (settings, trained) = (&self.sources.settings, self.sources.prompt_format.as_ref());
        let mut format = trained.cloned().unwrap_or_default();
        let tools = settings.tools()?;
        let has_tools = tools.iter().chain(&request.tools).any(|tools| !tools.is_empty());
        let needs_one = request.system.is_some() || has_tools;
        let wants_a_chat = is_a_chat || settings.chat || (needs_one && trained.is_none());
        if let Some(template) = settings.chat_template()? {
            format = format.chat(template);
        } else if settings.no_chat {
            format.chat = None;
        } else if format.chat_template().is_none() && wants_a_chat {
            let missing = error!(
                Config,
                "the model has no chat template; choose one with `.chat_template(..)`"
            );
            format = format.chat(ChatTemplate::of(&self.tokenizer)?.ok_or(missing)?);
        } else if format.bare() != PromptFormat::new() {
            note!(settings.job, "the prompt is worded as in training: {format}");
        } else if trained.is_none() && matches!(ChatTemplate::of(&self.tokenizer), Ok(Some(_))) {
            note!(
                settings.job,
                "the prompt is continued as given; `.chat(true)` would put it in the model's chat template"
            );
        }
        ensure!(format.chat.is_some() || !has_tools, Config, "tools need a chat template");
        format.keep_usable(request, tools.is_some());
        if let Some(remembered) = format.remembered() {
            note!(settings.job, "using {remembered} that all training rows had");
        }
        format.preamble.tools.extend(tools.into_iter().flatten());
        Ok(format)
    }

    /// A prompt that is exactly `text`.
    pub fn raw_prompt(&self, text: &str) -> Result<Prompt> {
        self.check_writes()?;
        PromptFormat::new().prompt(&self.tokenizer, &Request::new().text(text))
    }

    pub(super) fn check_writes(&self) -> Result<()> {
        let (info, base) = (self.sources.info.as_ref(), &self.sources.checkpoint);
        let (what, command) = match task_of(info, base) {
            _ if info.is_some_and(|info| info.purpose == Purpose::LanguageModel) => return Ok(()),
            Task::Classify => ("classification", "predict"),
            Task::Tag => ("tagging", "predict"),
            Task::Embed => ("embeddings", "embed"),
            _ => return Ok(()),
        };
        Err(error!(Config, "the model is for {what}, and writes no text; use `{command}`"))
    }

    /// Measures loss and accuracy on files that are read by the job's settings. Under DPO and KTO,
    /// the reference is the base model.
    pub fn evaluate(&self, files: impl IntoIterator<Item = impl Into<PathBuf>>) -> Result<Scores> {
        self.sources.settings.check_objective(self.sources.task())?;
        match self.sources.task() {
            Task::CausalLm => self.scores(&self.read::<CausalLm>(files)?, self.language_model()?),
            Task::Classify => self.scores(&self.read::<Classifier>(files)?, self.classifier()?),
            Task::Tag => self.scores(&self.read::<Tagger>(files)?, self.tagger()?),
            Task::Embed => {
                let (data, settings) = (self.read::<Contrastive>(files)?, &self.sources.settings);
                self.scores(
                    &data,
                    &Contrastive::of(self.embedder()?.clone(), settings, &self.tokenizer)?,
                )
            }
            Task::Dpo => {
                self.against_the_base(&self.read::<Dpo>(files)?, |it: &mut Dpo| &mut it.model)
            }
            Task::Kto => {
                self.against_the_base(&self.read::<Kto>(files)?, |it: &mut Kto| &mut it.model)
            }
            Task::Grpo => {
                self.against_the_base(&self.read::<Grpo>(files)?, |it: &mut Grpo| &mut it.model)
            }
        }
    }

    fn against_the_base<T: Learner<Base = CausalLm>>(
        &self,
        data: &Data<T>,
        policy: fn(&mut T) -> &mut CausalLm,
    ) -> Result<Scores> {
        let mut base = self.language_model()?.clone();
        lora::remove(&mut base)?;
        let mut model = T::of(base, &self.sources.settings, &self.tokenizer)?;
        policy(&mut model).clone_from(self.language_model()?);
        self.scores(data, &model)
    }

    /// Also has the model answer in place of each reply in the files, and scores these answers.
    /// Unless `config` limits them, they may be a quarter longer than the longest reply, and 16 tokens.
    pub fn evaluate_answers(
        &self,
        files: impl IntoIterator<Item = impl Into<PathBuf>>,
        config: &GenerateConfig,
    ) -> Result<Scores> {
        self.check_writes()?;
        let (data, model) = (self.read::<CausalLm>(files)?, self.language_model()?);
        let answers =
            scoring::answer(&self.sources.settings.job, (model, &self.tokenizer), &data, config)?;
        Ok(Scores { answers: Some(answers), ..self.scores(&data, model)? })
    }

    fn read<T: Learner>(
        &self,
        files: impl IntoIterator<Item = impl Into<PathBuf>>,
    ) -> Result<Data<T>> {
        let files = Vec::from_iter(files.into_iter().map(Into::into));
        ensure!(!files.is_empty(), Config, "there is no data to evaluate on");
        self.reader()?.read_all::<T>(&files)
    }

    fn scores<T: Learner>(&self, data: &Data<T>, model: &T) -> Result<Scores> {
        let settings = &self.sources.settings;
        let trainer = Trainer::new(TrainConfig::new().batch_size(settings.batch_size));
        let (evaluation, outcomes) = trainer.evaluate_each(model, data, |event| {
            settings.job.send(Event::Training(event));
            Ok(())
        })?;
        let counts = Counts::of::<T>(data);
        Ok(Scores {
            evaluation,
            tokens: counts.supervised_tokens.unwrap_or(counts.tokens),
            answers: None,
            breakdown: model.breakdown(data, &outcomes)?,
        })
    }

    /// Reads a file's rows as prompts for [`generate::Batch`]. The rows may have any form of training
    /// data, with or without their replies; a `.txt` file has a prompt on each line, and `-` is JSON
    /// Lines on standard input. Each is worded as [`prompt`](Self::prompt) words `request` with its text.
    pub fn read_prompts(&self, path: impl AsRef<Path>, request: &Request) -> Result<Prompts> {
        self.prompts(path.as_ref(), self.format(request, false)?, request)
    }

    /// The same for prompts that are continued exactly as given.
    pub fn read_raw_prompts(&self, path: impl AsRef<Path>) -> Result<Prompts> {
        self.check_writes()?;
        self.prompts(path.as_ref(), PromptFormat::new(), &Request::new())
    }

    fn prompts(&self, path: &Path, format: PromptFormat, request: &Request) -> Result<Prompts> {
        let options = self.reader()?.options.prompt_format(format.clone());
        let read =
            Prompts::read(path, &options, &Asker { format, tokenizer: &self.tokenizer, request })?;
        for warning in &read.warnings {
            warning!(self.sources.settings.job, "{}: {warning}", path.display());
        }
        Ok(read)
    }

    pub(super) fn reader(&self) -> Result<Reader<'_>> {
        Reader::new(&self.sources, &self.tokenizer, None)
    }
}

impl fmt::Display for Scores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let examples = counted(self.evaluation.examples, "example");
        let tokens = counted(self.tokens, "token");
        write!(f, "{} over {tokens} in {examples}", describe(&self.evaluation))?;
        self.breakdown.iter().try_for_each(|breakdown| write!(f, "\n\n{breakdown}"))?;
        self.answers.iter().try_for_each(|answers| write!(f, "\n{answers}"))
    }
}
