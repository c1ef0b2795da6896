//! Teaches SmolLM2 by KTO from single replies that are marked good or bad.
//!
//! `cargo run --release --example kto`

use candle_tune::data::{Dataset, ReadOptions};
use candle_tune::lora::{self, LoraConfig, Targets};
use candle_tune::objective::{Kto, KtoConfig};
use candle_tune::train::{TrainConfig, Trainer};
use candle_tune::{CausalLm, Checkpoint, LoadOptions};
use serde_json::json;

fn main() -> candle_tune::Result<()> {
    let base = Checkpoint::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
    let rows = (1..=80).map(|table| {
        let is_polite = table % 2 == 0;
        let reply = if is_polite { "Of course, right away." } else { "Wait your turn." };
        json!({ "prompt": format!("Table {table} wants to pay."), "completion": reply, "label": is_polite })
    });
    let marked = Dataset::from_rows(rows, ReadOptions::new())?.feedback(&base.tokenizer()?)?;
    let (held_out, data) = marked.split_at(16);

    let mut kto = Kto::new(CausalLm::load(&base, LoadOptions::new())?, KtoConfig::new())?;
    lora::inject(&mut kto, &LoraConfig::new(16).targets(Targets::AllLinear))?;
    let mut trainer = Trainer::new(TrainConfig::new().lr(2e-4));
    trainer.fit(&mut kto, data)?;
    println!("held out: {:.3?}", trainer.evaluate(&kto, held_out)?.metrics);
    Ok(())
}
