//! The settings of a fresh adapter.

use std::fmt;
use std::sync::Arc;

use crate::Tokenizer;
use crate::error::{Result, ensure};
use crate::nn::{Origin, Settings};

/// A choice of layers.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Targets {
    /// PEFT's choice for the architecture: `c_attn` for GPT-2, and elsewhere the projections of
    /// queries and values.
    Default,
    /// Every linear layer, experts too, except routers and the model's [head](crate::nn::ModelInfo::head).
    AllLinear,
    /// Layers whose path is one of these, or ends in a dot and one of these.
    Names(Vec<String>),
    /// Layers whose whole path matches this regular expression.
    Regex(String),
}

impl Targets {
    /// [`Names`](Self::Names), from any strings.
    pub fn names(names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::Names(names.into_iter().map(Into::into).collect())
    }
}

/// How the factors start. With all but [`Loftq`](Self::Loftq) the model starts unchanged. On an
/// embedding, as in PEFT, A is always zero and B standard normal.
///
/// PiSSA, OLoRA and CorDA start at a part of each weight. They keep a copy of these initial factors
/// and subtract it, so the base stays as it is, and the adapter is saved at twice its rank. Under
/// these and LoftQ, experts get the default start.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// A is uniform in `±1/√inputs`, and B is zero.
    #[default]
    Default,
    /// A is normal with a deviation of `1/rank`, and B is zero.
    Gaussian,
    /// The weight's largest singular components (Meng et al. 2024).
    Pissa,
    /// Nearly those, from so many rounds of a seeded, randomized method. Four are usual.
    PissaRandomized(usize),
    /// The first components of the weight's QR decomposition (Büyükakyüz 2024).
    Olora,
    /// The largest components of the error that quantizing made (Li et al. 2023), so the model
    /// starts nearer to the dense one. It must have been quantized while it was loaded.
    Loftq,
    /// The components that matter most on some data: CorDA's instruction-previewed mode. It takes
    /// [`corda::inject`](crate::corda::inject).
    CordaIpm,
    /// The components that matter least on it: CorDA's knowledge-preserved mode.
    CordaKpm,
}

impl Init {
    pub(crate) fn needs_data(&self) -> bool {
        matches!(self, Self::CordaIpm | Self::CordaKpm)
    }

    fn origin(&self) -> Origin {
        match self {
            Self::Default | Self::Gaussian => Origin::Plain,
            Self::Loftq => Origin::Quantization,
            _ => Origin::Decomposition,
        }
    }
}

/// Which biases are trained.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Bias {
    /// Only those of layers that are trained fully.
    #[default]
    None,
    /// All, those of norms too.
    All,
    /// Those of the layers that get factors.
    LoraOnly,
}

/// What [`LoraConfig::per_parameter`] does with a tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Choice {
    /// It stays as it is, and has no optimizer state.
    Frozen,
    /// All its values are trained, and saved in the adapter.
    Full,
    /// It gets factors of this rank. It must be a matrix.
    Rank(usize),
}

type Choose = dyn Fn(&str, &[usize]) -> Choice + Send + Sync;

#[derive(Clone)]
pub(crate) struct Chooser(pub Arc<Choose>);

impl fmt::Debug for Chooser {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a closure")
    }
}

/// Which layers get an adapter, and of what size. A layer's output gains
/// `alpha / rank · B·A·dropout(x)`.
///
/// A classifier's head, and any layer that the checkpoint lacks, is always trained fully.
#[derive(Clone, Debug)]
#[must_use]
pub struct LoraConfig {
    pub(crate) settings: Settings,
    pub(crate) targets: Targets,
    /// PEFT's `target_parameters`, in a config from its file. The targets then take no experts.
    pub(crate) parameters: Option<Vec<String>>,
    pub(crate) exclude: Option<Targets>,
    pub(crate) layers: Option<Vec<usize>>,
    /// The names that a block's index may follow in a path; any name if empty.
    pub(crate) layer_lists: Vec<String>,
    pub(crate) rank_patterns: Vec<(String, usize)>,
    pub(crate) alpha_patterns: Vec<(String, f64)>,
    pub(crate) full: Vec<String>,
    pub(crate) bias: Bias,
    pub(crate) vectors: bool,
    pub(crate) chooser: Option<Chooser>,
    pub(crate) tokenizer: Option<Arc<Tokenizer>>,
    pub(crate) init: Init,
    pub(crate) seed: u64,
}

impl LoraConfig {
    /// An adapter of this rank on the [default targets](Targets::Default), with an alpha of twice
    /// the rank and no dropout.
    pub fn new(rank: usize) -> Self {
        Self {
            settings: Settings { rank, alpha: 2.0 * rank as f64, ..Settings::default() },
            targets: Targets::Default,
            parameters: None,
            exclude: None,
            layers: None,
            layer_lists: Vec::new(),
            rank_patterns: Vec::new(),
            alpha_patterns: Vec::new(),
            full: Vec::new(),
            bias: Bias::None,
            vectors: false,
            chooser: None,
            tokenizer: None,
            init: Init::Default,
            seed: 0,
        }
    }

    /// The numerator of the update's scale.
    pub fn alpha(mut self, alpha: f64) -> Self {
        self.settings.alpha = alpha;
        self
    }

    /// The probability of dropping each of the adapter's inputs in training. Embeddings have none.
    pub fn dropout(mut self, probability: f64) -> Self {
        self.settings.dropout = probability;
        self
    }

    /// Scales by `alpha / √rank` instead (rank-stabilized LoRA).
    pub fn rslora(mut self, rslora: bool) -> Self {
        self.settings.rslora = rslora;
        self
    }

    /// Also trains the length of each output's weights, apart from their direction (DoRA).
    pub fn dora(mut self, dora: bool) -> Self {
        self.settings.dora = dora;
        self
    }

    /// The layers to adapt.
    pub fn targets(self, targets: Targets) -> Self {
        Self { targets, ..self }
    }

    /// Layers to leave out although they are targets. A later call replaces them.
    pub fn exclude(self, layers: Targets) -> Self {
        Self { exclude: Some(layers), ..self }
    }

    /// Adapts only the blocks with these indices, counted from 0. A target that is given by its
    /// whole path, such as `lm_head`, is adapted regardless. A later call replaces them.
    pub fn layers(self, indices: impl IntoIterator<Item = usize>) -> Self {
        Self { layers: Some(indices.into_iter().collect()), ..self }
    }

    /// Another rank for the targets that `pattern` matches: a regular expression that covers the
    /// whole path, or its end after a dot. The first pattern that matches wins. Alpha is unchanged.
    pub fn rank_pattern(mut self, pattern: impl Into<String>, rank: usize) -> Self {
        self.rank_patterns.push((pattern.into(), rank));
        self
    }

    /// Another alpha for the targets that `pattern` matches, as in [`rank_pattern`](Self::rank_pattern).
    pub fn alpha_pattern(mut self, pattern: impl Into<String>, alpha: f64) -> Self {
        self.alpha_patterns.push((pattern.into(), alpha));
        self
    }

    /// Trains all values of these layers or blocks, which then get no factors: PEFT's
    /// `modules_to_save`. A name matches any run of whole parts of a path. Tied layers stay tied,
    /// so naming one takes both. A later call adds to them.
    pub fn train_fully(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.full.extend(names.into_iter().map(Into::into));
        self
    }

    /// Which biases to train.
    pub fn bias(self, bias: Bias) -> Self {
        Self { bias, ..self }
    }

    /// Trains all norms and biases.
    pub fn train_vectors(self, on: bool) -> Self {
        Self { vectors: on, ..self }
    }

    /// Decides for each tensor by its name and shape in the checkpoint, in place of the other
    /// ways to choose layers and ranks. If one of two tied tensors is [`Full`](Choice::Full), both
    /// are. Alpha is the config's at any rank.
    ///
    /// ```
    /// use candle_tune::lora::{Choice, LoraConfig};
    ///
    /// let config = LoraConfig::new(32).per_parameter(|name, shape| match shape {
    ///     [_] => Choice::Full,
    ///     _ if name.contains("embed") || name == "lm_head.weight" => Choice::Frozen,
    ///     _ => Choice::Rank(32),
    /// });
    /// ```
    pub fn per_parameter(
        mut self,
        choose: impl Fn(&str, &[usize]) -> Choice + Send + Sync + 'static,
    ) -> Self {
        self.chooser = Some(Chooser(Arc::new(choose)));
        self
    }

    /// Gives the model's first embedding and its head a row for each token that was
    /// [added](Tokenizer::add_tokens) to `tokenizer`, and saves the tokenizer with the adapter.
    /// The rows start near the mean of the others. They are trained alone, unless their matrix is
    /// [trained fully](Self::train_fully).
    pub fn added_tokens(self, tokenizer: &Tokenizer) -> Self {
        Self { tokenizer: Some(Arc::new(tokenizer.clone())), ..self }
    }

    /// How the factors start.
    pub fn init(mut self, init: Init) -> Self {
        self.settings.origin = init.origin();
        self.init = init;
        self
    }

    /// Seeds the start, by default with 0. A layer's start depends only on this and its path.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Checks now what needs no model, as before loading a large one. Injecting checks it in any case.
    pub fn validate(&self) -> Result<()> {
        let Settings { rank, alpha, dropout, .. } = self.settings;
        self.rank_patterns.iter().map(|(_, rank)| *rank).chain([rank]).try_for_each(check_rank)?;
        let chooses = self.targets != Targets::Default
            || self.exclude.is_some()
            || self.layers.is_some()
            || !(self.rank_patterns.is_empty() && self.full.is_empty())
            || self.bias != Bias::None
            || self.vectors;
        ensure!(
            self.chooser.is_none() || !chooses,
            Config,
            "`per_parameter` decides for every tensor, so it cannot be combined with another choice of layers, ranks or biases"
        );
        for alpha in self.alpha_patterns.iter().map(|(_, alpha)| *alpha).chain([alpha]) {
            ensure!(
                alpha > 0.0 && (alpha as f32).is_finite(),
                Config,
                "alpha must be a positive number, not {alpha}"
            );
        }
        ensure!(
            (0.0..1.0).contains(&dropout),
            Config,
            "the adapter's dropout must be at least 0 and below 1, not {dropout}"
        );
        Ok(())
    }
}

pub(super) fn check_rank(rank: usize) -> Result<()> {
    /// Far above any use, and low enough that a slip of the finger does not exhaust memory.
    const MAX_RANK: usize = 1 << 14;
    ensure!(
        (1..=MAX_RANK).contains(&rank),
        Config,
        "the rank must be from 1 to {MAX_RANK}, not {rank}"
    );
    Ok(())
}
