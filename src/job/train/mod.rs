//! A run from its settings to its files: data, model, memory check, adapter, training, report.

mod files;
mod model;
mod outcome;
mod run;

pub use outcome::Outcome;
