//! The flags that say how a data file is read.

use std::path::{Path, PathBuf};

use candle_tune::data::{Columns, Examples};
use candle_tune::{Checkpoint, Result, Tokenizer};

use crate::args::with;
use crate::console::{Console, counted};

#[derive(clap::Args)]
#[command(next_help_heading = "Data")]
pub struct DataArgs {
    /// A .jsonl, .csv or .tsv file with `text`, or `prompt` and `completion`, or `input_ids`; or a .txt file. To classify: `text` and `label`
    #[arg(long, value_name = "FILE")]
    pub data: PathBuf,
    #[command(flatten)]
    pub columns: ColumnArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Data")]
#[group(requires = "data")]
pub struct ColumnArgs {
    /// The column of texts to learn whole, or to classify
    #[arg(long, value_name = "NAME")]
    text_column: Option<String>,
    /// The column of prompts, which are read but not learned
    #[arg(long, value_name = "NAME")]
    prompt_column: Option<String>,
    /// The column of completions, which follow their prompts with nothing in between
    #[arg(long, value_name = "NAME")]
    completion_column: Option<String>,
    /// For a classifier, the column of each pair's second text
    #[arg(long, value_name = "NAME")]
    text_pair_column: Option<String>,
    /// For a classifier, the column of labels
    #[arg(long, value_name = "NAME")]
    label_column: Option<String>,
    /// Keep this many tokens of an example [default: 1024, or the model's context if less]
    #[arg(long, value_name = "TOKENS")]
    max_length: Option<usize>,
}

impl ColumnArgs {
    pub fn reader(&self, checkpoint: &Checkpoint, tokenizer: Tokenizer) -> Result<Reader> {
        let columns = with(Columns::new(), self.text_column.as_ref(), Columns::text);
        let columns = with(columns, self.prompt_column.as_ref(), Columns::prompt);
        let columns = with(columns, self.text_pair_column.as_ref(), Columns::text_pair);
        let columns = with(columns, self.label_column.as_ref(), Columns::label);
        Ok(Reader {
            columns: with(columns, self.completion_column.as_ref(), Columns::completion),
            tokenizer: with(tokenizer, self.max_length, Tokenizer::max_length),
            context: checkpoint.context_length()?,
        })
    }
}

#[derive(Clone)]
pub struct Reader {
    pub columns: Columns,
    pub tokenizer: Tokenizer,
    pub context: Option<usize>,
}

impl Reader {
    /// Says what came of reading a file.
    pub fn announce<E>(
        &self,
        path: &Path,
        examples: &Examples<E>,
        len: fn(&E) -> usize,
        detail: &str,
        console: &Console,
    ) {
        let (path, lengths) = (path.display(), examples.iter().map(len));
        let tokens: usize = lengths.clone().sum();
        console.note(format_args!(
            "{path}: {}, {tokens} tokens{detail}",
            counted(examples.len(), "example")
        ));

        let too_long =
            lengths.filter(|&len| self.context.is_some_and(|context| len > context)).count();
        let warnings = [
            (examples.truncated(), "example", "cut to --max-length"),
            (
                examples.dropped(),
                "row",
                "dropped as empty or without a supervised token within --max-length",
            ),
            (too_long, "example", "longer than the context in the model's config"),
        ];
        for (count, noun, what) in warnings.into_iter().filter(|&(count, ..)| count > 0) {
            console.warn(format_args!("{path}: {} {what}", counted(count, noun)));
        }
    }
}
