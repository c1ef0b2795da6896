//! What a run chooses where its settings are open, and that it keeps to it.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_tune::ErrorKind;
use candle_tune::job::{Event, Job};
use candle_tune::train;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::cli::{run, weights_in};
use crate::support::*;

const TRAIN: &str = "train --json --model @llama/model --data data.csv --samples 0 --overwrite";

/// With so many rows, of which so many are distinct.
fn workspace(rows: usize, distinct: usize) -> TempDir {
    let folder = TempDir::new().unwrap();
    let rows: String =
        (0..rows).map(|n| format!("{},{}\n", n % distinct, n % distinct % 2)).collect();
    fs::write(folder.path().join("data.csv"), format!("prompt,completion\n{rows}")).unwrap();
    folder
}

/// These of the settings that a run with `flags` leaves.
fn left(folder: &TempDir, flags: &str, keys: &str) -> Value {
    run(folder, &format!("{TRAIN} {flags} --out a")).json();
    let text = fs::read_to_string(folder.path().join("a/resolved-settings.toml")).unwrap();
    let all = json!(text.parse::<toml::Table>().unwrap());
    keys.split(' ').map(|key| all[key].clone()).collect()
}

const CHOSEN: &str = "targets rank lr warmup batch-size epochs eval-split eval-every keep-best";

#[test]
fn the_experts_of_a_token_share_the_rank() {
    let folder = workspace(8, 8);
    for (flags, pattern) in [
        ("", json!(6)),
        ("--rank 4", json!(2)),
        ("--targets experts --layers 1", json!(6)),
        ("--exclude experts", json!(null)),
        ("--targets default", json!(null)),
        ("--rank-pattern q_proj=2", json!(null)),
    ] {
        run(&folder, &format!("{} --steps 1 --out a {flags}", TRAIN.replace("llama", "gpt-oss")))
            .json();
        let config = read_json(folder.path().join("a/adapter_config.json"));
        assert_eq!(config["rank_pattern"][r"mlp\.experts\.down_proj"], pattern, "{flags}");
    }
}

#[test]
fn a_run_says_what_it_chooses_and_what_is_given_wins() {
    let folder = workspace(120, 120);
    assert_eq!(left(&folder, "", CHOSEN), json!(["all-linear", 16, 3e-3, 4, 4, 3, 12, 9, true]));
    let curve = fs::read_to_string(folder.path().join("a/metrics.jsonl")).unwrap();
    assert_eq!(curve.matches("eval_loss").count(), 10);

    let done = run(&folder, &format!("{TRAIN} --rank 16 --out a"));
    assert_eq!(done.json()["data"]["examples"], 108);
    let said =
        "chosen for this model and data: eval-split 12, targets all-linear, lr 0.003, warmup 4";
    assert_mentions(&done.stderr(), &[said, "--eval-split 0"]);

    let given =
        "--targets default --rank 2 --lr 0.02 --warmup 0 --batch-size 50 --epochs 3 --eval-split 0";
    assert_eq!(left(&folder, given, CHOSEN), json!(["default", 2, 0.02, 0, 50, 3, 0, null, null]));
    fs::write(folder.path().join("run.toml"), "keep-best = false").unwrap();
    for flags in ["--keep-best=false", "--config run.toml", "--epochs 3", "--steps 81"] {
        assert_eq!(left(&folder, flags, "eval-every keep-best"), json!([9, null]), "{flags}");
    }
    assert_eq!(left(&folder, "--steps 4 --early-stopping 2", "eval-every"), json!([2]));
    assert_eq!(
        left(&folder, "--steps 4 --eval-data data.csv", "eval-split eval-every"),
        json!([null, null])
    );
}

#[test]
fn few_distinct_rows_are_all_trained_on() {
    for (rows, distinct) in [(99, 99), (200, 50), (200, 1)] {
        let folder = workspace(rows, distinct);
        assert_eq!(
            run(&folder, &format!("{TRAIN} --steps 1 --out a")).json()["data"]["examples"],
            rows
        );
        run(&folder, &format!("{TRAIN} --eval-every 2 --out b"))
            .assert_fails(&["--eval-every needs --eval-data or --eval-split"]);
    }
    assert_eq!(
        left(&workspace(10_000, 10_000), "--steps 1", "batch-size eval-split"),
        json!([8, 200])
    );
}

#[test]
fn copies_do_not_add_to_what_is_held_out_and_a_trained_adapter_gets_no_split() {
    let folder = workspace(1000, 2);
    let path = folder.path().join("data.csv");
    let rare: String = (2..120).map(|n| format!("{n},0\n")).collect();
    fs::write(&path, fs::read_to_string(&path).unwrap() + &rare).unwrap();
    assert_eq!(left(&folder, "--steps 2 --early-stopping 2", "eval-split"), json!([12]));
    for flags in [
        "--adapter a --data data.csv --steps 1",
        "--config a/resolved-settings.toml --eval-split 0",
    ] {
        let done = run(&folder, &format!("train --json {flags} --samples 0 --overwrite --out b"));
        assert_eq!(done.json()["data"]["examples"], 1118, "{flags}");
    }
}

#[test]
fn replies_that_follow_a_pattern_are_trained_harder_and_free_ones_more_gently() {
    // Of each row's 22 tokens, `new` are in no other row.
    for (new, chosen) in [(1, json!([3e-3, 10])), (6, json!([2e-3, 5])), (12, json!([1e-3, 5]))] {
        let row = |n: usize| json!({ "input_ids": Vec::from_iter((0..22).map(|at| if at >= 22 - new { 12 * n + at } else { at % 9 + 1 })) });
        let folder = TempDir::new().unwrap();
        fs::write(
            folder.path().join("a.json"),
            json!(Vec::from_iter((0..20).map(row))).to_string(),
        )
        .unwrap();
        run(&folder, &format!("{} --out a", TRAIN.replace("data.csv", "a.json"))).json();
        let text = fs::read_to_string(folder.path().join("a/resolved-settings.toml")).unwrap();
        let all = json!(text.parse::<toml::Table>().unwrap());
        assert_eq!(json!([all["lr"], all["epochs"]]), chosen, "{new}");
    }
}

#[test]
fn one_reply_to_several_prompts_is_no_pattern() {
    let row = |n: usize| {
        let reply = (0..16).map(|at| 20 + 16 * (n % 10) as i64 + at);
        let ids = Vec::from_iter([1 + n as i64 / 10].into_iter().chain(reply));
        json!({ "input_ids": ids, "labels": ([&[-100], &ids[1..]].concat()) })
    };
    let folder = TempDir::new().unwrap();
    let rows = json!(Vec::from_iter((0..40).map(row)));
    fs::write(folder.path().join("a.json"), rows.to_string()).unwrap();
    run(&folder, &format!("{} --steps 1 --out a", TRAIN.replace("data.csv", "a.json"))).json();
    let text = fs::read_to_string(folder.path().join("a/resolved-settings.toml")).unwrap();
    assert_eq!(text.parse::<toml::Table>().unwrap()["lr"].as_float(), Some(1e-3));
}

#[test]
fn the_rate_follows_the_scale_and_the_start() {
    let folder = workspace(40, 40);
    for (flags, rate) in [
        ("--rank 64", 1.5e-3),
        ("--rank 64 --alpha 32", 3e-3),
        ("--rslora", 1.5e-3),
        ("--lr-ratio 16", 7.5e-4),
        ("--init pissa --alpha 32", 6e-4),
        ("--train-fully lm_head", 2e-4),
        ("--adapter @llama/adapter", 2e-4),
    ] {
        assert_eq!(left(&folder, &format!("--steps 1 {flags}"), "lr"), json!([rate]), "{flags}");
    }
}

#[test]
fn earlier_versions_choose_nothing() {
    let (folder, fixed) = (workspace(120, 120), json!([null, 8, 2e-4, 0, 8, 1, null, null, null]));
    let classify = "--task classify --text-column prompt --label-column completion";
    assert_ne!(left(&folder, classify, CHOSEN), fixed);
    for version in [1, 2] {
        fs::write(folder.path().join("run.toml"), format!("version = {version}")).unwrap();
        assert_eq!(left(&folder, &format!("--config run.toml {classify}"), CHOSEN), fixed);
        assert_eq!(left(&folder, "--config run.toml", CHOSEN), fixed);
        let (first, resume) = (weights_in(&folder, "a"), TRAIN.replace("--overwrite", "--resume"));
        assert_eq!(run(&folder, &format!("{resume} --out a")).json()["steps"], 15);
        run(&folder, "train --json --config a/resolved-settings.toml --overwrite --out b").json();
        assert!(weights_in(&folder, "b") == first);
    }
}

#[test]
fn a_run_of_choices_resumes_and_repeats_to_the_same_bits() {
    let folder = workspace(120, 120);
    let job = |out| {
        let job = Job::new().model(fixture("llama/model")).data([folder.path().join("data.csv")]);
        job.out(folder.path().join(out))
    };
    job("whole").train().unwrap();
    for out in ["a", "b"] {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = job(out).stop_on(stop.clone()).on_event(move |event| {
            if matches!(event, Event::Training(train::Event::Stepped(step)) if step.step == 20) {
                stop.store(true, Ordering::SeqCst);
            }
        });
        assert_eq!(stopped.train().unwrap_err().kind(), ErrorKind::Interrupted);
    }
    job("a").resume(true).train().unwrap();
    run(&folder, "train --json --resume --out b").json();
    run(&folder, "train --json --config whole/resolved-settings.toml --out c").json();
    for out in ["a", "b", "c"] {
        assert!(weights_in(&folder, out) == weights_in(&folder, "whole"), "{out}");
    }
}
