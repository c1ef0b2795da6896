//! The keys of a config that change what a model computes.

use candle_tune::{Checkpoint, Classifier, LoadOptions};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

const ENCODERS: [&str; 3] = ["classifiers/bert", "classifiers/roberta", "classifiers/deberta-v3"];

fn changed(case: &str, changes: &Value) -> TempDir {
    let folder = copy(&format!("{case}/model"));
    edit_json(folder.path().join("config.json"), changes.clone());
    folder
}

fn classifier(folder: &TempDir) -> candle_tune::Result<Classifier> {
    Classifier::load(&Checkpoint::open(folder)?, LoadOptions::new())
}

#[test]
fn keys_that_we_do_not_implement_are_refused_by_name() {
    let decoders = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "granite"];
    let (rotary, all) = (&decoders[1..], [&decoders[..], &ENCODERS].concat());
    let per_layer = json!({ "1": { "hidden_act": "relu" } });
    let cases: [(&[&str], &str, Value); 13] = [
        (&decoders, "is_causal", json!(false)),
        (&ENCODERS, "is_causal", json!(true)),
        (&ENCODERS, "is_decoder", json!(true)),
        (&["gpt2", ENCODERS[0], ENCODERS[1]], "add_cross_attention", json!(true)),
        (&["gpt2", ENCODERS[0], ENCODERS[1]], "pruned_heads", json!({ "0": [1] })),
        (&ENCODERS[..2], "position_embedding_type", json!("relative_key")),
        (rotary, "partial_rotary_factor", json!(0.5)),
        (rotary, "layer_types", json!(["full_attention", "linear_attention"])),
        (rotary, "layer_types", json!(["full_attention"])),
        (&["llama"], "layer_types", json!(["sliding_attention", "full_attention"])),
        (&all, "per_layer_config", per_layer),
        (&all, "transformers_weights", json!("other.safetensors")),
        (&["classifiers/deberta-v2"], "conv_groups", json!(2)),
    ];
    for (models, key, value) in cases {
        for model in models {
            let folder = changed(model, &json!({ key: value }));
            assert_fails(classifier(&folder), &["config.json", key]);
            if decoders.contains(model) {
                assert_fails(load(&folder), &["config.json", key]);
            }
        }
    }
    for (model, class) in [("llama", "LlamaEncoderModel"), (ENCODERS[0], "OwnBertModel")] {
        let code = json!({ "AutoModel": format!("modeling_own.{class}") });
        let folder = changed(model, &json!({ "auto_map": code, "architectures": [class] }));
        assert_fails(classifier(&folder), &["`auto_map`", class]);
    }
    let kinds = ["full_attention", "sliding_attention"];
    let no_window = changed("qwen2", &json!({ "use_sliding_window": false, "layer_types": kinds }));
    assert_fails(load(&no_window), &["`layer_types`", "no window"]);
}

/// `tests/interop/test_configs.py` checks that each edit leaves transformers' logits as they are.
#[test]
fn another_spelling_of_a_config_gives_the_same_logits() {
    let edits = read_json(fixture("same_configs.json"));
    for edit in edits.as_array().unwrap() {
        let case = edit["model"].as_str().unwrap();
        let folder = changed(case, &edit["changes"]);
        assert_eq!(logits(&load(&folder).unwrap()), logits(&base(case)), "{edit}");
    }
}

#[test]
fn another_architecture_has_a_tokenizer_but_fails_the_check() {
    let folder = changed("llama", &json!({ "model_type": "gemma" }));
    let other = Checkpoint::open(&folder).unwrap();
    assert_fails(other.check_architecture(), &["`gemma` is not supported", "qwen3", "roberta"]);
    let ids = |checkpoint: &Checkpoint| checkpoint.tokenizer().unwrap().encode("the cat").unwrap();
    assert_eq!(ids(&other), ids(&checkpoint("llama")));
    assert_fails(load(fixture("classifiers/bert/model")), &["`bert`", ".task(Task::Classify)"]);
}

#[cfg(feature = "cli")]
#[test]
fn an_unsupported_architecture_is_the_first_error() {
    let folder = changed("classifiers/bert", &json!({ "model_type": "albert" }));
    let run = |line: &str| Run::new(folder.path(), line, &[]);
    std::fs::write(folder.path().join("a.jsonl"), r#"{"text": "the cat"}"#).unwrap();
    std::fs::write(folder.path().join("b.jsonl"), r#"{"text": "the cat", "label": "x"}"#).unwrap();
    for (command, flags) in [
        ("train", "--data a.jsonl --out o"),
        ("preview", "--data a.jsonl"),
        ("preview", "--data b.jsonl"),
        ("eval", "--data a.jsonl"),
        ("generate", "--prompt a"),
        ("predict", "--data none.jsonl"),
        ("quantize", "--quantize int8 --data a.jsonl"),
        ("bench", ""),
    ] {
        let run = run(&format!("{command} --model . {flags}"));
        run.assert_fails(&["the architecture `albert` is not supported"]);
        assert!(!run.stderr().contains("eos_token"), "{command}: {}", run.stderr());
    }
    let shown = |model: &str| {
        run(&format!("preview --model {model} --task classify --data b.jsonl --json")).json()
    };
    assert_eq!(shown("."), shown("@classifiers/bert/model"));
    run("train --model @classifiers/bert/model --task causal-lm --data a.jsonl --out o")
        .assert_fails(&["`bert` is not supported as a language model"]);
}

#[test]
fn a_family_without_a_classifier_in_transformers_is_refused_as_one() {
    let loaded = Classifier::load(&checkpoint("granite"), LoadOptions::new());
    assert_fails(loaded, &["`granite` cannot classify", "transformers"]);
}
