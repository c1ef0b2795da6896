//! One trainer for every model: AdamW, schedules, accumulation, evaluation, events, and runs that
//! can be [resumed](RunFolder).

mod adamw;
mod cluster;
mod config;
mod evaluate;
mod events;
mod fit;
mod folder;
mod gradients;
mod memory;
mod metrics;
mod model;
mod options;
mod pins;
mod progress;
mod schedule;
mod step;
mod trainer;

pub use cluster::Cluster;
pub use config::TrainConfig;
pub use events::{Evaluation, Event, Step, Summary};
pub use folder::RunFolder;
pub use memory::Memory;
pub use metrics::Metrics;
pub use model::{Loss, Model};
pub use options::FitOptions;
pub use schedule::Schedule;
pub use trainer::Trainer;
