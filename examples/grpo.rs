//! Teaches SmolLM2 by GRPO to name the largest of three numbers, and to be brief about it.
//!
//! `cargo run --release --example grpo`

use candle_tune::job::{Event, Job, Task};
use candle_tune::reward::Reward;

const NUMBERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/data/numbers.jsonl");

fn main() -> candle_tune::Result<()> {
    let brief = Reward::new("brief", |completion| f64::from(completion.tokens < 16));
    let out = tempfile::tempdir()?;
    let job =
        Job::new().model("HuggingFaceTB/SmolLM2-135M-Instruct").data([NUMBERS]).out(out.path());
    let job = job.task(Task::Grpo).reward(["final-number"]).reward_with(brief.weight(0.2));
    let job = job.max_tokens(16).on_event(|event| match event {
        Event::Note(text) | Event::Warning(text) => println!("{text}"),
        Event::Sample(_, sample) => println!("{}{}", sample.prompt, sample.answer),
        _ => {}
    });
    job.train().map(drop)
}
