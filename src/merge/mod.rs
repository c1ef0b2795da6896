//! A checkpoint with an adapter added in: for any candle model, as a folder for any runtime, or
//! as a GGUF file.
//!
//! It works on tensors by their names, so it needs none of this crate's architectures.
//!
//! # Run an adapter on an unmodified candle model
//!
//! ```no_run
//! use candle_transformers::models::llama::{Llama, LlamaConfig};
//! use candle_tune::Checkpoint;
//! use candle_tune::candle_core::{DType, Device};
//! use candle_tune::merge::{MergeOptions, Merged};
//!
//! let base = Checkpoint::open("HuggingFaceTB/SmolLM2-135M")?;
//! let merged = Merged::open(&base, "out", MergeOptions::new())?;
//! let config = merged.config::<LlamaConfig>()?.into_config(false);
//! let model = merged.build(DType::F32, &Device::Cpu, |vb| Llama::load(vb, &config))?;
//! # Ok::<(), candle_tune::Error>(())
//! ```
//!
//! # Write a merged model
//!
//! ```no_run
//! # use candle_tune::merge::{MergeOptions, Merged};
//! # let base = candle_tune::Checkpoint::open("HuggingFaceTB/SmolLM2-135M")?;
//! println!("{}", Merged::open(&base, "out", MergeOptions::new())?.save("merged")?);
//! # Ok::<(), candle_tune::Error>(())
//! ```

mod config;
mod gguf;
mod inventory;
mod options;
mod report;
mod save;
mod serve;
mod tensors;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub use gguf::{GgufReport, GgufType, check_gguf_file};
use inventory::Inventory;
pub use options::MergeOptions;
pub use report::{Avoided, Report};
pub use save::check_folder;
use tensors::Tensors;

use crate::adapter::{Fingerprint, Stored};
use crate::checkpoint::{Checkpoint, Modules, Weights};
use crate::engine::kernels::Precision;
use crate::error::{Result, error};
use crate::lora;
use crate::models::{generation_file, record_format, template_files};

/// A checkpoint and an adapter that fits it. Only the adapter is in memory: each merged tensor is
/// made when it is asked for.
pub struct Merged {
    checkpoint: Checkpoint,
    tensors: Arc<Tensors>,
    config: Map<String, Value>,
    stored: Stored,
    /// Chat templates and settings for generation, which take the place of the base's files.
    texts: Vec<(String, String)>,
    /// Those of sentence-transformers.
    modules: Option<Arc<Modules>>,
    /// The one that was asked for.
    precision: Option<Precision>,
    shard_bytes: usize,
}

impl Merged {
    /// Checks an adapter from a folder or the hub against the checkpoint's tensors, as strictly as
    /// [`adapter::load`](crate::adapter::load) does against a model.
    pub fn open(
        base: &Checkpoint,
        adapter: impl AsRef<Path>,
        options: MergeOptions,
    ) -> Result<Self> {
        crate::simd()?;
        let (precision, stored) = (options.precision()?, Stored::open(adapter.as_ref())?);
        let stored = stored.for_base(Some(base))?.without_pooled_head();
        let quantization = options.quantization_for(&stored, base)?;
        let mut weights = Weights::open(base, "")?;
        let inventory = Inventory::take(base, &mut weights, &stored)?;
        let fitted = stored.fit(inventory.bare())?;
        let mut tensors = Tensors::new(weights, inventory, quantization.clone());
        let (plan, starts) = stored.read(fitted, &|index| tensors.base(index))?;
        tensors.adapt(&plan, lora::adapters(&plan, starts)?);

        let mut config = config::merged(base, &stored, &tensors, precision)?;
        let format = stored.record.prompt_format.as_ref();
        record_format(&mut config, format);
        if !options.other_base {
            stored.check_base(Some(base), || {
                let whole = stored.is_from_built_in().then(|| stored.whole_fingerprint(base));
                match whole.transpose()?.flatten() {
                    None => Ok(Some(Fingerprint::of_adapted(&tensors.checksums(&plan)?))),
                    whole => Ok(whole),
                }
            })?;
            stored.check_quantization(quantization.as_slice())?;
        }
        let mut texts = stored.template_files()?;
        texts.extend(template_files(format));
        let generates = tensors.inventory.task.is_none() && !stored.purpose.is_headless();
        if generates && (format.is_some() || stored.tokenizer.is_some()) {
            texts.extend(generation_file(base, format, &stored.load_tokenizer(base)?)?);
        }
        let mut modules = stored.modules.clone();
        if modules.is_none() && stored.purpose.is_headless() {
            modules = base.own_modules()?;
        }
        Ok(Self {
            modules,
            checkpoint: base.clone(),
            tensors: Arc::new(tensors),
            config,
            stored,
            texts,
            precision,
            shard_bytes: options.shard_bytes,
        })
    }

    /// The merged model's `config.json`, as a candle model's config or as any other type. It has
    /// the adapter's vocabulary and labels, says whether the head is still tied, and spells RoPE's
    /// settings as candle reads them. Its `dtype` is the base's unless the options name one.
    pub fn config<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_value(self.config.clone().into()).map_err(|cause| {
            error!(
                Model,
                "the config of {} is no `{}`: {cause}",
                self.checkpoint.name(),
                std::any::type_name::<T>()
            )
        })
    }
}

impl fmt::Debug for Merged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Merged").field("base", &self.checkpoint.name()).finish_non_exhaustive()
    }
}
