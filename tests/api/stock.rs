//! PEFT's adapters on the models of candle-transformers, as they are.

use candle_transformers::models::llama::{Cache, Config, Llama, LlamaConfig};
use candle_transformers::models::{bert, t5};
use candle_tune::candle_core::{DType, Device, Result, Tensor};
use candle_tune::candle_nn::{self, VarBuilder};
use candle_tune::merge::{MergeOptions, Merged};
use candle_tune::nn::Pass;
use candle_tune::{Checkpoint, adapter};
use serde_json::json;

use crate::support::*;

fn open(name: &str) -> Merged {
    let base = checkpoint(&format!("stock/{}", name.split('/').next().unwrap()));
    Merged::open(&base, fixture("stock").join(name), MergeOptions::new()).unwrap()
}

fn ids() -> Tensor {
    Tensor::new(&[STOCK_IDS], &Device::Cpu).unwrap()
}

#[track_caller]
fn assert_as_peft(name: &str, found: Result<Tensor>) {
    assert_close(name, &values(&found.unwrap()), &reference("stock", name)[""], 1e-4);
}

pub fn llama_config(folder: impl AsRef<std::path::Path>) -> Config {
    let config: LlamaConfig =
        serde_json::from_value(read_json(folder.as_ref().join("config.json"))).unwrap();
    config.into_config(false)
}

pub fn llama_logits(model: &Llama, config: &Config, ids: &[u32]) -> Result<Tensor> {
    let mut cache = Cache::new(false, DType::F32, config, &Device::Cpu)?;
    model.forward(&Tensor::new(ids, &Device::Cpu)?.unsqueeze(0)?, 0, &mut cache)
}

pub fn builder(folder: impl AsRef<std::path::Path>) -> VarBuilder<'static> {
    let bytes = std::fs::read(folder.as_ref().join("model.safetensors")).unwrap();
    VarBuilder::from_buffered_safetensors(bytes, DType::F32, &Device::Cpu).unwrap()
}

#[test]
fn llama_agrees_with_peft_when_served_and_when_merged_into_a_folder() {
    for name in ["llama/blocks", "llama/ends"] {
        let (merged, folder) = (open(name), tempfile::tempdir().unwrap());
        let config = merged.config::<LlamaConfig>().unwrap().into_config(false);
        let model = merged.build(DType::F32, &Device::Cpu, |vb| Llama::load(vb, &config)).unwrap();
        assert_as_peft(name, llama_logits(&model, &config, &STOCK_IDS));

        assert_eq!(merged.save(&folder).unwrap().untied, name == "llama/ends");
        let config = llama_config(&folder);
        assert_as_peft(
            name,
            llama_logits(&Llama::load(builder(&folder), &config).unwrap(), &config, &STOCK_IDS),
        );
    }
}

#[test]
fn bert_agrees_with_peft() {
    let merged = open("bert/bare");
    let config: bert::Config = merged.config().unwrap();
    let model =
        merged.build(DType::F32, &Device::Cpu, |vb| bert::BertModel::load(vb, &config)).unwrap();
    assert_as_peft("bert/bare", model.forward(&ids(), &ids().zeros_like().unwrap(), None));
}

#[test]
fn t5_agrees_with_peft() {
    let merged = open("t5/blocks");
    let config: t5::Config = merged.config().unwrap();
    let load = |vb| t5::T5ForConditionalGeneration::load(vb, &config);
    let mut model = merged.build(DType::F32, &Device::Cpu, load).unwrap();
    let logits = model.forward(&ids(), &ids().narrow(1, 0, 3).unwrap());
    // Before a tied head, candle multiplies by the root of the width where transformers divides.
    assert_as_peft("t5/blocks", logits.unwrap() / config.d_model as f64);
}

#[test]
fn tensors_that_the_model_never_asks_for_are_an_error() {
    let merged = open("t5/blocks");
    let config: t5::Config = merged.config().unwrap();
    let encoder =
        merged.build(DType::F32, &Device::Cpu, |vb| t5::T5EncoderModel::load(vb, &config));
    assert_fails(encoder, &["never asked", "decoder.block.0.layer.0.SelfAttention.k.weight"]);

    let tied = llama_config(fixture("stock/llama/model"));
    let model = open("llama/ends").build(DType::F32, &Device::Cpu, |vb| Llama::load(vb, &tied));
    assert_fails(model, &["lm_head.weight", "not tied"]);
}

#[test]
fn a_tensor_is_served_in_the_type_and_shape_that_it_is_asked_in() {
    let (merged, path) = (open("llama/blocks"), "model.layers.0.self_attn.q_proj");
    let asked = |dtype, outputs| {
        let mut weight = None;
        let outcome = merged.build(dtype, &Device::Cpu, |vb| {
            weight = Some(candle_nn::linear_no_bias(16, outputs, vb.pp(path))?.weight().clone());
            Ok(())
        });
        weight.ok_or(outcome.unwrap_err())
    };
    let exact = asked(DType::F32, 16).unwrap();
    for dtype in [DType::BF16, DType::F16, DType::F64] {
        let [found, wanted] = [asked(dtype, 16).unwrap(), exact.to_dtype(dtype).unwrap()];
        assert_eq!(found.dtype(), dtype);
        assert_eq!(
            values(&found.to_dtype(DType::F32).unwrap()),
            values(&wanted.to_dtype(DType::F32).unwrap())
        );
    }
    assert_fails(asked(DType::F32, 17), &[path, "[16, 16]", "[17, 16]"]);
}

#[test]
fn candle_gets_the_rope_settings_that_transformers_5_writes() {
    let (folder, adapter) = (copy("stock/llama/model"), fixture("stock/llama/blocks"));
    let rope = json!({
        "rope_type": "llama3", "rope_theta": 50.0, "factor": 4.0, "low_freq_factor": 1.0,
        "high_freq_factor": 2.0, "original_max_position_embeddings": 16,
    });
    edit_json(
        folder.path().join("config.json"),
        json!({ "rope_parameters": rope, "rope_theta": null }),
    );
    let mut ours = load(&folder).unwrap();
    adapter::load(&mut ours, &adapter).unwrap();
    let ours = ours.logits(&STOCK_IDS, &Pass::eval()).unwrap().get(STOCK_IDS.len() - 1).unwrap();

    let merged =
        Merged::open(&Checkpoint::open(&folder).unwrap(), adapter, MergeOptions::new()).unwrap();
    let config = merged.config::<LlamaConfig>().unwrap().into_config(false);
    let model = merged.build(DType::F32, &Device::Cpu, |vb| Llama::load(vb, &config)).unwrap();
    assert_close(
        "logits",
        &values(&llama_logits(&model, &config, &STOCK_IDS).unwrap()),
        &values(&ours),
        1e-4,
    );
}

#[test]
fn an_embedding_that_cannot_be_untied_is_refused() {
    let folder = copy("stock/bert/bare");
    edit_json(folder.path().join("adapter_config.json"), json!({ "task_type": null }));
    edit_tensors(folder.path().join("adapter_model.safetensors"), |tensors| {
        *tensors = tensors
            .drain()
            .map(|(name, tensor)| {
                (name.replace("base_model.model.", "base_model.model.bert."), tensor)
            })
            .collect();
    });
    assert_fails(
        Merged::open(&checkpoint("stock/bert"), &folder, MergeOptions::new()),
        &["shares between layers"],
    );
}
