//! Teaches MiniLM which dish on a café's menu a guest is asking about.
//!
//! `cargo run --release --example embed -- [MODEL [DATA]]`

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::data::TextPairs;
use candle_tune::lora::{self, LoraConfig, Targets};
use candle_tune::objective::{Contrastive, ContrastiveConfig};
use candle_tune::train::{TrainConfig, Trainer};
use candle_tune::{Checkpoint, EmbedOptions, Embedder, LoadOptions};

const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";
/// Made-up questions that name a dish, each with what that dish is.
const QUESTIONS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/data/questions.jsonl");

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let base = Checkpoint::open(args.next().as_deref().unwrap_or(MODEL))?;
    let tokenizer = base.tokenizer()?;
    let pairs =
        TextPairs::from_file(args.next().as_deref().unwrap_or(QUESTIONS))?.tokenize(&tokenizer)?;
    let (held_out, data) = pairs.split_at(pairs.len().div_ceil(4));

    let embedder = Embedder::load(&base, LoadOptions::new())?;
    let mut model = Contrastive::new(embedder, ContrastiveConfig::new().matryoshka([64]))?;
    lora::inject(&mut model, &LoraConfig::new(16).targets(Targets::AllLinear))?;
    let mut trainer = Trainer::new(TrainConfig::new().batch_size(32).epochs(10).lr(1e-3));
    let before = trainer.evaluate(&model, held_out)?.metrics.get("mrr").unwrap_or_default();
    trainer.fit(&mut model, data)?;
    let after = trainer.evaluate(&model, held_out)?.metrics.get("mrr").unwrap_or_default();
    println!("held-out mean reciprocal rank: {before:.2} before, {after:.2} after");

    let texts = ["A Night Shift for me.", "A triple espresso.", "A tomato soup."];
    let vectors = model.model.embed(&tokenizer, texts, &EmbedOptions::new().truncate_dim(64))?;
    for (text, vector) in texts.iter().zip(&vectors) {
        let cosine: f32 = vector.iter().zip(&vectors[0]).map(|(a, b)| a * b).sum();
        println!("{cosine:5.2} {text}");
    }

    let folder = tempfile::Builder::new().prefix("candle-tune-example-").tempdir()?.keep();
    adapter::save(&model, &folder, SaveOptions::new())?;
    println!("The adapter is in {}", folder.display());
    Ok(())
}
