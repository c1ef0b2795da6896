//! What an adapter's file holds, and why.

use std::collections::BTreeMap;
use std::fmt;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use crate::nn::Origin;
use crate::wording::{grouped, size_text, some_of};

/// Why a tensor is in an adapter. It prints as a phrase, and serializes as a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// It is a factor, A or B.
    Factors,
    /// It holds DoRA's magnitudes.
    Magnitudes,
    /// All its values are trained.
    Trained,
    /// The base checkpoint lacks its layer.
    NotInBase,
    /// It holds the rows of new or trained tokens.
    TokenRows,
    /// It is a whole matrix that differs from the base model's.
    Changed,
    /// The [policy](super::EmbeddingPolicy) asked for it, although the adapter would load without it.
    Policy,
    /// PEFT stored this whole matrix, and does not say whether it differs from the base model's.
    Unchecked,
    /// PEFT stored it beside a trained module, and does not use it.
    Duplicate,
    /// It belongs to a method that this crate lacks.
    Other,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Factors => "LoRA factors",
            Self::Magnitudes => "DoRA's magnitudes",
            Self::Trained => "trained fully",
            Self::NotInBase => "not in the base checkpoint, so newly initialized and trained",
            Self::TokenRows => "rows of new or trained tokens",
            Self::Changed => "whole matrices that differ from the base model's",
            Self::Policy => "copies that only the embedding-saving policy asks for",
            Self::Unchecked => "whole base matrices, which PEFT stores when they are targeted or resized; needless unless they changed",
            Self::Duplicate => "copies that PEFT stores beside a trained module, and does not use",
            Self::Other => "not part of plain LoRA",
        })
    }
}

/// One tensor of a [`Report`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct StoredTensor {
    /// Its name, without PEFT's `base_model.model.` in front.
    pub name: String,
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its type as safetensors names it, such as `F32`.
    pub dtype: String,
    /// Its size.
    pub bytes: usize,
    /// Why it is stored.
    pub reason: Reason,
}

impl StoredTensor {
    pub(super) fn new(name: &str, shape: &[usize], dtype: Dtype, reason: Reason) -> Self {
        let bytes = values_in(shape) * dtype.bitsize() / 8;
        Self { name: name.into(), shape: shape.into(), dtype: dtype.to_string(), bytes, reason }
    }
}

fn values_in(shape: &[usize]) -> usize {
    if shape.contains(&0) { 0 } else { shape.iter().product() }
}

/// The tensors of an adapter. It prints as a table by reason, and with `{:#}` tensor by tensor too.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// By name.
    pub tensors: Vec<StoredTensor>,
    /// The size of the weights' file, its header included. A [`forecast`](super::forecast) has none.
    pub file_bytes: Option<u64>,
    origin: Origin,
}

impl Report {
    pub(super) fn new(
        mut tensors: Vec<StoredTensor>,
        file_bytes: Option<u64>,
        origin: Origin,
    ) -> Self {
        tensors.sort_by(|a, b| a.name.cmp(&b.name));
        Self { tensors, file_bytes, origin }
    }

    /// The number of values in all tensors.
    pub fn values(&self) -> usize {
        self.tensors.iter().map(|tensor| values_in(&tensor.shape)).sum()
    }

    /// The size of all tensors.
    pub fn bytes(&self) -> usize {
        self.tensors.iter().map(|tensor| tensor.bytes).sum()
    }

    /// The embeddings and heads that have factors, and whose own matrix is not stored.
    fn left_out(&self) -> Vec<&str> {
        let names = || self.tensors.iter().map(|tensor| tensor.name.as_str());
        let adapted = names().filter_map(|name| {
            name.strip_suffix(".lora_embedding_A")
                .or(name.strip_suffix(".lora_A.weight").filter(|path| *path == "lm_head"))
        });
        let is_stored = |path: &str| {
            let name = format!("{path}.base_layer.weight");
            self.tensors.binary_search_by(|tensor| tensor.name.cmp(&name)).is_ok()
        };
        // A tied layer may hold the matrix for both.
        let is_settled = self.tensors.iter().any(|tensor| tensor.reason == Reason::Changed);
        adapted.filter(|path| !is_settled && !is_stored(path)).collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for tensor in &self.tensors {
            groups.entry(tensor.reason).or_default().push(tensor.clone());
        }
        write!(f, "{:>10}  {:>13}  {:>7}  reason", "size", "values", "tensors")?;
        let row = |f: &mut fmt::Formatter<'_>, part: &Report| {
            let (size, values) = (size_text(part.bytes()), grouped(part.values()));
            write!(f, "\n{size:>10}  {values:>13}  {:>7}  ", part.tensors.len())
        };
        for (reason, tensors) in groups {
            let part = Report { tensors, ..*self };
            row(f, &part)?;
            write!(f, "{reason}")?;
            if f.alternate() {
                for StoredTensor { name, shape, dtype, bytes, .. } in &part.tensors {
                    let (size, name) = (size_text(*bytes), name.escape_debug());
                    write!(f, "\n{size:>10}  {:24}  {name} {shape:?} {dtype}", "")?;
                }
            } else if reason > Reason::Magnitudes {
                let line = format!("\n{:38}", "");
                let names = part.tensors.iter().map(|tensor| tensor.name.escape_debug());
                write!(f, "{line}{}", some_of(names, &line))?;
            }
        }
        row(f, self)?;
        write!(f, "in all")?;
        if let Some(bytes) = self.file_bytes {
            write!(f, ", in a file of {} bytes", grouped(bytes as usize))?;
        }
        f.write_str(match self.origin {
            Origin::Plain => "",
            Origin::Decomposition => {
                "\nthe rank is doubled: half of the linear layers' factors take back their start"
            }
            Origin::Quantization => {
                "\nthe factors began as LoftQ, and belong to the quantized base"
            }
        })?;
        match &self.left_out()[..] {
            [] => Ok(()),
            paths => write!(
                f,
                "\nnot stored, as the base model gives them back: the matrices of {}",
                some_of(paths.iter().map(|path| path.escape_debug()), ", ")
            ),
        }
    }
}
