//! Rows that are tokenized already.

use super::Example;
use super::exclusion::RowMarks;
use super::files::{Row, decode};
use super::names::normalized;
use crate::error::{Result, ensure, error};

/// The columns that say what TRL and transformers would learn of `input_ids`, and attend to.
pub(super) const BESIDE_IDS: [&str; 4] =
    ["labels", "completion_mask", "assistant_masks", "attention_mask"];

pub(super) fn read(row: &Row<'_>, present: [bool; BESIDE_IDS.len()]) -> Result<Example> {
    let ids = row.ids()?;
    let packed = row.integers("seq_lengths")?.is_some_and(|lengths| lengths.len() > 1)
        || row
            .integers("position_ids")?
            .is_some_and(|at| !at.iter().copied().eq(0..at.len() as i64));
    ensure!(
        !packed,
        Data,
        "`seq_lengths` or `position_ids` say that the row is packed; give each example a row of its own"
    );

    let [labels, completion, assistant, attention] = std::array::from_fn(|i| {
        let (name, values) = (BESIDE_IDS[i], row.beside_ids(BESIDE_IDS[i], ids.len())?);
        ensure!(values.is_some() || !present[i], Data, "`{name}` is missing or null");
        ensure!(
            values.is_none() || present[i],
            Data,
            "this row has `{name}`, but the first row does not"
        );
        Ok(values)
    });
    let (labels, completion, assistant, attention) = (labels?, completion?, assistant?, attention?);
    let allows =
        |mask: &Option<Vec<i64>>, at: usize| mask.as_ref().is_none_or(|mask| mask[at] != 0);
    let token = |at: usize| {
        let id = u32::try_from(ids[at])
            .map_err(|_| error!(Data, "{} in `input_ids` is not a token id", ids[at]))?;
        let learned = allows(&completion, at) && allows(&assistant, at);
        Ok((id, if learned { labels.as_ref().unwrap_or(&ids)[at] } else { Example::UNSUPERVISED }))
    };
    let (ids, labels): (_, Vec<_>) =
        (0..ids.len()).filter(|&at| allows(&attention, at)).map(token).collect::<Result<_>>()?;
    Example::with_labels(ids, &labels)
}

/// Takes out of what [`read`] gave the labels that other masks leave out.
pub(super) fn apply(marks: &RowMarks, row: &Row<'_>, example: &mut Example) -> Result<()> {
    let masks = &marks.lists;
    if masks.is_empty() {
        return Ok(());
    }
    let count = row.ids()?.len();
    let places = row.attended(count)?;
    for (name, mask) in masks {
        ensure!(
            mask.len() == count,
            Data,
            "there are {count} `input_ids` but {} `{name}`",
            mask.len()
        );
    }
    let mut labels = vec![Example::UNSUPERVISED; places.len()];
    for (at, label) in example.targets() {
        if masks.iter().all(|(_, mask)| mask[places[at + 1]]) {
            labels[at + 1] = label.into();
        }
    }
    *example = Example::with_labels(example.ids().into(), &labels)?;
    Ok(())
}

/// Refuses a column that has a value for each id, or the length of a prompt, since it may say what to learn.
pub(super) fn check_unread(row: &Row<'_>) -> Result<()> {
    const HARMLESS: [&str; 5] =
        ["token_type_ids", "special_tokens_mask", "word_ids", "length", "num_tokens"];
    for (name, cell) in row.unread() {
        let (key, mut cell) = (normalized(name), cell.clone());
        decode(&mut cell);
        let values = cell
            .as_array()
            .filter(|values| values.iter().all(|value| value.is_number() || value.is_boolean()));
        let is_per_token =
            values.is_some_and(|values| row.ids().is_ok_and(|ids| ids.len() == values.len()));
        let is_a_length =
            ["prompt_len", "source_len", "prefix_len"].iter().any(|start| key.starts_with(start));
        let is_masked = ["labels", "completion_mask"]
            .iter()
            .any(|mask| row.peek(mask).is_ok_and(|mask| !mask.is_null()));
        ensure!(
            !(is_per_token || (is_a_length && !is_masked)) || HARMLESS.contains(&&*key),
            Config,
            "`{name}` may say which tokens to learn; write that as `labels` or `completion_mask`, \
             or if it means something else, say so (`.ignore_columns([\"{name}\"])`)"
        );
    }
    Ok(())
}
