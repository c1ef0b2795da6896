//! CSV with a header, separated by commas, semicolons or tabs.
//!
//! The parser of the `csv` crate splits the cells. It takes any text for valid, so we look for
//! broken quotes, and find the header and the separator.

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

use super::decode::{self, TextFile};
use super::{Entries, Entry, Raw, Schema};
use crate::error::{Error, Result, ensure, error};

/// The header may come after a title of up to this many rows.
const TITLE_ROWS: usize = 10;

#[derive(Clone, Copy)]
struct Dialect {
    separator: u8,
    /// Whether one space after a separator belongs to it.
    spaced: bool,
    /// Whether quotes are text like any other.
    bare_quotes: bool,
}

struct Cells {
    line: usize,
    /// An empty line has none.
    cells: Result<Vec<String>>,
    /// Whether every separator had a space after it.
    spaced: bool,
}

impl Cells {
    fn is_blank(&self) -> bool {
        self.cells.as_ref().is_ok_and(|cells| used(cells) == 0)
    }
}

/// The header and the rows under it. `usual` is the separator that the file's name suggests.
pub(super) fn open(
    file: &TextFile,
    usual: u8,
    schema: &impl Schema,
) -> Result<(Vec<String>, Entries)> {
    let Some((mut dialect, header)) = find_header(file, usual, schema)? else {
        return Ok((Vec::new(), Box::new(std::iter::empty())));
    };
    let (first, names) = (header.line, header.cells);
    let names = names.map_err(|fault| fault.at(format_args!("line {first}")))?;
    // A header typed as `a, b` shows that this space belongs to the separator, not to the text.
    dialect.spaced = header.spaced && names.len() > 1;
    dialect.bare_quotes = dialect.separator == b'\t' && has_bare_quotes(file, first)?;

    let (header, separator) = (names.clone(), char::from(dialect.separator).escape_default());
    let entry = move |row: Cells| {
        if row.is_blank() {
            // An empty line is a row only where a row needs no separator.
            let is_an_empty_line = row.cells.is_ok_and(|cells| cells.is_empty());
            let blank = Entry { line: row.line, raw: Ok(Raw::Blank { is_an_empty_line }) };
            return (header.len() == 1 || !is_an_empty_line).then_some(blank);
        }
        let Cells { line, cells, .. } = row;
        // Joined exports repeat the header.
        if header.len() > 1 && cells.as_ref().is_ok_and(|cells| *cells == header) {
            return None;
        }
        let raw = cells.and_then(|cells| {
            // Spreadsheets leave empty cells at the ends of rows.
            ensure!(
                cells.len() >= used(&header) && used(&cells) <= header.len(),
                Data,
                "{} cells under a header of {}; every row needs all its cells, and quotes around one that holds `{separator}` or a line break",
                cells.len(),
                header.len()
            );
            Ok(Raw::Csv(cells.into_iter().map(Into::into).collect()))
        });
        Some(Entry { line, raw })
    };
    let rows = rows(file, dialect, first)?.skip(1);
    Ok((names, Box::new(rows.filter_map(move |row| row.map(&entry).transpose()))))
}

/// The rows from line `first` on.
fn rows(
    file: &TextFile,
    dialect: Dialect,
    first: usize,
) -> Result<impl Iterator<Item = Result<Cells>> + Send + use<>> {
    let mut lines = file.lines()?.skip(first - 1);
    let mut parser =
        ReaderBuilder::new().delimiter(dialect.separator).quoting(!dialect.bare_quotes).build();
    Ok(std::iter::from_fn(move || {
        let first = lines.next()?;
        Some(first.and_then(|(number, line)| split(number, line, &mut lines, dialect, &mut parser)))
    }))
}

/// The row that starts with `text`. A quoted cell may go on in `more`.
fn split(
    line: usize,
    mut text: Vec<u8>,
    more: &mut impl Iterator<Item = Result<(usize, Vec<u8>)>>,
    dialect: Dialect,
    parser: &mut Reader,
) -> Result<Cells> {
    if text.trim_ascii().is_empty() && !text.contains(&dialect.separator) {
        return Ok(Cells { line, cells: Ok(Vec::new()), spaced: true });
    }
    text.push(b'\n');
    parser.reset();
    let (mut cells, mut cell, mut piece) = (Vec::new(), Vec::new(), [0; 1024]);
    let (mut start, mut at, mut last, mut spaced) = (0, 0, line, true);
    loop {
        if at == text.len() {
            let open = || error!(Data, "line {line}: a quote is opened and never closed");
            let (number, next) = more.next().ok_or_else(open)??;
            last = number;
            text.extend(next);
            decode::check_size(text.len(), line)?;
            text.push(b'\n');
        }
        let (outcome, read, written) = parser.read_field(&text[at..], &mut piece);
        cell.extend(&piece[..written]);
        at += read;
        let ReadFieldResult::Field { record_end } = outcome else { continue };

        let raw = &text[start..at - 1];
        if !dialect.bare_quotes && raw.starts_with(b"\"") {
            let quoted = raw.trim_ascii_end();
            cell.truncate(cell.len() - (raw.len() - quoted.len()));
            let doubled = cell.iter().filter(|&&byte| byte == b'"').count();
            if !quoted.ends_with(b"\"") || quoted.len() != cell.len() + doubled + 2 {
                return Ok(Cells { line, cells: Err(broken_quote(line, last)?), spaced });
            }
        }
        cells.push(decode::text(std::mem::take(&mut cell)));
        if record_end {
            return Ok(Cells { line, cells: cells.into_iter().collect(), spaced });
        }
        let has_space = text[at] == b' ';
        spaced &= has_space;
        at += usize::from(has_space && dialect.spaced);
        start = at;
    }
}

/// The fault of a row in one line. Over several there is no telling where the next row starts, so
/// reading ends.
fn broken_quote(line: usize, last: usize) -> Result<Error> {
    ensure!(
        last == line,
        Data,
        "line {line}: a quote is opened and never closed, or one within the cell in line {last} is not doubled"
    );
    Ok(error!(
        Data,
        "text follows the closing quote of a cell; put the whole cell in quotes, and double those within it"
    ))
}

/// Whether the quotes in tab-separated text belong to its cells, as in GLUE's files, which have no
/// quoting. They do if every line is a whole row, and a cell starts with a quote without being a
/// quoted cell.
fn has_bare_quotes(file: &TextFile, first: usize) -> Result<bool> {
    let is_quoted = |inner: &str| {
        inner.strip_suffix('"').is_some_and(|inner| !inner.replace("\"\"", "").contains('"'))
    };
    let (mut width, mut found) = (None, false);
    for line in file.lines()?.skip(first - 1) {
        let (_, line) = line?;
        let line = String::from_utf8_lossy(&line);
        let cells = line.split('\t');
        if !line.trim().is_empty()
            && *width.get_or_insert(cells.clone().count()) != cells.clone().count()
        {
            return Ok(false);
        }
        found |= cells.filter_map(|cell| cell.strip_prefix('"')).any(|inner| !is_quoted(inner));
    }
    // With one column, every line of a quoted cell looks like a whole row.
    if found && width == Some(1) {
        let quoting = Dialect { separator: b'\t', spaced: false, bare_quotes: false };
        return Ok(!rows(file, quoting, first)?.all(|row| row.is_ok_and(|row| row.cells.is_ok())));
    }
    Ok(found)
}

/// The cells up to the last that is not blank.
fn used(row: &[String]) -> usize {
    row.len() - row.iter().rev().take_while(|cell| cell.trim().is_empty()).count()
}

/// The first row that has the wanted columns. Without one, the widest of the first rows, for the
/// error to show.
fn find_header(
    file: &TextFile,
    usual: u8,
    schema: &impl Schema,
) -> Result<Option<(Dialect, Cells)>> {
    let (mut candidates, mut fault) = (Vec::new(), None);
    for separator in [usual].into_iter().chain(b",;\t".iter().copied().filter(|&s| s != usual)) {
        let dialect = Dialect { separator, spaced: true, bare_quotes: false };
        let (mut widest, mut previous) = (0, 0);
        let rows = rows(file, dialect, 1)?.filter(|row| !row.as_ref().is_ok_and(Cells::is_blank));
        for (index, row) in rows.take(TITLE_ROWS + 1).enumerate() {
            let Ok(row) = row.map_err(|cause| fault.get_or_insert(cause)) else { break };
            let names = row.cells.as_deref().unwrap_or_default();
            let width = used(names);
            let names: Vec<_> = names.iter().map(String::as_str).collect();
            let is_needed =
                |&at: &usize| schema.form(&[&names[..at], &names[at + 1..]].concat()).is_err();
            // Under a row as wide, `text` may be a value. Two names together, or a gap, show a header.
            let fits = schema.form(&names).is_ok()
                && (width > widest
                    || (index == 1 && row.line > previous + 1)
                    || (0..width.min(64)).filter(is_needed).count() > 1);
            previous = row.line;
            widest = widest.max(width);
            if fits || index == 0 {
                candidates.push(((!fits, std::cmp::Reverse(width), row.line), dialect, row));
            }
            if fits {
                break;
            }
        }
    }
    match candidates.into_iter().min_by_key(|candidate| candidate.0) {
        Some((_, dialect, row)) => Ok(Some((dialect, row))),
        None => fault.map_or(Ok(None), Err),
    }
}
