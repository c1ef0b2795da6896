//! What a classifier's outputs mean, and the loss that follows from that.

use serde::{Deserialize, Serialize};

use crate::engine::kernels::vector;
use crate::error::Result;
use crate::json::Json;

/// What a [`Classifier`](crate::Classifier) gives a text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ProblemType {
    /// One of its labels, learned by the cross-entropy.
    #[default]
    SingleLabel,
    /// Any number of its labels, each learned by a binary cross-entropy.
    MultiLabel,
    /// A number, learned by the squared error.
    Regression,
    /// How well two texts match, as a reranker says it. It learns scores from 0 to 1 by the binary
    /// cross-entropy.
    Ranking,
}

/// What a text's outputs should be.
#[derive(Clone, Debug)]
pub(crate) enum Target {
    Class(usize),
    /// One for each output.
    Values(Vec<f32>),
}

impl Target {
    /// The labels that the text has.
    pub fn classes(&self) -> impl Iterator<Item = usize> {
        let (one, values) = match self {
            Self::Class(class) => (Some(*class), &[][..]),
            Self::Values(values) => (None, &values[..]),
        };
        one.into_iter().chain((0..values.len()).filter(|&at| values[at] >= 0.5))
    }

    /// That of one output.
    pub fn value(&self, output: usize) -> f32 {
        match self {
            Self::Class(class) => f32::from(*class == output),
            Self::Values(values) => values[output],
        }
    }
}

impl ProblemType {
    /// Whether the data has numbers in place of labels.
    pub fn is_numeric(self) -> bool {
        matches!(self, Self::Regression | Self::Ranking)
    }

    /// That of a checkpoint's head with so many `outputs`.
    pub(crate) fn in_config(config: &Json, outputs: usize) -> Result<Self> {
        Ok(match config.get::<String>("problem_type")?.as_deref() {
            Some("regression") => Self::Regression,
            _ if outputs == 1 => Self::Ranking,
            Some("multi_label_classification") => Self::MultiLabel,
            Some("single_label_classification") | None => Self::SingleLabel,
            Some(other) => {
                return Err(config.error(format!("there is no `problem_type` `{other}`")));
            }
        })
    }

    /// The `problem_type` under which transformers has the same loss.
    pub(crate) fn in_transformers(self) -> &'static str {
        match self {
            Self::SingleLabel => "single_label_classification",
            Self::MultiLabel | Self::Ranking => "multi_label_classification",
            Self::Regression => "regression",
        }
    }

    /// Turns one text's logits into its scores.
    pub(crate) fn activate(self, logits: &mut [f32]) {
        match self {
            Self::SingleLabel => _ = vector::softmax(logits, 1.0),
            Self::Regression => {}
            _ => logits.iter_mut().for_each(|logit| *logit = (1.0 + (-*logit).exp()).recip()),
        }
    }

    /// One text's loss, summed over its outputs. Each logit is replaced by the loss's slope in it.
    /// There is a weight for each label, or none.
    pub(crate) fn loss(self, logits: &mut [f32], target: &Target, weights: &[f32]) -> f64 {
        let weight = |label: usize| weights.get(label).copied().unwrap_or(1.0);
        if let Target::Class(class) = *target {
            let own = logits[class];
            let (largest, total) = vector::softmax(logits, 1.0);
            logits[class] -= 1.0;
            vector::scale(logits, weight(class));
            return f64::from(weight(class)) * (f64::from(largest - own) + total.ln());
        }
        let softplus = |x: f64| x.max(0.0) + (-x.abs()).exp().ln_1p();
        let of_output = |(at, logit): (usize, &mut f32)| {
            let [x, wanted, weight] = [*logit, target.value(at), weight(at)].map(f64::from);
            let (loss, slope) = if self == Self::Regression {
                ((x - wanted).powi(2), 2.0 * (x - wanted))
            } else {
                let (yes, no, chance) = (weight * wanted, 1.0 - wanted, (-softplus(-x)).exp());
                (yes * softplus(-x) + no * softplus(x), no * chance - yes * (1.0 - chance))
            };
            *logit = slope as f32;
            loss
        };
        logits.iter_mut().enumerate().map(of_output).sum()
    }
}
