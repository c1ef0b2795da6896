//! A hub, and a second host for its large files, on two ports of the loopback interface.
//!
//! `me/tiny` and `me/gated` have the Llama fixture on `main`, and the sharded one on `v2`.
//! `me/tuned` has their adapters, and `me/renamed` leads to `me/gated`.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::support::*;

pub const WEIGHTS: &str = "model.safetensors";
pub const XET_HASH: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
const NEWER: &str = "newer";

#[derive(Clone, Copy)]
pub enum Fault {
    FlippedBit,
    ErrorPage,
    /// The connection closes before any answer.
    Dropped,
    /// It closes after half of the body.
    BrokenOff,
    /// It stays open without an answer.
    Silence,
    /// It stays open after half of the body.
    Stalled,
    /// The answer takes two seconds.
    Slow,
    /// An empty answer with this status and these headers.
    Status(u16, &'static str),
}

/// Where the `.safetensors` files are.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Storage {
    #[default]
    Hub,
    /// On the second host, which redirects once more.
    Cdn { gives_size: bool },
    /// There, and in Xet's storage too.
    Xet { answers: bool },
}

pub struct Request {
    method: String,
    pub path: String,
    pub time: Instant,
    headers: Vec<String>,
    to_hub: bool,
    /// The file whose content was asked for, in the end.
    file: Option<String>,
}

impl Request {
    fn read(stream: &TcpStream, to_hub: bool) -> Option<Self> {
        let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
        let first = lines.next()?;
        let [method, path, _] = first.split(' ').collect::<Vec<_>>()[..] else { return None };
        let headers = lines.take_while(|line| !line.is_empty()).collect();
        let time = Instant::now();
        Some(Self { method: method.into(), path: path.into(), time, headers, to_hub, file: None })
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    fn has_token(&self) -> bool {
        self.header("authorization") == Some("Bearer secret")
    }

    fn start(&self) -> usize {
        let range = self.header("range").and_then(|range| range.strip_prefix("bytes="));
        range.map_or(0, |range| range.split('-').next().unwrap().parse().unwrap())
    }

    pub fn is(&self, method: &str, file: &str) -> bool {
        self.method == method && self.file.as_deref() == Some(file)
    }
}

struct Reply {
    status: u16,
    headers: Vec<String>,
    body: Vec<u8>,
    fault: Option<Fault>,
}

impl Reply {
    fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: Vec::new(), body: body.into(), fault: None }
    }

    fn redirect(location: &str) -> Self {
        Self::new(302, "Found").with(format!("Location: {location}"))
    }

    fn with(mut self, header: impl Into<String>) -> Self {
        self.headers.push(header.into());
        self
    }

    /// Gives the connection back if it is to stay open.
    fn send(mut self, mut stream: TcpStream, is_head: bool) -> Option<TcpStream> {
        match self.fault {
            Some(Fault::FlippedBit) => *self.body.last_mut().unwrap() ^= 1,
            Some(Fault::ErrorPage) => self.body = b"<html>".into(),
            Some(Fault::Status(status, headers)) => self = Self::new(status, "").with(headers),
            Some(Fault::Slow) => std::thread::sleep(Duration::from_secs(2)),
            Some(Fault::Dropped) => return None,
            Some(Fault::Silence) => return Some(stream),
            Some(Fault::BrokenOff | Fault::Stalled) | None => {}
        }
        let length = self.body.len();
        let sent = match self.fault {
            _ if is_head => 0,
            Some(Fault::BrokenOff | Fault::Stalled) => length / 2,
            _ => length,
        };
        let mut head = format!("HTTP/1.1 {} X\r\nContent-Length: {length}\r\n", self.status);
        for header in self.headers.iter().filter(|header| !header.is_empty()) {
            head += &format!("{header}\r\n");
        }
        head += "Connection: close\r\n\r\n";
        let _ = stream.write_all(&[head.as_bytes(), &self.body[..sent]].concat());
        matches!(self.fault, Some(Fault::Stalled)).then_some(stream)
    }
}

#[derive(Default)]
pub struct State {
    /// What happens to the next downloads of the weights, from the last to the first.
    pub faults: Vec<Fault>,
    /// What happens to the next HEAD requests.
    pub head_faults: Vec<Fault>,
    pub storage: Storage,
    pub ignores_range: bool,
    pub down: bool,
    /// Whether every answer is 503.
    pub busy: bool,
    /// The digit that the commit of `main` repeats.
    pub main: char,
    pub requests: Vec<Request>,
    open: Vec<TcpStream>,
    second_host: String,
    home: PathBuf,
}

impl State {
    fn answer(&mut self, request: &mut Request) -> Reply {
        let path = request.path.clone();
        if self.down {
            Reply { fault: Some(Fault::Dropped), ..Reply::new(500, "") }
        } else if self.busy {
            Reply::new(503, "").with("Retry-After: 0")
        } else if path.contains("/xet-read-token/") {
            let access =
                json!({"casUrl": self.second_host, "accessToken": "xet", "exp": 1_u64 << 32});
            Reply::new(200, access.to_string())
        } else if path.starts_with("/v2/reconstructions/") || path == "/xorb" {
            self.xet(request)
        } else if let Some(rest) = path.strip_prefix("/me/renamed") {
            Reply::redirect(&format!("/me/gated{rest}"))
        } else if let Some(rest) = path.strip_prefix("/hop") {
            Reply::redirect(rest)
        } else {
            self.resolve(request).unwrap_or(Reply::new(404, ""))
        }
    }

    fn resolve(&mut self, request: &mut Request) -> Option<Reply> {
        let path = request.path.clone();
        let parts = path.split('/').filter(|part| !["datasets", "splits"].contains(part));
        let ["", "me", repo, "resolve", revision, file] = parts.collect::<Vec<_>>()[..] else {
            return None;
        };
        if repo == "gated" && request.to_hub && !request.has_token() {
            return Some(Reply::new(401, ""));
        }
        let digit = match revision {
            "main" => self.main,
            "v2" => 'b',
            commit => commit.chars().next()?,
        };
        let commit = format!("X-Repo-Commit: {}", digit.to_string().repeat(40));
        let folder =
            match digit {
                'c' => self.home.join(NEWER),
                _ => fixture(if digit == 'b' { "llama3" } else { "llama" })
                    .join(if repo == "tuned" { "adapter" } else { "model" }),
            };
        let content = if path.starts_with("/datasets/") {
            (file == "train.csv").then(|| b"text\nthe cat sat".to_vec())
        } else {
            fs::read(folder.join(file)).ok().filter(|_| repo != "absent")
        };
        let Some(content) = content else { return Some(Reply::new(404, "").with(commit)) };
        let (etag, size) = (format!("\"{}\"", sha256(&content)), content.len());

        if request.to_hub && self.storage != Storage::Hub && file.ends_with(".safetensors") {
            let mut reply = Reply::redirect(&format!("{}/hop{path}", self.second_host));
            if self.storage != (Storage::Cdn { gives_size: false }) {
                reply = reply.with(format!("X-Linked-Size: {size}"));
            }
            if let Storage::Xet { .. } = self.storage {
                reply = reply.with(format!("X-Xet-Hash: {XET_HASH}"));
            }
            return Some(reply.with(commit).with(format!("X-Linked-Etag: {etag}")));
        }
        let start = if self.ignores_range { 0 } else { request.start() };
        let mut reply = match start {
            _ if request.header("if-none-match") == Some(&etag) => Reply::new(304, ""),
            0 => Reply::new(200, content),
            _ if start >= size => Reply::new(416, ""),
            _ => Reply::new(206, &content[start..])
                .with(format!("Content-Range: bytes {start}-{}/{size}", size - 1)),
        };
        request.file = Some(file.into());
        reply.fault = match request.method.as_str() {
            "HEAD" => self.head_faults.pop(),
            _ => self.faults.pop_if(|_| file == WEIGHTS),
        };
        Some(if request.to_hub { reply.with(commit).with(format!("ETag: {etag}")) } else { reply })
    }

    /// Xet's storage, which has the weights as one uncompressed chunk of one xorb.
    fn xet(&self, request: &Request) -> Reply {
        let weights = weights_file();
        let length = &weights.len().to_le_bytes()[..3];
        let xorb = [&[0], length, &[0], length, &weights].concat();
        if self.storage != (Storage::Xet { answers: true }) {
            return Reply { fault: Some(Fault::Silence), ..Reply::new(500, "") };
        } else if request.path == "/xorb" {
            return Reply::new(206, xorb);
        } else if request.start() >= weights.len() {
            return Reply::new(416, "");
        }
        let chunks = json!({"start": 0, "end": 1});
        let ranges = json!([{"chunks": chunks, "bytes": {"start": 0, "end": xorb.len() - 1}}]);
        let plan = json!({
            "offset_into_first_range": request.start(),
            "terms": [{"hash": XET_HASH, "unpacked_length": weights.len(), "range": chunks}],
            "xorbs": {XET_HASH: [{"url": format!("{}/xorb", self.second_host), "ranges": ranges}]},
        });
        Reply::new(200, plan.to_string())
    }

    /// The first byte that each request to Xet asked for.
    pub fn xet_starts(&self) -> Vec<usize> {
        let asks_xet = |request: &&Request| request.path.contains("/reconstructions/");
        self.requests.iter().filter(asks_xet).map(Request::start).collect()
    }
}

fn serve(state: &Arc<Mutex<State>>, to_hub: bool) -> String {
    let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), state.clone());
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let state = state.clone();
            std::thread::spawn(move || {
                let Some(mut request) = Request::read(&stream, to_hub) else { return };
                let is_head = request.method == "HEAD";
                let reply = state.lock().unwrap().answer(&mut request);
                state.lock().unwrap().requests.push(request);
                let open = reply.send(stream, is_head);
                state.lock().unwrap().open.extend(open);
            });
        }
    });
    address
}

pub fn weights_file() -> Vec<u8> {
    fs::read(fixture("llama/model").join(WEIGHTS)).unwrap()
}

fn sha256(content: &[u8]) -> String {
    Sha256::digest(content).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The two hosts, and a user's folder with an empty cache.
pub struct Hub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
    pub home: TempDir,
}

impl Hub {
    pub fn new(faults: &[Fault]) -> Self {
        let home = TempDir::new().unwrap();
        fs::write(home.path().join("data.txt"), "the cat sat on the mat").unwrap();
        let state = State {
            faults: faults.into(),
            main: 'a',
            home: home.path().into(),
            ..State::default()
        };
        let state = Arc::new(Mutex::new(state));
        state.lock().unwrap().second_host = serve(&state, false);
        Self { endpoint: serve(&state, true), state, home }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Moves `main` to a commit that differs from the fixture `case` only in the tensors of `file`,
    /// and names a folder with its files.
    pub fn push(&self, case: &str, file: &str) -> &'static str {
        let folder = self.home.path().join(NEWER);
        fs::create_dir(&folder).unwrap();
        for entry in fs::read_dir(fixture(case)).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), folder.join(entry.file_name())).unwrap();
        }
        let mut weights = fs::read(folder.join(file)).unwrap();
        let last_values = weights.len() - 64;
        weights[last_values..].fill(0);
        fs::write(folder.join(file), weights).unwrap();
        self.state().main = 'c';
        NEWER
    }

    pub fn command(&self, line: &str, env: &[(&str, &str)]) -> Command {
        let env =
            [&[("HF_ENDPOINT", self.endpoint.as_str()), ("HF_HUB_OFFLINE", "0")], env].concat();
        Run::command(self.home.path(), &format!("{line} --json --data data.txt"), &env)
    }

    pub fn run(&self, line: &str, env: &[(&str, &str)]) -> Run {
        Run(self.command(line, env).output().unwrap())
    }

    pub fn loss_of(&self, folder: &str) -> Value {
        self.run(&format!("eval --model {folder}"), &[]).json()
    }

    /// Asserts that the command evaluates the same model as the fixture's folder does.
    #[track_caller]
    pub fn assert_gives(&self, case: &str, line: &str, env: &[(&str, &str)]) {
        assert_eq!(self.run(line, env).json(), self.loss_of(&format!("@{case}/model")));
    }

    #[track_caller]
    pub fn assert_token_stayed_home(&self) {
        let state = self.state();
        assert!(state.requests.iter().any(|request| !request.to_hub));
        for request in &state.requests {
            assert_eq!(request.has_token(), request.to_hub, "{}", request.path);
        }
    }

    pub fn downloads(&self, file: &str) -> usize {
        self.state().requests.iter().filter(|request| request.is("GET", file)).count()
    }

    /// The first byte that each download of the weights asked for.
    pub fn starts(&self) -> Vec<usize> {
        let state = self.state();
        let downloads = state.requests.iter().filter(|request| request.is("GET", WEIGHTS));
        downloads.map(Request::start).collect()
    }

    pub fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hf/hub/models--me--tiny").join(path)
    }

    /// The blob of the weights, with `suffix` after its name.
    pub fn blob(&self, suffix: &str) -> PathBuf {
        self.cached(&format!("blobs/{}{suffix}", sha256(&weights_file())))
    }
}
