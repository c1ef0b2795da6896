//! The rewards that have names.

use std::str::FromStr;

use fancy_regex::Regex;

use super::function::Reward;
use crate::data::Problem;
use crate::error::{Error, Result, error};
use crate::score::{json, number};

fn answer(problem: &Problem) -> Result<&str> {
    problem.answer().map(str::trim).ok_or_else(|| {
        error!(
            Data,
            "the reward needs the right answer, but the row has no `answer`; name its column (`.completion_column(..)`)"
        )
    })
}

fn result(problem: &Problem) -> Result<String> {
    let number = number::last_whole(answer(problem)?);
    number.ok_or_else(|| {
        error!(
            Data,
            "the reward needs a plain number at the end of the row's answer, but that has none"
        )
    })
}

impl Reward {
    /// 1 if the completion is the row's [answer](Problem::answer), apart from space at the ends.
    pub fn exact_match() -> Self {
        let mut reward = Self::fallible("exact_match", |it| {
            Ok(f64::from(it.text.trim() == answer(it.problem)?))
        });
        reward.check = |problem| answer(problem).map(drop);
        reward
    }

    /// 1 if the last number in the completion equals the last in the row's [answer](Problem::answer).
    pub fn final_number() -> Self {
        let mut reward = Self::fallible("final_number", |it| {
            Ok(f64::from(number::last_whole(it.text) == Some(result(it.problem)?)))
        });
        reward.check = |problem| result(problem).map(drop);
        reward
    }

    /// 1 if the pattern matches anywhere in the completion, without the space at its ends.
    pub fn regex(pattern: &str) -> Result<Self> {
        let regex = Regex::new(pattern).map_err(|cause| {
            error!(Config, "the reward's pattern `{pattern}` is invalid: {cause}")
        })?;
        let mut reward = Self::fallible("regex", move |it| {
            regex.is_match(it.text.trim()).map(f64::from).map_err(|cause| error!(Reward, "{cause}"))
        });
        reward.definition += &format!(":{pattern}");
        Ok(reward)
    }

    /// 1 if the whole completion is a JSON object or array.
    pub fn valid_json() -> Self {
        Self::new("valid_json", |it| f64::from(json::parse(it.text).is_some()))
    }

    /// 1 for so many tokens, and less the further off: the ratio of the two lengths, each with its
    /// end. With 0, shorter is always better.
    pub fn length(tokens: usize) -> Self {
        let mut reward = Self::new("length", move |it| {
            (it.tokens.min(tokens) as f64 + 1.0) / (it.tokens.max(tokens) as f64 + 1.0)
        });
        reward.definition += &format!(":{tokens}");
        reward
    }
}

/// `exact-match`, `final-number`, `regex:PATTERN`, `valid-json`, or `length:TOKENS`.
impl FromStr for Reward {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, value) =
            text.split_once(':').map_or((text, None), |(name, it)| (name, Some(it)));
        let unknown = || {
            let known = "exact-match, final-number, regex:PATTERN, valid-json or length:TOKENS";
            error!(Config, "there is no reward `{text}`; give {known}")
        };
        match (&*name.trim().to_lowercase().replace('_', "-"), value) {
            ("exact-match" | "exact", None) => Ok(Self::exact_match()),
            ("final-number" | "number", None) => Ok(Self::final_number()),
            ("regex", Some(pattern)) if !pattern.is_empty() => Self::regex(pattern),
            ("valid-json" | "json", None) => Ok(Self::valid_json()),
            ("length", tokens) => {
                tokens.unwrap_or("0").parse().map(Self::length).or(Err(unknown()))
            }
            _ => Err(unknown()),
        }
    }
}
