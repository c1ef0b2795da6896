//! The flags that make a `Backend`.

use candle_tune::candle_core::DType;
use candle_tune::{Backend, Error, Result};

use crate::args::usage;
use crate::ranks;

#[derive(clap::Args)]
pub struct DeviceArgs {
    /// Where to compute: auto (a GPU if there is one), cpu, cuda, cuda:N or metal
    #[arg(long, default_value = "auto", value_parser = device)]
    device: String,
    /// The precision of activations [default: bf16 on a GPU, f32 on the CPU]
    #[arg(long, value_name = "TYPE")]
    dtype: Option<Precision>,
    /// Use candle's tensor operations in place of our kernels, as Metal does; slow, for checking
    #[arg(long)]
    portable: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Precision {
    #[value(alias = "float32")]
    F32,
    #[value(alias = "bfloat16")]
    Bf16,
}

fn device(text: &str) -> Result<String, &'static str> {
    let is_numbered =
        text.strip_prefix("cuda:").is_some_and(|index| index.parse::<usize>().is_ok());
    let is_known = is_numbered || ["auto", "cpu", "cuda", "metal"].contains(&text);
    is_known.then(|| text.into()).ok_or("expected auto, cpu, cuda, cuda:N or metal")
}

impl DeviceArgs {
    /// Ranks on one machine take its GPUs in turn.
    pub fn backend(&self) -> Result<Backend> {
        let (kind, index) = self.device.split_once(':').unwrap_or((&self.device, ""));
        let is_built = [("cuda", cfg!(feature = "cuda")), ("metal", cfg!(feature = "metal"))];
        if is_built.contains(&(kind, false)) {
            return Err(usage(format!(
                "this build cannot use --device {kind}; install it with --features {kind}"
            )));
        }
        let mut backend = match kind {
            "cpu" => Backend::cpu(),
            "auto" if Backend::gpu_count() == 0 => Backend::cpu(),
            _ => Backend::gpu(
                index.parse().unwrap_or(ranks::local_rank() % Backend::gpu_count().max(1)),
            )?,
        };
        if let Some(precision) = self.dtype {
            backend = backend.with_dtype(match precision {
                Precision::F32 => DType::F32,
                Precision::Bf16 => DType::BF16,
            })?;
        }
        Ok(if self.portable { backend.portable() } else { backend })
    }

    /// Whether `auto` has found no GPU, although the build is for one.
    pub fn misses_a_gpu(&self) -> bool {
        self.device == "auto" && cfg!(feature = "cuda") && Backend::gpu_count() == 0
    }
}

/// Adds what to do about a GPU whose memory has run out.
pub fn with_advice(fault: Error) -> Error {
    let text = fault.to_string();
    let is_the_cause =
        |line: &&str| line.contains("OUT_OF_MEMORY") || line.contains("ALLOC_FAILED");
    let Some(cause) = text.lines().find(is_the_cause) else { return fault };
    let advice = "The GPU's memory has run out. These need less: --quantize nf4, --gradient-checkpointing, \
                  a smaller --batch-size with --grad-accum, a lower --max-length";
    Error::new(fault.kind(), format!("{cause}\n{advice}"))
}
