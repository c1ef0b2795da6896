//! Model folders, whole and damaged.

use std::fs;

use candle_tune::Checkpoint;
use candle_tune::data::Dataset;
use serde_json::json;

use crate::support::*;

#[test]
fn configs_that_we_cannot_honour_are_refused_by_name() {
    let cases: [(&str, serde_json::Value, &[&str]); 12] = [
        ("llama", json!({ "model_type": "mamba" }), &["`mamba`", "lfm2, llama, ministral3"]),
        (
            "llama",
            json!({ "rope_parameters": { "rope_type": "mrope" } }),
            &["`mrope` is not supported"],
        ),
        ("llama", json!({ "rope_scaling": { "type": "dynamic" } }), &["`factor` is missing"]),
        ("llama", json!({ "rope_scaling": { "type": "linear" } }), &["`factor` is missing"]),
        ("llama", json!({ "partial_rotary_factor": 0.5 }), &["partial_rotary_factor"]),
        ("llama", json!({ "num_key_value_heads": 4 }), &["no multiple"]),
        ("llama", json!({ "hidden_size": 20 }), &["embed_tokens.weight", "[283, 18]", "[283, 20]"]),
        ("llama", json!({ "tie_word_embeddings": false }), &["no tensor `lm_head.weight`"]),
        ("llama3", json!({ "mlp_bias": false }), &["no place", "down_proj.bias"]),
        ("gpt2", json!({ "n_head": 0 }), &["`n_head`"]),
        ("gpt2", json!({ "activation_function": "mish" }), &["`mish`"]),
        (
            "gpt2",
            json!({ "quantization_config": { "quant_method": "gptq" } }),
            &["quantization_config", "`gptq`"],
        ),
    ];
    for (case, changes, words) in cases {
        let folder = copy(&format!("{case}/model"));
        edit_json(folder.path().join("config.json"), changes);
        assert_fails(load(&folder), words);
    }
}

#[test]
fn damaged_weights_are_named() {
    let folder = copy("gpt2/model");
    let path = folder.path().join("model.safetensors");
    let whole = fs::read(&path).unwrap();
    let cases: [(&[u8], &str); 5] = [
        (&whole[..whole.len() - 1], "truncated"),
        (&whole[..100], "truncated"),
        (b"", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<html>Not found</html>", "not a safetensors file"),
    ];
    for (bytes, word) in cases {
        fs::write(&path, bytes).unwrap();
        assert_fails(load(&folder), &["model.safetensors", word]);
    }
    fs::write(&path, whole).unwrap();
    let key = "transformer.h.1.mlp.c_fc.weight";
    edit_tensors(&path, |tensors| _ = tensors.insert(key.into(), (&tensors[key] / 0.0).unwrap()));
    assert_fails(load(&folder), &[key, "NaN or infinity"]);
    fs::remove_file(&path).unwrap();
    assert_fails(load(&folder), &["no model.safetensors"]);
    assert_fails(Checkpoint::open("./no/such/folder"), &["neither a folder nor a hub id"]);
}

#[test]
fn shards_must_exist_inside_the_folder() {
    let folder = copy("llama3/model");
    fs::remove_file(folder.path().join("model-00002-of-00003.safetensors")).unwrap();
    assert_fails(load(&folder), &["model-00002-of-00003.safetensors", "missing"]);
    edit_json(
        folder.path().join("model.safetensors.index.json"),
        json!({ "weight_map": { "a": "../a.safetensors" } }),
    );
    assert_fails(load(&folder), &["outside"]);
}

#[test]
fn either_tied_tensor_stands_for_both_unless_they_differ() {
    let plain = logits(&base("llama"));
    for (keep_embedding, factor) in [(false, 1.0), (true, 1.0), (true, 2.0)] {
        let folder = copy("llama/model");
        edit_tensors(folder.path().join("model.safetensors"), |tensors| {
            tensors.insert(
                "lm_head.weight".into(),
                (&tensors["model.embed_tokens.weight"] * f64::from(factor)).unwrap(),
            );
            tensors.retain(|name, _| keep_embedding || !name.contains("embed_tokens"));
        });
        assert_eq!(
            logits(&load(&folder).unwrap()),
            plain.iter().map(|logit| logit * factor).collect::<Vec<_>>()
        );
    }
}

#[test]
fn a_model_without_a_tokenizer_takes_ids_but_no_text() {
    let folder = copy("llama/model");
    fs::remove_file(folder.path().join("tokenizer.json")).unwrap();
    let tokenizer = Checkpoint::open(&folder).unwrap().tokenizer().unwrap();
    let ids = folder.path().join("ids.jsonl");
    fs::write(&ids, r#"{"input_ids": [1, 2]}"#).unwrap();
    assert_eq!(Dataset::from_file(ids).unwrap().tokenize(&tokenizer).unwrap()[0].ids(), [1, 2]);
    assert_fails(Dataset::from_texts(["text"]).tokenize(&tokenizer), &["no tokenizer.json"]);
}
