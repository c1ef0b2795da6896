//! The flags that say which data files are read, and how.

use std::path::PathBuf;

use candle_tune::data::ReadOptions;
use candle_tune::prompt::{ChatTemplate, PromptFormat};
use candle_tune::{Checkpoint, Result, Tokenizer};

use crate::args::{hub_options, name, usage, with};
use crate::console::Console;
use crate::data::{Reader, Split};

#[derive(clap::Args)]
#[command(next_help_heading = "Data")]
pub struct DataArgs {
    /// JSON, JSON Lines, CSV, TSV, Parquet or text files, perhaps in gzip, or hf://datasets/OWNER/NAME/FILE. Their columns decide their form
    #[arg(long, value_name = "FILE", required = true, num_args = 1..)]
    pub data: Vec<PathBuf>,
    #[command(flatten)]
    pub columns: ColumnArgs,
}

/// How the files become the training data.
#[derive(clap::Args)]
#[command(next_help_heading = "Data")]
pub struct MixArgs {
    /// Each file's share of the examples; small files repeat [default: every example once]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    pub weights: Vec<f64>,
    /// Hold out this share or this number of the examples to evaluate on, chosen by --seed
    #[arg(long, value_name = "SHARE|N", value_parser = split)]
    pub eval_split: Option<Split>,
}

fn split(text: &str) -> Result<Split, &'static str> {
    match (text.parse(), text.parse::<f64>()) {
        (Ok(count), _) if count > 0 => Ok(Split::Count(count)),
        (_, Ok(share)) if share > 0.0 && share < 1.0 => Ok(Split::Share(share)),
        _ => Err("expected a share such as 0.1, or a number of examples"),
    }
}

#[derive(clap::Args, Default)]
pub struct ColumnArgs {
    #[command(flatten)]
    pub text: TextArgs,
    #[command(flatten)]
    pub prompts: PromptArgs,
    #[command(flatten)]
    pub classes: ClassArgs,
}

// These apply to all data.
#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Data")]
#[group(requires = "data")]
pub struct TextArgs {
    /// The column of texts to learn whole, or to classify
    #[arg(long, value_name = "NAME")]
    text_column: Option<String>,
    /// Columns, or keys of messages, to read as if they were not there
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = name)]
    ignore_columns: Vec<String>,
    /// The encoding of text files, such as windows-1250 or shift_jis [default: UTF-8, or what a byte order mark says]
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// Cut every example to this many tokens [default: cut no chat or completion; 1024 for a window of text or a text to classify]
    #[arg(long, value_name = "TOKENS")]
    max_length: Option<usize>,
    /// Leave out and count the rows that cannot be read, rather than stop at the first
    #[arg(long)]
    skip_bad_rows: bool,
}

// For a language model.
#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Data")]
#[group(requires = "data")]
pub struct PromptArgs {
    /// The column of prompts, which are read but not learned
    #[arg(long, value_name = "NAME")]
    prompt_column: Option<String>,
    /// Make each prompt from columns instead, as in "Q: {question}\n"
    #[arg(long, value_name = "TEXT", value_parser = unescaped, allow_hyphen_values = true)]
    prompt_template: Option<String>,
    /// The column of completions, which follow their prompts with nothing in between
    #[arg(long, value_name = "NAME")]
    completion_column: Option<String>,
    /// The column of conversations, in OpenAI's or ShareGPT's form
    #[arg(long, value_name = "NAME")]
    messages_column: Option<String>,
    /// Make each prompt a user's message, and its completion the reply [default: for a chat model, and for Alpaca's rows]
    #[arg(long)]
    chat: bool,
    /// Use no chat template: join each prompt and its completion as given
    #[arg(long, conflicts_with_all = ["chat", "chat_template"])]
    no_chat: bool,
    /// A chat template in place of the model's; it implies --chat
    #[arg(long, value_name = "FILE|chatml|plain")]
    chat_template: Option<PathBuf>,
    /// The day for a chat template that prints the date [default: today]
    #[arg(long, value_name = "YYYY-MM-DD")]
    template_date: Option<String>,
}

// For a classifier.
#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Data")]
#[group(requires = "data")]
pub struct ClassArgs {
    /// For a classifier, the column of each pair's second text
    #[arg(long, value_name = "NAME")]
    text_pair_column: Option<String>,
    /// For a classifier, the column of labels
    #[arg(long, value_name = "NAME")]
    label_column: Option<String>,
}

/// Shells pass `\n` on as two characters. Other backslashes stay.
fn unescaped(text: &str) -> Result<String, std::convert::Infallible> {
    let parts: Vec<_> =
        text.split("\\\\").map(|part| part.replace("\\n", "\n").replace("\\t", "\t")).collect();
    Ok(parts.join("\\"))
}

pub fn chat_template(name: &std::path::Path) -> Result<ChatTemplate> {
    match name.to_str() {
        Some("chatml") => Ok(ChatTemplate::chatml()),
        Some("plain") => Ok(ChatTemplate::plain()),
        _ if name.exists() => ChatTemplate::from_file(name),
        _ => Err(usage(format!(
            "there is no chat template {}; give a Jinja file, `chatml` or `plain`",
            name.display()
        ))),
    }
}

impl ColumnArgs {
    /// `earlier` is the adapter's format, and `date` the day of a run that is resumed.
    pub fn reader(
        &self,
        checkpoint: &Checkpoint,
        tokenizer: Tokenizer,
        earlier: Option<&PromptFormat>,
        date: Option<&str>,
        console: &Console,
    ) -> Result<Reader> {
        let Self { text, prompts, classes } = self;
        let mut template = prompts.chat_template.as_deref().map(chat_template).transpose()?;
        if let Some(date) = prompts.template_date.as_deref().or(date) {
            template = template.or_else(|| earlier?.chat_template().cloned());
            template =
                template.map_or_else(|| ChatTemplate::of(&tokenizer), |given| Ok(Some(given)))?;
            template = template.map(|template| template.with_date(date)).transpose()?;
        }
        let usual = ReadOptions::new().skip_bad_rows(text.skip_bad_rows).hub(hub_options(console));
        let usual = with(
            usual.ignore_columns(&text.ignore_columns),
            text.encoding.as_ref(),
            ReadOptions::encoding,
        );
        let usual = with(usual, template, ReadOptions::chat_template);
        let chat = prompts.chat || prompts.chat_template.is_some();

        let mut options = with(usual.clone(), earlier.cloned(), ReadOptions::prompt_format);
        options = with(options, (chat || prompts.no_chat).then_some(chat), ReadOptions::chat);
        options = with(options, text.text_column.as_ref(), ReadOptions::text_column);
        options = with(options, prompts.prompt_column.as_ref(), ReadOptions::prompt_column);
        options = with(options, prompts.prompt_template.as_ref(), ReadOptions::prompt_template);
        options = with(options, prompts.completion_column.as_ref(), ReadOptions::completion_column);
        options = with(options, prompts.messages_column.as_ref(), ReadOptions::messages_column);
        options = with(options, classes.text_pair_column.as_ref(), ReadOptions::text_pair_column);
        Ok(Reader {
            options: with(options, classes.label_column.as_ref(), ReadOptions::label_column),
            usual,
            earlier: earlier.cloned(),
            may_reword: chat
                || prompts.no_chat
                || [
                    &prompts.prompt_column,
                    &prompts.prompt_template,
                    &prompts.messages_column,
                    &prompts.template_date,
                ]
                .iter()
                .any(|flag| flag.is_some()),
            tokenizer: with(tokenizer, text.max_length, Tokenizer::with_max_length),
            splits_copies: false,
            context: checkpoint.context_length()?,
        })
    }
}
