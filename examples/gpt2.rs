//! Teaches GPT-2 to turn café orders into JSON.
//!
//! `cargo run --release --example gpt2 -- [MODEL] [DATA] [--quantize int8|nf4]`

mod common;

use candle_tune::lora::{LoraConfig, Targets};
use candle_tune::train::TrainConfig;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let lora = LoraConfig::new(8).targets(Targets::names(["c_attn", "c_proj", "c_fc"]));
    let training = TrainConfig::new().steps(50).warmup(3).lr(2e-3);
    common::run("openai-community/gpt2", &lora, training)
}
