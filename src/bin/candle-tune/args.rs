//! The flags that choose a model and an adapter, and loading by them.

use std::path::{Path, PathBuf};

use candle_tune::data::Labels;
use candle_tune::prompt::PromptFormat;
use candle_tune::quant::{self, QuantConfig};
use candle_tune::{
    Backend, Checkpoint, Error, ErrorKind, HubOptions, LoadOptions, Result, Tokenizer, adapter,
    lora, merge, nn,
};

use crate::console::Console;
use crate::device_args::DeviceArgs;
use crate::quant_args::QuantArgs;
use crate::task::{Task, TaskName};

pub fn usage(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, message)
}

/// One name in a list.
pub fn name(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned()).filter(|name| !name.is_empty()).ok_or("a name is empty")
}

/// A number of things that cannot be none.
pub fn count(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&count| count > 0).ok_or("expected a whole number of at least 1")
}

/// `set(target, value)` if there is a value. It leaves the defaults to the library.
pub fn with<T, V>(target: T, value: Option<V>, set: impl FnOnce(T, V) -> T) -> T {
    match value {
        Some(value) => set(target, value),
        None => target,
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct SourceArgs {
    /// A hub id or a folder [default: the adapter's base model]
    #[arg(long, value_name = "ID|DIR", required_unless_present = "adapter")]
    model: Option<PathBuf>,
    /// The model's branch, tag or commit on the hub
    #[arg(long)]
    revision: Option<String>,
    /// An adapter to load: a folder, or OWNER/NAME[@REVISION] on the hub
    #[arg(long, value_name = "ID|DIR")]
    adapter: Option<PathBuf>,
}

impl SourceArgs {
    pub fn open(&self, console: &Console) -> Result<Sources> {
        Sources::open(self.model.as_ref(), self.revision.clone(), self.adapter.as_deref(), console)
    }
}

#[derive(clap::Args)]
pub struct OtherBaseArgs {
    /// Use the adapter on other weights, or on a config with other maths, than it was trained on
    #[arg(long)]
    allow_other_base: bool,
}

impl OtherBaseArgs {
    /// `apply` is told whether another base is allowed. That is tried second, to say what differs.
    pub fn apply<T>(
        &self,
        console: &Console,
        mut apply: impl FnMut(bool) -> Result<T>,
    ) -> Result<T> {
        match apply(false) {
            Err(fault) if fault.kind() == ErrorKind::OtherBase && self.allow_other_base => {
                console.warn(fault);
                apply(true)
            }
            Err(fault) if fault.kind() == ErrorKind::OtherBase => Err(Error::new(
                fault.kind(),
                format!(
                    "{fault}. Use the base from training, or give --allow-other-base if this one is meant"
                ),
            )),
            outcome => outcome,
        }
    }

    pub fn load(
        &self,
        model: &mut impl Task,
        folder: &Path,
        console: &Console,
    ) -> Result<lora::Plan> {
        self.apply(console, |is_allowed| match is_allowed {
            true => adapter::load_on_other_base(model, folder),
            false => adapter::load(model, folder),
        })
    }
}

/// For the commands that compute with the model.
#[derive(clap::Args)]
pub struct ModelArgs {
    #[command(flatten)]
    sources: SourceArgs,
    #[command(flatten)]
    other_base: OtherBaseArgs,
    #[command(flatten)]
    hardware: HardwareArgs,
}

/// For the commands that turn an adapter into something else.
#[derive(clap::Args)]
pub struct AdapterArgs {
    /// The adapter: a folder, or OWNER/NAME[@REVISION] on the hub
    #[arg(long, value_name = "ID|DIR")]
    adapter: PathBuf,
    /// A hub id or a folder [default: the adapter's base model]
    #[arg(long, value_name = "ID|DIR")]
    model: Option<PathBuf>,
    /// The model's branch, tag or commit on the hub
    #[arg(long)]
    revision: Option<String>,
    #[command(flatten)]
    pub other_base: OtherBaseArgs,
}

impl AdapterArgs {
    /// With the adapter's folder.
    pub fn open(&self, console: &Console) -> Result<(Sources, PathBuf)> {
        let sources = Sources::open(
            self.model.as_ref(),
            self.revision.clone(),
            Some(&self.adapter),
            console,
        )?;
        let folder = sources.adapter.clone().unwrap_or_default();
        Ok((sources, folder))
    }
}

#[derive(clap::Args)]
pub struct HardwareArgs {
    #[command(flatten)]
    pub quantization: QuantArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

impl HardwareArgs {
    pub fn backend(&self, console: &Console) -> Result<Backend> {
        let backend = self.device.backend()?;
        if self.device.misses_a_gpu() {
            console.warn("no GPU was found, so the CPU computes; --device cuda says why");
        } else if !backend.is_fused() {
            console.note(format_args!("computing on {backend}"));
        }
        Ok(backend)
    }
}

#[derive(clap::Args, Default)]
pub struct LabelArgs {
    /// A classifier's labels, in the order of its outputs [default: the adapter's, the model's or the training data's]
    #[arg(long, value_name = "A,B", value_delimiter = ',', allow_hyphen_values = true)]
    labels: Option<Vec<String>>,
}

impl LabelArgs {
    pub fn labels(&self) -> Result<Option<Labels>> {
        self.labels
            .as_ref()
            .map(|names| Labels::new(names.iter().map(|name| name.trim())))
            .transpose()
    }
}

/// A checkpoint whose weights have not been read yet, and what its adapter says of it.
pub struct Sources {
    pub checkpoint: Checkpoint,
    /// The adapter's folder.
    pub adapter: Option<PathBuf>,
    pub info: Option<adapter::Info>,
    /// Whether the adapter names another model, or none.
    is_another: bool,
    format: Option<PromptFormat>,
}

/// The same, with the flags that say how to load it.
pub struct Base<'a> {
    args: &'a ModelArgs,
    sources: Sources,
    pub backend: Backend,
}

impl std::ops::Deref for Base<'_> {
    type Target = Sources;

    fn deref(&self) -> &Sources {
        &self.sources
    }
}

impl ModelArgs {
    pub fn open(&self, console: &Console) -> Result<Base<'_>> {
        let backend = self.hardware.backend(console)?;
        let sources = self.sources.open(console)?;
        sources.checkpoint.check_architecture()?;
        Ok(Base { args: self, sources, backend })
    }
}

impl Sources {
    pub fn open(
        given: Option<&PathBuf>,
        revision: Option<String>,
        adapter: Option<&Path>,
        console: &Console,
    ) -> Result<Self> {
        let adapter = adapter.map(|id| adapter::fetch(id, hub_options(console))).transpose()?;
        let info = adapter.as_ref().map(adapter::inspect).transpose()?;
        let (trained_on, trained_at) = info
            .clone()
            .map_or((None, None), |info| (info.base_model.map(PathBuf::from), info.revision));
        let model = given
            .or(trained_on.as_ref())
            .ok_or_else(|| usage("the adapter does not name its base model; give --model"))?;
        let is_another = trained_on.as_ref().is_none_or(|other| !is_same_model(other, model));
        // A fingerprint knows better than a name whether the weights are the same.
        let by_name = is_another && info.as_ref().is_some_and(|info| !info.has_fingerprint);
        if let Some(other) = trained_on.as_ref().filter(|_| by_name) {
            console.warn(format_args!(
                "the adapter was trained on {}, not on {}",
                other.display(),
                model.display()
            ));
        }
        let revision = revision
            .or(trained_at.filter(|_| trained_on.as_ref() == Some(model) && !model.is_dir()));
        let checkpoint = open(model, revision, console).map_err(|fault| match given {
            Some(_) => fault,
            None => Error::new(
                fault.kind(),
                format!("cannot open the adapter's base model, so give --model: {fault}"),
            ),
        })?;
        let format = match &info {
            Some(info) => info.prompt_format.clone(),
            None => checkpoint.prompt_format()?,
        };
        Ok(Self { checkpoint, adapter, info, is_another, format })
    }

    /// The adapter's quantization. Another checkpoint that is stored quantized cannot be made to match it.
    pub fn inherited(&self) -> Option<QuantConfig> {
        let recorded = self.info.as_ref()?.quantization.clone();
        recorded.filter(|_| !(self.is_another && self.checkpoint.is_quantized()))
    }

    pub fn task(&self, chosen: Option<TaskName>) -> TaskName {
        chosen.unwrap_or_else(|| TaskName::of(&self.checkpoint, self.info.as_ref()))
    }

    /// How the training data of the adapter, or else of the merged model, worded its prompts.
    pub fn prompt_format(&self) -> Option<&PromptFormat> {
        self.format.as_ref()
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        match &self.adapter {
            Some(folder) => adapter::tokenizer(&self.checkpoint, folder),
            None => self.checkpoint.tokenizer(),
        }
    }
}

impl Base<'_> {
    /// How [`load`](Self::load) will quantize the model.
    pub fn quantization(&self) -> Result<Option<QuantConfig>> {
        self.args.hardware.quantization.config(self.inherited())
    }

    /// The model, with the adapter and its plan if one was given.
    pub fn load<T: Task>(
        &self,
        labels: &LabelArgs,
        options: LoadOptions,
        console: &Console,
    ) -> Result<(T, Option<lora::Plan>)> {
        let (Self { args, sources: Sources { checkpoint, info, .. }, backend }, labels) =
            (self, labels.labels()?);
        let recorded = info.as_ref().and_then(|info| info.quantization.clone());
        let classifier = info.as_ref().filter(|_| T::NAME == TaskName::Classify);
        let wanted = labels.clone().or_else(|| classifier?.labels.clone());
        let options = with(options, wanted, LoadOptions::labels);
        let mut model: T =
            args.hardware.quantization.load(checkpoint, options, self.inherited(), console)?;
        nn::move_to(&mut model, backend)?;
        let plan = self
            .adapter
            .as_ref()
            .map(|folder| args.other_base.load(&mut model, folder, console))
            .transpose()?;
        if let Some((given, own)) =
            labels.as_ref().zip(model.labels()).filter(|(given, own)| given != own)
        {
            return Err(usage(format!(
                "--labels are {:?}, but the trained head has {:?}",
                &**given, &**own
            )));
        }
        match (recorded, quant::config_of(&model)) {
            (Some(then), Some(now)) if then == now => {
                console.note(format_args!("the base is {now}, as when the adapter was trained"))
            }
            (then, now)
                if then != now && info.as_ref().is_some_and(|info| info.has_fingerprint) =>
            {
                console.warn(format_args!(
                    "the adapter was trained on {}, but this one is {}, so results will differ",
                    then.map_or("a dense base".into(), |then| format!("a base in {then}")),
                    now.map_or("dense".into(), |now| now.to_string())
                ))
            }
            _ => {}
        }
        Ok((model, plan))
    }

    /// Says what became of a head whose outputs the checkpoint names otherwise. Unless the order
    /// `is_settled`, it refuses to guess which output each label takes.
    pub fn explain_head(
        &self,
        labels: &Labels,
        is_kept: bool,
        is_settled: bool,
        console: &Console,
    ) -> Result<()> {
        let (own, labels) = (self.checkpoint.label_names(), &**labels);
        let are_indices =
            |names: &[String]| names.iter().enumerate().all(|(at, name)| *name == at.to_string());
        if own.is_empty() || (is_kept && own == labels) {
        } else if !is_kept {
            console
                .note(format_args!("the checkpoint's head for {own:?} is replaced by a new one"));
        } else if is_settled || are_indices(&own) || are_indices(labels) {
            console.warn(format_args!(
                "the checkpoint's head is kept, and its outputs {own:?} now stand for {labels:?}; --labels sets another order"
            ));
        } else {
            return Err(usage(format!(
                "the checkpoint's head has the outputs {own:?}, but the data has the labels {labels:?}; \
                 say which output each label takes with --labels, in the order of the outputs"
            )));
        }
        Ok(())
    }

    /// For a model that is to be used as it is.
    pub fn load_trained<T: Task>(
        &self,
        labels: &LabelArgs,
        options: LoadOptions,
        console: &Console,
    ) -> Result<T> {
        let (model, _) = self.load::<T>(labels, options, console)?;
        if !model.is_trained() {
            return Err(usage(
                "the model has no trained head for these labels, so it could only guess; give --adapter",
            ));
        }
        Ok(model)
    }
}

fn is_same_model(first: &Path, second: &Path) -> bool {
    first == second
        || first.canonicalize().is_ok_and(|first| second.canonicalize().ok() == Some(first))
}

pub fn open(model: &Path, revision: Option<String>, console: &Console) -> Result<Checkpoint> {
    if adapter::exists(model) && !model.join("config.json").exists() {
        return Err(usage(format!(
            "{} is an adapter, not a model; give it as --adapter, or `merge` it first",
            model.display()
        )));
    }
    Checkpoint::open_with(model, with(hub_options(console), revision, HubOptions::revision))
}

pub fn hub_options(console: &Console) -> HubOptions {
    let console = console.clone();
    HubOptions::new().on_progress(move |download| console.download(download))
}

/// Refuses an `--out` that a model cannot be saved into, before any work is done.
pub fn check_empty(out: &Path) -> Result<()> {
    merge::check_folder(out).map_err(|fault| {
        let advice = format!("{} is not an empty folder; choose another --out", out.display());
        Error::new(fault.kind(), format!("{advice}\n{fault}"))
    })
}
