//! Downloads, from a stand-in for the hub on the loopback interface.

mod mock;

use std::fs;
use std::process::Stdio;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::*;
use mock::*;

const EVAL: &str = "eval --model me/tiny";
const OFFLINE: [(&str, &str); 1] = [("HF_HUB_OFFLINE", "1")];

#[test]
fn a_model_is_downloaded_once_into_pythons_layout_and_then_works_offline() {
    let (hub, offline) = (Hub::new(&[]), OFFLINE);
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
    hub.state().down = true;
    hub.assert_gives("llama", "eval --model me/tiny", &[]);
    hub.run("eval --model me/other", &[]).assert_fails(&["cannot reach the hub"]);
    hub.state().down = false;
    for fault in [Fault::Status(429, "Retry-After: 200"), Fault::Status(503, ""), Fault::Silence] {
        hub.state().head_faults = vec![fault];
        let run = hub.run(EVAL, &[("HF_HUB_ETAG_TIMEOUT", "1")]);
        assert_eq!(run.json(), hub.loss_of("@llama/model"));
        assert!(!run.stderr().contains("trying again"));
    }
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
    for fault in [Fault::FlippedBit, Fault::ErrorPage] {
        let hub = Hub::new(&[fault; 3]);
        hub.run("eval --model me/tiny", &[]).assert_fails(&[WEIGHTS, "damaged"]);
        assert!(!hub.blob("").exists() && !hub.blob(".incomplete").exists());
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
fn a_silent_server_is_tried_again_and_then_an_error() {
    let (hub, timeout) = (Hub::new(&[Fault::Silence; 7]), [("HF_HUB_DOWNLOAD_TIMEOUT", "1")]);
    hub.state().head_faults = vec![Fault::Silence];
    hub.run(EVAL, &timeout).assert_fails(&[WEIGHTS, "no answer", "HF_HUB_DOWNLOAD_TIMEOUT"]);
    assert_eq!(hub.downloads(WEIGHTS), 6);
    hub.assert_gives("llama", EVAL, &timeout);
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

#[test]
fn eight_processes_share_a_cache_whether_it_is_cold_warm_or_damaged() {
    let hub = Hub::new(&[Fault::Slow]);
    let expected = hub.loss_of("@llama/model");
    let together = || {
        let start =
            |_| hub.command(EVAL, &[]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        for child in Vec::from_iter((0..8).map(start)) {
            assert_eq!(Run(child.unwrap().wait_with_output().unwrap()).json(), expected);
        }
    };
    together();
    assert_eq!((hub.downloads("config.json"), hub.downloads(WEIGHTS)), (1, 1));
    together();
    fs::write(hub.blob(""), "cut").unwrap();
    together();
    assert_eq!((hub.downloads("config.json"), hub.downloads(WEIGHTS)), (1, 2));
}

#[test]
#[cfg(unix)]
fn a_warm_run_asks_once_and_rewrites_nothing() {
    use std::os::unix::fs::MetadataExt;
    use std::path::{Path, PathBuf};

    fn entries(path: &Path) -> Vec<(PathBuf, u64, [i64; 4])> {
        let found = fs::symlink_metadata(path).unwrap();
        let times = [found.mtime(), found.mtime_nsec(), found.ctime(), found.ctime_nsec()];
        let mut all = vec![(path.into(), found.ino(), times)];
        for entry in fs::read_dir(path).into_iter().flatten() {
            all.extend(entries(&entry.unwrap().path()));
        }
        all
    }

    // The shards are found after asking in vain for a single file.
    let (hub, line) = (Hub::new(&[]), format!("{EVAL} --revision v2"));
    hub.run(&line, &[]).json();
    let before = entries(&hub.home.path().join("hf"));
    hub.state().requests.clear();
    hub.assert_gives("llama3", &line, &[]);
    assert_eq!(entries(&hub.home.path().join("hf")), before);
    assert_eq!(hub.state().requests.len(), 1);
}

#[test]
fn new_weights_are_noticed_although_the_config_is_unchanged() {
    let hub = Hub::new(&[]);
    let old = hub.run(EVAL, &[]).json();
    let new = hub.loss_of(hub.push("llama/model", WEIGHTS));
    assert_ne!(new, old);
    assert_eq!(hub.run(EVAL, &[]).json(), new);
    assert_eq!(hub.run(EVAL, &OFFLINE).json(), new);
    assert_eq!(hub.run(&format!("{EVAL} --revision {}", "a".repeat(40)), &OFFLINE).json(), old);
    assert_eq!((hub.downloads("config.json"), hub.downloads(WEIGHTS)), (1, 2));
}

#[test]
fn a_new_adapter_is_noticed_although_its_config_is_unchanged() {
    let hub = Hub::new(&[]);
    let eval = |adapter: &str| hub.loss_of(&format!("@llama/model --adapter {adapter}"));
    let old = eval("me/tuned");
    let new = eval(hub.push("llama/adapter", "adapter_model.safetensors"));
    assert_ne!(new, old);
    assert_eq!(eval("me/tuned"), new);
    assert_eq!(hub.downloads("adapter_config.json"), 1);
}

#[test]
#[cfg(unix)]
fn pythons_shared_store_is_read_and_never_changed() {
    let hub = Hub::new(&[]);
    hub.run(EVAL, &[]).json();
    // As huggingface_hub 2 keeps a Xet file: under its Xet hash, for every repository that has it.
    let (name, cache) = (format!("blobs/{}/{XET_HASH}", &XET_HASH[..2]), hub.cached(".."));
    let shared = cache.join(&name);
    fs::create_dir_all(shared.parent().unwrap()).unwrap();
    fs::rename(hub.blob(""), &shared).unwrap();
    std::os::unix::fs::symlink(format!("../../{name}"), hub.blob("")).unwrap();

    // A commit with the same weights has them checked, and linked into its snapshot.
    hub.state().main = 'd';
    hub.assert_gives("llama", EVAL, &[]);
    assert_eq!(hub.downloads(WEIGHTS), 1);

    fs::write(&shared, "cut").unwrap();
    hub.assert_gives("llama", EVAL, &[]);
    hub.assert_gives("llama", &format!("{EVAL} --revision {}", "a".repeat(40)), &OFFLINE);
    assert_eq!(fs::read(&shared).unwrap(), b"cut");
}

#[test]
fn a_file_that_is_wrong_on_the_hub_too_is_not_fetched_again() {
    let hub = Hub::new(&[]);
    fs::write(hub.home.path().join(hub.push("llama/model", WEIGHTS)).join(WEIGHTS), "cut").unwrap();
    for _ in 0..2 {
        hub.run(EVAL, &[]).assert_fails(&["truncated"]);
    }
    assert_eq!(hub.downloads(WEIGHTS), 1);
}

#[test]
fn a_redirect_need_not_give_the_size_and_never_takes_the_token_along() {
    for storage in [Storage::Cdn { gives_size: false }, Storage::Cdn { gives_size: true }] {
        let hub = Hub::new(&[Fault::BrokenOff]);
        hub.state().storage = storage;
        hub.assert_gives("llama", "eval --model me/gated", &[("HF_TOKEN", "secret")]);
        assert_eq!(hub.starts(), [0, weights_file().len() / 2]);
        hub.assert_token_stayed_home();
    }
}

#[test]
fn a_renamed_repository_is_followed_with_the_token() {
    let hub = Hub::new(&[]);
    hub.assert_gives("llama", "eval --model me/renamed", &[("HF_TOKEN", "secret")]);
}

#[test]
fn a_redirect_within_the_hub_does_not_lend_its_etag_to_the_file() {
    let hub = Hub::new(&[]);
    let headers = "Location: /me/tiny/resolve/main/config.json\r\n\
                   ETag: 0000000000000000000000000000000000000000\r\n\
                   X-Repo-Commit: aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa";
    hub.state().head_faults = vec![Fault::Status(307, headers)];
    hub.assert_gives("llama", EVAL, &[]);
}

#[test]
fn a_busy_hub_and_dropped_connections_are_tried_again() {
    let faults = [Fault::Status(503, ""), Fault::Dropped, Fault::Status(500, "Retry-After: 0")];
    let hub = Hub::new(&faults);
    hub.state().head_faults = faults.into();
    let run = hub.run(EVAL, &[]);
    assert_eq!(run.json(), hub.loss_of("@llama/model"));
    assert_eq!(run.stderr().matches("trying again").count(), 6);
    assert_eq!(hub.downloads(WEIGHTS), 4);
}

#[test]
fn a_rate_limit_is_waited_out() {
    let hub = Hub::new(&[Fault::Status(429, "RateLimit: \"resolvers\";r=0;t=2")]);
    hub.state().head_faults = vec![Fault::Status(429, "Retry-After: 2")];
    hub.assert_gives("llama", EVAL, &[]);
    let state = hub.state();
    for (method, file) in [("HEAD", "config.json"), ("GET", WEIGHTS)] {
        let tries = state.requests.iter().filter(|request| request.is(method, file));
        let times = Vec::from_iter(tries.map(|request| request.time));
        assert!(times[1] - times[0] >= Duration::from_secs(2), "{method}");
    }
}

#[test]
fn a_hub_that_stays_busy_is_given_up() {
    let hub = Hub::new(&[Fault::Status(429, "Retry-After: 0"); 9]);
    hub.run(EVAL, &[]).assert_fails(&[WEIGHTS, "429", "Try again later"]);
    assert_eq!(hub.downloads(WEIGHTS), 6);
    for when in ["Retry-After: 3600", "Retry-After: Fri, 01 Jan 2100 00:00:00 GMT"] {
        let hub = Hub::new(&[Fault::Status(429, when)]);
        hub.run(EVAL, &[]).assert_fails(&["429", "Try again in", "seconds"]);
    }
}

#[test]
fn a_download_goes_on_from_where_it_broke_off_however_often() {
    let hub = Hub::new(&[[Fault::BrokenOff; 8].as_slice(), &[Fault::Stalled]].concat());
    hub.assert_gives("llama", EVAL, &[("HF_HUB_DOWNLOAD_TIMEOUT", "2")]);
    let (starts, size) = (hub.starts(), weights_file().len());
    assert_eq!(starts.len(), 10);
    assert!(starts.windows(2).all(|pair| pair[1] == pair[0] + (size - pair[0]) / 2), "{starts:?}");
}

/// Leaves the first half of the weights in the cache, as a process does that is killed.
fn kill_halfway(hub: &Hub) -> usize {
    hub.state().faults = vec![Fault::Stalled];
    let mut child = hub.command(EVAL, &[]).stderr(Stdio::null()).spawn().unwrap();
    let (half, started) = (weights_file().len() / 2, Instant::now());
    let has_half = || fs::read(hub.blob(".incomplete")).is_ok_and(|bytes| bytes.len() == half);
    while !has_half() && started.elapsed() < Duration::from_secs(30) {
        std::thread::sleep(Duration::from_millis(20));
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(has_half());
    half
}

#[test]
fn the_next_process_resumes_a_download() {
    let hub = Hub::new(&[]);
    let half = kill_halfway(&hub);
    hub.run(EVAL, &OFFLINE).assert_fails(&[WEIGHTS, "HF_HUB_OFFLINE"]);
    hub.assert_gives("llama", EVAL, &[]);
    assert_eq!(hub.starts(), [0, half]);
    assert!(!hub.blob(".incomplete").exists());
}

#[test]
fn a_server_may_ignore_the_range() {
    let hub = Hub::new(&[Fault::BrokenOff]);
    hub.state().ignores_range = true;
    hub.assert_gives("llama", EVAL, &[]);
    assert_eq!(hub.starts(), [0, weights_file().len() / 2]);

    // Then a connection that always stalls at one place never gets further.
    let hub = Hub::new(&[Fault::Stalled; 9]);
    hub.state().ignores_range = true;
    hub.run(EVAL, &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")]).assert_fails(&[WEIGHTS, "no answer"]);
    assert_eq!(hub.downloads(WEIGHTS), 7);
}

#[test]
fn a_partial_file_is_checked_like_any_download() {
    let size = weights_file().len();
    for (partial, starts) in [
        (vec![7; 100], vec![100, 0]),
        (vec![7; size + 1], vec![size + 1, 0]),
        (weights_file(), vec![]),
    ] {
        let hub = Hub::new(&[]);
        fs::create_dir_all(hub.cached("blobs")).unwrap();
        fs::write(hub.blob(".incomplete"), partial).unwrap();
        hub.assert_gives("llama", EVAL, &[]);
        assert_eq!(hub.starts(), starts);
    }
}

#[test]
fn xet_resumes_and_never_sees_the_token() {
    let hub = Hub::new(&[]);
    let half = kill_halfway(&hub);
    hub.state().requests.clear();
    hub.state().storage = Storage::Xet { answers: true };
    hub.assert_gives("llama", EVAL, &[("HF_TOKEN", "secret")]);
    assert_eq!(hub.downloads(WEIGHTS), 0, "the rest came over plain HTTP");
    assert_eq!(hub.state().xet_starts().iter().min(), Some(&half));
    hub.assert_token_stayed_home();
}

#[test]
fn xet_can_be_turned_off() {
    let hub = Hub::new(&[]);
    hub.state().storage = Storage::Xet { answers: true };
    hub.assert_gives("llama", EVAL, &[("HF_HUB_DISABLE_XET", "1")]);
    assert_eq!((hub.starts(), hub.state().xet_starts()), (vec![0], vec![]));
}

#[test]
fn plain_http_takes_over_when_xet_is_silent_for_the_timeout() {
    let hub = Hub::new(&[]);
    hub.state().storage = Storage::Xet { answers: false };
    let started = Instant::now();
    hub.assert_gives(
        "llama3",
        &format!("{EVAL} --revision v2"),
        &[("HF_HUB_DOWNLOAD_TIMEOUT", "2")],
    );
    assert!(started.elapsed() < Duration::from_secs(40));
    let state = hub.state();
    assert!(!state.xet_starts().is_empty());
    let tokens = state.requests.iter().filter(|request| request.path.contains("xet-read-token"));
    assert_eq!(tokens.count(), 1, "Xet was tried again for the other shards");
}

#[test]
fn names_that_would_leave_the_cache_are_refused() {
    let hub = Hub::new(&[]);
    hub.run(&format!("{EVAL} --revision ../v2"), &[]).assert_fails(&["no branch, tag or commit"]);
    for headers in [
        "ETag: \"../x\"\r\nX-Repo-Commit: aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa",
        "ETag: \"x\"\r\nX-Repo-Commit: ..",
    ] {
        hub.state().head_faults = vec![Fault::Status(200, headers)];
        hub.run(EVAL, &[]).assert_fails(&["X-Repo-Commit", "HF_ENDPOINT"]);
    }
    assert!(!hub.cached("").exists());
}

#[test]
fn a_refusal_after_the_branch_has_moved_names_the_commit_from_training() {
    let (hub, commit) = (Hub::new(&[]), format!("--revision {}", "a".repeat(40)));
    let train = "train --model me/tiny --steps 2 --out a --resume";
    hub.run(train, &[]).json();
    let then = hub.run("eval --adapter a", &[]).json();
    assert!(read_json(hub.home.path().join("a/adapter_config.json"))["revision"].is_null());
    let newer = hub.home.path().join(hub.push("llama/model", WEIGHTS));
    for line in ["eval --adapter a", train] {
        hub.run(line, &[]).assert_fails(&["other weights", &commit]);
    }
    edit_json(newer.join("config.json"), json!({ "use_cache": false }));
    hub.run(train, &[]).assert_fails(&["config.json", &commit]);
    assert_eq!(hub.run(&format!("eval --adapter a {commit}"), &[]).json(), then);
    hub.run(&format!("{train} {commit}"), &[]).json();
    forget(hub.home.path().join("a/adapter_model.safetensors"), "commit");
    hub.run("eval --adapter a", &[]).assert_fails(&["commit from training as --revision"]);
}

#[test]
fn an_adapter_without_a_record_is_compared_with_the_cached_model_that_it_names() {
    let (hub, peft) = (Hub::new(&[]), copy("llama/adapter"));
    let name = json!({ "base_model_name_or_path": "me/tiny" });
    edit_json(peft.path().join("adapter_config.json"), name);
    let eval = |model: &str| {
        hub.run(&format!("eval --adapter {} --model {model}", peft.path().display()), &[])
    };
    let stretched = copy("llama/model");
    let theta = json!({ "rope_parameters": { "rope_theta": 5e5 } });
    edit_json(stretched.path().join("config.json"), theta);
    let stretched = stretched.path().display().to_string();

    let expected = eval("@llama/model").json();
    eval("me/twin").assert_fails(&["me/tiny", "me/twin", "--allow-other-base"]);
    assert_eq!(eval("me/twin --allow-other-base").json(), expected);
    assert!(!hub.cached("").exists());
    for model in ["me/tiny", "me/twin", "@llama/model"] {
        assert_eq!(eval(model).json(), expected);
    }
    eval(&stretched).assert_fails(&["`rope_theta`"]);

    hub.run("train --model me/tiny --steps 1 --out old", &[]).json();
    forget(hub.home.path().join("old/adapter_model.safetensors"), "maths");
    hub.run(&format!("eval --adapter old --model {stretched}"), &[])
        .assert_fails(&["`rope_theta`"]);

    let newer = hub.push("llama/model", WEIGHTS);
    for model in [newer, "me/twin"] {
        eval(model).assert_fails(&["other weights", "--allow-other-base"]);
    }
}

#[test]
fn optional_files_count_as_absent_while_the_hub_is_down_and_required_ones_do_not() {
    let hub = Hub::new(&[]);
    let (expected, commit) = (hub.run(EVAL, &[]).json(), "a".repeat(40));
    hub.run("train --model me/tiny --steps 1 --out a", &[]).json();
    fs::remove_dir_all(hub.cached(".no_exist")).unwrap();
    let busy = || {
        let mut state = hub.state();
        state.busy = true;
        state.requests.clear();
    };
    for line in [EVAL.into(), format!("{EVAL} --revision {commit}")] {
        busy();
        assert_eq!(hub.run(&line, &[]).json(), expected);
        assert!(hub.state().requests.len() <= 2);
    }
    busy();
    let env = [("HF_ENDPOINT", &*hub.endpoint), ("HF_HUB_OFFLINE", "0")];
    Run::new(hub.home.path(), "merge --json --adapter a --out merged", &env).json();
    assert!(hub.state().requests.len() <= 2 && !hub.cached(".no_exist").exists());

    let tree = hub.cached(&format!("trees/{commit}.json"));
    fs::create_dir(hub.cached("trees")).unwrap();
    let files = json!({ "format_version": 1, "files": { "special_tokens_map.json": {} } });
    fs::write(&tree, files.to_string()).unwrap();
    busy();
    hub.run(EVAL, &[]).assert_fails(&["special_tokens_map.json", "503"]);
    fs::remove_file(tree).unwrap();
    for file in ["tokenizer.json", WEIGHTS] {
        let (path, aside) =
            (hub.cached(&format!("snapshots/{commit}/{file}")), hub.cached("aside"));
        fs::rename(&path, &aside).unwrap();
        busy();
        hub.run(EVAL, &[]).assert_fails(&["503"]);
        fs::rename(aside, path).unwrap();
    }
}
