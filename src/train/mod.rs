//! One trainer for every model: AdamW, schedules, accumulation, evaluation and events.

mod adamw;
mod config;
mod evaluate;
mod fit;
mod model;
mod schedule;
mod step;

pub use config::TrainConfig;
pub use evaluate::Evaluation;
pub use fit::{Event, Summary};
pub use model::{Loss, Model};
pub use schedule::Schedule;
pub use step::{Step, Trainer};
