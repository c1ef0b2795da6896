//! The modules as values.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::engine::kernels::Matrix;
use crate::engine::kernels::activation::Function;

pub(super) const LIST: &str = "modules.json";
pub(super) const BODY: &str = "sentence_bert_config.json";
pub(super) const MODEL: &str = "config_sentence_transformers.json";
/// The folder of the last module, if that is the head of one of our classifiers.
pub(super) const HEAD: &str = "classifier";
pub(super) const MOST_DENSE: usize = 3;

/// Each with its name, and with the older key that switches it on.
pub(super) const MODES: [(PoolingMode, &str, &str); 6] = [
    (PoolingMode::Cls, "cls", "pooling_mode_cls_token"),
    (PoolingMode::Max, "max", "pooling_mode_max_tokens"),
    (PoolingMode::Mean, "mean", "pooling_mode_mean_tokens"),
    (PoolingMode::MeanSqrtLen, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (PoolingMode::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"),
    (PoolingMode::LastToken, "lasttoken", "pooling_mode_lasttoken"),
];

pub(crate) const IDENTITY: &str = "torch.nn.modules.linear.Identity";
pub(super) const SIGMOID: &str = "torch.nn.modules.activation.Sigmoid";
pub(super) const ACTIVATIONS: [(Function, &str); 6] = [
    (Function::Identity, IDENTITY),
    (Function::Tanh, "torch.nn.modules.activation.Tanh"),
    (Function::Relu, "torch.nn.modules.activation.ReLU"),
    (Function::Gelu, "torch.nn.modules.activation.GELU"),
    (Function::Silu, "torch.nn.modules.activation.SiLU"),
    (Function::Sigmoid, SIGMOID),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PoolingMode {
    Cls,
    Max,
    Mean,
    MeanSqrtLen,
    /// Each token weighs as much as its position.
    WeightedMean,
    LastToken,
}

/// A frozen layer on the pooled vector.
pub(crate) struct Dense {
    pub weight: Arc<Matrix>,
    pub bias: Option<Vec<f32>>,
    pub activation: Function,
}

#[derive(Clone, Debug)]
pub(crate) enum AfterPooling {
    Dense(Arc<Dense>),
    Normalize,
}

#[derive(Clone, Debug)]
pub(crate) struct Modules {
    pub max_length: Option<usize>,
    pub lowercases: bool,
    pub prompts: BTreeMap<String, String>,
    /// The name of the prompt that a text gets unless it is given another.
    pub default_prompt: Option<String>,
    /// That of the hidden states.
    pub width: usize,
    /// Their results lie side by side.
    pub pooling: Vec<PoolingMode>,
    pub pools_prompt: bool,
    pub stages: Vec<AfterPooling>,
    pub truncate_dim: Option<usize>,
    /// A classifier's last layer.
    pub head: Option<Arc<Dense>>,
}

impl Modules {
    pub fn pooling_by(mode: PoolingMode, width: usize) -> Self {
        Self {
            max_length: None,
            lowercases: false,
            prompts: BTreeMap::new(),
            default_prompt: None,
            width,
            pooling: vec![mode],
            pools_prompt: true,
            stages: Vec::new(),
            truncate_dim: None,
            head: None,
        }
    }

    /// The same pooling and stages, for texts that are taken as they are.
    pub fn for_classifier(&self, max_length: usize) -> Self {
        let Self { pooling, stages, .. } = self.clone();
        let plain = Self::pooling_by(pooling[0], self.width);
        Self { max_length: Some(max_length), pooling, stages, ..plain }
    }

    pub(super) fn dense(&self) -> impl Iterator<Item = &Dense> {
        self.stages
            .iter()
            .filter_map(|it| if let AfterPooling::Dense(it) = it { Some(&**it) } else { None })
    }

    /// The size of a whole embedding.
    pub fn dimension(&self) -> usize {
        self.dense().last().map_or(self.width * self.pooling.len(), |last| last.weight.rows())
    }

    pub fn normalizes(&self) -> bool {
        matches!(self.stages.last(), Some(AfterPooling::Normalize))
    }

    pub(super) fn mode_names(&self) -> Vec<&'static str> {
        let name = |own: &PoolingMode| MODES.iter().find(|mode| mode.0 == *own).map(|mode| mode.1);
        self.pooling.iter().filter_map(name).collect()
    }

    /// What a user would ask of them, by name.
    pub fn facts(&self) -> Vec<(&'static str, String)> {
        let normalized = if self.normalizes() { ", normalized" } else { "" };
        let (modes, size) = (self.mode_names().join(" and "), self.dimension());
        let mut facts = vec![("pooling", format!("{modes}, {size} values{normalized}"))];
        facts.extend(self.max_length.map(|tokens| ("max length", tokens.to_string())));
        let prompts = self.prompts.iter().filter(|(_, text)| !text.is_empty());
        facts.extend(prompts.map(|(name, text)| ("prompt", format!("{name} = {text:?}"))));
        facts
    }
}

impl fmt::Debug for Dense {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} -> {}", self.weight.cols(), self.weight.rows())
    }
}
