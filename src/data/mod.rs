//! Users' files, as examples of token ids.
//!
//! ```no_run
//! # use candle_tune::{Checkpoint, data::{Dataset, ReadOptions}};
//! let tokenizer = Checkpoint::open("openai-community/gpt2")?.tokenizer()?.with_max_length(256);
//! let options = ReadOptions::new().prompt_template("Q: {question}\n").completion_column("answer");
//! let mut examples = Dataset::from_file_with("train.csv", options)?.tokenize(&tokenizer)?;
//! let held_out = examples.hold_out(100, 0)?;
//! println!("{}: {} examples, {} cut", examples.form(), examples.len(), examples.truncated());
//! # Ok::<(), candle_tune::Error>(())
//! ```

mod columns;
mod dataset;
mod document;
mod encode;
mod example;
mod examples;
mod exclusion;
mod feedback;
mod files;
mod forms;
mod labels;
mod message;
mod messages;
mod names;
mod options;
mod preferences;
mod problem_type;
mod problems;
mod prompts;
mod remembered;
mod sentence;
mod tagged_text;
mod tagged_texts;
mod tags;
mod tally;
mod targets;
mod text_columns;
mod text_pairs;
mod texts;
mod token_ids;
mod tools;

pub use dataset::Dataset;
pub use example::Example;
pub(crate) use example::Provenance;
pub use examples::Examples;
pub use feedback::Feedback;
pub use labels::Labels;
pub(crate) use labels::number_in;
pub(crate) use options::Columns;
pub use options::ReadOptions;
pub use preferences::Preference;
pub use problem_type::ProblemType;
pub(crate) use problem_type::Target;
pub use problems::Problem;
pub use prompts::Prompts;
pub use sentence::Sentence;
pub(crate) use sentence::SentenceEncoder;
pub use tagged_text::TaggedText;
pub use tagged_texts::TaggedTexts;
pub(crate) use tags::chunks;
pub(crate) use targets::LABEL_MARKS;
pub use text_pairs::{TextPair, TextPairs};
pub use texts::{TextExample, TextRow, Texts};
pub(crate) use tools::read_tools;
