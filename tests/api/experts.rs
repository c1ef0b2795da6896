//! What only mixtures of experts have. `peft.rs` has their numbers, and `families.rs` the rest.

use candle_tune::adapter::{self, Adapters, SaveOptions};
use candle_tune::candle_core::{DType, Device, Tensor, safetensors};
use candle_tune::data::Example;
use candle_tune::lora::{self, Combination, Init, LoraConfig, Targets};
use candle_tune::merge::{MergeOptions, Merged};
use candle_tune::nn::{self, Layer, ModuleTree, Pass};
use candle_tune::quant::Quantization;
use candle_tune::train::{TrainConfig, Trainer};
use candle_tune::{Backend, CausalLm, LoadOptions};
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

fn all_linear() -> LoraConfig {
    LoraConfig::new(2).targets(Targets::AllLinear)
}

/// The ends of the adapted paths in the MLP of block 1.
fn in_mlp(case: &str, config: LoraConfig) -> Vec<String> {
    let plan = lora::plan(&base(case), &config).unwrap();
    let ends = plan.layers().iter().filter_map(|layer| layer.path.split_once(".1.mlp."));
    ends.map(|(_, end)| end.into()).collect()
}

#[test]
fn targets_take_the_experts_by_any_of_their_names_and_a_router_only_by_its_own() {
    let both = ["experts.gate_up_proj", "experts.down_proj"];
    let named = |names: &[&str]| LoraConfig::new(2).targets(Targets::names(names.iter().copied()));
    for config in [
        all_linear(),
        named(&["experts"]),
        named(&["w1", "w2", "w3"]),
        named(&["gate_proj", "up_proj", "down_proj"]),
    ] {
        assert_eq!(in_mlp("mixtral", config), both);
    }
    assert_eq!(in_mlp("gpt-oss", named(&["router"])), ["router"]);
    assert_eq!(
        in_mlp("qwen3.5-moe", all_linear().exclude(Targets::names(["experts"]))),
        ["gate_proj", "up_proj", "down_proj"].map(|name| format!("shared_expert.{name}"))
    );
}

#[test]
fn what_peft_cannot_load_is_refused_before_training() {
    let model = base("mixtral");
    for (config, words) in [
        (all_linear().dora(true), ["DoRA", "exclude `experts`"]),
        (all_linear().dropout(0.1), ["dropout", "exclude `experts`"]),
        (
            LoraConfig::new(2).targets(Targets::names(["gate"])).dora(true),
            ["DoRA", "exclude `gate`"],
        ),
        (all_linear().train_fully(["mlp"]), ["experts.gate_up_proj", "cannot be trained fully"]),
    ] {
        assert_fails(lora::plan(&model, &config), &words);
    }
    lora::plan(&model, &all_linear().dora(true).dropout(0.1).exclude(Targets::names(["experts"])))
        .unwrap();

    let folder = TempDir::new().unwrap();
    let saved = quantized("mixtral", Quantization::Nf4).unwrap().save(&folder);
    assert_fails(saved, &["quantized experts", "skip `experts`"]);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn an_expert_without_tokens_gets_a_gradient_of_zero() {
    for backend in [Backend::cpu(), Backend::cpu().portable()] {
        let mut model = adapted("mixtral");
        nn::move_to(&mut model, &backend).unwrap();
        let (_, found) = gradients(&model, &[Example::new(vec![3, 4])], &Pass::train(0, 0));
        let a = &found["model.layers.1.mlp.experts.lora_A.weight"];
        assert_eq!(a.chunks(a.len() / 5).filter(|own| own.iter().any(|&it| it != 0.0)).count(), 2);
    }
}

#[test]
fn a_start_from_the_weights_leaves_the_experts_at_their_own_rank() {
    let (mut model, folder) = (base("qwen3-moe"), TempDir::new().unwrap());
    lora::inject(&mut model, &all_linear().init(Init::Pissa)).unwrap();
    Trainer::new(TrainConfig::new().steps(2).lr(0.05))
        .fit(&mut model, &examples("qwen3-moe"))
        .unwrap();
    adapter::save(&model, &folder, SaveOptions::new()).unwrap();
    let config = read_json(folder.path().join("adapter_config.json"));
    assert_eq!(
        (&config["r"], &config["rank_pattern"][r"mlp\.experts\.down_proj"]),
        (&json!(4), &json!(2))
    );
    let mut again = base("qwen3-moe");
    adapter::load(&mut again, &folder).unwrap();
    assert_eq!(logits(&again), logits(&model));
}

#[test]
fn adapters_are_combined_expert_by_expert() {
    let mut adapters = Adapters::new(base("gpt-oss")).unwrap();
    for name in ["one", "two"] {
        adapters.load(name, fixture("gpt-oss/adapter")).unwrap();
    }
    for (name, how) in [("cat", Combination::Concatenate), ("svd", Combination::Svd(3))] {
        adapters.combine(name, &[("one", 0.25), ("two", 0.75)], how).unwrap();
        assert_close(
            name,
            &logits(adapters.get(name).unwrap()),
            &logits(&adapted("gpt-oss")),
            1e-4,
        );
    }
}

#[test]
fn merged_experts_keep_the_form_of_their_checkpoint() {
    let shapes = |folder: &std::path::Path| {
        let all = safetensors::load(folder.join("model.safetensors"), &Device::Cpu).unwrap();
        std::collections::BTreeMap::from_iter(
            all.into_iter().map(|(name, it)| (name, it.dims().to_vec())),
        )
    };
    for case in MIXTURES {
        let [model, adapter] = ["model", "adapter"].map(|part| fixture(case).join(part));
        let (folder, _) = merged(&model, &adapter, in_f32());
        assert_eq!(shapes(folder.path()), shapes(&model), "{case}");

        let written =
            safetensors::load(folder.path().join("model.safetensors"), &Device::Cpu).unwrap();
        let served = Merged::open(&checkpoint(case), adapter, MergeOptions::new()).unwrap();
        let compare = |from: candle_tune::candle_nn::VarBuilder<'_>| {
            for (name, tensor) in &written {
                assert_eq!(values(&from.get(tensor.shape(), name)?), values(tensor), "{name}");
            }
            Ok(())
        };
        served.build(DType::F32, &Device::Cpu, compare).unwrap();
    }
}

#[test]
fn a_quantized_mixture_merges_as_it_was_trained_and_comes_back_from_a_device() {
    for case in MIXTURES {
        let (options, folder) =
            (LoadOptions::new().quantize(Quantization::Nf4), TempDir::new().unwrap());
        let mut model =
            CausalLm::load_on(&checkpoint(case), options, &Backend::cpu().portable()).unwrap();
        adapter::load(&mut model, fixture(case).join("adapter")).unwrap();
        let (on_device, dense) = (logits(&model), logits(&adapted(case)));
        assert!(on_device.iter().zip(dense).any(|(a, b)| (a - b).abs() > 1e-2));
        adapter::save(&model, &folder, SaveOptions::new()).unwrap();
        let (whole, _) = merged(fixture(case).join("model"), &folder, in_f32());
        assert_close(case, &logits(&load(&whole).unwrap()), &on_device, 1e-4);
        nn::move_to(&mut model, &Backend::cpu()).unwrap();
        assert_close(case, &logits(&model), &on_device, 1e-4);
    }
}

#[test]
fn experts_that_do_not_fit_are_named() {
    let key = |end: &str| format!("model.layers.1.mlp.experts.{end}.weight");
    let zeros = |dims: &[usize], dtype| Some(Tensor::zeros(dims, dtype, &Device::Cpu).unwrap());
    for (end, tensor, cause) in [
        ("3.up_proj", None, "no tensor `model.layers.1.mlp.experts.3.up_proj.weight`"),
        ("2.down_proj", None, "[2, 18, 11], but config.json calls for [5, 18, 11]"),
        ("0.gate_proj", None, "no experts `model.layers.1.mlp.experts.gate_up_proj`"),
        ("5.up_proj", zeros(&[11, 18], DType::F32), "no place for the tensors"),
        ("4.up_proj", zeros(&[10, 18], DType::F32), "has shape [10, 18]"),
        ("0.down_proj", zeros(&[99, 1], DType::U8), "stored quantized"),
    ] {
        let folder = copy("qwen3-moe/model");
        edit_tensors(folder.path().join("model.safetensors"), |all| {
            all.remove(&key(end));
            all.extend(tensor.map(|tensor| (key(end), tensor)));
        });
        assert_fails(load(&folder), &[cause]);
    }

    let folder = copy("qwen3-moe/adapter");
    edit_tensors(folder.path().join("adapter_model.safetensors"), |all| {
        let name = format!("base_model.model.{}", key("0.up_proj.lora_A"));
        all.insert(name, zeros(&[3, 18], DType::F32).unwrap());
    });
    assert_fails(
        adapter::load(&mut base("qwen3-moe"), &folder),
        &["transformers 4", "save it again"],
    );
}

#[test]
fn the_layer_of_all_experts_cannot_be_run_by_itself() {
    let x = Tensor::zeros((1, 18), DType::F32, &Device::Cpu).unwrap();
    let outcome = base("mixtral").visit("", &mut |path, layer| match layer {
        Layer::Linear(linear) if path.ends_with("gate_up_proj") => {
            linear.forward(&x, &Pass::eval()).map(drop)
        }
        _ => Ok(()),
    });
    assert_fails(outcome, &["all experts of a block"]);
}
