//! Turns a job's model or adapter into something else, and checks the one against the other.

use std::path::Path;

use super::builder::{Event, Job, note, warning};
use super::data::Reader;
use super::sources::{Sources, task_of};
use super::task::{Base, Learner, for_task};
use super::values::Task;
use crate::adapter::{self, Exported};
use crate::data::Example;
use crate::error::{Result, ensure, error};
use crate::lora::Plan;
use crate::merge::{self, GgufReport, GgufType, MergeOptions, Merged};
use crate::train::Model;
use crate::{Backend, CausalLm, quant};

/// A sample has about this many tokens, and takes from one example a quarter as many to score.
const SAMPLE_TOKENS: usize = 512;
const PER_EXAMPLE: usize = SAMPLE_TOKENS / 4;

impl Job {
    /// Adds the adapter into its base, and saves a whole model in `out`, a new or empty folder.
    /// The job, not `options`, says how the base is quantized and whether it may be another.
    pub fn merge(&self, out: impl AsRef<Path>, options: MergeOptions) -> Result<merge::Report> {
        check_empty(out.as_ref())?;
        let merged = self.merged(options)?;
        if let Some(what) = merged.remembered() {
            note!(self, "other programs have to be given {what} from training with each request");
        }
        merged.save(out)
    }

    /// The same, as one GGUF file with the tokenizer and the chat template, and a Modelfile.
    pub fn merge_to_gguf(&self, out: impl AsRef<Path>, file_type: GgufType) -> Result<GgufReport> {
        merge::check_gguf_file(&out)?;
        let progress = |done, total| self.send(Event::Exporting { done, total });
        let merged = self.merged(MergeOptions::new())?;
        if let Some(what) = merged.remembered() {
            note!(
                self,
                "the file's chat template holds {what} from training, for requests that bring none; a system message is in the Modelfile too"
            );
        }
        let report = merged.save_gguf_with(out.as_ref(), file_type, progress)?;
        for warning in &report.warnings {
            warning!(self, "{warning}");
        }
        Ok(report)
    }

    fn merged(&self, options: MergeOptions) -> Result<Merged> {
        let sources = self.sources()?;
        let (folder, now) = (sources.folder()?, sources.quantization()?);
        let is_as_then = sources.info.as_ref().is_some_and(|info| info.quantization == now);
        match &now {
            Some(config) if !is_as_then => note!(
                self,
                "the base goes through {config}, but the result is dense; `candle-tune quantize` makes it small"
            ),
            Some(config) if !sources.checkpoint.is_quantized() => note!(
                self,
                "the base goes through {config}, as when the adapter was trained; `.quantize(None)` takes its own weights"
            ),
            _ => {}
        }
        let options = |is_allowed| options.clone().quantize(now.clone()).on_other_base(is_allowed);
        let open = |is_allowed| Merged::open(&sources.checkpoint, folder, options(is_allowed));
        let merged = sources.settings.on_base(open)?;
        note!(self, "merging");
        Ok(merged)
    }

    /// Quantizes a language model, and measures what that costs on a sample of the job's data, if
    /// it has any. With `out`, a new or empty folder, the model is saved there.
    pub fn quantize_model(&self, out: Option<&Path>) -> Result<quant::Report> {
        let config = self.settings()?.quant_config(None)?;
        out.map(check_empty).transpose()?;
        let sources @ Sources { checkpoint, settings, .. } = &self.sources()?;
        checkpoint.check_architecture()?;
        ensure!(
            !checkpoint.is_for_classification(),
            Config,
            "{} is no language model, and only those can be saved quantized; give `.quantize(..)` to train, eval or predict instead",
            checkpoint.name()
        );
        let methods = "`.quantize(Quantization::Int8)` or `.quantize(Quantization::Nf4)`";
        ensure!(
            config.is_some() || checkpoint.is_quantized(),
            Config,
            "choose a method with {methods}"
        );
        let read = || {
            Reader::new(sources, &sources.tokenizer()?, None)?.read_all::<CausalLm>(&settings.data)
        };
        let data = (!settings.data.is_empty()).then(read).transpose()?;
        let model = sources.language_model(&Backend::cpu())?;
        let sample = sample(&model, data.as_deref().unwrap_or_default())?;
        out.map(|out| model.save(out)).transpose()?;
        self.measure(&model, &sample, false)
    }

    /// What quantization costs on `sample`. With `is_noted`, the figures are a note too.
    pub(super) fn measure(
        &self,
        model: &CausalLm,
        sample: &[Example],
        is_noted: bool,
    ) -> Result<quant::Report> {
        note!(self, "measuring the effect of quantization");
        let report = model.quantization_report(sample)?;
        if is_noted {
            note!(self, "{report}");
        }
        if let Some(warning) = report.warning() {
            warning!(self, "{warning}; see `.quantize_skip(..)`");
        }
        Ok(report)
    }

    /// Loads the adapter in `folder` on `model`, to check it. The plan says what it changes there.
    pub fn check_adapter(&self, folder: &Path, model: &Path) -> Result<Plan> {
        let (settings, mut info) = (self.settings()?, adapter::inspect(folder)?);
        let checkpoint = self.checkpoint(model, settings.revision.clone())?;
        info.quantization.take_if(|_| checkpoint.is_quantized());
        for_task!(task_of(Some(&info), &checkpoint), T => {
            let load = <T as Learner>::Base::LOAD;
            settings.load_adapter(&mut load(&checkpoint, info.load_options(), &Backend::cpu())?, folder)
        })
    }
}

impl Sources {
    /// Writes the adapter as a LoRA file for llama.cpp.
    pub fn export_gguf(&self, out: impl AsRef<Path>) -> Result<Exported> {
        let exported = self.settings.on_base(|is_allowed| match is_allowed {
            true => adapter::export_gguf_on_other_base(&self.checkpoint, self.folder()?, &out),
            false => adapter::export_gguf(&self.checkpoint, self.folder()?, &out),
        })?;
        if let Some(config) = self.info.as_ref().and_then(|info| info.quantization.as_ref()) {
            warning!(
                self.settings.job,
                "the adapter was trained on a base in {config}, which llama.cpp does not have, so results will differ a little"
            );
        }
        Ok(exported)
    }

    fn folder(&self) -> Result<&Path> {
        self.adapter
            .as_deref()
            .ok_or_else(|| error!(Config, "there is no adapter; give `.adapter(..)`"))
    }
}

/// Refuses a folder that a model cannot be saved into, before any work is done.
fn check_empty(out: &Path) -> Result<()> {
    let advice = format!("{} is not an empty folder; choose another", out.display());
    merge::check_folder(out)
        .map_err(|fault| crate::Error::new(fault.kind(), format!("{advice}\n{fault}")))
}

/// Examples from all over `data`, cut short. Their prompts count too if the supervised tokens are
/// so few that they would leave the loss to chance.
pub(super) fn sample(model: &CausalLm, data: &[Example]) -> Result<Vec<Example>> {
    let len =
        |example: &Example| example.targets().take(PER_EXAMPLE).last().map_or(0, |(at, _)| at + 2);
    let step = (data.iter().map(len).sum::<usize>() / SAMPLE_TOKENS).max(1);
    let (mut sample, mut tokens) = (Vec::new(), 0);
    for example in data.iter().step_by(step) {
        if tokens < SAMPLE_TOKENS {
            model.check(example)?;
            let mut labels = vec![Example::UNSUPERVISED; len(example)];
            for (at, label) in example.targets().take(PER_EXAMPLE) {
                labels[at + 1] = label.into();
            }
            sample.push(Example::with_labels(example.ids()[..labels.len()].into(), &labels)?);
            tokens += labels.len();
        }
    }
    if sample.iter().flat_map(Example::targets).count() < PER_EXAMPLE {
        sample = sample.iter().map(|example| Example::new(example.ids().into())).collect();
    }
    Ok(sample)
}
