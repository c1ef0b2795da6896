//! Rows with one reply that is marked as good or bad.

use std::iter::repeat_n;

use super::encode::{Encoded, Encoder};
use super::files::{DataFile, Row, Schema, brief, listed};
use super::forms::{Form, Record};
use super::prompts::Unanswered;
use super::tally::Tally;
use super::{Example, Examples, Preference, ReadOptions, columns, preferences};
use crate::Tokenizer;
use crate::error::{Result, ensure, error};

const LABELS: [&str; 2] = ["label", "kto_tag"];

/// A prompt with a reply, and whether that is a good one.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Feedback {
    /// It learns only the reply.
    pub example: Example,
    /// Whether the model should reply so.
    pub is_desirable: bool,
}

impl Feedback {
    /// See [`Example::completion`].
    pub fn new(example: Example, is_desirable: bool) -> Self {
        Self { example, is_desirable }
    }
}

struct Labelled<'a>(&'a ReadOptions);

impl Schema for Labelled<'_> {
    /// With the column of labels. Preferences have neither.
    type Form = Option<(Form, String)>;

    fn form(&self, names: &[&str]) -> Result<Self::Form> {
        let Self(options) = self;
        let usual = LABELS.into_iter().find(|name| options.sees(name, names));
        let Some(label) = options.named.label.as_deref().or(usual) else {
            return preferences::sides(options, names).map(|_| None).ok_or_else(|| {
                error!(
                    Data,
                    "the columns are {}; expected a `label` of true or false beside `prompt` and `completion`, unless you name another (`.label_column(..)`)",
                    listed(names)
                )
            });
        };
        let form = match (options.form(names), Unanswered(options).other_prompt(names)) {
            (Err(_), _) if preferences::sides(options, names).is_some() => return Ok(None),
            (Err(_), Some(prompt)) => (*options).clone().prompt_column(prompt).form(names)?,
            (form, _) => form?,
        };
        ensure!(!matches!(form, Form::Text(_)), Data, "KTO needs prompts with replies, not {form}");
        Ok(Some((form, columns::needed(label, names, options)?)))
    }
}

fn verdict(row: &Row<'_>, column: &str) -> Result<bool> {
    match &*row.text(column)?.trim().to_lowercase() {
        "true" | "1" | "1.0" | "yes" | "good" | "desirable" => Ok(true),
        "false" | "0" | "0.0" | "no" | "bad" | "undesirable" => Ok(false),
        _ => Err(error!(Data, "`{column}` is {}, not true or false", brief(row.peek(column)?))),
    }
}

pub(super) fn read(
    file: &DataFile,
    options: &ReadOptions,
    tokenizer: &Tokenizer,
) -> Result<Examples<Feedback>> {
    let options = &options.clone().refuse_other_tasks(false);
    let table = file.table(&Labelled(options), options)?;
    let Some((form, label)) = &table.form.clone() else {
        // A pair's replies are kept apart, since KTO's baseline puts each prompt with the reply before it.
        let apart = |pairs: Vec<Preference>| {
            let good = pairs.iter().map(|pair| Feedback::new(pair.chosen().clone(), true));
            good.chain(pairs.iter().map(|pair| Feedback::new(pair.rejected().clone(), false)))
                .collect()
        };
        return Ok(preferences::read(file, options, tokenizer)?.remade(apart, prompt));
    };
    let first = table.peek(|row| form.prompt(row)).flatten();
    let encoder = Encoder::new(tokenizer, options, form.wording()).choose(first.as_deref())?;
    let encode = |row: &Row<'_>, _: &_| -> Result<(Encoded, bool)> {
        let (is_desirable, mut record) =
            (verdict(row, label)?, form.read(row, options, encoder.wraps)?);
        // The label of a whole conversation is about its last turn.
        if let (Form::Messages(_), Record::Chat(chat)) = (form, &mut record) {
            let request = chat.messages.iter().rposition(|message| message["role"] == "user");
            chat.learned.retain(|&index| Some(index) > request);
        }
        Ok((encoder.encode_to_the_end(&record)?, is_desirable))
    };
    let (mut tally, mut labels) = (Tally::new(tokenizer), Vec::new());
    let remarks = table.read(encode, |chunk| {
        let rows = chunk.into_iter().map(|(line, (row, label))| ((line, row), label));
        let (rows, own): (Vec<_>, Vec<_>) = rows.unzip();
        labels.extend(
            own.into_iter().zip(tally.add(rows)).flat_map(|(it, count)| repeat_n(it, count)),
        );
    })?;
    let examples =
        tally.finish(format!("{form} with `{label}`"), &encoder, remarks, options.skip_bad_rows)?;
    let labelled = |all: Vec<_>| {
        all.into_iter().zip(labels).map(|(it, label)| Feedback::new(it, label)).collect()
    };
    Ok(examples.remade(labelled, prompt))
}

fn prompt(feedback: &Feedback) -> &[u32] {
    feedback.example.prompt()
}
