//! The flags of `train` that say how an adapter starts.

use std::path::PathBuf;

use candle_tune::Result;
use candle_tune::corda::{self, Calibration, Progress};
use candle_tune::data::Examples;
use candle_tune::lora::{self, Init, LoraConfig};
use serde_json::{Value, json};

use crate::Console;
use crate::args::{usage, with};
use crate::data::Reader;
use crate::memory::{GIB, gibibytes};
use crate::task::Task;

#[derive(clap::Args)]
#[command(next_help_heading = "Start (not with --adapter)")]
#[group(conflicts_with = "adapter")]
pub struct InitArgs {
    /// How the factors start
    #[arg(long, default_value = "default", ignore_case = true)]
    init: InitName,
    /// The rounds of pissa-randomized [default: 4]
    #[arg(long, value_name = "N")]
    pissa_iterations: Option<u8>,
    /// CorDA's data: for corda-kpm, a sample of what the model should keep [default: --data]
    #[arg(long, value_name = "FILE")]
    calibration_data: Option<PathBuf>,
    /// How much of it to take [default: four tokens per input of the widest target]
    #[arg(long, value_name = "N|all", value_parser = tokens)]
    calibration_tokens: Option<usize>,
    /// Memory for CorDA; with less it reads the data more often [default: 1]
    #[arg(long, value_name = "GIB", value_parser = gibibytes)]
    calibration_memory: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum InitName {
    /// A uniform, B zero
    Default,
    /// A normal, B zero
    Gaussian,
    /// Each weight's largest singular components
    Pissa,
    /// Nearly those, sooner
    PissaRandomized,
    /// From each weight's QR decomposition
    Olora,
    /// Makes up for the error of --quantize
    Loftq,
    /// The components that matter most on the calibration data
    #[value(alias = "corda")]
    CordaIpm,
    /// The components that matter least on the calibration data
    CordaKpm,
}

fn tokens(text: &str) -> Result<usize, &'static str> {
    if text == "all" {
        Ok(usize::MAX)
    } else {
        text.parse().map_err(|_| "expected a number of tokens, or `all`")
    }
}

impl InitArgs {
    fn is_corda(&self) -> bool {
        matches!(self.init, InitName::CordaIpm | InitName::CordaKpm)
    }

    pub fn init(&self) -> Result<Init> {
        let calibrates = self.calibration_data.is_some()
            || self.calibration_tokens.is_some()
            || self.calibration_memory.is_some();
        if calibrates && !self.is_corda() {
            return Err(usage("the --calibration flags need --init corda-ipm or corda-kpm"));
        } else if self.pissa_iterations.is_some() && self.init != InitName::PissaRandomized {
            return Err(usage("--pissa-iterations needs --init pissa-randomized"));
        }
        Ok(match self.init {
            InitName::Default => Init::Default,
            InitName::Gaussian => Init::Gaussian,
            InitName::Pissa => Init::Pissa,
            InitName::PissaRandomized => {
                Init::PissaRandomized(self.pissa_iterations.unwrap_or(4).into())
            }
            InitName::Olora => Init::Olora,
            InitName::Loftq => Init::Loftq,
            InitName::CordaIpm => Init::CordaIpm,
            InitName::CordaKpm => Init::CordaKpm,
        })
    }

    /// The calibration's own file, which need not have the columns that were named for `--data`.
    pub fn read<T: Task>(
        &self,
        reader: &Reader,
        console: &Console,
    ) -> Result<Option<Examples<T::Example>>> {
        let Some(path) = &self.calibration_data else {
            if self.init == InitName::CordaKpm {
                console.warn("corda-kpm protects what the model does on its calibration data, which is now the training data; give --calibration-data");
            }
            return Ok(None);
        };
        let usual = || Reader { options: reader.usual.clone(), may_reword: true, ..reader.clone() };
        let data = reader
            .read::<T>(path, console)
            .or_else(|fault| usual().read::<T>(path, console).map_err(|_| fault))?;
        Ok(Some(data))
    }

    /// Returns CorDA's figures. `in_full` prints them layer by layer.
    pub fn inject<T: Task>(
        &self,
        model: &mut T,
        config: &LoraConfig,
        (data, batch_size): (&[T::Example], usize),
        in_full: bool,
        console: &Console,
    ) -> Result<Option<Value>> {
        if !self.is_corda() {
            if !matches!(self.init, InitName::Default | InitName::Gaussian) {
                console.note("decomposing the weights");
            }
            return lora::inject(model, config).map(|_| None);
        }
        let (started, shown) = (std::time::Instant::now(), console.clone());
        let calibration = Calibration::new().on_progress(move |progress| {
            let (name, noun, done, total) = match progress {
                Progress::Reading { done, total, .. } => ("calibrating", "examples", done, total),
                Progress::Decomposing { done, total, .. } => ("decomposing", "layers", done, total),
                _ => return,
            };
            shown.progress(name, done as u64, total as u64, format!("{done}/{total} {noun}"));
        });
        let calibration = with(calibration, self.calibration_tokens, Calibration::tokens);
        let calibration = calibration.batch_size(batch_size);
        let memory = self.calibration_memory.map(|size| (size * GIB) as usize);
        let report =
            corda::inject(model, config, data, with(calibration, memory, Calibration::memory))?;
        console.note(if in_full { format!("{report:#}") } else { report.to_string() });
        let layers = report.layers.iter().map(|layer| {
            json!({ "path": layer.path, "tokens": layer.tokens, "damping": layer.damping, "condition": layer.condition })
        });
        let figures = json!({
            "seconds": started.elapsed().as_secs_f64(), "examples": report.examples, "tokens": report.tokens,
            "needed_tokens": report.needed_tokens, "passes": report.passes, "drift": report.drift, "layers": layers.collect::<Value>(),
        });
        Ok(Some(figures))
    }
}
