//! Teaches MiniLM to find the drinks, the food and the places in a café's orders.
//!
//! `cargo run --release --example tag -- [MODEL [DATA]]`

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::data::{Labels, TaggedTexts};
use candle_tune::lora::{self, LoraConfig, Targets};
use candle_tune::train::{TrainConfig, Trainer};
use candle_tune::{Checkpoint, LoadOptions, Tagger};

const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";
/// Made-up orders, with a word and its tag on each line.
const ORDERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/data/orders.conll");

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let base = Checkpoint::open(args.next().as_deref().unwrap_or(MODEL))?;
    let tokenizer = base.tokenizer()?;
    let texts =
        TaggedTexts::from_file(args.next().as_deref().unwrap_or(ORDERS))?.tokenize(&tokenizer)?;
    let (held_out, data) = texts.split_at(texts.len().div_ceil(6));

    let mut model = Tagger::load(&base, LoadOptions::new().labels(Labels::of_tags(&texts)?))?;
    model.fit_head(data)?;
    lora::inject(&mut model, &LoraConfig::new(16).targets(Targets::AllLinear))?;
    let mut trainer = Trainer::new(TrainConfig::new().batch_size(16).epochs(5).lr(1e-3));
    trainer.fit(&mut model, data)?;
    println!(
        "held-out F1 {:.2}",
        trainer.evaluate(&model, held_out)?.metrics.get("f1").unwrap_or_default()
    );

    let order = "Could you bring a ginger beer and my apple pie to table 9?";
    for entity in &model.predict(&tokenizer, [order])?[0] {
        println!("{:6} {}", entity.label, entity.text);
    }

    let folder = tempfile::Builder::new().prefix("candle-tune-example-").tempdir()?.keep();
    adapter::save(&model, &folder, SaveOptions::new())?;
    println!("The adapter is in {}", folder.display());
    Ok(())
}
