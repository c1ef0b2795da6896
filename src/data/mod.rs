//! Users' files, as examples of token ids.
//!
//! ```no_run
//! # use candle_tune::{Checkpoint, data::{Columns, Dataset}};
//! let tokenizer = Checkpoint::open("openai-community/gpt2")?.tokenizer()?.max_length(256);
//! let columns = Columns::new().prompt("question").completion("answer");
//! let examples = Dataset::from_file_with("train.csv", &columns)?.tokenize(&tokenizer)?;
//! println!("{} examples, {} of them cut", examples.len(), examples.truncated());
//! # Ok::<(), candle_tune::Error>(())
//! ```

mod columns;
mod csv;
mod example;
mod jsonl;
mod labels;
mod row;
mod table;
mod text_columns;
mod texts;
mod tokenize;

use std::path::Path;

pub use columns::Columns;
pub use example::Example;
pub use labels::Labels;
pub use texts::{TextExample, Texts};
pub use tokenize::Examples;

use crate::error::Result;

/// Texts or token ids for a language model to learn from. A classifier takes [`Texts`].
#[derive(Clone, Debug)]
pub struct Dataset {
    name: String,
    /// Each record with its line in the file, or 0.
    records: Vec<(usize, Record)>,
}

#[derive(Clone, Debug, PartialEq)]
enum Record {
    /// All of it is learned, and then an end-of-text token.
    Text(String),
    /// The completion is learned, and then an end-of-text token.
    Pair { prompt: String, completion: String },
    /// Used as given.
    Tokens(Example),
    /// Running text, to be cut into windows.
    Document(String),
}

impl Dataset {
    /// Reads a `.jsonl`, `.csv` or `.tsv` file with the column `text`, or `prompt` and `completion`, or
    /// `input_ids` and optionally `labels`; or a `.txt` file of running text.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_file_with(path, &Columns::new())
    }

    /// Like [`from_file`](Self::from_file), for columns with other names.
    pub fn from_file_with(path: impl AsRef<Path>, columns: &Columns) -> Result<Self> {
        let path = path.as_ref();
        columns.validate()?;
        Ok(Self { name: path.display().to_string(), records: table::read(path, &columns)?.1 })
    }

    /// Texts that are learned whole.
    pub fn from_texts(texts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::in_memory(texts.into_iter().map(|text| Record::Text(text.into())))
    }

    /// Prompts with their completions. The two are joined exactly as given.
    pub fn from_pairs(
        pairs: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        Self::in_memory(pairs.into_iter().map(|(prompt, completion)| Record::Pair {
            prompt: prompt.into(),
            completion: completion.into(),
        }))
    }

    fn in_memory(records: impl Iterator<Item = Record>) -> Self {
        Self { name: "the data set".into(), records: records.map(|record| (0, record)).collect() }
    }
}
