//! Input at the edges, and what the fuzzer has found: an error or a result, and never a panic.

use std::fs;

use candle_tune::adapter::Adapters;
use candle_tune::candle_core::{DType, Device, Module, Tensor};
use candle_tune::data::{Dataset, Example, Labels, TextExample, Texts};
use candle_tune::generate::{self, GenerateConfig};
use candle_tune::lora::{self, Combination, LoraConfig, Targets};
use candle_tune::nn::{Embedding, Linear, Norm, Pass};
use candle_tune::prompt::PromptFormat;
use candle_tune::quant::Quantization;
use candle_tune::train::{FitOptions, Model, RunFolder, TrainConfig, Trainer};
use candle_tune::{Checkpoint, Classifier, Error, ErrorKind, LoadOptions, module_tree};
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

fn ones(shape: &[usize]) -> Tensor {
    Tensor::ones(shape, DType::F32, &Device::Cpu).unwrap()
}

#[test]
fn empty_input_is_an_error() {
    let (mut model, none) = (adapted("llama"), [] as [&str; 0]);
    let (tokenizer, empty) = (checkpoint("llama").tokenizer().unwrap(), Example::new(Vec::new()));
    let trainer = || Trainer::new(TrainConfig::new().steps(1));
    assert_fails(Dataset::from_texts(none).tokenize(&tokenizer), &["nothing to learn"]);
    assert_fails(
        Labels::of(&Texts::from_texts(none).tokenize(&tokenizer).unwrap()),
        &["no labels"],
    );
    assert_fails(model.logits(&[], &Pass::eval()), &["no token"]);
    assert_fails(model.loss(&[&empty], &Pass::eval()), &["no token"]);
    assert_fails(trainer().step(&mut model, &[empty]), &["no token"]);
    assert_fails(trainer().step(&mut model, &[] as &[Example]), &["no supervised token"]);
    assert_fails(trainer().fit(&mut model, &[]), &["no examples"]);

    let bert = Checkpoint::open(fixture("classifiers/bert/model")).unwrap();
    let classifier = Classifier::load(&bert, LoadOptions::new()).unwrap();
    assert_fails(classifier.logits(&[&TextExample::new(Vec::new())], &Pass::eval()), &["no token"]);

    let mut adapters = Adapters::new(base("llama")).unwrap();
    adapters.load("a", fixture("llama/adapter")).unwrap();
    assert_fails(adapters.combine("b", &[], Combination::Concatenate), &["no adapter"]);
    assert_fails(adapters.combine("b", &[("a", 1.0)], Combination::Svd(0)), &["rank"]);
}

#[test]
fn the_largest_numbers_do_not_overflow() {
    let (mut model, most) = (base("llama"), usize::MAX);
    let tokenizer = checkpoint("llama").tokenizer().unwrap().with_max_length(most);
    let data = Dataset::from_texts(["the cat sat"]).tokenize(&tokenizer).unwrap();
    let plan = lora::inject(&mut model, &LoraConfig::new(2)).unwrap();
    let config = TrainConfig::new().batch_size(most).grad_accum(most).seed(u64::MAX);
    assert_eq!(config.memory(&plan, &[most, most], &[most]).activations, most);
    assert_eq!(Trainer::new(config).fit(&mut model, &data).unwrap().steps, 1);

    let prompt = PromptFormat::new().tokenized(&tokenizer, vec![u32::MAX]).unwrap();
    let config = GenerateConfig::new().max_tokens(most).top_k(most).temperature(f64::MAX);
    let answer = generate::stream(&model, &tokenizer, &prompt, &config, |_| Ok(()));
    assert_fails(answer, &["outside the model's vocabulary"]);
}

#[test]
fn layers_refuse_what_they_cannot_compute() {
    assert_fails(Linear::new(&ones(&[2, 3, 4]), None), &["[2, 3, 4]"]);
    assert_fails(Linear::new(&ones(&[2, 3]), Some(&ones(&[3]))), &["length 2"]);
    for epsilon in [f64::NAN, -1.0, f64::INFINITY] {
        assert_fails(Norm::rms(&ones(&[3]), epsilon), &["epsilon"]);
    }
    let table = Embedding::new(&ones(&[2, 3])).unwrap();
    let no_ids = Tensor::zeros(0, DType::U32, &Device::Cpu).unwrap();
    assert_fails(table.forward(&no_ids, &Pass::eval()), &["empty shape"]);
}

#[test]
fn two_layers_cannot_have_one_path() {
    struct Twins {
        first: Linear,
        second: Linear,
    }
    module_tree!(Twins { first as "up", second as "up" });
    let layer = |shape| Linear::new(&ones(shape), None).unwrap();
    let mut model = Twins { first: layer(&[2, 3]), second: layer(&[4, 5]) };
    let config = LoraConfig::new(1).targets(Targets::AllLinear);
    assert_fails(lora::inject(&mut model, &config), &["two layers", "`up`"]);
}

#[test]
fn errors_pass_to_and_from_those_of_std_and_candle() {
    struct Wrapped(Linear);
    impl Module for Wrapped {
        fn forward(&self, x: &Tensor) -> candle_tune::candle_core::Result<Tensor> {
            Ok(self.0.forward(x, &Pass::eval())?)
        }
    }
    let fault = Wrapped(Linear::new(&ones(&[2, 3]), None).unwrap()).forward(&ones(&[1, 4]));
    assert_mentions(&fault.unwrap_err().to_string(), &["width 3"]);
    assert_eq!(Error::from(fs::read(fixture("absent")).unwrap_err()).kind(), ErrorKind::Io);
    assert_eq!("NF4".parse::<Quantization>().unwrap(), Quantization::Nf4);
    assert_fails("int4".parse::<Quantization>(), &["`int4`", "int8, nf4"]);
}

#[test]
fn a_run_refuses_counts_of_zero_and_resumes_from_the_largest() {
    let (out, data) = (TempDir::new().unwrap(), examples("llama"));
    let fit = |mut folder: RunFolder| {
        let options = FitOptions::new().folder(&mut folder).eval_data(&data);
        let config = TrainConfig::new().steps(4).lr(0.0).eval_every(1).keep_best(true);
        Trainer::new(config).fit_with(&mut adapted("llama"), &data, options)
    };
    let folder = || RunFolder::resume(&out).unwrap();
    assert_fails(fit(folder().save_every(0)), &["between checkpoints"]);
    assert_fails(fit(folder().keep_checkpoints(0)), &["checkpoints to keep"]);

    fit(folder().save_every(2)).unwrap();
    edit_json(out.path().join("checkpoints/run.json"), json!({ "state": null }));
    let path = out.path().join("checkpoints/step-2/state.json");
    let mut state = read_json(&path);
    for counter in ["stale", "tokens", "duration/secs"] {
        *state.pointer_mut(&format!("/state/progress/{counter}")).unwrap() = u64::MAX.into();
    }
    state["state"]["progress"]["duration"]["nanos"] = 999_999_999.into();
    fs::write(path, state.to_string()).unwrap();
    assert_eq!(fit(folder()).unwrap().steps, 4);
}

#[test]
fn a_damaged_table_of_characters_is_an_error() {
    // The table is a trie, whose first word says where to look next.
    let folder = copy("classifiers/deberta-v3/model");
    let mut bytes = fs::read(folder.path().join("spm.model")).unwrap();
    let trie = bytes.windows(4).rposition(|size| size == 1024_u32.to_le_bytes()).unwrap() + 4;
    bytes[trie..trie + 1024].fill(0x7f);
    fs::write(folder.path().join("spm.model"), bytes).unwrap();
    let tokenizer = Checkpoint::open(&folder).unwrap().tokenizer().unwrap();
    assert_fails(tokenizer.encode("the cat"), &["tokenizer", "damaged"]);
    assert_fails(Texts::from_texts(["the cat"]).tokenize(&tokenizer), &["tokenizer", "damaged"]);

    let folder = copy("llama/model");
    let normalizer = json!({ "type": "Precompiled", "precompiled_charsmap": "AA==" });
    edit_json(folder.path().join("tokenizer.json"), json!({ "normalizer": normalizer }));
    assert_fails(Checkpoint::open(&folder).unwrap().tokenizer(), &["tokenizer.json"]);
    #[cfg(feature = "cli")]
    {
        let run = Run::new(folder.path(), "generate --model . --prompt a", &[]);
        run.assert_fails(&["tokenizer.json"]);
        assert!(!run.stderr().contains("panicked"));
    }
}
