//! Teaches SmolLM2, a small Llama, to turn café orders into JSON.
//!
//! `cargo run --release --example llama -- [MODEL] [DATA] [--quantize int8|nf4]`

mod common;

use candle_tune::lora::{LoraConfig, Targets};
use candle_tune::train::{Schedule, TrainConfig};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let lora = LoraConfig::new(8).targets(Targets::AllLinear);
    let training = TrainConfig::new().steps(30).lr(2e-3).schedule(Schedule::Cosine);
    common::run("HuggingFaceTB/SmolLM2-135M-Instruct", &lora, training)
}
