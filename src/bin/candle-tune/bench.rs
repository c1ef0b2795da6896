//! `candle-tune bench`: the work of `benches/peft_step.py`.

use std::path::PathBuf;

use candle_tune::data::Example;
use candle_tune::job::Job;
use candle_tune::lora::{self, LoraConfig, Targets};
use candle_tune::train::{Cluster, Schedule, TrainConfig, Trainer};
use candle_tune::{Result, quant};
use rand::{Rng, SeedableRng};
use serde_json::json;

use crate::console::{Console, Report, peak_rss_mib};
use crate::flags::{self, DEVICE, QUANTIZE, usage};

/// In a step. It is far above any use, and keeps a slip of the finger from exhausting memory.
const MAX_TOKENS: usize = 1 << 26;

#[derive(clap::Args)]
#[command(args = flags::of(&[QUANTIZE, DEVICE, "alone rank-timeout"]))]
pub struct Args {
    /// A hub id, a folder or a GGUF file
    #[arg(long, value_name = "ID|DIR", default_value = "HuggingFaceTB/SmolLM2-135M")]
    model: PathBuf,
    /// The rank, on all linear layers but the head
    #[arg(long, default_value_t = 16)]
    rank: usize,
    /// Sequences in a step, over all ranks
    #[arg(long, visible_alias = "batch-size", default_value_t = 4)]
    batch: usize,
    /// Tokens in a sequence
    #[arg(long, default_value_t = 256)]
    seq: usize,
    /// Timed steps; the figure is their median
    #[arg(long, default_value_t = 3)]
    steps: usize,
    /// Steps before those, which are not timed
    #[arg(long, default_value_t = 1)]
    warmup: usize,
    /// Compute each block again in the backward pass, to save memory
    #[arg(long)]
    gradient_checkpointing: bool,
}

pub fn run(args: &Args, job: Job, cluster: &Cluster, console: &Console) -> Result<Report> {
    if args.steps == 0 || args.seq < 2 {
        return Err(usage("--steps must be at least 1, and --seq at least 2"));
    } else if args.batch.saturating_mul(args.seq) > MAX_TOKENS {
        return Err(usage(format!("--batch times --seq can be at most {MAX_TOKENS} tokens")));
    }
    let (job, backend) = (job.clone().model(&args.model).model_dropout(0.0), job.backend()?);
    let mut model = job.sources()?.language_model(&backend)?;
    let quantize =
        quant::config_of(&model).map_or("none".into(), |config| config.method().to_string());
    let plan = lora::inject(&mut model, &LoraConfig::new(args.rank).targets(Targets::AllLinear))?;
    let mut config = TrainConfig::new().lr(1e-4).schedule(Schedule::Constant).weight_decay(0.01);
    config = config.max_grad_norm(0.0).gradient_checkpointing(args.gradient_checkpointing);
    let mut trainer = Trainer::new(config.batch_size(args.batch)).across(cluster);

    let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
    let (vocabulary, total) = (model.vocab_size() as u32, args.warmup.saturating_add(args.steps));
    let mut seconds = Vec::new();
    for step in 1..=total {
        let batch: Vec<_> = (0..args.batch)
            .map(|_| Example::new((0..args.seq).map(|_| rng.random_range(0..vocabulary)).collect()))
            .collect();
        seconds.push(trainer.step(&mut model, &batch)?.duration.as_secs_f64());
        console.progress("timing", step, total, format!("step {step}/{total}"));
    }
    let timed = &mut seconds[args.warmup..];
    timed.sort_by(f64::total_cmp);
    let median = (timed[(timed.len() - 1) / 2] + timed[timed.len() / 2]) / 2.0;
    let (speed, peak) = ((args.batch * args.seq) as f64 / median, peak_rss_mib());

    let on_gpu = backend.peak_memory().map(|bytes| bytes as f64 / f64::from(1 << 20));
    let shown = |peak: Option<f64>, place| {
        peak.map_or(String::new(), |peak| format!(", peak {place} {peak:.0} MiB"))
    };
    Ok(Report {
        text: format!(
            "{speed:.1} tokens/s{}{}",
            shown(peak, "memory"),
            shown(on_gpu, "GPU memory")
        ),
        json: json!({
            "model": args.model.display().to_string(), "quantize": quantize, "dtype": backend.dtype().as_str(),
            "device": backend.to_string(), "ranks": cluster.size(), "peak_gpu_mib": on_gpu,
            "rank": args.rank, "batch": args.batch, "seq": args.seq, "steps": args.steps, "warmup": args.warmup,
            "gradient_checkpointing": args.gradient_checkpointing, "threads": rayon::current_num_threads(), "simd": candle_tune::simd()?,
            "tokens_per_second": speed, "peak_rss_mib": peak, "trainable": plan.count().trainable,
        }),
    })
}
