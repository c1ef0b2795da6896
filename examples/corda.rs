//! Starts SmolLM2's adapter from the components that matter most on the café orders.
//!
//! `cargo run --release --example corda -- [MODEL [DATA]]`

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::corda::{self, Calibration};
use candle_tune::data::Dataset;
use candle_tune::lora::{Init, LoraConfig, Targets};
use candle_tune::train::{TrainConfig, Trainer};
use candle_tune::{CausalLm, Checkpoint, LoadOptions};

const ORDERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/data/orders.jsonl");

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let base = Checkpoint::open(args.next().as_deref().unwrap_or("HuggingFaceTB/SmolLM2-135M"))?;
    let examples = Dataset::from_file(args.next().as_deref().unwrap_or(ORDERS))?
        .tokenize(&base.tokenizer()?)?;
    let (held_out, data) = examples.split_at(examples.len().div_ceil(10).min(12));
    let mut trainer = Trainer::new(TrainConfig::new().steps(15).lr(3e-4));

    let mut model = CausalLm::load(&base, LoadOptions::new())?;
    println!("held-out loss of the base: {:.4}", trainer.evaluate(&model, held_out)?.loss);
    let config = LoraConfig::new(8).targets(Targets::AllLinear).init(Init::CordaIpm);
    println!("{}", corda::inject(&mut model, &config, data, Calibration::new())?);
    println!("at CorDA's start: {:.4}", trainer.evaluate(&model, held_out)?.loss);
    trainer.fit(&mut model, data)?;
    let trained = trainer.evaluate(&model, held_out)?;
    println!("after training: {:.4}", trained.loss);

    // The adapter loads on the original base, here and in PEFT, without any calibration.
    let folder = tempfile::Builder::new().prefix("candle-tune-example-").tempdir()?.keep();
    adapter::save(&model, &folder, SaveOptions::new())?;
    drop(model);
    let mut reloaded = CausalLm::load(&base, LoadOptions::new())?;
    adapter::load(&mut reloaded, &folder)?;
    let again = trainer.evaluate(&reloaded, held_out)?;
    println!("after reloading: {:.4}\n\nThe adapter is in {}", again.loss, folder.display());
    if again == trained { Ok(()) } else { Err("the reloaded adapter gave another loss".into()) }
}
