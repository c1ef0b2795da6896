//! The flags of `train` that make a `LoraConfig` and a `TrainConfig`.

use std::ops::RangeInclusive;
use std::str::FromStr;

use candle_tune::lora::{Bias, LoraConfig, Targets};
use candle_tune::train::{Schedule, TrainConfig};
use candle_tune::{Result, Tokenizer};

use crate::args::{count, name, usage, with};

#[derive(clap::Args)]
#[command(next_help_heading = "New adapter (not with --adapter)")]
#[group(conflicts_with = "adapter")]
pub struct LoraArgs {
    /// The inner size of the update
    #[arg(long, value_name = "R", default_value_t = 8)]
    rank: usize,
    /// The update is scaled by alpha / rank [default: twice the rank]
    #[arg(long)]
    alpha: Option<f64>,
    /// Dropout on the adapter's input
    #[arg(long, value_name = "P", default_value_t = 0.0)]
    dropout: f64,
    /// Scale by alpha / sqrt(rank) instead
    #[arg(long)]
    rslora: bool,
    /// Also train the length of each output's weights (DoRA)
    #[arg(long)]
    dora: bool,
    /// The layers to adapt [default: c_attn for GPT-2; elsewhere the projections of queries and values]
    #[arg(long, value_name = "all-linear|A,B|regex:RE", value_parser = targets)]
    targets: Option<Targets>,
    /// Layers to leave out
    #[arg(long, value_name = "A,B|regex:RE", value_parser = targets)]
    exclude: Option<Targets>,
    /// Adapt only these blocks, such as 0,4-7
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = blocks)]
    layers: Option<Vec<RangeInclusive<u16>>>,
    /// Another rank for matching layers; may be repeated
    #[arg(long, value_name = "PATTERN=R", value_parser = pattern::<usize>)]
    rank_pattern: Vec<(String, usize)>,
    /// Another alpha for matching layers; may be repeated
    #[arg(long, value_name = "PATTERN=ALPHA", value_parser = pattern::<f64>)]
    alpha_pattern: Vec<(String, f64)>,
    /// Layers or blocks to train fully, without factors
    #[arg(long, visible_alias = "modules-to-save", value_name = "A,B", value_delimiter = ',', value_parser = name)]
    train_fully: Vec<String>,
    /// Which biases to train
    #[arg(long, default_value = "none")]
    bias: BiasName,
    /// Train all norms and biases
    #[arg(long)]
    train_vectors: bool,
    /// Add these tokens to the vocabulary, and train their rows
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = name, allow_hyphen_values = true)]
    add_tokens: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum BiasName {
    None,
    All,
    #[value(alias = "lora_only")]
    LoraOnly,
}

pub fn extended(tokenizer: Tokenizer, tokens: &[String]) -> Result<Tokenizer> {
    if tokens.is_empty() { Ok(tokenizer) } else { tokenizer.add_tokens(tokens) }
}

impl LoraArgs {
    pub fn extend(&self, tokenizer: Tokenizer) -> Result<Tokenizer> {
        extended(tokenizer, &self.add_tokens)
    }

    pub fn alpha(&self) -> f64 {
        self.alpha.unwrap_or(2.0 * self.rank as f64)
    }

    /// `tokenizer` has been [extended](Self::extend).
    pub fn config(&self, tokenizer: &Tokenizer) -> LoraConfig {
        let extended = (!self.add_tokens.is_empty()).then_some(tokenizer);
        with(self.without_tokens(), extended, LoraConfig::added_tokens)
    }

    /// All that is known before the model is opened.
    pub fn without_tokens(&self) -> LoraConfig {
        let bias = match self.bias {
            BiasName::None => Bias::None,
            BiasName::All => Bias::All,
            BiasName::LoraOnly => Bias::LoraOnly,
        };
        let mut config = LoraConfig::new(self.rank)
            .dropout(self.dropout)
            .rslora(self.rslora)
            .train_fully(&self.train_fully)
            .bias(bias)
            .train_vectors(self.train_vectors)
            .dora(self.dora);
        config = with(config, self.alpha, LoraConfig::alpha);
        config = with(config, self.targets.clone(), LoraConfig::targets);
        config = with(config, self.exclude.clone(), LoraConfig::exclude);
        config = with(config, self.layers.clone(), |config, ranges| {
            config.layers(ranges.into_iter().flatten().map(usize::from))
        });
        config = self
            .rank_pattern
            .iter()
            .fold(config, |config, (pattern, rank)| config.rank_pattern(pattern, *rank));
        self.alpha_pattern
            .iter()
            .fold(config, |config, (pattern, alpha)| config.alpha_pattern(pattern, *alpha))
    }
}

fn targets(text: &str) -> Result<Targets, String> {
    let is_all = |text: &str| text.trim().replace('_', "-").eq_ignore_ascii_case("all-linear");
    Ok(match text.strip_prefix("regex:") {
        Some(regex) => Targets::Regex(regex.into()),
        None if is_all(text) => Targets::AllLinear,
        None if text.split(',').any(is_all) => {
            return Err("all-linear must stand alone; name each layer, or use `regex:`".into());
        }
        None if text.contains(['*', '|', '\\', '(', '[']) => {
            return Err("put `regex:` before a regular expression".into());
        }
        None => Targets::names(text.split(',').map(str::trim).filter(|name| !name.is_empty())),
    })
}

fn blocks(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range =
        first.trim().parse().ok().zip(last.trim().parse().ok()).map(|(first, last)| first..=last);
    range
        .filter(|range| !range.is_empty())
        .ok_or("expected an index or a rising range, such as 4 or 4-7")
}

fn warmup(text: &str) -> Result<usize, &'static str> {
    text.parse().map_err(|_| "expected a whole number of steps, not a share of the run")
}

fn pattern<T: FromStr>(text: &str) -> Result<(String, T), &'static str> {
    let parsed = text
        .rsplit_once('=')
        .and_then(|(pattern, value)| Some((pattern.into(), value.trim().parse().ok()?)));
    parsed.ok_or("expected a pattern and a number, such as q_proj=16")
}

#[derive(clap::Args)]
#[command(next_help_heading = "Training")]
pub struct RunArgs {
    /// The highest learning rate
    #[arg(long, value_name = "RATE", default_value = "2e-4")]
    lr: f64,
    /// B learns at this multiple of the rate (LoRA+)
    #[arg(long, value_name = "RATIO", default_value = "1")]
    lr_ratio: f64,
    /// How the rate moves after the warm-up
    #[arg(long, default_value = "linear")]
    schedule: ScheduleName,
    /// The power of the polynomial schedule [default: 1]
    #[arg(long)]
    power: Option<f64>,
    /// Steps over which the rate rises from zero
    #[arg(long, value_name = "STEPS", value_parser = warmup, default_value = "0")]
    warmup: usize,
    /// Passes over the data
    #[arg(long, value_name = "N", default_value = "1", value_parser = count)]
    epochs: usize,
    /// Optimizer steps; overrides --epochs, and repeats the data as needed
    #[arg(long, value_name = "N", value_parser = count)]
    steps: Option<usize>,
    /// Examples in a batch
    #[arg(long, value_name = "N", default_value = "8", value_parser = count)]
    pub batch_size: usize,
    /// Batches in one optimizer step
    #[arg(long, value_name = "N", default_value = "1", value_parser = count)]
    grad_accum: usize,
    /// AdamW's weight decay, which spares biases and norms
    #[arg(long, value_name = "DECAY", default_value = "0")]
    weight_decay: f64,
    /// Clip gradients to this norm; 0 turns clipping off
    #[arg(long, value_name = "NORM", default_value = "1")]
    max_grad_norm: f64,
    /// Replace the model's own dropout, such as GPT-2's 0.1
    #[arg(long, value_name = "P")]
    pub model_dropout: Option<f64>,
    /// Compute each block again in the backward pass, to save memory
    #[arg(long)]
    gradient_checkpointing: bool,
    /// Also evaluate after every so many steps
    #[arg(long, value_name = "STEPS", requires = "evaluation", value_parser = count)]
    eval_every: Option<usize>,
    /// End with the adapter that had the lowest evaluation loss, not the last
    #[arg(long, requires = "eval_every")]
    keep_best: bool,
    /// Stop after so many evaluations in a row without a new lowest loss; it implies --keep-best
    #[arg(long, value_name = "N", requires = "eval_every", value_parser = count)]
    early_stopping: Option<usize>,
    /// Do not train the tokens of a chat template that the model has never learned; its answers may then not stop
    #[arg(long)]
    pub freeze_tokens: bool,
    /// Seed of the adapter's start, the split and order of the data, and the dropout
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ScheduleName {
    Linear,
    Cosine,
    Constant,
    Polynomial,
}

impl RunArgs {
    /// The examples in an optimizer step.
    pub fn step_size(&self) -> usize {
        self.batch_size.saturating_mul(self.grad_accum)
    }

    pub fn config(&self) -> Result<TrainConfig> {
        let schedule = match (self.schedule, self.power) {
            (ScheduleName::Polynomial, power) => Schedule::Polynomial(power.unwrap_or(1.0)),
            (_, Some(_)) => return Err(usage("--power needs --schedule polynomial")),
            (ScheduleName::Linear, _) => Schedule::Linear,
            (ScheduleName::Cosine, _) => Schedule::Cosine,
            (ScheduleName::Constant, _) => Schedule::Constant,
        };
        let config = TrainConfig::new()
            .lr(self.lr)
            .lr_ratio(self.lr_ratio)
            .schedule(schedule)
            .warmup(self.warmup)
            .epochs(self.epochs)
            .batch_size(self.batch_size)
            .grad_accum(self.grad_accum)
            .weight_decay(self.weight_decay)
            .max_grad_norm(self.max_grad_norm)
            .gradient_checkpointing(self.gradient_checkpointing)
            .keep_best(self.keep_best)
            .freeze_tokens(self.freeze_tokens)
            .seed(self.seed);
        let config = with(config, self.steps, TrainConfig::steps);
        let config = with(config, self.early_stopping, TrainConfig::early_stopping);
        let config = with(config, self.eval_every, TrainConfig::eval_every);
        config.validate().map(|()| config)
    }
}
