//! Looking into a pass over the base model.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use crate::engine::kernels::{Buffer, Matrix, end_to_end};
use crate::engine::{Array, Backend, LinearLayer, Operand};

/// No adapter takes part in a pass with a probe.
pub(crate) trait Probe: Send + Sync {
    /// The matrix that a layer uses in place of its `base`.
    fn weight(&self, base: &Arc<Matrix>) -> Arc<Matrix> {
        base.clone()
    }

    /// Sees what linear layers are about to multiply by such `weights`.
    fn input(&self, weights: &[&Arc<Matrix>], x: &Buffer, rows: &RowOwners);

    /// The same for an engine on tensors. By default the input is fetched from its device.
    fn placed_input(
        &self,
        weights: &[&Arc<Matrix>],
        x: &Tensor,
        rows: &RowOwners,
        _: &Backend,
    ) -> Result<()> {
        self.input(weights, &*Array::from(x.clone()).on_host()?, rows);
        Ok(())
    }

    /// Sees what one expert is about to multiply by its `weight`, which is part of such a matrix.
    fn expert_input(&self, _weight: &Arc<Matrix>, _x: &Array) -> Result<()> {
        Ok(())
    }

    /// Whether the rest of the pass may be left out, and its result be anything.
    fn is_done(&self) -> bool {
        false
    }
}

/// Whose rows a layer reads.
#[derive(Clone)]
pub(crate) enum RowOwners {
    /// Each row is an example.
    Rows,
    /// For each row, the example that it is a token of.
    Tokens(Arc<[u32]>),
    /// They belong to a table that all examples share.
    Table,
}

impl RowOwners {
    /// The rows of each example.
    pub fn examples(&self, rows: usize) -> Vec<Range<usize>> {
        match self {
            Self::Tokens(owners) if owners.len() == rows => {
                end_to_end(owners.chunk_by(|a, b| a == b).map(<[_]>::len)).collect()
            }
            Self::Table => end_to_end([rows].into_iter()).collect(),
            _ => (0..rows).map(|row| row..row + 1).collect(),
        }
    }
}

/// A probe in one place of a pass.
#[derive(Clone)]
pub(crate) struct Probing {
    pub probe: Arc<dyn Probe>,
    pub rows: RowOwners,
}

impl Probing {
    /// Shows the input of these layers to the probe.
    pub(super) fn show(&self, layers: &[LinearLayer], x: &Array, backend: &Backend) -> Result<()> {
        let bases = Vec::from_iter(layers.iter().filter_map(|layer| match &layer.weight {
            Operand::Frozen(base) | Operand::Patched { base, .. } => Some(base),
            Operand::Whole { .. } => None,
        }));
        match x {
            Array::Buffer(x) => self.probe.input(&bases, x, &self.rows),
            Array::Tensor(x) => self.probe.placed_input(&bases, x, &self.rows, backend)?,
        }
        Ok(())
    }
}
