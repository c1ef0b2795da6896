//! An adapter on other weights, or on a config with other maths, than it was trained on.

use std::fs;
use std::path::Path;

use candle_tune::adapter;
use candle_tune::candle_core::{DType, Tensor};
use candle_tune::data::Labels;
use candle_tune::lora::{self, LoraConfig};
use candle_tune::merge::{MergeOptions, Merged};
use candle_tune::quant::Quantization;
use candle_tune::{CausalLm, Checkpoint, Classifier, ErrorKind, LoadOptions, Result};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::classifiers::{CLASSIFIERS, model_of, scores};
use crate::merging::saved;
use crate::support::*;

fn with_config(model: &str, changes: &Value) -> TempDir {
    let folder = copy(model);
    edit_json(folder.path().join("config.json"), changes.clone());
    folder
}

fn with_tensors(model: &str, change: impl Fn(&str, &Tensor) -> Tensor) -> TempDir {
    let folder = copy(model);
    edit_tensors(folder.path().join("model.safetensors"), |tensors| {
        tensors.iter_mut().for_each(|(name, tensor)| *tensor = change(name, tensor))
    });
    folder
}

fn negating(model: &str, wanted: &str) -> TempDir {
    with_tensors(model, |name, one| if name == wanted { one.neg().unwrap() } else { one.clone() })
}

/// Loading, merging and exporting a language model's adapter.
fn uses(base: &Path, adapter: &Path, is_allowed: bool) -> [Result<()>; 3] {
    let (checkpoint, out) = (Checkpoint::open(base).unwrap(), TempDir::new().unwrap());
    let (mut model, file) = (load(base).unwrap(), out.path().join("a.gguf"));
    let merged = Merged::open(&checkpoint, adapter, MergeOptions::new().on_other_base(is_allowed));
    let (loaded, exported) = if is_allowed {
        let loaded = adapter::load_on_other_base(&mut model, adapter);
        (loaded, adapter::export_gguf_on_other_base(&checkpoint, adapter, &file))
    } else {
        (adapter::load(&mut model, adapter), adapter::export_gguf(&checkpoint, adapter, &file))
    };
    assert_eq!(file.exists(), exported.is_ok());
    [loaded.map(drop), merged.map(drop), exported.map(drop)]
}

#[track_caller]
fn assert_taken(base: impl AsRef<Path>, adapter: impl AsRef<Path>) {
    for outcome in uses(base.as_ref(), adapter.as_ref(), false) {
        outcome.unwrap();
    }
}

#[track_caller]
fn assert_refused(base: impl AsRef<Path>, adapter: impl AsRef<Path>, cause: &str) {
    for outcome in uses(base.as_ref(), adapter.as_ref(), false) {
        assert_eq!(outcome.as_ref().expect_err(cause).kind(), ErrorKind::OtherBase);
        assert_fails(outcome, &[cause]);
    }
    for outcome in uses(base.as_ref(), adapter.as_ref(), true) {
        outcome.unwrap();
    }
}

fn fresh(case: &str) -> TempDir {
    let mut model = base(case);
    lora::inject(&mut model, &LoraConfig::new(2)).unwrap();
    saved(&model)
}

#[test]
fn a_config_is_refused_exactly_if_it_changes_the_logits() {
    let llama3 = read_json(fixture("llama3/model/config.json"));
    let key = ["rope_scaling", "rope_parameters"].into_iter().find(|key| llama3[key].is_object());
    let (key, mut stretched) = (key.unwrap(), llama3[key.unwrap()].clone());
    stretched["factor"] = json!(3.0);
    let linear = |factor| json!({ "rope_scaling": { "type": "linear", "factor": factor } });
    let resaved = json!({
        "rope_parameters": null, "rope_theta": 10000, "rope_scaling": null, "torch_dtype": "float16",
        "transformers_version": "4.40.0", "_name_or_path": "a/b", "attention_bias": null,
        "rms_norm_eps": 9.999999974752427e-07, "hidden_act": "swish", "use_cache": false,
    });
    let ids = Vec::from_iter(1..20);
    for (case, changes, cause) in [
        (
            "llama",
            json!({ "rope_parameters": { "rope_theta": 5e5 } }),
            "`rope_theta` was 10000, and is now 500000",
        ),
        ("llama", json!({ "rope_parameters": null, "rope_theta": 100 }), "`rope_theta`"),
        ("llama", linear(2.0), "`rope_scaling` was none"),
        ("llama3", json!({ key: stretched }), "`rope_scaling` was llama3"),
        ("llama", json!({ "rms_norm_eps": 1e-5 }), "`rms_norm_eps`"),
        ("llama", json!({ "hidden_act": "gelu" }), "`hidden_act` was silu, and is now gelu"),
        (
            "llama",
            json!({ "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 20 }),
            "`head_dim`",
        ),
        (
            "llama",
            json!({ "model_type": "mistral", "sliding_window": 4 }),
            "`sliding_window` was none",
        ),
        ("mistral", json!({ "sliding_window": null }), "`sliding_window` was 7"),
        (
            "qwen2",
            json!({ "layer_types": ["sliding_attention", "full_attention"] }),
            "`sliding_window`",
        ),
        ("gpt2", json!({ "n_head": 1 }), "`n_head`"),
        ("gpt2", json!({ "layer_norm_epsilon": 1e-3 }), "`layer_norm_epsilon`"),
        ("gpt2", json!({ "activation_function": "gelu" }), "`activation_function`"),
        ("gpt2", json!({ "scale_attn_weights": false }), "`scale_attn_weights`"),
        ("gpt2", json!({ "scale_attn_by_inverse_layer_idx": true }), "`scale_attn_by"),
        ("llama", resaved, ""),
        ("llama", linear(1.0), ""),
        ("llama", json!({ "model_type": "mistral", "sliding_window": null }), ""),
        (
            "llama",
            json!({ "max_position_embeddings": 64, "eos_token_id": 2, "pad_token_id": 1, "attention_dropout": 0.1 }),
            "",
        ),
        ("qwen2", json!({ "layer_types": null }), ""),
        (
            "gpt2",
            json!({ "activation_function": "gelu_pytorch_tanh", "resid_pdrop": 0.3, "n_ctx": 9 }),
            "",
        ),
    ] {
        let (model, adapter) = (format!("{case}/model"), fresh(case));
        let other = with_config(&model, &changes);
        let [then, now] = [&*fixture(&model), other.path()].map(|folder| {
            values(&load(folder).unwrap().logits(&ids, &candle_tune::nn::Pass::eval()).unwrap())
        });
        assert_eq!(then == now, cause.is_empty(), "{changes}");
        if cause.is_empty() {
            assert_taken(other, adapter);
        } else {
            assert_refused(other, adapter, cause);
        }
    }
}

#[test]
fn a_merge_minds_what_the_built_in_models_cannot_compute() {
    let adapter = fresh("llama");
    for (changes, cause) in [
        (json!({ "model_type": "gemma" }), "`model_type` was llama, and is now gemma"),
        (json!({ "is_causal": false }), "`is_causal`"),
        (json!({ "rope_scaling": { "rope_type": "yarn", "factor": 4.0 } }), "yarn"),
        (json!({ "hidden_act": "relu2" }), "relu2"),
    ] {
        let folder = with_config("llama/model", &changes);
        let other = Checkpoint::open(&folder).unwrap();
        assert_fails(Merged::open(&other, &adapter, MergeOptions::new()), &[cause]);
    }
}

#[test]
fn a_change_in_any_tensor_is_refused_and_another_float_type_is_not() {
    for case in ["llama", "qwen3", "gpt2"] {
        let (model, adapter) = (format!("{case}/model"), fresh(case));
        let mut names = Vec::new();
        edit_tensors(copy(&model).path().join("model.safetensors"), |tensors| {
            names.extend(tensors.keys().filter(|name| !name.contains(".0.")).cloned())
        });
        assert!(names.len() > 10);
        for name in names {
            assert_refused(negating(&model, &name), &adapter, "other weights");
        }
        for dtype in [DType::BF16, DType::F16, DType::F32] {
            let other = with_tensors(&model, |_, tensor| tensor.to_dtype(dtype).unwrap());
            assert_taken(&other, &adapter);
            let mut on_copy = load(&other).unwrap();
            lora::inject(&mut on_copy, &LoraConfig::new(2)).unwrap();
            assert_taken(fixture(&model), saved(&on_copy));
        }
        let small = TempDir::new().unwrap();
        quantized(case, Quantization::Nf4).unwrap().save(&small).unwrap();
        assert_taken(small, adapter);
    }
    CASES.into_iter().for_each(|case| assert_taken(fixture(case).join("model"), fresh(case)));
}

#[test]
fn the_matrices_of_a_base_that_is_stored_quantized_are_compared() {
    let store = |dense: &Path, method: Quantization| {
        let (options, folder) = (LoadOptions::new().quantize(method), TempDir::new().unwrap());
        let model = CausalLm::load(&Checkpoint::open(dense).unwrap(), options).unwrap();
        model.save(&folder).unwrap();
        folder
    };
    let train = |base: &Path| {
        let mut model = load(base).unwrap();
        lora::inject(&mut model, &LoraConfig::new(2)).unwrap();
        saved(&model)
    };
    for (case, layer) in [("llama", "1.self_attn.v_proj.weight"), ("gpt2", "1.mlp.c_fc.weight")] {
        let model = format!("{case}/model");
        // Far less than the noise of quantization.
        let tuned = with_tensors(&model, |name, one| {
            if name.ends_with(layer) { (one * 1.01).unwrap() } else { one.clone() }
        });
        let (dense, on_dense) = (fixture(&model), fresh(case));
        let [small, other] = [&*dense, tuned.path()].map(|from| store(from, Quantization::Nf4));
        let (on_small, int8) = (train(small.path()), store(&dense, Quantization::Int8));
        for adapter in [&on_small, &on_dense] {
            for same in [&*dense, small.path(), int8.path()] {
                assert_taken(same, adapter);
            }
            assert_refused(&other, adapter, "other weights");
            assert_refused(&tuned, adapter, "other weights");
        }
        let decoded = TempDir::new().unwrap();
        let merged = Merged::open(&Checkpoint::open(&small).unwrap(), &on_small, in_f32());
        merged.unwrap().save(&decoded).unwrap();
        assert_taken(decoded, &on_small);

        // Like those from bitsandbytes, these no longer tell what they were made from.
        for folder in [&small, &other, &int8] {
            forget(folder.path().join("model.safetensors"), "origins");
        }
        let on_small = train(small.path());
        for same in [&*dense, small.path(), int8.path()] {
            assert_taken(same, &on_small);
        }
        assert_refused(&other, &on_small, "other weights");
        for key in ["maths", "decoded", "decoded", "stored_as"] {
            forget(on_small.path().join("adapter_model.safetensors"), key);
        }
        assert_refused(&other, &on_small, "other weights");
    }
}

#[test]
fn a_classifiers_base_is_checked_too() {
    let open = |folder: &Path| {
        let options = LoadOptions::new().labels(Labels::new(0..3).unwrap());
        Classifier::load(&Checkpoint::open(folder).unwrap(), options).unwrap()
    };
    let mut refusals = 0;
    for case in CLASSIFIERS {
        let mut model = open(&fixture(&model_of(case)));
        let then = scores(&model, case);
        lora::inject(&mut model, &LoraConfig::new(2)).unwrap();
        let adapter = saved(&model);
        for changes in [
            json!({ "hidden_dropout_prob": 0.3 }),
            json!({ "layer_norm_eps": 0.01 }),
            json!({ "hidden_act": "tanh" }),
            json!({ "pooler_hidden_act": "relu" }),
            json!({ "conv_act": "relu" }),
        ] {
            let other = with_config(&model_of(case), &changes);
            let mut model = open(other.path());
            let differs = scores(&model, case) != then;
            let base = Checkpoint::open(&other).unwrap();
            let faults = [
                adapter::load(&mut model, &adapter).err(),
                Merged::open(&base, &adapter, MergeOptions::new()).err(),
            ];
            let kinds = faults.map(|fault| fault.map(|fault| fault.kind()));
            assert_eq!(kinds, [differs.then_some(ErrorKind::OtherBase); 2], "{case}: {changes}");
            refusals += usize::from(differs);
        }
    }
    assert!(refusals > 8);

    let mut model = open(&fixture("classifiers/bert/model"));
    lora::inject(&mut model, &LoraConfig::new(2)).unwrap();
    let other = with_tensors("classifiers/bert/model", |name, tensor| {
        if name.contains("position_emb") { tensor.neg().unwrap() } else { tensor.clone() }
    });
    let merged = Merged::open(&Checkpoint::open(&other).unwrap(), saved(&model), in_f32());
    assert_fails(merged, &["other weights"]);
}

#[test]
fn an_adapter_without_a_record_is_compared_with_the_folder_that_it_names() {
    let adapter = TempDir::new().unwrap();
    for name in ["adapter_config.json", "adapter_model.safetensors"] {
        fs::copy(fixture("stock/llama/blocks").join(name), adapter.path().join(name)).unwrap();
    }
    let model = "stock/llama/model";
    let (weights, maths) =
        (negating(model, "model.norm.weight"), with_config(model, &json!({ "rms_norm_eps": 0.1 })));
    let name = |name: Value| {
        let changes = json!({ "base_model_name_or_path": name });
        edit_json(adapter.path().join("adapter_config.json"), changes)
    };
    for unknown in [Value::Null, "some/where".into()] {
        name(unknown);
        assert_taken(&weights, &adapter);
    }
    name(json!(fixture(model)));
    assert_taken(copy(model), &adapter);
    assert_refused(weights, &adapter, "other weights");
    assert_refused(maths, &adapter, "`rms_norm_eps`");
}

#[test]
fn an_export_needs_no_weights_and_still_minds_the_config() {
    let (adapter, bare) = (fresh("llama"), copy("llama/model"));
    fs::remove_file(bare.path().join("model.safetensors")).unwrap();
    let export = || {
        adapter::export_gguf(
            &Checkpoint::open(&bare).unwrap(),
            &adapter,
            bare.path().join("a.gguf"),
        )
    };
    assert_eq!(export().unwrap().layers, 4);
    edit_json(bare.path().join("config.json"), json!({ "rms_norm_eps": 0.1 }));
    assert_fails(export(), &["`rms_norm_eps`"]);
}

#[cfg(feature = "cli")]
#[test]
fn every_command_refuses_another_base_until_the_flag_allows_it() {
    use crate::cli::{TRAIN, run, workspace};

    let folder = workspace();
    run(&folder, &format!("{TRAIN} --steps 1 --out a")).json();
    let classes = "--data data.csv --text-column q --label-column a";
    let classify = "train --json --task classify --model @llama/model --steps 1 --out c";
    run(&folder, &format!("{classify} {classes}")).json();
    let data = "--data data.csv --prompt-column q --completion-column a";
    for (other, cause) in [
        (negating("llama/model", "model.norm.weight"), "other weights"),
        (with_config("llama/model", &json!({ "hidden_act": "relu" })), "`hidden_act`"),
    ] {
        let outs = TempDir::new().unwrap();
        let (model, out) = (other.path().display(), outs.path().display());
        for line in [
            format!("train --adapter a {data} --steps 1 --out {out}/further"),
            format!("eval --adapter a {data}"),
            "generate --adapter a --prompt the --max-tokens 2".into(),
            "predict --adapter c --text the".into(),
            "inspect a".into(),
            format!("merge --adapter a --out {out}/merged"),
            format!("export --adapter a --out {out}/a.gguf"),
        ] {
            let (line, before) =
                (format!("{line} --json --model {model}"), fs::read_dir(&outs).unwrap().count());
            run(&folder, &line).assert_fails(&[cause, "--allow-other-base"]);
            assert_eq!(fs::read_dir(&outs).unwrap().count(), before);
            let allowed = run(&folder, &format!("{line} --allow-other-base"));
            allowed.json();
            assert_mentions(&allowed.stderr(), &[cause]);
        }
        run(&folder, &format!("train --json --resume --out {out}/further")).json();
    }
    run(&folder, &format!("eval --adapter a {data} --model @gpt2/model --allow-other-base"))
        .assert_fails(&["does not fit"]);
}
