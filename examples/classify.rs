//! Teaches RoBERTa to tell a café's orders, complaints and questions apart.
//!
//! `cargo run --release --example classify -- [MODEL [DATA]]`

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::data::{Labels, Texts};
use candle_tune::lora::{self, LoraConfig};
use candle_tune::train::{Event, FitOptions, TrainConfig, Trainer};
use candle_tune::{Checkpoint, Classifier, LoadOptions};

/// Made-up remarks of guests, each with its kind.
const REMARKS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/data/remarks.csv");

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let base = Checkpoint::open(args.next().as_deref().unwrap_or("FacebookAI/roberta-base"))?;
    let (texts, tokenizer) =
        (Texts::from_file(args.next().as_deref().unwrap_or(REMARKS))?, base.tokenizer()?);
    let examples = texts.tokenize(&tokenizer)?;
    let (held_out, data) = examples.split_at(examples.len().div_ceil(6));

    let mut model = Classifier::load(&base, LoadOptions::new().labels(Labels::of(&examples)?))?;
    println!("{}", lora::inject(&mut model, &LoraConfig::new(8))?.count());
    let training = TrainConfig::new().steps(70).warmup(5).lr(1e-3);
    Trainer::new(training).fit_with(
        &mut model,
        data,
        FitOptions::new().eval_data(held_out).on_event(|event, _| {
            match event {
                Event::Stepped(step) if step.step % 10 == 0 => {
                    println!("step {}: loss {:.3}", step.step, step.loss)
                }
                Event::Evaluated { evaluation, .. } => {
                    let (accuracy, f1) =
                        evaluation.accuracy.zip(evaluation.macro_f1).unwrap_or_default();
                    println!("held-out accuracy {:.0}%, macro F1 {f1:.2}", 100.0 * accuracy);
                }
                _ => {}
            }
            Ok(())
        }),
    )?;

    let folder = tempfile::Builder::new().prefix("candle-tune-example-").tempdir()?.keep();
    println!("\n{}\n", adapter::save(&model, &folder, SaveOptions::new())?);
    let remarks =
        ["The soup arrived lukewarm.", "Two lemonades, please.", "Is the cake gluten-free?"];
    let unseen = Texts::from_texts(remarks).tokenize(&tokenizer)?;
    let trained = model.predict(&unseen)?;

    // The adapter brings its head and the names of its labels along.
    drop(model);
    let mut reloaded = Classifier::load(&base, LoadOptions::new())?;
    adapter::load(&mut reloaded, &folder)?;
    let predictions = reloaded.predict(&unseen)?;
    for (remark, prediction) in remarks.iter().zip(&predictions) {
        println!("{:10} {remark}", prediction.label);
    }
    println!("\nThe adapter is in {}", folder.display());
    if predictions == trained {
        Ok(())
    } else {
        Err("the reloaded adapter gave other scores".into())
    }
}
