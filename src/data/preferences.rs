//! Rows with a better and a worse reply to one prompt.

use serde_json::Value;

use super::encode::{Encoded, Encoder};
use super::files::{DataFile, Row, Schema, listed};
use super::forms::{Form, MESSAGES, Record};
use super::messages::{self, Source};
use super::names::is_among;
use super::prompts::Unanswered;
use super::tally::Tally;
use super::{Example, Examples, ReadOptions};
use crate::Tokenizer;
use crate::error::{Result, ensure, error};
use crate::prompt::Wording;

const SIDES: [[&str; 2]; 3] = [
    ["chosen", "rejected"],
    ["chosen_response", "rejected_response"],
    ["response_j", "response_k"],
];

/// Two replies to one prompt, each as an example that learns only the reply.
#[derive(Clone, Debug, PartialEq)]
pub struct Preference(pub(crate) [Example; 2]);

impl Preference {
    /// See [`Example::completion`].
    pub fn new(chosen: Example, rejected: Example) -> Self {
        Self([chosen, rejected])
    }

    /// The prompt with the better reply.
    pub fn chosen(&self) -> &Example {
        &self.0[0]
    }

    /// The prompt with the worse reply.
    pub fn rejected(&self) -> &Example {
        &self.0[1]
    }
}

/// The columns of the two replies, if the file has any.
pub(super) fn sides(options: &ReadOptions, names: &[&str]) -> Option<[&'static str; 2]> {
    SIDES.into_iter().find(|sides| sides.iter().all(|side| options.sees(side, names)))
}

struct Paired<'a>(&'a ReadOptions);

struct PairForm {
    sides: [&'static str; 2],
    /// Without one, the prompt is what both sides begin with.
    prompt: Option<Form>,
}

impl Schema for Paired<'_> {
    type Form = PairForm;

    fn form(&self, names: &[&str]) -> Result<PairForm> {
        let Self(options) = self;
        let sides = sides(options, names).ok_or_else(|| {
            error!(Data, "the columns are {}; expected `chosen` and `rejected`", listed(names))
        })?;
        // Beside a prompt, UltraFeedback has the chosen conversation again as `messages`.
        let is_beside = |name: &str| is_among(name, &MESSAGES) && options.sees("prompt", names);
        let is_other = |name: &str| is_among(name, &["text", "input_ids"]) || is_beside(name);
        let names = names.iter().copied().filter(|name| options.names_columns() || !is_other(name));
        let prompt = match Unanswered(options).lenient_form(&Vec::from_iter(names)) {
            Ok(Form::Messages(name)) => Some(Form::Pair(name.clone(), name)),
            Err(fault) if options.names_columns() => return Err(fault),
            form => form.ok(),
        };
        Ok(PairForm { sides, prompt })
    }
}

impl PairForm {
    /// That of the rows with one side's reply.
    fn of_side(&self, side: &'static str) -> Form {
        match self.prompt.clone() {
            Some(Form::Pair(prompt, _)) => Form::Pair(prompt, side.into()),
            Some(Form::Template(template, _)) => Form::Template(template, side.into()),
            Some(Form::Alpaca { input, .. }) => Form::Alpaca { input, output: side },
            _ => Form::Messages(side.into()),
        }
    }

    fn read(&self, row: &Row<'_>, options: &ReadOptions, wraps: bool) -> Result<[Record; 2]> {
        let mut records = row.twice(self.sides, |side| {
            let form = self.of_side(side);
            let record = match (&form, messages::start_with_a_reply(row, side)?) {
                (Form::Pair(prompt, _), Some(is_reply)) => chat(row, prompt, side, is_reply)?,
                (Form::Messages(_), None) => {
                    ensure!(
                        options.chat != Some(true),
                        Config,
                        "to make a chat of two texts, their prompt needs a column of its own"
                    );
                    Record::Pair { prompt: String::new(), completion: row.text(side)? }
                }
                _ => form.cells(row, options, wraps)?,
            };
            form.checked(row, options, record)
        })?;
        let [chosen, rejected] = self.sides;
        match &mut records {
            [Record::Chat(one), Record::Chat(other)] => {
                let both = one.messages.iter().zip(&other.messages);
                let shared = both.take_while(|(one, other)| one == other).count();
                for chat in [one, other] {
                    ensure!(
                        shared > 0
                            && chat.messages.get(shared).is_none_or(|it| it["role"] == "assistant"),
                        Data,
                        "`{chosen}` and `{rejected}` are no replies to one prompt: they differ before a reply, or have nothing before it"
                    );
                    chat.learned.retain(|&index| index >= shared);
                }
            }
            [
                Record::Pair { prompt, completion },
                Record::Pair { prompt: same, completion: other },
            ] => {
                if self.prompt.is_none() {
                    let len = shared_start(completion, other);
                    check_holds_prompt(row, &completion[..len], self.sides)?;
                    *prompt = completion.drain(..len).collect();
                    *same = other.drain(..len).collect();
                }
            }
            [Record::Excluded(_), _] => {}
            _ => {
                return Err(error!(
                    Data,
                    "`{chosen}` and `{rejected}` must both be texts, or both messages"
                ));
            }
        }
        Ok(records)
    }
}

/// A side's messages after the prompt. Those that do not start with a reply hold the prompt too.
fn chat(row: &Row<'_>, prompt: &str, side: &str, is_reply: bool) -> Result<Record> {
    let read = |prompt| messages::read(row, prompt, Source::Column(side)).map(Record::Chat);
    if messages::are_in(row, prompt) {
        let record =
            read((is_reply || !is_among(prompt, &MESSAGES)).then_some(Source::Column(prompt)))?;
        let repeats = |two: &[Value]| two[0] == two[1] && two[0]["role"] == "user";
        ensure!(
            is_reply
                || !matches!(&record, Record::Chat(chat) if chat.messages.windows(2).any(repeats)),
            Data,
            "`{side}` repeats only a part of `{prompt}`; give it the whole conversation, or the reply alone"
        );
        return Ok(record);
    }
    let text = row.text(prompt)?;
    if is_reply {
        return read(Some(Source::Text("user", text)));
    }
    let record = read(None)?;
    ensure!(
        record.words(true).contains(text.trim()),
        Data,
        "`{side}` is a conversation of its own, which lacks `{prompt}`; to learn from it alone, give `.ignore_columns([\"{prompt}\"])`"
    );
    Ok(record)
}

/// Refuses two texts whose shared `start` is unlikely to be their prompt.
fn check_holds_prompt(row: &Row<'_>, start: &str, [chosen, rejected]: [&str; 2]) -> Result<()> {
    let is_longer = |cell: &Value| cell.as_str().is_some_and(|text| text.len() > start.len());
    if let Some((name, _)) = row.unread().find(|(_, cell)| is_longer(cell)) {
        return Err(error!(
            Config,
            "there is no `prompt`, and `{chosen}` and `{rejected}` begin with less in common than `{name}` has; name the prompt (`.prompt_column(..)`), or train without that column (`.ignore_columns([\"{name}\"])`)"
        ));
    }
    ensure!(
        !start.is_empty(),
        Data,
        "there is no `prompt`, and `{chosen}` and `{rejected}` do not begin with one"
    );
    Ok(())
}

/// The bytes that both texts begin with. As in TRL, a space before their difference is not among them.
fn shared_start(one: &str, other: &str) -> usize {
    let same = one.chars().zip(other.chars()).take_while(|(one, other)| one == other);
    let start = &one[..same.map(|(c, _)| c.len_utf8()).sum()];
    start.strip_suffix(' ').unwrap_or(start).len()
}

fn encode(encoder: &Encoder<'_>, records: &[Record; 2]) -> Result<Encoded> {
    let (mut chosen, rejected) =
        (encoder.encode_to_the_end(&records[0])?, encoder.encode_to_the_end(&records[1])?);
    ensure!(
        chosen.examples.len().max(rejected.examples.len()) < 2,
        Data,
        "the chat template cannot show all the replies of one side in one text; let the sides differ only in their last reply"
    );
    chosen.examples.extend(rejected.examples);
    if let (Record::Pair { .. }, [one, other]) = (&records[0], &mut chosen.examples[..]) {
        // A token may span the seam on one side only. Both replies begin where the first does.
        let start = one.prompt().len().min(other.prompt().len());
        for side in [one, other] {
            *side = Example::learning(side.ids().into(), |at| at >= start);
        }
    }
    Ok(Encoded {
        is_a_pair: true,
        is_mute: chosen.is_mute && rejected.is_mute,
        has_empty_reply: chosen.has_empty_reply || rejected.has_empty_reply,
        ..chosen
    })
}

pub(super) fn read(
    file: &DataFile,
    options: &ReadOptions,
    tokenizer: &Tokenizer,
) -> Result<Examples<Preference>> {
    let options = &options.clone().refuse_other_tasks(false);
    let table = file.table(&Paired(options), options)?;
    let [chosen, rejected] = table.form.sides;
    let (mut encoder, mut form) =
        (Encoder::new(tokenizer, options, Some(Wording::AsGiven)), String::new());
    if let Some(own) = &table.form.prompt {
        let first = table.peek(|row| own.prompt(row)).flatten();
        encoder = Encoder::new(tokenizer, options, own.wording()).choose(first.as_deref())?;
        form = format!("{}, ", own.prompt_name());
    }
    let (form, mut tally) =
        (format!("preferences ({form}`{chosen}`, `{rejected}`)"), Tally::new(tokenizer));
    let remarks = table.read(
        |row, form| encode(&encoder, &form.read(row, options, encoder.wraps)?),
        |chunk| _ = tally.add(chunk),
    )?;
    let pairs = |all: Vec<Example>| all.as_chunks().0.iter().cloned().map(Preference).collect();
    let examples = tally.finish(form, &encoder, remarks, options.skip_bad_rows)?;
    Ok(examples.remade(pairs, |pair: &Preference| pair.chosen().prompt()))
}
