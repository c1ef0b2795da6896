//! Writes the model card and the page.

use std::fs;
use std::path::Path;

use super::facts::Report;
use super::{card, page};
use crate::error::{Error, Result};
use crate::job::builder::note;
use crate::train::RunFolder;

pub const PAGE: &str = "report.html";

impl Report<'_> {
    /// The page comes last, so that it shows that all is written.
    pub fn write(&self, out: &Path, folder: &RunFolder) -> Result<()> {
        let path = out.join("README.md");
        if !path.exists() || fs::read_to_string(&path).is_ok_and(|text| card::is_untouched(&text)) {
            write(&path, &card::render(self))?;
        } else {
            note!(
                self.job,
                "{} is yours, so it stays, and no model card is written",
                path.display()
            );
        }
        write(&out.join(PAGE), &page::render(self, folder))
    }
}

/// Whole or not at all.
pub fn write(path: &Path, text: &str) -> Result<()> {
    let partial = path.with_added_extension("partial");
    let written = fs::write(&partial, text).and_then(|()| fs::rename(&partial, path));
    written.map_err(Error::io("write", path))
}
