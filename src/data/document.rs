//! Cuts running text into windows. It is tokenized in pieces, because a tokenizer needs about a
//! hundred bytes for each byte of its input.

use std::io::Read;
use std::ops::Range;

use rayon::prelude::*;

use super::Example;
use super::files::decode::{self, TextFile, unreadable};
use crate::Tokenizer;
use crate::error::{Result, error};

pub(super) const PIECE: usize = 1 << 16;
/// A piece is tokenized with this much of its neighbours, so that its tokens are the whole text's.
const CONTEXT: usize = 1 << 10;

struct Piece {
    text: String,
    /// The tokens that start here are its own.
    own: Range<usize>,
}

/// Refuses a file that starts like a table or like JSON.
pub(super) fn check_is_prose(file: &TextFile) -> Result<()> {
    let mut start = Vec::new();
    file.stream()?.take(PIECE as u64).read_to_end(&mut start).map_err(unreadable)?;
    let start = String::from_utf8_lossy(&start);
    let tabs: Vec<_> =
        start.lines().take(2).map(|line| line.trim().matches('\t').count()).collect();
    let opening: String = start.chars().filter(|c| !c.is_whitespace()).take(3).collect();
    let is_json = opening.starts_with("{\"") || opening == "[{\"";
    let (what, extension) = match tabs[..] {
        _ if is_json => ("JSON", ".jsonl"),
        [first, second] if first > 0 && first == second => ("a table", ".tsv"),
        _ => return Ok(()),
    };
    Err(error!(
        Data,
        "it looks like {what}, not like running text; end its name in {extension} to read its columns, or in .text to learn it as it is"
    ))
}

/// The windows of a text, with `end` after it. They are empty if it is blank.
pub(super) fn windows(
    text: impl Read,
    end: Option<u32>,
    tokenizer: &Tokenizer,
) -> Result<Vec<Example>> {
    let mut pieces = Pieces { stream: text, bytes: Vec::new(), start: 0, line: 1 };
    let (mut ids, mut windows, mut is_blank) = (tokenizer.encode("")?, Vec::new(), true);
    let encode = |Piece { text, own }: &Piece| -> Result<Vec<u32>> {
        let (ids, offsets) = tokenizer.locate(text)?;
        let is_own = |&(_, (start, _)): &(_, (usize, _))| own.contains(&start);
        Ok(ids.into_iter().zip(offsets).filter(is_own).map(|(id, _)| id).collect())
    };
    let size = tokenizer.max_length();
    loop {
        let chunk = std::iter::from_fn(|| pieces.next().transpose()).take(64);
        let chunk = chunk.collect::<Result<Vec<_>>>()?;
        is_blank &= chunk.iter().all(|piece| piece.text.trim().is_empty());
        ids.extend(chunk.par_iter().map(encode).collect::<Result<Vec<_>>>()?.concat());
        if chunk.is_empty() {
            ids.extend(end.filter(|end| ids.last() != Some(end)));
            windows.extend(Example::packed(split(&ids, tokenizer), None));
            return Ok(if is_blank { Vec::new() } else { windows });
        }
        // The last window waits, in case a single token is left over.
        let whole = (ids.len() / size).saturating_sub(1) * size;
        windows.extend(Example::packed(split(&ids[..whole], tokenizer), None));
        ids.drain(..whole);
    }
}

/// A window of one token teaches nothing. Unless the user has chosen their length, the last one
/// then takes a token from the one before.
pub(super) fn split(ids: &[u32], tokenizer: &Tokenizer) -> Vec<Example> {
    let size = tokenizer.max_length();
    let is_uneven = !tokenizer.cuts() && ids.len() > size && ids.len() % size == 1;
    let (body, tail) = ids.split_at(ids.len() - if is_uneven { 2 } else { 0 });
    let windows = body.chunks(size).chain([tail]).filter(|window| window.len() > 1);
    windows.map(|window| Example::new(window.into())).collect()
}

struct Pieces<R> {
    stream: R,
    bytes: Vec<u8>,
    /// Where in `bytes` the next piece starts, and in which line of the file.
    start: usize,
    line: usize,
}

impl<R: Read> Pieces<R> {
    fn next(&mut self) -> Result<Option<Piece>> {
        let Self { stream, bytes, start, line } = self;
        let wanted = *start + PIECE + 2 * CONTEXT;
        stream
            .by_ref()
            .take((wanted - bytes.len()) as u64)
            .read_to_end(bytes)
            .map_err(unreadable)?;
        if bytes.len() == *start {
            return Ok(None);
        }
        let whole_character = |at: usize| {
            (at.saturating_sub(3)..=at).rev().find(|&at| bytes[at] & 0xc0 != 0x80).unwrap_or(at)
        };
        let ends_word =
            |&at: &usize| bytes[at].is_ascii_whitespace() && !bytes[at - 1].is_ascii_whitespace();
        let (end, seen, kept) = if bytes.len() < wanted {
            (bytes.len(), bytes.len(), bytes.len())
        } else if let Some(end) = (*start + PIECE / 2..*start + PIECE).rev().find(ends_word) {
            (end, whole_character(end + CONTEXT), whole_character(end - CONTEXT))
        } else {
            // Within a word this long, neighbours could disagree on the tokens and lose text.
            let end = whole_character(*start + PIECE);
            (end, end, end)
        };
        let text = decode::text(bytes[..seen].into()).map_err(|fault| {
            let mut lines = bytes[*start..seen].split(|&byte| byte == b'\n');
            let bad = lines.position(|line| decode::text(line.into()).is_err()).unwrap_or(0);
            fault.at(format_args!("line {}", *line + bad))
        })?;
        let piece = Piece { text, own: *start..if seen == end { usize::MAX } else { end } };
        *line += bytes[*start..end].iter().filter(|&&byte| byte == b'\n').count();
        bytes.drain(..kept);
        *start = end - kept;
        Ok(Some(piece))
    }
}
