//! Turns a file's bytes into UTF-8 with `\n` line ends, as a stream.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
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
    pub fn open(path: &Path) -> Result<Self> {
        let mut start = Vec::new();
        let read = bytes(path).and_then(|bytes| bytes.take(4096).read_to_end(&mut start));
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
        let encoding = match Encoding::for_bom(&start) {
            Some((encoding, _)) => encoding,
            None => utf16(&start).map_or_else(|| eight_bit(path), Ok).map_err(unreadable)?,
        };
        Ok(Self { path: path.into(), encoding })
    }

    /// Whether the encoding is a guess that could be wrong.
    pub fn is_windows_1252(&self) -> bool {
        self.encoding == WINDOWS_1252
    }

    pub fn stream(&self) -> Result<Stream> {
        Ok(Stream {
            bytes: bytes(&self.path).map_err(unreadable)?,
            decoder: Some(self.encoding.new_decoder_with_bom_removal()),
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
    ensure!(!bytes.contains(&0), Data, "it holds a NUL character; save the file as UTF-8 text");
    String::from_utf8(bytes).map_err(|_| {
        error!(Data, "it is in an unknown encoding, or in several; save the file as UTF-8 text")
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

/// Without a byte order mark, UTF-16 shows in the zeros beside its ASCII characters.
fn utf16(start: &[u8]) -> Option<&'static Encoding> {
    let zeros = |first| start.iter().skip(first).step_by(2).filter(|&&byte| byte == 0).count();
    let shows =
        |high: usize| zeros(high) > start.len() / 16 + 1 && zeros(high) > 4 * zeros(1 - high);
    [(1, UTF_16LE), (0, UTF_16BE)].into_iter().find(|&(high, _)| shows(high)).map(|found| found.1)
}

/// UTF-8, unless the whole file looks like Western text in Windows-1252. A damaged UTF-8 file has
/// valid sequences too, and other scripts have long runs of high bytes; both must be errors.
fn eight_bit(path: &Path) -> io::Result<&'static Encoding> {
    let (mut bytes, mut block) = (bytes(path)?, Vec::new());
    let (mut valid, mut invalid, mut in_runs) = (0, 0, 0);
    while bytes.by_ref().take(BLOCK as u64).read_to_end(&mut block)? > 0 {
        while bytes.fill_buf()?.first().is_some_and(|byte| byte & 0xc0 == 0x80)
            && block.len() < BLOCK + 3
        {
            bytes.by_ref().take(1).read_to_end(&mut block)?;
        }
        if !block.is_ascii() {
            for chunk in block.utf8_chunks() {
                valid += chunk.valid().bytes().filter(|&byte| byte >= 0xc0).count();
                invalid += chunk.invalid().len();
            }
            let runs = block.split(u8::is_ascii).map(<[u8]>::len);
            in_runs += runs.filter(|&len| len > 3).sum::<usize>();
        }
        block.clear();
        // The start of a file is enough to tell that it was meant as UTF-8.
        if valid > 1000 + invalid {
            break;
        }
    }
    Ok(if invalid > 50 * valid && invalid > 2 * in_runs { WINDOWS_1252 } else { UTF_8 })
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
