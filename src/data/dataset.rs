//! A language model's data, from a file or from memory, and tokenizing it.

use std::collections::BTreeMap;
use std::path::Path;

use rayon::prelude::*;

use super::encode::{Encoded, Encoder};
use super::files::{DataFile, Remarks};
use super::forms::Record;
use super::{Example, Examples, ReadOptions, document};
use crate::Tokenizer;
use crate::error::{Result, ensure};
use crate::prompt::{Oddity, Wording};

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
        let file = DataFile::find(path.as_ref(), &options.hub)?;
        Ok(Self { source: Source::File(file), options })
    }

    /// Texts that are learned whole.
    pub fn from_texts(texts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::in_memory(texts.into_iter().map(|text| Record::Text(text.into())))
    }

    /// Prompts with their completions. The two are joined exactly as given; chats and prompt
    /// templates need [a file](Self::from_file_with).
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
    pub fn tokenize(&self, tokenizer: &Tokenizer) -> Result<Examples> {
        let max_length = tokenizer.max_length();
        ensure!(
            max_length >= 2,
            Config,
            "the maximum length must be at least 2 tokens, not {max_length}"
        );
        match &self.source {
            Source::File(file) if file.is_plain() => {
                self.document(file, tokenizer).map_err(|fault| fault.at(&file.name))
            }
            Source::File(file) => self.table(file, tokenizer).map_err(|fault| fault.at(&file.name)),
            Source::Memory(records) => {
                let is_paired = matches!(records.first(), Some(Record::Pair { .. }));
                let encoder =
                    Encoder::new(tokenizer, &self.options, is_paired.then_some(Wording::AsGiven))?;
                let mut tally = Tally::new(
                    max_length,
                    if is_paired { "prompt and completion" } else { "text" },
                );
                for chunk in records.chunks(2048) {
                    let encoded = chunk.par_iter().map(|record| Ok((0, encoder.encode(record)?)));
                    tally.add(encoded.collect::<Result<_>>()?);
                }
                tally.finish(encoder, Remarks::default())
            }
        }
    }

    fn table(&self, file: &DataFile, tokenizer: &Tokenizer) -> Result<Examples> {
        let table = file.table(&self.options, self.options.skip_bad_rows)?;
        let encoder = Encoder::new(tokenizer, &self.options, table.form.wording())?;
        let mut tally = Tally::new(tokenizer.max_length(), &table.form.to_string());
        let remarks = table.read(
            |row, form, line| {
                form.check(row, &self.options)?;
                Ok((line, encoder.encode(&form.read(row)?)?))
            },
            |chunk| tally.add(chunk),
        )?;
        tally.finish(encoder, remarks)
    }

    fn document(&self, file: &DataFile, tokenizer: &Tokenizer) -> Result<Examples> {
        let ReadOptions { text, messages, .. } = &self.options;
        ensure!(
            text.is_none() && messages.is_none() && !self.options.names_a_pair(),
            Data,
            "plain text has no columns to choose from; a table's name should end in .csv or .tsv"
        );
        let mut remarks = Remarks::default();
        let text = file.text(&mut remarks)?;
        remarks.warnings.extend(document::other_format(&text)?);
        let windows = document::windows(&text, tokenizer)?;
        ensure!(
            !windows.is_empty(),
            Data,
            "there is nothing to learn from: it is empty, or one token long"
        );
        Ok(Examples { remarks, ..Examples::new(windows, "running text".into()) })
    }
}

/// Collects examples, and counts what happened to them.
struct Tally {
    result: Examples,
    max_length: usize,
    lost_to_the_cut: bool,
    all_are_mute: bool,
    /// How many rows have each, and the line of the first.
    oddities: BTreeMap<Oddity, (usize, usize)>,
}

impl Tally {
    fn new(max_length: usize, form: &str) -> Self {
        let result = Examples::new(Vec::new(), form.into());
        Self {
            result,
            max_length,
            lost_to_the_cut: false,
            all_are_mute: true,
            oddities: BTreeMap::new(),
        }
    }

    fn add(&mut self, chunk: Vec<(usize, Encoded)>) {
        let mut kept = Vec::with_capacity(chunk.len());
        for (line, Encoded { example, is_mute, oddities }) in chunk {
            let too_long = example.ids().len() > self.max_length;
            let example = example.cut(self.max_length, line);
            if example.is_supervised() {
                self.result.truncated += usize::from(too_long);
                self.all_are_mute &= is_mute;
                kept.push(example);
            } else {
                self.result.dropped += 1;
                self.lost_to_the_cut |= too_long;
            }
            oddities
                .into_iter()
                .for_each(|oddity| self.oddities.entry(oddity).or_insert((0, line)).0 += 1);
        }
        self.result.examples.extend(Example::packed(kept));
    }

    fn finish(self, encoder: Encoder<'_>, mut remarks: Remarks) -> Result<Examples> {
        let Self { mut result, max_length, .. } = self;
        let reason = if self.lost_to_the_cut {
            format!("within the maximum length of {max_length}")
        } else {
            "(the text is empty, the assistant never speaks, or all labels after the first are -100)".into()
        };
        ensure!(
            !result.is_empty(),
            Data,
            "there is nothing to learn from: no example has a supervised token {reason}"
        );
        ensure!(
            !self.all_are_mute,
            Data,
            "there is nothing to learn from: every completion is empty"
        );
        for (oddity, (rows, line)) in self.oddities {
            remarks.warnings.push(match (rows, line) {
                (_, 0) => format!("{oddity} ({rows} of the examples)"),
                (1, _) => format!("{oddity} (line {line})"),
                _ => format!("{oddity} ({rows} rows, the first at line {line})"),
            });
        }
        result.format = encoder.format();
        if result.format.as_ref().is_some_and(|format| format.chat.is_some()) {
            result.form += ", through the chat template";
        }
        Ok(Examples { remarks, ..result })
    }
}
