//! Whole runs, as the command line has them: from settings to an adapter's folder, and back.
//!
//! ```no_run
//! use candle_tune::generate::GenerateConfig;
//! use candle_tune::job::Job;
//!
//! let job = Job::new().model("HuggingFaceTB/SmolLM2-135M").data(["train.jsonl"]);
//! job.rank(16).out("out").train()?;
//! let tuned = Job::new().adapter("out").open()?;
//! println!("{}", tuned.generate("Two teas, please", &GenerateConfig::new())?.text);
//! # Ok::<(), candle_tune::Error>(())
//! ```

mod builder;
mod chat;
mod compare;
mod configs;
mod convert;
mod data;
mod defaults;
mod encoder_defaults;
mod encoders;
mod file;
mod memory;
mod objectives;
mod predict;
mod preview;
mod push;
mod report;
mod samples;
mod scoring;
mod setting;
mod settings;
mod sources;
mod task;
mod train;
mod tuned;
mod values;

pub use builder::{Event, Job};
pub use chat::Chat;
pub use compare::CompareOptions;
pub use data::Counts;
pub use preview::Preview;
pub use push::{PushOptions, Pushed};
pub use report::overlay;
pub use samples::Sample;
pub use setting::Setting;
pub use sources::Sources;
pub use train::Outcome;
pub use tuned::{Scores, Tuned};
pub use values::{Form, Split, Task};
