//! Quantization on the command line.

use std::fs;

use serde_json::json;

use crate::cli::{TRAIN, run, weights_in, workspace};
use crate::support::*;

const EVAL: &str = "eval --json --data data.csv --prompt-column q --completion-column a";

#[test]
fn an_adapter_brings_its_quantization_along() {
    let folder = workspace();
    let train = |out| {
        let flags =
            "--quantize nf4 --quantize-skip 0.mlp,v_proj --eval-data data.csv --steps 9 --lr 0.01";
        run(&folder, &format!("{TRAIN} {flags} --out {out}"))
    };
    let trained = train("a");
    assert_mentions(&trained.stderr(), &["9 layers are nf4", "times the perplexity"]);
    assert!(!trained.stderr().contains("worst layers"));
    assert_eq!(trained.json()["quantization"]["method"], "nf4");
    train("b").json();
    assert_eq!(weights_in(&folder, "a"), weights_in(&folder, "b"));

    let eval = |flags: &str| run(&folder, &format!("{EVAL} --adapter a {flags}"));
    run(
        &folder,
        "quantize --json --model @llama/model --quantize nf4 --quantize-skip 0.mlp,v_proj --out q",
    )
    .json();
    for flags in ["", "--quantize nf4", "--model @llama/model", "--model q"] {
        let same = eval(flags);
        assert_eq!(same.json()["loss"], trained.json()["eval_loss_after"], "{flags}");
        assert!(!same.stderr().contains("will differ"));
    }
    run(&folder, "quantize --json --model @llama/model --quantize int8 --out i").json();
    for flags in
        ["--quantize none", "--quantize int8", "--quantize nf4 --no-double-quant", "--model i"]
    {
        let other = eval(flags);
        assert_ne!(other.json()["loss"], trained.json()["eval_loss_after"]);
        assert_mentions(&other.stderr(), &["warning: the adapter was trained on a base in nf4"]);
    }
    let further = "train --json --adapter a --data data.csv --text-column q --out c";
    assert_eq!(run(&folder, further).json()["quantization"]["method"], "nf4");
}

#[test]
fn train_warns_of_a_ruined_model_before_its_first_step() {
    let (folder, examples) = fragile_model();
    let rows =
        examples.iter().map(|example| format!("{}\n", json!({ "input_ids": example.ids() })));
    fs::write(folder.path().join("data.jsonl"), rows.collect::<String>()).unwrap();
    let trained = run(&folder, "train --json --model . --data data.jsonl --quantize nf4 --out a");
    assert!(trained.json()["quantization"]["perplexity_ratio"].as_f64() > Some(1.5));
    let stderr = trained.stderr();
    let before = &stderr[..stderr.find("training: step").unwrap()];
    assert_mentions(before, &["warning: quantization", &format!("are {FRAGILE} ("), "Skip those"]);
}

#[test]
fn quantize_reports_and_saves() {
    let folder = workspace();
    let data = "--data data.csv --text-column q";
    let first = run(
        &folder,
        &format!("quantize --json --model @gpt2/model --quantize int8 {data} --out q"),
    )
    .json();
    assert_eq!(first["layers"].as_array().unwrap().len(), 8);
    assert!(first["bytes_after"].as_u64() < first["bytes_before"].as_u64());
    let second = run(&folder, &format!("quantize --json --model q {data}")).json();
    assert!(second["loss_before"].is_null() && first["loss_before"].is_f64());
    assert_eq!(second["loss_after"], first["loss_after"]);

    let loss = |flags| run(&folder, &format!("{EVAL} {flags}")).json()["loss"].clone();
    assert_eq!(loss("--model q"), loss("--model @gpt2/model --quantize int8"));
    assert_ne!(loss("--model q"), loss("--model @gpt2/model"));
    assert_mentions(
        &run(&folder, &format!("{EVAL} --model q --quantize none")).stderr(),
        &["warning", "stored in int8"],
    );
    assert_eq!(run(&folder, "bench --json --model q --seq 8").json()["quantize"], "int8");

    let cases: [(&str, &[&str]); 7] = [
        ("--model @gpt2/model", &["--quantize"]),
        ("--model @gpt2/model --quantize int4", &["int8", "nf4"]),
        ("--model @gpt2/model --quantize int8 --out q", &["q is not an empty folder"]),
        ("--model @gpt2/model --quantize-skip c_fc", &["need --quantize"]),
        ("--model @gpt2/model --quantize int8 --no-double-quant", &["4-bit"]),
        ("--model @gpt2/model --quantize nf4 --text-column q", &["--data"]),
        ("--model q --quantize nf4", &["already int8"]),
    ];
    for (flags, words) in cases {
        run(&folder, &format!("quantize {flags}")).assert_fails(words);
    }
}

#[test]
fn the_report_scores_what_training_scores_unless_that_is_too_little() {
    let folder = workspace();
    for (supervised, scored) in [(50, 150), (2, 3 * 59)] {
        let rows = (1..4).map(|row| {
            let ids: Vec<i64> = (0..60).map(|at| row * at).collect();
            let labels = [vec![-100; 60 - supervised], ids[60 - supervised..].into()].concat();
            format!("{}\n", json!({ "input_ids": ids, "labels": labels }))
        });
        fs::write(folder.path().join("ids.jsonl"), rows.collect::<String>()).unwrap();
        let [report, eval] = ["quantize", "eval"].map(|command| {
            run(
                &folder,
                &format!("{command} --json --model @llama/model --quantize nf4 --data ids.jsonl"),
            )
            .json()
        });
        assert_eq!(report["tokens"], scored);
        assert_eq!(report["loss_after"] == eval["loss"], supervised == 50);
    }
}
