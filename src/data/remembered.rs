//! The columns that an adapter was trained on, and when a later file is read by them.

use super::files::{DataFile, Schema};
use super::names::is_among;
use super::{Columns, ReadOptions};
use crate::error::{Result, ensure};

impl Columns {
    fn names(&self) -> Vec<&String> {
        let Self { text, text_pair, label, prompt, completion, messages, .. } = self;
        [text, text_pair, label, prompt, completion, messages].into_iter().flatten().collect()
    }

    fn or(self, more: Self) -> Self {
        Self {
            text: self.text.or(more.text),
            text_pair: self.text_pair.or(more.text_pair),
            label: self.label.or(more.label),
            prompt: self.prompt.or(more.prompt),
            completion: self.completion.or(more.completion),
            messages: self.messages.or(more.messages),
            ignored: [self.ignored, more.ignored].concat(),
        }
    }
}

/// A table that has all of these columns.
struct Having<'a>(Vec<&'a String>);

impl Schema for Having<'_> {
    type Form = ();

    fn form(&self, names: &[&str]) -> Result<()> {
        ensure!(self.0.iter().all(|name| is_among(name, names)), Data, "a column is missing");
        Ok(())
    }
}

impl ReadOptions {
    /// Reads a file by these columns if it has them, where no other option says otherwise.
    pub(crate) fn remembering(self, columns: Columns) -> Self {
        Self { earlier_columns: columns, ..self }
    }

    /// Those to remember of data that is read with these options.
    pub(crate) fn columns(&self) -> Columns {
        self.named.clone().or(self.inherited())
    }

    /// The remembered columns whose place no option takes.
    fn inherited(&self) -> Columns {
        let (Columns { text, text_pair, label, prompt, completion, messages, ignored }, own) =
            (self.earlier_columns.clone(), &self.named);
        let keep = |name: Option<String>, is_open: bool| {
            name.filter(|name| {
                is_open && !is_among(name, &own.names()) && !is_among(name, &own.ignored)
            })
        };
        let (is_free, may_be_a_pair) =
            (!self.names_columns(), own.text.is_none() && own.messages.is_none());
        Columns {
            text: keep(text, is_free),
            text_pair: keep(text_pair, is_free),
            label: keep(label, own.label.is_none() && !self.is_unlabelled),
            prompt: keep(
                prompt,
                may_be_a_pair && own.prompt.is_none() && self.prompt_template.is_none(),
            ),
            completion: keep(
                completion,
                may_be_a_pair && own.completion.is_none() && !self.is_unlabelled,
            ),
            messages: keep(messages, is_free),
            ignored: ignored.into_iter().filter_map(|name| keep(Some(name), is_free)).collect(),
        }
    }

    /// With the remembered columns, if the file has them all.
    pub(super) fn for_file(mut self, file: &DataFile) -> Self {
        let inherited = self.inherited();
        let wanted = Having(inherited.names());
        let fits = wanted.0.is_empty() || file.table(&wanted, &self).is_ok();
        if fits {
            self.named = self.named.or(inherited);
        }
        self
    }
}
