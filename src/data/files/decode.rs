//! Turns a file's bytes into UTF-8 with `\n` line ends, as a stream.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use encoding_rs::{Decoder, DecoderResult, Encoding};
use flate2::bufread::MultiGzDecoder;

use crate::error::{Error, Result, ensure, error};

/// The most bytes of one row.
pub(super) const MAX_ROW: usize = 64 << 20;
const BLOCK: usize = 1 << 16;

/// A text file, which may be compressed, and can be read any number of times.
pub(in crate::data) struct TextFile {
    path: PathBuf,
    encoding: &'static Encoding,
}

impl TextFile {
    /// A byte order mark goes before `encoding`.
    pub fn open(path: &Path, encoding: &'static Encoding) -> Result<Self> {
        let mut start = Vec::new();
        let read = bytes(path).and_then(|bytes| bytes.take(64).read_to_end(&mut start));
        read.map_err(unreadable)?;
        ensure!(
            !start.starts_with(b"version https://git-lfs"),
            Data,
            "this is a Git LFS pointer, not the data; run `git lfs pull`"
        );
        ensure!(
            !start.starts_with(b"PK\x03\x04") && !start.starts_with(b"\xd0\xcf\x11\xe0"),
            Data,
            "this is a workbook or an archive, not text; save it as CSV"
        );
        Ok(Self { path: path.into(), encoding })
    }

    pub fn stream(&self) -> Result<Stream> {
        Ok(Stream {
            bytes: bytes(&self.path).map_err(unreadable)?,
            decoder: Some(self.encoding.new_decoder()),
            text: Vec::new(),
            at: 0,
            after_return: false,
        })
    }

    /// Each line with its number, and without its end.
    pub(super) fn lines(
        &self,
    ) -> Result<impl Iterator<Item = Result<(usize, Vec<u8>)>> + Send + use<>> {
        let mut stream = self.stream()?;
        let mut read = move |number| {
            let mut line = Vec::new();
            let mut limited = stream.by_ref().take(MAX_ROW as u64 + 1);
            let read = limited.read_until(b'\n', &mut line).map_err(unreadable)?;
            line.pop_if(|byte| *byte == b'\n');
            check_size(line.len(), number)?;
            // Files that were joined end to end have a byte order mark at each seam.
            if line.starts_with("\u{feff}".as_bytes()) {
                line.drain(..3);
            }
            Ok((read > 0).then_some((number, line)))
        };
        Ok((1..).map_while(move |number| read(number).transpose()))
    }
}

pub(in crate::data) fn unreadable(cause: io::Error) -> Error {
    match cause.raw_os_error() {
        Some(_) => error!(Io, "cannot read it: {cause}"),
        None => error!(Data, "its compressed data is damaged or cut off: {cause}"),
    }
}

pub(super) fn check_size(bytes: usize, line: usize) -> Result<()> {
    ensure!(
        bytes <= MAX_ROW,
        Data,
        "line {line}: the row is longer than the limit of {} MiB; is a quote or a bracket left open?",
        MAX_ROW >> 20
    );
    Ok(())
}

/// A part of a [`Stream`], unless it is not text.
pub(in crate::data) fn text(bytes: Vec<u8>) -> Result<String> {
    ensure!(
        !bytes.contains(&0),
        Data,
        "it holds a NUL character; save the file as UTF-8 text, or if it is UTF-16, say so (`.encoding(\"utf-16le\")`)"
    );
    String::from_utf8(bytes).map_err(|_| {
        error!(
            Data,
            "it is not in UTF-8, or in the encoding that was named; save the file as UTF-8, or name its encoding, \
             such as windows-1252, windows-1250, macintosh or shift_jis (`.encoding(..)`)"
        )
    })
}

fn bytes(path: &Path) -> io::Result<Box<dyn BufRead + Send>> {
    let mut file = BufReader::with_capacity(BLOCK, File::open(path)?);
    Ok(if file.fill_buf()?.starts_with(b"\x1f\x8b") {
        Box::new(BufReader::with_capacity(BLOCK, MultiGzDecoder::new(file)))
    } else {
        Box::new(file)
    })
}

/// What cannot be decoded comes through as a byte that [`text`] refuses.
pub(in crate::data) struct Stream {
    bytes: Box<dyn BufRead + Send>,
    /// Until the end of the file.
    decoder: Option<Decoder>,
    text: Vec<u8>,
    at: usize,
    after_return: bool,
}

impl BufRead for Stream {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while let Some(decoder) = self.decoder.as_mut().filter(|_| self.at == self.text.len()) {
            let input = self.bytes.fill_buf()?;
            let is_last = input.is_empty();
            self.text.resize(BLOCK, 0);
            let (result, read, written) =
                decoder.decode_to_utf8_without_replacement(input, &mut self.text, is_last);
            self.bytes.consume(read);
            self.text.truncate(written);
            self.at = 0;
            match result {
                DecoderResult::Malformed(..) => self.text.push(0xff),
                DecoderResult::InputEmpty if is_last => self.decoder = None,
                _ => {}
            }
            if self.after_return || self.text.contains(&b'\r') {
                self.text.retain_mut(|byte| {
                    let repeats = self.after_return && *byte == b'\n';
                    self.after_return = *byte == b'\r';
                    if self.after_return {
                        *byte = b'\n';
                    }
                    !repeats
                });
            }
        }
        Ok(&self.text[self.at..])
    }

    fn consume(&mut self, count: usize) {
        self.at += count;
    }
}

impl Read for Stream {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(out)?;
        self.consume(count);
        Ok(count)
    }
}
