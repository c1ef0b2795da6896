//! Teaches SmolLM2 by DPO to prefer the right confirmation of an order to a wrong one.
//!
//! `cargo run --release --example dpo`

use candle_tune::data::Dataset;
use candle_tune::lora::{self, LoraConfig, Targets};
use candle_tune::objective::{Dpo, DpoConfig};
use candle_tune::train::{FitOptions, TrainConfig, Trainer};
use candle_tune::{CausalLm, Checkpoint, LoadOptions};

const PAIRS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/data/preferences.jsonl");

fn main() -> candle_tune::Result<()> {
    let base = Checkpoint::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
    let mut pairs = Dataset::from_file(PAIRS)?.preferences(&base.tokenizer()?)?;
    let held_out = pairs.hold_out(32, 0)?;

    let mut dpo = Dpo::new(CausalLm::load(&base, LoadOptions::new())?, DpoConfig::new())?;
    lora::inject(&mut dpo, &LoraConfig::new(16).targets(Targets::AllLinear))?;
    let mut trainer = Trainer::new(TrainConfig::new().lr(5e-4));
    let summary = trainer.fit_with(&mut dpo, &pairs, FitOptions::new().eval_data(&held_out))?;
    for (name, value) in summary.after.iter().flat_map(|after| after.figures()) {
        println!("held-out {name}: {value:.3}");
    }
    Ok(())
}
