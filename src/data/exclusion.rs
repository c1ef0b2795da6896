//! The ways in which data sets say "do not learn this" of a row, a message, a part or a token.

use std::ops::Range;

use serde_json::{Map, Value};

use super::files::{Row, brief, decode, is_empty};
use super::names::normalized;
use crate::error::{Error, Result, ensure, error};

/// Under these names, false or 0 means "do not learn". They may end in `s`, or start with `is_`.
const INCLUDES: [&str; 30] = [
    "assistant_mask",
    "assistant_tokens_mask",
    "calculate_loss",
    "completion_mask",
    "compute_loss",
    "has_loss",
    "include_in_loss",
    "kto_tag",
    "label_mask",
    "labels_mask",
    "learn",
    "learnable",
    "loss",
    "loss_mask",
    "loss_scale",
    "loss_weight",
    "response_mask",
    "sample_weight",
    "step_loss_mask",
    "supervise",
    "supervised",
    "target_mask",
    "train",
    "train_mask",
    "train_on",
    "train_on_turn",
    "trainable",
    "training",
    "use_loss",
    "weight",
];
/// Under these, true or 1 means it.
const EXCLUDES: [&str; 11] = [
    "do_not_train",
    "exclude",
    "exclude_from_loss",
    "excluded",
    "ignore",
    "ignore_loss",
    "ignored",
    "masked",
    "no_loss",
    "skip",
    "skip_loss",
];
/// A name with one of these words may be a mark, but does not say which way it points.
const WORDS: [&str; 7] = ["learn", "loss", "mask", "masked", "train", "trainable", "training"];
const REJECTIONS: [&str; 6] = ["bad", "incorrect", "no", "rejected", "undesirable", "wrong"];
const NO_MARKS: [&str; 2] = ["attention_mask", "special_tokens_mask"];

/// What a key or a column means, by its name.
#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Includes,
    Excludes,
    /// KTO's verdict if it is true or false, and otherwise a class or the like.
    Label,
    /// It is one if it is true or false.
    Unclear,
    /// It chooses what is learned in some way of its own, as `train_on_what` does.
    Rule,
}

impl Mark {
    fn named(name: &str) -> Option<Self> {
        let mut words = String::new();
        for c in name.chars() {
            let is_camel_case = c.is_uppercase() && words.ends_with(char::is_lowercase);
            words.extend(is_camel_case.then_some('_').into_iter().chain([c]));
        }
        let full = normalized(&words);
        let prefixes = ["is_", "should_", "do_"];
        let name = prefixes.iter().find_map(|start| full.strip_prefix(start)).unwrap_or(&full);
        let is_in = |names: &[&str]| {
            [&full, name, name.strip_suffix('s').unwrap_or(name)]
                .iter()
                .any(|own| names.contains(own))
        };
        if is_in(&INCLUDES) {
            Some(Self::Includes)
        } else if is_in(&EXCLUDES) {
            Some(Self::Excludes)
        } else if is_in(&["label"]) {
            Some(Self::Label)
        } else if name == "mask"
            || name.ends_with("_to_train")
            || ["train_on", "train_turn", "train_last"].iter().any(|start| name.starts_with(start))
        {
            Some(Self::Rule)
        } else {
            let is_alike = name.split('_').any(|word| WORDS.contains(&word));
            (is_alike && !is_in(&NO_MARKS)).then_some(Self::Unclear)
        }
    }

    /// Whether this value allows learning. It is `None` if the value shows that this is no mark.
    fn allows(self, name: &str, value: &Value) -> Result<Option<bool>> {
        let text = value.as_str().map(|text| text.trim().to_lowercase());
        let boolean = value.as_bool().or_else(|| text.as_ref()?.parse().ok());
        let number = value.as_f64().or_else(|| text.as_ref()?.parse().ok());
        let flag = match (text.as_deref(), number) {
            (Some("yes"), _) | (_, Some(1.0)) => Some(true),
            (Some("no"), _) | (_, Some(0.0)) => Some(false),
            _ => boolean,
        };
        let is_any = |words: &[&str]| text.as_deref().is_some_and(|text| words.contains(&text));
        match (self, flag) {
            _ if is_empty(value) => Ok(None),
            (Self::Includes, Some(flag)) => Ok(Some(flag)),
            (Self::Excludes, Some(flag)) => Ok(Some(!flag)),
            (Self::Label, _) if boolean.is_some() => Ok(boolean),
            (Self::Label, _)
                if number.is_some_and(|number| number <= 0.0) || is_any(&REJECTIONS) =>
            {
                Err(unclear(name, value))
            }
            // NeMo's way to say what we do anyway.
            (Self::Rule, _) if is_any(&["user", "human"]) && name.eq_ignore_ascii_case("mask") => {
                Ok(None)
            }
            (Self::Label, _) | (Self::Unclear, None) => Ok(None),
            (Self::Unclear, Some(_)) | (Self::Rule, _) => Err(unclear(name, value)),
            _ => Err(error!(
                Config,
                "`{name}` is {}, but something is either learned or not, so it must be true, false, 1 or 0; \
                 if it means something else, say so (`.ignore_columns([\"{name}\"])`)",
                brief(value)
            )),
        }
    }
}

fn unclear(name: &str, value: &Value) -> Error {
    error!(
        Config,
        "cannot tell whether `{name}`: {} means that this is not to be learned; write `train` with true or false instead, \
         or if it means something else, say so (`.ignore_columns([\"{name}\"])`)",
        brief(value)
    )
}

/// Whether this is a mark that says not to learn.
pub(super) fn excludes(name: &str, value: &Value) -> bool {
    Mark::named(name).is_some_and(|mark| matches!(mark.allows(name, value), Ok(Some(false))))
}

/// Refuses a mark within an object such as `metadata`, which may be about something else.
fn check_within(name: &str, value: &Value) -> Result<()> {
    let is_about_it =
        ["meta", "metadata", "extra", "extra_info", "attributes"].contains(&&*normalized(name));
    let mut fields = value.as_object().filter(|_| is_about_it).into_iter().flatten();
    match fields.find(|(key, value)| excludes(key, value)) {
        Some((key, value)) => Err(unclear(name, &serde_json::json!({ key: value }))),
        None => Ok(()),
    }
}

/// The message for a file of which nothing is left.
pub(super) fn of_all_rows(column: &str) -> String {
    format!(
        "`{column}` marks every row as not to be learned; if it means something else, say so (`.ignore_columns([\"{column}\"])`)"
    )
}

/// Takes the marks out of a message, a part or a call, and returns whether it may be learned.
pub(super) fn take_marks(fields: &mut Map<String, Value>) -> Result<bool> {
    fields.iter().try_for_each(|(name, value)| check_within(name, value))?;
    let (mut is_learned, mut outcome) = (true, Ok(()));
    fields.retain(|name, value| match Mark::named(name).map(|mark| mark.allows(name, value)) {
        Some(Ok(Some(allows))) => {
            is_learned &= allows;
            false
        }
        Some(Err(fault)) => {
            outcome = Err(fault);
            false
        }
        _ => true,
    });
    outcome.map(|()| is_learned)
}

/// What a row's own columns say about learning it.
pub(super) struct RowMarks {
    /// The column that marks it as not to be learned.
    pub excluded_by: Option<String>,
    /// Columns with a value for each message, reply or token.
    pub lists: Vec<(String, Vec<bool>)>,
}

impl RowMarks {
    /// Reads the columns that are marks. In a row that `has_reply`, `label` may be a verdict on it.
    /// Beside a text, it is a class.
    pub fn read(row: &Row<'_>, has_reply: bool) -> Result<Self> {
        let mut marks = Self { excluded_by: None, lists: Vec::new() };
        for (name, cell) in row.unread() {
            check_within(name, cell)?;
            let is_wanted = |mark: &Mark| *mark != Mark::Label || has_reply;
            let Some(mark) = Mark::named(name).filter(is_wanted) else { continue };
            let mut value = cell.clone();
            decode(&mut value);
            let is_read = if let Value::Array(items) = &value {
                let allowed = items.iter().map(|item| mark.allows(name, item));
                let allowed = allowed.collect::<Result<Vec<_>>>()?;
                let is_read = allowed.iter().any(Option::is_some);
                let allowed = allowed.into_iter().map(|allows| allows.unwrap_or(true));
                marks.lists.extend(is_read.then(|| (name.into(), allowed.collect())));
                is_read
            } else {
                let allows = mark.allows(name, &value)?;
                if allows == Some(false) {
                    marks.excluded_by = Some(name.into());
                }
                allows.is_some()
            };
            if is_read || (is_empty(cell) && ![Mark::Unclear, Mark::Rule].contains(&mark)) {
                row.cell(name)?;
            }
        }
        Ok(marks)
    }

    /// For a row that has neither messages nor token ids.
    pub fn check_is_whole(&self) -> Result<()> {
        match self.lists.first() {
            Some((name, _)) => Err(error!(
                Config,
                "`{name}` is a list, but the row has no messages or `input_ids` that it could be about; \
                 if it means something else, say so (`.ignore_columns([\"{name}\"])`)"
            )),
            None => Ok(()),
        }
    }
}

/// The bytes of `text` that axolotl's `train_detail` leaves out: all but its spans with
/// `train: true`. Their offsets count characters, and include the last.
pub(super) fn outside_details(text: &str, details: &Value) -> Result<Vec<Range<usize>>> {
    let starts: Vec<_> = text.char_indices().map(|(at, _)| at).chain([text.len()]).collect();
    let mut learned = Vec::new();
    for detail in details.as_array().map_or(std::slice::from_ref(details), Vec::as_slice) {
        let [first, last] = ["begin_offset", "end_offset"].map(|key| detail[key].as_u64());
        let (Some(first), Some(last), Some(is_learned)) = (first, last, detail["train"].as_bool())
        else {
            return Err(error!(
                Data,
                "`train_detail` needs `begin_offset`, `end_offset` and `train`"
            ));
        };
        ensure!(first <= last, Data, "a span in `train_detail` ends before it begins");
        let byte = |index: u64| starts.get(index as usize).copied().unwrap_or(text.len());
        learned.extend(is_learned.then(|| byte(first)..byte(last.saturating_add(1))));
    }
    learned.sort_by_key(|span| span.start);
    let (mut gaps, mut at) = (Vec::new(), 0);
    for span in learned.into_iter().chain(std::iter::once(text.len()..text.len())) {
        gaps.extend((at < span.start).then_some(at..span.start));
        at = at.max(span.end);
    }
    Ok(gaps)
}
