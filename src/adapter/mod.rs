//! Adapter folders as PEFT reads and writes them: `adapter_config.json` and
//! `adapter_model.safetensors`.
//!
//! An adapter holds what its base checkpoint cannot give back, and nothing else: factors, trained
//! tensors, rows of new tokens, and layers that the checkpoint lacks.
//!
//! ```no_run
//! # fn run(model: &candle_tune::CausalLm) -> candle_tune::Result<()> {
//! use candle_tune::adapter::{self, SaveOptions};
//!
//! println!("{}", adapter::save(model, "out", SaveOptions::new())?); // what is stored, and why
//! println!("{}", adapter::inspect("an-adapter-from-peft")?);
//! # Ok(()) }
//! ```

mod base;
mod fetch;
mod fingerprint;
mod fit;
mod folder;
mod gguf;
mod info;
mod layout;
mod load;
mod read_config;
mod record;
mod report;
mod save;
mod several;
mod share;
mod stored;
mod values;
mod write_config;

pub(crate) use base::with_way_back;
pub use fetch::fetch;
use fetch::locate;
pub(crate) use fingerprint::{Checksums, Fingerprint};
pub use folder::exists;
pub(crate) use folder::{check_place, files, prepare};
pub use gguf::{Exported, export_gguf, export_gguf_on_other_base};
pub use info::{Info, inspect, tokenizer};
pub use layout::EmbeddingPolicy;
pub use load::{load, load_on_other_base};
pub use report::{Reason, Report, StoredTensor};
pub use save::{SaveOptions, forecast, save};
pub use several::Adapters;
#[cfg(feature = "hub")]
pub(crate) use share::is_adapter_file;
pub(crate) use share::shared_files;
pub(crate) use stored::Stored;

/// What PEFT puts before a tensor's name in the file.
const PREFIX: &str = "base_model.model.";
