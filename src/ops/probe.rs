//! Looking into a pass over the base model.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::{Backward, Op, Operand, Projection, Value};
use crate::kernels::{Buffer, Matrix};

/// No adapter takes part in a pass with a probe.
pub(crate) trait Probe: Send + Sync {
    /// The matrix that a layer uses in place of its `base`.
    fn weight(&self, base: &Arc<Matrix>) -> Arc<Matrix> {
        base.clone()
    }

    /// Sees what linear layers are about to multiply by such `weights`.
    fn input(&self, weights: &[&Arc<Matrix>], x: &Buffer, rows: &Owners);

    /// Whether the rest of the pass may be left out, and its result be anything.
    fn is_done(&self) -> bool {
        false
    }
}

/// Whose rows a layer reads.
#[derive(Clone)]
pub(crate) enum Owners {
    /// Each row is an example.
    Rows,
    /// For each row, the example that it is a token of.
    Tokens(Arc<[u32]>),
    /// They belong to a table that all examples share.
    Table,
}

impl Owners {
    /// The rows of each example.
    pub fn examples(&self, rows: usize) -> Vec<Range<usize>> {
        let lengths = match self {
            Self::Tokens(owners) if owners.len() == rows => {
                owners.chunk_by(|a, b| a == b).map(<[_]>::len).collect()
            }
            Self::Table => vec![rows],
            _ => vec![1; rows],
        };
        let range = |end: &mut usize, len| Some(std::mem::replace(end, *end + len)..*end);
        lengths.into_iter().scan(0, range).collect()
    }
}

/// A probe in one place of a pass.
#[derive(Clone)]
pub(crate) struct Probing {
    pub probe: Arc<dyn Probe>,
    pub rows: Owners,
}

/// Shows the input of these layers to their probe.
pub(super) fn show(layers: &[Projection], x: &Buffer) {
    let Some(Probing { probe, rows }) = &layers[0].probe else { return };
    let weights = layers.iter().filter_map(|layer| match &layer.weight {
        Operand::Frozen(base) | Operand::Patched { base, .. } => Some(base),
        Operand::Whole { .. } => None,
    });
    probe.input(&weights.collect::<Vec<_>>(), x, rows);
}

/// Shows a layer's input to its probe, and passes that input on. It is for evaluation only.
pub(crate) struct Show(pub Projection);

impl Op for Show {
    fn portable(&self, x: &Tensor) -> Result<Tensor> {
        Ok(x.clone())
    }

    fn fused(self: Arc<Self>, x: Value, _: bool) -> (Value, Option<Backward>) {
        show(std::slice::from_ref(&self.0), &x.data);
        (x, None)
    }
}
