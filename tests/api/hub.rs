//! Downloads, from a stand-in for the hub on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::support::*;

const WEIGHTS: &str = "model.safetensors";

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    FlippedBit,
    ErrorPage,
    BrokenOff,
    Silence,
}

#[derive(Default)]
struct State {
    /// What happens to the next downloads of the weights.
    faults: Vec<Fault>,
    downloads: Vec<String>,
    silent: Vec<TcpStream>,
    down: bool,
}

/// Serves `me/tiny` and `me/gated`: the Llama fixture on `main`, and the sharded one on `v2`.
/// `me/tuned` has their adapters.
struct Hub {
    endpoint: String,
    state: Arc<Mutex<State>>,
    home: TempDir,
}

fn answer(mut stream: TcpStream, state: &mut State) {
    let request: Vec<_> = BufReader::new(&stream)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    if state.down {
        return;
    }
    let mut parts: Vec<_> =
        request.iter().take(1).flat_map(|line| line.split([' ', '/'])).collect();
    let is_data = parts.get(2) == Some(&"datasets");
    parts.retain(|part| !["datasets", "splits"].contains(part));
    let [method, "", "me", repo, "resolve", revision, file, ..] = parts[..] else { return };
    let (case, commit) = if revision == "v2" || revision.starts_with('b') {
        ("llama3", "b".repeat(40))
    } else {
        ("llama", "a".repeat(40))
    };
    let folder = if repo == "tuned" { "adapter" } else { "model" };
    let content = fs::read(fixture(case).join(folder).join(file)).ok().filter(|_| repo != "absent");
    let content = if is_data {
        (file == "train.csv").then(|| b"text\nthe cat sat".to_vec())
    } else {
        content
    };
    let has_token =
        request.iter().any(|line| line.eq_ignore_ascii_case("authorization: Bearer secret"));
    let (status, mut body) = match content {
        _ if repo == "gated" && !has_token => (401, Vec::new()),
        Some(content) => (200, content),
        None => (404, Vec::new()),
    };
    let hash: String = Sha256::digest(&body).iter().map(|byte| format!("{byte:02x}")).collect();
    let mut length = body.len();
    if method == "GET" {
        state.downloads.push(file.into());
        match state.faults.pop_if(|_| file == WEIGHTS) {
            Some(Fault::FlippedBit) => body[length - 4] ^= 1,
            Some(Fault::ErrorPage) => (body, length) = (b"<html>".into(), 6),
            Some(Fault::BrokenOff) => body.truncate(length / 2),
            Some(Fault::Silence) => return state.silent.push(stream),
            None => {}
        }
    } else {
        body.clear();
    }
    let head = format!(
        "HTTP/1.1 {status} X\r\nContent-Length: {length}\r\nETag: \"{hash}\"\r\nX-Repo-Commit: {commit}\r\nConnection: close\r\n\r\n"
    );
    let _ = stream.write_all(&[head.as_bytes(), &body].concat());
}

impl Hub {
    fn new(faults: &[Fault]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { faults: faults.into(), ..State::default() }));
        let shared = state.clone();
        std::thread::spawn(move || {
            listener
                .incoming()
                .flatten()
                .for_each(|stream| answer(stream, &mut shared.lock().unwrap()))
        });
        let home = TempDir::new().unwrap();
        fs::write(home.path().join("data.txt"), "the cat sat on the mat").unwrap();
        Self { endpoint, state, home }
    }

    fn run(&self, line: &str, env: &[(&str, &str)]) -> Run {
        let env =
            [&[("HF_ENDPOINT", self.endpoint.as_str()), ("HF_HUB_OFFLINE", "0")], env].concat();
        Run::new(self.home.path(), &format!("{line} --json --data data.txt"), &env)
    }

    /// Asserts that the command evaluates the same model as the fixture's folder does.
    #[track_caller]
    fn assert_gives(&self, case: &str, line: &str, env: &[(&str, &str)]) {
        assert_eq!(
            self.run(line, env).json(),
            self.run(&format!("eval --model @{case}/model"), &[]).json()
        );
    }

    fn downloads(&self, file: &str) -> usize {
        self.state.lock().unwrap().downloads.iter().filter(|name| *name == file).count()
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hf/hub/models--me--tiny").join(path)
    }
}

#[test]
fn a_model_is_downloaded_once_into_pythons_layout_and_then_works_offline() {
    let (hub, offline) = (Hub::new(&[]), [("HF_HUB_OFFLINE", "1")]);
    hub.run("eval --model me/tiny", &offline).assert_fails(&["me/tiny", "HF_HUB_OFFLINE"]);
    assert_eq!(hub.downloads("config.json"), 0);
    assert_eq!(
        hub.run("eval --model me/tiny", &[])
            .stderr()
            .matches("downloading model.safetensors")
            .count(),
        1
    );
    assert!(!hub.run("eval --model me/tiny", &[]).stderr().contains("downloading"));
    hub.assert_gives("llama", "eval --model me/tiny", &offline);
    assert_eq!(hub.downloads(WEIGHTS), 1);
    let commit = fs::read_to_string(hub.cached("refs/main")).unwrap();
    assert!(hub.cached(&format!("snapshots/{commit}/{WEIGHTS}")).is_file());
}

#[test]
fn the_cache_serves_when_the_hub_is_down() {
    let hub = Hub::new(&[]);
    hub.run("eval --model me/tiny", &[]).json();
    hub.state.lock().unwrap().down = true;
    hub.assert_gives("llama", "eval --model me/tiny", &[]);
    hub.run("eval --model me/other", &[]).assert_fails(&["cannot reach the hub"]);
}

#[test]
fn a_revision_is_honoured_and_travels_with_the_adapter() {
    let hub = Hub::new(&[]);
    hub.assert_gives("llama3", "eval --model me/tiny --revision v2", &[]);
    hub.run("train --model me/tiny --revision v2 --lr 0 --out a", &[]).json();
    hub.assert_gives("llama3", "eval --adapter a", &[]);
}

#[test]
fn an_adapter_comes_from_the_hub_too() {
    let hub = Hub::new(&[]);
    let eval = |case: &str, adapter: &str, env| {
        hub.run(&format!("eval --model @{case}/model --adapter {adapter}"), env)
    };
    let offline = [("HF_HUB_OFFLINE", "1")];
    eval("llama", "me/tuned", &offline[..]).assert_fails(&[
        "me/tuned",
        "adapter",
        "HF_HUB_OFFLINE",
    ]);
    for env in [&[][..], &offline] {
        assert_eq!(
            eval("llama", "me/tuned", env).json(),
            eval("llama", "@llama/adapter", env).json()
        );
    }
    assert_eq!(hub.downloads("adapter_model.safetensors"), 1);
    assert_eq!(
        eval("llama3", "me/tuned@v2", &[]).json(),
        eval("llama3", "@llama3/adapter", &[]).json()
    );
    eval("llama", "me/tiny", &[]).assert_fails(&["no folder `me/tiny`", "adapter_config.json"]);
    eval("llama", "me/tuned@..", &[]).assert_fails(&["no adapter folder"]);
    for line in ["inspect me/tuned", "merge --model @llama/model --adapter me/tuned --out merged"] {
        Run::new(hub.home.path(), &format!("{line} --json"), &[]).json();
    }
}

#[test]
fn gated_and_missing_models_are_explained() {
    let hub = Hub::new(&[]);
    hub.run("eval --model me/absent", &[]).assert_fails(&["me/absent", "no such model"]);
    hub.run("eval --model me/gated", &[]).assert_fails(&["me/gated", "gated", "HF_TOKEN"]);
    hub.assert_gives("llama", "eval --model me/gated", &[("HF_TOKEN", "secret\r\n")]);
    hub.assert_gives("llama", "eval --model me/gated", &[]); // from the cache

    let hub = Hub::new(&[]);
    fs::write(hub.home.path().join("token"), "secret\n").unwrap();
    let home = [("HOME", hub.home.path().to_str().unwrap()), ("HF_HOME", "~")];
    hub.assert_gives("llama", "eval --model me/gated", &home);
}

#[test]
fn a_damaged_download_is_fetched_again_and_never_kept() {
    for fault in [Fault::FlippedBit, Fault::ErrorPage, Fault::BrokenOff] {
        let hub = Hub::new(&[fault; 3]);
        hub.run("eval --model me/tiny", &[]).assert_fails(&[WEIGHTS, "damaged"]);
        let small_files = hub.state.lock().unwrap().downloads.len() - 2;
        assert_eq!(fs::read_dir(hub.cached("blobs")).unwrap().count(), small_files);
        hub.run("eval --model me/tiny", &[("HF_HUB_OFFLINE", "1")])
            .assert_fails(&[WEIGHTS, "HF_HUB_OFFLINE"]);
        hub.assert_gives("llama", "eval --model me/tiny", &[]);
        assert_eq!(hub.downloads(WEIGHTS), 4);
    }
}

#[test]
fn a_damaged_file_in_the_cache_is_replaced() {
    let hub = Hub::new(&[]);
    hub.run("eval --model me/tiny", &[]).json();
    fs::write(hub.cached(&format!("snapshots/{}/{WEIGHTS}", "a".repeat(40))), "cut").unwrap();
    hub.run("eval --model me/tiny", &[("HF_HUB_OFFLINE", "1")]).assert_fails(&["truncated"]);
    hub.assert_gives("llama", "eval --model me/tiny", &[]);
}

#[test]
fn a_silent_server_is_an_error_and_no_hang() {
    let hub = Hub::new(&[Fault::Silence]);
    hub.run("eval --model me/tiny", &[("HF_HUB_DOWNLOAD_TIMEOUT", "2")])
        .assert_fails(&["no answer for 2 seconds"]);
}

#[test]
fn a_data_sets_file_is_downloaded_once() {
    let hub = Hub::new(&[]);
    let line = "preview --model @llama/model --data hf://datasets/me/rows/splits/train.csv";
    for offline in ["0", "0", "1"] {
        assert_eq!(
            hub.run(line, &[("HF_HUB_OFFLINE", offline)]).json()["shown"][0]["text"],
            "the cat sat<|endoftext|>"
        );
    }
    assert_eq!(hub.downloads("train.csv"), 1);
    assert!(hub.home.path().join("hf/hub/datasets--me--rows/refs/main").exists());
    hub.run(&line.replace("train", "test"), &[]).assert_fails(&["me/rows", "splits/test.csv"]);
    hub.run(&line.replace("splits", ".."), &[]).assert_fails(&["hf://datasets/OWNER/NAME/FILE"]);
}
