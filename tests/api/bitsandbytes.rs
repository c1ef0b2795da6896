//! Our quantized layers and their files against those of bitsandbytes.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use candle_tune::candle_core::{DType, Device, Tensor};
use candle_tune::nn::{Linear, Pass};
use candle_tune::quant::{self, QuantConfig, Quantization};
use candle_tune::{CausalLm, Checkpoint, LoadOptions, adapter};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// Each fixture, with the config that says the same here.
fn cases() -> [(&'static str, QuantConfig); 4] {
    let plain = |method| QuantConfig::new(method).double_quant(false);
    [
        ("gpt2+nf4", Quantization::Nf4.into()),
        ("gpt2+int8", QuantConfig::new(Quantization::Int8).skip(["c_fc"])),
        ("llama+nf4", plain(Quantization::Nf4).skip(["down_proj"])),
        ("llama-linear-rope+fp4", plain(Quantization::Fp4).include(["lm_head"])),
    ]
}

fn dense(case: &str) -> &str {
    case.split('+').next().unwrap()
}

fn stored(case: &str, options: LoadOptions) -> candle_tune::Result<CausalLm> {
    CausalLm::load(&checkpoint(&format!("quantized/{case}")), options.model_dropout(0.0))
}

/// Every tensor of a model, raw; candle reads no I8.
type Raw = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

fn read_raw(folder: &Path) -> Raw {
    let bytes = fs::read(folder.join("model.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    tensors
        .map(|(name, view)| (name, (view.dtype(), view.shape().into(), view.data().into())))
        .collect()
}

fn edited(case: &str, edit: impl FnOnce(&mut Raw)) -> candle_tune::Result<CausalLm> {
    let folder = copy(&format!("quantized/{case}/model"));
    let mut raw = read_raw(folder.path());
    edit(&mut raw);
    let views = raw.iter().map(|(name, (dtype, shape, data))| {
        (name, TensorView::new(*dtype, shape.clone(), data).unwrap())
    });
    safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
    load(&folder)
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect()
}

fn assert_as_bitsandbytes(case: &str, mut model: CausalLm) {
    adapter::load(&mut model, fixture(dense(case)).join("adapter")).unwrap();
    let (examples, folder) = (examples(dense(case)), format!("quantized/{case}"));
    let found = model.logits(examples[2].ids(), &Pass::eval()).unwrap();
    assert_close(case, &values(&found), &reference(&folder, "logits")[""], 1e-4);
    let gradients = gradients(&model, &examples[..4], &Pass::train(0, 0)).1;
    assert_all_close(&gradients, &reference(&folder, "gradient."), 1e-4);
}

#[test]
fn its_checkpoints_give_its_logits_and_gradients() {
    for (case, _) in cases() {
        assert_as_bitsandbytes(case, stored(case, LoadOptions::new()).unwrap());
    }
}

/// Here the products are taken in integers, whose rounding is about 3e-4 each.
#[test]
fn a_wide_checkpoint_gives_them_within_the_rounding() {
    let mut model = stored("wide", LoadOptions::new()).unwrap();
    adapter::load(&mut model, fixture("quantized/wide/adapter")).unwrap();
    let examples = examples("llama");
    let found = model.logits(examples[2].ids(), &Pass::eval()).unwrap();
    assert_close("logits", &values(&found), &reference("quantized/wide", "logits")[""], 1e-3);
    let gradients = gradients(&model, &examples[..4], &Pass::train(0, 0)).1;
    assert_all_close(&gradients, &reference("quantized/wide", "gradient."), 2e-3);
}

#[test]
fn quantizing_while_loading_gives_them_too() {
    let (case, config) = cases()[2].clone();
    assert_as_bitsandbytes(case, quantized(dense(case), config).unwrap());
}

#[test]
fn awkward_matrices_get_its_codes() {
    let path = fixture("quantized/matrices.safetensors");
    let tensors = candle_tune::candle_core::safetensors::load(path, &Device::Cpu).unwrap();
    assert_eq!(tensors.len(), 12);
    for (name, matrix) in tensors.iter().filter(|(name, _)| !name.ends_with(".nf4")) {
        let mut layer = Linear::new(matrix, None).unwrap();
        quant::quantize(&mut layer, QuantConfig::new(Quantization::Nf4).double_quant(false))
            .unwrap();
        let identity = Tensor::eye(matrix.dim(1).unwrap(), DType::F32, &Device::Cpu).unwrap();
        let decoded = layer.forward(&identity, &Pass::eval()).unwrap().t().unwrap();
        assert_eq!(values(&decoded), values(&tensors[&format!("{name}.nf4")]), "{name}");
    }
}

#[test]
fn we_save_what_it_saves_and_load_it_again() {
    for (case, config) in cases() {
        let (folder, model) = (TempDir::new().unwrap(), quantized(dense(case), config).unwrap());
        model.save(&folder).unwrap();
        let again = load(&folder).unwrap();
        assert_eq!(
            (logits(&again), quant::config_of(&again)),
            (logits(&model), quant::config_of(&model))
        );
        assert_eq!(
            quant::config_of(&again),
            quant::config_of(&stored(case, LoadOptions::new()).unwrap())
        );
        Checkpoint::open(&folder).unwrap().tokenizer().unwrap().encode("the cat").unwrap();

        let theirs = read_raw(&fixture(&format!("quantized/{case}/model")));
        let ours = read_raw(folder.path());
        assert_eq!(ours.keys().collect::<Vec<_>>(), theirs.keys().collect::<Vec<_>>());
        for ((name, (dtype, shape, data)), theirs) in ours.iter().zip(theirs.values()) {
            assert_eq!(*dtype, theirs.0, "{name}");
            let steps =
                || data.iter().zip(&theirs.2).map(|(a, b)| (a.wrapping_sub(*b) as i8).abs());
            if name.contains("quant_state") {
                let [mut ours, mut theirs] =
                    [data, &theirs.2].map(|text| serde_json::from_slice::<Value>(text).unwrap());
                let [a, b] =
                    [&mut ours, &mut theirs].map(|state| state["nested_offset"].take().as_f64());
                assert!((a.unwrap_or(0.0) - b.unwrap_or(0.0)).abs() < 1e-6, "{name}");
                assert_eq!(ours, theirs);
                continue;
            }
            assert_eq!(*shape, theirs.1, "{name}");
            if name.ends_with(".SCB") {
                // bitsandbytes takes a weight through f16 on its way to int8.
                assert_close(name, &floats(data), &floats(&theirs.2), 5e-4);
            } else if name.contains("nested") {
                assert_close(name, &floats(data), &floats(&theirs.2), 1e-6);
            } else if *dtype == Dtype::I8 || (*dtype == Dtype::U8 && name.ends_with("absmax")) {
                // So a few integers differ, and its CPU encoder of scales sometimes misses the nearest.
                assert!(steps().all(|step| step <= 1), "{name}");
                assert!(steps().filter(|&step| step > 0).count() <= 1 + data.len() / 20, "{name}");
            } else if *dtype == Dtype::U8 && case.ends_with("fp4") {
                // FP4 has two codes for zero, and the CPU encoder rounds its levels to four digits.
                let unsigned =
                    |byte: &u8| [byte >> 4, byte & 15].map(|code| if code == 8 { 0 } else { code });
                let differing =
                    data.iter().zip(&theirs.2).filter(|(a, b)| unsigned(a) != unsigned(b));
                assert!(differing.count() <= 1 + data.len() / 500, "{name}");
            } else {
                assert!(*data == theirs.2, "{name}");
            }
        }
    }
}

/// transformers cannot run a quantized checkpoint whose dense tensors differ in type.
#[test]
fn all_dense_tensors_are_saved_in_one_type() {
    let mut merged = quantized("llama3", Quantization::Int8).unwrap();
    adapter::load(&mut merged, fixture("llama3/adapter")).unwrap();
    candle_tune::lora::merge(&mut merged).unwrap();
    let skipping = QuantConfig::new(Quantization::Int8).skip(["c_fc"]);
    let cases = [
        (quantized("llama3", Quantization::Int8).unwrap(), Dtype::BF16, "bfloat16"),
        (quantized("gpt2-original", skipping).unwrap(), Dtype::F16, "float16"),
        (merged, Dtype::F32, "float32"),
    ];
    for (model, expected, name) in cases {
        let folder = TempDir::new().unwrap();
        model.save(&folder).unwrap();
        assert_eq!(logits(&load(&folder).unwrap()), logits(&model));
        assert_eq!(read_json(folder.path().join("config.json"))["dtype"], name);
        for (name, (dtype, ..)) in read_raw(folder.path()) {
            let is_dense = dtype.bitsize() > 8 && !name.ends_with("SCB");
            assert!(!is_dense || dtype == expected, "{name} is {dtype}");
        }
    }
}

#[test]
fn a_stored_model_is_never_rounded_twice() {
    let with = |case, config: QuantConfig| stored(case, LoadOptions::new().quantize(config));
    let nf4 = QuantConfig::new(Quantization::Nf4);
    let as_stored = stored("llama+nf4", LoadOptions::new()).unwrap();
    assert_eq!(logits(&with("llama+nf4", nf4.clone()).unwrap()), logits(&as_stored));
    let recorded = quant::config_of(&as_stored).unwrap();
    assert_eq!(logits(&with("llama+nf4", recorded).unwrap()), logits(&as_stored));

    assert_fails(with("llama+nf4", Quantization::Int8.into()), &["q_proj", "already nf4", "int8"]);
    assert_fails(with("gpt2+nf4", nf4.clone().double_quant(false)), &["without double"]);
    assert_fails(with("gpt2+nf4", nf4.skip(["c_fc"])), &["c_fc", "cannot be skipped"]);

    let report = as_stored.quantization_report(&examples("llama")).unwrap();
    assert_eq!((report.bytes_before, report.loss_before, report.layers.len()), (None, None, 12));
    assert!(report.loss_after.is_some() && report.warning().is_none());
    assert!(report.layers.iter().all(|layer| layer.weight_error.is_none()));
}

const LAYER: &str = "transformer.h.1.mlp.c_proj";

#[test]
fn other_spellings_of_a_checkpoint_load_alike() {
    let same = |case, edit: &dyn Fn(&mut Raw)| {
        assert_eq!(logits(&edited(case, edit).unwrap()), logits(&edited(case, |_| ()).unwrap()));
    };
    // `bnb_4bit_quant_storage`
    same("gpt2+nf4", &|raw| {
        let (dtype, shape, _) = raw.get_mut("transformer.h.0.attn.c_attn.weight").unwrap();
        (*dtype, shape[0]) = (Dtype::BF16, shape[0] / 2);
    });
    same("gpt2+int8", &|raw| raw.retain(|name, _| !name.ends_with("weight_format")));
    same("gpt2+nf4", &|raw| {
        *raw = raw
            .iter()
            .map(|(name, tensor)| (name.replace("transformer.", ""), tensor.clone()))
            .collect();
    });

    let folder = copy("quantized/gpt2+int8/model");
    edit_json(
        folder.path().join("config.json"),
        json!({ "quantization_config": { "load_in_8bit": true } }),
    );
    assert!(quant::config_of(&load(&folder).unwrap()).is_some());
}

#[test]
fn damaged_layers_are_named() {
    let fails = |case, part: &str, edit: &dyn Fn(&mut Raw, &str), words: &[&str]| {
        let outcome = edited(case, |raw| edit(raw, &format!("{LAYER}.{part}")));
        assert_fails(outcome, &[words, &[LAYER]].concat());
    };
    let remove = |raw: &mut Raw, name: &str| _ = raw.remove(name).unwrap();
    let poison = |raw: &mut Raw, name: &str| raw.get_mut(name).unwrap().2[..4].fill(255);
    let shorten = |raw: &mut Raw, name: &str| {
        let (_, shape, data) = raw.get_mut(name).unwrap();
        data.truncate(data.len() / shape[0] * (shape[0] - 1));
        shape[0] -= 1;
    };
    const STATE: &str = "weight.quant_state.bitsandbytes__nf4";
    fails("gpt2+nf4", STATE, &remove, &["`quant_state` is missing"]);
    fails("gpt2+nf4", STATE, &shorten, &["not a JSON object"]);
    fails("gpt2+nf4", "weight.quant_map", &remove, &["no tensor", "quant_map"]);
    fails("gpt2+nf4", "weight.nested_absmax", &poison, &["NaN"]);
    fails("gpt2+nf4", "weight", &shorten, &["388 bytes", "389"]);
    fails("gpt2+nf4", "weight.absmax", &shorten, &["12 bytes", "13"]);
    fails("gpt2+int8", "SCB", &poison, &["NaN"]);
    fails("gpt2+int8", "SCB", &shorten, &["[20]", "[21]"]);
    fails("gpt2+int8", "SCB", &remove, &["`SCB`"]);
    fails(
        "gpt2+int8",
        "weight_format",
        &|raw, name| raw.get_mut(name).unwrap().2[0] = 2,
        &["row-major"],
    );
    let states =
        [("blocksize", json!(0)), ("shape", json!([37, 21])), ("nested_blocksize", json!(7))];
    for (key, value) in
        states.into_iter().chain([("nested_offset", json!(1e39)), ("quant_type", json!("fp4"))])
    {
        let set = |raw: &mut Raw, name: &str| {
            let (_, shape, data) = raw.get_mut(name).unwrap();
            let mut state: Value = serde_json::from_slice(data).unwrap();
            state[key] = value.clone();
            *data = state.to_string().into();
            shape[0] = data.len();
        };
        fails("gpt2+nf4", STATE, &set, &[if key == "nested_offset" { "infinity" } else { key }]);
    }
}
