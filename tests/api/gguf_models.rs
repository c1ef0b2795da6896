//! Whole models as GGUF files. `tests/interop` runs them in llama.cpp.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use candle_tune::candle_core::Device;
use candle_tune::candle_core::quantized::gguf_file::Content;
use candle_tune::merge::{GgufReport, GgufType, MergeOptions, Merged};
use candle_tune::{Checkpoint, Result};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

fn export(base: &Path, adapter: &str, file: &Path) -> Result<GgufReport> {
    let options = MergeOptions::new().on_other_base(true);
    Merged::open(&Checkpoint::open(base)?, fixture(adapter), options)?
        .save_gguf(file, GgufType::F16)
}

#[test]
fn candle_reads_the_file_and_finds_the_merged_weights() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("new/tuned.gguf");
    let merged = Merged::open(&checkpoint("qwen3"), fixture("qwen3/adapter"), in_f32()).unwrap();
    let report = merged.save_gguf(&path, GgufType::F32).unwrap();
    assert_eq!((report.rounding_error, report.kept), (0.0, 1.0));
    merged.save(folder.path().join("merged")).unwrap();
    let weights = folder.path().join("merged/model.safetensors");
    let weights = candle_tune::candle_core::safetensors::load(weights, &Device::Cpu).unwrap();

    let mut file = File::open(path).unwrap();
    let content = Content::read(&mut file).unwrap();
    assert_eq!((content.tensor_infos.len(), report.tensors), (weights.len(), weights.len()));
    let found = content.tensor(&mut file, "blk.1.attn_v.weight", &Device::Cpu).unwrap();
    let wanted = &weights["model.layers.1.self_attn.v_proj.weight"];
    assert_eq!(values(&found.dequantize(&Device::Cpu).unwrap()), values(wanted));
}

#[test]
fn what_llama_cpp_would_read_as_something_else_is_refused_by_name() {
    let prefixed = json!({ "type": "ByteLevel", "add_prefix_space": true, "trim_offsets": true });
    let alone = json!({ "content": "<|endoftext|>", "special": true, "single_word": true });
    let end = read_json(fixture("llama/model/tokenizer.json"))["added_tokens"][0]["id"].to_string();
    for (case, name, changes, words) in [
        ("llama", "config.json", json!({ "hidden_act": "gelu" }), "`hidden_act`"),
        ("gpt2", "config.json", json!({ "scale_attn_weights": false }), "`scale_attn_weights`"),
        ("llama", "tokenizer.json", json!({ "pre_tokenizer": prefixed }), "add_prefix_space"),
        ("llama", "tokenizer.json", json!({ "normalizer": { "type": "Lowercase" } }), "Lowercase"),
        (
            "llama",
            "tokenizer_config.json",
            json!({ "split_special_tokens": true }),
            "split_special",
        ),
        (
            "llama",
            "tokenizer_config.json",
            json!({ "added_tokens_decoder": { end: alone } }),
            "`single_word`",
        ),
    ] {
        let base = copy(&format!("{case}/model"));
        edit_json(base.path().join(name), changes);
        let file = base.path().join("tuned.gguf");
        assert_fails(export(base.path(), &format!("{case}/adapter"), &file), &["llama.cpp", words]);
        assert!(!file.exists());
    }
    let folder = TempDir::new().unwrap();
    let export = |base, adapter| export(&fixture(base), adapter, &folder.path().join("a.gguf"));
    assert_fails(export("gpt2/model", "classifiers/gpt2/adapter"), &["not for a language model"]);
    assert_fails(export("qwen2/model", "qwen2/adapter"), &["llama.cpp", "`head_dim`"]);
    assert_fails(export("stock/t5/model", "stock/t5/blocks"), &["`t5` cannot be exported"]);
}

#[test]
fn each_family_names_what_llama_cpp_lacks() {
    let plain = json!({ "attention_bias": false, "mlp_bias": false, "hidden_act": "silu" });
    let yarn = |key: &str, value: Value| json!({ "rope_scaling": { "rope_type": "yarn", "factor": 2, key: value } });
    for (case, changes, words) in [
        ("llama", yarn("beta_fast", json!(16)), "`beta_fast`"),
        ("llama", yarn("truncate", json!(false)), "`truncate`"),
        ("gemma2", json!({ "attention_bias": true }), "`attention_bias`"),
        ("gemma2", json!({ "tie_word_embeddings": true }), "a head that differs"),
        ("gemma3-text", json!({ "query_pre_attn_scalar": 3 }), "`query_pre_attn_scalar`"),
        ("gemma3-text", json!({ "hidden_activation": "relu" }), "`hidden_activation`"),
        ("smollm3", json!({ "no_rope_layers": [0, 1, 1, 1] }), "`no_rope_layers`"),
    ] {
        let base = copy(&format!("{case}/model"));
        edit_json(base.path().join("config.json"), plain.clone());
        edit_json(base.path().join("config.json"), changes);
        let outcome = export(base.path(), &format!("{case}/adapter"), &base.path().join("a.gguf"));
        assert_fails(outcome, &["llama.cpp", "lacks", words]);
    }
}

#[test]
fn the_context_ends_where_dynamic_scaling_would_begin() {
    let base = copy("llama/model");
    let changes = json!({ "rope_scaling": { "rope_type": "dynamic", "factor": 4 }, "max_position_embeddings": 96 });
    edit_json(base.path().join("config.json"), changes);
    let file = base.path().join("a.gguf");
    let report = export(base.path(), "llama/adapter", &file).unwrap();
    assert_mentions(&report.warnings.concat(), &["dynamic", "96 tokens"]);
    assert_eq!(Checkpoint::open(file).unwrap().context_length().unwrap(), Some(96));
}

#[test]
fn tokens_that_swallow_white_space_are_refused_where_the_prompt_has_some() {
    let base = copy("llama/model");
    let end = read_json(fixture("llama/model/tokenizer.json"))["added_tokens"][0]["id"].to_string();
    let token = json!({ "content": "<|endoftext|>", "special": true, "rstrip": true });
    let export = |after: &str| {
        let turn = format!("{{{{ m.content + '<|endoftext|>{after}' }}}}");
        let template = ["{% for m in messages %}", &turn, "{% endfor %}"].concat();
        let changes = json!({ "added_tokens_decoder": { &end: token }, "chat_template": template });
        edit_json(base.path().join("tokenizer_config.json"), changes);
        export(base.path(), "llama/adapter", &base.path().join("a.gguf"))
    };
    assert_mentions(&export("").unwrap().warnings.concat(), &["white space", "<|endoftext|>"]);
    assert_fails(export(" "), &["llama.cpp", "`rstrip`"]);
}

#[test]
fn only_an_earlier_export_and_its_unedited_modelfile_are_replaced() {
    let folder = TempDir::new().unwrap();
    let export = |name| export(&fixture("llama/model"), "llama/adapter", &folder.path().join(name));
    let modelfile = export("a.gguf").unwrap().modelfile.unwrap();
    export("a.gguf").unwrap();
    export("b c.gguf").unwrap();
    let text = fs::read_to_string(&modelfile).unwrap();
    assert!(text.starts_with("FROM \"./b c.gguf\"\n"), "{text}");

    let edited = text.replace("temperature 0", "temperature 1");
    fs::write(&modelfile, &edited).unwrap();
    let report = export("a.gguf").unwrap();
    assert_mentions(&report.warnings.concat(), &["Modelfile", "stays"]);
    assert_eq!((report.modelfile, fs::read_to_string(modelfile).unwrap()), (None, edited));

    let other = folder.path().join("adapter.gguf");
    candle_tune::adapter::export_gguf(&checkpoint("llama"), fixture("llama/adapter"), &other)
        .unwrap();
    let bytes = fs::read(&other).unwrap();
    assert_fails(export("adapter.gguf"), &["adapter.gguf", "not replaced"]);
    assert_eq!(fs::read(other).unwrap(), bytes);
}

/// The file for a fixture's model with its adapter.
fn as_file(case: &str, folder: &TempDir) -> PathBuf {
    let file = folder.path().join("base.gguf");
    let merged = Merged::open(&checkpoint(case), fixture(case).join("adapter"), in_f32()).unwrap();
    merged.save_gguf(&file, GgufType::F32).unwrap();
    file
}

#[test]
fn a_base_that_cannot_be_read_as_it_is_meant_is_refused_by_name() {
    let folder = TempDir::new().unwrap();
    let file = as_file("llama", &folder);
    let bytes = fs::read(&file).unwrap();
    let changed = |old: &str, new: &str| {
        let at = bytes.windows(old.len()).position(|text| text == old.as_bytes()).unwrap();
        [&bytes[..at], new.as_bytes(), &bytes[at + old.len()..]].concat()
    };
    let with_size = |key: &str, size: u32| {
        // The value follows the key and four bytes for its type.
        let at = bytes.windows(key.len()).position(|text| text == key.as_bytes()).unwrap();
        let at = at + key.len() + 4;
        [&bytes[..at], &size.to_le_bytes(), &bytes[at + 4..]].concat()
    };
    assert_fails(Checkpoint::open("models/absent.gguf"), &["there is no file"]);
    for (bytes, words) in [
        (with_size("llama.embedding_length", u32::MAX), "a width of 4294967295"),
        (changed("llama", "mamba"), "`mamba` cannot be read"),
        (changed("llama.vocab_size", "llama.expert_use"), "`llama.expert_use`"),
        (changed("blk.1.attn_v", "blk.1.attn_x"), "blk.1.attn_x.weight"),
        (changed("gpt-2", "olmo9"), "`olmo9`"),
        (changed("GGUF", "text"), "or a GGUF file"),
        (bytes[..bytes.len() - 40].into(), "cut short"),
        (bytes[..200].into(), "cut short"),
    ] {
        fs::write(&file, bytes).unwrap();
        assert_fails(Checkpoint::open(&file).and_then(|base| base.tokenizer()), &[words]);
    }
    candle_tune::adapter::export_gguf(
        &checkpoint("llama"),
        fixture("llama/adapter"),
        folder.path().join("a.gguf"),
    )
    .unwrap();
    assert_fails(Checkpoint::open(folder.path().join("a.gguf")), &["`adapter`", "no model"]);
}

#[test]
fn an_export_does_not_replace_its_own_base() {
    let folder = TempDir::new().unwrap();
    let file = as_file("llama", &folder);
    let bytes = fs::read(&file).unwrap();
    assert_fails(export(&file, "llama/adapter", &file), &["is the base model"]);
    assert_eq!(fs::read(file).unwrap(), bytes);
}
