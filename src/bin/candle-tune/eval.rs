//! `candle-tune eval`

use std::path::PathBuf;

use candle_tune::Result;
use candle_tune::generate::GenerateConfig;
use candle_tune::job::{CompareOptions, Job};
use candle_tune::score::Answers;
use serde_json::json;

use crate::console::{Console, Report, counted};
use crate::flags::{self, CLASSES, DEVICE, PROMPTS, QUANTIZE, TEXTS, with};
use crate::rows::object;
use crate::sampling::Sampling;
use crate::scores;

#[derive(clap::Args)]
#[command(args = flags::of(&["model"]).map(|arg| arg.required_unless_present("adapter")))]
#[command(args = flags::of(&["revision allow-other-base", QUANTIZE, DEVICE, "task labels data", TEXTS, PROMPTS, CLASSES]))]
#[command(args = flags::of(&["beta loss-type label-smoothing sft-weight desirable-weight undesirable-weight", "reward reward-command reward-weights reward-timeout"]))]
#[command(args = flags::of(&["problem-type scale matryoshka query-prompt document-prompt"]))]
#[command(group = clap::ArgGroup::new("answers").args(["generate", "reward", "reward-command"]).multiple(true))]
pub struct Args {
    /// Adapters to measure: folders, or OWNER/NAME or OWNER/NAME@REVISION on the hub. Several give a table
    #[arg(long, value_name = "ID|DIR", num_args = 1.., help_heading = "Model")]
    adapter: Vec<PathBuf>,
    /// Measure the adapter's base too, as is done with several adapters of a language model
    #[arg(long, requires = "adapter", help_heading = "Model")]
    base: bool,
    /// Leave the base out of the table
    #[arg(long, requires = "adapter", conflicts_with = "base", help_heading = "Model")]
    no_base: bool,
    /// Examples that go through the model at once [default: 8, and more for --generate]
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
    #[command(flatten)]
    answering: Answering,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Generation")]
#[command(mut_group("Sampling", |group| group.requires("answers")))]
#[command(mut_arg("max_tokens", |arg| arg.help("The most tokens of an answer [default: a little more than the longest reply has]")))]
struct Answering {
    /// Have the model answer in place of each reply in the data, and score its answers
    #[arg(long)]
    generate: bool,
    /// Show the rows that it gets wrong, or the first N of them
    #[arg(long, value_name = "N", requires = "generate")]
    failures: Option<Option<usize>>,
    #[command(flatten)]
    sampling: Sampling,
}

pub fn run(args: &Args, job: Job, console: &Console) -> Result<Report> {
    let (job, answering) = (with(job, args.batch_size, Job::batch_size), &args.answering);
    let config = with(answering.sampling.config()?, args.batch_size, GenerateConfig::batch_size);
    let has_rewards = !job.get("reward").is_empty() || !job.get("reward_command").is_empty();
    let greedy =
        with(GenerateConfig::new(), answering.sampling.max_tokens, GenerateConfig::max_tokens);
    if has_rewards && (answering.generate || answering.sampling.config()? != greedy) {
        return Err(flags::usage(
            "rewards are given to greedy answers, and of the flags for generation take only --max-tokens",
        ));
    }
    let job = with(job, answering.sampling.max_tokens.filter(|_| has_rewards), Job::max_tokens);
    let config = answering.generate.then_some(config);
    let failures = |json: &mut serde_json::Value, answers: Option<&Answers>, whose: &str| {
        let Some(answers) = answers else { return String::new() };
        if let cut @ 1.. = answers.cut_off() {
            let (all, tokens) =
                (counted(answers.all.len(), "answer"), counted(answers.max_tokens, "token"));
            console.warn(format_args!("{whose}{cut} of {all} did not end within {tokens} or the context; --max-tokens allows more"));
        }
        let count = answering.failures.map(|count| count.unwrap_or(usize::MAX));
        count.map_or(String::new(), |count| scores::failures(json, answers, count, whose))
    };

    if args.adapter.len() > 1 || args.base {
        let options = with(CompareOptions::new(), config, CompareOptions::generate);
        let options =
            with(options, (args.base || args.no_base).then_some(args.base), CompareOptions::base);
        let comparison = job.compare(&args.adapter, options)?;
        let (mut models, mut text) = (Vec::new(), String::new());
        for entry in &comparison.entries {
            let mut json = scores::of(entry, entry.answers.as_ref());
            text += &failures(&mut json, entry.answers.as_ref(), &format!("{}: ", entry.name));
            models.push(json);
        }
        return Ok(Report {
            text: format!("{text}{comparison}"),
            json: json!({ "models": models }),
        });
    }

    let (tuned, files) =
        (with(job.clone(), args.adapter.first(), Job::adapter).open_lazily()?, job.get("data"));
    let scores = match &config {
        Some(config) => tuned.evaluate_answers(files, config)?,
        None => tuned.evaluate(files)?,
    };
    let evaluation = scores.evaluation;
    let mut json = json!({ "tokens": scores.tokens, "examples": evaluation.examples });
    let perplexity = (evaluation.metrics.is_empty() && evaluation.accuracy.is_some())
        .then(|| ("perplexity", evaluation.perplexity()));
    for (name, value) in evaluation.figures().chain(perplexity) {
        json[name] = value.into();
    }
    for (name, part) in object(json!(scores.breakdown)) {
        json[name] = part;
    }
    if let Some(answers) = &scores.answers {
        scores::add(&mut json, &answers.scores, Some(answers));
    }
    Ok(Report {
        text: failures(&mut json, scores.answers.as_ref(), "") + &scores.to_string(),
        json,
    })
}
