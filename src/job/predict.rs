//! Asks a tuned classifier, embedder or tagger about texts.

use std::path::Path;

use rayon::prelude::*;

use super::builder::warning;
use super::tuned::Tuned;
use crate::data::{Examples, TextExample, Texts};
use crate::error::{Result, error};
use crate::wording::counted;
use crate::{Classifier, EmbedOptions, Entity, Prediction};

impl Tuned {
    /// Classifies a text, or with `second` a pair of texts.
    pub fn predict(&self, text: &str, second: Option<&str>) -> Result<Prediction> {
        let texts = match second {
            Some(second) => Texts::from_pairs([(text, second)]),
            None => Texts::from_texts([text]),
        };
        let examples = texts.tokenize(&self.tokenizer)?;
        if examples.truncated() > 0 {
            warning!(self.sources.settings.job, "the text is cut to the maximum length");
        }
        Ok(self.classifier()?.predict(&examples)?.remove(0))
    }

    /// The entities in a text.
    pub fn tag(&self, text: &str) -> Result<Vec<Entity>> {
        Ok(self.tagger()?.predict(&self.tokenizer, [text])?.remove(0))
    }

    /// A vector for each text.
    pub fn embed(
        &self,
        texts: &[impl AsRef<str> + Sync],
        options: &EmbedOptions,
    ) -> Result<Vec<Vec<f32>>> {
        let encoder = options.encoder(&self.tokenizer)?;
        let sentences = texts.par_iter().map(|text| encoder.encode(text.as_ref()));
        let sentences = sentences.collect::<Result<Vec<_>>>()?;
        if let cut @ 1.. = sentences.iter().filter(|text| text.is_cut).count() {
            warning!(
                self.sources.settings.job,
                "{} cut to the model's length, or to `.max_length(..)`",
                counted(cut, "text")
            );
        }
        self.embedder()?.embed_sentences(&sentences, options)
    }

    /// Reads a file of texts or pairs for [`Classifier::predict`], and ignores any labels in it.
    pub fn read_texts(&self, path: impl AsRef<Path>) -> Result<Examples<TextExample>> {
        self.examples_of(&self.read_rows(path)?)
    }

    /// Reads the rows of a table, or the lines of a text file, to predict on. `-` is standard input.
    pub fn read_rows(&self, path: impl AsRef<Path>) -> Result<Texts> {
        Texts::from_file_with(path, self.reader()?.options.unlabelled(true))
    }

    /// Those rows for [`Classifier::predict`].
    pub fn examples_of(&self, rows: &Texts) -> Result<Examples<TextExample>> {
        self.reader()?.announce::<Classifier>(rows.tokenize(&self.tokenizer)?, rows.name())
    }

    /// The text of each of those rows, to embed or to tag.
    pub fn texts_of<'a>(&self, rows: &'a Texts) -> Result<Vec<&'a str>> {
        let name = rows.name();
        rows.warnings()
            .iter()
            .for_each(|text| warning!(self.sources.settings.job, "{name}: {text}"));
        rows.rows().map(|row| row.text).collect::<Option<_>>().ok_or_else(|| {
            error!(
                Data,
                "{name} has pairs or token ids; name one column of texts (`.text_column(..)`)"
            )
        })
    }
}
