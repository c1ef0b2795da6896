//! From token ids to the first block's input.

use super::loader::Loader;
use super::named::Named;
use super::tokens::Tokens;
use crate::arch::{Architecture, EmbeddingSpec};
use crate::error::{Result, ensure};
use crate::module_tree;
use crate::nn::{Embedding, Linear, Norm};
use crate::ops::{AnyOp, Mask, Scale, chain, residual};

#[derive(Clone)]
pub(super) struct Embeddings {
    pub spec: EmbeddingSpec,
    pub tokens: Named<Embedding>,
    positions: Option<Named<Embedding>>,
    token_types: Option<Named<Embedding>>,
    projection: Option<Named<Linear>>,
    norm: Option<Named<Norm>>,
}

module_tree!(Embeddings { tokens as "", positions as "", token_types as "", projection as "", norm as "" });

impl Embeddings {
    /// The table of `tokens` is read by the caller, since a head may share it.
    pub fn load(weights: &mut Loader<'_>, model: &Architecture, tokens: Embedding) -> Result<Self> {
        let (names, spec, hidden) = (model.names, model.spec.embeddings, model.spec.hidden_size);
        let mut table = |name, rows, padding| -> Result<_> {
            let table = weights.embedding(&names.path(name), rows, spec.size)?;
            Ok(Named(name, Embedding { padding, ..table }))
        };
        let positions =
            spec.positions.map(|rows| table(names.positions, rows, spec.positions_after));
        let token_types =
            (spec.token_types > 0).then(|| table(names.token_types, spec.token_types, None));
        let projection = (spec.size != hidden).then(|| {
            let name = names.embedding_projection;
            weights
                .linear(&names.path(name), spec.size, hidden, false)
                .map(|layer| Named(name, layer))
        });
        Ok(Self {
            spec,
            tokens: Named(names.tokens, Embedding { padding: spec.padding, ..tokens }),
            positions: positions.transpose()?,
            token_types: token_types.transpose()?,
            projection: projection.transpose()?,
            norm: weights.norm(names.prefix, names.embedding_norm, hidden, model.spec.norm)?,
        })
    }

    /// The length that no sequence can exceed, if positions come from a table.
    pub fn max_len(&self) -> Option<usize> {
        let unused = self.spec.positions_after.map_or(0, |padding| padding as usize + 1);
        self.spec.positions.map(|rows| rows.saturating_sub(unused))
    }

    /// Refuses a sequence that the model cannot read after `earlier` tokens.
    pub fn check_ids(&self, ids: &[u32], earlier: usize) -> Result<()> {
        let (len, limit) = (earlier + ids.len(), self.max_len().unwrap_or(usize::MAX));
        ensure!(!ids.is_empty(), Data, "the sequence has no tokens");
        ensure!(
            len <= limit,
            Data,
            "the sequence has {len} tokens, but the model's context holds {limit}"
        );
        self.tokens.check(ids.iter().copied().fold(0, u32::max).into()).map(drop)
    }

    pub fn op(&self, tokens: &Tokens<'_>) -> AnyOp {
        let (pass, rows) = (&tokens.pass, tokens.len());
        let mut ops = vec![Scale::after(self.tokens.op(tokens.ids.clone(), pass), self.spec.scale)];
        if let Some(table) = &self.token_types {
            let mut types = tokens.types.clone();
            types.resize(rows, 0);
            ops.push(residual(table.op(types, pass)));
        }
        if let Some(table) = &self.positions {
            ops.push(residual(table.op(self.position_ids(tokens), pass)));
        }
        ops.extend(self.projection.as_ref().map(|layer| Linear::op(&[layer], pass, rows)));
        ops.extend(self.norm.as_ref().map(|norm| norm.op(pass) as AnyOp));
        Mask::after(chain(ops), pass.mask("embedding", self.spec.dropout, rows))
    }

    fn position_ids(&self, tokens: &Tokens<'_>) -> Vec<u32> {
        let Some(padding) = self.spec.positions_after else { return tokens.positions.clone() };
        let count = |last: &mut u32, &id: &u32| {
            *last += u32::from(id != padding);
            Some(if id == padding { padding } else { *last })
        };
        let sequences = tokens.sequences.iter().map(|rows| &tokens.ids[rows.clone()]);
        sequences.flat_map(|ids| ids.iter().scan(padding, count)).collect()
    }
}
