//! How good a model's answers are, against the replies in the data.
//!
//! ```
//! use candle_tune::score::{self, Metric};
//!
//! let scores = score::texts(&[(r#"{"a": 1}"#, r#"{"a":1}"#), (r#"{"a": 2}"#, "{")]);
//! let equal = scores.iter().find(|score| score.metric == Metric::EqualJson).unwrap();
//! assert_eq!(equal.estimate.value, 0.5);
//! ```

mod answers;
mod breakdown;
mod comparison;
pub(crate) mod correlation;
mod estimate;
mod grade;
pub(crate) mod json;
mod metric;
pub(crate) mod number;
mod overlap;
mod replies;

pub use answers::{Answer, Answers};
pub(crate) use breakdown::Decision;
pub use breakdown::{Bin, Breakdown, ClassScore, Confusion, Threshold};
pub use comparison::{Comparison, Entry};
pub use estimate::{Estimate, Score};
pub use grade::texts;
pub use metric::Metric;
pub(crate) use replies::Replies;
