//! `train --task dpo`, `kto` and `grpo`, and reward commands.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::cli::{run, weights_in};
use crate::support::*;

const TRAIN: &str = "train --json --model @llama/model --lr 0.01 --warmup 0";
const GRPO: &str = "--task grpo --data pairs.jsonl --max-tokens 4 --generations 3";

fn workspace() -> TempDir {
    let folder = TempDir::new().unwrap();
    for name in ["pairs", "marked"] {
        let rows = expected("objectives")[name].as_array().unwrap().clone();
        let lines = String::from_iter(rows.iter().map(|row| format!("{row}\n")));
        fs::write(folder.path().join(format!("{name}.jsonl")), lines).unwrap();
    }
    folder
}

fn text_in(folder: &TempDir, path: &str) -> String {
    fs::read_to_string(folder.path().join(path)).unwrap()
}

/// With a shell script for its reward.
fn rewarded(folder: &TempDir, line: &str, script: &str) -> Run {
    fs::write(folder.path().join("my reward.sh"), script).unwrap();
    let mut command = Run::command(folder.path(), line, &[]);
    Run(command.args(["--reward-command", "sh 'my reward.sh' secret-key"]).output().unwrap())
}

#[test]
fn supervised_then_dpo_then_export() {
    let folder = workspace();
    run(&folder, &format!("{TRAIN} --data pairs.jsonl --out x")).assert_fails(&["--task dpo"]);
    run(
        &folder,
        &format!("{TRAIN} --data pairs.jsonl --completion-column chosen --steps 3 --out a"),
    )
    .json();
    let data = "--task dpo --data pairs.jsonl";
    run(&folder, &format!("train --adapter a {data} --out a --overwrite"))
        .assert_fails(&["reference", "another --out"]);
    let line = format!(
        "train --json --adapter a {data} --eval-data pairs.jsonl --lr 0.01 --steps 10 --out b"
    );
    let tuned = run(&folder, &line).json();
    let number = |key: &str| tuned[key].as_f64().unwrap();
    // The reference is the adapter that the run began with.
    assert!((number("eval_loss_before") - 2_f64.ln()).abs() < 1e-7);
    assert!(number("eval_loss_after") < 0.5 && number("eval_margin") > 0.5, "{tuned}");
    assert_eq!(tuned["eval_accuracy"], 1.0);
    assert_mentions(&text_in(&folder, "b/report.html"), &["chosen_reward", "eval_margin"]);
    assert_mentions(
        &text_in(&folder, "b/resolved-settings.toml"),
        &["beta = 0.1", "loss-type = \"sigmoid\""],
    );

    run(&folder, "merge --json --adapter b --out merged").json();
    let loss = |of: &str| {
        let line = format!("eval --json {of} --data pairs.jsonl --completion-column chosen");
        run(&folder, &line).json()["loss"].as_f64().unwrap()
    };
    assert!((loss("--adapter b") - loss("--model merged")).abs() < 1e-4);
}

#[test]
fn eval_and_preview_take_each_task() {
    let folder = workspace();
    for (flags, rewards, key, trained) in [
        ("--task dpo --data pairs.jsonl", "--beta 0.3", "margin", "eval_margin"),
        ("--task kto --data marked.jsonl", "", "loss", "eval_loss_after"),
        (
            "--task grpo --data pairs.jsonl",
            "--reward length:2,regex:[a-m]{1,2} --max-tokens 4",
            "reward",
            "reward_after",
        ),
    ] {
        let data = flags.rsplit(' ').next().unwrap();
        let line = format!(
            "{TRAIN} {flags} {rewards} --eval-data {data} --steps 3 --quantize nf4 --out a --overwrite"
        );
        let (tuned, eval) =
            (run(&folder, &line).json(), format!("eval --json --adapter a {flags} {rewards}"));
        assert!(tuned[trained].is_f64());
        assert_eq!(run(&folder, &eval).json()[key], tuned[trained], "{flags}");
        let preview = run(&folder, &format!("preview --json --model @llama/model {flags}")).json();
        assert_eq!((&preview["examples"], &preview["shown"][0]["line"]), (&json!(4), &json!(1)));
    }
    let shown = run(&folder, "preview --model @llama/model --task dpo --data pairs.jsonl").0.stdout;
    assert_mentions(
        &String::from_utf8(shown).unwrap(),
        &["chosen:\nthe sky is⟦ blue", "rejected:\nthe sky is⟦ green"],
    );
}

#[test]
fn a_killed_run_of_each_task_ends_bit_identical() {
    for flags in [
        "--task dpo --data pairs.jsonl --sft-weight 0.2",
        "--task kto --data marked.jsonl",
        &format!("{GRPO} --reward regex:[a-m] --iterations 2 --beta 0.1"),
    ] {
        let folder = workspace();
        let line = format!(
            "train --json --model @llama/model --adapter @llama/adapter {flags} --lr 0.003 --batch-size 2 --steps 60 --save-every 3 --resume"
        );
        run(&folder, &format!("{line} --out a")).json();
        let logged = || {
            fs::read_to_string(folder.path().join("b/metrics.jsonl"))
                .map_or(0, |it| it.lines().count())
        };
        for steps in [5, 20, 35] {
            let mut command = Run::command(folder.path(), &format!("{line} --out b"), &[]);
            let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
            while logged() < steps && child.try_wait().unwrap().is_none() {
                std::thread::sleep(Duration::from_micros(100));
            }
            child.kill().unwrap();
            child.wait().unwrap();
        }
        let resumed = run(&folder, "train --json --resume --out b");
        assert_eq!(resumed.json()["steps"], 60);
        assert_mentions(&resumed.stderr(), &["resuming after step"]);
        assert!(weights_in(&folder, "a") == weights_in(&folder, "b"), "{flags}");
    }
}

#[test]
fn a_reward_command_starts_once_and_gets_each_row_as_json() {
    let folder = workspace();
    let row = json!({ "prompt": "$(touch x) `touch x`\n", "completion": "own", "tests": [1, { "a": null }] });
    fs::write(folder.path().join("pairs.jsonl"), row.to_string()).unwrap();
    let script = r#"echo started >> log; while read -r line; do printf '%s\n' "$line" >> log; echo " ${#line}.0"; done"#;
    let line = format!("{TRAIN} {GRPO} --steps 2 --reward length --reward-weights 0.5,2 --out a");
    let tuned = rewarded(&folder, &line, script).json();
    let log = text_in(&folder, "log");
    let rows = Vec::from_iter(
        log.lines().skip(1).map(|line| serde_json::from_str::<Value>(line).unwrap()),
    );
    assert_eq!(rows.len(), 1 + 2 * 3 + 1);
    for given in &rows {
        assert_eq!(
            [&given["prompt"], &given["tests"], &given["expected_completion"]],
            [&row["prompt"], &row["tests"], &row["completion"]]
        );
        assert!(given["completion"].is_string());
    }
    let number = |key: &str| tuned[key].as_f64().unwrap();
    assert_eq!(
        number("reward_after"),
        0.5 * number("eval_length_reward") + 2.0 * number("eval_command_reward")
    );
    assert!(!folder.path().join("x").exists());
    assert!(
        !(text_in(&folder, "a/README.md") + &text_in(&folder, "a/report.html"))
            .contains("secret-key")
    );
}

#[test]
fn a_command_that_dies_hangs_or_babbles_ends_the_run_with_a_checkpoint() {
    let folder = workspace();
    let line = format!("{TRAIN} {GRPO} --steps 3 --resume");
    let script = |fault: &str| {
        format!(
            "n=0; while read -r line; do n=$((n+1)); [ $n = 20 ] && {{ {fault}; }}; echo ${{#line}}; done"
        )
    };
    rewarded(&folder, &format!("{line} --out whole"), &script("true")).json();
    for (out, fault, words) in [
        ("dies", "exit 3", "it has ended (exit status: 3)"),
        ("hangs --reward-timeout 2", "sleep 600", "no answer within 2s"),
        ("babbles", "echo thinking", "it printed \"thinking\", which is not a number"),
        ("nan", "echo nan", "it gave NaN"),
    ] {
        let line = format!("{line} --out {out}");
        rewarded(&folder, &line, &script(fault)).assert_fails(&[
            words,
            "saved after step 1 of 3",
            "--resume",
        ]);
        rewarded(&folder, &line, &script("true")).json();
        assert!(
            weights_in(&folder, "whole") == weights_in(&folder, out.split(' ').next().unwrap()),
            "{out}"
        );
    }
    let late = "echo 100; while read -r line; do sleep 0.05; echo 1; done";
    rewarded(&folder, &format!("{line} --out late"), &format!("sleep 0.5; {late}"))
        .assert_fails(&["more than one line"]);
    let chatty = "while read -r line; do printf '1\\n2\\n'; done";
    rewarded(&folder, &format!("{line} --out twice"), chatty).assert_fails(&["more than one line"]);
}

#[test]
fn a_run_says_when_rewards_have_no_spread_and_balances_rare_labels() {
    let folder = workspace();
    let flat =
        run(&folder, &format!("{TRAIN} {GRPO} --reward regex:never-so-long --steps 7 --out a"));
    assert_eq!(flat.json()["reward_after"], 0.0);
    assert_eq!(
        flat.stderr().matches("warning: the rewards have had no spread for 5 steps").count(),
        1
    );

    let rows = (0..8)
        .map(|at| format!("{}\n", json!({ "prompt": "a", "completion": at, "label": at < 2 })));
    fs::write(folder.path().join("marked.jsonl"), String::from_iter(rows)).unwrap();
    run(&folder, &format!("{TRAIN} --task kto --data marked.jsonl --steps 1 --out b")).json();
    assert_mentions(
        &text_in(&folder, "b/resolved-settings.toml"),
        &["\ndesirable-weight = 3.0", "undesirable-weight = 1.0"],
    );
}

#[test]
fn settings_that_do_not_fit_the_task_are_refused_before_anything_is_written() {
    let folder = workspace();
    for (flags, words) in [
        ("--beta 0.1", "--beta needs --task dpo or --task kto or --task grpo"),
        ("--task dpo --reward length", "--reward needs --task grpo"),
        ("--task dpo --beta 0", "--beta must be above 0"),
        ("--task dpo --loss-type ipo --label-smoothing 0.1", "IPO has no --label-smoothing"),
        ("--task dpo --add-tokens <x>", "supervised run"),
        ("--task kto --batch-size 1", "--batch-size of at least 2"),
        ("--task grpo", "GRPO needs --reward or --reward-command"),
        ("--task grpo --reward bleu", "there is no reward `bleu`"),
        ("--task grpo --reward length --generations 1", "--generations must be from 2"),
        ("--task grpo --reward length --reward-weights 1,2", "has 2 numbers for 1 reward"),
        ("--task grpo --reward exact-match", "line 1: the reward needs the right answer"),
        ("--task grpo --reward final-number --completion-column chosen", "a plain number"),
        ("--task grpo --reward-command ./absent", "cannot start the reward command `./absent`"),
    ] {
        run(&folder, &format!("{TRAIN} --data pairs.jsonl {flags} --out a")).assert_fails(&[words]);
        assert!(!folder.path().join("a").exists(), "{flags}");
    }
}
