//! The values of settings, to and from the words of a command line or a file.

use std::ffi::{OsStr, OsString};
use std::mem::discriminant;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;

use candle_core::DType;
use toml::Value;

use crate::Pooling;
use crate::adapter::EmbeddingPolicy;
use crate::data::ProblemType;
use crate::lora::{Bias, Init, Targets};
use crate::objective::DpoLoss;
use crate::quant::Quantization;
use crate::train::Schedule;

/// What a model learns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Task {
    /// Predict the next token.
    CausalLm,
    /// Give a text or a pair of texts a label, several, or a number.
    Classify,
    /// Give a text a vector: [`Contrastive`](crate::objective::Contrastive).
    Embed,
    /// Give each word a tag: [`Tagger`](crate::Tagger).
    Tag,
    /// Prefer one reply to another: [`Dpo`](crate::objective::Dpo).
    Dpo,
    /// Learn from replies that are marked good or bad: [`Kto`](crate::objective::Kto).
    Kto,
    /// Learn from rewards for its own replies: [`Grpo`](crate::objective::Grpo).
    Grpo,
}

impl Task {
    /// Whether its model is a [`CausalLm`](crate::CausalLm).
    pub fn writes_text(self) -> bool {
        !matches!(self, Self::Classify | Self::Embed | Self::Tag)
    }
}

/// A built-in reward, as it was spelled.
#[derive(Debug)]
pub(super) struct RewardName(pub String);

/// How much of the data is held out.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Split {
    /// A share between 0 and 1.
    Share(f64),
    /// A number of examples, which may be 0.
    Count(usize),
}

/// How a [`Setting`](super::Setting) is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Form {
    /// On or off.
    Switch,
    /// One value.
    One,
    /// Values between commas.
    List,
    /// Paths, a word each.
    Files,
    /// Any number of values that may hold commas, such as `PATTERN=NUMBER`.
    Pairs,
}

pub(super) type Method = Option<Quantization>;
pub(super) type Blocks = RangeInclusive<usize>;
pub(super) type RankPattern = (String, usize);
pub(super) type AlphaPattern = (String, f64);
/// The error says what was expected.
pub(super) type Parsed<T> = Result<T, &'static str>;

pub(super) trait Word: Sized {
    const CHOICES: &[(&[&str], &str)] = &[];
    /// The form of one such value, and of several.
    const FORMS: [Form; 2] = [Form::One, Form::List];

    fn parse(text: &str) -> Parsed<Self>;

    fn word(&self) -> Option<OsString>;

    fn read(word: &OsStr, parse: fn(&str) -> Parsed<Self>) -> Parsed<Self> {
        parse(word.to_str().ok_or("expected UTF-8 text")?)
    }

    /// As a settings file holds it. `text` is how it was given.
    fn written(&self, text: &str) -> Value {
        text.parse::<i64>().map_or(text.into(), Value::from)
    }

    /// The number inside a variant, which is a setting of its own.
    fn parameter(&self) -> Option<(&'static str, f64)> {
        None
    }
}

macro_rules! words {
    ($($type:ty: $parse:expr, $word:expr $(, { $($more:tt)+ })?;)+) => {$(
        impl Word for $type {
            fn parse(text: &str) -> Parsed<Self> { ($parse as fn(&str) -> _)(text) }
            fn word(&self) -> Option<OsString> { ($word as fn(&Self) -> Option<_>)(self).map(Into::into) }
            $($($more)+)?
        }
    )+};
}

words! {
    usize: |text| text.parse().or(Err("expected a whole number")), |n| Some(n.to_string());
    u64: |text| text.parse().or(Err("expected a whole number")), |n| Some(n.to_string());
    f64: |text| text.parse().or(Err("expected a number")), |n| Some(n.to_string()), {
        fn written(&self, _: &str) -> Value { Value::Float(*self) }
    };
    bool: |text| text.parse().or(Err("expected true or false")), |on| on.then_some("true"), {
        const FORMS: [Form; 2] = [Form::Switch; 2];
        fn written(&self, _: &str) -> Value { Value::Boolean(*self) }
    };
    String: |text| Ok(text.into()), |text| Some(text.clone()), {
        fn written(&self, _: &str) -> Value { self.as_str().into() }
    };
    PathBuf: |text| Ok(text.into()), |path| Some(path.clone()), {
        const FORMS: [Form; 2] = [Form::One, Form::Files];
        fn read(word: &OsStr, _: fn(&str) -> Parsed<Self>) -> Parsed<Self> {
            if word.is_empty() { Err("expected a path") } else { Ok(word.into()) }
        }
        fn written(&self, text: &str) -> Value { text.into() }
    };
    Split: split, |split| Some(match split {
        Split::Share(share) => format!("{share:?}"),
        Split::Count(count) => count.to_string(),
    });
    Targets: targets, |targets| match targets {
        Targets::Default => Some("default".into()),
        Targets::AllLinear => Some("all-linear".into()),
        Targets::Names(names) => Some(names.join(",")),
        Targets::Regex(regex) => Some(format!("regex:{regex}")),
    };
    RewardName: |text| Ok(RewardName(text.into())), |name| Some(name.0.clone()), { const FORMS: [Form; 2] = [Form::Pairs; 2]; };
    Blocks: blocks, |range| Some(format!("{}-{}", range.start(), range.end()));
    RankPattern: pattern, |(pattern, n)| Some(format!("{pattern}={n}")), { const FORMS: [Form; 2] = [Form::Pairs; 2]; };
    AlphaPattern: pattern, |(pattern, n)| Some(format!("{pattern}={n}")), { const FORMS: [Form; 2] = [Form::Pairs; 2]; };
}

/// Each value with its name, any other names, and its help.
macro_rules! choices {
    ($($type:ty { $($value:expr => $name:literal $(| $alias:literal)* $(: $help:literal)?),+ } $({ $($more:tt)+ })?)+) => {$(
        impl Word for $type {
            const CHOICES: &[(&[&str], &str)] = &[$((&[$name $(, $alias)*], concat!($($help)?))),+];
            fn parse(text: &str) -> Parsed<Self> {
                match &*text.to_lowercase() {
                    $($name $(| $alias)* => Ok($value),)+
                    _ => Err(concat!("expected one of:" $(, " ", $name)+)),
                }
            }
            fn word(&self) -> Option<OsString> {
                let is_it = |value: Self| value == *self || (self.parameter().is_some() && discriminant(&value) == discriminant(self));
                $(if is_it($value) { return Some($name.into()); })+
                Some(format!("{self:?}").into())
            }
            fn written(&self, _: &str) -> Value { self.word().unwrap_or_default().to_string_lossy().as_ref().into() }
            $($($more)+)?
        }
    )+};
}

choices! {
    Task {
        Task::CausalLm => "causal-lm": "Predict the next token",
        Task::Classify => "classify": "Give a text or a pair of texts a label, several, or a number",
        Task::Embed => "embed": "Give a text a vector",
        Task::Tag => "tag": "Give each word a tag",
        Task::Dpo => "dpo": "Prefer each chosen reply to the rejected one",
        Task::Kto => "kto": "Learn from replies that are marked good or bad",
        Task::Grpo => "grpo": "Learn from rewards for its own replies"
    }
    ProblemType {
        ProblemType::SingleLabel => "single-label" | "single_label_classification": "One label to a text",
        ProblemType::MultiLabel => "multi-label" | "multi_label_classification": "Any number of labels",
        ProblemType::Regression => "regression": "A number",
        ProblemType::Ranking => "ranking": "How well two texts match, learned from scores between 0 and 1"
    }
    Pooling {
        Pooling::Stock => "stock": "What transformers' class reads, such as the first token",
        Pooling::Sentence => "sentence": "The sentence embedding; the adapter loads in sentence-transformers"
    }
    DpoLoss {
        DpoLoss::Sigmoid => "sigmoid": "DPO's own, on summed log-probabilities",
        DpoLoss::Ipo => "ipo": "Aims at a fixed margin per token",
        DpoLoss::Robust => "robust": "Sigmoid, with TRL's unbiased label smoothing"
    }
    Method {
        None => "none", Some(Quantization::Int8) => "int8", Some(Quantization::Nf4) => "nf4", Some(Quantization::Fp4) => "fp4"
    }
    DType { DType::F32 => "f32" | "float32", DType::BF16 => "bf16" | "bfloat16" }
    Bias { Bias::None => "none", Bias::All => "all", Bias::LoraOnly => "lora-only" | "lora_only" }
    EmbeddingPolicy {
        EmbeddingPolicy::Auto => "auto": "Only what the base model cannot give back",
        EmbeddingPolicy::Targeted => "targeted": "Also where PEFT would: when they are targeted, or resized",
        EmbeddingPolicy::Always => "always": "Both, whole",
        EmbeddingPolicy::Never => "never": "None of their values; an error if any are trained"
    }
    Schedule {
        Schedule::Linear => "linear", Schedule::Cosine => "cosine", Schedule::Constant => "constant",
        Schedule::Polynomial(1.0) => "polynomial"
    } {
        fn parameter(&self) -> Option<(&'static str, f64)> {
            if let Self::Polynomial(power) = *self { Some(("power", power)) } else { None }
        }
    }
    Init {
        Init::Default => "default": "A uniform, B zero",
        Init::Gaussian => "gaussian": "A normal, B zero",
        Init::Pissa => "pissa": "Each weight's largest singular components",
        Init::PissaRandomized(4) => "pissa-randomized": "Nearly those, sooner",
        Init::Olora => "olora": "From each weight's QR decomposition",
        Init::Loftq => "loftq": "Makes up for the error of `.quantize(..)`",
        Init::CordaIpm => "corda-ipm" | "corda": "The components that matter most on the calibration data",
        Init::CordaKpm => "corda-kpm": "The components that matter least on the calibration data"
    } {
        fn parameter(&self) -> Option<(&'static str, f64)> {
            if let Self::PissaRandomized(rounds) = *self { Some(("pissa_iterations", rounds as f64)) } else { None }
        }
    }
}

pub(super) fn name(text: &str) -> Parsed<String> {
    Some(text.trim().to_owned()).filter(|name| !name.is_empty()).ok_or("a name is empty")
}

pub(super) fn count(text: &str) -> Parsed<usize> {
    text.parse().ok().filter(|&count| count > 0).ok_or("expected a whole number of at least 1")
}

pub(super) fn rounds(text: &str) -> Parsed<usize> {
    text.parse::<u8>().map(usize::from).or(Err("expected a whole number up to 255"))
}

pub(super) fn warmup(text: &str) -> Parsed<usize> {
    text.parse().or(Err("expected a whole number of steps, not a share of the run"))
}

pub(super) fn tokens(text: &str) -> Parsed<usize> {
    let all = (text == "all").then_some(usize::MAX);
    all.or(text.parse().ok()).ok_or("expected a number of tokens, or `all`")
}

pub(super) fn gibibytes(text: &str) -> Parsed<f64> {
    let size = text.parse().ok().filter(|&size: &f64| size > 0.0);
    size.ok_or("expected a number of GiB above 0, such as 7.5")
}

pub(super) fn device(text: &str) -> Parsed<String> {
    let index = text.strip_prefix("cuda:").and_then(|index| index.parse::<usize>().ok());
    let is_known = index.is_some() || ["auto", "cpu", "cuda", "metal"].contains(&text);
    is_known.then(|| text.into()).ok_or("expected auto, cpu, cuda, cuda:N or metal")
}

fn split(text: &str) -> Parsed<Split> {
    match (text.parse(), text.parse::<f64>()) {
        (Ok(count), _) => Ok(Split::Count(count)),
        (_, Ok(share)) if share > 0.0 && share < 1.0 => Ok(Split::Share(share)),
        _ => Err("expected a share such as 0.1, or a number of examples"),
    }
}

fn targets(text: &str) -> Parsed<Targets> {
    let is_all = |text: &str| text.trim().replace('_', "-").eq_ignore_ascii_case("all-linear");
    match text.strip_prefix("regex:") {
        Some(regex) => Ok(Targets::Regex(regex.into())),
        None if text == "default" => Ok(Targets::Default),
        None if is_all(text) => Ok(Targets::AllLinear),
        None if text.split(',').any(is_all) => {
            Err("all-linear must stand alone; name each layer, or use `regex:`")
        }
        None if text.contains(['*', '|', '\\', '(', '[']) => {
            Err("put `regex:` before a regular expression")
        }
        None => Ok(Targets::names(text.split(',').map(str::trim).filter(|name| !name.is_empty()))),
    }
}

fn blocks(text: &str) -> Parsed<Blocks> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match [first, last].map(|index| index.trim().parse::<u16>()) {
        [Ok(first), Ok(last)] if first <= last => Ok(first.into()..=last.into()),
        _ => Err("expected an index or a rising range, such as 4 or 4-7"),
    }
}

fn pattern<T: FromStr>(text: &str) -> Parsed<(String, T)> {
    let pair = text.rsplit_once('=');
    let pair = pair.and_then(|(pattern, value)| Some((pattern.into(), value.trim().parse().ok()?)));
    pair.ok_or("expected a pattern and a number, such as q_proj=16")
}
