//! What an adapter does to one matrix.

use std::sync::Arc;

use candle_core::{Tensor, TensorId, Var};
use serde::{Deserialize, Serialize};

use crate::checkpoint::{Modules, TokenizerFiles};
use crate::data::{Columns, Labels};
use crate::engine::kernels::Matrix;
use crate::ops::{Factors, Pass};
use crate::prompt::PromptFormat;

/// The settings of a whole adapter. A layer's own rank and alpha may differ.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Settings {
    pub rank: usize,
    pub alpha: f64,
    pub dropout: f64,
    pub rslora: bool,
    pub dora: bool,
    pub origin: Origin,
}

impl Settings {
    pub fn scale(&self, alpha: f64, rank: usize) -> f64 {
        alpha / if self.rslora { (rank as f64).sqrt() } else { rank as f64 }
    }
}

/// What an adapter's start still means for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Origin {
    #[default]
    Plain,
    /// The factors of its linear layers began as a part of their weights, and are kept as `initial`.
    Decomposition,
    /// It makes up for the errors of one quantization.
    Quantization,
}

/// How a whole adapter is spoken to, and what the rows of its embedding and head stand for.
#[derive(Clone, Debug, Default)]
pub(crate) struct Vocabulary {
    pub tokenizer: Option<TokenizerFiles>,
    pub labels: Option<Labels>,
    pub prompt_format: Option<PromptFormat>,
    /// How a body without a head makes embeddings.
    pub modules: Option<Arc<Modules>>,
    /// Those of the data that a loaded adapter was trained on.
    pub columns: Columns,
}

/// One matrix's part of an adapter. It applies in the order of its fields.
#[derive(Clone)]
pub(crate) struct Adapter {
    /// A frozen matrix in place of the base. It may have another number of rows.
    pub replacement: Option<Arc<Matrix>>,
    pub trained: Option<Trained>,
    pub lora: Option<Lora>,
    pub vocabulary: Arc<Vocabulary>,
    pub enabled: bool,
    /// All of the above in one matrix. The base stays beside it, so unmerging is exact.
    pub merged: Option<Arc<Matrix>>,
}

/// Values of the matrix itself that are trained. Tied layers share them.
#[derive(Clone)]
pub(crate) struct Trained {
    /// In the shape that the checkpoint has, or one row per index.
    pub values: Var,
    /// The rows that are replaced or added, unless `values` is the whole matrix.
    pub indices: Option<Arc<[u32]>>,
}

/// A low-rank update.
#[derive(Clone)]
pub(crate) struct Lora {
    /// The layer's path, which keys its dropout.
    pub path: String,
    pub settings: Settings,
    pub alpha: f64,
    /// What the update is multiplied by, beyond alpha's scale.
    pub strength: f64,
    /// `[rank, in]`
    pub a: Var,
    /// `[out, rank]`
    pub b: Var,
    /// `[A₀, B₀]`. Their update is taken off again, in place of rewriting the base.
    pub initial: Option<[Tensor; 2]>,
    /// DoRA's length for each output.
    pub magnitude: Option<Var>,
}

impl Adapter {
    /// One that is on, and changes nothing yet.
    pub fn new(vocabulary: &Arc<Vocabulary>) -> Self {
        let vocabulary = vocabulary.clone();
        Self {
            replacement: None,
            trained: None,
            lora: None,
            vocabulary,
            enabled: true,
            merged: None,
        }
    }

    /// Tied layers stay one matrix under adapters that agree in this.
    pub fn sources(&self) -> (Option<*const Matrix>, [Option<TensorId>; 2]) {
        let trained = self.trained.as_ref().map(|trained| trained.values.id());
        let factors = self.lora.as_ref().map(|lora| lora.a.id());
        (self.replacement.as_ref().map(Arc::as_ptr), [trained, factors])
    }

    /// A copy of the part for one of `count` experts.
    pub fn of_expert(&self, index: usize, count: usize) -> candle_core::Result<Self> {
        let own = |all: &Var| {
            let len = all.dim(0)? / count;
            Var::from_tensor(&all.as_detached_tensor().narrow(0, index * len, len)?)
        };
        let mut adapter = self.clone();
        if let Some(lora) = &mut adapter.lora {
            (lora.a, lora.b) = (own(&lora.a)?, own(&lora.b)?);
        }
        Ok(adapter)
    }

    /// Whether its parts are used as they are, in a forward pass.
    pub fn is_live(&self) -> bool {
        self.enabled && self.merged.is_none()
    }
}

impl Lora {
    pub fn rank(&self) -> usize {
        self.b.dims()[1]
    }

    /// As `pass` uses them, without dropout or DoRA.
    pub(super) fn factors(&self, pass: &Pass) -> Factors {
        let (a, b, initial) = (pass.tensor(&self.a), pass.tensor(&self.b), self.initial.clone());
        Factors { a, b, scale: self.scale(), dropout: None, initial, magnitude: None }
    }

    pub(super) fn scale(&self) -> f32 {
        (self.strength * self.settings.scale(self.alpha, self.rank())) as f32
    }
}
