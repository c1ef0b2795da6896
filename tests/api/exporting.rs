//! GGUF adapters. `tests/interop` runs them in llama.cpp.

use std::fs::{self, File};

use candle_tune::adapter::{self, EmbeddingPolicy, SaveOptions};
use candle_tune::candle_core::quantized::gguf_file::{Content, VersionedMagic};
use candle_tune::lora::{self, Bias, Init, LoraConfig, Targets};
use candle_tune::quant::Quantization;
use candle_tune::{CausalLm, Result};
use tempfile::TempDir;

use crate::support::*;

fn export(
    case: &str,
    mut model: CausalLm,
    config: LoraConfig,
    policy: EmbeddingPolicy,
) -> Result<Content> {
    let folder = TempDir::new().unwrap();
    lora::inject(&mut model, &config).unwrap();
    adapter::save(&model, &folder, SaveOptions::new().embeddings(policy)).unwrap();
    let file = folder.path().join("new/adapter.gguf");
    let exported = adapter::export_gguf(&checkpoint(case), &folder, &file);
    assert_eq!(file.exists(), exported.is_ok());
    exported.map(|_| Content::read(&mut File::open(file).unwrap()).unwrap())
}

fn on(targets: &[&str]) -> LoraConfig {
    LoraConfig::new(2).targets(Targets::names(targets.iter().copied()))
}

#[test]
fn the_file_has_the_names_and_keys_of_llama_cpp() {
    let config = on(&["c_attn"]).layers([1]).init(Init::Pissa);
    let content = export("gpt2", base("gpt2"), config, EmbeddingPolicy::Always).unwrap();
    assert_eq!(content.magic, VersionedMagic::GgufV3);
    for (key, text) in
        [("general.architecture", "gpt2"), ("general.type", "adapter"), ("adapter.type", "lora")]
    {
        assert_eq!(content.metadata[key].to_string().unwrap(), text);
    }
    assert_eq!(content.metadata["adapter.lora.alpha"].to_f32().unwrap(), 0.0);
    let [a, b] = ["a", "b"].map(|factor| {
        content.tensor_infos[&format!("blk.1.attn_qkv.weight.lora_{factor}")].shape.dims()
    });
    assert_eq!((content.tensor_infos.len(), a[0], b), (2, 4, &[3 * a[1], 4][..]));
}

#[test]
fn what_the_format_lacks_is_refused_by_name() {
    for (config, words) in [
        (on(&["c_attn"]).dora(true), &["DoRA"][..]),
        (on(&["c_attn"]).bias(Bias::LoraOnly), &["trained biases", "h.0.attn.c_attn"]),
        (on(&["c_attn"]).train_fully(["ln_f"]), &["fully trained", "ln_f.weight"]),
        (on(&["wte"]), &["transformer.wte", "tied"]),
        (on(&["lm_head"]), &["lm_head", "tied"]),
        (on(&["wpe"]), &["transformer.wpe"]),
    ] {
        let outcome = export("gpt2", base("gpt2"), config, EmbeddingPolicy::Auto);
        assert_fails(outcome, &[words, &["cannot express", "Merge"]].concat());
    }
    let model = quantized("llama", Quantization::Nf4).unwrap();
    assert_fails(
        export("llama", model, on(&["q_proj"]).init(Init::Loftq), EmbeddingPolicy::Auto),
        &["LoftQ"],
    );

    let folder = TempDir::new().unwrap();
    let export = |case: &str, name: &str| {
        adapter::export_gguf(&checkpoint(case), fixture(name), folder.path().join("a.gguf"))
    };
    assert_fails(export("gpt2", "classifiers/gpt2/adapter"), &["classifier's head"]);
    assert_fails(export("stock/t5", "stock/t5/blocks"), &["`t5` cannot be exported"]);
    assert_fails(export("gpt2", "stock/llama/blocks"), &["does not fit"]);
    let resized = expected("trained/resized");
    assert_fails(
        export(resized["model"].as_str().unwrap(), "trained/resized/adapter"),
        &["changed or resized"],
    );
}

#[test]
fn only_an_earlier_adapter_is_replaced() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("model.gguf");
    let export = |name: &str| {
        adapter::export_gguf(&checkpoint("stock/llama"), fixture("stock/llama").join(name), &file)
    };
    assert_eq!((export("blocks").unwrap().layers, export("attention").unwrap().layers), (14, 4));
    let bytes = fs::read(&file).unwrap();
    let at = bytes.windows(7).position(|word| word == b"adapter").unwrap();
    for other in [[&bytes[..at], b"a model", &bytes[at + 7..]].concat(), b"notes".to_vec()] {
        fs::write(&file, &other).unwrap();
        assert_fails(export("blocks"), &["model.gguf", "not replaced"]);
        assert_eq!(fs::read(&file).unwrap(), other);
    }
}
