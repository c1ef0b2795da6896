//! Collects a file's examples, applies the limit on their length, and counts what happened to them.

use std::sync::{Arc, OnceLock};

use super::encode::{Encoded, Encoder};
use super::examples::row_key;
use super::files::Remarks;
use super::{Example, Examples, Provenance, exclusion};
use crate::Tokenizer;
use crate::error::{Result, ensure};
use crate::prompt::PromptFormat;

/// Some of the rows.
#[derive(Clone, Copy, Default)]
struct Rows {
    count: usize,
    /// The line of the first, or 0 for data in memory.
    first: usize,
}

impl Rows {
    fn add(&mut self, line: usize, is_one: bool) {
        if is_one {
            self.first = if self.count == 0 { line } else { self.first };
            self.count += 1;
        }
    }

    fn warning(self, what: &str) -> Option<String> {
        match (self.count, self.first) {
            (0, _) => None,
            (count, 0) => Some(format!("{what} ({count} of the examples)")),
            (1, line) => Some(format!("{what} (line {line})")),
            (count, line) => Some(format!("{what} ({count} rows, the first at line {line})")),
        }
    }
}

#[derive(Default)]
pub(super) struct Tally {
    examples: Vec<Example>,
    keys: Vec<u64>,
    provenance: Arc<OnceLock<Provenance>>,
    limit: usize,
    /// Whether the user has set the limit. Otherwise it is the model's context.
    cuts: bool,
    rows: usize,
    truncated: usize,
    /// Whether some row learns more than where to stop.
    any_speaks: bool,
    /// Those with nothing to learn, and those with nothing within the limit.
    empty: Rows,
    too_long: Rows,
    excluded: Rows,
    /// The column that marks the first of those.
    mark: Option<String>,
    empty_replies: Rows,
    empty_prompts: Rows,
    /// Those that got some of what the adapter's format remembers.
    completed: Rows,
    /// What the format is to remember of all rows.
    shared: Option<PromptFormat>,
}

impl Tally {
    pub fn new(tokenizer: &Tokenizer) -> Self {
        Self { limit: tokenizer.limit(), cuts: tokenizer.cuts(), ..Self::default() }
    }

    /// Returns how many examples each row has given.
    pub fn add(&mut self, chunk: Vec<(usize, Encoded)>) -> Vec<usize> {
        let (mut kept, mut counts) = (Vec::with_capacity(chunk.len()), Vec::new());
        for (line, row) in chunk {
            let is_too_long = row.examples.iter().any(|example| example.ids().len() > self.limit);
            let examples = row.examples.into_iter().filter(|_| self.cuts || !is_too_long);
            let examples = examples.map(|example| example.cut(self.limit, line));
            let mut examples: Vec<_> = examples.filter(Example::is_supervised).collect();
            if row.is_a_pair && !matches!(&examples[..], [one, other] if one != other) {
                examples.clear();
            }
            counts.push(examples.len());
            self.rows += 1;
            if examples.is_empty() {
                let is_excluded = row.excluded_by.is_some();
                self.mark = self.mark.take().or(row.excluded_by);
                self.excluded.add(line, is_excluded);
                self.too_long.add(line, is_too_long);
                self.empty.add(line, !is_excluded && !is_too_long);
                continue;
            }
            self.truncated += usize::from(is_too_long);
            self.any_speaks |= !row.is_mute;
            self.empty_replies.add(line, row.has_empty_reply);
            self.empty_prompts.add(line, row.has_empty_prompt);
            self.completed.add(line, row.is_completed);
            self.shared.get_or_insert_with(|| row.own.clone()).keep_shared(&row.own);
            let key = row_key(examples.iter().map(Example::ids));
            let key =
                |example: &Example| if row.are_windows { row_key([example.ids()]) } else { key };
            self.keys.extend(examples.iter().map(key));
            kept.extend(examples);
        }
        self.examples.extend(Example::packed(kept, Some(self.provenance.clone())));
        counts
    }

    /// `skips` allows any number of rows that do not fit.
    pub fn finish(
        self,
        mut form: String,
        encoder: &Encoder<'_>,
        mut remarks: Remarks,
        skips: bool,
    ) -> Result<Examples> {
        let Self { examples, keys, limit, rows, truncated, too_long, .. } = self;
        // One in a hundred, or in a small file up to three.
        let few = (rows / 100).max((rows / 4).min(3));
        ensure!(
            self.cuts || too_long.count <= few || (skips && !examples.is_empty()),
            Data,
            "{} of {rows} rows do not fit the model's context of {limit} tokens{}; shorten them, \
             cut them (`.max_length({limit})`), or leave them out (`.skip_bad_rows(true)`)",
            too_long.count,
            if too_long.first > 0 {
                format!(", the first at line {}", too_long.first)
            } else {
                String::new()
            }
        );
        let mark = self.mark.unwrap_or_default();
        ensure!(self.excluded.count < rows || rows == 0, Data, "{}", exclusion::of_all_rows(&mark));
        let reason = if too_long.count > 0 {
            format!("within the maximum length of {limit}")
        } else {
            "(the text is empty, the assistant never speaks, two replies to compare are the same, all is marked as not to be learned, or all labels after the first are -100)".into()
        };
        ensure!(
            !examples.is_empty(),
            Data,
            "there is nothing to learn from: no example has a supervised token {reason}"
        );
        ensure!(self.any_speaks, Data, "there is nothing to learn from: every completion is empty");

        let beyond = if self.cuts {
            "nothing to learn within the maximum length"
        } else {
            "longer than the model's context"
        };
        let warnings = [
            self.excluded.warning(&format!("dropped: marked by `{mark}` as not to be learned")),
            self.empty.warning("dropped: nothing to learn"),
            too_long.warning(&format!("dropped: {beyond} of {limit} tokens")),
            self.empty_replies.warning("a reply is empty"),
            self.empty_prompts.warning("a prompt is empty"),
            self.completed.warning(
                "rows without a system message or tools get those from training, unless you give `.ignore_columns(..)` with `system` or `tools`",
            ),
        ];
        remarks.warnings.extend(warnings.into_iter().flatten());
        let dropped = self.excluded.count + self.empty.count + too_long.count;
        let provenance = encoder.provenance(self.shared.unwrap_or_default())?;
        let format = provenance.format.clone();
        if format.as_ref().is_some_and(|format| format.chat.is_some()) {
            form += ", through the chat template";
        }
        self.provenance.get_or_init(|| provenance);
        Ok(Examples { examples, keys, form, format, truncated, dropped, remarks })
    }
}
