//! Tests through the public API and the command line. They share one binary, to link once.

mod adapter_files;
mod adapter_sizes;
mod architectures;
mod backends;
#[cfg(feature = "cli")]
mod backends_cli;
#[cfg(all(feature = "cli", feature = "cuda"))]
mod backends_cuda;
mod bitsandbytes;
mod chats;
mod checkpoints;
#[cfg(feature = "cli")]
mod classifier_cli;
mod classifiers;
#[cfg(feature = "cli")]
mod cli;
mod columns;
mod corda;
mod data;
#[cfg(feature = "cli")]
mod defaults;
mod embedders;
#[cfg(feature = "cli")]
mod encoders_cli;
mod exclusion;
mod experts;
mod exporting;
mod extremes;
mod families;
mod generation;
#[cfg(feature = "cli")]
mod generation_cli;
mod gguf_models;
mod heads;
mod hosting;
#[cfg(all(feature = "cli", feature = "hub"))]
mod hub;
mod inits;
mod injection;
#[cfg(feature = "cli")]
mod job;
mod layering;
mod leftovers;
mod lengths;
#[cfg(feature = "cli")]
mod machine_cli;
mod memory;
mod merging;
mod objectives;
#[cfg(all(feature = "cli", unix))]
mod objectives_cli;
mod other_base;
mod own_llama;
mod own_model;
mod peft;
mod pickled;
mod preference_data;
mod prefixes;
mod quantization;
#[cfg(feature = "cli")]
mod quantization_cli;
mod readers;
mod reloading;
mod runs;
#[cfg(feature = "cli")]
mod runs_cli;
#[cfg(feature = "cli")]
mod safety_cli;
mod scores;
#[cfg(feature = "cli")]
mod scores_cli;
mod several;
mod spans;
mod stock;
#[cfg(feature = "cli")]
mod stored;
mod support;
mod tables;
mod taggers;
#[cfg(feature = "cli")]
mod talking;
mod template_tokens;
mod texts;
mod tokenizers;
mod trained;
mod training;
