//! Saving and loading adapters.

use std::fs;

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::candle_core::{DType, Device, Tensor, safetensors};
use candle_tune::lora;
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const UP_B: &str = "base_model.model.model.layers.0.mlp.up_proj.lora_B.weight";

#[test]
fn saving_gives_back_the_factors_that_peft_wrote_and_reloads_exactly() {
    for case in CASES {
        let (model, folder) = (adapted(case), tempfile::tempdir().unwrap());
        adapter::save(&model, &folder, SaveOptions::new()).unwrap();
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
        let [ours, mut theirs] = [folder.path(), &fixture(case).join("adapter")].map(|folder| {
            let tensors = safetensors::load(folder.join(WEIGHTS), &Device::Cpu).unwrap();
            tensors
                .into_iter()
                .map(|(name, tensor)| (name, (tensor.dims().to_vec(), values(&tensor))))
                .collect::<std::collections::BTreeMap<_, _>>()
        });
        theirs.retain(|name, _| !name.contains("base_layer") || name.contains(".lora_"));
        assert_eq!(ours, theirs);

        let mut reloaded = base(case);
        adapter::load(&mut reloaded, &folder).unwrap();
        assert_eq!(logits(&reloaded), logits(&model));
    }
}

#[test]
fn the_config_is_the_one_that_peft_writes() {
    let folder = tempfile::tempdir().unwrap();
    let mut model = base("gpt2");
    lora::inject(&mut model, &lora::LoraConfig::new(3).alpha(5.0)).unwrap();
    adapter::save(&model, &folder, SaveOptions::new()).unwrap();
    let mut peft = read_json(fixture("gpt2/adapter").join(CONFIG));
    peft["target_modules"] = json!(["c_attn"]);
    peft["base_model_name_or_path"] =
        json!(std::path::absolute(fixture("gpt2").join("model")).unwrap());
    for (key, value) in read_json(folder.path().join(CONFIG)).as_object().unwrap() {
        assert_eq!(Some(value), peft.get(key), "{key}");
    }
}

#[test]
fn a_failed_save_leaves_the_old_adapter() {
    let folder = copy("llama/adapter");
    let model = adapted("llama");
    let (_, var) = &lora::parameters(&model).unwrap()[3];
    var.set(&(var.as_tensor() * f64::NAN).unwrap()).unwrap();
    assert_fails(adapter::save(&model, &folder, SaveOptions::new()), &["NaN", "k_proj.lora_B"]);
    assert_fails(adapter::save(&base("llama"), &folder, SaveOptions::new()), &["no adapter"]);
    let mut reloaded = base("llama");
    adapter::load(&mut reloaded, &folder).unwrap();
    assert_eq!(weights(&reloaded), weights(&adapted("llama")));
}

#[test]
fn tensors_that_do_not_fit_are_listed_together_and_change_nothing() {
    let folder = copy("llama/adapter");
    edit_tensors(folder.path().join(WEIGHTS), |tensors| {
        let tensor = tensors.remove(UP_B).unwrap();
        tensors.insert(UP_B.replacen("model.model.model", "model.model", 1), tensor.clone());
        tensors.insert(UP_B.replace("up_proj", "down_proj"), tensor);
    });
    let mut model = base("llama");
    let words = [
        UP_B,
        "base_model.model.layers.0.mlp.up_proj",
        "down_proj.lora_B.weight is [35, 5]",
        "[18, 3]",
    ];
    assert_fails(adapter::load(&mut model, &folder), &words);
    assert_fails(adapter::load(&mut model, fixture("gpt2/adapter")), &["does not fit", "c_attn"]);
    assert_fails(adapter::load(&mut model, fixture("llama/model")), &["not an adapter"]);
    assert_eq!(lora::count(&model).unwrap().trainable, 0);
}

#[test]
fn what_is_declared_or_grown_must_be_in_the_file() {
    let cases: [(&str, &str, &[&str], &[&str]); 5] = [
        (
            "gpt2",
            "modules",
            &["ln_f.weight", "h.0.ln_1.bias"],
            &["missing", "ln_f.weight", "h.0.ln_1.bias"],
        ),
        ("llama3", "lora-biases", &["v_proj.base_layer.bias"], &["missing", "v_proj.bias"]),
        (
            "llama3",
            "own-rows",
            &["embed_tokens.token_adapter.base"],
            &["embed_tokens.weight", "from 283 to 285"],
        ),
        ("llama", "tied-rows", &["delta"], &["missing", "trainable_tokens_delta"]),
        ("llama3", "resized", &[], &["lm_head.weight", "from 283 to 285"]),
    ];
    for (case, adapter, removed, words) in cases {
        let (folder, mut model) = (copy(&format!("trained/{adapter}/adapter")), base(case));
        edit_tensors(folder.path().join(WEIGHTS), |tensors| {
            tensors.retain(|key, _| !removed.iter().any(|name| key.contains(name)))
        });
        assert_fails(adapter::load(&mut model, &folder), words);
        assert_eq!(
            (lora::count(&model).unwrap().trainable, logits(&model)),
            (0, logits(&base(case)))
        );
    }
}

#[test]
fn absurd_sizes_are_refused_before_anything_is_allocated() {
    let changes = [
        (json!({ "trainable_token_indices": [283, 284, 4_000_000_000_u32] }), "4000000001"),
        (
            json!({ "trainable_token_indices": { "q_proj": [4_000_000_000_u32] } }),
            "no row 4000000000",
        ),
        (json!({ "trainable_token_indices": [7, 7, 8] }), "distinct"),
        (json!({ "trainable_token_indices": [-1] }), "trainable_token_indices"),
        (json!({ "r": 1_u64 << 40 }), "rank"),
        (json!({ "bias": "some" }), "`bias`"),
    ];
    for (change, words) in changes {
        let folder = copy("trained/tied-rows/adapter");
        edit_json(folder.path().join(CONFIG), change);
        assert_fails(adapter::load(&mut base("llama"), &folder), &[words]);
    }

    let key = "base_model.model.model.embed_tokens.weight";
    let tensor = |shape: [u64; 2], end: u64| json!({ key: { "dtype": "F32", "shape": shape, "data_offsets": [0, end] } });
    let record = |text: &str| json!({ "__metadata__": { "candle_tune": text } });
    let headers = [
        (tensor([1 << 40, 18], 72 << 40), "truncated"),
        (tensor([1 << 40, 18], 0), "damaged"),
        (tensor([1 << 62, 1 << 62], 0), "damaged"),
        (tensor([1 << 62, 0], 0), "of another shape"),
        (record("["), "not a JSON object"),
        (record(r#"{"version": 2}"#), "newer"),
        (record(r#"{"version": 1, "labels": ["a", "a"]}"#), "twice"),
        (record(r#"{"version": 1, "rows": {"lm_head": [4000000000]}}"#), "missing"),
    ];
    for (header, words) in headers {
        let (folder, header) = (copy("llama/adapter"), header.to_string());
        fs::write(
            folder.path().join(WEIGHTS),
            [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat(),
        )
        .unwrap();
        assert_fails(adapter::load(&mut base("llama"), &folder), &[words]);
        match adapter::inspect(&folder) {
            Ok(report) => assert_mentions(&format!("{report:#}"), &["0.0 KiB"]),
            Err(fault) => assert_mentions(&fault.to_string(), &[words]),
        }
    }

    // PEFT never shards an adapter, so an index is not followed anywhere.
    let folder = copy("llama/adapter");
    fs::remove_file(folder.path().join(WEIGHTS)).unwrap();
    let index = json!({ "weight_map": { UP_B: fixture("llama/adapter").join(WEIGHTS) } });
    fs::write(folder.path().join(format!("{WEIGHTS}.index.json")), index.to_string()).unwrap();
    assert_fails(adapter::load(&mut base("llama"), &folder), &["has no", WEIGHTS]);
}

#[test]
fn an_adapter_knows_its_base_in_any_form_and_tells_other_weights_apart() {
    let folder = tempfile::tempdir().unwrap();
    adapter::save(&adapted("gpt2"), &folder, SaveOptions::new()).unwrap();
    let (rounded, stored) = (copy("gpt2/model"), tempfile::tempdir().unwrap());
    edit_tensors(rounded.path().join("model.safetensors"), |tensors| {
        tensors.values_mut().for_each(|tensor| *tensor = tensor.to_dtype(DType::BF16).unwrap())
    });
    let quantized = quantized("gpt2", candle_tune::quant::Quantization::Nf4).unwrap();
    quantized.save(&stored).unwrap();
    for mut model in [
        quantized,
        load(&rounded).unwrap(),
        load(&stored).unwrap(),
        load(fixture("pickled/gpt2")).unwrap(),
    ] {
        adapter::load(&mut model, &folder).unwrap();
    }

    for name in ["transformer.h.1.mlp.c_fc.weight", "transformer.ln_f.bias"] {
        let changed = copy("gpt2/model");
        edit_tensors(changed.path().join("model.safetensors"), |tensors| {
            let mut swapped = values(&tensors[name]);
            swapped.swap(10, 11);
            tensors.insert(
                name.into(),
                Tensor::from_vec(swapped, tensors[name].shape(), &Device::Cpu).unwrap(),
            );
        });
        let mut model = load(&changed).unwrap();
        assert_eq!(
            adapter::load(&mut model, &folder).unwrap_err().kind(),
            candle_tune::ErrorKind::OtherBase
        );
        adapter::load_on_other_base(&mut model, &folder).unwrap();
        assert_eq!(weights(&model), weights(&adapted("gpt2")));
    }
}

#[test]
fn options_that_change_the_maths_are_refused_by_name() {
    let changes = [
        ("use_qalora", json!(true)),
        ("ensure_weight_tying", json!(true)),
        ("init_lora_weights", json!("pissa")),
        ("peft_type", json!("IA3")),
        ("layer_replication", json!([[0, 1]])),
        ("a_future_variant", json!({ "on": true })),
        ("r", json!("three")),
    ];
    for (key, value) in changes {
        let folder = copy("llama3/adapter");
        edit_json(folder.path().join(CONFIG), json!({ key: value }));
        assert_fails(adapter::load(&mut base("llama3"), &folder), &[&format!("`{key}`"), CONFIG]);
    }
}

#[test]
fn harmless_options_and_half_precision_load() {
    let folder = copy("llama/adapter");
    let changes = json!({
        "ensure_weight_tying": true, "a_future_flag": false, "modules_to_save": ["score"], "exclude_modules": ["nothing"], "task_type": null,
        "target_modules": "all-linear", "alpha_pattern": { "absent": 1, "k_proj": 1.5 }, "init_lora_weights": "gaussian",
    });
    edit_json(folder.path().join(CONFIG), changes);
    edit_tensors(folder.path().join(WEIGHTS), |tensors| {
        tensors.values_mut().for_each(|tensor| *tensor = tensor.to_dtype(DType::F16).unwrap())
    });
    let mut model = base("llama");
    adapter::load(&mut model, &folder).unwrap();
    assert_close("logits", &logits(&model), &logits(&adapted("llama")), 5e-3);
}

#[test]
fn a_copy_of_the_tokenizer_is_for_other_programs_and_replaces_none_of_the_users() {
    let (folder, model) = (TempDir::new().unwrap(), adapted("llama"));
    let save = |on| adapter::save(&model, &folder, SaveOptions::new().with_tokenizer(on)).unwrap();
    let path = folder.path().join("tokenizer.json");
    save(true);
    assert!(path.exists());
    // On another base, the adapter still takes that base's tokenizer.
    let other = copy("llama/model");
    edit_json(
        other.path().join("tokenizer.json"),
        json!({ "normalizer": { "type": "Lowercase" } }),
    );
    let other = candle_tune::Checkpoint::open(&other).unwrap();
    let tokenizer = adapter::tokenizer(&other, &folder).unwrap();
    assert_eq!(tokenizer.encode("TEA").unwrap(), tokenizer.encode("tea").unwrap());

    save(false);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    fs::write(&path, "mine").unwrap();
    save(true);
    assert_eq!(fs::read_to_string(path).unwrap(), "mine");
}
