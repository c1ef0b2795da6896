//! Tests through the public API and the command line. They share one binary, to link once.

mod adapter_files;
mod adapter_sizes;
mod backends;
#[cfg(feature = "cli")]
mod backends_cli;
mod bitsandbytes;
mod chats;
mod checkpoints;
#[cfg(feature = "cli")]
mod classifier_cli;
mod classifiers;
#[cfg(feature = "cli")]
mod cli;
mod corda;
mod data;
mod exporting;
mod extremes;
mod generation;
mod hosting;
#[cfg(all(feature = "cli", feature = "hub"))]
mod hub;
mod inits;
mod injection;
mod layering;
mod leftovers;
#[cfg(feature = "cli")]
mod machine_cli;
mod memory;
mod merging;
mod other_base;
mod own_model;
mod peft;
mod pickled;
mod quantization;
#[cfg(feature = "cli")]
mod quantization_cli;
mod readers;
mod reloading;
mod runs;
#[cfg(feature = "cli")]
mod runs_cli;
mod several;
mod stock;
#[cfg(feature = "cli")]
mod stored;
mod support;
mod texts;
mod trained;
mod training;
