//! `eval --generate`, several models in one `eval`, the scores after training, and `report`.

use std::fs;

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::job::Job;
use serde_json::json;
use tempfile::TempDir;

use crate::cli::{TRAIN, run, workspace};
use crate::support::*;

const LEARN: &str = "--targets regex:.* --lr 0.01 --steps 60 --samples 0";

fn stdout(run: Run) -> String {
    assert!(run.0.status.success(), "{}", run.stderr());
    String::from_utf8(run.0.stdout).unwrap()
}

fn read(folder: &TempDir, path: &str) -> String {
    fs::read_to_string(folder.path().join(path)).unwrap()
}

#[test]
fn a_run_ends_with_the_scores_that_eval_gives() {
    let folder = workspace();
    fs::write(folder.path().join("eval.csv"), read(&folder, "data.csv") + "the dog, flew\n")
        .unwrap();
    let trained = run(&folder, &format!("{TRAIN} {LEARN} --eval-data eval.csv --out a")).json();
    let scores = &trained["scores"];
    assert_eq!([&scores["base"]["exact_match"], &scores["adapter"]["exact_match"]], [0.0, 0.75]);
    let page = read(&folder, "a/report.html");
    assert!(page.find("75.0% (30.1% to 95.4%)").unwrap() < page.find("Base model").unwrap());
    assert_mentions(&read(&folder, "a/README.md"), &["Exact match", "75.0% (30.1% to 95.4%) on 4"]);
    assert!(!(page + &read(&folder, "a/scores.json")).contains("flew"));

    let eval = "eval --adapter a --data eval.csv --generate";
    let found = run(&folder, &format!("{eval} --json --failures")).json();
    assert_eq!(
        [&found["exact_match"], &found["loss"]],
        [&json!(0.75), &trained["eval_loss_after"]]
    );
    assert_eq!(found["intervals"], scores["adapter"]["intervals"]);
    let failure = json!({
        "line": 5, "prompt": found["failures"][0]["prompt"], "expected": " flew", "answer": " ran", "is_right": false, "is_cut_off": false,
    });
    assert_eq!(found["failures"], json!([failure]));
    let text = stdout(run(&folder, &format!("{eval} --failures 1")));
    assert_mentions(&text, &["wrong at line 5", "the dog", " flew", "exact match  75.0% (30.1%"]);
    assert!(!stdout(run(&folder, eval)).contains("flew"));
    let cut = run(&folder, &format!("{eval} --json --max-tokens 1"));
    assert_eq!(cut.json()["cut_off"], 4);
    assert_mentions(&cut.stderr(), &["4 of 4 answers did not end", "--max-tokens"]);

    let again = format!("{TRAIN} --steps 1 --eval-data eval.csv --out a --overwrite");
    assert_eq!(
        run(&folder, &format!("{again} --score-rows 2")).json()["scores"]["base"]["scored"]["exact_match"],
        2
    );
    assert!(run(&folder, &format!("{again} --score-rows 0")).json().get("scores").is_none());
    assert!(!folder.path().join("a/scores.json").exists());
}

#[test]
fn each_reply_of_a_conversation_is_scored_after_its_true_history() {
    let folder = TempDir::new().unwrap();
    let turns = [("user", "a"), ("assistant", "[1]"), ("user", "b"), ("assistant", "no")];
    let messages = turns.map(|(role, content)| json!({ "role": role, "content": content }));
    fs::write(folder.path().join("a.jsonl"), json!({ "messages": messages }).to_string()).unwrap();
    for template in ["plain", "chatml"] {
        let flags = format!(
            "--data a.jsonl --chat-template {template} --generate --failures --max-tokens 2"
        );
        let found = run(&folder, &format!("eval --json --model @llama/model {flags}")).json();
        assert_eq!(found["scored"], json!({ "exact_match": 2, "valid_json": 1, "equal_json": 1 }));
        let text = |row: usize, key| found["failures"][row][key].as_str().unwrap().trim();
        assert_eq!([text(0, "expected"), text(1, "expected")], ["[1]", "no"]);
        assert!(text(1, "prompt").contains("[1]") && !text(0, "prompt").contains("[1]"));
    }
}

#[test]
fn what_cannot_be_scored_is_refused_or_counted() {
    let folder = workspace();
    let eval = |flags: &str| {
        run(&folder, &format!("eval --json --model @llama/model --data data.csv {flags}"))
    };
    eval("--text-column q --generate").assert_fails(&["no replies", "--completion-column"]);
    for flag in ["--failures", "--max-tokens 3", "--stop x"] {
        eval(flag).assert_fails(&["--generate"]);
    }
    fs::write(
        folder.path().join("data.csv"),
        format!("prompt,completion\na,b\na,{}\n", "z".repeat(30)),
    )
    .unwrap();
    let cut = eval("--generate --max-length 10");
    assert_eq!(cut.json()["answers"], 1);
    assert_mentions(&cut.stderr(), &["--max-length has cut 1 of the replies"]);
    let files = "--data data.csv --eval-data data.csv --max-length 10";
    let done = run(&folder, &format!("train --model @llama/model {files} --steps 1 --out a"));
    assert_mentions(&done.stderr(), &["--max-length has cut 1 of the replies"]);
}

#[test]
fn an_adapter_remembers_its_columns() {
    let folder = workspace();
    run(&folder, &format!("{TRAIN} --steps 2 --lr 0.01 --out a")).json();
    run(&folder, "train --json --adapter a --data data.csv --steps 1 --out b").json();
    let loss = |flags: &str| run(&folder, &format!("eval --json {flags}")).json()["loss"].clone();
    let rows = "\nthe cat, sat\nthe dog, ran\nAnswer:, yes\n";
    let tuned = Job::new().adapter(folder.path().join("a")).open().unwrap();
    adapter::save(tuned.language_model().unwrap(), folder.path().join("c"), SaveOptions::new())
        .unwrap();
    for adapter in ["--adapter a", "--adapter b", "--adapter c"] {
        let named =
            loss(&format!("{adapter} --data data.csv --prompt-column q --completion-column a"));
        for (header, flags) in
            [("Q,A", ""), ("prompt,completion", ""), ("q,z", "--completion-column z")]
        {
            fs::write(folder.path().join("other.csv"), format!("{header}{rows}")).unwrap();
            assert_eq!(loss(&format!("{adapter} --data other.csv {flags}")), named, "{header}");
        }
    }
    assert_ne!(
        loss("--adapter a --data data.csv --text-column q"),
        loss("--adapter a --data data.csv")
    );
    assert_eq!(
        stdout(run(&folder, "generate --adapter a --data other.csv --max-tokens 2"))
            .lines()
            .count(),
        3
    );
    // A bad row is no reason to read other columns.
    fs::write(folder.path().join("bad.jsonl"), r#"{"q": "x", "a": null, "text": "the cat"}"#)
        .unwrap();
    run(&folder, "eval --adapter a --data bad.jsonl").assert_fails(&["`a` is missing"]);
    forget(folder.path().join("a/adapter_model.safetensors"), "columns");
    run(&folder, "eval --adapter a --data data.csv").assert_fails(&["the columns are `q`, `a`"]);
}

#[test]
fn several_models_get_the_figures_that_each_gets_alone() {
    let folder = workspace();
    let own = "--eval-data data.csv --chat-template plain";
    run(&folder, &format!("{TRAIN} {LEARN} {own} --out a")).json();
    run(&folder, &format!("{TRAIN} --steps 3 --eval-data data.csv --out <b>")).json();
    let eval = |flags: &str| {
        run(&folder, &format!("eval --json --data data.csv --generate {flags}")).json()
    };
    let all = eval("--adapter a --adapter <b>");
    let base = "--model @llama/model --prompt-column q --completion-column a --chat-template plain";
    for (at, (name, flags)) in
        [("base", base), ("a", "--adapter a"), ("<b>", "--adapter <b>")].iter().enumerate()
    {
        let (own, alone) = (&all["models"][at], eval(flags));
        assert_eq!([&own["name"], &own["exact_match"]], [&json!(name), &alone["exact_match"]]);
        let [loss, low, high] =
            [&alone["loss"], &own["intervals"]["loss"][0], &own["intervals"]["loss"][1]]
                .map(|value| value.as_f64().unwrap());
        assert!((own["loss"].as_f64().unwrap() - loss).abs() < 1e-5 && low < loss && loss < high);
    }
    assert_eq!(all["models"][1]["gains"]["exact_match"]["value"], 1.0);
    assert!(all["models"][1]["gains"]["loss"]["high"].as_f64() < Some(0.0));
    assert_eq!(eval("--adapter a <b> --no-base")["models"][0]["name"], "a");
    let table = stdout(run(&folder, "eval --data data.csv --adapter a --base --generate"));
    assert_mentions(
        &table,
        &["0.0% (0.0% to 56.1%)", "100.0% (43.9% to 100.0%)", "minus base", "+100.0%"],
    );
    run(&folder, "eval --data data.csv --adapter a c").assert_fails(&["c"]);

    run(&folder, "report --json a <b>").json();
    let page = read(&folder, "runs.html");
    assert_mentions(
        &page,
        &["&lt;b&gt;", "100.0% (43.9% to 100.0%) of 3", ">steps</th><td>60</td><td>3<"],
    );
    let (charts, lines) =
        (page.matches("<figure>").count(), page.matches("<g class=\"run1\">").count());
    assert!(charts >= 4 && lines == charts && !page.contains("<b>") && !page.contains(">model<"));
    assert_mentions(&page, &["lowest evaluation loss"]);
    fs::create_dir(folder.path().join("v2")).unwrap();
    fs::copy(folder.path().join("data.csv"), folder.path().join("v2/data.csv")).unwrap();
    run(&folder, &format!("{} --steps 1 --out c", TRAIN.replace("data.csv", "v2/data.csv"))).json();
    run(&folder, "report --json c a").json();
    assert_mentions(&read(&folder, "runs.html"), &["data.csv in another folder"]);
    run(&folder, "report a --out a/report.html").assert_fails(&["exists", "--out"]);
    run(&folder, "report a hf").assert_fails(&["hf holds no run"]);
}

#[test]
fn classifiers_are_compared_by_accuracy_on_their_remembered_columns() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("a.csv"), "id,say,kind\n1,the cat,x\n2,a dog,y\n3,the dog,y\n")
        .unwrap();
    let train = "train --json --task classify --model @llama/model --data a.csv --text-column say --label-column kind";
    for (out, steps) in [("a", 1), ("b", 20)] {
        run(&folder, &format!("{train} --lr 0.01 --steps {steps} --out {out}")).json();
    }
    let all = run(&folder, "eval --json --data a.csv --adapter a b").json();
    for (at, name) in ["a", "b"].iter().enumerate() {
        let alone = run(&folder, &format!("eval --json --data a.csv --adapter {name}")).json();
        let [own, loss] = [&all["models"][at], &alone].map(|json| json["loss"].as_f64().unwrap());
        assert!((own - loss).abs() < 1e-5 && all["models"][at]["accuracy"] == alone["accuracy"]);
    }
    assert_eq!(stdout(run(&folder, "predict --adapter b --data a.csv")).lines().count(), 3);
    run(&folder, "eval --data a.csv --adapter a --generate").assert_fails(&["writes no text"]);
}
