//! What [GRPO](crate::objective::Grpo) judges a model's completions by: a closure, a built-in check,
//! or a command.
//!
//! ```
//! use candle_tune::reward::Reward;
//!
//! let polite = Reward::new("polite", |completion| f64::from(completion.text.contains("please")));
//! let rewards = [Reward::final_number(), Reward::regex("^Answer: ")?.weight(0.2), polite.weight(0.1)];
//! # Ok::<(), candle_tune::Error>(())
//! ```

mod built_in;
mod command;
mod function;

pub use function::{Completion, Reward};
