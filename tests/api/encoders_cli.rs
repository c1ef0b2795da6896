//! Embedders, taggers, the kinds of classifiers and the output of `predict` on the command line.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

const QUICK: &str = "--steps 80 --lr 0.002 --model-dropout 0 --overwrite --out out --json";
const BERT: &str = "--model @classifiers/bert/model";

fn workplace(files: &[(&str, &str)]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    folder
}

fn lines(run: &Run) -> Vec<Value> {
    run.stdout().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn predict_keeps_each_row_ranks_abstains_and_writes_no_formula() {
    let data = "text,label\nA warm film.,=good\nA dull story.,bad\nThe cat sat.,neither\n";
    let asked = "id,text,label\n-7,A warm film.,@SUM(A1)\n\"a\"\"b\",+A dull story.,\n";
    let texts = "A warm film.\n\nThe cat sat.\n";
    let folder = workplace(&[("data.csv", data), ("asked.csv", asked), ("texts.txt", texts)]);
    let run = |line: &str| Run::new(folder.path(), line, &[]);
    run(&format!("train {BERT} --data data.csv {QUICK}")).json();

    let found = lines(&run("predict --adapter out --data asked.csv --top-k 2 --json"));
    let first = &found[0];
    assert_eq!([&first["id"], &first["input_label"], &first["label"]], ["-7", "@SUM(A1)", "=good"]);
    let top = first["top"].as_array().unwrap();
    assert!(top.len() == 2 && top[0]["score"].as_f64() > top[1]["score"].as_f64());
    let unsure = run("predict --adapter out --text warm --threshold 1 --json").json();
    assert!(unsure["label"].is_null() && unsure["scores"].is_object());

    let csv = run("predict --adapter out --data asked.csv --csv").stdout();
    let rows = Vec::from_iter(csv.lines());
    assert_eq!(rows[0], r#""id","text","input_label","label","score""#);
    assert!(rows[1].starts_with(r#"-7,"A warm film.","'@SUM(A1)","'=good","#), "{csv}");
    assert!(rows[2].starts_with(r#""a""b","'+A dull story.",,"#), "{csv}");

    let from_file = run("predict --adapter out --data texts.txt").stdout();
    let labels = Vec::from_iter(from_file.lines().map(|line| line.split('\t').next().unwrap()));
    assert_eq!(labels, ["=good", "", "neither"]);
    let mut piped = Run::command(folder.path(), "predict --adapter out", &[]);
    piped.stdin(fs::File::open(folder.path().join("texts.txt")).unwrap());
    assert_eq!(Run(piped.output().unwrap()).stdout(), from_file);
}

#[test]
fn the_data_decides_between_several_labels_and_a_number() {
    let several = [("warm film", json!(["a", "b"])), ("dull", json!(["b"])), ("cat", json!([]))];
    let numbers = [("warm film", json!(4.5)), ("dull", json!(-1.25)), ("cat", json!(2))];
    for rows in [several, numbers] {
        let row = |(text, label): &(_, _)| format!("{}\n", json!({ "text": text, "label": label }));
        let folder = workplace(&[("data.jsonl", &String::from_iter(rows.iter().map(row)))]);
        let run = |line: &str| Run::new(folder.path(), line, &[]);
        run(&format!("train {BERT} --data data.jsonl {}", QUICK.replace("0.002", "0.003"))).json();
        run("merge --adapter out --out merged --json").json();
        for source in ["--adapter out", "--model merged"] {
            let found = lines(&run(&format!("predict {source} --data data.jsonl --json")));
            for (found, (_, label)) in found.iter().zip(&rows) {
                let Some(number) = label.as_f64() else {
                    let mut labels = found["labels"].as_array().unwrap().clone();
                    labels.sort_by_key(Value::to_string);
                    assert_eq!(json!(labels), *label);
                    continue;
                };
                assert!((found["score"].as_f64().unwrap() - number).abs() < 0.1, "{found}");
            }
        }
    }
}

#[test]
fn an_adapter_takes_new_labels_only_when_told() {
    let old = "text,label\nA warm film.,good\nA dull story.,bad\n";
    let new = format!("{old}The cat sat.,animal\n");
    let folder = workplace(&[("old.csv", old), ("new.csv", &new)]);
    let run = |line: &str| Run::new(folder.path(), line, &[]);
    run(&format!("train {BERT} --data old.csv {QUICK}")).json();
    let further =
        "train --adapter out --data new.csv --steps 30 --model-dropout 0 --out more --json";
    run(further).assert_fails(&["`animal`", "--add-labels"]);
    run(&format!("{further} --add-labels animal --class-weights balanced")).json();
    assert_eq!(run("inspect more --json").json()["labels"], json!(["bad", "good", "animal"]));
    assert_eq!(run("eval --adapter more --data new.csv --json").json()["accuracy"], 1.0);
    let tables = run("eval --adapter more --data new.csv").stdout();
    assert_mentions(&tables, &["precision", "recall", "animal", "Calibration", "threshold"]);
}

#[test]
fn an_embedder_and_a_tagger_train_from_their_settings_to_the_same_adapter() {
    let cases = [
        ("encoders/last-token", "last-token", "--task embed --matryoshka 4", "mrr"),
        ("classifiers/bert", "tag-bert", "--task tag", "f1"),
    ];
    for (model, data, flags, metric) in cases {
        let (folder, data) = (workplace(&[]), format!("@encoders/{data}/data.jsonl"));
        let run = |line: &str| Run::new(folder.path(), line, &[]);
        let both = format!("--data {data} --batch-size 2 {flags}");
        let trained =
            run(&format!("train --model @{model}/model --eval-data {data} {both} {QUICK}")).json();
        let evaluated = run(&format!("eval --adapter out {both} --json")).json();
        assert_eq!([&trained[format!("eval_{metric}")], &evaluated[metric]], [1.0; 2], "{trained}");
        assert_eq!(evaluated["loss"], trained["eval_loss_after"]);

        run("train --config out/resolved-settings.toml --out again --json").json();
        let [first, second] = ["out", "again"]
            .map(|name| fs::read(folder.path().join(name).join("adapter_model.safetensors")));
        assert!(first.unwrap() == second.unwrap());
        run("generate --adapter out --prompt a").assert_fails(&["writes no text"]);
        if metric == "f1" {
            let found = run("predict --adapter out --text Rainmat --json").json();
            assert_eq!(found["entities"][0]["label"], "FILM");
            run("embed --adapter out --text a").assert_fails(&["tag"]);
            continue;
        }
        let vector = run("embed --adapter out --text rain --truncate-dim 4 --json").json();
        let values: Vec<f32> = serde_json::from_value(vector["embedding"].clone()).unwrap();
        assert!(
            values.len() == 4 && (values.iter().map(|it| it * it).sum::<f32>() - 1.0).abs() < 1e-5
        );
        let shown = run("inspect out").stdout().to_owned();
        assert!(
            shown.contains("task: embed\npooling: lasttoken") && shown.contains("prompt: query")
        );
        run("embed --adapter out --text a --prompt-name nil").assert_fails(&["`nil`", "query"]);
        run("predict --adapter out --text a").assert_fails(&["`embed`"]);
    }
}

#[test]
fn the_passages_of_a_query_are_held_out_together() {
    let rows =
        (0..40).map(|at| format!("q{},p{},{}\n", "a ".repeat(at / 4), " i".repeat(at % 4), at % 2));
    let folder =
        workplace(&[("data.csv", &format!("query,passage,label\n{}", String::from_iter(rows)))]);
    let flags = "--data data.csv --problem-type ranking --eval-split 6 --steps 1 --out out --json";
    let trained = Run::new(folder.path(), &format!("train {BERT} {flags}"), &[]).json();
    assert_eq!(trained["data"]["examples"].as_u64().unwrap() % 4, 0);
    assert!(trained["eval_mrr"].is_number());
}

#[test]
fn a_rerankers_labels_do_not_change_its_head_or_loss_unnoticed() {
    let folder = workplace(&[]);
    let run = |flags: &str, label: fn(usize) -> &'static str| {
        let rows = String::from_iter((0..100).map(|at| format!("cat,rain,{}\n", label(at))));
        fs::write(folder.path().join("data.csv"), format!("query,passage,label\n{rows}")).unwrap();
        let line = format!("train {flags} --data data.csv --steps 1 --overwrite --out out --json");
        Run::new(folder.path(), &line, &[])
    };
    run(&format!("{BERT} --problem-type ranking"), |at| ["0", "1"][at % 2]).json();
    Run::new(folder.path(), "merge --adapter out --out ranker --json", &[]).json();

    let model = "--model ranker";
    let slip: fn(usize) -> &'static str = |at| if at == 7 { "11" } else { ["0", "1"][at % 2] };
    run(model, slip).assert_fails(&["1 row", "11", "--problem-type regression"]);
    run(&format!("{model} --problem-type regression"), slip).json();
    run(model, |at| ["-1", "1"][at % 2]).assert_fails(&["50 rows", "-1"]);
    run(model, |_| "1").assert_fails(&["every label is 1", "--task embed"]);
    assert!(run(model, |at| ["0", "1", "2"][at % 3]).stderr().contains("(regression)"));
    assert!(run(model, |at| ["no", "yes"][at % 2]).stderr().contains("to keep it"));
}

#[test]
fn further_training_takes_half_the_rate() {
    let folder = workplace(&[("data.csv", "text,label\ncat,a\nrain,b\n")]);
    let run = |flags: &str| {
        let line = format!("train --task classify --data data.csv --steps 1 {flags}");
        Run::new(folder.path(), &line, &[])
    };
    assert!(run(&format!("{BERT} --out first")).stderr().contains("lr 0.001,"));
    assert!(run("--adapter first --out second").stderr().contains("lr 0.0005,"));
    for (flags, first, second) in [
        ("--alpha 128", "0.0005", "0.00025"),
        ("--init pissa --rank 4 --alpha 32", "0.0002", "0.0001"),
    ] {
        for (flags, rate) in
            [(&*format!("{BERT} {flags} --out a"), first), ("--adapter a --out b", second)]
        {
            let said = run(&format!("{flags} --overwrite")).stderr();
            assert!(said.contains(&format!("lr {rate},")), "{said}");
        }
    }
    run("--adapter first --class-weights c=2 --out third").assert_fails(&["`c`", "are a, b"]);
}

#[test]
fn a_tagger_takes_enough_steps_on_a_few_rows() {
    let folder = workplace(&[]);
    let line = format!("train --task tag {BERT} --data @encoders/tag-bert/data.jsonl --out out");
    assert_eq!(Run::new(folder.path(), &format!("{line} --json"), &[]).json()["steps"], 100);
}

#[test]
fn rows_keep_their_order_if_told_to() {
    let rows = ["cat,a\n", "rain,b\n", "dull,a\n", "the,b\n"];
    let (all, first) = (rows.concat(), rows[..2].concat());
    let [all, first] = [all, first].map(|rows| format!("text,label\n{rows}"));
    let folder = workplace(&[("all.csv", &all), ("first.csv", &first)]);
    let run = |more: &str| {
        let line = "--steps 1 --batch-size 2 --no-shuffle --overwrite --out out --json";
        Run::new(folder.path(), &format!("train {BERT} --model-dropout 0 {line} {more}"), &[])
    };
    run("--task classify --data all.csv").json();
    fs::rename(folder.path().join("out"), folder.path().join("start")).unwrap();
    let loss = |more: &str| run(&format!("--adapter start {more}")).json()["train_loss"].clone();
    for seed in 0..4 {
        assert_eq!(loss(&format!("--data all.csv --seed {seed}")), loss("--data first.csv"));
    }
    run("--data all.csv --data first.csv --weights 1,1").assert_fails(&["--no-shuffle"]);
}
