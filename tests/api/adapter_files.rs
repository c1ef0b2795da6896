//! Saving and loading adapters.

use std::fs;

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::candle_core::{DType, Device, safetensors};
use candle_tune::lora;
use serde_json::json;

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
                .map(|(name, tensor)| (name, tensor.to_vec2().unwrap()))
                .collect::<std::collections::BTreeMap<_, Vec<Vec<f32>>>>()
        });
        theirs.retain(|name, _| !name.contains("base_layer"));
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
fn a_changed_copy_of_the_embedding_is_not_ignored() {
    let folder = copy("llama3/adapter");
    let key = "base_model.model.model.embed_tokens.base_layer.weight";
    edit_tensors(folder.path().join(WEIGHTS), |tensors| {
        _ = tensors.insert(key.into(), (&tensors[key] + 1.0).unwrap())
    });
    assert_fails(adapter::load(&mut base("llama3"), &folder), &[key, "differs"]);
}

#[test]
fn options_that_change_the_maths_are_refused_by_name() {
    let changes = [
        ("use_dora", json!(true)),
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
