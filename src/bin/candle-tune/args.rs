//! The arguments that several commands share.

use std::path::{Path, PathBuf};

use candle_tune::data::{Columns, Dataset, Examples};
use candle_tune::{
    CausalLm, Checkpoint, Error, ErrorKind, HubOptions, LoadOptions, Result, Tokenizer, adapter,
};

use crate::console::{Console, counted};
use crate::quant_args::QuantArgs;

pub fn usage(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, message)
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
pub struct ModelArgs {
    /// A hub id or a folder [default: the adapter's base model]
    #[arg(long, value_name = "ID|DIR", required_unless_present = "adapter")]
    model: Option<PathBuf>,
    /// The model's branch, tag or commit on the hub
    #[arg(long)]
    revision: Option<String>,
    /// An adapter folder to load
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,
    #[command(flatten)]
    hardware: HardwareArgs,
}

#[derive(clap::Args)]
pub struct HardwareArgs {
    #[command(flatten)]
    pub quantization: QuantArgs,
    /// Where to compute
    #[arg(long, default_value = "auto", value_parser = ["auto", "cpu"])]
    device: String,
}

impl ModelArgs {
    pub fn open(&self, console: &Console) -> Result<Checkpoint> {
        let info = self.adapter.as_ref().map(adapter::Info::read).transpose()?;
        let (trained_on, trained_at) =
            info.map_or((None, None), |info| (info.base_model.map(PathBuf::from), info.revision));
        let model = self
            .model
            .as_ref()
            .or(trained_on.as_ref())
            .ok_or_else(|| usage("the adapter does not name its base model; give --model"))?;
        if let Some(other) = trained_on.as_ref().filter(|other| !is_same_model(other, model)) {
            console.warn(format_args!(
                "the adapter was trained on {}, not on {}",
                other.display(),
                model.display()
            ));
        }
        let revision = self
            .revision
            .clone()
            .or(trained_at.filter(|_| trained_on.as_ref() == Some(model) && !model.is_dir()));
        open(model, revision, console).map_err(|fault| match self.model {
            Some(_) => fault,
            None => Error::new(
                fault.kind(),
                format!("cannot open the adapter's base model, so give --model: {fault}"),
            ),
        })
    }

    /// The model, with the adapter if one was given.
    pub fn load(
        &self,
        checkpoint: &Checkpoint,
        options: LoadOptions,
        console: &Console,
    ) -> Result<CausalLm> {
        let info = self.adapter.as_ref().map(adapter::Info::read).transpose()?;
        let (trained_on, recorded) =
            info.map_or((None, None), |info| (info.base_model, info.quantization));
        let is_another = self.model.as_ref().is_some_and(|model| {
            trained_on.is_none_or(|trained_on| !is_same_model(Path::new(&trained_on), model))
        });
        // Another checkpoint that is stored quantized cannot be made to match the record.
        let inherited = recorded.clone().filter(|_| !(is_another && checkpoint.is_quantized()));
        let mut model = self.hardware.quantization.load(checkpoint, options, inherited, console)?;
        if let Some(folder) = &self.adapter {
            adapter::load(&mut model, folder)?;
        }
        match (recorded, model.quantization()) {
            (None, _) => {}
            (Some(then), Some(now)) if then == now => {
                console.note(format_args!("the base is {now}, as when the adapter was trained"))
            }
            (Some(then), now) => console.warn(format_args!(
                "the adapter was trained on a base in {then}, but this one is {}, so results will differ",
                now.map_or("dense".into(), |now| now.to_string())
            )),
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
            "{} is an adapter, not a model; give it as --adapter",
            model.display()
        )));
    }
    let console = console.clone();
    let options = HubOptions::new().on_progress(move |download| console.download(download));
    Checkpoint::open_with(model, with(options, revision, HubOptions::revision))
}

#[derive(clap::Args)]
#[command(next_help_heading = "Data")]
pub struct DataArgs {
    /// A .jsonl or .csv file with `text`, or `prompt` and `completion`, or `input_ids`; or a .txt file
    #[arg(long, value_name = "FILE")]
    pub data: PathBuf,
    #[command(flatten)]
    pub columns: ColumnArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Data")]
#[group(requires = "data")]
pub struct ColumnArgs {
    /// The column of texts to learn whole
    #[arg(long, value_name = "NAME")]
    text_column: Option<String>,
    /// The column of prompts, which are read but not learned
    #[arg(long, value_name = "NAME")]
    prompt_column: Option<String>,
    /// The column of completions, which follow their prompts with nothing in between
    #[arg(long, value_name = "NAME")]
    completion_column: Option<String>,
    /// Keep this many tokens of an example [default: 1024, or the model's context if less]
    #[arg(long, value_name = "TOKENS")]
    max_length: Option<usize>,
}

impl ColumnArgs {
    pub fn reader(&self, checkpoint: &Checkpoint) -> Result<Reader> {
        let columns = with(Columns::new(), self.text_column.as_ref(), Columns::text);
        let columns = with(columns, self.prompt_column.as_ref(), Columns::prompt);
        Ok(Reader {
            columns: with(columns, self.completion_column.as_ref(), Columns::completion),
            tokenizer: with(checkpoint.tokenizer()?, self.max_length, Tokenizer::max_length),
            context: checkpoint.context_length()?,
        })
    }
}

pub struct Reader {
    columns: Columns,
    tokenizer: Tokenizer,
    context: Option<usize>,
}

impl Reader {
    /// Reads and tokenizes a file, and says what came of it.
    pub fn read(&self, path: &Path, console: &Console) -> Result<Examples> {
        let examples = Dataset::from_file_with(path, &self.columns)?.tokenize(&self.tokenizer)?;
        let path = path.display();
        let lengths = examples.iter().map(|example| example.ids().len());
        let tokens: usize = lengths.clone().sum();
        let supervised: usize = examples.iter().map(|example| example.targets().count()).sum();
        console.note(format_args!(
            "{path}: {}, {tokens} tokens, {supervised} of them supervised",
            counted(examples.len(), "example")
        ));

        let too_long =
            lengths.filter(|&len| self.context.is_some_and(|context| len > context)).count();
        let warnings = [
            (examples.truncated(), "example", "cut to --max-length"),
            (
                examples.dropped(),
                "row",
                "dropped as empty or without a supervised token within --max-length",
            ),
            (too_long, "example", "longer than the context in the model's config"),
        ];
        for (count, noun, what) in warnings.into_iter().filter(|&(count, ..)| count > 0) {
            console.warn(format_args!("{path}: {} {what}", counted(count, noun)));
        }
        Ok(examples)
    }
}
