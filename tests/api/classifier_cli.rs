//! Classifiers, new tokens and `inspect` on the command line.

use candle_tune::{CausalLm, Checkpoint, LoadOptions};
use serde_json::{Value, json};

use crate::support::*;

fn workplace() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let rows = "text\tlabel\nA warm film.\tgood\nA dull story.\tbad\nI loved it!\tgood\nIs it over?\tbad\nThe cat sat.\tneither\n";
    std::fs::write(folder.path().join("data.tsv"), rows).unwrap();
    folder
}

#[test]
fn a_classifier_trains_evaluates_and_predicts_by_name() {
    let folder = workplace();
    let run = |line: &str| Run::new(folder.path(), line, &[]);
    for model in ["@classifiers/deberta-v3/model --quantize int8", "@llama/model --task classify"] {
        let flags = "--data data.tsv --eval-data data.tsv --steps 80 --lr 0.02 --model-dropout 0 --targets all-linear --overwrite";
        let trained = run(&format!("train --model {model} {flags} --out out --json")).json();
        assert_eq!(
            (&trained["eval_accuracy"], &trained["eval_macro_f1"]),
            (&json!(1.0), &json!(1.0)),
            "{model}"
        );
        let evaluated = run("eval --adapter out --data data.tsv --json").json();
        assert_eq!(
            (&evaluated["loss"], &evaluated["macro_f1"], &evaluated["examples"]),
            (&trained["eval_loss_after"], &json!(1.0), &json!(5))
        );

        let output = run("predict --adapter out --data data.tsv --json").0.stdout;
        let lines: Vec<Value> =
            serde_json::Deserializer::from_slice(&output).into_iter().map(Result::unwrap).collect();
        assert_eq!(
            lines.iter().map(|line| &line["label"]).collect::<Vec<_>>(),
            ["good", "bad", "good", "bad", "neither"]
        );
        assert!(lines[1]["scores"]["bad"].as_f64().unwrap() > 0.5);
        let single = run("predict --adapter out --text dull --text-pair film --json").json();
        assert_eq!(
            single["scores"].as_object().unwrap().keys().collect::<Vec<_>>(),
            ["bad", "good", "neither"]
        );

        let inspected = run("inspect out --json").json();
        assert_eq!(
            (&inspected["labels"], &inspected["file_bytes"]),
            (&json!(["bad", "good", "neither"]), &trained["saved"]["file_bytes"])
        );
        run("train --adapter out --data data.tsv --out further --steps 1 --overwrite --json")
            .json();
    }
    run("generate --adapter out --prompt a").assert_fails(&["`predict`"]);
    run("predict --model @llama/model --adapter @llama/adapter --text a")
        .assert_fails(&["`generate`"]);

    run("merge --adapter out --out merged --json").json();
    run("generate --model merged --prompt a").assert_fails(&["`predict`"]);
    run("quantize --model merged --quantize int8 --out small")
        .assert_fails(&["is no language model", "--quantize to train, eval or predict"]);
    let merged = Checkpoint::open(folder.path().join("merged")).unwrap();
    let headless = CausalLm::load(&merged, LoadOptions::new()).unwrap();
    assert_fails(headless.save(folder.path().join("small")), &["without its head"]);
    assert!(!folder.path().join("small").exists());
    run("eval --adapter out --data data.tsv --labels good,bad,neither")
        .assert_fails(&["--labels", "\"bad\", \"good\""]);
    run("predict --model @classifiers/bert/model --text a").assert_fails(&["no trained head"]);
    run("eval --model @classifiers/bert/model --data data.tsv").assert_fails(&["no trained head"]);

    let from_peft =
        "eval --model @classifiers/bert/model --adapter @classifiers/bert/adapter --data data.tsv";
    run(from_peft).assert_fails(&["line 2", "`good`"]);
    assert_eq!(run(&format!("{from_peft} --labels good,bad,neither --json")).json()["examples"], 5);
    std::fs::write(folder.path().join("gap.csv"), "text,label\na,good\nb,\nc,bad").unwrap();
    run("train --model @classifiers/bert/model --data gap.csv --out gap")
        .assert_fails(&["line 3", "no label"]);
}

#[test]
fn new_tokens_and_the_policy_are_flags_of_train() {
    let folder = tempfile::tempdir().unwrap();
    let run = |line: &str| Run::new(folder.path(), line, &[]);
    std::fs::write(folder.path().join("data.csv"), "prompt,completion\ncat,<cup><saucer>").unwrap();
    let train = "train --model @llama/model --data data.csv --add-tokens <cup>,<saucer> --train-vectors --targets default --rank 8 --warmup 0 --lr 0.03 --steps 60";
    let refused = run(&format!("{train} --save-embeddings never --out out"));
    refused.assert_fails(&["never", "embed_tokens"]);
    assert!(!refused.stderr().contains("step 60"));

    let trained = run(&format!("{train} --save-embeddings always --out out --json"));
    assert_mentions(&trained.stderr(), &["rows of new or trained tokens", "policy"]);
    assert_eq!(run("generate --adapter out --prompt cat --json").json()["text"], "<cup><saucer>");
    let inspected = run("inspect out --model @llama/model --json").json();
    assert_eq!(
        inspected["bytes"],
        inspected["needed"]["bytes"].as_u64().unwrap() + 2 * 4 * 285 * 18
    );

    let further = run("train --adapter out --data data.csv --steps 1 --out further --json").json();
    assert_eq!(
        (&further["trainable"], &further["saved"]["bytes"]),
        (&trained.json()["trainable"], &inspected["needed"]["bytes"])
    );
    assert_eq!(run("eval --adapter further --data data.csv --json").json()["tokens"], 3);

    let (same, other) = (copy("llama/model"), copy("llama/model"));
    edit_tensors(other.path().join("model.safetensors"), |tensors| {
        _ = tensors.insert("model.norm.weight".into(), tensors["model.norm.weight"].neg().unwrap())
    });
    for (model, warns) in [(same, false), (other, true)] {
        let evaluated = run(&format!(
            "eval --adapter out --data data.csv --model {} --json --allow-other-base",
            model.path().display()
        ));
        evaluated.json();
        assert_eq!(
            [evaluated.stderr().contains("warning"), evaluated.stderr().contains("other weights")],
            [warns; 2]
        );
    }
}

#[test]
fn what_becomes_of_a_checkpoints_head_is_said() {
    let (folder, model) = (workplace(), copy("classifiers/bert/model"));
    let run = |line: &str| Run::new(folder.path(), line, &[]);
    edit_tensors(model.path().join("model.safetensors"), |tensors| {
        for part in ["weight", "bias"] {
            let tensor = tensors[&format!("cls.seq_relationship.{part}")].clone();
            tensors.insert(format!("classifier.{part}"), tensor);
        }
    });
    let config = model.path().join("config.json");
    let names = json!({ "0": "Pos", "1": "Neg" });
    edit_json(
        &config,
        json!({ "architectures": ["BertForSequenceClassification"], "id2label": names }),
    );
    let train_with = |rows: &str, flags: &str| {
        std::fs::write(folder.path().join("data.csv"), format!("review,label\n{rows}")).unwrap();
        let model = model.path().display();
        run(&format!("train --json --model {model} --data data.csv --out out --overwrite {flags}"))
    };
    let train = |rows: &str| {
        let done = train_with(rows, "");
        done.json();
        done.stderr()
    };
    let agreeing = train("a,neg\nb,pos");
    assert!(agreeing.contains("(`review`, `label`)") && !agreeing.contains("checkpoint's head"));
    for rows in ["a,bad\nb,good", "a,1\nb,2"] {
        train_with(rows, "").assert_fails(&[r#"["Pos", "Neg"]"#, "--labels"]);
    }
    std::fs::write(folder.path().join("old.toml"), "version = 1").unwrap();
    for (flags, order) in
        [("--labels good,bad", ["good", "bad"]), ("--config old.toml", ["bad", "good"])]
    {
        train_with("a,bad\nb,good", flags).json();
        assert_eq!(run("inspect out --json").json()["labels"], json!(order));
        run("train --json --resume --out out").json();
    }
    train("a,0\nb,1");
    edit_json(&config, json!({ "id2label": { "0": "LABEL_0", "1": "LABEL_1" } }));
    train("a,bad\nb,good");
    edit_json(&config, json!({ "id2label": names }));

    edit_json(&config, json!({ "problem_type": "multi_label_classification" }));
    assert_mentions(&train("a,bad\nb,good"), &["replaced by a new one"]);
    std::fs::write(folder.path().join("new.csv"), "text,label\n\na,\"[0, 1]\"").unwrap();
    assert_eq!(run("predict --adapter out --data new.csv --json").json()["line"], 3);
    run(&format!("inspect out --model {} --json", model.path().display())).json();
}
