//! What holds for every family: generation with its caches, sequences that stay apart, CorDA, and
//! saving. `peft.rs` has their numbers.

use candle_tune::candle_core::{Device, safetensors};
use candle_tune::corda::{self, Calibration};
use candle_tune::generate::{Batch, GenerateConfig};
use candle_tune::lora::{Init, LoraConfig, Targets};
use candle_tune::nn::{self, Pass};
use candle_tune::prompt::{PromptFormat, Request};
use candle_tune::quant::{QuantConfig, Quantization};
use candle_tune::{Backend, Checkpoint, ModelType};
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

/// Those after Granite.
fn newer() -> impl Iterator<Item = &'static str> {
    CASES.into_iter().skip_while(|&case| case != "gemma2")
}

#[test]
fn a_batch_with_caches_gives_the_tokens_of_each_whole_sequence() {
    let long = "the cat sat on the mat and the dog ran in the rain. ".repeat(4);
    for (case, backend) in
        newer().flat_map(|case| [Backend::cpu(), Backend::cpu().portable()].map(|on| (case, on)))
    {
        let (mut model, tokenizer) = (adapted(case), checkpoint(case).tokenizer().unwrap());
        nn::move_to(&mut model, &backend).unwrap();
        let ask = |text: &str| {
            PromptFormat::new().prompt(&tokenizer, &Request::new().text(text)).unwrap()
        };
        let prompts = ["a", &long, "Answer: yes or no. 12345"].map(ask);
        let config = GenerateConfig::new().max_tokens(7).batch_size(2);
        for (prompt, answer) in
            prompts.iter().zip(Batch::new(&model, &tokenizer, &prompts, &config).unwrap())
        {
            let mut ids = prompt.ids().to_vec();
            for id in answer.unwrap().ids {
                let logits = model.logits(&ids, &Pass::eval()).unwrap().get(ids.len() - 1).unwrap();
                assert_eq!(
                    logits.argmax(0).unwrap().to_scalar::<u32>().unwrap(),
                    id,
                    "{case} on {backend}"
                );
                ids.push(id);
            }
        }
    }
}

#[test]
fn no_state_passes_from_one_sequence_to_the_next() {
    for case in ["lfm2", "qwen3.5", "gemma4"] {
        let (model, data) = (adapted(case), examples(case));
        let after = |first: usize| {
            let all = values(&model.log_probs(&[&data[first], &data[2]], &Pass::eval()).unwrap());
            all[data[first].targets().count()..].to_vec()
        };
        assert_eq!(after(0), after(4), "{case}");
    }
}

#[test]
fn corda_starts_every_family_at_its_base() {
    for case in newer() {
        let (mut model, config) = (base(case), LoraConfig::new(2).targets(Targets::AllLinear));
        corda::inject(
            &mut model,
            &config.init(Init::CordaIpm),
            &examples(case),
            Calibration::new(),
        )
        .unwrap();
        assert_close(case, &logits(&model), &logits(&base(case)), 1e-5);
    }
}

#[test]
fn a_saved_model_keeps_the_tensors_that_it_has_no_layers_for() {
    for case in newer() {
        let experts = MIXTURES.contains(&case).then_some("experts");
        let config = QuantConfig::new(Quantization::Nf4).skip(experts);
        let (model, folder) = (quantized(case, config).unwrap(), TempDir::new().unwrap());
        model.save(&folder).unwrap();
        assert_eq!(logits(&load(&folder).unwrap()), logits(&model), "{case}");
        let read = |folder: &std::path::Path| {
            safetensors::load(folder.join("model.safetensors"), &Device::Cpu).unwrap()
        };
        let (saved, original) = (read(folder.path()), read(&fixture(case).join("model")));
        for (name, tensor) in original.iter().filter(|(name, _)| name.contains("vis")) {
            assert_eq!(values(&saved[name]), values(tensor), "{name}");
        }
    }
}

#[test]
fn scaling_that_is_added_to_a_config_extends_its_context() {
    let yarn = json!({ "rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64 });
    for (scaling, context) in [(yarn, 256), (json!({ "type": "dynamic", "factor": 3 }), 384)] {
        let folder = copy("qwen3/model");
        edit_json(folder.path().join("config.json"), json!({ "rope_scaling": scaling }));
        assert_eq!(Checkpoint::open(&folder).unwrap().context_length().unwrap(), Some(context));
    }
}

#[test]
fn what_a_newer_family_lacks_is_refused_by_name() {
    let rope = |settings| json!({ "rope_parameters": settings });
    let few = json!({ "rope_type": "longrope", "short_factor": [1], "long_factor": [1] });
    for (case, changes, cause) in [
        ("gemma2", json!({ "use_bidirectional_attention": true }), "use_bidirectional_attention"),
        (
            "gemma4-text",
            json!({ "use_bidirectional_attention": "all" }),
            "use_bidirectional_attention",
        ),
        ("gemma4-text", json!({ "enable_moe_block": true }), "enable_moe_block"),
        ("gemma4-text", json!({ "num_kv_shared_layers": 1 }), "num_kv_shared_layers"),
        (
            "gemma4-text",
            json!({ "per_layer_config": { "1": { "rms_norm_eps": 1 } } }),
            "rms_norm_eps",
        ),
        ("smollm3", json!({ "no_rope_layers": [1] }), "no_rope_layers"),
        ("smollm3", rope(json!({ "rope_type": "axial" })), "`axial` is not supported"),
        ("phi3", rope(few), "`short_factor` must list 5"),
        ("lfm2", json!({ "layer_types": ["conv", "mamba", "conv"] }), "`mamba`"),
        ("gemma3", json!({ "text_config": null }), "`text_config` is missing"),
        (
            "gemma3",
            json!({ "text_config": { "model_type": "gemma3n_text" } }),
            "nearest by name is `gemma3`",
        ),
        ("mixtral", json!({ "output_router_logits": true }), "balances the experts"),
        ("mixtral", json!({ "router_jitter_noise": 0.1 }), "router_jitter_noise"),
        ("gpt-oss", json!({ "num_experts_per_tok": 6 }), "(6) is above `num_local_experts` (5)"),
        ("llama", json!({ "model_type": "phimoe" }), "nearest by name is `phi3`"),
    ] {
        let folder = copy(&format!("{case}/model"));
        edit_json(folder.path().join("config.json"), changes);
        std::fs::remove_file(folder.path().join("model.safetensors")).unwrap();
        assert_fails(
            Checkpoint::open(&folder).and_then(|it| it.check_architecture()),
            &["config.json", cause],
        );
    }
}

#[test]
fn the_manual_and_the_command_list_every_type_that_loads() {
    let manual = include_str!("../../docs/models.md");
    for ModelType { name, .. } in ModelType::all() {
        assert!(manual.contains(&format!("`{name}`")), "{name}");
    }
    #[cfg(feature = "cli")]
    {
        let listed = Run::new(&fixture(""), "models --json", &[]).json();
        let find = |name: &str| {
            listed["model_types"]
                .as_array()
                .unwrap()
                .iter()
                .find(|it| it["model_type"] == name)
                .unwrap()
        };
        assert_eq!(
            (&find("qwen3_5")["multimodal"], &find("bert")["tasks"]),
            (&json!(true), &json!(["classify", "embed", "tag"]))
        );
    }
}
