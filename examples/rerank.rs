//! Teaches a cross-encoder which description answers a question about a café's menu.
//!
//! `cargo run --release --example rerank -- [MODEL [DATA]]`

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::data::Texts;
use candle_tune::lora::{self, LoraConfig, Targets};
use candle_tune::train::{TrainConfig, Trainer};
use candle_tune::{Checkpoint, Classifier, LoadOptions};

const MODEL: &str = "cross-encoder/ms-marco-MiniLM-L6-v2";
/// Made-up questions with descriptions, and whether the two match.
const RELEVANCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/data/relevance.jsonl");

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let base = Checkpoint::open(args.next().as_deref().unwrap_or(MODEL))?;
    let tokenizer = base.tokenizer()?;
    let pairs =
        Texts::from_file(args.next().as_deref().unwrap_or(RELEVANCE))?.tokenize(&tokenizer)?;

    let question = "A Night Shift for me.";
    let passages = ["It is a triple espresso over ice.", "It is a tomato soup with basil."];
    let asked = Texts::from_pairs(passages.map(|it| (question, it))).tokenize(&tokenizer)?;

    // Given no labels, the model keeps its own ranking head.
    let mut model = Classifier::load(&base, LoadOptions::new())?;
    let before = model.predict(&asked)?;
    lora::inject(&mut model, &LoraConfig::new(16).targets(Targets::AllLinear))?;
    Trainer::new(TrainConfig::new().batch_size(16).epochs(10).lr(1e-3)).fit(&mut model, &pairs)?;

    println!("{question}\nbefore  after");
    for ((passage, before), after) in passages.iter().zip(before).zip(model.predict(&asked)?) {
        println!("{:6.1} {:6.1}  {passage}", before.scores[0], after.scores[0]);
    }

    let folder = tempfile::Builder::new().prefix("candle-tune-example-").tempdir()?.keep();
    adapter::save(&model, &folder, SaveOptions::new())?;
    println!("The adapter is in {}", folder.display());
    Ok(())
}
