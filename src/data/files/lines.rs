//! Files without a header: a text on each line, and CoNLL's sentences with a word on each line.

use serde_json::Value;

use super::decode::{self, TextFile};
use super::{Entries, Entry, Raw};
use crate::error::{Result, ensure};

pub(super) fn texts(file: &TextFile) -> Result<(Vec<String>, Entries)> {
    let entry = |(line, bytes)| {
        let raw = decode::text(bytes).map(|text| match text.trim().is_empty() {
            true => Raw::Blank { is_an_empty_line: true },
            false => Raw::Csv(vec![text.into()]),
        });
        Entry { line, raw }
    };
    Ok((vec!["text".into()], Box::new(file.lines()?.map(move |line| line.map(entry)))))
}

/// A line has a word first and its tag last. Blank lines end the sentences.
pub(super) fn conll(file: &TextFile) -> Result<(Vec<String>, Entries)> {
    let is_blank = |bytes: &[u8]| bytes.trim_ascii().is_empty();
    let mut lines =
        file.lines()?.filter(|line| !line.as_ref().is_ok_and(|it| is_remark(it.0, &it.1)));
    let sentences = std::iter::from_fn(move || {
        let rest = lines.by_ref().skip_while(|line| line.as_ref().is_ok_and(|it| is_blank(&it.1)));
        let own = rest.take_while(|line| !line.as_ref().is_ok_and(|it| is_blank(&it.1)));
        let entry = |own: Vec<(usize, _)>| Some(Entry { line: own.first()?.0, raw: sentence(own) });
        own.collect::<Result<Vec<_>>>().map(entry).transpose()
    });
    Ok((vec!["tokens".into(), "tags".into()], Box::new(sentences)))
}

/// Whether it starts a document, is a comment such as `# id = 1`, or names the columns.
fn is_remark(line: usize, bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes).to_lowercase();
    let names_tags =
        |name| ["tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags"].contains(&name);
    text.starts_with("-docstart-")
        || (text.starts_with("# ") && text.contains(" = "))
        || (line == 1 && text.split_whitespace().next_back().is_some_and(names_tags))
}

fn sentence(lines: Vec<(usize, Vec<u8>)>) -> Result<Raw> {
    let (mut words, mut tags, mut widths) = (Vec::<Value>::new(), Vec::<Value>::new(), Vec::new());
    for (line, bytes) in lines {
        let text = decode::text(bytes).map_err(|fault| fault.at(format_args!("line {line}")))?;
        let cells = match text.trim_end().contains('\t') {
            true => Vec::from_iter(text.trim_end().split('\t').map(str::trim)),
            false => Vec::from_iter(text.split(' ').filter(|cell| !cell.is_empty())),
        };
        widths.push(cells.len());
        ensure!(
            cells.len() == widths[0],
            Data,
            "this sentence's word at line {line} has {}, and its first has {}; each line needs a word first and its tag last",
            crate::wording::counted(cells.len(), "column"),
            widths[0]
        );
        words.push(cells[0].into());
        tags.push(cells[1..].last().copied().into());
    }
    let is_numbered = words
        .iter()
        .zip(1_usize..)
        .all(|(word, number)| word.as_str().and_then(|it| it.parse().ok()) == Some(number));
    ensure!(
        !is_numbered || widths[0] < 3 || words.len() < 3,
        Data,
        "the first column numbers the words; keep only the columns of the word and of its tag"
    );
    Ok(Raw::Csv(vec![words.into(), tags.into()]))
}
