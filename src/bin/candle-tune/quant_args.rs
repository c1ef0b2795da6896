//! The flags that make a `QuantConfig`, and loading a model by them.

use candle_tune::quant::{self, QuantConfig, Quantization};
use candle_tune::{Checkpoint, LoadOptions, Result};

use crate::Console;
use crate::args::{name, usage, with};
use crate::task::Task;

#[derive(clap::Args)]
pub struct QuantArgs {
    /// Quantize the model's linear layers while loading [default: as for the adapter, or none]
    #[arg(long, value_name = "METHOD", ignore_case = true)]
    quantize: Option<Method>,
    /// Layers or blocks to leave as they are, such as down_proj,layers.0
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = name)]
    quantize_skip: Vec<String>,
    /// Heads or embeddings to quantize too, such as lm_head
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = name)]
    quantize_include: Vec<String>,
    /// Keep the scales of 4-bit blocks in f32
    #[arg(long)]
    no_double_quant: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Method {
    None,
    Int8,
    Nf4,
    Fp4,
}

impl QuantArgs {
    pub fn load<T: Task>(
        &self,
        checkpoint: &Checkpoint,
        options: LoadOptions,
        recorded: Option<QuantConfig>,
        console: &Console,
    ) -> Result<T> {
        let model =
            T::load(checkpoint, with(options, self.config(recorded)?, LoadOptions::quantize))?;
        match (quant::config_of(&model).filter(|_| checkpoint.is_quantized()), self.quantize) {
            (Some(stored), Some(Method::None)) => console.warn(format_args!(
                "the checkpoint is stored in {stored}, which --quantize none cannot undo"
            )),
            (Some(stored), Some(_)) => console.note(format_args!(
                "the checkpoint came quantized, so its linear layers stay as stored: {stored}"
            )),
            _ => {}
        }
        Ok(model)
    }

    /// `recorded` is the adapter's. It stands unless the flags say more than its method.
    pub fn config(&self, recorded: Option<QuantConfig>) -> Result<Option<QuantConfig>> {
        let method = match self.quantize {
            None => recorded.as_ref().map(QuantConfig::method),
            Some(Method::None) => None,
            Some(Method::Int8) => Some(Quantization::Int8),
            Some(Method::Nf4) => Some(Quantization::Nf4),
            Some(Method::Fp4) => Some(Quantization::Fp4),
        };
        let (skip, include) = (&self.quantize_skip, &self.quantize_include);
        if skip.is_empty() && include.is_empty() && !self.no_double_quant {
            let recorded = recorded.filter(|recorded| Some(recorded.method()) == method);
            return Ok(recorded.or(method.map(QuantConfig::new)));
        }
        match method.filter(|_| self.quantize.is_some()) {
            None => Err(usage(
                "--quantize-skip, --quantize-include and --no-double-quant need --quantize with a method",
            )),
            Some(Quantization::Int8) if self.no_double_quant => Err(usage(
                "--no-double-quant is for 4-bit methods; int8 has no double quantization",
            )),
            Some(method) => Ok(Some(
                QuantConfig::new(method)
                    .skip(skip)
                    .include(include)
                    .double_quant(!self.no_double_quant),
            )),
        }
    }
}
