//! Cuts running text into windows. It is tokenized in pieces, because a tokenizer needs about a
//! hundred bytes for each byte of its input.

use std::io::Read;
use std::ops::Range;

use rayon::prelude::*;

use super::Example;
use super::files::decode::{self, Stream, TextFile, unreadable};
use crate::Tokenizer;
use crate::error::Result;

const PIECE: usize = 1 << 16;
/// A piece is tokenized with this much of its neighbours, so that its tokens are the whole text's.
const CONTEXT: usize = 1 << 10;

struct Piece {
    text: String,
    /// The tokens that start here are its own.
    own: Range<usize>,
}

/// A warning, if it starts like a table. Excel calls its tab-separated files `.txt`.
pub(super) fn other_format(file: &TextFile) -> Result<Option<String>> {
    let mut start = Vec::new();
    file.stream()?.take(PIECE as u64).read_to_end(&mut start).map_err(unreadable)?;
    let start = String::from_utf8_lossy(&start);
    let tabs: Vec<_> =
        start.lines().take(2).map(|line| line.trim().matches('\t').count()).collect();
    let (what, extension) = match tabs[..] {
        _ if start.trim_start().starts_with("{\"") => ("JSON", ".jsonl"),
        [first, second] if first > 0 && first == second => ("a table", ".tsv"),
        _ => return Ok(None),
    };
    Ok(Some(format!(
        "it looks like {what}, but is learned as running text; to read its columns, end its name in {extension}"
    )))
}

pub(super) fn windows(file: &TextFile, tokenizer: &Tokenizer) -> Result<Vec<Example>> {
    let mut pieces = Pieces { stream: file.stream()?, bytes: Vec::new(), start: 0, line: 1 };
    let (mut ids, mut windows, mut is_blank) = (tokenizer.encode("")?, Vec::new(), true);
    let encode = |Piece { text, own }: &Piece| -> Result<Vec<u32>> {
        let (ids, offsets) = tokenizer.locate(text)?;
        let is_own = |&(_, (start, _)): &(_, (usize, _))| own.contains(&start);
        Ok(ids.into_iter().zip(offsets).filter(is_own).map(|(id, _)| id).collect())
    };
    loop {
        let chunk = std::iter::from_fn(|| pieces.next().transpose()).take(64);
        let chunk = chunk.collect::<Result<Vec<_>>>()?;
        is_blank &= chunk.iter().all(|piece| piece.text.trim().is_empty());
        ids.extend(chunk.par_iter().map(encode).collect::<Result<Vec<_>>>()?.concat());
        let rest = if chunk.is_empty() { 0 } else { ids.len() % tokenizer.max_length() };
        let whole = ids.len() - rest;
        let cut = ids[..whole].chunks(tokenizer.max_length()).filter(|window| window.len() > 1);
        windows.extend(Example::packed(cut.map(|window| Example::new(window.into())).collect()));
        ids.drain(..whole);
        if chunk.is_empty() {
            return Ok(if is_blank { Vec::new() } else { windows });
        }
    }
}

struct Pieces {
    stream: Stream,
    bytes: Vec<u8>,
    /// Where in `bytes` the next piece starts, and in which line of the file.
    start: usize,
    line: usize,
}

impl Pieces {
    fn next(&mut self) -> Result<Option<Piece>> {
        let Self { stream, bytes, start, line } = self;
        let wanted = *start + PIECE + 2 * CONTEXT;
        stream.take((wanted - bytes.len()) as u64).read_to_end(bytes).map_err(unreadable)?;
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
