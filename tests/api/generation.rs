//! Generation's stops and its sampling.

use candle_tune::data::Dataset;
use candle_tune::generate::{self, GenerateConfig, Stop};
use candle_tune::lora::{self, LoraConfig, Targets};
use candle_tune::train::{TrainConfig, Trainer};

use crate::support::*;

#[test]
fn a_trained_model_gives_its_completion_and_stops() {
    let (mut model, tokenizer) = (base("llama"), checkpoint("llama").tokenizer().unwrap());
    let pairs = [("the cat", " sat, café"), ("the dog", " ran")];
    lora::inject(&mut model, &LoraConfig::new(8).targets(Targets::Regex(".*".into()))).unwrap();
    let data = Dataset::from_pairs(pairs).tokenize(&tokenizer).unwrap();
    Trainer::new(TrainConfig::new().steps(80).lr(0.01)).fit(&mut model, &data).unwrap();
    for (prompt, completion) in pairs {
        let generated = generate::text(&model, &tokenizer, prompt, &GenerateConfig::new()).unwrap();
        assert_eq!((generated.text.as_str(), generated.stop), (completion, Stop::EndOfText));
    }
}

#[test]
fn generation_stays_within_the_context() {
    let (model, tokenizer) = (adapted("gpt2"), checkpoint("gpt2").tokenizer().unwrap());
    let run = |prompt: &str, tokens| {
        generate::text(&model, &tokenizer, prompt, &GenerateConfig::new().max_tokens(tokens))
    };
    let full = run(&"z".repeat(60), 100).unwrap();
    assert_eq!((full.ids.len(), full.stop), (5, Stop::ContextFull));
    assert_fails(run(&"z".repeat(65), 1), &["prompt", "65 tokens", "64"]);
    let from_nothing = run("", 2).unwrap();
    assert_eq!((from_nothing.ids.len(), from_nothing.stop), (2, Stop::MaxTokens));
}

#[test]
fn sampling_repeats_with_its_seed() {
    let (model, tokenizer) = (adapted("llama"), checkpoint("llama").tokenizer().unwrap());
    let run = |temperature, seed| {
        generate::text(
            &model,
            &tokenizer,
            "the",
            &GenerateConfig::new().max_tokens(12).temperature(temperature).seed(seed),
        )
    };
    assert_eq!(run(1.0, 1).unwrap(), run(1.0, 1).unwrap());
    assert_ne!(run(1.0, 1).unwrap(), run(1.0, 2).unwrap());
    assert_fails(run(-1.0, 0), &["temperature"]);
}

#[test]
fn limits_on_sampling_need_a_temperature() {
    let (model, tokenizer) = (base("llama"), checkpoint("llama").tokenizer().unwrap());
    for config in [GenerateConfig::new().top_k(5), GenerateConfig::new().top_p(0.5)] {
        assert_fails(generate::text(&model, &tokenizer, "a", &config), &["need a temperature"]);
    }
}
