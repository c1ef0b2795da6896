//! Trains GPT-2's embeddings and vectors fully and adapts its other matrices, fits that to one
//! batch, and merges it.
//!
//! `cargo run --release --example per_parameter -- [MODEL]`

use candle_tune::data::Dataset;
use candle_tune::lora::{self, Choice, LoraConfig};
use candle_tune::nn::Pass;
use candle_tune::train::{Schedule, TrainConfig, Trainer};
use candle_tune::{CausalLm, Checkpoint, LoadOptions};

const TEXTS: [&str; 4] = [
    "The lighthouse keeper counted seven green herons before breakfast.",
    "Nobody had told the orchestra that the bridge was made of paper.",
    "Her bicycle, painted like a zebra, leaned against the observatory.",
    "On Thursdays the bakery sells maps instead of bread.",
];

fn main() -> candle_tune::Result<()> {
    let base =
        Checkpoint::open(std::env::args().nth(1).as_deref().unwrap_or("openai-community/gpt2"))?;
    let mut model = CausalLm::load(&base, LoadOptions::new().model_dropout(0.0))?;
    let batch = Dataset::from_texts(TEXTS).tokenize(&base.tokenizer()?)?;

    // The head is tied to `wte`, so it is trained with it.
    let config = LoraConfig::new(32).per_parameter(|name, shape| match shape {
        [_] => Choice::Full,
        _ if name.contains(".wte.") || name.contains(".wpe.") => Choice::Full,
        _ => Choice::Rank(32),
    });
    println!("{}", lora::inject(&mut model, &config)?.count());

    let mut trainer =
        Trainer::new(TrainConfig::new().schedule(Schedule::Constant).lr(3e-4).weight_decay(0.01));
    for _ in 0..20 {
        let step = trainer.step(&mut model, &batch)?;
        println!("step {:2}: loss {:.4}", step.step, step.loss);
    }

    let logits = |model: &CausalLm| model.logits(batch[0].ids(), &Pass::eval());
    let unmerged = logits(&model)?;
    lora::merge(&mut model)?;
    let gap: f32 = (logits(&model)? - &unmerged)?.abs()?.max_all()?.to_scalar()?;
    let largest: f32 = unmerged.abs()?.max_all()?.to_scalar()?;
    println!(
        "largest gap between merged and unmerged logits: {gap:.1e}, among logits of up to {largest:.0}"
    );
    Ok(())
}
