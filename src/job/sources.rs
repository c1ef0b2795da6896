//! Finds a job's model and adapter, and loads them.

use std::path::{Path, PathBuf};

use super::builder::{Job, note, warning, with};
use super::settings::Settings;
use super::task::Base;
use super::values::Task;
use crate::arch::Purpose;
use crate::data::Labels;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::lora::Plan;
use crate::prompt::PromptFormat;
use crate::quant::{self, QuantConfig};
use crate::{Backend, CausalLm, Checkpoint, Classifier, LoadOptions, Tokenizer, adapter};

/// A job's model and adapter, found and fetched, with no weights read yet.
#[derive(Debug)]
pub struct Sources {
    /// The model's files.
    pub checkpoint: Checkpoint,
    /// The adapter's folder.
    pub adapter: Option<PathBuf>,
    /// What the adapter records.
    pub info: Option<adapter::Info>,
    /// How the training data of the adapter, or else of the merged model, worded its prompts.
    pub prompt_format: Option<PromptFormat>,
    /// The adapter's quantization, unless another checkpoint came quantized and so cannot match it.
    pub(super) inherited: Option<QuantConfig>,
    pub(super) settings: Settings,
}

impl Job {
    /// Finds the [adapter](Self::adapter), if there is one, and the [model](Self::model).
    pub fn sources(&self) -> Result<Sources> {
        let settings = self.settings()?;
        let adapter =
            settings.adapter.as_ref().map(|id| adapter::fetch(id, self.hub())).transpose()?;
        let info = adapter.as_ref().map(adapter::inspect).transpose()?;
        let trained_on = info.as_ref().and_then(|info| Some(Path::new(info.base_model.as_ref()?)));
        let model = settings.model.as_deref().or(trained_on).ok_or_else(|| match adapter {
            Some(_) => {
                error!(Config, "the adapter does not name its base model; give `.model(..)`")
            }
            None => error!(Config, "give `.model(..)` or `.adapter(..)`"),
        })?;
        let place = |path: &Path| path.canonicalize().unwrap_or(path.into());
        let is_another = trained_on.is_none_or(|other| place(other) != place(model));
        // A fingerprint knows better than a name whether the weights are the same.
        let by_name = is_another && info.as_ref().is_some_and(|info| !info.has_fingerprint);
        if let Some(other) = trained_on.filter(|_| by_name).map(Path::display) {
            warning!(self, "the adapter was trained on {other}, not on {}", model.display());
        }
        let recorded = info.as_ref().filter(|_| trained_on == Some(model) && !model.exists());
        let revision = settings.revision.clone().or_else(|| recorded?.revision.clone());
        let checkpoint =
            self.checkpoint(model, revision).map_err(|fault| match settings.model {
                Some(_) => fault,
                None => fault.at("cannot open the adapter's base model, so give `.model(..)`"),
            })?;
        let (prompt_format, mut inherited) = match &info {
            Some(info) => (info.prompt_format.clone(), info.quantization.clone()),
            None => (checkpoint.prompt_format()?, None),
        };
        inherited.take_if(|_| is_another && checkpoint.is_quantized());
        Ok(Sources { checkpoint, adapter, info, prompt_format, inherited, settings })
    }

    pub(super) fn checkpoint(&self, model: &Path, revision: Option<String>) -> Result<Checkpoint> {
        ensure!(
            !adapter::exists(model) || model.join("config.json").exists(),
            Config,
            "{} is an adapter, not a model; give it as `.adapter(..)`, or `merge` it first",
            model.display()
        );
        Checkpoint::open_with(model, with(self.hub(), revision, crate::HubOptions::revision))
    }
}

impl Settings {
    /// `apply` is told whether another base is allowed. That is tried second, to say what differs.
    pub fn on_base<T>(&self, mut apply: impl FnMut(bool) -> Result<T>) -> Result<T> {
        match apply(false) {
            Err(fault) if fault.kind() == ErrorKind::OtherBase && self.allow_other_base => {
                warning!(self.job, "{fault}");
                apply(true)
            }
            Err(fault) if fault.kind() == ErrorKind::OtherBase => Err(fault.followed_by(
                ". Use the base from training, or give `.allow_other_base(true)` if this one is meant",
            )),
            outcome => outcome,
        }
    }

    pub fn load_adapter(&self, model: &mut impl Base, folder: &Path) -> Result<Plan> {
        self.on_base(|is_allowed| match is_allowed {
            true => adapter::load_on_other_base(model, folder),
            false => adapter::load(model, folder),
        })
    }
}

/// What an adapter is for, or else its base.
pub(super) fn task_of(info: Option<&adapter::Info>, base: &Checkpoint) -> Task {
    match info.map(|info| info.purpose) {
        Some(Purpose::Embedder) => Task::Embed,
        Some(Purpose::Tagger) => Task::Tag,
        Some(Purpose::Classifier | Purpose::PooledClassifier) => Task::Classify,
        _ if base.has_tagger() == Some(true) => Task::Tag,
        _ if base.is_for_classification() => Task::Classify,
        _ => Task::CausalLm,
    }
}

impl Sources {
    /// The job's task, or else what the adapter or the model is for.
    pub fn task(&self) -> Task {
        self.settings.task.unwrap_or_else(|| task_of(self.info.as_ref(), &self.checkpoint))
    }

    /// Loads the model as a language model, quantized as the job says and with the adapter.
    pub fn language_model(&self, backend: &Backend) -> Result<CausalLm> {
        Ok(self.load(LoadOptions::new(), backend)?.0)
    }

    /// The same for a classifier. It is an error if its head is untrained.
    pub fn classifier(&self, backend: &Backend) -> Result<Classifier> {
        self.trained(backend)
    }

    /// Any model that is ready to be asked.
    pub(super) fn trained<T: Base>(&self, backend: &Backend) -> Result<T> {
        let (model, _) = self.load::<T>(LoadOptions::new(), backend)?;
        let fault = "the model has no trained head for these labels, so it could only guess";
        ensure!(model.head().is_none_or(|head| head.1), Config, "{fault}; give `.adapter(..)`");
        Ok(model)
    }

    /// With the adapter's new tokens or the job's, and the job's maximum length.
    pub(super) fn tokenizer(&self) -> Result<Tokenizer> {
        let mut tokenizer = match &self.adapter {
            Some(folder) => adapter::tokenizer(&self.checkpoint, folder)?,
            None => self.checkpoint.tokenizer()?,
        };
        let Settings { query_prompt, document_prompt, .. } = &self.settings;
        for (name, prompt) in [("query", query_prompt), ("document", document_prompt)] {
            if let Some(text) = prompt {
                tokenizer = tokenizer.with_prompt(name, text)?;
            }
        }
        let Settings { job, add_tokens: new, max_length, .. } = &self.settings;
        let tokenizer = if new.is_empty() { tokenizer } else { tokenizer.add_tokens(new)? };
        let max_length = max_length.or(job.is_version_1.then(|| tokenizer.max_length()));
        Ok(with(tokenizer, max_length, Tokenizer::with_max_length))
    }

    pub(super) fn quantization(&self) -> Result<Option<QuantConfig>> {
        self.settings.quant_config(self.inherited.clone())
    }

    /// The model, with the adapter and its plan if one was given.
    pub(super) fn load<T: Base>(
        &self,
        mut options: LoadOptions,
        backend: &Backend,
    ) -> Result<(T, Option<Plan>)> {
        let Self { checkpoint, adapter, info, settings, .. } = self;
        let (job, labels) = (&settings.job, settings.labels()?);
        let recorded = info.as_ref().filter(|_| T::HAS_LABELS).and_then(|it| it.labels.clone());
        // A tagger's outputs go by their names, so there the job's labels only name the data's tags.
        let is_a_tagger = self.task() == Task::Tag;
        let wanted =
            if is_a_tagger { recorded.or(labels.clone()) } else { labels.clone().or(recorded) };
        let wanted = wanted.filter(|_| !options.has_labels());
        options = with(options, wanted, LoadOptions::labels);
        options = with(options, settings.problem_type, LoadOptions::problem_type);
        options = with(options, info.as_ref().map(adapter::Info::pooling), LoadOptions::pooling);
        options = with(options, settings.model_dropout, LoadOptions::model_dropout);
        let mut model = T::LOAD(
            checkpoint,
            with(options, self.quantization()?, LoadOptions::quantize),
            backend,
        )?;
        let now = quant::config_of(&model);
        match (now.as_ref().filter(|_| checkpoint.is_quantized()), settings.quantize) {
            (Some(stored), Some(None)) => {
                warning!(
                    job,
                    "the checkpoint is stored in {stored}, which `.quantize(None)` cannot undo"
                )
            }
            (Some(stored), Some(_)) => {
                note!(
                    job,
                    "the checkpoint came quantized, so its linear layers stay as stored: {stored}"
                )
            }
            _ => {}
        }
        let plan =
            adapter.as_ref().map(|path| settings.load_adapter(&mut model, path)).transpose()?;
        let own = model.head().map(|head| head.0).filter(|_| !is_a_tagger);
        if let Some((given, own)) = settings.problem_type.zip(own.map(Labels::problem_type)) {
            let fault = format!(
                "`.problem_type(ProblemType::{own:?})`, not `.problem_type(ProblemType::{given:?})`"
            );
            ensure!(given == own, Config, "the adapter was trained with {fault}");
        }
        if let Some((given, own)) = labels.as_deref().zip(own.map(|own| &**own)) {
            ensure!(
                given == own,
                Config,
                "`.labels(..)` are {given:?}, but the trained head has {own:?}"
            );
        }
        let then = info.as_ref().and_then(|info| info.quantization.clone());
        if let Some(now) = now.as_ref().filter(|_| then == now) {
            note!(job, "the base is {now}, as when the adapter was trained");
        } else if then != now && info.as_ref().is_some_and(|info| info.has_fingerprint) {
            let then = then.map_or("a dense base".into(), |then| format!("a base in {then}"));
            let now = now.map_or("dense".into(), |now| now.to_string());
            warning!(
                job,
                "the adapter was trained on {then}, but this one is {now}, so results will differ"
            );
        }
        Ok((model, plan))
    }

    /// Says what became of a head whose outputs the checkpoint names otherwise. Unless the order
    /// `is_settled`, it refuses to guess which output each label takes.
    pub(super) fn explain_head(
        &self,
        (labels, is_kept): (&Labels, bool),
        is_settled: bool,
    ) -> Result<()> {
        let (own, labels, job) = (self.checkpoint.label_names(), &**labels, &self.settings.job);
        let are_indices =
            |names: &[String]| names.iter().enumerate().all(|(at, name)| *name == at.to_string());
        if own.is_empty() || (is_kept && (own == labels || labels.len() == 1)) {
        } else if !is_kept && own.len() == 1 {
            warning!(
                job,
                "the checkpoint's head gives one score, and is replaced by a new one for {labels:?}; to keep it, label the rows with numbers such as 0 and 1"
            );
        } else if !is_kept {
            note!(job, "the checkpoint's head for {own:?} is replaced by a new one");
        } else if is_settled || are_indices(&own) || are_indices(labels) {
            warning!(
                job,
                "the checkpoint's head is kept, and its outputs {own:?} now stand for {labels:?}; `.labels(..)` sets another order"
            );
        } else {
            let message = format!(
                "the checkpoint's head has the outputs {own:?}, but the data has the labels {labels:?}; \
                 say which output each label takes with `.labels(..)`, in the order of the outputs"
            );
            return Err(Error::new(ErrorKind::Config, message));
        }
        Ok(())
    }
}
