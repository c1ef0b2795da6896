//! `generate` on files of prompts, and on standard input.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::cli::{run, workspace};
use crate::support::*;

fn lines(run: Run) -> Vec<Value> {
    assert!(run.0.status.success(), "{}", run.stderr());
    serde_json::Deserializer::from_slice(&run.0.stdout).into_iter().map(Result::unwrap).collect()
}

fn texts(run: Run) -> Vec<Value> {
    lines(run).iter().map(|line| line["text"].clone()).collect()
}

fn piped(folder: &TempDir, line: &str, input: &str) -> Run {
    let mut command = Run::command(folder.path(), line, &[]);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    Run(child.wait_with_output().unwrap())
}

#[test]
fn each_row_of_any_form_gets_the_answer_that_it_gets_alone() {
    let folder = workspace();
    let chat = |text| json!({ "messages": [{ "role": "user", "content": text }] });
    let mut answered = chat("dog");
    answered["messages"]
        .as_array_mut()
        .unwrap()
        .push(json!({ "role": "assistant", "content": "x" }));
    let files = [
        (
            "a.jsonl",
            "{\"prompt\": \"cat\"}\n{\"prompt\": \"dog\", \"completion\": null}".into(),
            "",
        ),
        ("b.csv", "\u{feff}id,Prompt,completion\r\n1,cat,\r\n2,dog,x\r\n".into(), ""),
        ("c.csv", "prompt\ncat\ndog\n".into(), ""),
        ("d.txt", "cat\r\ndog\r\n\r\n".into(), ""),
        ("e.tsv", "q\ta\ncat\t1\ndog\t2\n".into(), "--prompt-column q"),
        ("f.jsonl", "{\"text\": \"cat\"}\n{\"text\": \"dog\"}".into(), "--batch-size 1"),
        ("g.jsonl", format!("{}\n{answered}", chat("cat")), "--chat-template plain"),
        ("h.csv", "instruction,input\ncat,\ndog,\n".into(), "--chat-template plain"),
        ("i.csv", "a,b\nc,at\nd,og\n".into(), "--prompt-template {a}{b}"),
    ];
    let generate = "generate --json --model @llama/model --max-tokens 6";
    for wording in ["", "--chat-template plain --system Hi"] {
        let alone = ["cat", "dog"].map(|text| {
            run(&folder, &format!("{generate} {wording} --prompt {text}")).json()["text"].clone()
        });
        assert_ne!(alone[0], alone[1]);
        for (name, content, flags) in &files {
            let flags = match flags.starts_with("--chat") {
                true if wording.is_empty() => continue,
                true => "",
                false => flags,
            };
            fs::write::<_, &String>(folder.path().join(name), content).unwrap();
            let line = format!("{generate} {wording} --data {name} {flags}");
            assert_eq!(texts(run(&folder, &line)), alone, "{line}");
        }
        assert_eq!(
            piped(&folder, &format!("{generate} {wording}"), "cat").json()["text"],
            alone[0]
        );
        let line = format!("{generate} {wording} --data -");
        assert_eq!(texts(piped(&folder, &line, &files[0].1)), alone);
    }
}

#[test]
fn rows_without_a_prompt_are_refused_or_keep_their_place() {
    let folder = workspace();
    let generate = |flags: &str| run(&folder, &format!("generate --model @llama/model {flags}"));
    generate("").assert_fails(&["no prompt", "--data"]);
    generate("--data data.csv").assert_fails(&["data.csv", "`q`, `a`", "--prompt-column"]);
    generate("--data data.csv --prompt-column x")
        .assert_fails(&["no column `x`; the columns are `q`, `a`\n"]);
    fs::write(folder.path().join("a.jsonl"), "{\"prompt\": \"a\"}\n{}\n{\"prompt\": \"b\"}\n")
        .unwrap();
    generate("--data a.jsonl").assert_fails(&["a.jsonl", "line 2", "`prompt`"]);
    let found = lines(generate("--json --data a.jsonl --skip-bad-rows --max-tokens 3"));
    let places =
        found.iter().map(|line| (line["line"].as_u64().unwrap(), line["text"].is_string()));
    assert_eq!(Vec::from_iter(places), [(1, true), (2, false), (3, true)]);
    let rows = "{\"prompt\": \"a\"}\n\n{\"prompt\": \"b\"}\n";
    let found =
        lines(piped(&folder, "generate --json --model @llama/model --data - --max-tokens 1", rows));
    assert_eq!(Vec::from_iter(found.iter().map(|line| &line["line"])), [1, 3]);
    let plain = generate("--data a.jsonl --skip-bad-rows --max-tokens 40 --temperature 5");
    assert_eq!(plain.0.stdout.iter().filter(|&&byte| byte == b'\n').count(), 3);
}

#[test]
fn rows_get_the_system_message_and_the_tools_from_training() {
    let folder = workspace();
    let row = |text| json!({ "system": "Be odd.", "tools": [{ "name": "f" }], "prompt": text, "completion": "x" });
    fs::write(folder.path().join("a.jsonl"), format!("{}\n{}", row("a"), row("b"))).unwrap();
    fs::write(folder.path().join("b.jsonl"), r#"{"prompt": "a"}"#).unwrap();
    let model = copy("llama/model");
    edit_json(model.path().join("config.json"), json!({ "max_position_embeddings": 512 }));
    let flags = "--data a.jsonl --chat-template plain --steps 1 --samples 0 --out a";
    run(&folder, &format!("train --json --model {} {flags}", model.path().display())).json();
    let first = |flags: &str| {
        texts(run(&folder, &format!("generate --json --adapter a --max-tokens 12 {flags}")))
            .remove(0)
    };
    let alone = first("--prompt a");
    assert_eq!([first("--data a.jsonl"), first("--data b.jsonl")], [alone.clone(), alone.clone()]);
    let bare = first("--prompt a --system= --tools none");
    assert!(bare != alone && bare == first("--data b.jsonl --system= --tools none"));
}

#[test]
fn evaluation_rows_get_the_system_message_during_training_too() {
    let folder = workspace();
    let row = |text| json!({ "system": "Be odd.", "prompt": text, "completion": "x" });
    fs::write(folder.path().join("a.jsonl"), format!("{}\n{}", row("a"), row("b"))).unwrap();
    fs::write(folder.path().join("b.jsonl"), r#"{"prompt": "c", "completion": "x"}"#).unwrap();
    let flags = "--data a.jsonl --eval-data b.jsonl --chat-template plain --steps 1 --out a";
    let trained = run(&folder, &format!("train --json --model @llama/model {flags}")).json();
    let later = run(&folder, "eval --json --adapter a --data b.jsonl").json();
    assert_eq!(trained["eval_loss_after"], later["loss"]);
}

#[test]
fn the_lines_of_a_text_file_end_as_the_prompts_did_in_training() {
    let folder = workspace();
    let row = |text| json!({ "prompt": text, "completion": "x" });
    fs::write(folder.path().join("a.jsonl"), format!("{}\n{}", row("a\n"), row("b\n"))).unwrap();
    fs::write(folder.path().join("b.txt"), "a\nb\n").unwrap();
    run(&folder, "train --json --model @llama/model --data a.jsonl --steps 1 --out a").json();
    let answers = |flags: &str| {
        texts(run(&folder, &format!("generate --json --adapter a --max-tokens 12 {flags}")))
    };
    assert_eq!(answers("--data b.txt"), answers("--data a.jsonl"));
    assert_ne!(answers("--data b.txt"), answers("--data b.txt --raw"));
}
