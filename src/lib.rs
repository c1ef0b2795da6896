//! LoRA and QLoRA fine-tuning on [candle](candle_core), with adapters that Hugging Face PEFT loads.
//!
//! A [`job`] does what the command line does, in one call. The examples here take its steps one by one.
//!
//! # Fine-tune a model
//!
//! ```no_run
//! use candle_tune::adapter::{self, SaveOptions};
//! use candle_tune::data::Dataset;
//! use candle_tune::lora::{self, LoraConfig, Targets};
//! use candle_tune::train::{TrainConfig, Trainer};
//! use candle_tune::{CausalLm, Checkpoint, LoadOptions};
//!
//! let base = Checkpoint::open("HuggingFaceTB/SmolLM2-135M")?;
//! let mut model = CausalLm::load(&base, LoadOptions::new())?;
//! lora::inject(&mut model, &LoraConfig::new(16).targets(Targets::AllLinear))?;
//! let data = Dataset::from_file("train.jsonl")?.tokenize(&base.tokenizer()?)?;
//! Trainer::new(TrainConfig::new().epochs(1)).fit(&mut model, &data)?;
//! adapter::save(&model, "out", SaveOptions::new())?;
//! # Ok::<(), candle_tune::Error>(())
//! ```
//!
//! # Use an adapter
//!
//! ```no_run
//! use candle_tune::generate::{self, GenerateConfig};
//! use candle_tune::{CausalLm, Checkpoint, adapter};
//!
//! let base = Checkpoint::open("HuggingFaceTB/SmolLM2-135M")?;
//! let options = adapter::inspect("out")?.load_options(); // quantized if it was in training
//! let mut model = CausalLm::load(&base, options)?;
//! adapter::load(&mut model, "out")?;
//! let tokenizer = adapter::tokenizer(&base, "out")?; // with any new tokens
//! println!("{}", generate::text(&model, &tokenizer, "Once", &GenerateConfig::new())?.text);
//! # Ok::<(), candle_tune::Error>(())
//! ```
//!
//! To ask an adapter that was trained on chats or with a template, see [`prompt`].
//! To classify or rerank texts, see [`Classifier`]; for embeddings, [`Embedder`]; for entities, [`Tagger`].
//! For QLoRA, see [`quant`]. For a start from the data, see [`corda`].
//! For DPO, KTO and GRPO, see [`objective`].
//! For GPUs, see [`Backend`], and for several machines, [`train::Cluster`].
//! To run an adapter on any candle model, see [`merge`], and to train one there, [`host`].
//! To build a model from this crate's layers, see [`train::Model`]; to write your own loop, see
//! [`train::Trainer::step`]. Build with `--release`: a debug build is many times slower.

pub mod adapter;
mod arch;
mod checkpoint;
pub mod corda;
pub mod data;
pub mod doctor;
mod engine;
mod error;
pub mod generate;
pub mod host;
pub mod job;
mod json;
pub mod lora;
pub mod merge;
mod models;
pub mod nn;
pub mod objective;
mod ops;
pub mod prompt;
pub mod quant;
pub mod reward;
pub mod score;
mod text;
pub mod train;
mod wording;

pub use arch::ModelType;
/// The version of candle that this crate's tensors come from.
pub use candle_core;
/// The matching version of candle's layers, for [`merge`] and [`host`].
pub use candle_nn;
pub use checkpoint::{Checkpoint, Download, HubOptions, Tokenizer};
pub use engine::Backend;
pub use error::{Error, ErrorKind, Result};
pub use models::{
    CausalLm, Classifier, EmbedOptions, Embedder, Entity, LoadOptions, Pooling, Prediction, Tagger,
};

/// The instruction set that the kernels run on, such as `avx2`: the fastest that the CPU has,
/// unless the environment variable `CANDLE_TUNE_SIMD` names another.
///
/// # Errors
///
/// If that variable names one that the CPU lacks. Loading a model then fails likewise.
pub fn simd() -> Result<&'static str> {
    engine::kernels::simd::name().map_err(|fault| Error::new(ErrorKind::Config, fault))
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/elsewhere.md")]
struct Elsewhere;

#[cfg(doctest)]
#[doc = include_str!("../docs/evaluating.md")]
struct Evaluating;

#[cfg(doctest)]
#[doc = include_str!("../docs/preferences.md")]
struct Preferences;

#[cfg(doctest)]
#[doc = include_str!("../docs/rewards.md")]
struct Rewards;

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct Library;

#[cfg(doctest)]
#[doc = include_str!("../tests/fixtures/stored/0.1/programs.md")]
struct Released;

#[cfg(doctest)]
#[doc = include_str!("../docs/own-model.md")]
struct OwnModel;
