//! A language model's data, from a file or from memory, and tokenizing it.

use std::path::Path;

use rayon::prelude::*;
use serde::Serialize;

use super::encode::Encoder;
use super::examples::row_key;
use super::files::{DataFile, Remarks};
use super::forms::Record;
use super::tally::Tally;
use super::{Examples, Feedback, Preference, Problem, ReadOptions};
use super::{document, feedback, preferences, problems};
use crate::Tokenizer;
use crate::error::{Result, ensure, error};
use crate::prompt::Wording;

/// Texts, conversations or token ids for a language model to learn from. A classifier takes
/// [`Texts`](super::Texts).
#[derive(Clone, Debug)]
pub struct Dataset {
    source: Source,
    options: ReadOptions,
}

#[derive(Clone, Debug)]
enum Source {
    File(DataFile),
    Memory(Vec<Record>),
}

impl Dataset {
    /// A JSON, CSV, Parquet or text file, perhaps in gzip, or one on the hub as
    /// `hf://datasets/OWNER/NAME/FILE`. Its columns decide its form: `messages`, `conversations`,
    /// `prompt` and `completion`, Alpaca's `instruction` and `output`, `text`, or `input_ids`.
    ///
    /// Its rows are read by [`tokenize`](Self::tokenize), and are never all in memory as text.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_file_with(path, ReadOptions::new())
    }

    /// Like [`from_file`](Self::from_file), for other columns or another prompt format.
    pub fn from_file_with(path: impl AsRef<Path>, options: ReadOptions) -> Result<Self> {
        options.validate()?;
        let file = DataFile::find(path.as_ref(), &options)?;
        Ok(Self { options: options.for_file(&file), source: Source::File(file) })
    }

    /// Rows in memory, in any form that a line of JSON could have. Each must serialize as an object.
    ///
    /// ```
    /// use candle_tune::data::{Dataset, ReadOptions};
    /// use serde_json::json;
    ///
    /// let chat = json!({ "messages": [
    ///     { "role": "user", "content": "Two teas, please." },
    ///     { "role": "assistant", "content": "Coming up." },
    /// ] });
    /// let data = Dataset::from_rows([chat], ReadOptions::new())?;
    /// # Ok::<(), candle_tune::Error>(())
    /// ```
    pub fn from_rows(
        rows: impl IntoIterator<Item = impl Serialize>,
        options: ReadOptions,
    ) -> Result<Self> {
        options.validate()?;
        let json = |(number, row)| {
            serde_json::to_string(&row)
                .map_err(|cause| error!(Data, "row {number} is no JSON: {cause}"))
        };
        let rows = (1_usize..).zip(rows).map(json).collect::<Result<_>>()?;
        Ok(Self { source: Source::File(DataFile::in_memory(rows)), options })
    }

    /// Texts that are learned whole.
    pub fn from_texts(texts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::in_memory(texts.into_iter().map(|text| Record::Text(text.into())))
    }

    /// Prompts with their completions. The two are joined exactly as given; chats and prompt
    /// templates need [rows](Self::from_rows).
    pub fn from_pairs(
        pairs: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        Self::in_memory(pairs.into_iter().map(|(prompt, completion)| Record::Pair {
            prompt: prompt.into(),
            completion: completion.into(),
        }))
    }

    fn in_memory(records: impl Iterator<Item = Record>) -> Self {
        Self { source: Source::Memory(records.collect()), options: ReadOptions::new() }
    }

    /// Tokenizes on all cores. It is an error if no supervised token remains.
    ///
    /// Nothing is cut unless the tokenizer has a [maximum length](Tokenizer::with_max_length). A long
    /// text becomes several examples. A few other rows that exceed the model's context are left
    /// out, and more are an error.
    pub fn tokenize(&self, tokenizer: &Tokenizer) -> Result<Examples> {
        self.options.check_has_no_labels().and_then(|()| check_length(tokenizer))?;
        match &self.source {
            Source::File(file) if file.is_plain() => {
                self.document(file, tokenizer).map_err(|fault| fault.at(&file.name))
            }
            Source::File(file) => self.table(file, tokenizer).map_err(|fault| fault.at(&file.name)),
            Source::Memory(records) => {
                let is_paired = matches!(records.first(), Some(Record::Pair { .. }));
                let encoder =
                    Encoder::new(tokenizer, &self.options, is_paired.then_some(Wording::AsGiven));
                let mut tally = Tally::new(tokenizer);
                for chunk in records.chunks(2048) {
                    let encoded = chunk.par_iter().map(|record| Ok((0, encoder.encode(record)?)));
                    tally.add(encoded.collect::<Result<_>>()?);
                }
                let form = if is_paired { "prompt and completion" } else { "text" };
                tally.finish(form.into(), &encoder, Remarks::default(), false)
            }
        }
    }

    /// For [DPO](crate::objective::Dpo): rows with a `chosen` and a `rejected` reply, as texts or as
    /// messages. They follow a prompt in any usual form, or else the beginning that both share. A
    /// row whose replies are the same is left out.
    pub fn preferences(&self, tokenizer: &Tokenizer) -> Result<Examples<Preference>> {
        self.options.check_has_no_labels()?;
        self.rows(tokenizer, preferences::read)
    }

    /// For [KTO](crate::objective::Kto): a prompt and its completion in any usual form, with a `label`
    /// that is true or false. A row of [`preferences`](Self::preferences) gives one of each.
    pub fn feedback(&self, tokenizer: &Tokenizer) -> Result<Examples<Feedback>> {
        self.rows(tokenizer, feedback::read)
    }

    /// For [GRPO](crate::objective::Grpo): prompts in any usual form, with any other columns for
    /// the rewards. A prompt is never cut; one that leaves no room for a completion is left out.
    pub fn problems(&self, tokenizer: &Tokenizer) -> Result<Examples<Problem>> {
        self.options.check_has_no_labels()?;
        self.rows(tokenizer, problems::read)
    }

    fn rows<E>(
        &self,
        tokenizer: &Tokenizer,
        read: fn(&DataFile, &ReadOptions, &Tokenizer) -> Result<Examples<E>>,
    ) -> Result<Examples<E>> {
        check_length(tokenizer)?;
        let Source::File(file) = &self.source else {
            return Err(error!(Data, "this needs a file, or `Dataset::from_rows`"));
        };
        read(file, &self.options, tokenizer).map_err(|fault| fault.at(&file.name))
    }

    fn table(&self, file: &DataFile, tokenizer: &Tokenizer) -> Result<Examples> {
        let options = &self.options;
        let table = file.table(options, options)?;
        let prompt = table.peek(|row| table.form.prompt(row)).flatten();
        let encoder =
            Encoder::new(tokenizer, options, table.form.wording()).choose(prompt.as_deref())?;
        let (form, mut tally) = (table.form.to_string(), Tally::new(tokenizer));
        let remarks = table.read(
            |row, form| encoder.encode(&form.read(row, options, encoder.wraps)?),
            |chunk| _ = tally.add(chunk),
        )?;
        tally.finish(form, &encoder, remarks, options.skip_bad_rows)
    }

    fn document(&self, file: &DataFile, tokenizer: &Tokenizer) -> Result<Examples> {
        ensure!(
            !self.options.names_columns(),
            Data,
            "plain text has no columns to choose from; a table's name should end in .csv or .tsv"
        );
        let text = file.text()?;
        if !file.is_prose() {
            document::check_is_prose(&text)?;
        }
        let windows = document::windows(text.stream()?, None, tokenizer)?;
        ensure!(
            !windows.is_empty(),
            Data,
            "there is nothing to learn from: it is empty, or one token long"
        );
        let keys = windows.iter().map(|window| row_key([window.ids()])).collect();
        Ok(Examples::new(windows, keys, "running text".into()))
    }
}

fn check_length(tokenizer: &Tokenizer) -> Result<()> {
    let length = tokenizer.max_length();
    ensure!(length >= 2, Config, "the maximum length must be at least 2 tokens, not {length}");
    Ok(())
}
