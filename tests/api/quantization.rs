//! Choosing layers, the report, merging, and what adapters record.

use std::fs;

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::candle_core::{Device, Tensor};
use candle_tune::data::Example;
use candle_tune::lora::{self, LoraConfig, Targets};
use candle_tune::nn::{Embedding, Linear, ModelInfo, Pass};
use candle_tune::quant::Quantization::{Int8, Nf4};
use candle_tune::quant::{self, QuantConfig};
use candle_tune::train::{TrainConfig, Trainer};
use candle_tune::{CausalLm, Checkpoint, ErrorKind, LoadOptions};
use tempfile::TempDir;

use crate::support::*;

fn paths(case: &str, config: QuantConfig) -> Vec<String> {
    let report = quantized(case, config).unwrap().quantization_report(&[]).unwrap();
    report.layers.into_iter().map(|layer| layer.path).collect()
}

fn loss(model: &CausalLm, examples: &[Example]) -> f64 {
    Trainer::new(TrainConfig::new()).evaluate(model, examples).unwrap().loss
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b) * (a - b)).sum::<f32>().sqrt()
}

#[test]
fn heads_and_embeddings_stay_unless_they_are_named() {
    let nf4 = QuantConfig::new(Nf4);
    let all = paths("gpt2", nf4.clone());
    assert!(all.len() == 8 && all.iter().all(|path| path.starts_with("transformer.h.")));
    let some = nf4.clone().skip(["h.0", "attn", "mlp.c_proj", "lm_head"]);
    assert_eq!(paths("gpt2", some.clone()), ["transformer.h.1.mlp.c_fc"]);
    assert_eq!(
        paths("gpt2", some.include(["wpe"])),
        ["transformer.wpe", "transformer.h.1.mlp.c_fc"]
    );

    let only_head = nf4.clone().skip(["layers"]).include(["lm_head"]);
    assert_eq!(paths("llama3", only_head.clone()), ["lm_head"]);
    assert_eq!(paths("llama", only_head.clone()), ["model.embed_tokens"], "they are tied");
    let count = |model| lora::count(&model).unwrap();
    assert_eq!(count(quantized("llama", only_head).unwrap()), count(base("llama")));

    let fails = |config, words| assert_fails(quantized("llama", config), words);
    fails(nf4.clone().skip(["down_porj"]), &["skip `down_porj`", "Did you mean `down_proj`"]);
    fails(nf4.clone().skip(["proj"]), &["skip `proj`"]);
    fails(nf4.clone().include(["head"]), &["include `head`"]);
    fails(nf4.clone().include(["q_proj"]), &["`q_proj`", "no effect"]);
    assert_eq!(paths("llama", nf4.clone().include(["lm_head"]).skip(["embed_tokens"])).len(), 14);
    fails(nf4.skip(["layers"]), &["no layer is left"]);
}

#[test]
fn quantizing_in_memory_equals_quantizing_while_loading() {
    for case in CASES {
        let config = QuantConfig::new(Nf4).skip(["0"]).include(["lm_head"]);
        let (mut late, mut early) = (adapted(case), quantized(case, config.clone()).unwrap());
        // Some of PEFT's adapters hold a dense copy of the head.
        adapter::load(&mut early, fixture(case).join("adapter")).unwrap();
        let report = quant::quantize(&mut late, config).unwrap();
        assert_eq!(logits(&late), logits(&early));
        assert_ne!(logits(&late), logits(&adapted(case)));
        assert_eq!(format!("{report:#}"), format!("{:#}", early.quantization_report(&[]).unwrap()));
    }
}

#[test]
fn the_report_has_the_true_losses_and_sizes() {
    for case in CASES {
        let examples = [examples(case), examples(case)[..3].into()].concat();
        for config in [Int8.into(), QuantConfig::new(Nf4).include(["lm_head"])] {
            let mut model = quantized(case, config.clone()).unwrap();
            let after = loss(&model, &examples);
            adapter::load(&mut model, fixture(case).join("adapter")).unwrap();
            let report = model.quantization_report(&examples).unwrap();
            assert!((report.loss_before.unwrap() - loss(&base(case), &examples)).abs() < 1e-6);
            assert!((report.loss_after.unwrap() - after).abs() < 1e-6);
            assert_ne!(report.loss_before, report.loss_after);
            assert_eq!(report.warning(), None);
            let expected = if config.method() == Int8 { 0.002..0.01 } else { 0.06..0.16 };
            for layer in &report.layers {
                for error in [layer.weight_error, layer.output_error] {
                    assert!(expected.contains(&error.unwrap()), "{layer:?}");
                }
            }
        }
    }
    let report = quantized("gpt2", Int8).unwrap().quantization_report(&[]).unwrap();
    let (ends, weights, rows) =
        ((283 + 64) * 21, 2 * 21 * (63 + 21 + 37 + 37), 2 * (63 + 21 + 37 + 21));
    assert_eq!(report.bytes_before, Some(4 * (ends + weights)));
    assert_eq!(report.bytes_after, 4 * ends + weights + 4 * rows);
    assert_eq!((report.loss_before, report.loss_after, report.tokens), (None, None, 0));
}

#[test]
fn a_ruined_layer_is_named_although_its_weights_hardly_changed() {
    let (folder, examples) = fragile_model();
    let checkpoint = Checkpoint::open(&folder).unwrap();
    let report = |config| {
        let model = CausalLm::load(&checkpoint, LoadOptions::new().quantize(config)).unwrap();
        model.quantization_report(&examples).unwrap()
    };
    let ruined = report(QuantConfig::new(Int8));
    assert_mentions(&ruined.warning().unwrap(), &["perplexity", &format!("are {FRAGILE} (")]);
    let layer = ruined.layers.iter().find(|layer| layer.path == FRAGILE).unwrap();
    assert!(layer.weight_error < Some(0.001) && layer.output_error > Some(0.9));
    assert_eq!(report(QuantConfig::new(Int8).skip([FRAGILE])).warning(), None);
}

#[test]
fn a_merge_is_dense_until_it_is_quantized_again() {
    for method in [Int8, Nf4] {
        let mut model = quantized("llama", method).unwrap();
        let plain = logits(&model);
        adapter::load(&mut model, fixture("llama/adapter")).unwrap();
        // An update far below one step of either method.
        for (_, var) in lora::parameters(&model).unwrap() {
            var.set(&(var.as_tensor() * 0.03).unwrap()).unwrap();
        }
        let live = logits(&model);
        let effect = distance(&live, &plain);
        let folder = TempDir::new().unwrap();
        assert_fails(model.save(&folder), &["q_proj", "merge it"]);

        lora::merge(&mut model).unwrap();
        assert!(distance(&logits(&model), &live) < 0.01 * effect);
        model.save(&folder).unwrap();
        let saved = load(&folder).unwrap();
        assert_eq!((logits(&saved), quant::config_of(&saved)), (logits(&model), None));
        assert!(!Checkpoint::open(&folder).unwrap().is_quantized());

        assert_eq!(quant::quantize(&mut model, method).unwrap().layers.len(), 14);
        assert!(distance(&logits(&model), &live) > 0.5 * effect, "rounding erases the update");
        lora::unmerge(&mut model).unwrap();
        assert_eq!(logits(&model), live);
    }
}

#[test]
fn a_merge_into_some_layers_is_saved_dense_and_can_be_quantized_from_there() {
    let (folder, mut model) =
        (TempDir::new().unwrap(), quantized("llama-linear-rope", Nf4).unwrap());
    adapter::load(&mut model, fixture("llama-linear-rope/adapter")).unwrap();
    lora::merge(&mut model).unwrap();
    assert_fails(model.quantization_report(&[]), &["merged", "unmerge"]);
    model.save(&folder).unwrap();
    let mut saved = load(&folder).unwrap();
    assert_eq!((logits(&saved), quant::config_of(&saved)), (logits(&model), None));
    assert_eq!(quant::quantize(&mut saved, Int8).unwrap().layers.len(), 21);

    assert_ne!(quant::config_of(&model), Some(Nf4.into()));
    quant::quantize(&mut model, Nf4).unwrap();
    assert_eq!(quant::config_of(&model), Some(Nf4.into()));
    model.save(folder.path().join("again")).unwrap();
    let again = load(folder.path().join("again")).unwrap();
    assert_eq!((logits(&again), quant::config_of(&again)), (logits(&model), Some(Nf4.into())));
}

#[test]
fn a_saved_model_keeps_what_a_merge_untied_and_replaces_nothing() {
    let (folder, mut model) = (TempDir::new().unwrap(), quantized("gpt2-original", Nf4).unwrap());
    adapter::load(&mut model, fixture("gpt2-original/adapter")).unwrap();
    lora::merge(&mut model).unwrap();
    let out = folder.path().join("new/model");
    model.save(&out).unwrap();
    assert_eq!(logits(&load(&out).unwrap()), logits(&model));
    let config = read_json(out.join("config.json"));
    assert!(config["tie_word_embeddings"] == false && config["dtype"] == "float32");

    assert_fails(base("llama").save(&out), &["not empty"]);
    assert_eq!(logits(&load(&out).unwrap()), logits(&model));
    let with_table = quantized("llama", QuantConfig::new(Int8).include(["lm_head"])).unwrap();
    assert_fails(with_table.save(folder.path().join("other")), &["embed_tokens", "transformers"]);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn an_adapter_records_its_base_and_reloads_to_the_same_model() {
    let detailed = QuantConfig::new(Nf4).double_quant(false).skip(["0.mlp"]).include(["lm_head"]);
    for config in [Int8.into(), Nf4.into(), detailed] {
        let (folder, mut model) = (TempDir::new().unwrap(), quantized("llama", config).unwrap());
        lora::inject(&mut model, &LoraConfig::new(4).targets(Targets::AllLinear)).unwrap();
        let (data, training) = (examples("llama"), TrainConfig::new().steps(20).lr(0.01));
        let before = loss(&model, &data);
        Trainer::new(training.gradient_checkpointing(true)).fit(&mut model, &data).unwrap();
        assert!(loss(&model, &data) < before - 0.5);
        adapter::save(&model, &folder, SaveOptions::new()).unwrap();

        let recorded = adapter::inspect(&folder).unwrap().quantization.unwrap();
        let mut again = quantized("llama", recorded).unwrap();
        adapter::load(&mut again, &folder).unwrap();
        assert_eq!(logits(&again), logits(&model));

        let path = folder.path().join("adapter_model.safetensors");
        let mut bytes = fs::read(&path).unwrap();
        let at = bytes.windows(11).position(|text| text == br#"version\":1"#).unwrap();
        bytes[at + 10] = b'9';
        fs::write(&path, bytes).unwrap();
        assert_fails(adapter::inspect(&folder), &["version 9", "newer"]);
        assert_fails(adapter::load(&mut base("llama"), &folder), &["version 9"]);
    }
    assert_eq!(adapter::inspect(fixture("llama/adapter")).unwrap().quantization, None);
}

struct Net {
    table: Embedding,
    layers: Vec<Linear>,
    out: Linear,
}

candle_tune::module_tree!(Net { table, layers, out }, |_| ModelInfo::new().head("out"));

#[test]
fn a_weight_that_is_not_finite_is_named_and_nothing_changes() {
    for bad in [f32::NAN, f32::INFINITY] {
        let matrix = |last| Tensor::new(&[[0.3f32, -0.11], [0.77, last]], &Device::Cpu).unwrap();
        let linear = |last| Linear::new(&matrix(last), None).unwrap();
        let table = Embedding::new(&matrix(1.0)).unwrap();
        let mut net = Net { table, layers: vec![linear(1.0), linear(bad)], out: linear(1.0) };
        let output =
            |net: &Net| values(&net.layers[0].forward(&matrix(1.0), &Pass::eval()).unwrap());
        let before = output(&net);
        let fault = quant::quantize(&mut net, Nf4).unwrap_err();
        assert_eq!(fault.kind(), ErrorKind::NonFinite);
        assert_mentions(&fault.to_string(), &["`layers.1.weight`", "NaN or infinity"]);
        assert_eq!(output(&net), before);
        let report = quant::quantize(&mut net, QuantConfig::new(Nf4).skip(["1"])).unwrap();
        assert!(report.layers.len() == 1 && output(&net) != before);

        let (folder, key) = (copy("llama/model"), "model.layers.1.mlp.up_proj.weight");
        edit_tensors(folder.path().join("model.safetensors"), |tensors| {
            tensors.insert(key.into(), (&tensors[key] + f64::from(bad)).unwrap());
        });
        let options = LoadOptions::new().quantize(Int8);
        assert_fails(CausalLm::load(&Checkpoint::open(&folder).unwrap(), options), &[key, "NaN"]);
    }
}
