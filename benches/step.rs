//! A training step of SmolLM2-135M, which is downloaded: `cargo bench --bench step`.
//!
//! An element is a token.

use candle_tune::data::Example;
use candle_tune::lora::{self, LoraConfig, Targets};
use candle_tune::quant::Quantization;
use candle_tune::train::{Schedule, TrainConfig, Trainer};
use candle_tune::{CausalLm, Checkpoint, LoadOptions, Result};
use criterion::{Criterion, SamplingMode, Throughput};

fn main() -> Result<()> {
    let base = Checkpoint::open("HuggingFaceTB/SmolLM2-135M")?;
    let batch =
        Vec::from_iter((1..=4).map(|row| Example::new((0..256).map(|i| row * i).collect())));
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    let mut group = criterion.benchmark_group("step");
    group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements(4 * 256));
    let nf4 = LoadOptions::new().quantize(Quantization::Nf4);
    for (name, options, checkpointing) in [
        ("dense", LoadOptions::new(), false),
        ("int8", LoadOptions::new().quantize(Quantization::Int8), false),
        ("nf4", nf4.clone(), false),
        ("nf4 with checkpointing", nf4, true),
    ] {
        let mut model = CausalLm::load(&base, options)?;
        lora::inject(&mut model, &LoraConfig::new(16).targets(Targets::AllLinear))?;
        let config = TrainConfig::new().schedule(Schedule::Constant);
        let mut trainer = Trainer::new(config.gradient_checkpointing(checkpointing));
        group.bench_function(name, |bencher| {
            bencher.iter(|| trainer.step(&mut model, &batch).expect("a step"));
        });
    }
    group.finish();
    criterion.final_summary();
    Ok(())
}
