//! Brings a file's bytes into a partial file, and goes on from wherever an earlier try ended.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use reqwest::{Response, StatusCode};
use xet::xet_session::{XetFileInfo, XetSessionBuilder};

use super::client::{Client, Metadata, within};
use super::failure::{Failure, header};
use crate::checkpoint::{Download, HubOptions};
use crate::error::Error;

pub(super) struct Transfer<'a> {
    client: &'a Client,
    options: &'a HubOptions,
    name: &'a str,
    metadata: &'a Metadata,
    path: &'a Path,
    file: File,
    /// The length of `file`.
    done: u64,
    size: Option<u64>,
}

impl<'a> Transfer<'a> {
    pub fn open(
        client: &'a Client,
        options: &'a HubOptions,
        name: &'a str,
        metadata: &'a Metadata,
        path: &'a Path,
    ) -> Result<Self, Failure> {
        let file = File::options().write(true).create(true).truncate(false).open(path);
        let mut file = file.map_err(Error::io("create", path))?;
        let done = file.seek(SeekFrom::End(0)).map_err(Error::io("read", path))?;
        Ok(Self { client, options, name, metadata, path, file, done, size: metadata.size })
    }

    /// Completes the file. The hub serves every Xet file over plain HTTP too, so that takes over,
    /// and `use_xet` is cleared, once Xet brings nothing.
    pub fn run(mut self, use_xet: &AtomicBool) -> Result<(), Failure> {
        if let (Some(hash), Some(size)) = (&self.metadata.xet_hash, self.size) {
            while use_xet.load(Relaxed) && self.done < size {
                let before = self.done;
                match self.over_xet(hash, size) {
                    Err(failure @ Failure::Local(_)) => return Err(failure),
                    _ if self.done == before => use_xet.store(false, Relaxed),
                    _ => {}
                }
            }
        }
        let (mut retries, mut farthest) = (0, self.done);
        while let Err(failure) = self.over_http() {
            // A try that got further than any before it does not count as one in vain.
            if self.done > farthest
                && matches!(failure, Failure::Connection(_) | Failure::Silent(_))
            {
                (retries, farthest) = (0, self.done);
                continue;
            }
            let pause = failure.pause(retries).ok_or(failure)?;
            self.report(Some(pause));
            std::thread::sleep(pause);
            retries += 1;
        }
        Ok(self.file.sync_all().map_err(Error::io("write", self.path))?)
    }

    fn over_http(&mut self) -> Result<(), Failure> {
        if self.size == Some(self.done) {
            return Ok(());
        }
        let mut response = self.client.get(&self.metadata.commit, self.name, self.done)?;
        if response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            self.truncate(0)?;
            response = self.client.get(&self.metadata.commit, self.name, 0)?;
        }
        let (start, size) = match response.status() {
            // A server that ignores `Range` sends the whole file.
            StatusCode::OK => (0, response.content_length()),
            StatusCode::PARTIAL_CONTENT => content_range(&response)
                .filter(|(start, _)| *start <= self.done)
                .ok_or_else(|| Failure::Damaged("the server sent another part of it".into()))?,
            _ => return Err(Failure::of(&response)),
        };
        if let (Some(sent), Some(announced)) = (size, self.size)
            && sent != announced
        {
            return Err(Failure::Damaged(format!("it has {sent} bytes instead of {announced}")));
        }
        self.size = self.size.or(size);
        self.truncate(start)?;
        while let Some(bytes) = within(self.client.timeout, response.chunk())?? {
            self.append(&bytes)?;
        }
        match self.size {
            Some(size) if self.done < size => Err(Failure::Connection("it ended early".into())),
            _ => Ok(()),
        }
    }

    /// `hf-hub` can fetch a Xet file only from its start, so this calls the library under it.
    fn over_xet(&mut self, hash: &str, size: u64) -> Result<(), Failure> {
        let broken = |fault: xet::error::XetError| Failure::Connection(fault.to_string());
        let timeout = self.client.timeout;
        let access = self.client.xet_access(&self.metadata.commit)?;
        let session = XetSessionBuilder::new().build().map_err(broken)?;
        let group = session.new_download_stream_group().map_err(broken)?;
        let group =
            group.with_endpoint(access.cas_url).with_token_info(access.access_token, access.exp);
        let group = within(timeout, group.build())?.map_err(broken)?;
        let rest =
            group.download_stream(XetFileInfo::new(hash.into(), size), Some(self.done..size));
        let mut stream = within(timeout, rest)?.map_err(broken)?;
        while let Some(bytes) = within(timeout, stream.next())?.map_err(broken)? {
            self.append(&bytes)?;
        }
        Ok(())
    }

    fn truncate(&mut self, length: u64) -> Result<(), Error> {
        let cut = self.file.set_len(length).and_then(|()| self.file.seek(SeekFrom::End(0)));
        self.done = cut.map_err(Error::io("write", self.path))?;
        Ok(())
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        if let Some(size) = self.size
            && self.done + bytes.len() as u64 > size
        {
            self.truncate(0)?;
            return Err(Failure::Damaged(format!("it has more than the {size} bytes announced")));
        }
        self.file.write_all(bytes).map_err(Error::io("write", self.path))?;
        self.done += bytes.len() as u64;
        if !bytes.is_empty() {
            self.report(None);
        }
        Ok(())
    }

    fn report(&self, retry_in: Option<Duration>) {
        if let Some(report) = &self.options.on_progress {
            let total = self.size.unwrap_or(0);
            report(Download { file: self.name, done: self.done, total, retry_in });
        }
    }
}

/// The first byte and the file's size in `Content-Range: bytes 100-199/200`.
fn content_range(response: &Response) -> Option<(u64, Option<u64>)> {
    let (range, size) =
        header(response, "content-range")?.strip_prefix("bytes ")?.split_once('/')?;
    Some((range.split_once('-')?.0.parse().ok()?, size.parse().ok()))
}
