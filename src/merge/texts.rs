//! The merged model's chat templates and settings for generation.

use crate::adapter::Stored;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::models::{generation_file, template_files};

/// What takes the place of the base's files, beside the adapter's tokenizer.
pub(super) fn of(
    base: &Checkpoint,
    stored: &Stored,
    generates: bool,
) -> Result<Vec<(String, String)>> {
    let format = stored.record.prompt_format.as_ref();
    let mut texts = stored.template_files()?;
    texts.extend(template_files(format));
    if generates && (format.is_some() || stored.tokenizer.is_some()) {
        texts.extend(generation_file(base, format, &stored.load_tokenizer(base)?)?);
    }
    Ok(texts)
}
