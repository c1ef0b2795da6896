//! Reads text files.

use std::path::Path;

use crate::error::{Error, ErrorKind, Result};

/// The file's text, with line ends as `\n`. It is UTF-8 unless a byte order mark says UTF-16.
pub(crate) fn read(path: &Path, kind: ErrorKind) -> Result<String> {
    let bytes = std::fs::read(path).map_err(Error::io("read", path))?;
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if let Some(at) = text.find(|c| c == '\0' || (malformed && c == char::REPLACEMENT_CHARACTER)) {
        let line = 1 + text[..at].matches('\n').count();
        let cause = if text[at..].starts_with('\0') {
            "holds a NUL character".into()
        } else {
            format!("is not {}", encoding.name())
        };
        let message =
            format!("{}, line {line} {cause}; save the file as UTF-8 text", path.display());
        return Err(Error::new(kind, message));
    }
    Ok(if text.contains('\r') {
        text.replace("\r\n", "\n").replace('\r', "\n")
    } else {
        text.into_owned()
    })
}
